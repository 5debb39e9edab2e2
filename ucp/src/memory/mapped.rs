//! Registered host memory that this process can reach by load and store.

use std::marker::PhantomData;

use ucs::{Result, Span};

use super::Atomic;
use crate::data::{Buffer, Bytes};

/// Bytes of a region or of a key's mapping, whose range and rights have been checked.
#[derive(Clone, Copy)]
pub struct Mapped<'a>(Span, PhantomData<&'a ()>);

impl Mapped<'_> {
    /// # Safety
    /// `span` is host memory that stays mapped while the result is used.
    #[inline(always)]
    pub(super) unsafe fn new(span: Span) -> Self {
        Self(span, PhantomData)
    }

    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        // SAFETY: it is mapped.
        unsafe { Bytes::new(self.0) }
    }

    pub fn store(self, bytes: Bytes) {
        // SAFETY: it is mapped.
        unsafe { bytes.span().store_to(self.0) };
    }

    /// Fills it with host data that is ready and not packed, from `offset` on.
    #[inline(always)]
    pub fn store_from(self, buffer: &mut Buffer, offset: usize) -> Result<()> {
        // SAFETY: it is mapped.
        unsafe { buffer.gather(offset, self.0) }.map(drop)
    }

    /// Does an atomic on it, which is one word, and returns its old value.
    #[inline(always)]
    pub fn apply(self, atomic: &Atomic) -> Result<u64> {
        atomic.check_alignment(self.0.address as u64)?;
        // SAFETY: it is mapped and aligned.
        Ok(unsafe { atomic.apply(self.0.address) })
    }
}
