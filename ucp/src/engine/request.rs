//! The request machine: every operation of every API is a [`Request`] that ends exactly once.
//!
//! [`Engine::finish`] takes a request through its last two waits, for the channel to let go of its
//! buffer and for a device to stop copying, and only then completes it.

use std::num::NonZeroU64;
use std::task::Poll;
use std::time::Instant;

use ucs::slab::Key;
use ucs::{Error, ErrorKind, error};
use zerocopy::IntoBytes;

use super::{Completion, Engine, Event, Outcome, PeerId, Timer};
use crate::data::Data;
use crate::proto::rendezvous::Offer;
use crate::proto::trial;
use crate::tag::matcher::Ticket;
use crate::wire::{Class, Kind, header};

/// Names a request on its worker. Once the request is over its id names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(NonZeroU64);

/// Marks the ticket of a bare receive. In a key, turned so, it is a bit of the slot that no slab reaches.
const TICKET: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();

impl From<Key> for RequestId {
    #[inline(always)]
    fn from(key: Key) -> Self {
        Self(NonZeroU64::new(key.to_bits().rotate_left(32)).unwrap_or(TICKET))
    }
}

impl From<Ticket> for RequestId {
    #[inline(always)]
    fn from(Ticket(number): Ticket) -> Self {
        Self(TICKET | number)
    }
}

#[derive(Clone, Copy)]
pub enum State {
    /// Just made, or in a peer's queue. Nothing of it has been sent.
    Queued,
    /// A tagged receive in the matcher.
    Posted(Ticket),
    /// A stream receive that needs at least `least` bytes, and takes them in multiples of `unit`.
    Reading { least: usize, unit: usize },
    /// It ends when its peer fails.
    Watching,
    /// A send whose envelope has left.
    Offered(Class),
    /// A send that will be offered again once its data is ready.
    Wanted,
    /// A send whose data is going through the channel.
    Pushing { confirmed: bool },
    /// A send, a flush or a request for a mapping that waits for the peer's answer.
    Asked,
    /// A receive that has its offer and waits for its own buffer.
    Matched,
    /// A receive that waits for an offer addressed to it.
    Awaiting,
    /// A receive that a mover is filling.
    Fetching,
    /// A receive that the channel is filling.
    Receiving,
    /// It ends when its `open` parts have. Each part, from the `newest` on, names its elder.
    Group { open: usize, newest: Option<Key> },
    /// It is over but for the channel, which still reads its buffer.
    Leaving,
    /// It is over but for a device.
    Draining,
    /// It waits for the owner to run its completion.
    Finished,
}

/// What else happens when a request completes.
#[derive(Default)]
pub enum Then {
    #[default]
    Nothing,
    /// It counts towards a group.
    Group(Key),
    /// Its peer's stream goes on, with its data in front if `keep`.
    Stream { keep: bool },
    /// Its data completes the active message that its peer's others wait behind.
    Active,
    /// It was asked for the mapping behind this key.
    Map(crate::rma::RemoteKey),
    /// Its data is the old value that the peer's atomic waits for.
    Answer,
    /// It is the peer's put, which brought this signal.
    Signal(Box<uct::Signal>),
}

