//! The bytes that come to one endpoint from its counterpart.
//!
//! Each send is a message. Receives take bytes from the oldest, with no regard for where one ends.
//! A short send goes straight into a receive that waits for it. A long send stays with its sender until a receive
//! wants it, and then moves straight into that buffer if it fits. One that does not fit is taken in parts, so a stream
//! never keeps more than [`LONGEST_PART`] beyond its credit.

use std::collections::VecDeque;
use std::task::Poll;

use ucs::slab::Key;
use ucs::{Error, Result, error};

use super::EndpointId;
use crate::data::Buffer;
use crate::proto::{Body, Message, Origin};
use crate::request::{Flags, Requests, State, Then};
use crate::wire::Frame;

/// A send's first part is short, as it may be a header whose reader then asks for all the rest. Each
/// part costs a round trip, so later ones grow.
const SHORTEST_PART: usize = 64 * 1024;
const LONGEST_PART: usize = 1 << 20;

/// What a stream is fed from.
pub struct Feed<'a> {
    pub endpoint: EndpointId,
    pub peer: ucs::Identity,
    pub origin: Origin<'a>,
    pub requests: &'a mut Requests,
    /// Why nothing more will come, if the connection has failed.
    pub failure: Option<&'a Error>,
}

#[derive(Default)]
pub struct Stream {
    messages: VecDeque<Message>,
    /// How much of the oldest message has been read.
    offset: usize,
    /// How much of the oldest send that is still the sender's has been taken in parts.
    taken: usize,
    readers: VecDeque<Key>,
    /// The transfer whose data is on its way, which everything else waits for, and what it leaves of its send.
    fetching: Option<Key>,
    rest: Option<Message>,
    /// Whether more of the last frame is about to come, which a receive with room waits for.
    is_mid_frame: bool,
    /// Once bytes are missing, nothing after them may be read.
    gap: Option<Error>,
    /// Whether the peer has said that nothing follows these messages.
    ended: bool,
    /// Whether this side has said so of its own stream.
    said_end: bool,
    /// Whether the endpoint went after that, so that an end which finds it without a handle was meant for it.
    hung_up: bool,
}

impl Stream {
    /// Whether it holds bytes, or an end, that nobody has read.
    pub fn is_unclaimed(&self) -> bool {
        !self.messages.is_empty() || self.ended
    }

    fn next_part(&self) -> usize {
        self.taken.clamp(SHORTEST_PART, LONGEST_PART)
    }

    fn is_free(&self) -> bool {
        self.fetching.is_none() && self.readers.is_empty()
    }

    /// Takes a message, which may be the `last`, for an endpoint that may not be `held`.
    pub fn on_message(&mut self, feed: &mut Feed, message: Message, last: bool, held: bool) {
        let is_stale = std::mem::take(&mut self.hung_up) && !held;
        self.ended = last && !is_stale;
        match message.len() {
            0 => feed.origin.dismiss(message, None),
            _ => self.messages.push_back(message),
        }
        self.feed(feed);
    }

    /// Takes a piece of a frame that was admitted at `cost`, and returns whether that has ended the last receive.
    pub fn on_piece(&mut self, feed: &mut Feed, (frame, cost): (Frame, usize), held: bool) -> bool {
        let (mut bytes, was_awaited) = (frame.body, !self.readers.is_empty());
        self.is_mid_frame = frame.more > 0;
        if let Some(&id) = self.readers.front()
            && let Some(State::Reading { unit: 1, .. }) = feed.requests.state(id)
            && self.messages.is_empty()
            && self.fetching.is_none()
            && self.gap.is_none()
        {
            let (is_owner, reader) = (feed.requests.is_owner(), &mut feed.requests[id]);
            let len = bytes.len().min(reader.len() - reader.done());
            reader.store(bytes.take(len), false, is_owner);
            bytes = bytes.skip(len);
        }
        let rest = match feed.origin.link.as_deref_mut().filter(|_| bytes.len() > 0) {
            Some(link) => Message::new(link, cost, Body::copy_of(bytes)),
            None => Message::of(Vec::new()),
        };
        self.on_message(feed, rest, frame.word & 1 != 0 && frame.more == 0, held);
        was_awaited && self.readers.is_empty()
    }

    /// Notes that the stream the other way is being ended.
    pub fn note_own_end(&mut self) {
        self.said_end = true;
    }

    /// Makes `id` a receive of at least `least` bytes, in multiples of `unit`.
    pub fn read(&mut self, feed: &mut Feed, id: Key, least: usize, unit: usize) {
        let transfer = &mut feed.requests[id];
        transfer.read(least, unit);
        // Its drain reports a buffer that is no good, which must not swallow any bytes.
        if transfer.len() == 0 || matches!(transfer.buffer().ready(), Poll::Ready(Err(_))) {
            return feed.requests.end(id, Ok(()));
        }
        self.forget_ended_readers(feed.requests);
        self.readers.push_back(id);
        self.feed(feed);
    }

    /// Receives that were cancelled are otherwise skipped only as data comes.
    fn forget_ended_readers(&mut self, requests: &Requests) {
        let has_ended = |id: &mut Key| !matches!(requests.state(*id), Some(State::Reading { .. }));
        while self.readers.pop_back_if(has_ended).is_some() {}
    }

    /// Whether a receive of `least` bytes would be over at once. If the next bytes are still the sender's,
    /// this fetches some.
    pub fn holds(&mut self, feed: &mut Feed, least: usize) -> bool {
        self.feed(feed);
        if !self.is_free() {
            return false;
        }
        let (wanted, mut here) = (self.offset + least, 0);
        for message in &self.messages {
            if here >= wanted || self.gap.is_some() {
                return true;
            }
            let Some(bytes) = message.bytes() else {
                if here == 0 {
                    self.fetch(feed, None);
                }
                return false;
            };
            here += bytes.len();
        }
        here >= wanted || self.gap.is_some() || self.ended || feed.failure.is_some()
    }

