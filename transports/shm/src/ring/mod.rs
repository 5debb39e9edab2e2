//! A ring of frames with one writer and one reader, in memory that both can write.
//!
//! Every frame starts at the next *slot*. A short payload sits behind the mark that says it is ready,
//! and runs on over as many slots as it needs. They are small because a burst goes only as fast as cache
//! lines move. A longer payload sits in the *bulk* bytes, which are taken and freed in order.
//! It may be sent in pieces, with a slot for each, so that the reader copies one while the next is written.
//!
//! A writer uses only its [share](share) of both. It ends a lap of the bulk bytes early by starting the next payload
//! at their beginning, and a lap of the slots with a mark that says so.
//!
//! Marks carry the slot's number, so zeroed memory is an empty ring. The only thing ever cleared is a
//! leftover that would pass for the next mark.
//!
//! Positions count slots and bulk bytes from the start, and wrap at 2³². Neither end trusts what it
//! loads: a faulty peer can garble frames, but cannot cause an access outside the ring.
//!
//! An end that wants to sleep says so, fences, and looks again. The other end looks at that flag
//! at each step, with no fence, and once more behind a fence before it pauses. So one of the two
//! sees the other, and only the end of a burst pays for it. An end that nobody would bring to that pause
//! fences at each step instead.

#[cfg(all(test, loom))]
mod models;
mod reader;
mod share;
#[cfg(all(test, not(loom)))]
mod tests;
mod writer;

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::Relaxed;
#[cfg(not(loom))]
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(loom)]
use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
pub(crate) use reader::{Polled, Reader};
#[cfg(all(test, not(loom)))]
pub(crate) use share::BUDGET;
pub(crate) use share::{Budget, FEW, Share};
use ucs::Span;
use uct::Header;
pub(crate) use writer::Writer;

/// The longest payload.
pub(crate) const MAX_FRAME: usize = if cfg!(loom) { 128 } else { 256 * 1024 };
/// From this length on, what a frame costs is the time to move its cache lines between the cores.
pub(crate) const LONG_FRAME: usize = 2 * 1024;
/// The bulk bytes, and the part of them in which payloads start unless the ring is under a sustained load.
const BULK_BYTES: u32 = if cfg!(loom) { 256 } else { 2 * 1024 * 1024 };
const NARROW_BYTES: u32 = if cfg!(loom) { 256 } else { 256 * 1024 };
const SLOTS: u32 = if cfg!(loom) { 4 } else { 512 };
/// Where a writer that keeps to the ring's first page ends its laps.
const FIRST_SLOTS: u32 = if cfg!(loom) { 2 } else { 110 };
/// The reader hands slots back this many at a time, and half as many at the start of a lap.
const BATCH: u32 = if cfg!(loom) { 2 } else { 128 };
/// The longest payload that may follow its mark, the longest that always does, and the part of one that fits in
/// the mark's own slot.
pub(crate) const INLINE: usize = if cfg!(loom) { SHORT } else { 304 };
const SHORT: usize = 112;
pub(crate) const BODY: usize = if cfg!(loom) { SHORT } else { 16 };
/// The free slots that any frame needs, padding included.
const LONGEST_STEP: u32 = following(1, SHORT) - 1;
/// The free slots that a longer payload needs to follow its mark. The rest hold a frame each, so a ring that is not
/// read takes more such frames than it does of [`SHORT`] bytes.
const SPARE_SLOTS: u32 = 128;
pub(crate) const CACHE_LINE: u32 = 64;
/// The smallest page, by which memory is counted.
const PAGE: u32 = if cfg!(loom) { 128 } else { 4096 };
/// A processor reads ahead as far as the next multiple of this.
const PREFETCH_REACH: u32 = 4096;

/// In a mark: the payload is in the bulk bytes. The bits below hold its length.
const IN_BULK: u32 = 1 << 19;
/// In a mark: there is no frame here, and the next is in the first slot.
const END_OF_LAP: u32 = IN_BULK - 1;
/// In a mark: the lowest bit of the stamp.
const STAMPED: u32 = 1 << 20;

/// Where the bulk bytes start in the shared memory.
pub(crate) const BULK_OFFSET: usize = if cfg!(loom) { 2048 } else { 20 * 1024 };
/// The size of the shared memory.
pub(crate) const SIZE: usize = BULK_OFFSET + BULK_BYTES as usize;