/// What few requests have.
#[derive(Default)]
pub struct Rare {
    pub then: Then,
    pub deadline: Option<Instant>,
    pub offer: Option<Offer>,
    /// Whether a cancel was asked for because the deadline passed.
    pub late: bool,
    /// The part that joined its group before it.
    pub elder: Option<Key>,
}

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub struct Flags: u16 {
        /// The channel may still read its buffer.
        const LENT = 1;
        /// The peer's request `remote` waits to hear how this one ends.
        const CONFIRM = 1 << 1;
        /// Fences and flushes wait for it.
        const ONE_SIDED = 1 << 2;
        /// It reads remote memory, so the next flush reports a failure that nobody else hears of.
        const READS = 1 << 3;
        /// It writes remote memory, so the next flush reports its failure.
        const WRITES = 1 << 4;
        /// It only waits for the peer, so it ends with the endpoint and loses nothing.
        const PASSIVE = 1 << 5;
        /// It is a flush or a close, which fails only if something before it was lost.
        const FLUSH = 1 << 6;
        /// It moves one part of a send through the channel, and leaves the rest on offer.
        const PART = 1 << 7;
        /// Its time counts in the choice between one copy and two.
        const ON_TRIAL = 1 << 8;
        /// Its peer had it before leaving, though no acknowledgement has said so.
        const DELIVERED = 1 << 9;
        /// The end of its buffer's registration has tried to cancel it.
        const EVICTED = 1 << 10;
        /// It is a put whose frame has taken its signal along.
        const SIGNALS = 1 << 11;
    }
}

pub struct Request {
    pub state: State,
    pub data: Data,
    pub completion: Option<Completion>,
    /// The peer whose failure fails it.
    pub peer: Option<PeerId>,
    /// The message's tag and sender, once it is matched.
    pub tag: u64,
    pub source: u64,
    /// How many bytes it moves, and how many of the channel's it has handled and expects.
    pub len: usize,
    pub done: usize,
    pub end: usize,
    /// The peer's request at the other end.
    pub remote: u64,
    pub flags: Flags,
    /// The mover that holds an offer of its buffer.
    pub mover: Option<u8>,
    pub error: Option<Error>,
    pub rare: Option<Box<Rare>>,
}

impl Request {
    #[inline(always)]
    pub fn new(data: Data) -> Self {
        Self {
            state: State::Queued,
            len: data.len(),
            data,
            completion: None,
            peer: None,
            tag: 0,
            source: 0,
            done: 0,
            end: 0,
            remote: 0,
            flags: Flags::empty(),
            mover: None,
            error: None,
            rare: None,
        }
    }

    pub fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Leaving | State::Draining | State::Finished)
    }

    /// Whether it has begun on its peer's link, so that a later link could not end it.
    pub fn needs_link(&self) -> bool {
        use State::{Draining, Finished, Group, Posted, Queued, Reading, Watching};
        !matches!(
            self.state,
            Queued | Posted(_) | Reading { .. } | Watching | Group { .. } | Draining | Finished
        )
    }

    /// Takes on a message of `len` bytes, or as much of it as fits.
    #[inline(always)]
    pub fn fit(&mut self, len: usize) {
        self.len = len.min(self.data.len());
        if self.len < len {
            self.error = Some(truncated(len, self.len));
        }
    }

    /// The error, unless it is only a truncation, which still delivers data.
    pub fn failure(&self) -> Option<&Error> {
        self.error.as_ref().filter(|error| error.kind() != ErrorKind::Truncated)
    }

    pub fn fail(&mut self, error: Error) {
        if self.failure().is_none() {
            self.error = Some(error);
        }
    }

    /// The result of a finished request. Only the owner calls this, as it may unpack.
    #[inline(always)]
    pub fn take_outcome(&mut self) -> Outcome {
        if self.data.plain().is_none() {
            self.unpack();
        }
        Outcome {
            result: self.error.take().map_or(Ok(()), Err),
            tag: self.tag,
            len: self.len,
            source: self.source,
        }
    }

    fn unpack(&mut self) {
        // SAFETY: the buffer is the request's until its outcome is known.
        if let Poll::Ready(Err(error)) = unsafe { self.data.drain(self.failure().is_some(), true) }
        {
            self.fail(error);
        }
    }
}

#[cold]
pub fn truncated(len: usize, room: usize) -> Error {
    error!(Truncated, "a message of {len} bytes met a buffer of {room}").with_number(len as i64)
}

