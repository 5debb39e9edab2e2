//! What a request is given on demand, when it is more than a receive that waits for one short frame.
//!
//! Peers name a transfer by its key. Many have no record: those that serve a peer, and the parts of others.

use std::task::Poll;
use std::time::Instant;

use ucs::slab::Key;
use ucs::{Error, ErrorKind, error};
use uct::Channel;

use super::batch::Member;
use super::{Outcome, Record};
use crate::data::{Buffer, Bytes};
use crate::stamp::Stamp;
use crate::wire::{Class, Offer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Just made, or in a connection's outbox. Nothing of it has been sent.
    Queued,
    /// A tagged receive in the matcher.
    Posted,
    /// A stream receive that needs at least `least` bytes, and takes them in multiples of `unit`.
    Reading {
        least: usize,
        unit: usize,
    },
    /// It ends when its peer fails.
    Watching,
    /// It ends when its `open` parts have. Each part, from the `newest` on, names the previous one.
    Group {
        open: usize,
        newest: Option<Key>,
    },
    Sending(Sending),
    Receiving(Receiving),
    Ending(Ending),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sending {
    /// Its envelope has left.
    Offered(Class),
    /// It will be offered again once its data is ready.
    Wanted,
    /// Its data is going through the channel.
    Pushing { confirmed: bool },
    /// It waits for the peer's answer, as a flush and a request for a mapping do too.
    Asked,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Receiving {
    /// It has its offer, and waits for its own buffer.
    Matched,
    /// It waits for an offer addressed to it.
    Awaiting,
    /// A mover is working on it.
    ByMover,
    /// Frames are filling it.
    ByChannel,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// No mover can write it any more.
    Ended,
    /// The channel still reads its buffer.
    Leaving,
    /// A device still works on it.
    Draining,
    Finished,
}

/// An eager message that nobody has asked for, without its data.
pub struct Label {
    pub class: Class,
    pub word: u64,
    pub prefix: Vec<u8>,
    pub epoch: u32,
}

/// What else happens when a transfer completes.
#[derive(Default)]
pub enum Then {
    #[default]
    Nothing,
    /// It counts towards a group.
    Group(Key),
    /// Its data is that of a message which came in pieces.
    Keep(Box<Label>),
    /// The stream of this endpoint goes on, with its data in front if `keep`.
    Stream { endpoint: u32, keep: bool },
    /// Its data completes the active message that its peer's others wait behind.
    Active,
    /// It has asked about a key's memory.
    Map,
    /// Its data is the old value that the peer's atomic waits for.
    Answer,
    /// It is the peer's put, which brought this signal.
    Signal(Box<uct::Signal>),
}

/// What few transfers have.
#[derive(Default)]
pub(super) struct Rare {
    pub then: Then,
    pub deadline: Option<Instant>,
    /// How often that has passed.
    pub lateness: u32,
    pub offer: Option<Offer>,
    /// The part that joined its group before it.
    pub previous: Option<Key>,
    pub members: Vec<Member>,
}

bitflags::bitflags! {
    /// What holds of a transfer whatever its state.
    #[derive(Clone, Copy)]
    pub struct Flags: u32 {
        /// The channel may still read its buffer.
        const LENT = 1;
        /// The peer's transfer waits to hear how this one ends.
        const CONFIRM = 1 << 1;
        /// Fences and flushes wait for it.
        const ONE_SIDED = 1 << 2;
        /// The next flush reports its failure.
        const FOR_FLUSH = 1 << 3;
        /// It only reads, so a failure that its own caller hears of concerns no flush.
        const READS = 1 << 4;
        /// It only waits for the peer, so it ends with the endpoint and loses nothing.
        const PASSIVE = 1 << 5;
        /// It is a flush or a close, which fails only if something before it was lost.
        const FLUSH = 1 << 6;
        /// It moves one part of a send through the channel, and leaves the rest on offer.
        const PART = 1 << 7;
        /// Its time counts in the choice between one copy and two.
        const ON_TRIAL = 1 << 8;
        /// A mover may finish it if its sender stalls.
        const MAY_TAKE_OVER = 1 << 9;
        /// Its peer had it before leaving, though no acknowledgement has said so.
        const DELIVERED = 1 << 10;
        /// It is a put that has taken its signal along.
        const SIGNALS = 1 << 11;
        /// A cancel was asked for by the end of its buffer's registration, by its deadline, or by a forced close.
        const EVICTED = 1 << 12;
        const LATE = 1 << 13;
        const ABORTED = 1 << 14;
        /// Nobody wants its outcome, or that of one of its members.
        const UNWANTED = 1 << 15;
        /// It is a read of a stream whose buffer is lent only for its call, so no data is fetched into it.
        const BRIEF = 1 << 16;
        /// It is a batch whose place at the peer must be listed anew from its members.
        const REGROUPED = 1 << 17;
    }
}

pub struct Transfer {
    pub(super) state: State,
    pub(super) buffer: Buffer,
    pub(super) record: Option<Record>,
    /// The connection whose failure fails it, and the endpoint through which the application started it.
    pub(super) connection: Option<Key>,
    pub(super) endpoint: Option<u32>,
    /// The message's tag and sender, once it is matched.
    envelope: (u64, u64),
    /// How many bytes it moves, and how many of the channel's it has handled and expects.
    len: usize,
    done: usize,
    end: usize,
    /// The peer's transfer at the other end.
    remote: u64,
    flags: Flags,
    /// The mover that holds an offer of its buffer.
    pub(super) mover: Option<u8>,
    since: Stamp,
    /// Whether its data has gone late, and so has been counted whichever way the receiver takes it.
    went_late: bool,
    error: Option<Error>,
    pub(super) rare: Option<Box<Rare>>,
}

#[cold]
pub fn truncated(len: usize, room: usize) -> Error {
    error!(Truncated, "a message of {len} bytes met a buffer of {room}").with_number(len as i64)
}

impl Transfer {
    #[inline(always)]
    pub(super) fn new(buffer: Buffer) -> Self {
        let (record, connection, endpoint, envelope, done, end, remote, mover, error, rare) =
            Default::default();
        let (state, len, flags) = (State::Queued, buffer.len(), Flags::empty());
        #[rustfmt::skip]
        return Self {
            state, buffer, record, connection, endpoint, envelope, len, done, end, remote, flags, mover, error, rare,
            since: Stamp::now(), went_late: false,
        };
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn buffer(&mut self) -> &mut Buffer {
        &mut self.buffer
    }

    pub fn record(&self) -> Option<Record> {
        self.record
    }

    pub fn connection(&self) -> Option<Key> {
        self.connection
    }

    pub fn endpoint(&self) -> Option<u32> {
        self.endpoint
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn done(&self) -> usize {
        self.done
    }

    pub fn end(&self) -> usize {
        self.end
    }

    pub fn remote(&self) -> u64 {
        self.remote
    }

    pub fn mover(&self) -> Option<u8> {
        self.mover
    }

    pub fn offer(&self) -> Option<&Offer> {
        self.rare.as_ref()?.offer.as_ref()
    }

    /// Its buffer, with the offer that fills it.
    pub fn with_offer(&self) -> Option<(&Buffer, &Offer)> {
        Some((&self.buffer, self.offer()?))
    }

    pub fn anchor<T: std::any::Any>(&self) -> Option<&T> {
        self.buffer.anchor()
    }

    pub fn has(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    pub fn mark(&mut self, flags: Flags) {
        self.flags |= flags;
    }

    pub fn unmark(&mut self, flags: Flags) {
        self.flags.remove(flags);
    }

    pub(super) fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub fn then(&mut self, then: Then) {
        self.rare().then = then;
    }

    /// Sets its deadline, and returns the one that it had.
    pub fn set_deadline(&mut self, deadline: Instant) -> Option<Instant> {
        self.rare().deadline.replace(deadline)
    }

    /// Notes that its deadline has passed, and returns how often it had before.
    pub fn note_late(&mut self) -> u32 {
        self.mark(Flags::LATE | Flags::ABORTED);
        let lateness = &mut self.rare().lateness;
        std::mem::replace(lateness, *lateness + 1)
    }

    /// Whether all that is left is for a device to end its copies.
    pub fn is_done_with_peer(&self) -> bool {
        self.is_over() && self.state != State::Ending(Ending::Leaving)
    }

    /// Takes over what the application is to hear of from `other`.
    pub(super) fn take_caller(&mut self, other: &mut Self) {
        (self.record, self.envelope) = (other.record.take(), other.envelope);
        self.flags = other.flags & Flags::UNWANTED;
        if let Some(rare) = other.rare.as_mut().filter(|rare| matches!(rare.then, Then::Group(_))) {
            self.then(std::mem::take(&mut rare.then));
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Ending(_))
    }

    /// Whether it has begun on its connection's link, so that a later link could not end it.
    pub fn needs_link(&self) -> bool {
        matches!(
            self.state,
            State::Sending(_) | State::Receiving(_) | State::Ending(Ending::Leaving)
        )
    }

    /// Its error, which may be a truncation.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The error, unless it is only a truncation, which still delivers data.
    pub fn failure(&self) -> Option<&Error> {
        self.error.as_ref().filter(|error| error.kind() != ErrorKind::Truncated)
    }

    /// Keeps the first failure.
    pub fn set_failure(&mut self, error: Error) {
        if self.failure().is_none() {
            self.error = Some(error);
        }
    }

    /// When it was opened.
    pub fn since(&self) -> Stamp {
        self.since
    }

    pub fn went_late(&self) -> bool {
        self.went_late
    }

    pub fn note_went_late(&mut self) {
        self.went_late = true;
    }

    /// The tag and the sender of a tagged receive that is matched. A tagged send that is offered has the first.
    pub fn envelope(&self) -> (u64, u64) {
        self.envelope
    }

    pub fn set_envelope(&mut self, tag: u64, source: u64) {
        self.envelope = (tag, source);
    }

    /// Takes on a message of `len` bytes, or as much of it as fits.
    pub fn fit(&mut self, len: usize) {
        self.len = len.min(self.buffer.len());
        if self.len < len {
            self.error = Some(truncated(len, self.len));
        }
    }

    /// It is a batch whose members, and so its buffer, have changed before any of it was sent.
    pub(super) fn note_regrouped(&mut self) {
        self.len = self.buffer.len();
        self.mark(Flags::REGROUPED);
    }

    /// Makes do with the bytes that it has.
    pub fn cut_short(&mut self) {
        self.len = self.done;
    }

    /// Puts it back where it was before a mover declined it.
    pub fn requeue(&mut self) {
        self.state = State::Queued;
        self.unmark(Flags::ONE_SIDED | Flags::SIGNALS);
    }

    pub fn watch(&mut self) {
        (self.state, self.flags) = (State::Watching, Flags::PASSIVE);
    }

    /// Makes it a receive of at least `least` bytes of a stream, in multiples of `unit`.
    pub fn read(&mut self, least: usize, unit: usize) {
        if self.len >= unit {
            self.len -= self.len % unit;
        }
        self.state = State::Reading { least: least.min(self.len), unit };
        self.mark(Flags::PASSIVE);
    }

    /// Its envelope has left, or what is left of it is on offer again.
    pub fn offered(&mut self, class: Class) {
        (self.state, self.remote) = (State::Sending(Sending::Offered(class)), 0);
    }

    /// The peer's transfer `remote` waits for an offer of it.
    pub fn wanted(&mut self, remote: u64) {
        (self.state, self.remote) = (State::Sending(Sending::Wanted), remote);
    }

    /// Its next `len` bytes go through the channel to the peer's transfer `remote`.
    pub fn push(&mut self, remote: u64, len: usize, confirmed: bool) {
        self.state = State::Sending(Sending::Pushing { confirmed });
        (self.remote, self.end) = (remote, self.done + len);
    }

    /// `len` more bytes have gone into the channel.
    pub fn advance(&mut self, len: usize) {
        self.done += len;
    }

    /// It waits for the peer's answer. A flush keeps the `count` of writes that it asks about as its end.
    pub fn ask(&mut self, count: u64) {
        (self.state, self.end) = (State::Sending(Sending::Asked), count as usize);
    }

    /// The peer's transfer `remote` is the other end, or with zero, needs to hear no more.
    pub fn set_remote(&mut self, remote: u64) {
        self.remote = remote;
    }

    pub(super) fn matched(&mut self, offer: Offer) {
        self.receive(Receiving::Matched, 0);
        self.remote = offer.id;
        self.rare().offer = Some(offer);
    }

    /// It waits for data, of which `end` bytes will come whether they fit or not.
    pub fn receive(&mut self, how: Receiving, end: usize) {
        (self.state, self.end) = (State::Receiving(how), end);
        self.unmark(Flags::PASSIVE);
    }

    /// A mover has fetched all from `start` on, so the channel need bring only the rest.
    pub fn taken_over(&mut self, start: usize) {
        self.end = start;
    }

    /// Stores its next bytes. An unpacker takes only whole elements, at which they end if they are `whole`.
    pub fn store(&mut self, bytes: Bytes, is_whole: bool, is_owner: bool) {
        let may_unpack = is_owner && (is_whole || !self.buffer.has_elements());
        self.buffer.write(self.done, bytes.take(self.len.saturating_sub(self.done)), may_unpack);
        self.done += bytes.len();
    }

    /// Stores a piece of a frame, of which `more` bytes follow, and returns whether it has all that it expects.
    pub(super) fn fill(
        &mut self,
        (piece, more): (Bytes, usize),
        channel: &mut dyn Channel,
        is_owner: bool,
    ) -> bool {
        // Frames hold whole elements, but pieces and a stream's parts need not.
        let is_part = |rare: &Rare| matches!(rare.then, Then::Stream { .. });
        let is_whole = more == 0 && !self.rare.as_deref().is_some_and(is_part);
        let wanted = piece.take(self.end.saturating_sub(self.done));
        self.store(wanted, is_whole, is_owner);
        let next = more.min(self.len.min(self.end).saturating_sub(self.done));
        // One that is taken over could complete while the channel still had the place.
        if next > 0 && !self.has(Flags::MAY_TAKE_OVER) {
            self.buffer.land(self.done, next, channel);
        }
        self.done >= self.end
    }

    /// Finishes its writes, and returns whether no device works on it any more.
    pub(super) fn drain(&mut self, is_owner: bool) -> bool {
        let drained = self.buffer.drain(self.failure().is_some(), is_owner);
        if let Poll::Ready(Err(error)) = &drained {
            self.set_failure(error.clone());
        }
        drained.is_ready()
    }

    pub(super) fn finish(&mut self) {
        self.state = State::Ending(Ending::Finished);
        self.buffer.release();
        if self.has(Flags::LATE)
            && self.failure().is_some_and(|it| it.kind() == ErrorKind::Cancelled)
        {
            self.error = Some(error!(TimedOut, "the request timed out before it was matched"));
        }
        if self.failure().is_some() {
            self.len = 0;
        }
    }

    /// The data of a transfer into the heap that has finished, or its error.
    pub fn take_bytes(&mut self) -> ucs::Result<Vec<u8>> {
        assert!(self.state == State::Ending(Ending::Finished));
        // SAFETY: a transfer into the heap is as long as its message, and succeeds only once it has all of it.
        self.error.clone().map_or_else(|| Ok(unsafe { self.buffer.take_bytes() }), Err)
    }

    /// The result of a finished transfer. If it is packed, only the owner calls this.
    #[inline]
    pub fn into_outcome(mut self) -> Outcome {
        if self.buffer.is_packed() {
            self.drain(true);
        }
        let (result, (tag, source)) = (self.error.map_or(Ok(()), Err), self.envelope);
        Outcome { result, tag, len: self.len, source }
    }
}
