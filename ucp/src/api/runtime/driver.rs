//! The task that progresses a worker for the futures of one runtime.
//!
//! It polls, yielding to other tasks, until the worker has been quiet for a while, and then arms it and
//! waits for its descriptors. While a blocked thread leads, it stands aside, and that thread wakes it as
//! it leaves. It holds the worker only while it is polled, and ends when the worker has gone.

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokio::io::{Interest, unix::AsyncFd};
use tokio::runtime::{Handle, Id};
use ucs::{log, os};

use crate::Worker;
use crate::api::wait::{ROUNDS, SPIN};
use crate::api::worker::WeakWorker;
use crate::worker::{Core, Entered, Round};

/// A worker's drivers, each with its runtime, and a waker unless it has been woken. The worker's lock guards it.
#[derive(Default)]
pub struct Drivers(RefCell<Vec<(Id, Option<Waker>)>>);

impl Drivers {
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub fn wake(&self) {
        self.0.borrow().iter().flat_map(|(_, waker)| waker).for_each(Waker::wake_by_ref);
    }

    /// The driver of `runtime` leaves the worker unarmed, and may never be run again. So the others must
    /// not sleep on.
    fn wake_others(&self, runtime: Id) {
        let mut drivers = self.0.borrow_mut();
        let others = drivers.iter_mut().filter(|(id, _)| *id != runtime);
        others.filter_map(|(_, waker)| waker.take()).for_each(Waker::wake);
    }

    /// The runtime that this thread is in, if it is one that has a driver.
    pub fn current(&mut self) -> Option<Handle> {
        let drivers = self.0.get_mut();
        Handle::try_current().ok().filter(|it| drivers.iter().any(|(id, _)| *id == it.id()))
    }
}

impl Drop for Drivers {
    fn drop(&mut self) {
        self.wake();
    }
}

struct Driver {
    // Declared first, as they must leave the reactor before they are closed.
    descriptors: Option<[AsyncFd<RawFd>; 2]>,
    core: Arc<Core>,
    worker: WeakWorker,
    runtime: Id,
    quiet_since: Instant,
}

impl Worker {
    /// Sees to it that the current runtime has a driver for this worker.
    pub(super) fn ensure_driver(&self, entered: &Entered) {
        let (runtime, drivers) = (Handle::current(), &self.waiters(entered).drivers.0);
        if drivers.borrow().iter().any(|(id, _)| *id == runtime.id()) {
            return;
        }
        let core = self.share_core();
        let register = |descriptor: &dyn AsFd| {
            let descriptor = descriptor.as_fd().as_raw_fd();
            // SAFETY: the driver keeps `core`, and so the descriptor, until this is dropped.
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
                .inspect_err(|cause| log!(Error, "a worker cannot sleep, and will spin: {cause}"))
                .ok()
        };
        let mut driver = Driver {
            descriptors: register(&core.descriptors()[0])
                .zip(register(&core.descriptors()[1]))
                .map(Into::into),
            core,
            worker: self.downgrade(),
            runtime: runtime.id(),
            quiet_since: Instant::now(),
        };
        drivers.borrow_mut().push((runtime.id(), None));
        runtime.spawn(async move {
            while std::future::poll_fn(|task| driver.step(task)).await {
                tokio::task::yield_now().await;
            }
        });
    }
}

impl Driver {
    /// Does some work or waits for some. It is ready with `false` when there will be no more.
    fn step(&mut self, task: &mut Context<'_>) -> Poll<bool> {
        let Some(worker) = self.worker.upgrade() else { return Poll::Ready(false) };
        let entered = worker.enter();
        let waiters = worker.waiters(&entered);
        for (_, waker) in
            waiters.drivers.0.borrow_mut().iter_mut().filter(|it| it.0 == self.runtime)
        {
            waker.get_or_insert_with(|| task.waker().clone()).clone_from(task.waker());
        }
        if waiters.has_leader.get() {
            return Poll::Pending;
        }
        entered.resume_task();
        let mut should_yield = false;
        let worked = (0..ROUNDS).any(|_| {
            let round = entered.round();
            should_yield |= matches!(round, Round::Yield | Round::GiveWay);
            round == Round::Worked
        });
        waiters.announce_arrivals(&entered);
        let now = Instant::now();
        if worked {
            self.quiet_since = now;
        }
        let Some(descriptors) =
            self.descriptors.as_ref().filter(|_| now - self.quiet_since >= SPIN)
        else {
            waiters.drivers.wake_others(self.runtime);
            drop(entered);
            if should_yield {
                std::thread::yield_now();
            }
            return Poll::Ready(true);
        };
        for descriptor in descriptors {
            while let Poll::Ready(readiness) = descriptor.poll_read_ready(task) {
                // It fails only when the runtime is shutting down.
                let Ok(mut readiness) = readiness else { return Poll::Ready(false) };
                readiness.clear_ready();
            }
        }
        // tokio tells only of changes, so a descriptor that is still readable would never be heard of.
        let sources = self.core.descriptors();
        if entered.arm_for_task() && !os::sleep_on(&sources, Some(now)).contains(&true) {
            return Poll::Pending;
        }
        waiters.drivers.wake_others(self.runtime);
        Poll::Ready(true)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.descriptors = None;
        if let Some(worker) = self.worker.upgrade() {
            let entered = worker.enter();
            let drivers = &worker.waiters(&entered).drivers;
            drivers.0.borrow_mut().retain(|(id, _)| *id != self.runtime);
            // It may have left the worker unarmed under another runtime's driver.
            drivers.wake();
        }
    }
}
