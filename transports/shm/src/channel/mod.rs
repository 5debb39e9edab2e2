//! A channel made of two rings and a doorbell.
//!
//! The end that opens first makes a file with both rings, and passes it on the socket. So it can send at once,
//! and what it has sent outlives it, mapped by the peer or not. If both ends make one, each writes to its own.
//! No third process has the file. No frame overtakes a descriptor: while the kernel refuses one, the channel
//! is full.

mod contention;
mod idle_timer;
mod mapping;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use ucs::os::{Socket, create_shared};
use ucs::{Error, MemoryKind, Result, Settings, Span, error};
use uct::{
    Attributes, Capabilities, Channel, Contention, Control, Cost, Frame, Header, Interface, Reach,
    Sent, Token, Transport,
};

use self::contention::{LongMessages, LongPeers};
use self::idle_timer::IdleTimer;
use self::mapping::{Half, RingMapping};
use crate::doorbell::{Doorbell, Passed};
use crate::ring::{self, Budget, Polled, Reader, Share, Writer};
use crate::store_policy::StorePolicy;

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
        Ok(Box::new(Channels { is_unserved: self.is_unserved, ..Channels::default() }))
    }
}

/// What one worker's channels have in common.
#[derive(Default)]
struct Channels {
    is_unserved: bool,
    budget: Arc<Budget>,
    long_peers: Arc<LongPeers>,
}

impl Interface for Channels {
    fn channel(&mut self, control: Control, _: Token) -> Result<Box<dyn Channel>> {
        match control {
            Control::Socket(socket) => Ok(Box::new(Rings::new(socket, self)?)),
            Control::Myself => Err(error!(Unsupported, "shm needs a Unix socket to its peer")),
        }
    }
}

/// One end of a [`SharedMemory`] channel.
pub struct Rings {
    writer: Writer,
    store_policy: StorePolicy,
    /// Absent once the failure has been reported.
    reader: Option<Reader>,
    /// Why the channel is broken.
    failure: Option<Error>,
    /// Whether that was for want of memory for a frame, which then must not seem to leave.
    has_lost_frame: bool,
    doorbell: Doorbell,
    outgoing: RingMapping,
    incoming: RingMapping,
    /// Whether this end made a file, and the peer's own has not come.
    may_get_file: bool,
    /// The incoming ring that such a file has replaced, until the next receive.
    replaced: Option<RingMapping>,
    /// The room that a broken channel reserves.
    discarded_room: Vec<u8>,
    /// How many frames had been received when the last long burst was sent.
    answered: u32,
    /// How long the outgoing ring has lain unused, and its bulk bytes.
    idle: IdleTimer,
    bulk_idle: IdleTimer,
    long_messages: LongMessages,
}

impl Rings {
    fn new(socket: Socket, channels: &Channels) -> Result<Self> {
        let mut doorbell = Doorbell::new(socket, channels.is_unserved);
        let drained = doorbell.drain();
        let (file, is_maker, halves) = match doorbell.take_rings() {
            Some(file) => (file?, false, [Half::ToMaker, Half::FromMaker]),
            None => {
                (create_shared("ucr-ring", mapping::FILE)?, true, [Half::FromMaker, Half::ToMaker])
            }
        };
        let [outgoing, incoming] = halves.map(|half| RingMapping::new(file.as_fd(), half));
        let (outgoing, incoming) = (outgoing?, incoming?);
        // SAFETY: each end is dropped with its pages and told when they move. `reserve` and `receive_slowly`
        // map the bulk payloads.
        let (written, read) = unsafe { (outgoing.memory(), incoming.memory()) };
        let mut rings = Self {
            writer: Writer::new(written, Share::new(channels.budget.clone())),
            store_policy: StorePolicy::default(),
            reader: Some(Reader::new(read)),
            failure: None,
            has_lost_frame: false,
            doorbell,
            outgoing,
            incoming,
            may_get_file: is_maker,
            replaced: None,
            discarded_room: Vec::new(),
            answered: 0,
            idle: IdleTimer::default(),
            bulk_idle: IdleTimer::default(),
            long_messages: LongMessages::new(channels.long_peers.clone()),
        };
        if is_maker {
            rings.pass(file.as_fd(), Passed::Rings)?;
        }
        drained.unwrap_or_else(|cause| rings.fail(cause));
        Ok(rings)
    }

