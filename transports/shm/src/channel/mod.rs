//! A channel made of two rings and a doorbell.
//!
//! Each end creates the ring that it writes, and passes it as the first descriptor on the socket. So
//! it can send at once, and what it has sent outlives it, mapped by the peer or not. No frame
//! overtakes a descriptor: while the kernel refuses one, the channel is full.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;
use std::time::{Duration, Instant};

use ucs::os::{Mapping, Socket, create_shared, page_size};
use ucs::{Error, MemoryKind, Result, Settings, Span, error};
use uct::{
    Attributes, Capabilities, Channel, Control, Cost, Frame, Header, Interface, Reach, Sent, Token,
    Transport,
};

use crate::doorbell::Doorbell;
use crate::ring::{self, Memory, Polled, Reader, Writer};
use crate::stores::Stores;

/// How long a ring lies unused before its pages are given back.
const IDLE: Duration = Duration::from_secs(1);

/// A frame that its reader waits for is cut into pieces this long. The last has at least the
/// second figure.
const PIECE: usize = 8 * 1024;
const LAST_PIECE: usize = 3 * 1024;

const ATTRIBUTES: Attributes = Attributes {
    name: "shm",
    aliases: &["sm", "mm", "posix", "sysv"],
    capabilities: Capabilities::CHANNEL.union(Capabilities::DESCRIPTORS),
    reach: Reach::Host,
    memory: &[MemoryKind::Host],
    cost: Cost { latency: 110.0, overhead: 12.0, bandwidth: 11.0 },
    max_frame: ring::MAX_FRAME,
    fragment: 32 * 1024,
};

/// Frames between processes on one host, through shared memory.
#[derive(Clone, Debug, Default)]
pub struct SharedMemory {
    /// Whether no service thread flushes a burst whose sender has stopped calling.
    is_unserved: bool,
}

impl SharedMemory {
    /// The transport. It holds nothing until a channel is opened.
    pub fn new(settings: &Settings) -> Self {
        Self { is_unserved: !settings.service_thread }
    }
}

impl Transport for SharedMemory {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn interface(&self) -> Result<Box<dyn Interface>> {
        Ok(Box::new(self.clone()))
    }
}

impl Interface for SharedMemory {
    fn channel(&mut self, control: Control, _: Token) -> Result<Box<dyn Channel>> {
        match control {
            Control::Socket(socket) => Ok(Box::new(Rings::new(socket, self.is_unserved)?)),
            Control::Myself => Err(error!(Unsupported, "shm needs a Unix socket to its peer")),
        }
    }
}

/// One end of a [`SharedMemory`] channel.
pub struct Rings {
    writer: Writer,
    stores: Stores,
    /// Absent until the peer's ring has come, and again once the failure has been reported.
    reader: Option<Reader>,
    /// Why the channel is broken.
    failure: Option<Error>,
    doorbell: Doorbell,
    outgoing: Mapping,
    incoming: Option<Mapping>,
    /// The room that a broken channel reserves.
    nowhere: Vec<u8>,
    /// How many frames had been received when the last long burst was sent.
    answered: u32,
    /// How many frames had been sent at the last call to `trim`.
    seen: u32,
    trim_at: Option<Instant>,
}

impl Rings {
    fn new(socket: Socket, is_unserved: bool) -> Result<Self> {
        let file = create_shared("ucr-ring", ring::SIZE)?;
        let outgoing = Mapping::shared(&file, 0, ring::SIZE, None)?;
        let mut rings = Self {
            // SAFETY: the pages are zeroed, and are unmapped only when the writer is dropped.
            writer: Writer::new(unsafe { Memory::new(outgoing.span()) }),
            stores: Stores::default(),
            reader: None,
            failure: None,
            doorbell: Doorbell::new(socket, is_unserved),
            outgoing,
            incoming: None,
            nowhere: Vec::new(),
            answered: 0,
            seen: 0,
            trim_at: None,
        };
        rings.send_descriptor(file.as_fd()).map(|()| rings)
    }

    /// Breaks the channel. The first cause is the one that is reported.
    #[cold]
    fn fail(&mut self, cause: Error) {
        self.writer.stop();
        self.doorbell.hang_up();
        self.failure.get_or_insert(cause);
    }

    #[cold]
    fn reserve_behind_descriptors(&mut self, len: usize) -> Result<Option<Span>> {
        if self.doorbell.catch_up()? { self.writer.reserve(len) } else { Ok(None) }
    }

    fn map_incoming(&mut self) -> Result<()> {
        if self.incoming.is_none()
            && let Some(file) = self.doorbell.take()
        {
            let mapping = self.incoming.insert(Mapping::shared(file?, 0, ring::SIZE, None)?);
            // SAFETY: any bytes are a ring, and these are unmapped only when the reader is dropped.
            self.reader = Some(Reader::new(unsafe { Memory::new(mapping.span()) }));
        }
        Ok(())
    }

    /// The first step of [`Channel::receive`], which makes no call. If it is pending, only the rest can tell.
    #[inline(always)]
    pub fn glance(&mut self) -> Poll<Option<Frame>> {
        let Some(reader) = &mut self.reader else { return Poll::Pending };
        match reader.poll() {
            Polled::Nothing if self.failure.is_none() => Poll::Ready(None),
            Polled::Frame(frame) => {
                self.writer.expect_reply();
                Poll::Ready(Some(frame))
            }
            _ => Poll::Pending,
        }
    }