const _: () = {
    assert!(SLOTS.is_power_of_two() && BULK_BYTES.is_power_of_two());
    assert!(MAX_FRAME < END_OF_LAP as usize && stamp(0) != stamp(SLOTS));
    assert!(size_of::<Shared>() <= BULK_OFFSET);
    let first_slots = size_of::<[Slot; FIRST_SLOTS as usize + 1]>();
    assert!(cfg!(loom) || std::mem::offset_of!(Shared, slots) + first_slots <= PAGE as usize);
    // A reader that has received a whole short lap has handed back enough of it for the next to begin.
    assert!(
        LONGEST_STEP <= BATCH / 2 && (cfg!(loom) || BATCH / 2 + 2 * LONGEST_STEP < FIRST_SLOTS)
    );
    // A frame that is still on loan to the reader leaves room for any other, before it or behind it.
    assert!(cfg!(loom) || 3 * MAX_FRAME as u32 + PREFETCH_REACH <= BULK_BYTES);
    assert!(cfg!(loom) || size_of::<Slot>() == 32);
    assert!(following(1, INLINE) - 1 <= SPARE_SLOTS && FIRST_SLOTS < SPARE_SLOTS);
};

/// Wakes the other end.
pub(crate) trait Wake {
    fn wake(&self);

    /// Whether each step must make sure of it, as this end may get no further call.
    fn at_each_step(&self) -> bool;
}

/// Keeps a value out of its neighbours' cache lines, which processors fetch in pairs.
#[repr(C, align(128))]
struct CachePadded<T>(T);

#[repr(C, align(32))]
struct Slot {
    mark: AtomicU32,
    code: AtomicU32,
    word: AtomicU64,
    /// The payload, or its position in the bulk bytes and how many bytes of its frame follow it.
    body: UnsafeCell<[u8; BODY]>,
}

impl Slot {
    #[inline(always)]
    fn header(&self) -> Header {
        Header { code: self.code.load(Relaxed), word: self.word.load(Relaxed) }
    }
}

#[repr(C)]
struct Shared {
    /// The [`Position`] up to which the reader has finished.
    freed: CachePadded<AtomicU64>,
    /// Zero while the reader wants waking, as it may before it has even mapped the ring.
    reader_awake: CachePadded<AtomicU32>,
    /// Not zero while the writer wants waking when there is room.
    writer_blocked: CachePadded<AtomicU32>,
    /// What the writer wants the reader to know of it, which means nothing to the ring.
    note: CachePadded<AtomicU64>,
    slots: [Slot; SLOTS as usize],
    /// The rest of a payload that starts in the last slots.
    overhang: UnsafeCell<[u8; INLINE - BODY]>,
}

/// A place in the stream of frames.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    slot: u32,
    byte: u32,
}

impl Position {
    fn to_bits(self) -> u64 {
        u64::from(self.byte) << 32 | u64::from(self.slot)
    }

    fn from_bits(bits: u64) -> Self {
        Self { slot: bits as u32, byte: (bits >> 32) as u32 }
    }
}

/// The top of the mark of frame `number`. It is never zero, and differs from the last lap's.
#[inline(always)]
const fn stamp(number: u32) -> u32 {
    (number << 1 | 1).wrapping_mul(STAMPED)
}

/// The slot that follows a frame at `number` with `len` bytes behind its mark. One of several slots is
/// padded to the end of a cache line.
#[inline(always)]
const fn following(number: u32, len: usize) -> u32 {
    if len <= BODY {
        return number.wrapping_add(1);
    }
    let slots = 1 + (len - BODY).div_ceil(size_of::<Slot>()) as u32;
    number.wrapping_add(slots + 1) & !1
}

/// The first slot of the lap after that of `number`.
fn next_lap(number: u32) -> u32 {
    (number | (SLOTS - 1)).wrapping_add(1)
}

/// The position of the bulk payload that follows one of `len` bytes at `start`.
fn after(start: u32, len: usize) -> u32 {
    start.wrapping_add((len as u32).next_multiple_of(CACHE_LINE))
}

/// One end's view of a ring's memory.
#[derive(Clone, Copy)]
pub(crate) struct Memory(*mut u8);

// SAFETY: the memory is made to be shared, and belongs to no thread.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    /// `span` is aligned to 128, holds a ring, and outlives every use of the result. Of the bulk bytes it need
    /// hold only those that the caller touches: the two ends just work out their addresses.
    pub(crate) unsafe fn new(span: Span) -> Self {
        Self(span.address)
    }

    #[inline(always)]
    fn shared(&self) -> &Shared {
        // SAFETY: the memory outlives `self`, every field is a cell, and any bits are valid.
        unsafe { &*self.0.cast() }
    }

    #[inline(always)]
    fn slot(&self, number: u32) -> &Slot {
        &self.shared().slots[(number % SLOTS) as usize]
    }

    /// Room for [`INLINE`] bytes behind a slot's mark.
    #[inline(always)]
    fn body(&self, number: u32) -> *mut u8 {
        // From the whole ring's pointer, as a payload runs past its slot.
        self.0.with_addr(self.slot(number).body.get().addr())
    }

    /// The bulk bytes from `position` to their end.
    #[inline(always)]
    fn bulk(&self, position: u32) -> Span {
        Span::new(self.0, SIZE).skip(BULK_OFFSET + (position % BULK_BYTES) as usize)
    }
}
