//! The short way for active messages of a few bytes, which allocates nothing.

use uct::{Header, Shortcuts};

use super::{Arrival, Handle, Handler, Handlers, flags};
use crate::engine::credit::OVERHEAD;
use crate::engine::inbox::{Body, Message};
use crate::engine::{BATCH, Engine, Event, PeerId};
use crate::wire::{Class, Kind, header, malformed};

const ACTIVE: u32 = header(Kind::Eager, Class::Active as u8, 0, 0).code;

/// A message whose header and data are short enough to wait in the queue of events itself.
#[repr(C, align(16))]
pub struct Short {
    /// The header ends, and the data starts, at a multiple of 16.
    bytes: [u8; 80],
    pub(super) word: u64,
    peer: PeerId,
    epoch: u32,
    header: u8,
    data: u8,
}

impl Short {
    /// Room for a message of `len` bytes that starts with its header, if it fits.
    #[inline(always)]
    fn new(peer: PeerId, epoch: u32, word: u64, header: usize, len: usize) -> Option<Self> {
        let (bytes, data) = ([0; _], len.checked_sub(header)?);
        let short = Self { bytes, word, peer, epoch, header: header as u8, data: data as u8 };
        (header.next_multiple_of(16) + data <= bytes.len()).then_some(short)
    }

    /// Where the header goes, with the data behind it.
    #[inline(always)]
    fn room(&mut self) -> &mut [u8] {
        let len = usize::from(self.header + self.data);
        &mut self.bytes[usize::from(self.header.wrapping_neg() % 16)..][..len]
    }

    #[inline(always)]
    pub fn lend_to(&mut self, handler: &dyn Handle) -> PeerId {
        let (peer, flags, header) = (self.peer, flags(self.word), self.header.into());
        let (header, data) = self.room().split_at_mut(header);
        handler.borrow(peer, flags, header, data);
        peer
    }

    #[inline(always)]
    fn message(&self, data: Vec<u8>) -> Message {
        let cost = OVERHEAD as u32 + u32::from(self.header + self.data);
        Message { peer: self.peer, epoch: self.epoch, cost, body: Body::Here(data) }
    }

    #[cold]
    pub fn into_arrival(mut self) -> Arrival {
        let header = self.header.into();
        let (header, data) = self.room().split_at(header);
        let (header, data) = (header.to_vec(), data.to_vec());
        Arrival { word: self.word, header, message: self.message(data) }
    }
}

impl Engine {
    /// As [`Engine::take_frames`], for as long as they are short active messages.
    #[inline(never)]
    pub fn queue_short_actives(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get_mut(id.0) else { return false };
        let Some(link) = peer.link.as_deref_mut() else { return false };
        let (window, epoch, before) = (&mut link.window, link.epoch, self.due.len());
        let Some(channel) = link.channel.shortcuts().filter(|_| link.inflow.is_none()) else {
            return self.take_frames(id);
        };
        let mut more = Some(0);
        while more == Some(0) && self.due.len() < before + BATCH {
            // SAFETY: the room is as long as the frame.
            more = unsafe {
                channel.receive_into(
                    #[inline(always)]
                    |Header { code, word }, len| {
                        if code as u16 != ACTIVE as u16 || !window.has_room(len + OVERHEAD) {
                            return None;
                        }
                        let short = Short::new(id, epoch, word, (code >> 16) as usize, len)?;
                        window.admit(len + OVERHEAD);
                        window.hold(len + OVERHEAD);
                        match self.due.push_back_mut(Event::Short(short)) {
                            Event::Short(short) => Some(short.room().as_mut_ptr()),
                            _ => None,
                        }
                    },
                )
            };
        }
        let count = self.due.len() - before;
        (peer.uses, self.arrivals) = (peer.uses + count, self.arrivals + count as u64);
        if count == 0 {
            return self.take_frames(id);
        }
        (link.heard, link.silent_since) = (true, None);
        if more.is_some_and(|more| more > 0) {
            self.link_ended(id, &malformed());
        } else if link.moving || link.dirty {
            self.move_and_pump(id);
        }
        true
    }

    /// The handler to which `short` can be lent at once, after which its peer must be
    /// [unused](Engine::unuse). Without one it is [delivered](Engine::deliver) as any other.
    #[inline(always)]
    pub fn borrower(&mut self, short: &Short) -> Option<Handler> {
        let (id, Handlers { by_id, held, stalled }) = (short.word as u16, &self.handlers);
        let (handler, _) = by_id.get(&id).filter(|_| stalled.is_empty() && !held.contains(&id))?;
        let handler = handler.clone();
        self.release_credit(&mut short.message(Vec::new()));
        Some(handler)
    }
}
