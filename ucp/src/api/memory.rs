//! Memory that peers can reach.
//!
//! They write it at any time, so no reference to its bytes is ever made. It is copied in and out, or
//! used through atomic words.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::{Ordering, fence};

use maybe_dangling::MaybeDangling;
use ucs::{MemoryKind, Result, Span, error};
use uct::Piece;

use super::buffer::{Describe, Notes, Readable, Writable};
use super::layout::{span_of, within};
use super::widths::Widths;
use super::{Failed, Sink, Source, Word};
use crate::Context;
use crate::raw::{Registration, RemoteKey, Rights};

/// Registered memory, and the buffer `B` that it lies in unless UCR allocated it. Peers that have its
/// [key](Memory::key) reach it through any worker of the context. It is also a [`Source`] and a [`Sink`].
///
/// Dropping it makes the key stale, and returns once no peer's operation touches the memory.
pub struct Memory<B = ()> {
    registration: ManuallyDrop<Registration>,
    /// `None` once the registration has been dropped.
    buffer: Option<MaybeDangling<B>>,
    context: Context,
    is_writable: bool,
    /// `None` if it lies in another `Memory`, which then hands out the words.
    widths: Option<Widths>,
}

impl Context {
    /// Allocates `len` bytes. Host memory is zeroed, and with all rights it is the fastest kind: peers
    /// on this host map it, and reach it by load and store.
    pub fn allocate(&self, len: usize, kind: MemoryKind, rights: Rights) -> Result<Memory> {
        let registration = self.allocate_span(len, kind, None, rights)?;
        Ok(Memory::new(self, registration, MaybeDangling::new(()), true, false))
    }

    /// Registers a contiguous buffer, after waiting for any GPU work that is queued on it.
    pub fn register<B: Source + Sink + 'static>(
        &self,
        buffer: B,
        rights: Rights,
    ) -> Result<Memory<B>, Failed<B>> {
        self.register_as(buffer, B::room, rights, true)
    }

    /// Registers a contiguous buffer that nobody may write, such as `Bytes` or an `Arc<[T]>`.
    pub fn register_read_only<B: Source + 'static>(
        &self,
        buffer: B,
    ) -> Result<Memory<B>, Failed<B>> {
        self.register_as(buffer, B::data, Rights::READ, false)
    }

    /// Gives one of this context's [raw](crate::raw) registrations the safe interface. `owner` is dropped
    /// once the registration has ended.
    ///
    /// # Safety
    /// Its memory is writable while `owner` lives, and nobody makes a reference to its bytes.
    pub unsafe fn adopt(
        &self,
        registration: Registration,
        owner: impl Send + Sync + 'static,
    ) -> Memory {
        registration.keep(Box::new(owner));
        Memory::new(self, registration, MaybeDangling::new(()), true, false)
    }

    fn register_as<B>(
        &self,
        buffer: B,
        how: Describe<B>,
        rights: Rights,
        is_writable: bool,
    ) -> Result<Memory<B>, Failed<B>> {
        let (mut buffer, mut notes) = (MaybeDangling::new(buffer), Notes::default());
        let mut is_nested = false;
        let registered = span_of(&mut *buffer, how, &mut notes).and_then(|span| {
            notes.check(self)?;
            is_nested = notes.is_shared;
            notes.wait()?;
            // SAFETY: the buffer outlives the registration, and is not handed out before that ends.
            unsafe { self.register_span(span, rights) }
        });
        match registered {
            Ok(registration) => Ok(Memory::new(self, registration, buffer, is_writable, is_nested)),
            Err(error) => Err(Failed { error, buffer: MaybeDangling::into_inner(buffer) }),
        }
    }
}

impl<B> Memory<B> {
    fn new(
        context: &Context,
        registration: Registration,
        buffer: MaybeDangling<B>,
        is_writable: bool,
        is_nested: bool,
    ) -> Self {
        let (registration, buffer) = (ManuallyDrop::new(registration), Some(buffer));
        let widths = (!is_nested).then(Widths::default);
        Self { registration, buffer, context: context.clone(), is_writable, widths }
    }

    /// Ends the registration. If that panics, as it may inside a packer, peers may still be at the
    /// buffer, so it is leaked.
    fn release(&mut self) -> Option<B> {
        let buffer = ManuallyDrop::new(self.buffer.take()?);
        // SAFETY: the buffer was there, so this is the first time, and the callers give `self` up.
        unsafe { ManuallyDrop::drop(&mut self.registration) };
        Some(MaybeDangling::into_inner(ManuallyDrop::into_inner(buffer)))
    }

