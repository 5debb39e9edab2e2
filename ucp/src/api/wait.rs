//! Blocking a thread until something has happened on a worker.
//!
//! A waiter spins for a while, and then sleeps. The request machine allows one sleeper, so the first
//! becomes the *leader*, which sleeps on the worker and progresses it for everyone. The others *follow*:
//! they leave a waker with what they wait for, and park. Whenever there are followers there is a
//! leader, or an awake waiter that will lead or wake the next as it leaves.
//!
//! A thread that waits inside a handler holds the lock, so no leader could get in. It sleeps itself.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::watchers::{Interest, WatchKey, Watchers};
use crate::Worker;
use crate::raw::{Entered, Match};
use crate::worker::{Round, give_way};

/// How long a waiter polls after the last work. It is a few times the cost of a sleep.
pub const SPIN: Duration = Duration::from_micros(50);
/// Rounds of progress between looks at the clock.
pub const ROUNDS: u32 = 32;

/// Who waits on one worker. The worker's lock guards it.
pub struct Waiters {
    pub has_leader: Cell<bool>,
    followers: RefCell<VecDeque<Thread>>,
    watchers: RefCell<Watchers>,
    #[cfg(feature = "tokio")]
    pub drivers: super::runtime::Drivers,
}

// SAFETY: it is reached only through `Worker::waiters`, under the lock, and what it holds is `Send`.
unsafe impl Sync for Waiters {}

impl Waiters {
    pub fn new() -> Self {
        Self {
            has_leader: Cell::new(false),
            followers: RefCell::default(),
            watchers: RefCell::default(),
            #[cfg(feature = "tokio")]
            drivers: Default::default(),
        }
    }

    /// Wakes the watchers whose message has come. Whoever sleeps for the others calls it first.
    #[inline]
    pub fn announce_arrivals(&self, entered: &Entered) {
        if !self.watchers.borrow().is_empty() {
            let served = self.watchers.borrow_mut().take_served(&mut entered.inspect().parts.tags);
            served.into_iter().for_each(Waker::wake);
        }
    }

    /// Wakes the watchers that wait for what a handler does.
    pub fn announce_handler(&self) {
        let served = Vec::from_iter(self.watchers.borrow_mut().take(Interest::Handler));
        served.into_iter().for_each(Waker::wake);
    }
}

/// One waiter's place among the watchers, which it gives up when it is dropped.
pub struct Watch<'a> {
    pub worker: &'a Worker,
    key: Option<WatchKey>,
}

impl<'a> Watch<'a> {
    pub fn new(worker: &'a Worker) -> Self {
        Self { worker, key: None }
    }

    /// Has `waker` used once, when a message that is `wanted` arrives, or else when a handler has run.
    pub fn set(&mut self, entered: &Entered, wanted: Option<Match>, waker: Option<&Waker>) {
        if let Some(waker) = waker {
            self.clear();
            let awaited =
                wanted.map_or(Interest::Handler, |it| it.selector(&mut entered.inspect()).into());
            self.key = Some(
                self.worker.waiters(entered).watchers.borrow_mut().add(awaited, waker.clone()),
            );
        }
    }

    fn clear(&mut self) {
        if let Some(key) = self.key.take() {
            let entered = self.worker.enter();
            let watcher = self.worker.waiters(&entered).watchers.borrow_mut().remove(key);
            // A waker may own a task, and that other watches.
            drop(watcher);
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.clear();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[derive(PartialEq)]
enum Role {
    Spinner,
    Follower,
    Leader,
    Nested,
}

/// One thread's part in the waiting, which it passes on when it leaves, by a panic too.
struct Waiter<'a> {
    worker: &'a Worker,
    role: Role,
}

impl Waiter<'_> {
    /// Sleeps until there may be news, unless a last `poll` finds it.
    fn sleep<T>(
        &mut self,
        deadline: Option<Instant>,
        poll: &mut impl FnMut(&Entered, Option<&Waker>) -> Option<T>,
    ) -> Option<T> {
        let entered = self.worker.enter();
        let waiters = self.worker.waiters(&entered);
        if entered.is_nested() {
            self.role = Role::Nested;
        } else if self.role != Role::Leader {
            self.role =
                if waiters.has_leader.replace(true) { Role::Follower } else { Role::Leader };
        }
        if self.role != Role::Follower {
            waiters.announce_arrivals(&entered);
            let found = poll(&entered, None);
            if found.is_none() && entered.arm() {
                drop(entered);
                self.worker.sleep(deadline);
            }
            return found;
        }
        let me = thread::current();
        if let Some(found) = poll(&entered, Some(&Arc::new(Unpark(me.clone())).into())) {
            return Some(found);
        }
        waiters.followers.borrow_mut().push_back(me.clone());
        drop(entered);
        match deadline {
            Some(time) => thread::park_timeout(time.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
        let entered = self.worker.enter();
        self.worker.waiters(&entered).followers.borrow_mut().retain(|it| it.id() != me.id());
        None
    }

    #[cold]
    fn leave(&self) {
        if self.role == Role::Nested {
            // Arming may have taken a signal that was meant for the thread or task outside.
            return self.worker.signal();
        }
        let entered = self.worker.enter();
        let waiters = self.worker.waiters(&entered);
        if self.role == Role::Leader {
            waiters.has_leader.set(false);
            #[cfg(feature = "tokio")]
            waiters.drivers.wake();
        }
        if !waiters.has_leader.get() {
            waiters.followers.borrow().front().into_iter().for_each(Thread::unpark);
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.role != Role::Spinner {
            self.leave();
        }
    }
}

impl Worker {
    /// Progresses the worker until `condition` holds, sleeping while there is nothing to do. It is
    /// looked at after each [handler](Worker::on_active), so that is what should change it.
    pub fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        let mut watch = Watch::new(self);
        self.block(|entered, waker| {
            watch.set(entered, None, waker);
            condition().then_some(())
        });
    }

    /// Progresses the worker until `poll` yields. When it is given a waker and yields nothing, it
    /// must see to it that the waker is used once it would.
    #[inline]
    pub(crate) fn block<T>(&self, poll: impl FnMut(&Entered, Option<&Waker>) -> Option<T>) -> T {
        self.block_until(None, poll).expect("only a deadline ends a wait early")
    }

    #[inline]
    pub(crate) fn block_until<T>(
        &self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&Entered, Option<&Waker>) -> Option<T>,
    ) -> Option<T> {
        let mut waiter = Waiter { worker: self, role: Role::Spinner };
        let mut quiet_since = None;
        if let Some(found) = poll(&self.enter(), None) {
            return Some(found);
        }
        loop {
            for _ in 0..ROUNDS {
                let entered = self.enter();
                let round = entered.round();
                self.waiters(&entered).announce_arrivals(&entered);
                if let Some(found) = poll(&entered, None) {
                    return Some(found);
                }
                drop(entered);
                match round {
                    Round::Worked => quiet_since = None,
                    Round::Yield => thread::yield_now(),
                    Round::GiveWay => give_way(),
                    _ => {}
                }
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                return None;
            }
            if now - *quiet_since.get_or_insert(now) >= SPIN
                && let Some(found) = waiter.sleep(deadline, &mut poll)
            {
                return Some(found);
            }
        }
    }
}
