//! The short ways for tagged messages that come in one frame.

use ucs::{Result, Span};
use uct::{Frame, Header, Shortcuts};

use super::{Receive, envelope};
use crate::engine::credit::OVERHEAD;
use crate::engine::inbox::{Body, Inflow, Message};
use crate::engine::{BATCH, Engine, PeerId, Received};
use crate::proto::eager::overdrawn;
use crate::wire::{Class, Kind, header, malformed};

const EAGER: u32 = header(Kind::Eager, Class::Tag as u8, 0, 0).code;

#[inline(always)]
pub fn is_short(frame: &Frame) -> bool {
    frame.header.code == EAGER && frame.more == 0
}

impl Engine {
    /// As [`Engine::take_frames`], for as long as messages go straight into bare receives.
    #[inline(never)]
    pub fn fill_receives(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get_mut(id.0) else { return false };
        let Some(link) = peer.link.as_deref_mut() else { return false };
        let (source, window) = (peer.name, &mut link.window);
        // A completion must not overtake anything that is due.
        let is_clear = self.due.is_empty() && link.inflow.is_none();
        let Some(channel) = link.channel.shortcuts().filter(|_| is_clear) else {
            return self.queue_short_actives(id);
        };
        let mut count = 0;
        while count < BATCH {
            let mut taken = None;
            // SAFETY: the buffer is the receive's, and has room.
            let more = unsafe {
                channel.receive_into(
                    #[inline(always)]
                    |Header { code, word: tag }, len| {
                        if code != EAGER || !window.has_room(len + OVERHEAD) {
                            return None;
                        }
                        let (buffer, completion) =
                            self.posted.take_if(envelope(tag, source), |it| it.bare(len))?;
                        window.admit(len + OVERHEAD);
                        taken = Some((buffer.address, Received { completion, tag, len, source }));
                        Some(buffer.address)
                    },
                )
            };
            match (more, taken) {
                (Some(0), Some((_, received))) => self.received.push(received),
                (Some(more), Some((buffer, it))) => return self.await_rest(id, buffer, it, more),
                _ if count == 0 => return self.queue_short_actives(id),
                _ => break,
            }
            count += 1;
            if self.posted.is_empty() {
                break;
            }
        }
        (link.heard, link.silent_since) = (true, None);
        if link.moving || link.dirty {
            self.move_and_pump(id);
        } else {
            // Credit goes back in the next round, so that it does not hold up a reply.
            link.dirty = link.active && link.window.is_due();
        }
        true
    }

    /// Gives a request to a bare receive whose sender has paused with `more` bytes to go.
    #[cold]
    fn await_rest(&mut self, id: PeerId, buffer: *mut u8, received: Received, more: usize) -> bool {
        let Received { completion, tag, len, source } = received;
        let request = self.matched(Receive::Bare(Span::new(buffer, len), completion), tag, source);
        self.expect(id, request, len);
        self.requests[request].done = len - more;
        if let Some(link) = self.link(id) {
            link.inflow = Some(Inflow::Into(request));
        }
        self.repay(id);
        self.touch(id);
        true
    }

    /// Returns whether the message took the last posted receive.
    #[inline(always)]
    pub fn on_short_tagged(&mut self, id: PeerId, tag: u64, data: Span) -> Result<bool> {
        let (peer, cost) = (&mut self.peers[id.0], data.len + OVERHEAD);
        let (source, link) = (peer.name, peer.link.as_deref_mut().ok_or_else(malformed)?);
        if !link.window.admit(cost) {
            return Err(overdrawn());
        }
        let Some(receive) = self.posted.take_match(envelope(tag, source)) else {
            link.window.hold(cost);
            // SAFETY: a frame's payload is readable while it is handled.
            let body = unsafe { Body::copy_of(data) };
            let message = Message { peer: id, epoch: link.epoch, cost: cost as u32, body };
            self.unexpected.push(envelope(tag, source), message);
            self.arrivals += 1;
            return Ok(false);
        };
        if let Some((buffer, completion)) = receive.bare(data.len).filter(|_| self.due.is_empty()) {
            // SAFETY: the payload is readable, and the buffer is the receive's.
            unsafe { data.relay_to(buffer) };
            self.received.push(Received { completion, tag, len: data.len, source });
        } else {
            let request = self.matched(receive, tag, source);
            self.expect(id, request, data.len);
            self.on_piece(id, Inflow::Into(request), data, 0)?;
        }
        self.repay(id);
        Ok(self.posted.is_empty())
    }
}
