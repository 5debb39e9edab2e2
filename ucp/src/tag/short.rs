//! The short way for tagged messages that arrive whole, in one frame.

use ucs::{Result, Span};
use uct::Frame;

use super::envelope;
use crate::engine::credit::OVERHEAD;
use crate::engine::inbox::{Body, Inflow, Message};
use crate::engine::{Engine, PeerId, Received};
use crate::proto::eager::overdrawn;
use crate::wire::{Class, Kind, header, malformed};

const EAGER: u32 = header(Kind::Eager, Class::Tag as u8, 0, 0).code;
/// Frames taken from one peer before the next has its turn.
const BATCH: usize = 64;

#[inline(always)]
fn is_short(frame: &Frame) -> bool {
    frame.header.code == EAGER && frame.more == 0
}

impl Engine {
    /// Takes in one peer's frames, sends what waits for it, and returns whether there was any of either.
    ///
    /// A message for the oldest receive, if that is bare, goes straight into its buffer. Reading stops at
    /// one that takes the last receive: the application is waiting for it, and will post for the next
    /// ones before they have to be copied aside.
    #[inline(always)]
    pub fn serve(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get_mut(id.0) else { return false };
        let Some(link) = peer.link.as_deref_mut() else { return false };
        let mut frames = 0;
        while frames < BATCH {
            let received = link.channel.receive();
            if let Ok(None) = received {
                break;
            }
            (link.heard, link.silent_since) = (true, None);
            // A completion must not overtake anything that is due.
            if let Ok(Some(frame)) = &received
                && is_short(frame)
                && link.inflow.is_none()
                && self.due.is_empty()
                && let (tag, data, source) = (frame.header.word, frame.payload, peer.name)
                && link.window.is_far_from_due(data.len + OVERHEAD)
                && let Some((buffer, completion)) =
                    self.posted.take_first(envelope(tag, source), |it| it.bare(data.len))
            {
                link.window.admit(data.len + OVERHEAD);
                // SAFETY: the payload is readable, and the buffer is the receive's.
                unsafe { data.relay_to(buffer) };
                self.received.push(Received { completion, tag, len: data.len, source });
                frames = if self.posted.is_empty() { BATCH } else { frames + 1 };
            } else {
                self.take_frames(id, &received, BATCH - frames);
                return true;
            }
        }
        ((link.moving || link.dirty) && self.move_and_pump(id)) || frames > 0
    }

    /// Handles `first`, whatever it is, and the frames behind it, up to `count` in all.
    #[inline(never)]
    fn take_frames(&mut self, id: PeerId, first: &Result<Option<Frame>>, count: usize) {
        let (mut received, mut next) = (first, None);
        for left in (0..count).rev() {
            let Some(link) = self.link(id) else { return };
            let was_last = match *received {
                Ok(None) => break,
                Ok(Some(ref frame)) if is_short(frame) && link.inflow.is_none() => {
                    self.on_short_tagged(id, frame.header.word, frame.payload)
                }
                Ok(Some(ref frame)) => self.handle(id, frame).map(|()| false),
                Err(ref error) => Err(error.clone()),
            };
            match (was_last, self.link(id)) {
                (Ok(false), Some(link)) if left > 0 => {
                    received = next.insert(link.channel.receive())
                }
                (Ok(_), _) => break,
                (Err(error), _) => return self.link_ended(id, &error),
            }
        }
        if self.link(id).is_some_and(|link| link.moving || link.dirty) {
            self.move_and_pump(id);
        }
    }

    /// Returns whether the message took the last posted receive.
    #[inline(always)]
    fn on_short_tagged(&mut self, id: PeerId, tag: u64, data: Span) -> Result<bool> {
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
