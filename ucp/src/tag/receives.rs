//! Receives while they wait in the matcher.
//!
//! The usual one is *bare*: a buffer and a completion, with no request behind it. It is given a request
//! only if something out of the ordinary happens to it, such as a long message, a cancel or a deadline.

use ucs::Span;
use ucs::slab::Key;

use super::matcher::{Selector, Ticket};
use crate::data::Data;
use crate::engine::request::{Flags, Request, State};
use crate::engine::{Completion, Engine, PeerId, RequestId};

#[derive(Clone, Copy)]
pub enum Receive {
    /// Into contiguous host memory, from any sender.
    Bare(Span, Completion),
    Request(Key),
}

impl Receive {
    /// The buffer and the completion of a bare receive that has room for `len` bytes.
    #[inline(always)]
    pub fn bare(&self, len: usize) -> Option<(Span, Completion)> {
        match *self {
            Self::Bare(buffer, completion) if len <= buffer.len => Some((buffer, completion)),
            _ => None,
        }
    }
}

impl Engine {
    /// Leaves a receive from any sender in the matcher.
    #[inline(always)]
    pub fn post(&mut self, wanted: Selector, data: Data, then: Option<Completion>) -> RequestId {
        match (data.plain(), then) {
            (Some(buffer), Some(then)) => {
                self.posted.push(wanted, Receive::Bare(buffer, then)).into()
            }
            _ => {
                let id = self.requests.insert(Request { completion: then, ..Request::new(data) });
                self.post_request(wanted, id);
                id.into()
            }
        }
    }

    /// Leaves the receive `id` in the matcher, and connects, so that a failure of `peer` is noticed.
    pub fn post_from(&mut self, peer: PeerId, wanted: Selector, id: Key) {
        self.post_request(wanted, id);
        self.requests[id].flags = Flags::PASSIVE;
        self.connect(peer);
    }

    fn post_request(&mut self, wanted: Selector, id: Key) {
        self.requests[id].state = State::Posted(self.posted.push(wanted, Receive::Request(id)));
    }

    /// The request of a receive, which is made if it has none, and is put in `state`.
    pub(super) fn request_of(&mut self, receive: Receive, state: State) -> Key {
        let id = match receive {
            Receive::Request(id) => id,
            Receive::Bare(buffer, completion) => self.requests.insert(Request {
                completion: Some(completion),
                ..Request::new(Data::host(buffer))
            }),
        };
        self.requests[id].state = state;
        id
    }

    /// The request of the receive with `ticket`, if that still waits.
    pub fn posted_request(&mut self, ticket: Ticket) -> Option<Key> {
        let receive = *self.posted.get_mut(ticket)?;
        let id = self.request_of(receive, State::Posted(ticket));
        *self.posted.get_mut(ticket)? = Receive::Request(id);
        Some(id)
    }

    /// The requests of all the receives that wait, oldest first.
    pub fn posted_requests(&mut self) -> Vec<Key> {
        let tickets = self.posted.tickets();
        tickets.into_iter().filter_map(|ticket| self.posted_request(ticket)).collect()
    }
}
