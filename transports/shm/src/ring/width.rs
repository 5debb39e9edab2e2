//! How much of a ring's bulk bytes the writer uses.
//!
//! A line that is still in the other core's private cache is slow to get, so long frames go up to
//! four times faster round a ring that outgrows those caches. That costs memory and page faults, so
//! a ring widens only under a sustained load, and only a few of a process's rings do.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{BULK_BYTES, LONG_FRAME, NARROW_BYTES};

/// How many of a process's rings may be wide at once.
const MOST_WIDE: u32 = 8;
/// The bytes of long frames that pay for touching the wide ring's pages.
const EARNED: u32 = 2 * BULK_BYTES;
/// Short frames in a row after which the writer keeps to the narrow part, and to its own cache.
const SHORT_RUN: u32 = 16;

static WIDE: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub(super) struct Width {
    long_bytes: u32,
    /// Whether the ring is one of the process's wide ones.
    granted: bool,
    /// How many more short frames may use all of it.
    grace: u32,
}

impl Width {
    /// The bulk bytes that the next frame may start in.
    #[inline]
    pub(super) fn bytes(&self) -> u32 {
        if self.grace > 0 { BULK_BYTES } else { NARROW_BYTES }
    }

    #[inline]
    pub(super) fn note(&mut self, len: usize) {
        if len < LONG_FRAME {
            self.grace = self.grace.saturating_sub(1);
        } else if self.granted {
            self.grace = SHORT_RUN;
        } else {
            self.long_bytes += len as u32;
            if self.long_bytes >= EARNED {
                let take = |wide| (wide < MOST_WIDE).then_some(wide + 1);
                self.granted = WIDE.fetch_update(Relaxed, Relaxed, take).is_ok();
                self.long_bytes = 0;
            }
        }
    }
}

impl Drop for Width {
    fn drop(&mut self) {
        if self.granted {
            WIDE.fetch_sub(1, Relaxed);
        }
    }
}