    /// Hands what has arrived to the receives that wait.
    pub fn feed(&mut self, feed: &mut Feed) {
        while let Some(&id) = self.readers.front().filter(|_| self.fetching.is_none()) {
            let Some(State::Reading { least, unit }) = feed.requests.state(id) else {
                self.readers.pop_front();
                continue;
            };
            let (is_owner, reader) = (feed.requests.is_owner(), &mut feed.requests[id]);
            let (done, room) = (reader.done(), reader.len() - reader.done());
            let is_satisfied = done >= least.max(1) && done % unit == 0;
            let last = if self.ended { Some(Ok(())) } else { feed.failure.cloned().map(Err) };
            let end = self.gap.clone().map(Err).or(last.filter(|_| self.messages.is_empty()));
            let oldest = self.messages.front().filter(|_| end.is_none() && room > 0);
            if let Some(bytes) = oldest.and_then(Message::bytes) {
                let mut len = (bytes.len() - self.offset).min(room);
                // A unit that cannot be finished now is left for the next receive, if this one can end.
                let odd = (done + len) % unit;
                let behind = self.messages.iter().skip(1).take(unit).map_while(Message::bytes);
                if odd + behind.map(<[u8]>::len).sum::<usize>() < unit
                    && done + len - odd >= least.max(1)
                {
                    len -= odd.min(len);
                }
                reader.store(bytes[self.offset..][..len].into(), false, is_owner);
                self.offset += len;
                if self.offset == bytes.len() { self.drop_oldest(feed) } else { reader.cut_short() }
            } else if let Some(offered) = oldest.filter(|_| !is_satisfied) {
                let len = offered.len().min(reader.len() - reader.len() % unit);
                let fits = done == 0
                    && !reader.has(Flags::BRIEF)
                    && len >= least.max(offered.len().min(self.next_part()))
                    && len % unit == 0;
                self.fetch(feed, fits.then_some((id, len)));
            } else if (is_satisfied && !(self.is_mid_frame && self.messages.is_empty()))
                || room == 0
                || end.is_some()
            {
                self.readers.pop_front();
                reader.cut_short();
                feed.requests.end(id, end.filter(|_| done == 0).unwrap_or(Ok(())));
            } else {
                return;
            }
        }
    }

    fn drop_oldest(&mut self, feed: &mut Feed) {
        self.offset = 0;
        self.messages.pop_front().into_iter().for_each(|it| feed.origin.dismiss(it, None));
    }

    /// Fetches so many bytes of the oldest message into the oldest receive, or else a part onto the heap.
    fn fetch(&mut self, feed: &mut Feed, reader: Option<(Key, usize)>) {
        let Some(mut message) = self.messages.pop_front() else { return };
        self.rest = message.split_off(reader.map_or(self.next_part(), |(_, len)| len));
        self.taken = if self.rest.is_some() { self.taken + message.len() } else { 0 };
        let id = reader.and_then(|_| self.readers.pop_front()).unwrap_or_else(|| {
            feed.requests.open_on(feed.endpoint.connection(), Buffer::heap(message.len()))
        });
        self.fetching = Some(id);
        let transfer = &mut feed.requests[id];
        transfer.mark(if self.rest.is_some() { Flags::PART } else { Flags::empty() });
        transfer.then(Then::Stream { endpoint: feed.endpoint.number(), keep: reader.is_none() });
        feed.origin.accept(feed.requests, id, message);
    }

    /// Whether it waits for the transfer `id`.
    pub fn awaits(&self, id: Key) -> bool {
        self.fetching == Some(id)
    }

    /// That transfer has finished. Its data goes in front if it is to be kept.
    pub fn on_fetched(&mut self, feed: &mut Feed, id: Key, keep: bool) {
        let transfer = &mut feed.requests[id];
        (self.fetching, self.gap) = (None, transfer.error().cloned());
        if let Some(rest) = self.rest.take().filter(|_| self.gap.is_none()) {
            self.messages.push_front(rest);
        }
        if let Some(Ok(bytes)) = keep.then(|| transfer.take_bytes()) {
            self.messages.push_front(Message::of(bytes));
        }
        self.feed(feed);
    }

    /// The oldest bytes that no receive waits for. If they are still the sender's, this fetches them
    /// for a later call. An error means that there will be no more.
    pub fn take(&mut self, feed: &mut Feed) -> Result<Option<Vec<u8>>> {
        self.gap.clone().map_or(Ok(()), Err)?;
        let is_free = self.is_free();
        match self.messages.front_mut().filter(|_| is_free).map(Message::take_bytes) {
            Some(Some(mut bytes)) => {
                bytes.drain(..self.offset);
                self.drop_oldest(feed);
                return Ok(Some(bytes));
            }
            Some(None) => self.fetch(feed, None),
            None if self.fetching.is_some() => {}
            None if self.ended => return Err(error!(Closed, "{} has ended its stream", feed.peer)),
            None => feed.failure.cloned().map_or(Ok(()), Err)?,
        }
        Ok(None)
    }

    /// What stands in for it once its endpoint has gone, if the peer's end is still to come.
    pub(super) fn hang_up(&self) -> Option<Self> {
        (self.said_end && !self.ended).then(|| Self { hung_up: true, ..Self::default() })
    }

    /// Drops its unread bytes.
    pub fn discard(self, origin: &mut Origin) {
        self.messages.into_iter().for_each(|message| origin.dismiss(message, None));
    }
}
