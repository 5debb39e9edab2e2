//! A worker: one address, one set of connections, one queue of unmatched messages.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use ucs::Result;
use ucs::os::{self, Poller};

use super::wait::Waiters;
use crate::worker::{Census, Core, Entered, Recorder, Round, give_way, share_processor};
use crate::{Address, Context};

/// The place where messages are sent and received. Clones share it.
///
/// Any threads may use it at once. One that has it to itself pays for no locked instruction, so there
/// are no thread modes to choose from. Dropping the last clone closes its connections in order.
#[derive(Clone)]
pub struct Worker {
    owner: Arc<Owner>,
    /// The owner's. Each call begins with a chain of loads, which this shortens, and a clone need not count it.
    core: NonNull<Core>,
}

// SAFETY: the pointer stands for the owner's `Arc`.
unsafe impl Send for Worker where Arc<Owner>: Send {}
// SAFETY: as for `Send`.
unsafe impl Sync for Worker where Arc<Owner>: Sync {}

/// What the application's clones share.
struct Owner {
    core: Arc<Core>,
    /// `None` only while it is dropped.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "it is there to be dropped"))]
    running: Option<Running>,
    context: Context,
    descriptor: OnceLock<Poller>,
    waiters: Waiters,
}

/// Shuts the worker down when it is dropped.
struct Running {
    core: Arc<Core>,
    context: Context,
}

/// A worker that is not kept open, for the handlers and tasks that it holds itself.
pub(crate) struct WeakWorker(Weak<Owner>);

impl WeakWorker {
    pub fn upgrade(&self) -> Option<Worker> {
        self.0.upgrade().map(Worker::of)
    }
}

impl Context {
    /// A new worker, which listens for peers at once.
    pub fn worker(&self) -> Result<Worker> {
        let core = Core::new(self.resources().clone(), self.service().event())?;
        self.service().add(core.clone());
        Census::get().add(core.clone());
        let owner = Owner {
            core: core.clone(),
            running: Some(Running { core, context: self.clone() }),
            context: self.clone(),
            descriptor: OnceLock::new(),
            waiters: Waiters::new(),
        };
        Ok(Worker::of(Arc::new(owner)))
    }
}

impl Worker {
    fn of(owner: Arc<Owner>) -> Self {
        Self { core: NonNull::from(&*owner.core), owner }
    }

    /// What a peer needs to reach this worker.
    pub fn address(&self) -> &Address {
        self.core().address()
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.owner.context
    }

    /// Locks the worker, for the calls of the [`raw`](crate::raw) interface.
    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        Entered::new(self.core())
    }

    /// Enters for `call`, which starts one send, receive, put, get or atomic, and does nothing else that lasts.
    ///
    /// The call is compiled twice. In its first run, whatever is out of the ordinary [puts it off](Entered::put_off)
    /// before it has had any effect, so that run keeps nothing ready for such cases. Only then is it run again.
    #[inline(always)]
    pub fn in_haste<'a, T>(&'a self, call: impl Fn(&Entered<'a>) -> T + Copy) -> T {
        Entered::in_haste(self.core(), call)
    }

    /// Moves every operation along, and runs the completions and handlers that are due. Returns whether
    /// anything happened. A caller that spins on it in vain lets others have the processor now and then.
    #[inline(always)]
    pub fn progress(&self) -> bool {
        #[inline(never)]
        fn work(core: &Core) -> bool {
            let round = Entered::in_haste(
                core,
                #[inline(always)]
                |entered| entered.round(),
            );
            match round {
                Round::Worked => return true,
                Round::Yield => return share_processor(core),
                Round::GiveWay => give_way(),
                _ => {}
            }
            false
        }
        !self.core().pass_idle_round() && work(self.core())
    }

    /// Sleeps, after [`Entered::arm`] and outside the lock, until there may be progress to make, the
    /// worker is [signalled](Worker::signal), or `deadline` passes.
    pub fn sleep(&self, deadline: Option<Instant>) {
        os::sleep_on(&self.core().descriptors(), deadline);
    }

    /// The descriptor that becomes readable where [`Worker::sleep`] would return. Once that sleep is over it stays
    /// readable until the worker is armed again, so an event loop that never does so misses nothing.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        if let Some(poller) = self.owner.descriptor.get() {
            return Ok(poller.as_fd());
        }
        let poller = Poller::new()?;
        self.core().share_descriptors().into_iter().try_for_each(|it| poller.follow(it))?;
        Ok(self.owner.descriptor.get_or_init(|| poller).as_fd())
    }

    /// Ends the current sleep, or else makes the next [`Entered::arm`] fail. It takes no lock.
    pub fn signal(&self) {
        self.core().signal();
    }

    /// As [`Entered::shut_down`]. In a forked child it does nothing, as the connections are the parent's.
    pub fn shut_down(&self) {
        if !self.context().is_inherited() {
            self.enter().shut_down();
        }
    }

    pub(crate) fn downgrade(&self) -> WeakWorker {
        WeakWorker(Arc::downgrade(&self.owner))
    }

    /// Who waits on it. `entered` is this worker's lock.
    #[inline(always)]
    pub(crate) fn waiters<'a>(&'a self, _entered: &'a Entered) -> &'a Waiters {
        &self.owner.waiters
    }

    #[inline(always)]
    fn core(&self) -> &Core {
        // SAFETY: the owner holds it for as long as it lives itself.
        unsafe { self.core.as_ref() }
    }

    /// The core, for a task or a handler that must not keep the worker open.
    pub(crate) fn share_core(&self) -> Arc<Core> {
        self.owner.core.clone()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({:016x})", self.address().id())
    }
}

/// Closing can take as long as a peer does, which a runtime's own threads must not wait for. A runtime
/// that ends waits for the closure, or drops it unrun, so the worker is closed in order either way.
#[cfg(feature = "tokio")]
impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(runtime) = self.waiters.drivers.current() {
            let running = self.running.take();
            runtime.spawn_blocking(move || drop(running));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            // Its rings and its poller are shared with the parent, which is still using them.
            return std::mem::forget(self.core.clone());
        }
        Entered::new(&self.core).shut_down();
        self.context.service().remove(&self.core);
        let ledger = Entered::new(&self.core).inspect().parts.ledger.clone();
        if Census::get().remove(&self.core, &ledger) {
            Recorder::record();
        }
    }
}
