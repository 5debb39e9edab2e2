//! Tagged messages, matched in MPI's order: a receive takes the oldest message that fits it, and a
//! message goes to the oldest receive that it fits.

mod lists;
pub mod matcher;

use std::num::NonZeroU64;

use ucs::Result;
use ucs::slab::Key;
use uct::Frame;

use self::matcher::{Envelope, Selector};
use crate::data::Data;
use crate::engine::credit::OVERHEAD;
use crate::engine::inbox::{Body, Inflow, Message};
use crate::engine::request::{Flags, Request, State};
use crate::engine::{Engine, PeerId};
use crate::proto::eager::overdrawn;
use crate::raw::Outcome;
use crate::wire::{Class, Kind, header, malformed};

const EAGER: u32 = header(Kind::Eager, Class::Tag as u8, 0, 0).code;

#[inline(always)]
fn envelope(tag: u64, name: u64) -> Envelope {
    Envelope { tag, source: NonZeroU64::new(name).unwrap_or(NonZeroU64::MAX) }
}

impl Engine {
    /// The selector for messages from `peer` alone, or from anyone.
    #[inline(always)]
    pub fn selector(&self, tag: u64, mask: u64, peer: Option<PeerId>) -> Selector {
        let name = |peer: PeerId| self.peers.get(peer.0).map_or(0, |peer| peer.name);
        Selector { tag, mask, source: peer.map(|peer| envelope(tag, name(peer)).source) }
    }

    #[inline(always)]
    pub fn is_short_tagged(frame: Frame) -> bool {
        frame.header.code == EAGER && frame.more == 0
    }

    /// The short way for an eager message that has arrived whole.
    #[inline(always)]
    pub fn on_short_tagged(&mut self, id: PeerId, frame: Frame) -> Result<()> {
        let (tag, data, cost) = (frame.header.word, frame.payload, frame.payload.len + OVERHEAD);
        let peer = &mut self.peers[id.0];
        let link = peer.link.as_deref_mut().ok_or_else(malformed)?;
        if !link.window.admit(cost) {
            return Err(overdrawn());
        }
        let Some(key) = self.posted.take_match(envelope(tag, peer.name)) else {
            link.window.hold(cost);
            // SAFETY: a frame's payload is readable while it is handled.
            let body = Body::Here(unsafe { data.to_vec() });
            self.unexpected.push(
                envelope(tag, peer.name),
                Message { peer: id, epoch: link.epoch, cost: cost as u32, body },
            );
            self.arrivals += 1;
            return Ok(());
        };
        let (request, repay) = (&mut self.requests[key], link.window.is_due());
        (request.tag, request.source) = (tag, peer.name);
        match request.data.plain().filter(|_| request.peer.is_none() && request.rare.is_none()) {
            Some(buffer) => {
                request.fit(data.len);
                // SAFETY: the payload is readable, and the buffer is the request's.
                unsafe { data.copy_to(buffer) };
                request.state = State::Finished;
                self.hand_over(key);
            }
            None => {
                self.expect(id, key, data.len);
                self.on_piece(id, Inflow::Into(key), data, 0)?;
            }
        }
        if repay {
            self.repay_now(id);
        }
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
    pub fn post(&mut self, selector: Selector, request: Request) -> Key {
        self.requests.insert_with(|id| Request {
            state: State::Posted(self.posted.push(selector, id)),
            ..request
        })
    }

    /// Leaves the receive `id` in the matcher, and connects, so that a failure of `peer` is noticed.
    pub fn post_from(&mut self, peer: PeerId, selector: Selector, id: Key) {
        let request = &mut self.requests[id];
        (request.state, request.flags) =
            (State::Posted(self.posted.push(selector, id)), Flags::PASSIVE);
        self.connect(peer);
    }
}
