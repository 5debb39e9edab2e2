//! Groups, windows and the host's communicators, with each rank a thread that has a context of its own.
//!
//! Trials are called `module::case[::path[::gpu]]`. The kernels' side is tested by `test/groups/run`.
//! `UCR_TEST_FULL=1` runs the long forms.

mod channels;
mod collectives;
mod endpoints;
mod forming;
mod gating;
mod ranks;
mod windows;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use ucg::MemoryKind;

use crate::ranks::{PATHS, Setup};

/// Lists a module's cases: those that run once, then those that run on each path and kind of memory.
macro_rules! cases {
    (once: $($once:ident),*; each: $($each:ident),*;) => {
        pub const CASES: crate::Cases = (
            &[$((concat!(module_path!(), "::", stringify!($once)), $once)),*],
            &[$((concat!(module_path!(), "::", stringify!($each)), $each)),*],
        );
    };
}
use cases;

type Cases = (&'static [(&'static str, fn())], &'static [(&'static str, fn(Setup))]);

fn trial(name: &str, lacks: fn() -> Option<String>, run: impl FnOnce() + Send + 'static) -> Trial {
    Trial::ignorable_test(name.trim_start_matches("groups::"), move || {
        Ok(lacks().map(Completion::ignored_with).unwrap_or_else(|| {
            run();
            Completion::Completed
        }))
    })
}

fn lacks_gpu() -> Option<String> {
    ucr_cuda::Gpu::current().err().map(|reason| reason.to_string())
}

fn lacks_soft_roce() -> Option<String> {
    let devices = std::env::var("SOFTROCE_GUEST_DEVICES").unwrap_or_default();
    (devices != "4").then(|| "run it under SOFTROCE_DEVICES=4 contrib/with-softroce".into())
}

fn main() -> ExitCode {
    let mut trials = Vec::new();
    for (once, each) in [
        forming::CASES,
        collectives::CASES,
        gating::CASES,
        windows::CASES,
        channels::CASES,
        endpoints::CASES,
    ] {
        for &(name, run) in once {
            let lacks: fn() -> _ = match name {
                _ if name.ends_with("on_gpus") => lacks_gpu,
                _ if name.ends_with("on_soft_roce") => lacks_soft_roce,
                _ => || None,
            };
            trials.push(trial(name, lacks, run));
        }
        for (&(name, run), path) in
            each.iter().flat_map(|case| PATHS.iter().map(move |path| (case, path)))
        {
            let (name, on) =
                (format!("{name}::{}", path.name), move |kind| run(Setup { path, kind }));
            trials.push(trial(&name, || None, move || on(MemoryKind::Host)));
            trials.push(trial(&format!("{name}::gpu"), lacks_gpu, move || on(MemoryKind::Cuda)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
