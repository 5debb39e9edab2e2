//! Bytes that may be read for now, though a peer may be writing them.

use std::marker::PhantomData;

use ucs::{Error, Result, Span, error};
use zerocopy::FromBytes;

/// Readable host memory, such as a frame's payload. It is no slice, because a faulty peer may change it, so
/// whatever is checked is copied first.
#[derive(Clone, Copy)]
pub struct Bytes<'a>(Span, PhantomData<&'a [u8]>);

impl Bytes<'_> {
    /// # Safety
    /// `span` is readable host memory for as long as the result is used.
    #[inline(always)]
    pub unsafe fn new(span: Span) -> Self {
        Self(span, PhantomData)
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.0
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn take(self, len: usize) -> Self {
        Self(self.0.take(len), self.1)
    }

    #[inline(always)]
    pub fn skip(self, len: usize) -> Self {
        Self(self.0.skip(len), self.1)
    }

    /// Takes a `T` off the front.
    pub fn read<T: FromBytes>(&mut self) -> Result<T> {
        // SAFETY: the span is readable.
        let (value, rest) = unsafe { self.0.split() }.ok_or_else(malformed)?;
        self.0 = rest;
        Ok(value)
    }

    /// Copies as much as fits, and returns how much.
    #[inline(always)]
    pub fn copy_to(self, room: &mut [u8]) -> usize {
        // SAFETY: the span is readable, and cannot overlap what is borrowed exclusively.
        unsafe { self.0.copy_to(room.into()) }
    }

    #[inline]
    pub fn append_to(self, vector: &mut Vec<u8>) {
        // SAFETY: the span is readable.
        unsafe { self.0.append_to(vector) }
    }

    #[inline]
    pub fn to_vec(self) -> Vec<u8> {
        let mut vector = Vec::with_capacity(self.len());
        self.append_to(&mut vector);
        vector
    }
}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self(bytes.into(), PhantomData)
    }
}

#[cold]
pub fn malformed() -> Error {
    error!(Protocol, "a malformed frame arrived")
}
