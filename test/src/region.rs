//! Registered memory, with the means for its owner to look at it.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use ucp::raw::{Registration, RemoteKey, Rights};
use ucp::{Context, MemoryKind, Result};
use ucs::os::Place;

use crate::buffer::Memory;
use crate::{Buffer, Layout};

/// Memory that peers can reach.
pub struct Region {
    /// It goes first, while its memory is still there.
    registration: Option<Registration>,
    buffer: Option<Buffer>,
    memory: Memory,
    kind: MemoryKind,
    key: Vec<u8>,
}

impl Region {
    fn new(context: &Context, registration: Registration, buffer: Option<Buffer>) -> Self {
        let (kind, key) = (registration.kind(), registration.key());
        let memory = Memory::new(context, kind, registration.span());
        Self { registration: Some(registration), buffer, memory, kind, key }
    }

    /// Registers a copy of `bytes`, at an odd address and between guard bytes.
    pub fn register(context: &Context, kind: MemoryKind, bytes: &[u8], rights: Rights) -> Self {
        let buffer = Buffer::new(context, kind, Layout::Contiguous, bytes);
        // SAFETY: the region drops its registration before its buffer.
        let registration = unsafe { context.register_span(buffer.first_run(), rights) }.unwrap();
        Self::new(context, registration, Some(buffer))
    }

    /// Registers memory that nobody can write, for reading.
    pub fn register_static(context: &Context, bytes: &'static [u8]) -> Self {
        // SAFETY: the bytes live for ever, and peers get no right to write them.
        let registration = unsafe { context.register_span(bytes.into(), Rights::READ) }.unwrap();
        Self::new(context, registration, None)
    }

    /// Has the library allocate the memory.
    pub fn allocate(
        context: &Context,
        kind: MemoryKind,
        len: usize,
        place: Option<Place>,
        rights: Rights,
    ) -> Result<Self> {
        Ok(Self::new(context, context.allocate_span(len, kind, place, rights)?, None))
    }

    /// Its key, unpacked afresh.
    pub fn key(&self) -> RemoteKey {
        RemoteKey::from_bytes(&self.key).unwrap()
    }

    /// The address of the byte at `offset`.
    pub fn address(&self, offset: usize) -> u64 {
        (self.memory.span.address.addr() + offset) as u64
    }

    /// The offset of its first word that is aligned to eight bytes.
    pub fn first_word(&self) -> usize {
        self.memory.span.address.align_offset(8)
    }

    /// All its bytes, after a check of any guard bytes.
    #[track_caller]
    pub fn read(&self) -> Vec<u8> {
        self.buffer.as_ref().map_or_else(|| self.part(0, self.memory.span.len), Buffer::read)
    }

    /// Shows `check` all its bytes, with no copy of host memory, after a check of any guard bytes.
    ///
    /// # Safety
    /// No peer writes them meanwhile.
    #[track_caller]
    pub unsafe fn inspect(&self, check: impl FnOnce(&[u8])) {
        // SAFETY: passed on to the caller.
        let image = unsafe { self.buffer.as_ref().map_or(&self.memory, |it| &it.memory).view() };
        check(self.buffer.as_ref().map_or(&image, |buffer| buffer.runs_in(&image)[0]));
    }

    /// Some of its bytes.
    pub fn part(&self, offset: usize, len: usize) -> Vec<u8> {
        self.memory.read(offset..offset + len)
    }

    /// Overwrites some of its bytes.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.memory.write(offset, bytes);
    }

    /// The aligned word at `offset`, which peers may be changing.
    pub fn word(&self, offset: usize) -> u64 {
        let word = self.memory.span.skip(offset).take(8);
        assert!(word.len == 8 && word.address.addr().is_multiple_of(8));
        match self.kind {
            // SAFETY: the word is aligned, and lies in the region.
            MemoryKind::Host => unsafe { AtomicU64::from_ptr(word.address.cast()) }.load(Acquire),
            _ => u64::from_le_bytes(self.part(offset, 8).try_into().unwrap()),
        }
    }

    /// Ends the registration of memory that was not allocated, which stays readable here.
    pub fn deregister(&mut self) {
        assert!(self.buffer.is_some(), "allocated memory goes with its registration");
        self.registration = None;
    }
}
