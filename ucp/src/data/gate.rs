//! A place in a device's stream that operations wait for, and that the stream waits at for them.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};

use ucs::{Result, lock};
use uct::Pending;

/// Operations [behind](super::Data::behind) a gate start once the work queued before it has ended.
/// Work queued after it waits until all of them are over, however they end, and every clone is
/// dropped. So an exchange puts its send and its receive behind one gate.
#[derive(Clone)]
pub struct Gate {
    state: Arc<Mutex<Approach>>,
    sleepers: Arc<Sleepers>,
}

struct Approach {
    pending: Box<dyn Pending>,
    reached: Option<Result<()>>,
}

/// The operations of one gate may belong to several workers.
#[derive(Default)]
struct Sleepers(Mutex<Vec<Waker>>);

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        lock(&self.0).drain(..).for_each(Waker::wake);
    }
}

impl Gate {
    pub(crate) fn new(pending: Box<dyn Pending>) -> Self {
        let state = Arc::new(Mutex::new(Approach { pending, reached: None }));
        Self { state, sleepers: Arc::default() }
    }

    pub(super) fn poll(&self) -> Poll<Result<()>> {
        let mut state = lock(&self.state);
        if state.reached.is_none() {
            state.reached = Some(std::task::ready!(state.pending.poll()));
        }
        state.reached.clone().map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) fn wake(&self, waker: &Waker) -> bool {
        let mut sleepers = lock(&self.sleepers.0);
        if !sleepers.iter().any(|sleeper| sleeper.will_wake(waker)) {
            sleepers.push(waker.clone());
        }
        drop(sleepers);
        let mut state = lock(&self.state);
        let will_wake =
            state.reached.is_none() && state.pending.wake(&self.sleepers.clone().into());
        drop(state);
        // The gate may have been reached, and the others woken, before this waker joined them.
        will_wake && self.poll().is_pending()
    }
}