    /// The key to it. Send [its bytes](RemoteKey::to_bytes) only to peers that may use it.
    pub fn key(&self) -> RemoteKey {
        RemoteKey::from_bytes(&self.registration.key()).expect("our own key is well formed")
    }

    /// Its address and length, for a kernel or for foreign code.
    pub fn span(&self) -> Span {
        self.registration.span()
    }

    /// Its kind.
    pub fn kind(&self) -> MemoryKind {
        self.registration.kind()
    }

    /// What the [raw](crate::raw) interface knows it by.
    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// Ends the registration, and hands the buffer back.
    pub fn into_inner(mut self) -> B {
        self.release().expect("it is released once")
    }

    /// Fills the contiguous buffer `to` with the bytes from `offset` on. Bytes that a peer or another
    /// thread is writing meanwhile may be old or new. An aligned word of host memory is loaded whole.
    pub fn read<S: Sink>(&self, offset: usize, mut to: S) -> Result<()> {
        let mut notes = Notes::default();
        let to = span_of(&mut to, S::room, &mut notes)?;
        let from = within(self.readable(&mut notes), offset, to.len)?;
        self.copy(from, to, from, notes)
    }

    /// Stores the contiguous buffer `from` at `offset`. Others may use those bytes meanwhile, and an
    /// aligned word of host memory is stored whole.
    pub fn write<S: Source>(&self, offset: usize, mut from: S) -> Result<()> {
        let mut notes = Notes::default();
        let from = span_of(&mut from, S::data, &mut notes)?;
        let to = within(self.writable(&mut notes)?, offset, from.len)?;
        self.copy(from, to, to, notes)
    }

    /// The aligned word of host memory at `offset`, as an `AtomicU32` or `AtomicU64`. It is atomic with
    /// the peers' [updates](crate::Endpoint::update). Load a signal with `Acquire`.
    ///
    /// Each aligned eight bytes are one `u64` or two `u32`s, as they are first asked for. The other width
    /// is then refused.
    pub fn word<W: Word>(&self, offset: usize) -> Result<&W::Atomic> {
        let span = within(self.writable(&mut Notes::default())?, offset, size_of::<W>())?;
        let word = span.address.cast::<W::Atomic>();
        if self.kind() != MemoryKind::Host || !word.is_aligned() {
            return Err(error!(InvalidInput, "offset {offset} is no aligned word of host memory"));
        }
        let nested =
            || error!(InvalidInput, "it lies in another `Memory`; take the word from that");
        self.widths.as_ref().ok_or_else(nested)?.claim(self.span(), span)?;
        // SAFETY: it is in range, aligned and writable, and every reference to its bytes has this type.
        Ok(unsafe { &*word })
    }

    fn readable(&self, notes: &mut Notes) -> Span {
        notes.is_shared = true;
        notes.on_device |= self.kind() != MemoryKind::Host;
        self.span()
    }

    pub(super) fn writable(&self, notes: &mut Notes) -> Result<Span> {
        match self.is_writable {
            true => Ok(self.readable(notes)),
            false => Err(error!(AccessDenied, "the memory was registered as read-only")),
        }
    }

    /// Copies between two checked spans of one length, of which `own` is this memory's.
    fn copy(&self, from: Span, to: Span, own: Span, notes: Notes) -> Result<()> {
        if from.address.addr().abs_diff(to.address.addr()) < from.len {
            return Err(error!(InvalidInput, "the source and the destination overlap"));
        }
        let on_device = notes.on_device;
        notes.wait()?;
        if on_device && from.len > 0 {
            // SAFETY: the caller holds both buffers, and the copy ends before it returns.
            return unsafe { self.context.device()?.copy(&[Piece { from, to }]) }?.wait();
        }
        // The copy follows a signal that was read, and a flag that is written follows its data.
        fence(Ordering::AcqRel);
        // SAFETY: the caller holds both buffers, which are host memory and do not overlap.
        unsafe { from.race_to(to, own.address) };
        Ok(())
    }
}

impl<B> Drop for Memory<B> {
    fn drop(&mut self) {
        self.release();
    }
}

impl<B: Send + Sync> Readable for Memory<B> {
    fn extent(&self, notes: &mut Notes) -> Result<Span> {
        Ok(self.readable(notes))
    }
}

impl<B: Send> Writable for Memory<B> {
    fn extent_mut(&mut self, notes: &mut Notes) -> Result<Span> {
        self.writable(notes)
    }
}

impl<B> fmt::Debug for Memory<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(&self.key()).finish()
    }
}
