//! Put, get and atomics on a peer's registered memory. The peer need not call into the library.
//!
//! An access outside the key's range or rights fails at once. A stale key fails a get or a fetch
//! itself; for a put or an update, which may have ended by then, it fails the next flush.

use std::sync::atomic::{AtomicU32, AtomicU64};

use super::operation::{Operation, RawCall, Report};
use super::{Endpoint, Sink, Source};
use crate::raw::{Atomic, AtomicOp, Remote, RemoteKey, Width};

/// Where in a peer's memory the bytes of a buffer go, by offsets from its start. A plain `usize`
/// stands for [`Place::At`].
#[derive(Clone, Debug)]
pub enum Place {
    /// All together, from this offset on.
    At(usize),
    /// In evenly spaced blocks.
    Strided {
        /// The offset of the first block.
        offset: usize,
        /// The bytes in each block, which divides the buffer's length.
        block: usize,
        /// The bytes from the start of each block to the start of the next.
        stride: usize,
    },
    /// In a batch of segments, each an offset and a length. Their lengths add up to the buffer's.
    List(Vec<(usize, usize)>),
}

impl From<usize> for Place {
    #[inline(always)]
    fn from(offset: usize) -> Self {
        Self::At(offset)
    }
}

/// An offset that wraps comes out below the memory, and is refused like any other outside it.
#[inline(always)]
fn address(key: &RemoteKey, offset: usize) -> u64 {
    key.address().wrapping_add(offset as u64)
}

impl Place {
    #[inline(always)]
    fn under(self, key: &RemoteKey) -> Remote {
        match self {
            Self::At(offset) => Remote::At(address(key, offset)),
            Self::Strided { offset, block, stride } => {
                Remote::Strided { address: address(key, offset), block, stride }
            }
            Self::List(list) => {
                Remote::List(list.into_iter().map(|(at, len)| (address(key, at), len)).collect())
            }
        }
    }
}

pub trait Sealed {
    const WIDTH: Width;
}

impl Sealed for u32 {
    const WIDTH: Width = Width::U32;
}

impl Sealed for u64 {
    const WIDTH: Width = Width::U64;
}

/// What atomics work on: `u32` or `u64`, aligned to its size.
pub trait Word: Sealed + Report + Into<u64> {
    /// The standard library's atomic of this size.
    type Atomic;
}

impl Word for u32 {
    type Atomic = AtomicU32;
}

impl Word for u64 {
    type Atomic = AtomicU64;
}

/// An atomic change to a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update<W> {
    /// Adds, wrapping.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Stores.
    Swap(W),
    /// Stores `new` if the word is `expected`.
    CompareSwap {
        /// What the word must be.
        expected: W,
        /// What it then becomes.
        new: W,
    },
}

impl<W: Word> Update<W> {
    #[inline(always)]
    fn into_raw(self) -> Atomic {
        let (op, operand, compare) = match self {
            Self::Add(operand) => (AtomicOp::Add, operand, 0),
            Self::And(operand) => (AtomicOp::And, operand, 0),
            Self::Or(operand) => (AtomicOp::Or, operand, 0),
            Self::Xor(operand) => (AtomicOp::Xor, operand, 0),
            Self::Swap(operand) => (AtomicOp::Swap, operand, 0),
            Self::CompareSwap { expected, new } => (AtomicOp::CompareSwap, new, expected.into()),
        };
        Atomic { op, width: W::WIDTH, operand: operand.into(), compare }
    }
}

impl Endpoint {
    /// Writes `data` into the peer's memory. It ends when the buffer is free again; a
    /// [flush](Endpoint::flush) tells that the data has arrived.
    #[inline(always)]
    pub fn put<'a, B: Source>(
        &'a self,
        key: &'a RemoteKey,
        place: impl Into<Place>,
        data: B,
    ) -> Operation<'a, B> {
        self.reading(RawCall::Put(self.peer, key, place.into().under(key)), data)
    }

    /// Fills `buffer` from the peer's memory.
    #[inline(always)]
    pub fn get<'a, B: Sink>(
        &'a self,
        key: &'a RemoteKey,
        place: impl Into<Place>,
        buffer: B,
    ) -> Operation<'a, B> {
        self.filling(RawCall::Get(self.peer, key, place.into().under(key)), buffer)
    }

    /// A put, and then a change to the `signal` word, given by its key and offset. A peer that sees the
    /// change sees all the data.
    pub fn put_with_signal<'a, B: Source>(
        &'a self,
        key: &'a RemoteKey,
        place: impl Into<Place>,
        data: B,
        signal: (&'a RemoteKey, usize, Update<impl Word>),
    ) -> Operation<'a, B> {
        let signal = (signal.0, address(signal.0, signal.1), signal.2.into_raw());
        self.reading(RawCall::PutWithSignal(self.peer, key, place.into().under(key), signal), data)
    }

    /// Changes the word at `offset`. As with a put, a flush tells that it has been done.
    #[inline(always)]
    pub fn update<'a>(
        &'a self,
        key: &'a RemoteKey,
        offset: usize,
        update: Update<impl Word>,
    ) -> Operation<'a> {
        self.atomic(key, offset, update.into_raw(), false)
    }

    /// Changes the word at `offset`, and reports what it was before.
    #[inline(always)]
    pub fn fetch<'a, W: Word>(
        &'a self,
        key: &'a RemoteKey,
        offset: usize,
        update: Update<W>,
    ) -> Operation<'a, (), W> {
        self.atomic(key, offset, update.into_raw(), true)
    }

    #[inline(always)]
    fn atomic<'a, T: Report>(
        &'a self,
        key: &'a RemoteKey,
        offset: usize,
        atomic: Atomic,
        fetch: bool,
    ) -> Operation<'a, (), T> {
        let (peer, address) = (self.peer, address(key, offset));
        Operation::bare(self.worker(), RawCall::Atomic { peer, key, address, atomic, fetch })
    }

    /// Maps the peer's memory into this process, if it can be. [`RemoteKey::mapping`] then gives a
    /// direct pointer. Puts and gets use the mapping without being asked.
    pub fn map<'a>(&'a self, key: &'a RemoteKey) -> Operation<'a> {
        Operation::bare(self.worker(), RawCall::Map(self.peer, key))
    }
}
