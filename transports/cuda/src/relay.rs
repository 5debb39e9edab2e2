//! Copies that no servant can make as they are, made in steps that one can, and waited for.
//!
//! A context that has had gates keeps one pinned buffer for this. Its holder waits for the GPU alone and
//! never for a peer, so one is enough for any number of transfers.

use ucs::{Result, Span, lock};
use uct::Piece;

use crate::context::Context;
use crate::copy;
use crate::queue::Lane;
use crate::staging::STEP;

/// Copies `pieces` between pageable memory and that of `context`, which has gated, all along `lane`.
///
/// # Safety
/// The pieces are valid.
pub unsafe fn pageable(
    context: &Context,
    lane: Lane,
    mut pieces: impl Iterator<Item = Piece>,
) -> Result<()> {
    let buffer = lock(&context.reserves.get().expect("it has gated").relay);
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
        // SAFETY: the caller vouches for the pieces, the buffer is locked, and the lane tells which
        // step has host memory at both ends.
        unsafe {
            let on_host = |step: &[Piece]| step.iter().for_each(|it| _ = it.from.copy_to(it.to));
            if lane == Lane::Upload {
                on_host(&filling);
                copy::start(&emptying)?.wait()?;
            } else {
                copy::start(&filling)?.wait()?;
                on_host(&emptying);
            }
        }
    }
    Ok(())
}

/// Copies between two contexts, neither of which touches the other's memory.
///
/// # Safety
/// The piece is valid.
pub unsafe fn through_host(Piece { from, to }: Piece) -> Result<()> {
    let mut buffer = vec![0u8; STEP.min(from.len)];
    for offset in (0..from.len).step_by(STEP) {
        let (from, to) = (from.skip(offset).take(STEP), to.skip(offset).take(STEP));
        let host = Span::new(buffer.as_mut_ptr(), from.len);
        // SAFETY: the caller vouches for the piece, and the buffer outlives both copies.
        unsafe {
            copy::start(&[Piece { from, to: host }])?.wait()?;
            copy::start(&[Piece { from: host, to }])?.wait()?;
        }
    }
    Ok(())
}
