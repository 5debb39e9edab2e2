//! A team's lanes on one host, as one of its members uses them.
//!
//! All members move along their lanes in step: a collective's slots have the same positions in
//! each. A member writes a slot only when all the others are done with what was there a lap before.
//! Lengths and offsets come from this rank's own schedule, so nothing that another writes can lead
//! out of bounds.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucs::{Span, prefetch};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lane::{Header, Lane};
use crate::collective::schedule::Slot;

/// What keeps a member from going on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// This member has yet to come so far.
    Behind(usize),
    /// This member is in another call.
    Differs(usize),
}

/// It has no lanes where the team uses messages.
#[derive(Default)]
pub struct Board {
    lanes: Box<[Lane]>,
    me: usize,
    /// The position of the current schedule's first slot.
    base: u64,
    /// All the others are known to be done up to here.
    floor: u64,
    signature: u64,
}

impl Board {
    /// `base` is at or after the end of all that the lanes have held, none of which is read any
    /// more.
    pub fn new(lanes: Box<[Lane]>, me: usize, base: u64) -> Self {
        lanes[me].progress().done.store(base, Release);
        Self { lanes, me, base, floor: base, signature: 0 }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.lanes.len()
    }

    #[inline(always)]
    pub fn me(&self) -> usize {
        self.me
    }

    #[inline(always)]
    fn others(&self) -> impl Iterator<Item = (usize, &Lane)> {
        self.lanes.iter().enumerate().filter(|it| it.0 != self.me)
    }

    /// Starts a collective that uses the board.
    #[inline(always)]
    pub fn begin(&mut self, signature: u64) {
        self.signature = signature;
    }

    /// Tells the others that this member has left every note that it will leave first.
    #[inline(always)]
    pub fn enter(&self) {
        self.lanes[self.me].progress().begun.store(self.base + 1, Release);
    }

    #[inline(always)]
    pub fn data(&self, member: usize, slot: Slot) -> Span {
        Span::new(
            self.lanes[member].data(self.base + u64::from(slot.at), slot.len),
            slot.len as usize,
        )
    }

    #[inline(always)]
    pub fn claim(&mut self, slot: Slot) -> Result<(), Obstacle> {
        let needed = (self.base + u64::from(slot.end())).saturating_sub(Lane::UNITS);
        if self.floor >= needed { Ok(()) } else { self.await_readers(needed) }
    }

    fn await_readers(&mut self, position: u64) -> Result<(), Obstacle> {
        let mut least = u64::MAX;
        for (member, lane) in self.others() {
            least = least.min(lane.progress().done.load(Acquire));
            if least < position {
                return Err(Obstacle::Behind(member));
            }
        }
        self.floor = least;
        Ok(())
    }

    /// Whether the others are done with all that this member has published.
    pub fn is_drained(&mut self) -> bool {
        self.await_readers(self.base).is_ok()
    }

    #[inline(always)]
    fn stamp(&self, header: &Header, position: u64) {
        header.signature.store(self.signature, Relaxed);
        header.stamp.store(position + 1, Release);
    }

    #[inline(always)]
    fn check(&self, member: usize, header: &Header, position: u64) -> Result<(), Obstacle> {
        if header.stamp.load(Acquire) != position + 1 {
            Err(Obstacle::Behind(member))
        } else if header.signature.load(Relaxed) != self.signature {
            Err(Obstacle::Differs(member))
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub fn publish(&self, slot: Slot) {
        let (lane, position) = (&self.lanes[self.me], self.base + u64::from(slot.at));
        self.stamp(lane.header(position), position);
        // Readers still hold the next header's line from the last lap. Taking it now spares the
        // next slot that wait.
        prefetch::claim(lane.first_lines(self.base + u64::from(slot.end()), slot.len));
    }

    #[inline(always)]
    pub fn await_one(&self, member: usize, slot: Slot) -> Result<(), Obstacle> {
        let position = self.base + u64::from(slot.at);
        self.check(member, self.lanes[member].header(position), position)
    }

    #[inline(always)]
    pub fn await_all(&mut self, slot: Slot) -> Result<(), Obstacle> {
        let position = self.base + u64::from(slot.at);
        self.others()
            .try_for_each(|(member, lane)| self.check(member, lane.header(position), position))?;
        // They are in this schedule, and so are done with the earlier ones.
        self.floor = self.floor.max(self.base);
        Ok(())
    }

    #[inline(always)]
    pub fn look_ahead(&self, slot: Slot) {
        let position = self.base + u64::from(slot.end());
        self.others().for_each(|(_, lane)| prefetch::fetch(lane.first_lines(position, slot.len)));
    }

    #[inline(always)]
    pub fn release(&self, units: u32) {
        self.lanes[self.me].progress().done.store(self.base + u64::from(units), Release);
    }

    /// Ends a schedule that has taken `units`.
    #[inline(always)]
    pub fn advance(&mut self, units: u32) {
        if units > 0 {
            self.release(units);
            self.base += u64::from(units);
        }
    }

    /// Leaves the note with this index for the current collective. The caller's protocol must
    /// ensure that nobody still reads the last one.
    pub fn leave_note<T: IntoBytes + Immutable>(&self, index: usize, note: &T) {
        const { assert!(size_of::<T>() <= Lane::NOTE) };
        let (header, room) = self.lanes[self.me].note(index);
        // SAFETY: the room is this rank's own.
        unsafe { Span::from(note.as_bytes()).copy_to(room) };
        self.stamp(header, self.base);
    }

    /// Whether `member` has left that note.
    pub fn await_note(&self, member: usize, index: usize) -> Result<(), Obstacle> {
        self.check(member, self.lanes[member].note(index).0, self.base)
    }

    /// Whether `member` has [entered](Board::enter) the current collective, or gone past it.
    pub fn has_entered(&self, member: usize) -> bool {
        self.lanes[member].progress().begun.load(Acquire) > self.base
    }

    /// A note that has been [awaited](Board::await_note).
    pub fn read_note<T: FromBytes>(&self, member: usize, index: usize) -> T {
        // SAFETY: the lane is mapped.
        unsafe { self.lanes[member].note(index).1.split() }.expect("a note has room").0
    }
}
