//! Tagged messages, matched in MPI's order: a receive takes the oldest message that fits it, and a
//! message goes to the oldest receive that it fits.

mod buckets;
mod lists;
pub mod matcher;
mod posted;
mod receives;
mod short;
mod unexpected;

use std::num::NonZeroU64;

use ucs::slab::Key;

use self::matcher::{Envelope, Selector};
pub use self::receives::Receive;
pub use self::short::is_short;
use crate::data::Data;
use crate::engine::inbox::{Body, Message};
use crate::engine::request::State;
use crate::engine::{Engine, Outcome, PeerId};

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

    /// Takes the oldest posted receive that a message from `peer` fits.
    pub fn match_posted(&mut self, peer: PeerId, tag: u64) -> Option<Key> {
        let source = self.peers[peer.0].name;
        let receive = self.posted.take_match(envelope(tag, source))?;
        Some(self.matched(receive, tag, source))
    }

    fn matched(&mut self, receive: Receive, tag: u64, source: u64) -> Key {
        let id = self.request_of(receive, State::Queued);
        let request = &mut self.requests[id];
        (request.tag, request.source) = (tag, source);
        id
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
}
