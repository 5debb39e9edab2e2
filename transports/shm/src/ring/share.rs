//! How much of a ring its writer uses, out of one budget for all the rings of a worker.
//!
//! A ring costs only the pages that have been touched. It has its first page for good, and can always hold
//! a frame beside the one that its reader has on loan. The rest is borrowed:
//!
//! - While few rings borrow, each takes 256 KiB of bulk bytes and all its slots. Among many, a ring takes
//!   more only when it has run full, so an all-to-all goes round the same page or two for each peer.
//! - A line that is still in the other core's private cache is slow to get, so long frames go up to four
//!   times faster round a ring that outgrows those caches. One under a sustained load takes all its bulk bytes.
//! - A ring exceeds an even share only while half the budget is free, and gives the excess back only when
//!   hardly any is. The gap between the two keeps pages from coming and going with each round.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{BULK_BYTES, LONG_FRAME, NARROW_BYTES, PAGE};

/// The bulk bytes that a worker's rings may borrow in all.
pub(crate) const BUDGET: u32 = 2 * BULK_BYTES;
/// How many rings the budget serves without stinting. Twice as many may have all their slots.
pub(crate) const FEW: u32 = 16;
/// The bytes of long frames that pay for touching all of a ring's pages.
const SUSTAINED_LOAD: u32 = 2 * BULK_BYTES;
/// Short frames in a row after which the writer keeps to the narrow part, and to its own cache.
const SHORT_RUN: u32 = 16;

/// What a worker's rings have borrowed. They are used under the worker's lock.
#[derive(Default)]
pub(crate) struct Budget {
    /// The bulk bytes that are held, and by how many rings.
    held: AtomicU32,
    borrowers: AtomicU32,
    /// How many rings use all their slots.
    with_slots: AtomicU32,
    /// Counts the bytes of all their long frames.
    long_bytes: AtomicU32,
}

#[cfg(test)]
impl Share {
    /// One of a budget that has nothing left.
    pub(super) fn of_nothing() -> Self {
        let [held, borrowers, with_slots, long_bytes] = [BUDGET, 1000, 2 * FEW, 0].map(Into::into);
        Self::new(Budget { held, borrowers, with_slots, long_bytes }.into())
    }
}

#[derive(Default)]
pub(crate) struct Share {
    budget: Arc<Budget>,
    has_slots: bool,
    bulk: Bulk,
}

#[derive(Default)]
struct Bulk {
    /// How far its pages have been touched.
    held: u32,
    /// How much it has been found to need, by running full.
    needed: u32,
    longest: u32,
    /// The bytes of long frames since the budget's count stood at `since`.
    long_bytes: u32,
    since: u32,
    /// Whether it carries a sustained load, and how many more short frames may go on as if they were part of it.
    is_busy: bool,
    grace: u32,
    /// A payload starts before the first and ends before the second, unless there is no other place for it.
    wanted: u32,
    allowed: u32,
}

impl Share {
    pub(crate) fn new(budget: Arc<Budget>) -> Self {
        Self { budget, has_slots: false, bulk: Bulk::default() }
    }

    /// Whether the ring uses all its slots, and not only those of its first page.
    #[inline]
    pub(super) fn has_slots(&self) -> bool {
        self.has_slots
    }

    /// Takes the other slots if they can be spared, which is sooner for a ring that `is_full`.
    pub(super) fn borrow_slots(&mut self, is_full: bool) -> bool {
        self.has_slots = self.budget.with_slots.load(Relaxed) < if is_full { 2 * FEW } else { FEW };
        self.budget.with_slots.fetch_add(self.has_slots.into(), Relaxed);
        self.has_slots
    }

    pub(super) fn return_slots(&mut self) {
        self.budget.with_slots.fetch_sub(std::mem::take(&mut self.has_slots).into(), Relaxed);
    }

    /// Whether it has bulk bytes to spare.
    #[inline]
    pub(super) fn is_ample(&self) -> bool {
        self.bulk.is_busy || self.budget.borrowers.load(Relaxed) <= FEW
    }

    /// An even share of the budget, and what is free of it.
    #[inline]
    fn even_and_free(&self) -> (u32, u32) {
        let borrowers = self.budget.borrowers.load(Relaxed).max(1);
        (BUDGET / borrowers, BUDGET.saturating_sub(self.budget.held.load(Relaxed)))
    }

    /// Works out where the next payload may lie.
    #[inline]
    pub(super) fn review(&mut self) {
        let ((even, free), held) = (self.even_and_free(), self.bulk.held);
        self.bulk.wanted = match self.bulk.grace {
            1.. => BULK_BYTES,
            0 if self.is_ample() => NARROW_BYTES,
            0 => self.bulk.needed.max(PAGE),
        };
        let beyond = if free < BUDGET / 8 { 0 } else { held + free.saturating_sub(BUDGET / 2) };
        self.bulk.allowed = even.min(held + free).max(beyond).max(PAGE);
    }

    /// Whether a payload may lie between these offsets.
    #[inline]
    pub(super) fn covers(&self, start: u32, end: u32) -> bool {
        start < self.bulk.wanted && end <= self.bulk.allowed
    }

    /// The ring has run full with a payload that would have ended at `end`.
    pub(super) fn need(&mut self, end: u32) {
        self.bulk.needed = self.bulk.needed.max((2 * end).min(NARROW_BYTES));
        self.review();
    }

    /// A payload of `len` bytes is to be written at the offset `start`.
    #[inline]
    pub(super) fn note(&mut self, start: u32, len: usize) {
        if start + len as u32 > self.bulk.held {
            self.hold(start + len as u32);
        }
        let bulk = &mut self.bulk;
        bulk.longest = bulk.longest.max(len as u32);
        if len < LONG_FRAME {
            bulk.grace = bulk.grace.saturating_sub(1);
            return;
        }
        let all = self.budget.long_bytes.load(Relaxed);
        self.budget.long_bytes.store(all.wrapping_add(len as u32), Relaxed);
        if bulk.long_bytes == 0 {
            bulk.since = all;
        }
        bulk.long_bytes += len as u32;
        if bulk.long_bytes >= SUSTAINED_LOAD {
            // Rings that take turns among many go faster for staying small.
            (bulk.is_busy, bulk.long_bytes) =
                (all.wrapping_sub(bulk.since) / FEW < SUSTAINED_LOAD, 0);
        }
        bulk.grace = if bulk.is_busy { SHORT_RUN } else { 0 };
    }

    /// How many bulk bytes it may keep, if others lack what it holds beyond them and its payloads end at `end`.
    #[inline]
    pub(super) fn entitlement(&self, end: u32) -> Option<u32> {
        let (even, free) = self.even_and_free();
        // It would touch that much again at once, in making room beside a frame on loan.
        let most = even.max(3 * self.bulk.longest) + 2 * PAGE;
        (free < BUDGET / 8 && end <= most && self.bulk.held > most.next_multiple_of(PAGE))
            .then(|| even.max(end))
    }

    /// Notes that the pages up to `end` are the ones that it holds.
    pub(super) fn hold(&mut self, end: u32) {
        let held = end.next_multiple_of(PAGE);
        let before = std::mem::replace(&mut self.bulk.held, held);
        self.budget.held.fetch_add(held.wrapping_sub(before), Relaxed);
        self.budget.borrowers.fetch_add(held.min(1).wrapping_sub(before.min(1)), Relaxed);
    }

    pub(super) fn return_bulk(&mut self) {
        self.hold(0);
        self.bulk = Bulk::default();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.return_slots();
        self.return_bulk();
    }
}
