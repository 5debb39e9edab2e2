//! Atomic operations on one word.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use ucs::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// What an atomic operation does with its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum AtomicOp {
    /// Adds it, wrapping.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Stores it.
    Swap,
    /// Stores it if the word equals [`Atomic::compare`].
    CompareSwap,
}

/// The size of a word, which must also be its alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Width {
    /// Four bytes.
    U32 = 4,
    /// Eight bytes.
    U64 = 8,
}

/// One atomic operation. For a 32-bit word only the low halves of its values count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// What it does.
    pub op: AtomicOp,
    /// The size of the word.
    pub width: Width,
    /// Its operand.
    pub operand: u64,
    /// What [`AtomicOp::CompareSwap`] expects.
    pub compare: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct AtomicFields {
    operand: u64,
    compare: u64,
    op: u8,
    width: u8,
}

impl Atomic {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.width as usize
    }

    pub(crate) fn encode(&self) -> AtomicFields {
        AtomicFields {
            operand: self.operand,
            compare: self.compare,
            op: self.op as u8,
            width: self.width as u8,
        }
    }

    pub(crate) fn decode(
        AtomicFields { operand, compare, op, width }: AtomicFields,
    ) -> Result<Self> {
        Ok(Self {
            op: crate::wire::decode(op)?,
            width: crate::wire::decode(width)?,
            operand,
            compare,
        })
    }

    #[inline(always)]
    pub(crate) fn check_alignment(&self, address: u64) -> Result<()> {
        #[cold]
        fn misaligned(len: usize, address: u64) -> ucs::Error {
            error!(InvalidInput, "an atomic on {len} bytes at {address:#x} is not aligned")
        }
        if address & (self.len() as u64 - 1) == 0 {
            Ok(())
        } else {
            Err(misaligned(self.len(), address))
        }
    }

    /// Carries it out, and returns the word's old value.
    ///
    /// # Safety
    /// `word` is aligned, writable host memory.
    #[inline]
    pub(super) unsafe fn apply(&self, word: *mut u8) -> u64 {
        macro_rules! on {
            ($atomic:ty, $int:ty) => {{
                // SAFETY: passed on to the caller.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as $int;
                u64::from(match self.op {
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap => word
                        .compare_exchange(self.compare as $int, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                })
            }};
        }
        match self.width {
            Width::U32 => on!(AtomicU32, u32),
            Width::U64 => on!(AtomicU64, u64),
        }
    }
}