    fn pass(&mut self, descriptor: BorrowedFd<'_>, what: Passed) -> Result<()> {
        self.doorbell.pass(descriptor, what)?;
        if self.doorbell.is_behind() {
            self.writer.stop();
        }
        Ok(())
    }

    /// Breaks the channel. The first cause is the one that is reported.
    #[cold]
    fn fail(&mut self, cause: Error) {
        self.writer.stop();
        self.doorbell.hang_up();
        self.failure.get_or_insert(cause);
    }

    #[inline]
    fn try_to_reserve(&mut self, len: usize) -> Result<Option<Span>> {
        if self.doorbell.is_behind() && !self.doorbell.catch_up()? {
            return Ok(None);
        }
        if let Some(kept) = self.writer.give_back() {
            // SAFETY: no payload lies there.
            unsafe { self.outgoing.discard_behind(ring::BULK_OFFSET + kept) };
        }
        let mut room = self.writer.reserve(len)?;
        if let Some(room) = room.as_mut().filter(|room| !self.outgoing.covers(**room)) {
            // SAFETY: earlier room has been given up, and the writer is told.
            unsafe {
                *room = self.outgoing.map_all(*room).inspect_err(|_| self.has_lost_frame = true)?;
                self.writer.move_to(self.outgoing.memory());
            }
        }
        Ok(room)
    }

