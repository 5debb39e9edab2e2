//! The byte stream that each connection has in each direction.
//!
//! Each send is a message. Receives take bytes from the oldest, with no regard for where one ends.
//! A long send stays with its sender until a receive wants it, and then moves straight into that
//! buffer if it fits. One that does not fit is taken in parts, so a stream never keeps more than
//! [`LONGEST_PART`] beyond its credit.

use std::collections::VecDeque;

use ucs::slab::Key;
use ucs::{Error, Result, Span};

use crate::data::{Data, Pack};
use crate::engine::inbox::{Body, Message};
use crate::engine::request::{Flags, Request, State, Then};
use crate::engine::{Engine, PeerId};
use crate::proto::rendezvous::{Offer, Offered};

/// A send's first part is short, as it may be a header whose reader then asks for all the rest. Each
/// part costs a round trip, so later ones grow.
const SHORTEST_PART: usize = 64 * 1024;
const LONGEST_PART: usize = 1 << 20;

#[derive(Default)]
pub struct Stream {
    messages: VecDeque<Message>,
    /// How much of the oldest message has been read.
    offset: usize,
    /// How much of the oldest send that is still the sender's has been taken in parts.
    taken: usize,
    readers: VecDeque<Key>,
    /// The request whose data is on its way, which everything else waits for, and what it leaves of
    /// its send.
    fetching: Option<Key>,
    rest: Option<Message>,
    /// Once bytes are missing, nothing after them may be read.
    gap: Option<Error>,
    /// Whether the peer has said that nothing follows these messages.
    ended: bool,
    /// Whether this side has said so of its own stream.
    said_end: bool,
    /// Whether the last endpoint went after that, so that an end which finds no other was meant for it.
    hung_up: bool,
}

impl Stream {
    /// Whether it holds bytes for an endpoint that the application has yet to make.
    pub fn is_unclaimed(&self) -> bool {
        !self.messages.is_empty() || self.ended
    }

    fn next_part(&self) -> usize {
        self.taken.clamp(SHORTEST_PART, LONGEST_PART)
    }
}

impl Message {
    /// Cuts an offer down to `len` bytes, and returns what it had beyond them.
    fn split_off(&mut self, len: usize) -> Option<Self> {
        let Body::Offered(offer) = &mut self.body else { return None };
        let rest = offer.len.checked_sub(len).filter(|&rest| rest > 0)?;
        offer.len = len;
        // A mover's key is good for one fetch, so the parts and the rest come through the channel.
        let rest = Offer { len: rest, data: Offered::Ready(None), ..**offer };
        Some(Self { body: Body::Offered(Box::new(rest)), ..*self })
    }
}

/// Packed data that may be cut anywhere. Its packer makes whole elements, and makes each only once.
struct Divisible {
    data: Data,
    /// The bytes that were last packed, and their place in the data.
    piece: Vec<u8>,
    start: usize,
}

impl Pack for Divisible {
    fn size(&self) -> usize {
        self.data.len()
    }

    unsafe fn pack(&mut self, offset: usize, to: Span) -> Result<usize> {
        if offset == self.start + self.piece.len() {
            self.piece.resize(SHORTEST_PART.min(self.size() - offset), 0);
            // SAFETY: packed data has no memory of its own, and the piece is ours.
            let len = unsafe { self.data.gather(offset, self.piece.as_mut_slice().into()) }?;
            self.piece.truncate(len);
            self.start = offset;
        }
        // SAFETY: the caller vouches for `to`.
        Ok(unsafe { Span::from(&self.piece[offset - self.start..]).copy_to(to) })
    }

    unsafe fn unpack(&mut self, _: usize, _: Span) -> Result<()> {
        unreachable!("only a send is divided")
    }
}

impl Request {
    /// Readies a send for a receiver that takes a part of it, and leaves the rest on offer.
    pub fn divide(&mut self) {
        if self.done == 0 && self.data.is_packed() {
            let data = std::mem::replace(&mut self.data, Data::empty());
            self.data = Data::packed(Box::new(Divisible { data, piece: Vec::new(), start: 0 }));
        }
        self.flags |= Flags::PART;
    }
}

impl Engine {
    fn stream(&mut self, peer: PeerId) -> &mut Stream {
        self.peers[peer.0].stream.get_or_insert_default()
    }

