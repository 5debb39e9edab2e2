//! Frames that have arrived: each goes to the protocol that it belongs to, and a message that nobody
//! has asked for yet is kept.
//!
//! A handler returns an error only for a frame that breaks the protocol, which ends the connection.

use ucs::slab::Key;
use ucs::{Error, Result, Span, error};
use uct::Frame;

use super::credit::Grant;
use super::request::{Flags, State};
use super::{Engine, PeerId};
use crate::proto::rendezvous::Offer;
use crate::wire::{self, Class, Kind, Parts, header, malformed};

/// A message that has arrived and has not been received. It means something only to its own worker.
pub struct Message {
    pub(crate) peer: PeerId,
    pub(crate) epoch: u32,
    /// The credit that it holds.
    pub(crate) cost: u32,
    pub(crate) body: Body,
}

pub(crate) enum Body {
    Here(Vec<u8>),
    Offered(Box<Offer>),
}

impl Message {
    pub fn is_here(&self) -> bool {
        matches!(self.body, Body::Here(_))
    }

    pub fn len(&self) -> usize {
        match &self.body {
            Body::Here(bytes) => bytes.len(),
            Body::Offered(offer) => offer.len,
        }
    }
}

/// A message that has arrived and has not been received. Its worker must be given it back, to
/// receive or to discard; until then it holds credit, or its sender waits.
pub struct Claimed {
    worker: u64,
    message: Message,
}

impl Claimed {
    /// The length of its data.
    #[expect(clippy::len_without_is_empty, reason = "a message with no data is still a message")]
    pub fn len(&self) -> usize {
        self.message.len()
    }

    /// Whether its data has arrived.
    pub fn is_here(&self) -> bool {
        self.message.is_here()
    }

    pub(crate) fn body(&self) -> &Body {
        &self.message.body
    }
}

/// A message with what its class needs to place it.
pub struct Labelled {
    pub class: Class,
    pub word: u64,
    pub prefix: Vec<u8>,
    pub message: Message,
}

/// Where the remaining pieces of an eager frame go.
pub enum Inflow {
    Into(Key),
    Kept(Box<Labelled>),
    Nowhere,
}

impl Engine {
    #[inline(always)]
    pub fn handle(&mut self, peer: PeerId, frame: &Frame) -> Result<()> {
        let Some(link) = self.link(peer) else { return Ok(()) };
        if let Some(inflow) = link.inflow.take() {
            return self.on_piece(peer, inflow, frame.payload, frame.more);
        }
        // SAFETY: the payload is readable until the channel is next asked, which no handler does.
        let parts = unsafe { Parts::new(*frame) }?;
        match parts.kind {
            Kind::Eager => self.on_eager(peer, parts),
            Kind::Offer => self.on_offer(peer, parts),
            Kind::Await => self.on_await(peer, parts),
            Kind::Pull => self.on_pull(peer, parts),
            Kind::Data => self.on_data(peer, parts),
            Kind::End => self.on_end(peer, parts),
            Kind::Cancel => self.on_cancel(peer, parts.word),
            Kind::Put => self.on_short_put(peer, parts),
            Kind::Get => self.on_get(peer, parts),
            Kind::Atomic => self.on_atomic(peer, parts),
            Kind::Flush => self.on_flush(peer, parts.word),
            Kind::Map => self.on_map(peer, parts),
            Kind::Mapped => self.on_mapped(peer, parts),
            Kind::Notice => self.on_notice(peer, parts),
            Kind::Credit | Kind::Want => self.on_credit(peer, parts),
            Kind::Bye | Kind::Stay | Kind::Gone => self.on_parting(peer, parts),
        }
    }

