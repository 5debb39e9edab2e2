//! Names the library as NCCL looks for it, and keeps it loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl-net-ucr.so");
    // NCCL unloads its plugin with the last communicator, while GPU mappings may still be closing.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
