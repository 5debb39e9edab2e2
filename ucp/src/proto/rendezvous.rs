//! Offers: an envelope goes ahead, and once it is matched the receiver chooses how the data follows.
//!
//! ```text
//! sender                          receiver
//!   Offer (key?)  ------------->    match
//!                 <-------------  Await     only if the sender's data was not ready;
//!   Offer (reply) ------------->            so it keeps its place in matching order meanwhile
//!                 <-------------  Pull      pipelined or staged
//!   Data ...      ------------->
//!                 <-------------  End       after a mover's fetch, a failure, or when asked for
//! ```

use std::task::Poll;

use ucs::slab::Key;
use ucs::{Error, ErrorKind, MemoryKind, Result, error};
use uct::Capabilities;
use zerocopy::IntoBytes;

use super::select::{Case, Protocol};
use crate::engine::inbox::{Body, Labelled, Message};
use crate::engine::outbox::{Heading, Step};
use crate::engine::request::{Flags, State};
use crate::engine::{Engine, PeerId};
use crate::wire::{self, Class, Kind, OfferFields, Parts, Readiness, header, malformed};

/// An envelope whose data is still the sender's.
pub struct Offer {
    /// The sender's request; zero if that has failed.
    pub id: u64,
    pub len: usize,
    pub memory: MemoryKind,
    pub data: Offered,
}

pub enum Offered {
    /// It can be pulled, or fetched with this mover and key.
    Ready(Option<(u8, Vec<u8>)>),
    Later,
    Failed(Error),
}

impl Offer {
    /// What is kept of an eager message whose `len` bytes were not, to fail the receive that it matches.
    pub fn lost(len: usize, cause: Error) -> Body {
        let data = Offered::Failed(cause);
        Body::Offered(Box::new(Self { id: 0, len, memory: MemoryKind::Host, data }))
    }

    fn read(mut parts: Parts) -> Result<Self> {
        let fields: OfferFields = parts.body.read()?;
        let rest = parts.body.to_vec();
        let data = match wire::decode(fields.readiness)? {
            Readiness::Ready => {
                Offered::Ready(fields.detail.checked_sub(1).map(|mover| (mover, rest)))
            }
            Readiness::Later => Offered::Later,
            Readiness::Failed if fields.detail == ErrorKind::Truncated as u8 => {
                return Err(malformed());
            }
            Readiness::Failed => Offered::Failed(wire::decode_error(fields.detail, &rest)),
        };
        let len = usize::try_from(fields.len)
            .ok()
            .filter(|&len| len <= isize::MAX as usize)
            .ok_or_else(malformed)?;
        Ok(Self { id: fields.id, len, memory: wire::decode_memory(fields.memory)?, data })
    }
}

impl Engine {
    /// Sends the envelope of the request `id`. If the channel is full it waits with the control frames.
    pub fn send_offer(&mut self, peer: PeerId, id: Key, heading: &Heading) -> Step {
        let request = &mut self.requests[id];
        let (ready, len, memory) =
            (request.data.ready(), request.len as u64, request.data.kind() as u8);
        if heading.class == Class::Put {
            self.count_one_sided(peer, id, crate::rma::Action::Put);
        }
        let (readiness, detail, rest) = match &ready {
            Poll::Ready(Ok(())) => {
                let (mover, key) = self.offer_key(peer, id).unzip();
                (Readiness::Ready, mover.map_or(0, |mover| mover + 1), key.unwrap_or_default())
            }
            Poll::Ready(Err(error)) => {
                (Readiness::Failed, error.kind() as u8, wire::encode_error(error))
            }
            Poll::Pending => (Readiness::Later, 0, Vec::new()),
        };
        let named = if readiness == Readiness::Failed { 0 } else { id.to_bits() };
        let fields = OfferFields { id: named, len, memory, readiness: readiness as u8, detail };
        let frame = header(Kind::Offer, heading.class as u8, heading.prefix.len(), heading.word);
        self.control(peer, frame, &[&heading.prefix, fields.as_bytes(), &rest].concat());
        let request = &mut self.requests[id];
        request.remote = 0;
        match ready {
            Poll::Ready(Err(error)) => self.fail(id, error),
            _ => request.state = State::Offered(heading.class),
        }
        Step::Done
    }

    pub fn on_offer(&mut self, peer: PeerId, parts: Parts) -> Result<()> {
        let (class, offer) = (wire::decode(parts.detail)?, Offer::read(parts)?);
        match class {
            Class::Put => self.put_offered(peer, parts, offer)?,
            Class::Reply => match self.named_by(peer, parts.word) {
                Some((id, request))
                    if matches!(request.state, State::Awaiting) && offer.len >= request.len =>
                {
                    self.take_offer(peer, id, offer);
                }
                _ => return Err(malformed()),
            },
            _ => {
                let epoch = self.link(peer).ok_or_else(malformed)?.epoch;
                let message =
                    Message { peer, epoch, cost: 0, body: Body::Offered(Box::new(offer)) };
                self.keep(Labelled {
                    class,
                    word: parts.word,
                    prefix: parts.prefix.to_vec(),
                    message,
                })?;
            }
        }
        Ok(())
    }

