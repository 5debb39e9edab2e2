//! Runs the command as a child, for a report at its end. To whoever signals or waits for this process, it is the command.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use nix::libc::{getpid, getsid, kill, siginfo_t};
use nix::sys::prctl;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{
    SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, raise, sigaction, signal,
};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

const PASSED_ON: [Signal; 8] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];

/// The command's process, while that number is its own.
static CHILD: AtomicI32 = AtomicI32::new(0);

/// What the terminal sends, the command gets by itself, except that only a session's leader hears of a hang-up.
extern "C" fn pass_on(number: c_int, details: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel gives the details, and these calls may be made in a handler.
    unsafe {
        let is_ours =
            (*details).si_code <= 0 || (number == SIGHUP as c_int && getsid(0) == getpid());
        if let (child @ 1.., true) = (CHILD.load(SeqCst), is_ours) {
            kill(child, number);
        }
    }
}

/// Returns when the command has ended. From then on, those signals do not keep the report from being written.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    // A signal that comes as the command starts waits for its handler.
    let mask = SigSet::from_iter(PASSED_ON).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: no handler is installed, and the closure only makes system calls.
    unsafe {
        // While it is ignored, no child has a status.
        let inherited = signal(SIGCHLD, SigHandler::SigDfl)?;
        command.pre_exec(move || {
            signal(SIGCHLD, inherited)?;
            prctl::set_pdeathsig(SIGKILL)?;
            Ok(mask.thread_set_mask()?)
        });
    }
    let mut child = command.spawn()?;
    CHILD.store(child.id() as i32, SeqCst);
    let action =
        SigAction::new(SigHandler::SigAction(pass_on), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler takes no lock.
    PASSED_ON.into_iter().try_for_each(|it| unsafe { sigaction(it, &action) }.map(drop))?;
    mask.thread_set_mask()?;
    // It fails only for a signal that it has no name for, and the wait below tells of that.
    let _ = waitid(
        Id::Pid(Pid::from_raw(child.id() as i32)),
        WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT,
    );
    CHILD.store(0, SeqCst);
    child.wait()
}

/// Ends as the command did.
pub fn end_with(status: ExitStatus) -> ExitCode {
    let number = status.signal().unwrap_or(0);
    if let Ok(fatal) = Signal::try_from(number) {
        // A core file of this process would replace the command's.
        let _ = prctl::set_dumpable(false);
        // SAFETY: no handler is installed.
        let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
        let _ = raise(fatal);
    }
    ExitCode::from(status.code().unwrap_or(128 + number) as u8)
}
