//! One end's mapping of a ring. Only its start is mapped until a payload lies further in, because a whole ring
//! would take a page table of its own in both processes, which is more than most rings hold.

use std::os::fd::BorrowedFd;

use ucs::os::{Mapping, page_size};
use ucs::{Result, Span};

use crate::ring::{BULK_OFFSET, Memory, SIZE};

/// What is mapped at first. It is whole pages of every size.
const START: usize = 64 * 1024;
/// The size of a connection's file, which has two rings.
pub(super) const FILE: usize = 2 * SIZE.next_multiple_of(START);

const _: () = assert!(BULK_OFFSET <= START);

/// The rings of a file.
#[derive(Clone, Copy)]
pub(super) enum Half {
    FromMaker,
    ToMaker,
}

pub(super) struct RingMapping(Mapping);

impl RingMapping {
    pub(super) fn new(file: BorrowedFd<'_>, half: Half) -> Result<Self> {
        Mapping::shared_start(file, half as usize * FILE / 2, SIZE, START.min(SIZE)).map(Self)
    }

    /// # Safety
    /// The result is not used after this is dropped or has [moved](RingMapping::map_all), and every bulk payload is
    /// mapped before it is touched.
    pub(super) unsafe fn memory(&self) -> Memory {
        // SAFETY: any bytes are a ring, and the caller vouches for the rest.
        unsafe { Memory::new(self.0.span()) }
    }

    /// Whether a `payload` of the ring is mapped.
    #[inline]
    pub(super) fn covers(&self, payload: Span) -> bool {
        let mapped = self.0.span();
        payload.address.addr() + payload.len <= mapped.address.addr() + mapped.len
    }

    /// Maps all of the ring, which moves it, and returns where `payload` is then.
    ///
    /// # Safety
    /// On success no earlier address in the ring is used again.
    #[cold]
    pub(super) unsafe fn map_all(&mut self, payload: Span) -> Result<Span> {
        let offset = payload.address.addr() - self.0.span().address.addr();
        // SAFETY: the file was found to be that long, and the caller vouches for the old addresses.
        unsafe { self.0.grow(SIZE)? };
        Ok(self.0.span().skip(offset).take(payload.len))
    }

    /// Gives back the pages that lie wholly behind the first `kept` bytes.
    ///
    /// # Safety
    /// Neither end has a use for their contents.
    pub(super) unsafe fn discard_behind(&self, kept: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.discard_from(kept.next_multiple_of(page_size())) }
    }

    #[cfg(all(test, not(loom)))]
    pub(super) fn span(&self) -> Span {
        self.0.span()
    }
}
