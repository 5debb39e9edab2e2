//! Compiles the arithmetic on `long double`.

fn main() {
    const SOURCE: &str = "src/collective/arithmetic/wide.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    cc::Build::new().file(SOURCE).compile("wide");
}
