//! A short put from host memory to a device's. Its data and its signal go in one frame, which the target
//! answers when its device has the data.

use std::task::Poll;

use ucs::slab::Key;
use ucs::{MemoryKind, Result};
use uct::Signal;

use super::hardware::UNDER_WAY;
use super::{Access, Action, Remote, Rights};
use crate::engine::outbox::Step;
use crate::engine::request::{Flags, State, Then};
use crate::engine::{Engine, PeerId};
use crate::proto::eager::INLINE;
use crate::wire::{Kind, Parts, header};

impl Engine {
    /// Sends the put at the head of the queue, if it is such a one.
    pub(super) fn send_short_put(&mut self, peer: PeerId, id: Key, put: &Access) -> Option<Step> {
        let data = &mut self.requests[id].data;
        let local = data.whole().filter(|_| data.ready() == Poll::Ready(Ok(())))?;
        let is_to_device = local.kind == MemoryKind::Host && put.key.kind() != MemoryKind::Host;
        if !is_to_device || local.span.len > INLINE || !matches!(put.remote, Remote::At(_)) {
            return None;
        }
        let prefix = put.remote.encode(put.key.grant().pass);
        let has_room = self.peers[peer.0].one_sided < UNDER_WAY;
        let (Poll::Ready(signal), true) = (self.signal_to_carry(peer, put), has_room) else {
            return Some(Step::Wait);
        };
        let frame = header(Kind::Put, signal.is_some().into(), prefix.len(), id.to_bits());
        let mut bytes = [&prefix, signal.as_slice().as_flattened()].concat();
        // SAFETY: the buffer is the request's, which is open.
        unsafe { local.span.append_to(&mut bytes) };
        let link = self.link(peer)?;
        if !link.send_copy(frame, &bytes) {
            return Some(Step::Wait);
        }
        link.tally.eager(local.span.len);
        let request = &mut self.requests[id];
        request.state = State::Asked;
        request.flags.set(Flags::SIGNALS, signal.is_some());
        self.count_one_sided(peer, id, Action::Put);
        Some(Step::Done)
    }

    pub fn on_short_put(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        let (pass, remote) = Remote::decode(parts.prefix)?;
        let signal = (parts.detail != 0).then(|| parts.body.read::<Signal>()).transpose()?;
        let bytes = parts.body.span();
        match self.registered(pass, &remote, bytes.len, Rights::WRITE) {
            Ok(data) => {
                let id = self.request_for(peer, data);
                self.expect(peer, id, bytes.len);
                let request = &mut self.requests[id];
                request.remote = parts.word;
                request.flags |= Flags::CONFIRM;
                if let Some(signal) = signal {
                    request.rare().then = Then::Signal(Box::new(signal));
                }
                self.fill(peer, id, bytes, 0);
            }
            Err(error) => self.send_end(peer, parts.word, Some(&error)),
        }
        Ok(())
    }

    /// The peer has given the signal that went with a put.
    pub fn signal_was_carried(&mut self, peer: PeerId) {
        self.link(peer).into_iter().for_each(|link| link.remote_memory.signal_carried = true);
    }
}
