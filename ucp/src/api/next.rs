//! Waiting for something to arrive without having posted anything for it.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use ucs::{Result, error, lock};

use super::operation::{Operation, RawCall, deadline};
use super::request::Request;
use super::wait::Watch;
use crate::Worker;
use crate::raw::{Entered, Match};

/// What a handler has put aside. Only threads that hold the worker's lock use it.
pub struct SetAside<T>(Mutex<VecDeque<T>>);

impl<T> SetAside<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn items(&self) -> MutexGuard<'_, VecDeque<T>> {
        lock(&self.0)
    }

    pub fn pop(&self) -> Option<T> {
        self.items().pop_front()
    }
}

/// The next message, client, reply or connection, when there is one. With the `tokio` feature it is a future.
///
/// It takes a thing only in the call that returns it, so dropping it, as `select!` does, loses nothing.
#[must_use = "nothing is taken until this is waited for or awaited"]
pub struct Next<'a, T> {
    pub(crate) watch: Watch<'a>,
    supply: Supply<'a, T>,
    /// Ends when the one peer that the message could come from fails.
    failure: Option<Request>,
}

pub enum Supply<'a, T> {
    Tagged(Match, fn(&Worker, &Entered, Match) -> Option<T>),
    SetAside(&'a SetAside<T>),
    /// The mutex only makes it `Sync`.
    Steps(Mutex<Box<dyn Steps<T> + 'a>>),
}

/// Takes something that has several steps as far as it can go. If that is not its end, it has the waker used when it
/// can go on.
pub trait Steps<T>: FnMut(&Entered, Option<&Waker>) -> Option<Result<T>> + Send {}

impl<T, F: FnMut(&Entered, Option<&Waker>) -> Option<Result<T>> + Send> Steps<T> for F {}

/// What a handler or another thread has for one waiter, or else that waiter's waker.
pub struct Mailbox<T>(Mutex<(Option<T>, Option<Waker>)>);

impl<T> Mailbox<T> {
    pub fn new() -> Self {
        Self(Mutex::new((None, None)))
    }

    pub fn give(&self, value: T) {
        let (_, waker) = std::mem::replace(&mut *lock(&self.0), (Some(value), None));
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn take(&self, waker: Option<&Waker>) -> Option<T> {
        let (value, kept) = &mut *lock(&self.0);
        *kept = waker.cloned().or(kept.take());
        value.take()
    }
}

impl<'a, T> Next<'a, T> {
    pub(super) fn new(worker: &'a Worker, supply: Supply<'a, T>) -> Self {
        Self { watch: Watch::new(worker), supply, failure: None }
    }

    pub(super) fn after(worker: &'a Worker, steps: impl Steps<T> + 'a) -> Self {
        Self::new(worker, Supply::Steps(Mutex::new(Box::new(steps))))
    }

    pub(crate) fn take(&mut self, entered: &Entered, waker: Option<&Waker>) -> Option<Result<T>> {
        let worker = self.watch.worker;
        if let Err(error) = worker.context().resources().check_fork() {
            return Some(Err(error));
        }
        let (found, wanted) = match self.supply {
            Supply::Tagged(wanted, take) => (take(worker, entered, wanted), Some(wanted)),
            Supply::SetAside(queue) => (queue.pop(), None),
            Supply::Steps(ref steps) => return lock(steps)(entered, waker),
        };
        if found.is_some() {
            return found.map(Ok);
        }
        if let Some(peer) = wanted.and_then(|wanted| wanted.peer) {
            let watch = || Operation::bare(worker, RawCall::Watch(peer)).start();
            self.failure.get_or_insert_with(watch);
            if let Some(ended) = Request::take_result(&mut self.failure, entered, waker) {
                return ended.err().map(Err);
            }
        }
        self.watch.set(entered, wanted, waker);
        None
    }

    /// Makes some progress, and returns what is there by then.
    pub fn now(mut self) -> Result<Option<T>> {
        let worker = self.watch.worker;
        worker.progress();
        self.take(&worker.enter(), None).transpose()
    }

    /// Blocks the thread until it comes. If only one peer's will do, this fails when that peer does.
    pub fn wait(self) -> Result<T> {
        self.wait_for(Duration::MAX)
    }

    /// As [`Next::wait`], and fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn wait_for(mut self, timeout: Duration) -> Result<T> {
        let worker = self.watch.worker;
        worker
            .block_until(deadline(Some(timeout)), |entered, waker| self.take(entered, waker))
            .unwrap_or_else(|| Err(error!(TimedOut, "nothing arrived within {timeout:?}")))
    }
}