    #[inline(never)]
    fn receive_slowly(&mut self) -> Result<Option<Frame>> {
        if self.incoming.is_none() {
            self.notified();
        }
        match self.reader.as_mut().map(|reader| reader.receive(&self.doorbell)) {
            Some(Ok(Some(frame))) => {
                self.writer.expect_reply();
                return Ok(Some(frame));
            }
            Some(Err(cause)) => self.fail(cause),
            Some(Ok(None)) | None => {}
        }
        let Some(failure) = &self.failure else { return Ok(None) };
        self.reader = None;
        Err(failure.clone())
    }

    #[inline(never)]
    unsafe fn send_slowly(&mut self, header: Header, prefix: &[u8], payload: Span) -> Sent {
        let Some(room) = self.reserve(prefix.len() + payload.len) else { return Sent::Full };
        if self.failure.is_some() {
            return Sent::Left;
        }
        let is_cut = room.len > PIECE && self.writer.should_cut(room.len.div_ceil(PIECE));
        let cut = |at: usize| if is_cut && at + LAST_PIECE <= room.len { at } else { room.len };
        let (mut start, mut end) = (0, cut(prefix.len().next_multiple_of(PIECE).max(PIECE)));
        // SAFETY: the room holds both parts, and the caller vouches for the payload.
        unsafe { Span::from(prefix).copy_to(room) };
        loop {
            let first = start.max(prefix.len());
            let (from, to) = (payload.skip(first - prefix.len()), room.take(end).skip(first));
            // SAFETY: as above.
            unsafe {
                match to.len {
                    ..ring::LONG_FRAME => _ = from.relay_to(to),
                    _ => self.stores.copy(from.take(to.len), to),
                }
            }
            self.writer.commit(header, end - start, room.len - end, &self.doorbell);
            if end == room.len {
                return Sent::Left;
            }
            (start, end) = (end, cut(end + PIECE));
        }
    }
}

impl Channel for Rings {
    #[inline(always)]
    unsafe fn send(&mut self, header: Header, prefix: &[u8], payload: Span) -> Sent {
        // SAFETY: the caller vouches for the payload.
        unsafe {
            if self.writer.send_short(header, prefix, payload, &self.doorbell) {
                return Sent::Left;
            }
            std::hint::cold_path();
            self.send_slowly(header, prefix, payload)
        }
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Option<Span> {
        if self.failure.is_none() {
            let reserved = match self.doorbell.is_behind() {
                true => self.reserve_behind_descriptors(len),
                false => self.writer.reserve(len),
            };
            match reserved {
                Ok(room) => return room,
                Err(cause) => self.fail(cause),
            }
        }
        self.nowhere.resize(len, 0);
        // Frames that have waited behind a descriptor fail with the channel, rather than seem to leave.
        (!self.doorbell.is_behind()).then(|| self.nowhere.as_mut_slice().into())
    }

    #[inline]
    unsafe fn commit(&mut self, header: Header, len: usize) -> Sent {
        if self.failure.is_none() {
            self.writer.commit(header, len, 0, &self.doorbell);
        }
        Sent::Left
    }

    fn flush(&mut self) -> u64 {
        self.writer.flush(&self.doorbell, || {
            let received = self.reader.as_ref().map_or(0, Reader::received);
            std::mem::replace(&mut self.answered, received) != received && self.stores.are_cached()
        });
        0
    }

    /// A flush also claims cache lines for the reply that follows bulk payloads.
    #[inline(always)]
    fn may_flush_late(&self) -> bool {
        self.writer.is_bulk_flushed()
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<Option<Frame>> {
        match self.glance() {
            Poll::Ready(frame) => Ok(frame),
            Poll::Pending => self.receive_slowly(),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.doorbell.as_fd())
    }

    fn notified(&mut self) {
        if self.failure.is_none() {
            // The peer's ring and its hang-up may arrive together.
            let drained = self.doorbell.drain();
            if let Err(cause) = self.map_incoming().and(drained) {
                self.fail(cause);
            }
        }
    }

    fn arm(&mut self, blocked: bool) -> bool {
        let empty = self.reader.as_mut().is_none_or(|reader| reader.arm(&self.doorbell));
        // Nothing tells when the kernel takes descriptors again.
        if !empty || self.failure.is_some() || (blocked && self.doorbell.is_behind()) {
            return false;
        }
        !blocked
            || self.writer.arm().unwrap_or_else(|cause| {
                self.fail(cause);
                false
            })
    }

    fn disarm(&mut self) {
        self.writer.disarm();
        if let Some(reader) = &mut self.reader {
            reader.disarm();
        }
    }

    fn trim(&mut self, now: Instant) -> Option<Instant> {
        if self.seen != self.writer.sent() {
            self.seen = self.writer.sent();
            self.trim_at = Some(now + IDLE);
        }
        if self.trim_at.is_some_and(|time| time <= now) {
            let (slots_drained, bulk_drained) = self.writer.drained();
            if bulk_drained {
                let kept = if slots_drained { page_size() } else { ring::BULK_OFFSET };
                // SAFETY: the reader has finished with these pages, and zeroed slots are empty. The
                // positions and flags are in the first page.
                unsafe { self.outgoing.discard_from(kept) };
                self.writer.narrow();
            }
            self.trim_at = (!bulk_drained && self.failure.is_none()).then(|| now + IDLE);
        }
        self.trim_at
    }

    fn send_descriptor(&mut self, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.doorbell.pass(descriptor)?;
        if self.doorbell.is_behind() {
            self.writer.stop();
        }
        Ok(())
    }

    fn take_descriptor(&mut self) -> Result<OwnedFd> {
        let descriptor = self.doorbell.take().or_else(|| {
            self.notified();
            self.doorbell.take()
        });
        let missing = || error!(Protocol, "the peer announced a descriptor and passed none");
        descriptor.ok_or_else(|| self.failure.clone().unwrap_or_else(missing))?
    }
}

#[cfg(all(test, not(loom)))]
mod tests;
