//! Waiting for something to arrive without having posted anything for it.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use ucs::{Result, error, lock};

use super::operation::{Action, Operation, deadline};
use super::request::Request;
use super::wait::Watch;
use crate::Worker;
use crate::raw::{Entered, Match};

/// What a handler has put aside. Only threads that hold the worker's lock use it.
pub struct Queue<T>(Mutex<VecDeque<T>>);

impl<T> Queue<T> {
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

/// The next message or client, when there is one. With the `tokio` feature it is a future.
///
/// It takes a thing only in the call that returns it, so dropping it, as `select!` does, loses nothing.
#[must_use = "nothing is taken until this is waited for or awaited"]
pub struct Next<'a, T> {
    pub(crate) watch: Watch<'a>,
    origin: Origin<'a, T>,
    /// Ends when the one peer that the message could come from fails.
    failure: Option<Request>,
}

pub enum Origin<'a, T> {
    Tagged(Match, fn(&Worker, &Entered, Match) -> Option<T>),
    Queue(&'a Queue<T>),
}

impl<'a, T> Next<'a, T> {
    pub(super) fn new(worker: &'a Worker, origin: Origin<'a, T>) -> Self {
        Self { watch: Watch::new(worker), origin, failure: None }
    }

    pub(crate) fn take(&mut self, entered: &Entered, waker: Option<&Waker>) -> Option<Result<T>> {
        let worker = self.watch.worker;
        if let Err(error) = worker.context().resources().check_fork() {
            return Some(Err(error));
        }
        let (found, wanted) = match self.origin {
            Origin::Tagged(wanted, take) => (take(worker, entered, wanted), Some(wanted)),
            Origin::Queue(queue) => (queue.pop(), None),
        };
        if found.is_some() {
            return found.map(Ok);
        }
        if let Some(peer) = wanted.and_then(|wanted| wanted.peer) {
            let watch = || Operation::bare(worker, Action::Watch(peer)).start();
            if self.failure.get_or_insert_with(watch).settle(|_, slot| slot.poll(entered, waker)) {
                return self.failure.take()?.finish().err().map(|failed| Err(failed.error));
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
