//! Gates: holding one of the application's streams while a transfer runs.
//!
//! At a gate the stream writes one word of host memory, waits for another, and runs a
//! [kernel](super::gates). Opening it takes only stores, so it works whatever the application's threads
//! are doing in the driver.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, LazyLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ucs::{Result, lock};
use uct::Pending;

use super::gates::Gates;
use super::signal::{self, Signal};
use super::word::{Word, Words};
use crate::background::Background;
use crate::copy_kernel::Loaded;
use crate::deferred::{Deferred, Shut};
use crate::driver::binding::Bound;
use crate::driver::call::call;
use crate::driver::stream::{NON_BLOCKING, is_default_busy, is_idle};

/// Ready once its stream has arrived. Dropping it lets the stream go on.
pub struct Gate {
    gates: Arc<Gates>,
    slot: usize,
    number: u32,
    arrival: Signal,
    _shut: Shut,
}

impl Gate {
    /// # Safety
    /// The stream is live, and it and the rest belong to the bound context.
    pub unsafe fn insert(
        (gates, words, deferred): (&Arc<Gates>, &Arc<Words>, &Arc<Deferred>),
        bound: &Bound,
        kernels: &Loaded,
        stream: sys::CUstream,
    ) -> Result<Self> {
        let (start, arrival, mut id, mut flags) = (words.take(bound)?, words.take(bound)?, 0, 0);
        // SAFETY: passed on to the caller. The words and the mailbox last as long as the context.
        unsafe {
            call!(cuStreamGetId(stream, &mut id))?;
            call!(cuStreamGetFlags(stream, &mut flags))?;
            let (slot, insertion) = gates.slot_for(bound, id)?;
            let _insertion = lock(&insertion);
            // A blocking stream follows the default one, which its own query does not show.
            let idle = is_idle(stream)? && (flags & NON_BLOCKING != 0 || !is_default_busy(bound));
            let (_shut, (address, number)) =
                (deferred.shut(), gates.with(slot, |it| it.next_kernel()));
            gates.with(slot, |mailbox| mailbox.shut(start.clone(), arrival.clone(), idle));
            // An idle stream has arrived, even if another's gate holds up its word.
            let signal = Signal::new(if idle { Vec::new() } else { vec![arrival.clone()] });
            let gate = Self { gates: gates.clone(), slot, number, arrival: signal, _shut };

            // These calls block while the stream's queue is full, so they hold no lock that serving needs.
            arrival.follow(stream)?;
            start.hold(stream)?;
            reaching_if_held(start, || kernels.serve(stream, address, number))?;
            gates.with(slot, |mailbox| mailbox.launched(number));
            Ok(gate)
        }
    }
}

/// Another thread may start to wait for the held stream before the `launch`, and so hold that up. The
/// stream is then let past `start`, as far as the kernel, which holds it just as well.
fn reaching_if_held(start: Arc<Word>, launch: impl FnOnce() -> Result<()>) -> Result<()> {
    static WATCHDOG: LazyLock<Background> = LazyLock::new(Background::default);
    let ((_launching, launched), since) = (channel::<()>(), Instant::now());
    WATCHDOG.run(move || {
        let left = Duration::from_millis(100).saturating_sub(since.elapsed());
        if launched.recv_timeout(left) == Err(RecvTimeoutError::Timeout) {
            start.reach();
        }
    })?;
    launch()
}

impl Pending for Gate {
    fn poll(&mut self) -> Poll<Result<()>> {
        self.arrival.poll()
    }

    fn wake(&mut self, waker: &Waker) -> bool {
        self.arrival.wake(waker)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.gates.with(self.slot, |mailbox| mailbox.open(self.number));
        signal::poll_sooner();
    }
}
