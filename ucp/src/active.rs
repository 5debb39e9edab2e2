//! Active messages: a header and data for a handler that the receiver has registered by id.
//!
//! A handler that can [borrow](Handle::borrow) is given a short message where it lies in the channel. Other
//! messages wait here for their turn among the completions. Handlers run in the order in which each peer
//! sent. So while the data of one message is being fetched for a handler that takes it whole, that peer's
//! later messages wait. One progress call runs the handlers of one peer's messages, and the peers take turns.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use ucs::slab::Key;
use ucs::{Result, Span, log};

use crate::data::Buffer;
use crate::endpoint::EndpointId;
use crate::proto::{Message, Origin};
use crate::request::{Requests, Stage, Then};
use crate::wire::{Frame, TAKEN_WHOLE};

/// The longest header of an active message.
pub const MAX_HEADER: usize = 8192;

bitflags::bitflags! {
    /// How an active message is sent.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ActiveFlags: u16 {
        /// The sender expects an answer. UCR only passes this on: any message can be answered.
        const REPLY = 1;
        /// The handler gets the data with the message, however long it is.
        const WHOLE = (TAKEN_WHOLE >> 16) as u16;
        /// The data stays with the sender until the receiver asks for it, however short it is.
        const RENDEZVOUS = 1 << 2;
    }
}

/// A message that has arrived and has not been received. Its worker must be given it back, to
/// receive or to discard; until then it holds credit, or its sender waits.
pub struct Claimed {
    worker: u64,
    message: Message,
}

impl Claimed {
    pub(crate) fn new(worker: u64, message: Message) -> Self {
        Self { worker, message }
    }

    /// Another worker's would end an unrelated send, and give credit to the wrong peer.
    pub(crate) fn give_back(self, worker: u64) -> Result<Message> {
        match self.worker == worker {
            true => Ok(self.message),
            false => Err(ucs::error!(InvalidInput, "the message came to another worker")),
        }
    }

    /// The length of its data.
    #[expect(clippy::len_without_is_empty, reason = "a message with no data is still a message")]
    pub fn len(&self) -> usize {
        self.message.len()
    }

    /// Its data, if that has arrived.
    pub fn bytes(&self) -> Option<&[u8]> {
        self.message.bytes()
    }
}

/// An active message, as its handler gets it.
pub struct ActiveMessage {
    /// The counterpart of the sending endpoint. It stays valid while the handler runs, and beyond if it is retained.
    pub peer: EndpointId,
    /// What the sender asked for. A short message that found no credit is [`ActiveFlags::WHOLE`] too.
    pub flags: ActiveFlags,
    /// The header.
    pub header: Vec<u8>,
    /// The data.
    pub payload: Payload,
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

    /// Whether it [borrows](Handle::borrow) the messages that it can.
    fn borrows(&self) -> bool {
        false
    }

    /// Is lent a short message in place, with no copy. The two spans have any alignment, and a faulty peer may
    /// change them. They can be read and written until this returns or shuts the worker down. Nothing more
    /// arrives from that peer meanwhile, so it must not wait for it.
    fn borrow(&self, _peer: EndpointId, _flags: ActiveFlags, _header: Span, _data: Span) {}
}

impl<F: Fn(ActiveMessage) + Send + Sync> Handle for F {
    fn take(&self, message: ActiveMessage) {
        self(message);
    }
}

/// How a handler gets a message's data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// As it comes: a long message's stays with its sender.
    AsSent,
    Whole,
    /// As offered even when it is here, so that it holds its credit until it is received.
    Held,
}

struct HandlerEntry {
    handler: Handler,
    delivery: Delivery,
    borrows: bool,
    /// A second count of the handler, which a loan takes out so that it needs no locked instruction.
    spare: Option<Handler>,
}

/// A message that is to be lent to its handler.
#[derive(Clone, Copy)]
pub struct Loan {
    id: u16,
    peer: EndpointId,
    flags: ActiveFlags,
    header: Span,
    data: Span,
}

impl Loan {
    #[inline(always)]
    pub fn connection(&self) -> Key {
        self.peer.connection()
    }

    #[inline(always)]
    pub fn lend_to(&self, handler: &dyn Handle) {
        handler.borrow(self.peer, self.flags, self.header, self.data);
    }
}

