//! The verbs transport on Soft-RoCE: what only a device shows, and what only a cable can do to it.
//!
//! The cases pull cables, so they run one at a time, and exist only in the guest of
//! `SOFTROCE_DEVICES=4 contrib/with-softroce`.

mod cables;
mod gpus;
mod lab;
mod memory;
mod nearest;
mod one_sided;
mod peers;
#[path = "../faults/process.rs"]
#[expect(dead_code, reason = "the faults suite uses the rest")]
mod process;
mod quirks;
mod resources;
mod scale;
mod shapes;
mod signals;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

/// Lists a module's cases.
macro_rules! cases {
    ($($case:ident,)+) => {
        pub const CASES: &[(&str, fn())] =
            &[$((concat!(module_path!(), "::", stringify!($case)), $case)),+];
    };
}
use cases;

fn main() -> ExitCode {
    let modules = [
        shapes::CASES,
        memory::CASES,
        one_sided::CASES,
        signals::CASES,
        resources::CASES,
        scale::CASES,
        peers::CASES,
        cables::CASES,
        quirks::CASES,
        gpus::CASES,
        nearest::CASES,
    ];
    let cases = modules.into_iter().flatten().filter(|_| ucr_test::soft_roce_devices() >= 4);
    let trials = cases.map(|&(name, case)| {
        Trial::test(name.trim_start_matches("rdma::"), move || {
            case();
            Ok(())
        })
    });
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
