//! Copies that are issued together, once that can be done without waiting.

use std::sync::Arc;
use std::task::Poll;

use smallvec::SmallVec;
use ucs::{Result, error};
use uct::Pending;

use super::copier::Copier;
use super::private_context;
use super::streams::{Lane, Move, Way};
use crate::driver::context::HealthCheck;
use crate::driver::pointer::Place;
use crate::stream_order::gates::Posted;
use crate::stream_order::word::Word;

pub struct Batch {
    copier: Arc<Copier>,
    lane: Lane,
    unissued: Vec<Move>,
    on_stream: Option<Arc<Word>>,
    at_gate: Option<Posted>,
    /// Whether a context of UCR's own has been tried.
    has_moved: bool,
    outcome: Result<()>,
    health: HealthCheck,
}

impl Batch {
    /// Starts `moves`, in no particular order. A failure shows when it is polled.
    ///
    /// # Safety
    /// The context is alive, and the memory stays valid until the batch is ready.
    pub unsafe fn start(copier: Arc<Copier>, lane: Lane, unissued: Vec<Move>) -> Self {
        let (on_stream, at_gate, health) = (None, None, HealthCheck::new());
        let (has_moved, outcome) = (false, Ok(()));
        let mut batch =
            Self { copier, lane, unissued, on_stream, at_gate, has_moved, outcome, health };
        batch.issue();
        batch
    }

    /// Starts one batch for each context and lane among `moves`.
    ///
    /// # Safety
    /// As for [`Batch::start`].
    pub unsafe fn start_each(
        moves: impl IntoIterator<Item = (Arc<Copier>, Lane, Move)>,
    ) -> impl Iterator<Item = Self> {
        let mut groups = SmallVec::<[(Arc<Copier>, Lane, Vec<Move>); 1]>::new();
        for (copier, lane, copy) in moves {
            match groups.iter_mut().find(|it| Arc::ptr_eq(&it.0, &copier) && it.1 == lane) {
                Some((.., moves)) => moves.push(copy),
                None => groups.push((copier, lane, vec![copy])),
            }
        }
        // SAFETY: passed on to the caller.
        groups.into_iter().map(|(copier, lane, moves)| unsafe { Self::start(copier, lane, moves) })
    }

    fn issue(&mut self) {
        let Copier { context, deferred, kernels, streams, words, gates, .. } = &*self.copier;
        // SAFETY: the caller of `start` vouched for the moves.
        let to_driver = |moves: &[Move]| unsafe {
            streams.issue((context, words, kernels.loaded()), self.lane, moves)
        };
        let issued = if let Some(issued) = deferred.unless_held(|| to_driver(&self.unissued)) {
            issued.map(Some)
        } else if deferred.has_gates() {
            let by_driver = |copy: &Move| matches!(copy.way, Way::Driver | Way::Engines);
            let (rest, theirs): (Vec<_>, Vec<_>) =
                self.unissued.iter().copied().partition(by_driver);
            if !theirs.is_empty() {
                let Some(posted) = gates.post(theirs.iter().map(|copy| copy.order)) else { return };
                self.at_gate = Some(posted);
            }
            (!rest.is_empty()).then(|| to_driver(&rest)).transpose()
        } else {
            if deferred.is_stuck() && !std::mem::replace(&mut self.has_moved, true) {
                let log = |error| ucs::log!(Info, "a copy waits for the running kernels: {error}");
                _ = self.move_to_private_context().map_err(log);
            }
            return;
        };
        self.unissued.clear();
        self.outcome = issued.map(|end| self.on_stream = end);
    }

    /// The context is held up for as long as some kernel runs, and that may be waiting for these copies.
    #[cold]
    fn move_to_private_context(&mut self) -> Result<()> {
        let private = private_context::on_device(self.copier.context.ordinal)?;
        private.kernels.load(&private.context.bind()?)?;
        for Move { order, .. } in &self.unissued {
            for start in [order.from, order.to] {
                let reaches = |place| private.context.reaches(&place, start + order.len);
                if !Place::at(start).map_or(Ok(false), reaches)? {
                    return Err(error!(Unsupported, "only their context reaches its memory"));
                }
            }
        }
        self.unissued.iter_mut().for_each(|copy| copy.way = Way::Kernel);
        self.copier = private;
        Ok(())
    }
}

impl Pending for Batch {
    fn poll(&mut self) -> Poll<Result<()>> {
        if !self.unissued.is_empty() && self.copier.context.is_alive() {
            self.issue();
        }
        if self.unissued.is_empty()
            && self.at_gate.is_none_or(|posted| self.copier.gates.is_done(posted))
            && self.on_stream.as_ref().is_none_or(|end| end.is_reached())
        {
            return Poll::Ready(self.outcome.clone());
        }
        self.health.check(&self.copier.context)?;
        Poll::Pending
    }
}
