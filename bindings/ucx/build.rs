//! Compiles the few variadic functions, and names the library as UCX names its own.

fn main() {
    println!("cargo::rerun-if-changed=src/services/variadic.c");
    cc::Build::new().file("src/services/variadic.c").compile("variadic");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    // An MPI unloads its components while a context's service thread may still run.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
