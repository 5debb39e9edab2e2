//! The CUDA transports against a driver: a real one, or the stand-in of `test/fake-cuda`.
//!
//! Each case runs in a process of its own, as the driver's state belongs to the process.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the cases call the driver as a C program does"
)]

mod application;
mod device;
mod gate;
mod mover;
mod pair;

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use uct::Transport;

const CASE: &str = "UCR_TEST_GPU_CASE";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(20);

type Case = (&'static str, fn());

macro_rules! cases {
    ($($case:ident),+ $(,)?) => {
        pub const CASES: &[crate::Case] = &[$((concat!(module_path!(), "::", stringify!($case)), $case)),+];
    };
}
use cases;

/// Repeats `attempt` until it yields something.
#[track_caller]
fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::yield_now();
    }
}

/// Checks that `condition` holds for far longer than a short copy takes.
#[track_caller]
fn for_a_while(what: &str, mut condition: impl FnMut() -> bool) {
    for _ in 0..20 {
        assert!(condition(), "not true that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn skip(reason: &str) -> ! {
    eprint!("{reason}");
    std::process::exit(77)
}

fn run_alone(name: &str) -> Result<Completion, Failed> {
    let found = ucr_cuda::CudaCopy::new(&Default::default()).and_then(|cuda| cuda.describe());
    if let Err(reason) = found {
        return Ok(Completion::ignored_with(reason.to_string()));
    }
    let output = Command::new(std::env::current_exe()?).env(CASE, name).output()?;
    match output.status.code() {
        Some(0) => Ok(Completion::Completed),
        Some(77) => Ok(Completion::ignored_with(String::from_utf8_lossy(&output.stderr))),
        _ => Err(format!("{}\n{}", output.status, String::from_utf8_lossy(&output.stderr)).into()),
    }
}

fn main() -> ExitCode {
    let mut cases = [device::CASES, gate::CASES, mover::CASES].into_iter().flatten();
    if let Ok(wanted) = std::env::var(CASE) {
        // A deadlock inside the driver cannot time itself out.
        unsafe { libc::alarm(2 * PATIENCE.as_secs() as u32) };
        cases.find(|(name, _)| *name == wanted).expect("the case exists").1();
        return ExitCode::SUCCESS;
    }
    let trials = cases.map(|&(name, _)| Trial::ignorable_test(name, || run_alone(name)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
