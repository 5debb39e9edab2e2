//! Starting a list of copies, each as its [plan](super::plan) says.

use std::task::{Poll, ready};

use smallvec::SmallVec;
use ucs::Result;
use uct::{Pending, Piece};

use super::batch::Batch;
use super::plan::{Plan, Planner};
use super::relay::{self, Relayed};

/// The parts of one call to [`start`] that have not ended.
pub struct Copies {
    batches: SmallVec<[Batch; 1]>,
    relayed: Option<Relayed>,
    outcome: Result<()>,
}

/// # Safety
/// As for [`uct::Device::copy`].
pub unsafe fn start(pieces: &[Piece]) -> Result<Copies> {
    let (mut issued, mut rest, mut relay) = (SmallVec::<[_; 1]>::new(), Vec::new(), None);
    let mut planner = Planner::default();
    for piece in pieces.iter().filter(|piece| piece.from.len > 0) {
        match planner.plan(piece)? {
            Plan::Issue(copier, lane, copy) => issued.push((copier, lane, copy)),
            Plan::Relay(copier) => {
                relay.get_or_insert(copier);
                rest.push(*piece);
            }
        }
    }
    // SAFETY: the caller vouches for the memory, which keeps its context alive.
    unsafe {
        let relayed = relay.map(|copier| relay::start(&copier, rest)).transpose()?;
        Ok(Copies { batches: Batch::start_each(issued).collect(), relayed, outcome: Ok(()) })
    }
}

impl Pending for Copies {
    fn poll(&mut self) -> Poll<Result<()>> {
        while let Some(batch) = self.batches.last_mut() {
            self.outcome = self.outcome.clone().and(ready!(batch.poll()));
            self.batches.pop();
        }
        let relayed = self.relayed.as_mut().map_or(Poll::Ready(Ok(())), Pending::poll);
        relayed.map(|relayed| self.outcome.clone().and(relayed))
    }
}