    pub fn stream_arrived(&mut self, word: u64, message: Message) {
        let peer = message.peer;
        // No later endpoint can claim what comes on a listener's connection.
        if self.peers[peer.0].paired && self.peers[peer.0].handles == 0 {
            return self.discard(message);
        }
        let is_unowned = self.peers[peer.0].handles == 0;
        let stream = self.stream(peer);
        let is_stale = std::mem::take(&mut stream.hung_up) && is_unowned;
        stream.ended = word != 0 && !is_stale;
        match message.len() {
            0 => self.discard(message),
            _ => self.stream(peer).messages.push_back(message),
        }
        self.feed_stream(peer);
    }

    /// Notes that the stream to `peer` is being ended.
    pub fn note_stream_end(&mut self, peer: PeerId) {
        if self.live(peer).is_ok() {
            self.stream(peer).said_end = true;
        }
    }

    /// Makes `id` a receive of at least `least` bytes, in multiples of `unit`.
    pub fn read_stream(&mut self, peer: PeerId, id: Key, least: usize, unit: usize) {
        self.bind(id, peer);
        let request = &mut self.requests[id];
        if request.len >= unit {
            request.len -= request.len % unit;
        }
        request.state = State::Reading { least: least.min(request.len), unit };
        request.flags |= Flags::PASSIVE;
        // Its drain reports a buffer that is no good, which must not swallow any bytes.
        if request.len == 0 || matches!(request.data.ready(), std::task::Poll::Ready(Err(_))) {
            return self.finish(id);
        }
        self.stream(peer).readers.push_back(id);
        self.feed_stream(peer);
        self.connect(peer);
    }

    /// Whether a receive of `least` bytes would be over at once. If the next bytes are still the sender's,
    /// this fetches some.
    pub fn stream_holds(&mut self, peer: PeerId, least: usize) -> bool {
        let has_failed = self.live(peer).is_err();
        if self.peers.get(peer.0).is_none() {
            return true;
        }
        self.connect(peer);
        self.feed_stream(peer);
        let stream = self.stream(peer);
        if stream.fetching.is_some() || !stream.readers.is_empty() {
            return false;
        }
        let (wanted, mut here) = (stream.offset + least, 0);
        for message in &stream.messages {
            if here >= wanted || stream.gap.is_some() {
                return true;
            } else if message.is_here() {
                here += message.len();
            } else {
                if here == 0 {
                    self.fetch_for_stream(peer, None);
                }
                return false;
            }
        }
        here >= wanted || stream.gap.is_some() || stream.ended || has_failed
    }

    /// Hands what has arrived to the receives that wait.
    pub fn feed_stream(&mut self, peer: PeerId) {
        loop {
            let owner = &mut self.peers[peer.0];
            let Some(stream) = owner.stream.as_deref_mut().filter(|it| it.fetching.is_none())
            else {
                return;
            };
            let Some(&id) = stream.readers.front() else { return };
            let Some(request @ &mut Request { state: State::Reading { least, unit }, .. }) =
                self.requests.get_mut(id)
            else {
                stream.readers.pop_front();
                continue;
            };
            let satisfied = request.done >= least.max(1) && request.done % unit == 0;
            let last = if stream.ended { Some(Ok(())) } else { owner.failure.clone().map(Err) };
            let end = stream.gap.clone().map(Err).or(last.filter(|_| stream.messages.is_empty()));
            match stream.messages.front().filter(|_| end.is_none() && request.done < request.len) {
                Some(Message { body: Body::Here(bytes), .. }) => {
                    let mut len = (bytes.len() - stream.offset).min(request.len - request.done);
                    // A unit that cannot be finished now is left for the next receive, if this one can end.
                    let odd = (request.done + len) % unit;
                    let behind = stream.messages.iter().skip(1).take(unit);
                    let here = behind.take_while(|it| matches!(it.body, Body::Here(_)));
                    if odd + here.map(Message::len).sum::<usize>() < unit
                        && request.done + len - odd >= least.max(1)
                    {
                        len -= odd.min(len);
                    }
                    let piece = bytes[stream.offset..][..len].into();
                    // A part may end inside an element, so an unpacker of those waits for the whole read.
                    let may_unpack = self.is_owner && !request.data.has_elements();
                    // SAFETY: the bytes are ours, and the buffer is the request's.
                    unsafe { request.data.write(request.done, piece, may_unpack) };
                    (request.done, stream.offset) = (request.done + len, stream.offset + len);
                    if stream.offset == bytes.len() {
                        stream.offset = 0;
                        stream
                            .messages
                            .pop_front()
                            .into_iter()
                            .for_each(|message| self.discard(message));
                    } else {
                        request.len = request.done;
                    }
                }
                Some(offered) if !satisfied => {
                    let len = offered.len().min(request.len - request.len % unit);
                    let fits = request.done == 0
                        && len >= least.max(offered.len().min(stream.next_part()))
                        && len % unit == 0;
                    self.fetch_for_stream(peer, fits.then_some((id, len)));
                }
                _ if satisfied || request.done == request.len || end.is_some() => {
                    stream.readers.pop_front();
                    request.len = request.done;
                    let result = end.filter(|_| request.done == 0).unwrap_or(Ok(()));
                    self.finish_with(id, result);
                }
                _ => return,
            }
        }
    }

