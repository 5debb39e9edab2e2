//! Faults, floods, strangers and containers, on processes, sockets and namespaces that each case makes.
//!
//! Every trial runs in a process of its own. Settings are the defaults, but for the choice of transport
//! and, in the quick form, a shorter time limit for the network. `UCR_TEST_FULL=1` runs the long forms.

mod closing;
mod containers;
mod crowds;
mod flow;
mod gpu;
mod guest;
mod heap;
mod holes;
mod load;
mod midway;
mod networks;
mod other_gpus;
mod peers;
mod process;
mod rig;
mod server;
mod shortage;
mod single_copy;
mod soak;
mod strangers;

use std::process::ExitCode;
use std::sync::Mutex;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::process::Process;
use crate::rig::log_of;

/// What the trials have logged and measured, which is printed after their results.
static NOTES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// A name, the transports to try it on, and a body that takes the one to use.
type Case = (&'static str, &'static [&'static str], fn(&'static str));

const SHM: &[&str] = &["sm"];
const TCP: &[&str] = &["tcp"];
const BOTH: &[&str] = &["sm", "tcp"];
const ALL: &[&str] = &["all"];
/// A worker on every transport can be called on its Unix socket too.
const SOCKETS: &[&str] = &["all", "tcp"];
/// Each channel and each mover of host memory.
const EVERY: &[&str] = &["self", "sm", "^tcp,cma", "tcp", "rc"];
const GPU: &[&str] = &["all", "tcp,cuda_copy"];

/// Lists a module's cases, each with its transports.
macro_rules! cases {
    ($($case:ident: $transports:ident;)+) => {
        pub const CASES: &[crate::Case] =
            &[$((concat!(module_path!(), "::", stringify!($case)), crate::$transports, $case)),+];
    };
}
use cases;

fn main() -> ExitCode {
    let modules = [
        peers::CASES,
        gpu::CASES,
        closing::CASES,
        networks::CASES,
        load::CASES,
        flow::CASES,
        shortage::CASES,
        single_copy::CASES,
        strangers::CASES,
        crowds::CASES,
        server::CASES,
        guest::CASES,
        containers::CASES,
        holes::CASES,
        midway::CASES,
        other_gpus::CASES,
        soak::CASES,
    ];
    let (mut trials, has_soft_roce) = (Vec::new(), ucr_test::soft_roce_devices() >= 2);
    for &(name, transports, run) in modules.into_iter().flatten() {
        for &transport in transports.iter().filter(|&&it| it != "rc" || has_soft_roce) {
            let name = format!("{}/{transport}", name.replace("::", "/"));
            let label = name.clone();
            trials.push(Trial::ignorable_test(name, move || {
                let mut verdict = Ok(None);
                let notes = log_of(|| verdict = Process::fork(|_| run(transport)).verdict());
                NOTES.lock().unwrap().extend(notes.lines().map(|note| format!("{label}: {note}")));
                let skipped = verdict?;
                Ok(skipped.map_or(Completion::Completed, Completion::ignored_with))
            }));
        }
    }
    // Only a process with one thread can fork at will.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let conclusion = libtest_mimic::run(&arguments, trials);
    NOTES.lock().unwrap().iter().for_each(|note| println!("{note}"));
    conclusion.exit_code()
}
