//! Unmappings of which the application tells, as Open MPI does from inside its own hooks on `munmap` and the like.
//!
//! A report can come from any thread, under any lock and from inside the allocator. So it only fills a slot of a
//! ring, and waits for nothing. Each slot is a sequence lock; one that a reader cannot trust stands for every address.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// The change that stands for forgotten ones.
pub const ANYWHERE: Range<usize> = 0..usize::MAX;

const RING: usize = 1024;
const BEING_WRITTEN: usize = usize::MAX;

struct Slot {
    /// The number of its report, from 1.
    stamp: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
}

struct Ring {
    count: AtomicUsize,
    slots: [Slot; RING],
}

static REPORTS: Ring = Ring::new();
static ARE_PROMISED: AtomicBool = AtomicBool::new(false);
/// How many reports were of no bytes.
static ECHOES: AtomicUsize = AtomicUsize::new(0);

impl Ring {
    const fn new() -> Self {
        const fn zero() -> AtomicUsize {
            AtomicUsize::new(0)
        }
        Self {
            count: zero(),
            slots: [const { Slot { stamp: zero(), start: zero(), end: zero() } }; RING],
        }
    }

    fn add(&self, range: Range<usize>) {
        let number = self.count.fetch_add(1, SeqCst);
        let slot = &self.slots[number % RING];
        if slot.stamp.swap(BEING_WRITTEN, SeqCst) != BEING_WRITTEN {
            slot.start.store(range.start, SeqCst);
            slot.end.store(range.end, SeqCst);
            slot.stamp.store(number + 1, SeqCst);
        }
    }

    fn next(&self, seen: &mut usize) -> Option<Range<usize>> {
        let count = Some(self.count.load(SeqCst)).filter(|count| count != seen)?;
        let slot = &self.slots[*seen % RING];
        let is_it = || slot.stamp.load(SeqCst) == *seen + 1;
        let range =
            is_it().then(|| slot.start.load(SeqCst)..slot.end.load(SeqCst)).filter(|_| is_it());
        *seen = if range.is_some() { *seen + 1 } else { count };
        Some(range.unwrap_or(ANYWHERE))
    }
}

/// The application will [`report`] from now on. It may have done so before, and have paused.
pub fn promise() {
    REPORTS.add(ANYWHERE);
    ARE_PROMISED.store(true, SeqCst);
}

/// Whether it has said that.
pub fn are_promised() -> bool {
    ARE_PROMISED.load(SeqCst)
}

/// These addresses are about to lose their pages.
pub fn report(range: Range<usize>) {
    if range.is_empty() { _ = ECHOES.fetch_add(1, SeqCst) } else { REPORTS.add(range) }
}

/// Whether reports are still being made. Open MPI stops them with no word, so this unmaps nothing and listens for that.
pub fn are_reported() -> bool {
    let before = ECHOES.load(SeqCst);
    // SAFETY: the kernel refuses a length of zero.
    unsafe { libc::munmap(std::ptr::null_mut(), 0) };
    ECHOES.load(SeqCst) != before
}

/// The report after the `seen` ones.
pub fn next(seen: &mut usize) -> Option<Range<usize>> {
    REPORTS.next(seen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_come_in_order_and_those_that_were_overwritten_cover_everything() {
        let (ring, mut seen) = (Ring::new(), 0);
        for (count, expected) in [(2, vec![0..1, 1..2]), (RING + 1, vec![ANYWHERE]), (0, vec![])] {
            (0..count).for_each(|start| ring.add(start..start + 1));
            assert_eq!(Vec::from_iter(std::iter::from_fn(|| ring.next(&mut seen))), expected);
        }
    }
}