    /// Fetches so many bytes of the oldest message into the oldest receive, or else a part onto the heap.
    fn fetch_for_stream(&mut self, peer: PeerId, reader: Option<(Key, usize)>) {
        let stream = self.stream(peer);
        let Some(mut message) = stream.messages.pop_front() else { return };
        stream.rest = message.split_off(reader.map_or(stream.next_part(), |(_, len)| len));
        let is_part = stream.rest.is_some();
        stream.taken = if is_part { stream.taken + message.len() } else { 0 };
        let id = match reader {
            Some((id, _)) => {
                stream.readers.pop_front();
                id
            }
            None => self.request_for(peer, Data::heap(message.len())),
        };
        self.stream(peer).fetching = Some(id);
        self.requests[id].flags.set(Flags::PART, is_part);
        self.requests[id].rare().then = Then::Stream { keep: reader.is_none() };
        self.accept(id, message);
    }

    pub fn stream_fetched(&mut self, peer: PeerId, id: Key, keep: bool) {
        let request = &mut self.requests[id];
        let stream = self.peers[peer.0].stream.as_deref_mut();
        let Some(stream) = stream.filter(|stream| stream.fetching == Some(id)) else {
            // Its stream was discarded, and the rest of its send can now be too.
            if request.flags.contains(Flags::PART) && request.error.is_none() {
                let send = request.remote;
                self.send_end(peer, send, None);
            }
            return;
        };
        (stream.fetching, stream.gap) = (None, request.error.clone());
        if let Some(rest) = stream.rest.take().filter(|_| stream.gap.is_none()) {
            stream.messages.push_front(rest);
        }
        if keep && stream.gap.is_none() {
            // SAFETY: the request filled its heap buffer, as it has no error.
            let body = Body::Here(unsafe { request.data.take_bytes() });
            stream.messages.push_front(Message { peer, epoch: 0, cost: 0, body });
            self.arrivals += 1;
        }
        self.feed_stream(peer);
    }

    /// The oldest bytes that no receive waits for. If they are still the sender's, this fetches them
    /// for a later call. An error means that there will be no more.
    pub fn take_from_stream(&mut self, peer: PeerId) -> Result<Option<Vec<u8>>> {
        self.connect(peer);
        let stream = self.stream(peer);
        stream.gap.clone().map_or(Ok(()), Err)?;
        let is_free = stream.fetching.is_none() && stream.readers.is_empty();
        match stream.messages.front_mut().filter(|_| is_free) {
            Some(Message { body: Body::Here(bytes), .. }) => {
                let mut bytes = std::mem::take(bytes);
                bytes.drain(..std::mem::take(&mut stream.offset));
                stream.messages.pop_front().into_iter().for_each(|message| self.discard(message));
                Ok(Some(bytes))
            }
            Some(_) => {
                self.fetch_for_stream(peer, None);
                Ok(None)
            }
            None if stream.fetching.is_some() => Ok(None),
            None if stream.ended => Err(ucs::error!(Closed, "the peer has ended its stream")),
            None => self.live(peer).map(|_| None),
        }
    }

    /// Drops the unread bytes of a peer whose last endpoint has gone.
    pub fn discard_stream(&mut self, peer: PeerId) {
        let Some(stream) = self.peers[peer.0].stream.take() else { return };
        if stream.said_end && !stream.ended {
            self.stream(peer).hung_up = true;
        }
        stream.messages.into_iter().for_each(|message| self.discard(message));
    }
}
