//! Copies that go through a context's one spare pinned buffer, in steps that a thread waits for.
//!
//! That thread waits for the GPU alone and never for a peer, so one is enough for any number of transfers.

use std::sync::{Arc, OnceLock};
use std::task::Poll;

use ucs::{Result, error, lock};
use uct::{Pending, Piece};

use super::batch::Batch;
use super::copier::Copier;
use super::plan::{End, Plan, Planner};

pub struct Relayed(Arc<OnceLock<Result<()>>>);

/// # Safety
/// The pieces stay valid until the result is ready.
pub unsafe fn start(copier: &Arc<Copier>, pieces: Vec<Piece>) -> Result<Relayed> {
    let (theirs, outcome) = (copier.clone(), Arc::new(OnceLock::new()));
    let relayed = Relayed(outcome.clone());
    // SAFETY: passed on to the caller.
    copier.relay_thread.run(move || _ = outcome.set(unsafe { relay(&theirs, pieces) }))?;
    Ok(relayed)
}

unsafe fn relay(copier: &Copier, pieces: Vec<Piece>) -> Result<()> {
    let (buffer, mut pieces) = (lock(&copier.relay_buffer), pieces.into_iter());
    let mut next = pieces.next();
    while next.is_some() {
        let (mut room, mut filling, mut emptying) = (buffer.span(), Vec::new(), Vec::new());
        while let Some(Piece { from, to }) = next.filter(|_| room.len > 0) {
            let part = room.take(from.len);
            filling.push(Piece { from: from.take(part.len), to: part });
            emptying.push(Piece { from: part, to: to.take(part.len) });
            room = room.skip(part.len);
            let rest = Piece { from: from.skip(part.len), to: to.skip(part.len) };
            next = if rest.from.len > 0 { Some(rest) } else { pieces.next() };
        }
        // SAFETY: the caller vouches for the pieces, and the buffer is locked.
        unsafe { step(&filling).and_then(|()| step(&emptying)) }?;
    }
    Ok(())
}

/// Makes copies that each have the pinned buffer at one end.
unsafe fn step(pieces: &[Piece]) -> Result<()> {
    let mut issued = Vec::new();
    for piece in pieces {
        match (End::of(piece.from)?, End::of(piece.to)?) {
            (End::Device(_), _) | (_, End::Device(_)) => match Planner::default().plan(piece)? {
                Plan::Issue(copier, lane, copy) => issued.push((copier, lane, copy)),
                Plan::Relay(_) => {
                    return Err(error!(Unsupported, "the staging buffer is not pinned"));
                }
            },
            // SAFETY: passed on to the caller.
            _ => _ = unsafe { piece.from.copy_to(piece.to) },
        }
    }
    // SAFETY: passed on to the caller. Every batch is waited for.
    let batches = unsafe { Batch::start_each(issued) };
    batches.map(|batch| (Box::new(batch) as Box<dyn Pending>).wait()).fold(Ok(()), Result::and)
}

impl Pending for Relayed {
    fn poll(&mut self) -> Poll<Result<()>> {
        self.0.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }
}
