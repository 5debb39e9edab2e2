//! Keeps the library mapped after `dlclose`, as its thread and its state outlive any one user.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
