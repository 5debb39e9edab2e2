//! Messages that wait: in an outbox to be sent, or at their receiver to be asked for.

use ucs::slab::Key;
use ucs::{Error, MemoryKind, error, make_room};

use crate::data::Bytes;
use crate::link::{Budget, Link};
use crate::request::{Flags, Requests};
use crate::select::INLINE;
use crate::wire::{Class, Offer, Offered};

/// What a message is, beside its data.
pub struct Heading {
    pub class: Class,
    pub word: u64,
    pub prefix: Vec<u8>,
    /// Whether it may leave before the receiver has asked for it.
    pub eager: bool,
}

/// Whether the job at the head of an outbox is done with. One that waits is tried again when its
/// link is next touched, or has room.
#[derive(PartialEq, Eq)]
pub enum Step {
    Done,
    Wait,
}

/// So many bytes fit where a pointer to them and their length would be.
const TINY: usize = 22;

pub enum Body {
    Tiny(u8, [u8; TINY]),
    Here(Box<[u8]>),
    Offered(Box<Offer>),
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Here(bytes.into())
    }
}

impl Body {
    /// What is kept of an eager message whose `len` bytes were not, to fail the receive that it matches.
    pub fn lost(len: usize, cause: Error) -> Self {
        let data = Offered::Failed(cause);
        Self::Offered(Box::new(Offer { id: 0, len, memory: MemoryKind::Host, data }))
    }

    #[inline(always)]
    pub fn copy_of(data: Bytes) -> Self {
        if data.len() <= TINY {
            let mut bytes = [0; TINY];
            return Self::Tiny(data.copy_to(&mut bytes) as u8, bytes);
        }
        let mut bytes = Vec::with_capacity(if data.len() <= INLINE { data.len() } else { 0 });
        if let Err(error) = make_room(&mut bytes, data.len()) {
            return Self::lost(data.len(), error);
        }
        data.append_to(&mut bytes);
        bytes.into()
    }
}

/// A message that has arrived and has not been received. It means something only to its own worker.
pub struct Message {
    connection: Key,
    epoch: u32,
    /// The credit that it holds.
    cost: u32,
    body: Body,
}

impl Message {
    /// One that came on `link`, and holds `cost` of the credit that it was admitted with.
    #[inline(always)]
    pub fn new(link: &mut Link, cost: usize, body: Body) -> Self {
        link.hold_credit(cost);
        Self::holding((link.connection(), link.peer().epoch), cost, body)
    }

    /// One for which that credit is held already, on the link of a connection with this epoch.
    pub fn holding((connection, epoch): (Key, u32), cost: usize, body: Body) -> Self {
        Self { connection, epoch, cost: cost as u32, body }
    }

    /// Bytes that owe nobody anything.
    pub fn of(bytes: Vec<u8>) -> Self {
        Self::holding((Key::from_bits(0), 0), 0, bytes.into())
    }

    #[inline(always)]
    pub fn connection(&self) -> Key {
        self.connection
    }

    /// Its data, if that has arrived.
    #[inline(always)]
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Tiny(len, bytes) => Some(&bytes[..usize::from(*len)]),
            Body::Here(bytes) => Some(bytes),
            Body::Offered(_) => None,
        }
    }

    /// Takes that data out. Its credit stays.
    pub fn take_bytes(&mut self) -> Option<Vec<u8>> {
        match &mut self.body {
            Body::Tiny(len, bytes) => Some(bytes[..std::mem::take(len).into()].to_vec()),
            Body::Here(bytes) => Some(std::mem::take(bytes).into()),
            Body::Offered(_) => None,
        }
    }

    /// The sender's transfer, if the data is still that one's.
    pub fn offer(&self) -> Option<u64> {
        if let Body::Offered(offer) = &self.body { Some(offer.id) } else { None }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match &self.body {
            Body::Tiny(len, _) => usize::from(*len),
            Body::Here(bytes) => bytes.len(),
            Body::Offered(offer) => offer.len,
        }
    }

    /// Cuts an offer down to `len` bytes, and returns what it had beyond them.
    pub fn split_off(&mut self, len: usize) -> Option<Self> {
        let Body::Offered(offer) = &mut self.body else { return None };
        let rest = offer.len.checked_sub(len).filter(|&rest| rest > 0)?;
        offer.len = len;
        // A mover's key is good for one fetch, so the parts and the rest come through the channel.
        let rest = Offer { len: rest, data: Offered::Ready(None), ..**offer };
        Some(Self { body: Body::Offered(Box::new(rest)), ..*self })
    }
}

/// Where messages came from: their connection's link, if it still has one.
pub struct Origin<'a> {
    pub link: Option<&'a mut Link>,
    pub budget: &'a Budget,
}

impl Origin<'_> {
    #[inline(always)]
    fn link_of(&mut self, message: &Message) -> Option<&mut Link> {
        self.link.as_deref_mut().filter(|link| link.peer().epoch == message.epoch)
    }

    /// Gives a message's credit back.
    #[inline(always)]
    pub fn release(&mut self, message: &mut Message) {
        let cost = std::mem::take(&mut message.cost) as usize;
        match self.link_of(message) {
            Some(link) => link.release_credit(cost),
            None => self.budget.take_back(cost),
        }
    }

    /// Receives a message into the transfer `id`.
    pub fn accept(&mut self, requests: &mut Requests, id: Key, mut message: Message) {
        self.release(&mut message);
        let (mut link, is_owner) = (self.link_of(&message), requests.is_owner());
        let store = |requests: &mut Requests, bytes: &[u8]| {
            requests[id].store(bytes.into(), true, is_owner);
            requests.end(id, Ok(()));
        };
        requests[id].fit(message.len());
        match message.body {
            Body::Tiny(..) | Body::Here(_) => store(requests, message.bytes().unwrap_or_default()),
            Body::Offered(offer) => {
                let part = requests[id].has(Flags::PART).then_some(id);
                let take =
                    |link: &mut &mut Link| offer.id == 0 || link.offers().take(offer.id, part);
                let cause = match link.as_mut().map(take) {
                    Some(true) if let Offered::Enclosed(bytes) = &offer.data => {
                        link.into_iter().for_each(|link| link.send_end(offer.id, None));
                        return store(requests, bytes);
                    }
                    Some(true) => return requests.match_offer(id, message.connection, *offer),
                    Some(false) => {
                        "the message was given up: it timed out, or the sender's endpoint was closed by force"
                    }
                    None => "the sender was lost before its message's data arrived",
                };
                requests.end(id, Err(error!(PeerLost, "{cause}")));
            }
        }
    }

    /// Drops a message. A sender that still waits completes, with `failure` if there is one.
    pub fn dismiss(&mut self, mut message: Message, failure: Option<&Error>) {
        self.release(&mut message);
        if let (Some(send @ 1..), Some(link)) = (message.offer(), self.link_of(&message)) {
            link.send_end(send, failure);
        }
    }
}