struct Undelivered {
    connection: Key,
    word: u64,
    header: Vec<u8>,
    message: Message,
    /// Whether it has been stalled, and is older than all of its peer's that still are.
    is_resumed: bool,
}

/// What came of a message's turn.
pub enum Dispatch {
    Deliver(Handler, ActiveMessage),
    Dropped,
    /// It waits for its data or for that of an earlier one, and gets another turn.
    Stalled,
}

pub fn word(id: u16, flags: ActiveFlags, from: EndpointId) -> u64 {
    u64::from(id) | u64::from(flags.bits()) << 16 | from.address()
}

#[inline(always)]
fn decode(connection: Key, word: u64) -> (u16, ActiveFlags, EndpointId) {
    let flags = ActiveFlags::from_bits_truncate((word >> 16) as u16);
    (word as u16, flags, EndpointId::addressed(connection, word))
}

/// A worker's handlers, and the messages that wait for them.
#[derive(Default)]
pub struct Actives {
    /// By id.
    entries: Vec<Option<HandlerEntry>>,
    arrivals: VecDeque<Undelivered>,
    /// Each connection's messages behind one whose data is being fetched, that one first, or behind one that has been
    /// resumed and may need a fetch.
    stalled: FxHashMap<Key, VecDeque<Undelivered>>,
    count: u64,
    /// The connection of the last that had its turn.
    last: Option<Key>,
    has_warned: bool,
}

impl Actives {
    fn entry(&self, id: u16) -> Option<&HandlerEntry> {
        self.entries.get(usize::from(id))?.as_ref()
    }

    pub fn has_handler(&self, id: u16) -> bool {
        self.entry(id).is_some()
    }

    pub fn has_handlers(&self) -> bool {
        self.entries.iter().any(Option::is_some)
    }

    /// Sets or removes a handler, and returns the old one.
    pub fn set_handler(&mut self, id: u16, new: Option<(Handler, Delivery)>) -> Option<Handler> {
        let (id, len) = (usize::from(id), self.entries.len());
        self.entries.resize_with(len.max(id + 1), || None);
        let entry = new.map(|(handler, delivery)| HandlerEntry {
            borrows: handler.borrows(),
            handler,
            delivery,
            spare: None,
        });
        std::mem::replace(&mut self.entries[id], entry).map(|old| old.handler)
    }

    /// How many messages have had to wait.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The loan of a whole, admitted frame, if its handler borrows and no earlier message is stalled.
    #[inline(always)]
    pub fn loan(&self, connection: Key, frame: Frame) -> Option<Loan> {
        let (id, flags, peer) = decode(connection, frame.word);
        self.entry(id).filter(|entry| entry.borrows && self.stalled.is_empty())?;
        Some(Loan { id, peer, flags, header: frame.prefix.span(), data: frame.body.span() })
    }

    /// The handler for a `loan`, which is to be [put back](Actives::put_back).
    #[inline(always)]
    pub fn borrower(&mut self, loan: &Loan) -> Option<Handler> {
        let entry = self.entries.get_mut(usize::from(loan.id))?.as_mut()?;
        Some(entry.spare.take().unwrap_or_else(|| entry.handler.clone()))
    }

