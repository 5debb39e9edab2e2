//! Hands the command what this process was started with, where Rust's runtime would change it.

use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{SigHandler, Signal, signal};

static IGNORES_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_RUNTIME: extern "C" fn() = before_runtime;

extern "C" fn before_runtime() {
    // SAFETY: it installs no handler, and the runtime is about to do the same.
    let before = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
    IGNORES_SIGPIPE.store(matches!(before, Ok(SigHandler::SigIgn)), Relaxed);
    // The runtime would open a closed standard stream for good. These close again at `exec`.
    let null = || std::fs::File::options().read(true).write(true).open("/dev/null").ok();
    while let Some(stream) = null().filter(|file| file.as_raw_fd() <= 2) {
        _ = stream.into_raw_fd();
    }
}

/// `exec` would give SIGPIPE its default action.
pub fn keep_signals(command: &mut Command) {
    if IGNORES_SIGPIPE.load(Relaxed) {
        // SAFETY: the closure makes one system call, which installs no handler.
        unsafe { command.pre_exec(|| Ok(signal(Signal::SIGPIPE, SigHandler::SigIgn).map(drop)?)) };
    }
}
