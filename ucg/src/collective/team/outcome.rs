//! Waiting for a pending call, as a thread or as a task.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use ucs::{Result, lock};

use super::queue::Completion;
use crate::polling::spin_with;

#[derive(Default)]
struct State {
    result: Option<Result<()>>,
    waker: Option<Waker>,
    /// The buffers of a request that was dropped.
    orphan: Option<Box<dyn Send>>,
}

/// Where a pending call's result arrives.
#[derive(Default)]
pub struct Outcome(Arc<Mutex<State>>);

impl Outcome {
    pub fn of(result: Result<()>) -> Self {
        Self(Arc::new(Mutex::new(State { result: Some(result), ..State::default() })))
    }

    pub fn completion(&self) -> Completion {
        let state = self.0.clone();
        Box::new(move |result| {
            let over = State { result: Some(result), ..State::default() };
            let State { waker, orphan, .. } = std::mem::replace(&mut *lock(&state), over);
            // This thread may be waiting with borrowed buffers.
            ucs::contain_panic(|| {
                orphan.into_iter().for_each(ucp::Unowned::release);
                waker.into_iter().for_each(Waker::wake);
            });
        })
    }

    pub fn result(&self) -> Option<Result<()>> {
        lock(&self.0).result.clone()
    }

    /// Gives the result, or else has `waker` used when there is one.
    pub fn poll(&self, waker: &Waker) -> Option<Result<()>> {
        let (waker, mut state) = (waker.clone(), lock(&self.0));
        let (result, replaced) = (state.result.clone(), state.waker.replace(waker));
        drop((state, replaced));
        result
    }

    /// Keeps what `buffers` gives until there is a result, unless there is one.
    pub fn adopt(&self, buffers: impl FnOnce() -> Box<dyn Send>) {
        let mut state = lock(&self.0);
        if state.result.is_none() {
            state.orphan = Some(buffers());
        }
    }

    pub fn wait(&self, progress: impl FnMut() -> bool) -> Result<()> {
        spin_with(progress, Duration::MAX, || self.result().is_some());
        self.result().expect("the wait has no time limit")
    }
}
