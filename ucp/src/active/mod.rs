//! Active messages: a header and data for a handler that the receiver has registered by id.
//!
//! Handlers run in the order in which each peer sent. So while the data of one message is being
//! fetched for a handler that takes it whole, that peer's later messages wait.

mod short;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use ucs::log;
use ucs::slab::Key;

pub use self::short::Short;
use crate::data::Data;
use crate::engine::inbox::{Body, Claimed, Message};
use crate::engine::request::Then;
use crate::engine::{Engine, Event, PeerId};

/// The longest header of an active message.
pub const MAX_HEADER: usize = 8192;

bitflags::bitflags! {
    /// How an active message is sent.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ActiveFlags: u16 {
        /// The sender expects an answer. UCR only passes this on: any message can be answered.
        const REPLY = 1;
        /// The handler gets the data with the message, however long it is.
        const WHOLE = 1 << 1;
        /// The data stays with the sender until the receiver asks for it, however short it is.
        const RENDEZVOUS = 1 << 2;
    }
}

/// An active message, as its handler gets it.
pub struct ActiveMessage {
    /// The sender. It stays valid while the handler runs, and beyond if it is retained.
    pub peer: PeerId,
    /// What the sender asked for.
    pub flags: ActiveFlags,
    /// The header.
    pub header: Vec<u8>,
    /// The data.
    pub payload: Payload,
}

impl ActiveMessage {
    /// A copy of one that was [lent](Handle::borrow).
    pub fn copy(peer: PeerId, flags: ActiveFlags, header: &[u8], data: &[u8]) -> Self {
        Self { peer, flags, header: header.to_vec(), payload: Payload::Here(data.to_vec()) }
    }
}

/// The data of an active message.
pub enum Payload {
    /// It has arrived, and is the handler's to keep.
    Here(Vec<u8>),
    /// It is still the sender's, or holds the sender's credit. Receive or discard it, now or later.
    Offered(Claimed),
}

/// Runs for each active message with its id, on a thread that is progressing the worker.
pub type Handler = Arc<dyn Handle>;

/// What a [`Handler`] does. Any closure that takes an [`ActiveMessage`] is one.
pub trait Handle: Send + Sync {
    /// Takes a message.
    fn take(&self, message: ActiveMessage);

    /// Is lent a short message, which spares a handler that keeps none of it two allocations. The data
    /// is aligned to 16 bytes.
    fn borrow(&self, peer: PeerId, flags: ActiveFlags, header: &[u8], data: &mut [u8]) {
        self.take(ActiveMessage::copy(peer, flags, header, data));
    }
}

impl<F: Fn(ActiveMessage) + Send + Sync> Handle for F {
    fn take(&self, message: ActiveMessage) {
        self(message);
    }
}

pub struct Arrival {
    word: u64,
    header: Vec<u8>,
    message: Message,
}

#[derive(Default)]
pub struct Handlers {
    /// Each with whether it takes every message whole. A call holds the `Rc`, which costs no locked
    /// instruction.
    pub by_id: FxHashMap<u16, (Rc<Handler>, bool)>,
    /// The ids whose handlers get every message as offered, so that it holds its credit until received.
    pub held: FxHashSet<u16>,
    /// Each peer's messages behind one whose data is being fetched, that one first.
    stalled: FxHashMap<PeerId, VecDeque<Arrival>>,
}

// SAFETY: the counts are only touched under the worker's lock, which a call holds throughout.
unsafe impl Send for Handlers {}

pub fn word(id: u16, flags: ActiveFlags) -> u64 {
    u64::from(id) | u64::from(flags.bits()) << 16
}

#[inline(always)]
fn flags(word: u64) -> ActiveFlags {
    ActiveFlags::from_bits_truncate((word >> 16) as u16)
}

impl Engine {
    #[inline(always)]
    pub fn active_arrived(&mut self, word: u64, header: Vec<u8>, message: Message) {
        self.peers[message.peer.0].uses += 1;
        self.due.push_back(Event::Active(Arrival { word, header, message }));
    }

    /// Whether the next thing due is a message that has no handler.
    pub fn next_lacks_handler(&self) -> bool {
        let Some(Event::Active(Arrival { word, .. }) | Event::Short(Short { word, .. })) =
            self.due.front()
        else {
            return false;
        };
        !self.handlers.by_id.contains_key(&(*word as u16))
    }

    /// Prepares a message for its handler, after which its peer must be [unused](Engine::unuse).
    pub fn deliver(&mut self, mut arrival: Arrival) -> Option<(Rc<Handler>, ActiveMessage)> {
        let (id, peer) = (arrival.word as u16, arrival.message.peer);
        let flags = flags(arrival.word);
        if let Some(stall) = self.handlers.stalled.get_mut(&peer) {
            stall.push_back(arrival);
            return None;
        }
        let Some((handler, whole)) = self.handlers.by_id.get(&id).cloned() else {
            log!(
                Warn,
                "an active message from {} was dropped: id {id} has no handler",
                self.peers[peer.0].label()
            );
            self.discard(arrival.message);
            self.unuse(peer);
            return None;
        };
        let held = self.handlers.held.contains(&id);
        if !held {
            self.release_credit(&mut arrival.message);
        }
        let payload = match arrival.message.body {
            _ if held => Payload::Offered(self.hand_out(arrival.message)),
            Body::Here(bytes) => Payload::Here(bytes),
            Body::Offered(_) if !whole && !flags.contains(ActiveFlags::WHOLE) => {
                Payload::Offered(self.hand_out(arrival.message))
            }
            Body::Offered(_) => {
                let empty = Message { body: Body::Here(Vec::new()), ..arrival.message };
                let offered = std::mem::replace(&mut arrival.message, empty);
                self.handlers.stalled.insert(peer, [arrival].into());
                let request = self.request_for(peer, Data::heap(offered.len()));
                self.requests[request].rare().then = Then::Active;
                self.accept(request, offered);
                return None;
            }
        };
        Some((handler, ActiveMessage { peer, flags, header: arrival.header, payload }))
    }

    pub fn active_fetched(&mut self, peer: PeerId, id: Key) {
        let mut arrivals = self.handlers.stalled.remove(&peer).unwrap_or_default();
        let request = &mut self.requests[id];
        match (&request.error, arrivals.front_mut()) {
            (None, Some(first)) => {
                // SAFETY: the request filled its heap buffer, as it has no error.
                first.message.body = Body::Here(unsafe { request.data.take_bytes() })
            }
            (Some(error), _) => {
                log!(Warn, "an active message was dropped: {error}");
                arrivals.pop_front();
                self.unuse(peer);
            }
            (None, None) => {}
        }
        // They are older than any of this peer's that are due already.
        arrivals.into_iter().rev().for_each(|arrival| self.due.push_front(Event::Active(arrival)));
    }
}