    /// Tells the user, once, that a handler with a loan from `peer` goes on polling.
    pub fn warn_of_waiting_handler(&mut self, peer: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log!(
                Warn,
                "an active message's handler is waiting, and nothing more arrives from {peer} until it returns; \
                 to wait for that peer, set the handler with UCP_AM_FLAG_PERSISTENT_DATA"
            );
        }
    }

    /// Keeps a handler's count for the next loan, or returns it if it has been replaced meanwhile.
    #[inline(always)]
    pub fn put_back(&mut self, loan: &Loan, handler: Handler) -> Option<Handler> {
        match self.entries.get_mut(usize::from(loan.id)) {
            Some(Some(entry)) if Arc::ptr_eq(&entry.handler, &handler) => {
                entry.spare.replace(handler)
            }
            _ => Some(handler),
        }
    }

    pub fn on_message(
        &mut self,
        requests: &mut Requests,
        word: u64,
        header: Vec<u8>,
        message: Message,
    ) {
        self.arrivals.push_back(Undelivered {
            connection: message.connection(),
            word,
            header,
            message,
            is_resumed: false,
        });
        self.count += 1;
        requests.reserve_turn(Stage::Arrival, false);
    }

    /// The connection of the message whose turn is next, and whether it has a handler.
    pub fn next(&self) -> Option<(Key, bool)> {
        self.arrivals.front().map(|next| (next.connection, self.has_handler(next.word as u16)))
    }

    pub fn was_last(&self, connection: Key) -> bool {
        self.last == Some(connection)
    }

    /// Gives that message its turn. It came from `origin`, a peer with this `label`, to this `worker`.
    pub fn take_turn(
        &mut self,
        (origin, label): (&mut Origin, impl FnOnce() -> String),
        requests: &mut Requests,
        worker: u64,
    ) -> Dispatch {
        let Some(mut arrival) = self.arrivals.pop_front() else { return Dispatch::Stalled };
        let (id, flags, peer) = decode(arrival.connection, arrival.word);
        self.last = Some(arrival.connection);
        if !arrival.is_resumed
            && let Some(stalled) = self.stalled.get_mut(&arrival.connection)
        {
            stalled.push_back(arrival);
            return Dispatch::Stalled;
        }
        if arrival.message.bytes().is_none() {
            let is_whole = |entry: &HandlerEntry| match entry.delivery {
                Delivery::AsSent => flags.contains(ActiveFlags::WHOLE),
                delivery => delivery == Delivery::Whole,
            };
            if self.entry(id).is_some_and(is_whole) {
                let offered = std::mem::replace(&mut arrival.message, Message::of(Vec::new()));
                let id = requests.open_on(arrival.connection, Buffer::heap(offered.len()));
                requests[id].then(Then::Active);
                origin.accept(requests, id, offered);
                self.stalled.entry(arrival.connection).or_default().push_front(arrival);
                return Dispatch::Stalled;
            }
            self.resume(requests, arrival.connection);
        }
        let Some(&HandlerEntry { ref handler, delivery, .. }) = self.entry(id) else {
            log!(Warn, "an active message from {} was dropped: id {id} has no handler", label());
            origin.dismiss(arrival.message, None);
            return Dispatch::Dropped;
        };
        let payload = match (delivery != Delivery::Held).then(|| arrival.message.take_bytes()) {
            Some(Some(bytes)) => {
                origin.release(&mut arrival.message);
                Payload::Here(bytes)
            }
            _ => Payload::Offered(Claimed::new(worker, arrival.message)),
        };
        Dispatch::Deliver(
            handler.clone(),
            ActiveMessage { peer, flags, header: arrival.header, payload },
        )
    }

    /// The data that `connection`'s messages waited for has come, or not. Returns whether one was dropped.
    pub fn on_fetched(
        &mut self,
        requests: &mut Requests,
        connection: Key,
        data: Result<Vec<u8>>,
    ) -> bool {
        let stalled = self.stalled.entry(connection).or_default();
        let is_dropped = data.is_err();
        match data {
            Ok(bytes) => stalled[0].message = Message::of(bytes),
            Err(error) => {
                log!(Warn, "an active message was dropped: {error}");
                stalled.pop_front();
            }
        }
        self.resume(requests, connection);
        is_dropped
    }

    /// Gives turns to `connection`'s stalled messages, up to the first that may stall those behind it again.
    fn resume(&mut self, requests: &mut Requests, connection: Key) {
        let Some(stalled) = self.stalled.get_mut(&connection) else { return };
        let offered = stalled.iter().position(|it| it.message.bytes().is_none());
        // They are older than any of this peer's that wait already.
        for arrival in stalled.drain(..offered.map_or(stalled.len(), |place| place + 1)).rev() {
            self.arrivals.push_front(Undelivered { is_resumed: true, ..arrival });
            requests.reserve_turn(Stage::Arrival, true);
        }
        if stalled.is_empty() {
            self.stalled.remove(&connection);
        }
    }

    /// Drops the messages that wait, once their connections have ended.
    pub fn forget_arrivals(&mut self) {
        self.arrivals.clear();
    }

    /// Takes the handlers out, for a worker that is shutting down.
    pub fn take_handlers(&mut self) -> impl Sized + use<> {
        std::mem::take(&mut self.entries)
    }
}
