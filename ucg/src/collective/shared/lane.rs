//! The layout of a lane, which one rank writes and the others read.
//!
//! It is a ring of units, counted by a *position* that only grows, from one team to the next too. A
//! slot takes whole units. Its first unit's header says that it is published, and has room for the
//! shortest data. A slot never wraps: one that starts near the end runs on into spare units.

use std::sync::atomic::AtomicU64;

use ucs::Span;

use crate::collective::schedule::Slot;

#[repr(C, align(128))]
pub struct Header {
    /// The slot's position, plus one.
    pub stamp: AtomicU64,
    pub signature: AtomicU64,
}

/// A word that shares its cache lines with no other.
#[repr(C, align(128))]
pub struct Word(pub AtomicU64);

#[repr(C)]
pub struct Progress {
    /// The owner reads no slot before this position any more.
    pub done: Word,
    /// The position of the last collective that it has begun, plus one.
    pub begun: Word,
    /// The core on which it last began one, if the ranks take turns on those.
    pub core: Word,
}

/// The address of a lane that stays mapped.
#[derive(Clone, Copy)]
pub struct Lane(Span);

impl Lane {
    /// One that is never used.
    pub const NONE: Self = Self(Span::EMPTY);
    pub const UNITS: u64 = 256;
    /// How many notes a lane has, and the bytes in each.
    pub const NOTES: usize = 3;
    pub const NOTE: usize = 384;
    /// The most bytes that a header has room for.
    pub const INLINE: usize = size_of::<Header>() - 2 * size_of::<u64>();
    const HEADERS: usize = 4096;
    const DATA: usize = Self::HEADERS + Self::UNITS as usize * size_of::<Header>();
    pub const LEN: usize = Self::DATA + Self::UNITS as usize * Slot::UNIT + Slot::MOST;

    /// # Safety
    /// `memory` has [`Lane::LEN`] bytes, starts at a page, and stays mapped while the lane is used.
    pub unsafe fn new(memory: Span) -> Self {
        Self(memory)
    }

    #[inline(always)]
    fn at<T>(&self, offset: usize) -> &T {
        // SAFETY: the callers' offsets are aligned and within the lane, and their types hold only
        // atomics.
        unsafe { &*self.0.address.add(offset).cast() }
    }

    #[inline(always)]
    pub fn progress(&self) -> &Progress {
        self.at(0)
    }

    #[inline(always)]
    fn header_offset(position: u64) -> usize {
        Self::HEADERS + (position % Self::UNITS) as usize * size_of::<Header>()
    }

    #[inline(always)]
    pub fn header(&self, position: u64) -> &Header {
        self.at(Self::header_offset(position))
    }

    /// Has `hint` ready the cache lines that a slot at `position` would use: only its header,
    /// unless it is short.
    #[inline(always)]
    pub fn ready(&self, position: u64, len: u32, hint: impl Fn(Span)) {
        const LINE: usize = 64;
        let header = Span::new(self.header(position), size_of::<Header>());
        hint(header.take(LINE));
        match len as usize {
            len if len <= Self::INLINE - LINE => {}
            len if len <= Self::INLINE => hint(header.skip(LINE)),
            len if len <= Slot::SHORT => hint(Span::new(self.data(position, len as u32), len)),
            _ => {}
        }
    }

    /// The data of the slot with `len` bytes at `position`.
    #[inline(always)]
    pub fn data(&self, position: u64, len: u32) -> *mut u8 {
        self.0.address.wrapping_add(match len as usize <= Self::INLINE {
            true => Self::header_offset(position) + 2 * size_of::<u64>(),
            false => Self::DATA + (position % Self::UNITS) as usize * Slot::UNIT,
        })
    }

    /// A header and bytes outside the ring, which hold one collective's note at a time.
    pub fn note(&self, index: usize) -> (&Header, Span) {
        assert!(index < Self::NOTES);
        let start = size_of::<Progress>() + index * (size_of::<Header>() + Self::NOTE);
        (self.at(start), self.0.skip(start + 2 * size_of::<u64>()).take(Self::NOTE))
    }
}