impl Engine {
    /// The request that the application names, unless it is over.
    pub fn open_request(&mut self, RequestId(bits): RequestId) -> Option<Key> {
        if bits >= TICKET {
            return self.posted_request(Ticket(bits.get() - TICKET.get()));
        }
        let id = Key::from_bits(bits.get().rotate_right(32));
        self.requests.get(id).is_some_and(|request| !request.is_over()).then_some(id)
    }

    /// A new request that fails if `peer` does.
    pub fn request_for(&mut self, peer: PeerId, data: Data) -> Key {
        let id = self.requests.insert(Request::new(data));
        self.bind(id, peer);
        id
    }

    /// Ties a request to a live peer, which then stays until the request is over.
    pub fn bind(&mut self, id: Key, peer: PeerId) {
        if self.requests[id].peer.replace(peer).is_none() {
            self.peers[peer.0].uses += 1;
        }
    }

    /// The request that `peer` named, if it is still open and is that peer's.
    #[inline]
    pub fn named_by(&mut self, peer: PeerId, id: u64) -> Option<(Key, &mut Request)> {
        let id = Key::from_bits(id);
        let request = self.requests.get_mut(id).filter(|request| request.peer == Some(peer))?;
        (!request.is_over()).then_some((id, request))
    }

    pub fn fail(&mut self, id: Key, error: Error) {
        self.requests[id].fail(error);
        self.finish(id);
    }

    pub fn finish_with(&mut self, id: Key, result: Result<(), Error>) {
        match result {
            Ok(()) => self.finish(id),
            Err(error) => self.fail(id, error),
        }
    }

    /// Ends a request that no mover can write any more.
    pub fn finish(&mut self, id: Key) {
        let request = &mut self.requests[id];
        if request.flags.contains(Flags::LENT)
            && let Some(link) = request.peer.and_then(|peer| self.peers[peer.0].link.as_mut())
            && link.left < link.held
        {
            request.state = State::Leaving;
            return link.leaving.push_back((link.held, id));
        }
        request.state = State::Draining;
        if !self.drain(id) {
            self.waiting.push(id);
        }
    }

    /// Completes a draining request if its device is done.
    pub fn drain(&mut self, id: Key) -> bool {
        let request = &mut self.requests[id];
        let abandon = request.failure().is_some();
        // SAFETY: the buffer is the request's until it completes.
        let Poll::Ready(drained) = (unsafe { request.data.drain(abandon, self.is_owner) }) else {
            return false;
        };
        drained.err().into_iter().for_each(|error| request.fail(error));
        self.complete(id);
        true
    }