    fn on_end(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        let failure = (parts.detail != 0).then(|| {
            let code = parts.prefix.read::<i64>().ok();
            wire::decode_error(parts.detail, &parts.body.to_vec()).with_number(code)
        });
        if parts.word == 0 {
            self.peers[peer.0].refusal.get_or_insert(failure.ok_or_else(malformed)?);
            return Ok(());
        }
        let Some((id, request)) = self.named_by(peer, parts.word) else { return Ok(()) };
        // Only the data itself may complete a receive.
        let failed =
            failure.as_ref().is_some_and(|error| error.kind() != ucs::ErrorKind::Truncated);
        request.flags.remove(Flags::CONFIRM);
        request.remote = 0;
        match request.state {
            State::Asked if request.flags.contains(Flags::FLUSH) => self.flush_confirmed(peer, id),
            State::Offered(_) if failure.is_none() => self.offer_fetched(peer, id),
            State::Offered(_) | State::Wanted | State::Pushing { .. } | State::Asked => {
                self.finish_with(id, failure.map_or(Ok(()), Err));
            }
            State::Awaiting | State::Receiving if failed => {
                self.finish_with(id, failure.map_or(Ok(()), Err))
            }
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn on_credit(&mut self, peer: PeerId, parts: Parts) -> Result<()> {
        let link = self.peers[peer.0].link.as_mut().ok_or_else(malformed)?;
        if parts.kind == Kind::Credit {
            link.allowance.grant(parts.word as usize, wire::decode(parts.detail)?);
            self.touch(peer);
        } else {
            let (credit, grant) = link.window.answer(parts.word as usize, &mut self.pool);
            self.control(peer, header(Kind::Credit, grant as u8, 0, credit as u64), &[]);
        }
        Ok(())
    }

    /// Returns credit to the peer, if a batch of it is due.
    #[inline(always)]
    pub fn repay(&mut self, peer: PeerId) {
        if self.link(peer).is_some_and(|link| link.window.is_due()) {
            self.repay_now(peer);
        }
    }

    #[inline(never)]
    fn repay_now(&mut self, peer: PeerId) {
        let Some(link) = self.peers[peer.0].link.as_mut() else { return };
        let credit = link.window.repay(&mut self.pool);
        let frame = header(Kind::Credit, Grant::Repaid as u8, 0, credit as u64);
        // A sender that runs out asks, and the answer then brings this along.
        if !(link.control.is_empty() && link.channel.defer(frame)) {
            self.control(peer, frame, &[]);
        }
    }

    /// Hands a whole message that nobody was waiting for to its class.
    pub fn keep(&mut self, labelled: Labelled) -> Result<()> {
        self.arrivals += 1;
        match labelled.class {
            Class::Tag => self.tag_arrived(labelled.word, labelled.message),
            Class::Active => self.active_arrived(labelled.word, labelled.prefix, labelled.message),
            Class::Stream => self.stream_arrived(labelled.word, labelled.message),
            Class::Put | Class::Reply => return Err(malformed()),
        }
        Ok(())
    }

    /// Gives a kept message to the application.
    #[inline]
    pub fn hand_out(&self, message: Message) -> Claimed {
        Claimed { worker: self.wiring.address.id, message }
    }

    /// Takes it back. Another worker's would end an unrelated send, and give credit to the wrong peer.
    #[inline]
    pub fn take_back(&self, claimed: Claimed) -> Result<Message> {
        match claimed.worker == self.wiring.address.id {
            true => Ok(claimed.message),
            false => Err(error!(InvalidInput, "the message came to another worker")),
        }
    }

    /// Gives a kept message's credit back.
    #[inline]
    pub fn release_credit(&mut self, message: &mut Message) {
        let cost = std::mem::take(&mut message.cost) as usize;
        match self.link(message.peer).filter(|link| link.epoch == message.epoch) {
            Some(link) => link.window.release(cost),
            None => return self.pool.release(cost),
        }
        self.repay(message.peer);
    }

    /// Receives a kept message into the request `id`.
    pub fn accept(&mut self, id: Key, mut message: Message) {
        self.release_credit(&mut message);
        let connected = self.link(message.peer).is_some_and(|link| link.epoch == message.epoch);
        let request = &mut self.requests[id];
        request.fit(message.len());
        match message.body {
            Body::Here(bytes) => {
                // SAFETY: the bytes are ours, and the buffer is the request's.
                unsafe { request.data.write(0, Span::from(&bytes[..request.len]), self.is_owner) };
                self.finish(id);
            }
            Body::Offered(offer) if connected => self.take_offer(message.peer, id, *offer),
            Body::Offered(_) => {
                let lost =
                    error!(PeerLost, "the sender was lost before its message's data arrived");
                self.fail(id, lost);
            }
        }
    }

    /// Drops a kept message, and lets its sender complete.
    pub fn discard(&mut self, message: Message) {
        self.dismiss(message, None);
    }

    /// As [`Engine::discard`]. A sender that still waits fails with `failure`, if there is one.
    pub fn dismiss(&mut self, mut message: Message, failure: Option<&Error>) {
        self.release_credit(&mut message);
        let connected = self.link(message.peer).is_some_and(|link| link.epoch == message.epoch);
        if let (Body::Offered(offer), true) = (message.body, connected)
            && offer.id != 0
        {
            self.send_end(message.peer, offer.id, failure);
        }
    }
}
