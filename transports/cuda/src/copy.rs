//! Starting a list of copies, each as its [plan](crate::plan) says.

use std::sync::Arc;
use std::task::Poll;

use smallvec::SmallVec;
use ucs::Result;
use uct::{Pending, Piece};

use crate::context::Context;
use crate::plan::{Move, Plan, plan};
use crate::queue::{self, Lane, Ticket};
use crate::relay;

/// The batches of one call to [`start`].
struct Copies {
    tickets: SmallVec<[Ticket; 1]>,
    outcome: Result<()>,
}

/// # Safety
/// As for [`uct::Device::copy`].
pub unsafe fn start(pieces: &[Piece]) -> Result<Box<dyn Pending>> {
    let mut batches = SmallVec::<[(Arc<Context>, Lane, Vec<Move>); 1]>::new();
    let mut relayed = Vec::new();
    for piece in pieces.iter().filter(|piece| piece.from.len > 0) {
        match plan(piece)? {
            Plan::Issue(context, lane, copy) => match batches
                .iter_mut()
                .find(|batch| Arc::ptr_eq(&batch.0, &context) && batch.1 == lane)
            {
                Some((.., moves)) => moves.push(copy),
                None => batches.push((context, lane, vec![copy])),
            },
            Plan::Relay(context, lane) => relayed.push((context, lane, *piece)),
            // SAFETY: passed on to the caller.
            Plan::ThroughHost => unsafe { relay::through_host(*piece) }?,
        }
    }
    for alike in relayed.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0) && a.1 == b.1) {
        let (context, lane, _) = &alike[0];
        // SAFETY: passed on to the caller.
        unsafe { relay::pageable(context, *lane, alike.iter().map(|&(.., piece)| piece)) }?;
    }
    let tickets = batches.into_iter().map(|(context, lane, moves)| {
        // SAFETY: the caller vouches for the memory, which keeps its context alive.
        unsafe { queue::issue(context, lane, &moves) }
    });
    Ok(Box::new(Copies { tickets: tickets.collect(), outcome: Ok(()) }))
}

impl Pending for Copies {
    fn poll(&mut self) -> Poll<Result<()>> {
        while let Some(ticket) = self.tickets.last_mut() {
            let outcome = std::task::ready!(ticket.poll());
            self.outcome = self.outcome.clone().and(outcome);
            self.tickets.pop();
        }
        Poll::Ready(self.outcome.clone())
    }
}
