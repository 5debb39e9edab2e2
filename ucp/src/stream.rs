//! The byte stream that each connection has in each direction.
//!
//! Each send is a message. Receives take bytes from the oldest, with no regard for where one ends.
//! A long send stays with its sender until a receive wants it, and then moves straight into that
//! buffer if it fits.

use std::collections::VecDeque;

use ucs::slab::Key;
use ucs::{Error, Result};

use crate::data::Data;
use crate::engine::inbox::{Body, Message};
use crate::engine::request::{Flags, Request, State, Then};
use crate::engine::{Engine, PeerId};

#[derive(Default)]
pub struct Stream {
    messages: VecDeque<Message>,
    /// How much of the oldest message has been read.
    offset: usize,
    readers: VecDeque<Key>,
    /// Whether a message's data is on its way, which everything else waits for.
    fetching: bool,
    /// Once bytes are missing, nothing after them may be read.
    gap: Option<Error>,
    /// Whether the peer has said that nothing follows these messages.
    ended: bool,
}

impl Stream {
    /// Whether it holds bytes for an endpoint that the application has yet to make.
    pub fn is_unclaimed(&self) -> bool {
        !self.messages.is_empty() || self.ended
    }
}

impl Engine {
    fn stream(&mut self, peer: PeerId) -> &mut Stream {
        self.peers[peer.0].stream.get_or_insert_default()
    }

    pub fn stream_arrived(&mut self, word: u64, message: Message) {
        let peer = message.peer;
        self.stream(peer).ended |= word != 0;
        match message.len() {
            0 => self.discard(message),
            _ => self.stream(peer).messages.push_back(message),
        }
        self.feed_stream(peer);
    }

    /// Makes `id` a receive of at least `least` bytes, in multiples of `unit`.
    pub fn read_stream(&mut self, peer: PeerId, id: Key, least: usize, unit: usize) {
        self.bind(id, peer);
        let request = &mut self.requests[id];
        request.state = State::Reading { least, unit };
        request.flags |= Flags::PASSIVE;
        // Its drain reports a buffer that is no good, which must not swallow any bytes.
        if request.len == 0 || matches!(request.data.ready(), std::task::Poll::Ready(Err(_))) {
            return self.finish(id);
        }
        self.stream(peer).readers.push_back(id);
        self.feed_stream(peer);
        self.connect(peer);
    }

    /// Hands what has arrived to the receives that wait.
    pub fn feed_stream(&mut self, peer: PeerId) {
        let is_owner = self.is_owner;
        loop {
            let owner = &mut self.peers[peer.0];
            let Some(stream) = owner.stream.as_deref_mut().filter(|stream| !stream.fetching) else {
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
                    // SAFETY: the bytes are ours, and the buffer is the request's.
                    unsafe {
                        request.data.write(
                            request.done,
                            bytes[stream.offset..][..len].into(),
                            is_owner,
                        )
                    };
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
                    let len = offered.len();
                    let fits = request.done == 0
                        && (least..=request.len).contains(&len)
                        && len % unit == 0;
                    self.fetch_for_stream(peer, fits.then_some(id));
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

    /// Fetches the oldest message into the oldest receive, or else onto the heap.
    fn fetch_for_stream(&mut self, peer: PeerId, reader: Option<Key>) {
        let stream = self.stream(peer);
        let Some(message) = stream.messages.pop_front() else { return };
        stream.fetching = true;
        if reader.is_some() {
            stream.readers.pop_front();
        }
        let id = reader.unwrap_or_else(|| self.request_for(peer, Data::heap(message.len())));
        self.requests[id].rare().then = Then::Stream { keep: reader.is_none() };
        self.accept(id, message);
    }

    pub fn stream_fetched(&mut self, peer: PeerId, id: Key, keep: bool) {
        let request = &mut self.requests[id];
        let Some(stream) = self.peers[peer.0].stream.as_deref_mut() else { return };
        (stream.fetching, stream.gap) = (false, request.error.clone());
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
        match stream.messages.front_mut().filter(|_| !stream.fetching && stream.readers.is_empty())
        {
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
            None if stream.fetching => Ok(None),
            None if stream.ended => Err(ucs::error!(Closed, "the peer has ended its stream")),
            None => self.live(peer).map(|_| None),
        }
    }

    /// Drops the unread bytes of a peer whose last endpoint has gone.
    pub fn discard_stream(&mut self, peer: PeerId) {
        let messages = self.peers[peer.0].stream.take().map(|stream| stream.messages);
        messages.into_iter().flatten().for_each(|message| self.discard(message));
    }
}
