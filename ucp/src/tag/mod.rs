//! Tagged messages, matched in MPI's order: a receive takes the oldest message that fits it, and a
//! message goes to the oldest receive that it fits.

mod buckets;
mod lists;
pub mod matcher;

use std::num::NonZeroU64;

use ucs::slab::Key;
use ucs::{Result, Span};
use uct::Frame;

use self::matcher::{Envelope, Selector};
use crate::data::Data;
use crate::engine::credit::OVERHEAD;
use crate::engine::inbox::{Body, Inflow, Message};
use crate::engine::request::{Flags, Request, State};
use crate::engine::{Engine, PeerId, Received};
use crate::proto::eager::overdrawn;
use crate::raw::{Completion, Outcome};
use crate::wire::{Class, Kind, header, malformed};

const EAGER: u32 = header(Kind::Eager, Class::Tag as u8, 0, 0).code;

#[inline(always)]
fn envelope(tag: u64, name: u64) -> Envelope {
    Envelope { tag, source: NonZeroU64::new(name).unwrap_or(NonZeroU64::MAX) }
}

/// The tag and the data of an eager message that has arrived whole.
#[inline(always)]
fn short_tagged(received: &Result<Option<Frame>>) -> Option<(u64, Span)> {
    match received {
        Ok(Some(Frame { header, payload, more: 0 })) if header.code == EAGER => {
            Some((header.word, *payload))
        }
        _ => None,
    }
}

/// What to do after a run of short messages.
pub enum Next {
    /// Handle what was read last.
    Handle,
    Read,
    Stop,
}

impl Engine {
    /// The selector for messages from `peer` alone, or from anyone.
    #[inline(always)]
    pub fn selector(&self, tag: u64, mask: u64, peer: Option<PeerId>) -> Selector {
        let name = |peer: PeerId| self.peers.get(peer.0).map_or(0, |peer| peer.name);
        Selector { tag, mask, source: peer.map(|peer| envelope(tag, name(peer)).source) }
    }

    /// The short way for eager messages that arrive whole: takes the one in `received` and those that
    /// follow it, up to `budget`. It leaves in `received` the next thing to handle, if it has read one.
    ///
    /// It stops at a message that takes the last posted receive. The application is waiting for that,
    /// and will post for the next ones before they have to be copied aside.
    #[inline(always)]
    pub fn take_short_tagged(
        &mut self,
        id: PeerId,
        received: &mut Result<Option<Frame>>,
        budget: &mut usize,
    ) -> Result<Next> {
        let peer = &mut self.peers[id.0];
        let (source, link) = (peer.name, peer.link.as_deref_mut().ok_or_else(malformed)?);
        if link.inflow.is_some() {
            return Ok(Next::Handle);
        }
        let Some((mut tag, mut data)) = short_tagged(received) else { return Ok(Next::Handle) };
        let next = loop {
            let cost = data.len + OVERHEAD;
            if !link.window.admit(cost) {
                return Err(overdrawn());
            }
            *budget -= 1;
            if let Some(key) = self.posted.take_match(envelope(tag, source)) {
                let request = &self.requests[key];
                // Its completion would overtake anything that is due.
                let plain = request.as_plain_receive(data.len).filter(|_| self.due.is_empty());
                let Some((buffer, completion)) = plain else {
                    return self.receive_with_care(id, key, tag, data).map(|()| Next::Read);
                };
                // SAFETY: the payload is readable, and the buffer is the request's.
                unsafe { data.relay_to(buffer) };
                self.requests.forget(key);
                self.received.push_back(Received { completion, tag, len: data.len, source });
                if self.posted.is_empty() {
                    break Next::Stop;
                }
            } else {
                link.window.hold(cost);
                // SAFETY: a frame's payload is readable while it is handled.
                let body = Body::Here(unsafe { data.to_vec() });
                let message = Message { peer: id, epoch: link.epoch, cost: cost as u32, body };
                self.unexpected.push(envelope(tag, source), message);
                self.arrivals += 1;
            }
            if *budget == 0 {
                break Next::Stop;
            }
            let following = link.channel.receive();
            match short_tagged(&following) {
                Some(message) => (tag, data) = message,
                None if matches!(following, Ok(None)) => break Next::Stop,
                None => {
                    *received = following;
                    break Next::Handle;
                }
            }
        };
        if link.window.is_due() {
            self.repay_now(id);
        }
        Ok(next)
    }

    #[inline(never)]
    fn receive_with_care(&mut self, peer: PeerId, id: Key, tag: u64, data: Span) -> Result<()> {
        let request = &mut self.requests[id];
        (request.tag, request.source) = (tag, self.peers[peer.0].name);
        self.expect(peer, id, data.len);
        self.on_piece(peer, Inflow::Into(id), data, 0)?;
        self.repay(peer);
        Ok(())
    }

    /// Takes the oldest posted receive that a message from `peer` fits.
    pub fn match_posted(&mut self, peer: PeerId, tag: u64) -> Option<Key> {
        let source = self.peers[peer.0].name;
        let id = self.posted.take_match(envelope(tag, source))?;
        let request = &mut self.requests[id];
        (request.tag, request.source, request.state) = (tag, source, State::Queued);

        Some(id)
    }

    pub fn tag_arrived(&mut self, tag: u64, message: Message) {
        match self.match_posted(message.peer, tag) {
            Some(id) => self.accept(id, message),
            None => self.unexpected.push(envelope(tag, self.peers[message.peer.0].name), message),
        }
    }

    /// Receives a kept message with no request, if it is here and `data` needs no care.
    ///
    /// # Safety
    /// `data` is writable.
    #[inline(always)]
    pub unsafe fn receive_at_once(
        &mut self,
        envelope: Envelope,
        message: &mut Message,
        data: &Data,
    ) -> Option<Outcome> {
        let (Body::Here(bytes), Some(buffer)) = (&message.body, data.plain()) else { return None };
        // SAFETY: the bytes are ours, and the caller vouches for the buffer.
        let len = unsafe { ucs::Span::from(&bytes[..]).copy_to(buffer) };
        let result = if len == bytes.len() {
            Ok(())
        } else {
            Err(crate::engine::request::truncated(bytes.len(), len))
        };
        self.release_credit(message);
        Some(Outcome { result, tag: envelope.tag, len, source: envelope.source.get() })
    }

    /// Leaves a receive in the matcher.
    #[inline(always)]
    pub fn post(&mut self, selector: Selector, data: Data, completion: Option<Completion>) -> Key {
        let posted = &mut self.posted;
        self.requests.insert_with(
            #[inline(always)]
            move |id| {
                let state = State::Posted(posted.push(selector, id));
                Request { state, completion, ..Request::new(data) }
            },
        )
    }

    /// Leaves the receive `id` in the matcher, and connects, so that a failure of `peer` is noticed.
    pub fn post_from(&mut self, peer: PeerId, selector: Selector, id: Key) {
        let request = &mut self.requests[id];
        (request.state, request.flags) =
            (State::Posted(self.posted.push(selector, id)), Flags::PASSIVE);
        self.connect(peer);
    }
}