    /// Reads from the peer's own file, if it has made one too.
    fn take_file(&mut self) -> Result<()> {
        let Some(file) = self.doorbell.take_rings() else { return Ok(()) };
        if !std::mem::take(&mut self.may_get_file) {
            return Err(error!(Protocol, "the peer passed shared memory out of turn"));
        }
        let pages = RingMapping::new(file?.as_fd(), Half::FromMaker)?;
        // A faulty peer may have sent a frame through it that is on loan.
        let replaced = self.replaced.insert(std::mem::replace(&mut self.incoming, pages));
        // SAFETY: a sound peer writes nothing to the first, and the second is as in `new`.
        unsafe {
            replaced.discard_behind(0);
            self.reader = Some(Reader::new(self.incoming.memory()));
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

    fn next_frame(&mut self) -> Result<Option<Frame>> {
        self.replaced = None;
        let Some(reader) = &mut self.reader else { return Ok(None) };
        let mut frame = reader.receive(&self.doorbell)?;
        if let Some(frame) = frame.as_mut().filter(|frame| !self.incoming.covers(frame.payload)) {
            // SAFETY: the last loan is over, and the reader is told.
            unsafe {
                frame.payload = self.incoming.map_all(frame.payload)?;
                reader.move_to(self.incoming.memory());
            }
        }
        Ok(frame)
    }

    #[inline(never)]
    fn receive_slowly(&mut self) -> Result<Option<Frame>> {
        match self.next_frame() {
            Ok(Some(frame)) => {
                self.writer.expect_reply();
                return Ok(Some(frame));
            }
            Ok(None) => {}
            Err(cause) => self.fail(cause),
        }
        let Some(failure) = &self.failure else { return Ok(None) };
        self.reader = None;
        Err(failure.clone())
    }

    #[inline(never)]
    unsafe fn send_longer(&mut self, header: Header, prefix: &[u8], payload: Span) -> Sent {
        // SAFETY: the caller vouches for the payload.
        unsafe {
            match self.writer.send_short::<{ ring::INLINE }>(
                header,
                prefix,
                payload,
                &self.doorbell,
            ) {
                true => Sent::Left,
                false => self.send_slowly(header, prefix, payload),
            }
        }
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
                    _ => self.store_policy.copy(from.take(to.len), to),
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
            if self.writer.send_short::<{ ring::BODY }>(header, prefix, payload, &self.doorbell) {
                return Sent::Left;
            }
            std::hint::cold_path();
            self.send_longer(header, prefix, payload)
        }
    }

    #[inline]
    fn reserve(&mut self, len: usize) -> Option<Span> {
        if self.failure.is_none() {
            match self.try_to_reserve(len) {
                Ok(room) => return room,
                Err(cause) => self.fail(cause),
            }
        }
        self.discarded_room.resize(len, 0);
        // Frames that have waited behind a descriptor fail with the channel, rather than seem to leave.
        (!self.doorbell.is_behind() && !self.has_lost_frame)
            .then(|| self.discarded_room.as_mut_slice().into())
    }

    #[inline]
    unsafe fn commit(&mut self, header: Header, len: usize) -> Sent {
        if self.failure.is_none() {
            self.writer.commit(header, len, 0, &self.doorbell);
        }
        Sent::Left
    }

    /// It copies every frame.
    fn reclaim(&mut self) -> bool {
        true
    }

    fn flush(&mut self) -> u64 {
        self.writer.flush(&self.doorbell, || {
            let received = self.reader.as_ref().map_or(0, Reader::received);
            std::mem::replace(&mut self.answered, received) != received
                && self.store_policy.is_cached()
        });
        0
    }

    /// A flush also claims cache lines for the reply that follows bulk payloads.
    #[inline(always)]
    fn may_flush_late(&self) -> bool {
        !self.writer.may_claim()
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<Option<Frame>> {
        match self.glance() {
            Poll::Ready(frame) => Ok(frame),
            Poll::Pending => self.receive_slowly(),
        }
    }

    #[cfg(not(loom))]
    fn watch(&self) -> Option<uct::Watch> {
        self.reader.as_ref().filter(|_| self.failure.is_none())?.watch()
    }

    fn note_long_message(&self) -> Contention {
        let ours = self.long_messages.add();
        self.writer.leave_note(ours);
        contention::between(ours, self.reader.as_ref().map_or(0, Reader::note))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.doorbell.as_fd())
    }

    fn notified(&mut self) {
        if self.failure.is_none() {
            // The peer's file and its hang-up may arrive together.
            let drained = self.doorbell.drain();
            if let Err(cause) = self.take_file().and(drained) {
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

    fn ring(&mut self) {
        ring::Wake::wake(&self.doorbell);
    }

    fn disarm(&mut self) {
        self.writer.disarm();
        if let Some(reader) = &mut self.reader {
            reader.disarm();
        }
    }

    fn trim(&mut self, now: Instant) -> Option<Instant> {
        let is_idle = self.idle.has_expired(self.writer.sent(), now);
        if self.bulk_idle.has_expired(self.writer.sent_in_bulk(), now) || is_idle {
            let (slots_drained, bulk_drained) = self.writer.drained();
            if bulk_drained {
                let slots = is_idle && slots_drained;
                // SAFETY: the reader has finished with these pages, and zeroed slots are empty. The
                // positions and flags are in the first page.
                unsafe { self.outgoing.discard_behind(if slots { 1 } else { ring::BULK_OFFSET }) };
                self.writer.note_discarded(slots);
            } else if self.failure.is_none() {
                if is_idle { &mut self.idle } else { &mut self.bulk_idle }.restart(now);
            }
        }
        if self.long_messages.have_ceased(now) {
            self.writer.leave_note(0);
        }
        [&self.idle, &self.bulk_idle, self.long_messages.idle()]
            .into_iter()
            .filter_map(IdleTimer::deadline)
            .min()
    }

    fn send_descriptor(&mut self, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.pass(descriptor, Passed::ForCaller)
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