    /// Starts to receive a matched offer into the request `id`, whose length is set.
    pub fn take_offer(&mut self, peer: PeerId, id: Key, offer: Offer) {
        self.bind(id, peer);
        let request = &mut self.requests[id];
        (request.state, request.remote) = (State::Matched, offer.id);
        request.flags.remove(Flags::PASSIVE);
        // A caller that posts its receive and then its send is about to be busy, which changes the choice.
        let has_choice =
            offer.memory == MemoryKind::Host && matches!(offer.data, Offered::Ready(Some(_)));
        let too_soon = has_choice && self.offers == 0 && self.starting == Some(id);
        request.rare().offer = Some(offer);
        if too_soon || !self.fetch_when_ready(id) {
            self.waiting.push(id);
        }
    }

    /// Chooses the protocol for a matched receive, unless its own buffer is not ready yet.
    pub fn fetch_when_ready(&mut self, id: Key) -> bool {
        let loaded = self.offers > 0;
        let request = &mut self.requests[id];
        let (Some(peer), Poll::Ready(ready)) = (request.peer, request.data.ready()) else {
            return false;
        };
        let (len, remote, to, whole) =
            (request.len, request.remote, request.data.kind(), request.data.whole());
        let is_part = request.flags.contains(Flags::PART);
        // Without its link the request is about to fail with its peer.
        let Some(link) = self.peers[peer.0].link.as_deref_mut() else { return true };
        let Some(offer) = &request.rare().offer else { return true };
        let case = Case { from: offer.memory, to, loaded, offered: true };
        match (ready, &offer.data) {
            (_, Offered::Failed(error)) => {
                let error = error.clone();
                self.fail(id, error);
            }
            (Err(error), _) => self.fail(id, error),
            (Ok(()), _) if len == 0 => {
                request.flags |= Flags::CONFIRM;
                self.finish(id);
            }
            (Ok(()), Offered::Later) => {
                request.state = State::Awaiting;
                self.control(peer, header(Kind::Await, 0, 0, remote), id.to_bits().as_bytes());
            }
            (Ok(()), Offered::Ready(key)) => {
                let key = key.as_ref().filter(|_| !is_part);
                let mover = key.and_then(|&(mover, _)| link.usable_mover(mover, whole?.kind));
                let is_immediate =
                    mover.is_some_and(|it| it.capabilities.contains(Capabilities::IMMEDIATE));
                let chosen = |loaded| link.paths.table(Case { loaded, ..case }).at(len);
                if mover.is_none() || chosen(loaded).protocol != Protocol::Rendezvous {
                    self.pull(peer, id, is_immediate);
                } else if !is_immediate || chosen(false).protocol == Protocol::Rendezvous {
                    self.fetch(peer, id);
                } else {
                    self.fetch_on_trial(peer, id);
                }
            }
        }
        true
    }

    pub fn on_await(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        let remote = parts.body.read()?;
        let offered = self
            .named_by(peer, parts.word)
            .filter(|(_, request)| matches!(request.state, State::Offered(_)));
        let id = offered.ok_or_else(malformed)?.0;
        self.reply_with_offer(id, remote);
        Ok(())
    }

    /// Offers the data of the request `id` to the peer's request `remote`, as soon as it is ready.
    pub fn reply_with_offer(&mut self, id: Key, remote: u64) {
        let request = &mut self.requests[id];
        (request.state, request.remote) = (State::Wanted, remote);
        if !self.offer_when_ready(id) {
            self.waiting.push(id);
        }
    }

    pub fn offer_when_ready(&mut self, id: Key) -> bool {
        let request = &mut self.requests[id];
        let (Some(peer), Poll::Ready(_)) = (request.peer, request.data.ready()) else {
            return false;
        };
        let heading =
            Heading { class: Class::Reply, word: request.remote, prefix: Vec::new(), eager: false };
        self.send_offer(peer, id, &heading);
        true
    }

    /// The sender wants an offer back, and gets it if no receive or probe has taken it.
    pub fn on_cancel(&mut self, peer: PeerId, remote: u64) -> Result<()> {
        let name = |message: &Message| match &message.body {
            Body::Offered(offer) => Some([message.peer.0.to_bits(), offer.id]),
            Body::Here(_) => None,
        };
        if self.unexpected.remove_named([peer.0.to_bits(), remote], name).is_some() {
            self.send_end(peer, remote, Some(&error!(Cancelled, "the send was cancelled")));
        }
        Ok(())
    }
}