    fn complete(&mut self, id: Key) {
        self.let_go_of_offer(id);
        let request = &mut self.requests[id];
        request.state = State::Finished;
        request.data.release();
        let Rare { then, deadline, late, .. } =
            request.rare.take().map(|rare| *rare).unwrap_or_default();
        if late && request.error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Cancelled)
        {
            request.error = Some(error!(TimedOut, "the request timed out before it was matched"));
        }
        let (peer, flags, remote) = (request.peer.take(), request.flags, request.remote);
        let failure = request.failure().cloned();
        if failure.is_some() {
            request.len = 0;
        }
        if flags.contains(Flags::ON_TRIAL) {
            self.trial.end(request.len, trial::now());
        }
        let unheard = flags.contains(Flags::READS) && request.completion.is_none();
        let for_flush = (unheard || flags.contains(Flags::WRITES)) && self.starting != Some(id);
        if let (Some(peer), Some(failure), true) = (peer, &failure, for_flush)
            && failure.kind() != ErrorKind::Cancelled
        {
            self.peers[peer.0].refusal.get_or_insert(failure.clone());
        }
        if let Some(deadline) = deadline {
            self.timers.remove(&(deadline, Timer::Request(id.to_bits())));
        }
        if let (Then::Signal(signal), Some(peer), None) = (&then, peer, &failure) {
            self.on_signal(peer, signal);
        }
        // The other end of a transfer must hear of a failure, even if it expects no word.
        let tell = remote != 0 && (flags.contains(Flags::CONFIRM) || failure.is_some());
        if let Some(peer) = peer.filter(|_| tell) {
            self.send_end(peer, remote, failure.as_ref());
        }
        if let Some(peer) = peer.filter(|_| flags.contains(Flags::SIGNALS) && failure.is_none()) {
            self.signal_was_carried(peer);
        }
        match (then, peer) {
            (Then::Group(group), _) => {
                // The group's completion must find a packer dropped, which only the owner may do.
                if self.requests[id].data.is_packed() {
                    let packed = std::mem::replace(&mut self.requests[id].data, Data::empty());
                    self.requests[group].data = packed;
                }
                self.leave(group, failure);
            }
            (Then::Stream { keep }, Some(peer)) => self.stream_fetched(peer, id, keep),
            (Then::Active, Some(peer)) => self.active_fetched(peer, id),
            (Then::Answer, Some(peer)) if failure.is_none() => {
                // SAFETY: the atomic has filled it.
                let old = unsafe { self.requests[id].data.take_bytes() };
                self.answer(peer, remote, &old);
            }
            (Then::Map(key), Some(peer)) => self.mapping_settled(peer, &key),
            _ => {}
        }
        if let Some(peer) = peer {
            if flags.contains(Flags::ONE_SIDED) {
                self.peers[peer.0].one_sided -= 1;
                self.touch(peer);
            }
            self.unuse(peer);
        }
        self.hand_over(id);
    }

    /// Passes a finished request to whoever wants its outcome.
    #[inline(always)]
    pub fn hand_over(&mut self, id: Key) {
        let request = &self.requests[id];
        if self.starting == Some(id) {
            // The call that started it returns the outcome.
        } else if request.completion.is_some() || request.data.is_packed() {
            self.due.push_back(Event::Completed(id));
        } else {
            self.requests.remove(id);
        }
    }

    /// Tells `peer` how its request `remote` ended.
    pub fn send_end(&mut self, peer: PeerId, remote: u64, failure: Option<&Error>) {
        let message = failure.map(crate::wire::encode_error).unwrap_or_default();
        let detail = failure.map_or(0, |error| error.kind() as u8);
        let code = failure.filter(|it| it.kind() == ErrorKind::Rejected).and_then(Error::number);
        let prefix = code.as_ref().map_or(&[][..], IntoBytes::as_bytes);
        let frame = header(Kind::End, detail, prefix.len(), remote);
        self.control(peer, frame, &[prefix, &message].concat());
    }

    /// Ends the request with `Cancelled` if nothing has come of it, or asks its receiver to.
    pub fn cancel(&mut self, id: Key) {
        let Some(request) = self.requests.get_mut(id) else { return };
        match (request.state, request.peer) {
            (State::Posted(ticket), _) => _ = self.posted.cancel(ticket),
            // Queues skip a request that is no longer in the state that put it there.
            (State::Queued | State::Watching | State::Reading { .. }, _) => {}
            (State::Offered(Class::Tag), Some(peer)) => {
                return self.control(peer, header(Kind::Cancel, 0, 0, id.to_bits()), &[]);
            }
            (State::Group { .. }, _) => return self.cancel_group(id),
            _ => return,
        }
        request.len = request.done;
        let peer = request.peer;
        if request.len > 0 {
            // A stream receive keeps the bytes that it has taken, and so succeeds.
            self.finish(id);
        } else {
            self.fail(id, error!(Cancelled, "the request was cancelled"));
        }
        peer.into_iter().for_each(|peer| self.touch(peer));
    }

    /// Cancels the request at `deadline`, and if that wins ends it with `TimedOut`.
    pub fn set_deadline(&mut self, id: Key, deadline: Instant) {
        let request = &mut self.requests[id];
        let timer = Timer::Request(id.to_bits());
        if let Some(old) = request.rare().deadline.replace(deadline) {
            self.timers.remove(&(old, timer));
        }
        self.timers.insert((deadline, timer));
    }
}
