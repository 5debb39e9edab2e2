//! Whether long frames are written through the caches or past them.
//!
//! Cores that share a cache pass lines through it several times faster than through memory. Between
//! cores that do not, on two dies or sockets, it is the other way round. A virtual machine hides which
//! it is, and threads move, so the writer now and then times one frame each way.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

use ucs::Span;

/// One frame in this many starts a trial.
const PERIOD: u32 = 256;
/// How much slower cached stores must be to lose, since the others leave the reader more to do.
const MARGIN: f32 = 1.7;
/// The most trials that must go the other way before the choice follows.
const MOST_VOTES: i8 = 2;

#[derive(Default)]
pub(crate) struct StorePolicy {
    frames: u32,
    /// Positive while bypassing the caches has been winning.
    votes: i8,
    /// Seconds for each byte of the last trial's cached frame.
    cached: f32,
}

impl StorePolicy {
    /// Whether the next frame goes through the caches, and is not timed.
    pub(crate) fn is_cached(&self) -> bool {
        self.votes <= 0 && self.frames < PERIOD - 2
    }

    /// # Safety
    /// As for [`Span::copy_to`].
    pub(crate) unsafe fn copy(&mut self, from: Span, to: Span) {
        // The `rep movsb` of `memcpy` takes lines without reading them first, which suits a writer.
        let write = |bypass: bool| {
            // SAFETY: passed on to the caller.
            unsafe { if bypass { from.stream_to(to) } else { from.copy_to(to) } }
        };
        let time = |bypass| {
            let start = Instant::now();
            write(bypass);
            fence(SeqCst);
            start.elapsed().as_secs_f32() / from.len as f32
        };
        self.frames += 1;
        match PERIOD - self.frames {
            1 => self.cached = time(false),
            0 => {
                let vote = if self.cached > MARGIN * time(true) { 1 } else { -1 };
                (self.frames, self.votes) =
                    (0, (self.votes + vote).clamp(1 - MOST_VOTES, MOST_VOTES));
            }
            _ => _ = write(self.votes > 0),
        }
    }
}
