//! Threads: naming them cheaply, fencing all of them at once, and starting one of UCR's own.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, compiler_fence, fence};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::time::ClockId;

use super::sanitizer::unseen;
use crate::{OsContext, Result};

/// A number, never zero, that no other live thread has.
#[inline(always)]
pub fn thread_token() -> usize {
    let token;
    // SAFETY: each TLS ABI keeps the address of the thread's own block there.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) token, options(nostack, nomem, pure));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) token, options(nostack, nomem, pure));
    }
    token
}

/// Far longer than a store takes to leave a running processor. One that is interrupted drains its stores at once.
const STORE_DRAIN: Duration = Duration::from_millis(10);

/// Set when the kernel refuses a `membarrier` that it allowed before, as under a new seccomp filter.
static IS_BARRIER_DENIED: AtomicBool = AtomicBool::new(false);

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Whether [`barrier_everywhere`] works here. The first call is quick only while the process has
/// one thread.
pub fn has_barrier_everywhere() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
        && !IS_BARRIER_DENIED.load(SeqCst)
}

/// Runs a full memory barrier on every thread of the process. If the kernel refuses, it waits for their
/// stores to drain instead.
pub fn barrier_everywhere() {
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        return;
    }
    // A kernel that was only short of memory still takes the registration.
    if !membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) {
        IS_BARRIER_DENIED.store(true, SeqCst);
    }
    fence(SeqCst);
    std::thread::sleep(STORE_DRAIN);
    fence(SeqCst);
}

/// The free half of [`barrier_everywhere`]: a full barrier with respect to its callers.
#[inline(always)]
pub fn barrier_here() {
    compiler_fence(SeqCst);
}

/// Starts a thread that never takes one of the application's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let previous = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).os("block signals")?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(|| unseen(body));
    previous.thread_set_mask().os("unblock signals")?;
    thread.os("start a thread")
}

/// How often the process's other threads have gone to sleep. A yield does not count.
pub fn sleeps_of_others() -> u64 {
    let sleeps = |who| getrusage(who).map_or(0, |it| it.voluntary_context_switches() as u64);
    sleeps(UsageWho::RUSAGE_SELF).saturating_sub(sleeps(UsageWho::RUSAGE_THREAD))
}

/// The processor time that the process's other threads have used.
pub fn time_of_others() -> Duration {
    let time = |clock: ClockId| clock.now().map(Duration::from).unwrap_or_default();
    time(ClockId::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(time(ClockId::CLOCK_THREAD_CPUTIME_ID))
}
