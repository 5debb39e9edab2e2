//! What can be done to a request that is pending.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

use super::{Completion, Entered, Outcome, RequestId, Started};
use crate::reactor::Timer;
use crate::request::{self, Requests};
use crate::worker::Engine;

/// Has an operation that is over complete behind those that are due, if it has a completion.
pub(super) fn take_turn(
    requests: &mut Requests,
    started: Started,
    completion: Option<impl FnOnce() -> Option<Completion>>,
) -> Started {
    let Started::Done(outcome) = started else { return started };
    match completion.and_then(|make| make()) {
        Some(completion) => Started::Pending(requests.defer(outcome, completion)),
        None => Started::Done(outcome),
    }
}

impl Entered<'_> {
    /// Runs `start`, which starts a flush. That follows the completions that are due, as one may have data to unpack
    /// or a failure to tell.
    #[inline(always)]
    pub(super) fn flush_in_turn(
        &self,
        completion: impl FnOnce() -> Option<Completion>,
        start: impl FnOnce(&mut Engine, &mut dyn FnMut() -> Option<Completion>) -> Started,
    ) -> Started {
        let (engine, mut completion) = (&mut *self.engine(), Some(completion));
        // Stores into mapped memory are done once they have left this processor.
        fence(SeqCst);
        let started = start(engine, &mut || completion.take()?());
        let requests = &mut engine.parts.requests;
        if requests.due().has_ended() { take_turn(requests, started, completion) } else { started }
    }

    /// Cancels a request if nothing has come of it. An unmatched receive, or a send that is still
    /// queued, has its completion run inside this call. Once a tagged send's envelope has left, the
    /// receiver decides, and the answer comes later. The outcome tells whether the cancel won. A long put
    /// or get that has begun stops where it is, unless hardware has it.
    pub fn cancel(&self, id: RequestId) {
        let mut engine = self.engine();
        if engine.cancel_member(id) {
            drop(engine);
            return id.record().notify();
        }
        let Some(id) = engine.parts.requests.find(id) else { return };
        engine.parts.requests.begin_call(id);
        engine.cancel(id);
        engine.interrupt(id);
        let finished = engine.parts.requests.end_call(id);
        drop(engine);
        finished.into_iter().for_each(request::notify);
    }

    /// Cancels the request at `deadline`, as [`Operation::timeout`](crate::Operation::timeout) describes. The data of a
    /// put or a get must be [alone](super::Data::alone) for that.
    pub fn set_deadline(&self, id: RequestId, deadline: Instant) {
        let parts = &mut self.engine().parts;
        let Some(id) = parts.requests.find(id) else { return };
        if let Some(old) = parts.requests[id].set_deadline(deadline) {
            parts.reactor.cancel_timer(old, Timer::Request(id));
        }
        parts.reactor.set_timer(deadline, Timer::Request(id));
    }

    /// Has `completion` run with `outcome` in a later progress call.
    pub fn defer(&self, outcome: Outcome, completion: Completion) -> RequestId {
        self.engine().parts.requests.defer(outcome, completion)
    }

    /// Whether an operation is over whose completion has yet to run, short receives aside.
    pub fn has_completions_due(&self) -> bool {
        self.inspect().parts.requests.due().has_ended()
    }

    /// How many messages have been kept for a later receive so far. A probe that found nothing can only
    /// find something once this has changed.
    pub fn arrivals(&self) -> u64 {
        self.inspect().arrivals()
    }
}
