//! Every operation, on every transport, for every kind of memory, with each protocol forced in turn.
//!
//! A case is written once and names the axes along which it varies. Its trials are called
//! `module::case::transport[::protocol][::gpu_FROM_TO]`. `UCR_TEST_FULL=1` runs the long forms.

mod active;
mod atomics;
mod batches;
mod layouts;
mod ordering;
mod pair;
mod refusals;
mod remote_memory;
mod setup;
mod stream;
mod tagged;
mod wildcards;
mod withdrawal;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::setup::{Axis, Setup};

/// One behaviour, and how its trials vary.
struct Case {
    name: &'static str,
    axes: &'static [Axis],
    run: fn(&Setup),
}

/// Lists a module's cases, each with its axes.
macro_rules! cases {
    ($($case:ident: $($axis:ident),*;)+) => {
        pub const CASES: &[crate::Case] = &[$(crate::Case {
            name: concat!(module_path!(), "::", stringify!($case)),
            axes: &[$(crate::setup::Axis::$axis),*],
            run: $case,
        }),+];
    };
}
use cases;

fn main() -> ExitCode {
    let modules = [
        tagged::CASES,
        withdrawal::CASES,
        wildcards::CASES,
        layouts::CASES,
        active::CASES,
        stream::CASES,
        remote_memory::CASES,
        batches::CASES,
        atomics::CASES,
        ordering::CASES,
        refusals::CASES,
    ];
    let mut trials = Vec::new();
    for case in modules.into_iter().flatten() {
        for setup in Setup::all(case.axes) {
            let name = format!("{}::{setup}", case.name.trim_start_matches("protocols::"));
            trials.push(Trial::ignorable_test(name, move || {
                if let Some(reason) = setup.missing_device() {
                    return Ok(Completion::ignored_with(reason));
                }
                (case.run)(&setup);
                Ok(Completion::Completed)
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
