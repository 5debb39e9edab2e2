//! A team's lanes on one host, as one of its members uses them.
//!
//! All members move along their lanes in step: a collective's slots have the same positions in
//! each. A member writes a slot only when all the others are done with what was there a lap before.
//! Lengths and offsets come from this rank's own schedule, so nothing that another writes can lead
//! out of bounds.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use nix::sched::sched_getcpu;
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

/// A member says how far it has read only once in so many units. A writer that has come a lap ahead
/// polls that word, and would take its line away between any two stores.
const STRIDE: u64 = 16;
/// How many short slots ahead cache lines are asked for. A line's way between cores that share no
/// cache takes as long as that many short calls.
const AHEAD: u32 = 4;

pub struct Board {
    /// It has none where the team uses messages.
    lanes: Box<[Lane]>,
    own: Lane,
    others: Box<[Lane]>,
    me: usize,
    /// The position of the current schedule's first slot.
    base: u64,
    /// All the others are known to be done up to here.
    floor: u64,
    /// From here on, it is worth saying how far this member has read.
    next_release: u64,
    signature: u64,
    /// The core that this member has noted, if the members take turns on those.
    core: Option<u64>,
}

impl Default for Board {
    fn default() -> Self {
        let (lanes, others, me, base, floor, next_release, signature, core) = Default::default();
        Self { lanes, own: Lane::NONE, others, me, base, floor, next_release, signature, core }
    }
}

impl Board {
    /// `base` is at or after the end of all that the lanes have held, none of which is read any
    /// more.
    pub fn new(lanes: Box<[Lane]>, me: usize, base: u64) -> Self {
        let (own, others) = (lanes[me], [&lanes[..me], &lanes[me + 1..]].concat().into());
        own.progress().done.0.store(base, Release);
        Self { lanes, own, others, me, base, floor: base, ..Self::default() }
    }

    /// Says that the members take turns on the cores.
    pub fn set_crowded(&mut self) {
        self.core = Some(u64::MAX);
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.lanes.len()
    }

    #[inline(always)]
    pub fn me(&self) -> usize {
        self.me
    }

    /// The other members, with their lanes.
    #[inline(always)]
    fn others(&self) -> impl Iterator<Item = (usize, &Lane)> {
        let member = |index| index + usize::from(index >= self.me);
        self.others.iter().enumerate().map(move |(index, lane)| (member(index), lane))
    }

    /// Starts a collective, whose slots and notes carry its `signature`.
    #[inline(always)]
    pub fn begin(&mut self, signature: u64) {
        self.signature = signature;
    }

    /// Tells the others that this member has left every note that it will leave first.
    #[inline(always)]
    pub fn enter(&mut self) {
        self.own.progress().begun.0.store(self.base + 1, Release);
        if self.core.is_some() {
            self.note_core();
        }
    }

    #[cold]
    fn note_core(&mut self) {
        let core = sched_getcpu().unwrap_or(0) as u64;
        if self.core.replace(core) != Some(core) {
            self.own.progress().core.0.store(core, Relaxed);
        }
    }

    /// Whether the members take turns on the cores, and none that shares this one's has yet to
    /// publish `slot`. Giving the core up would then only wake another that waits.
    #[inline(never)]
    pub fn awaits_other_cores(&self, slot: Slot) -> bool {
        let position = self.base + u64::from(slot.at);
        let is_due = |lane: &Lane| lane.header(position).stamp.load(Relaxed) != position + 1;
        self.core.is_some_and(|core| {
            !self.others.iter().any(|it| it.progress().core.0.load(Relaxed) == core && is_due(it))
        })
    }

    #[inline(always)]
    pub fn data(&self, member: usize, slot: Slot) -> Span {
        self.data_in(&self.lanes[member], slot)
    }

    #[inline(always)]
    pub fn own_data(&self, slot: Slot) -> Span {
        self.data_in(&self.own, slot)
    }

    #[inline(always)]
    fn data_in(&self, lane: &Lane, slot: Slot) -> Span {
        Span::new(lane.data(self.base + u64::from(slot.at), slot.len), slot.len as usize)
    }

    #[inline(always)]
    pub fn claim(&mut self, slot: Slot) -> Result<(), Obstacle> {
        let end = self.base + u64::from(slot.end);
        if self.floor + Lane::UNITS >= end { Ok(()) } else { self.await_readers(end - Lane::UNITS) }
    }

    #[inline(never)]
    fn await_readers(&mut self, position: u64) -> Result<(), Obstacle> {
        let mut least = u64::MAX;
        for (member, lane) in self.others() {
            least = least.min(lane.progress().done.0.load(Acquire));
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
        let position = self.base + u64::from(slot.at);
        self.stamp(self.own.header(position), position);
        // Readers still hold the next slot's lines from the last lap. Taking them now spares it that
        // wait.
        self.own.ready(self.base + u64::from(slot.end), slot.len, prefetch::claim);
    }

    #[inline(always)]
    pub fn await_one(&self, member: usize, slot: Slot) -> Result<(), Obstacle> {
        let position = self.base + u64::from(slot.at);
        self.check(member, self.lanes[member].header(position), position)
    }

    #[inline(always)]
    pub fn await_all(&mut self, slot: Slot) -> Result<(), Obstacle> {
        let position = self.base + u64::from(slot.at);
        for (member, lane) in self.others() {
            self.check(member, lane.header(position), position)?;
        }
        // They are in this schedule, and so are done with the earlier ones.
        self.floor = self.floor.max(self.base);
        Ok(())
    }

    #[inline(always)]
    pub fn look_ahead(&self, slot: Slot, is_writer: bool) {
        let later = self.base + u64::from(slot.at + AHEAD);
        if is_writer {
            return self.own.ready(later, slot.len, prefetch::claim);
        }
        for lane in &self.others {
            if slot.len as usize <= Lane::INLINE {
                lane.ready(later, slot.len, prefetch::fetch);
                continue;
            }
            // Asking for many lines that are yet to be written would take them from the writer.
            let sooner = later - u64::from(AHEAD / 2);
            lane.ready(later, 0, prefetch::fetch);
            if lane.header(sooner).stamp.load(Relaxed) == sooner + 1 {
                lane.ready(sooner, slot.len, prefetch::fetch);
            }
        }
    }

    #[inline(always)]
    pub fn release(&mut self, units: u32) {
        let position = self.base + u64::from(units);
        if position >= self.next_release {
            self.own.progress().done.0.store(position, Release);
            self.next_release = position + STRIDE;
        }
    }

    /// Says that this member reads nothing more.
    pub fn leave(&self) {
        self.own.progress().done.0.store(self.base, Release);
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
        let (header, room) = self.own.note(index);
        // A note that replaces one of the same collective finds its stamp set, so its bytes are the flag.
        fence(Release);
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
        self.lanes[member].progress().begun.0.load(Acquire) > self.base
    }

    /// A note that has been [awaited](Board::await_note).
    pub fn read_note<T: FromBytes>(&self, member: usize, index: usize) -> T {
        // SAFETY: the lane is mapped.
        let note = unsafe { self.lanes[member].note(index).1.split() }.expect("a note has room").0;
        // It pairs with the fence in `leave_note`.
        fence(Acquire);
        note
    }
}
