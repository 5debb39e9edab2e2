//! Names the library as NCCL looks for it, and keeps it loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl-net-ucr.so");
    // NCCL unloads its plugin with the last communicator, while GPU mappings may still be closing.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // For `answer_to_the_default_name`. Unlike the new tag, the old one goes before LD_LIBRARY_PATH.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--disable-new-dtags,-rpath,$ORIGIN/ucr/nccl");
}
