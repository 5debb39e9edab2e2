//! The short way for active messages of a few bytes, which allocates nothing.

use std::rc::Rc;

use ucs::slab::Key;
use uct::{Header, Shortcuts};

use super::{Arrival, Handle, Handler, Handlers, flags};
use crate::engine::credit::OVERHEAD;
use crate::engine::inbox::{Body, Message};
use crate::engine::{BATCH, Engine, Event, PeerId};
use crate::wire::{Class, Kind, header, malformed};

const ACTIVE: u32 = header(Kind::Eager, Class::Active as u8, 0, 0).code;

const BLANK: Event = {
    let peer = PeerId(Key::from_bits(0));
    Event::Short(Short { bytes: [0; _], word: 0, peer, epoch: 0, header: 0, data: 0 })
};

/// A message whose header and data are short enough to wait in the queue of events itself.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Short {
    /// The header ends, and the data starts, at a multiple of 16.
    bytes: [u8; Self::ROOM],
    pub(super) word: u64,
    peer: PeerId,
    epoch: u32,
    header: u8,
    data: u8,
}

impl Short {
    const ROOM: usize = 80;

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
        if before == 0 && self.due.capacity() > 4 * BATCH {
            // The queue starts again at its front, however long a flood once made it.
            self.due.clear();
        }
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
                        let prefix = (code >> 16) as usize;
                        let data = len.checked_sub(prefix)?;
                        if prefix.next_multiple_of(16) + data > Short::ROOM {
                            return None;
                        }
                        // Filled where it lies: a move of fields that were just written stalls.
                        let Event::Short(short) = self.due.push_back_mut(BLANK) else {
                            return None;
                        };
                        (short.word, short.peer, short.epoch) = (word, id, epoch);
                        (short.header, short.data) = (prefix as u8, data as u8);
                        window.admit(len + OVERHEAD);
                        window.hold(len + OVERHEAD);
                        Some(short.room().as_mut_ptr())
                    },
                )
            };
        }
        // No honest sender cuts a frame this short.
        let is_cut = more.is_some_and(|more| more > 0);
        if let Some(Event::Short(short)) = self.due.pop_back_if(|_| is_cut) {
            window.release(short.message(Vec::new()).cost as usize);
        }
        let count = self.due.len() - before;
        (peer.uses, self.arrivals) = (peer.uses + count, self.arrivals + count as u64);
        if count == 0 && !is_cut {
            return self.take_frames(id);
        }
        (link.heard, link.silent_since) = (true, None);
        if is_cut {
            self.link_ended(id, &malformed());
        } else if link.moving || link.dirty {
            self.move_and_pump(id);
        }
        true
    }

    /// The handler to which `short` can be lent at once, after which its peer must be
    /// [unused](Engine::unuse). Without one it is [delivered](Engine::deliver) as any other.
    #[inline(always)]
    pub fn borrower(&mut self, short: &Short) -> Option<Rc<Handler>> {
        let (id, Handlers { by_id, held, stalled }) = (short.word as u16, &self.handlers);
        let (handler, _) = by_id.get(&id).filter(|_| stalled.is_empty() && !held.contains(&id))?;
        let handler = handler.clone();
        self.release_credit(&mut short.message(Vec::new()));
        Some(handler)
    }
}
