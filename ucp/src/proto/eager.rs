//! Inline and eager: the data travels with its envelope, as one frame, and the send is complete as
//! soon as that has left. The receiver may have to keep it, so it takes credit.

use ucs::slab::Key;
use uct::Sent;

use super::{Body, Heading, Message, rendezvous};
use crate::data::{Buffer, Bytes};
use crate::link::{Credit, Link, cost};
use crate::request::{Flags, Label, Requests, Then, Transfer};
use crate::wire::Class;

/// How a message left its outbox.
#[derive(PartialEq, Eq)]
pub enum Left {
    WithData,
    AsOffer,
}

/// Sends the message at the head of an outbox, with its data if it may, unless it has to wait.
pub fn send(link: &mut Link, requests: &mut Requests, id: Key, heading: &Heading) -> Option<Left> {
    let Heading { class, word, ref prefix, eager } = *heading;
    let run = eager.then(|| requests[id].buffer().run()).flatten();
    if let Some(run) = run.filter(|run| link.is_eager(prefix, run.len())) {
        match link.credit_for(cost(class, prefix.len() + run.len()), true) {
            Credit::Asked => return None,
            Credit::Refused => {}
            Credit::Enough => {
                match link.send_eager(class, word, prefix, run) {
                    Sent::Full => return None,
                    Sent::Held(_) => requests[id].mark(Flags::LENT),
                    Sent::Left => {}
                }
                requests.end(id, Ok(()));
                return Some(Left::WithData);
            }
        }
    }
    rendezvous::offer(link, requests, id, heading);
    Some(Left::AsOffer)
}

/// The receiving side of one link.
#[derive(Default)]
pub enum Eager {
    #[default]
    BetweenFrames,
    /// The remaining pieces of a frame go to this transfer, or nowhere.
    InPieces(Option<Key>),
}

impl Eager {
    /// Takes a piece of a frame, of which `more` bytes follow, for the transfer `into`.
    pub fn take(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        into: Option<Key>,
        (piece, more): (Bytes, usize),
    ) {
        into.into_iter().for_each(|id| link.fill(requests, id, piece, more));
        *self = if more > 0 { Self::InPieces(into) } else { Self::BetweenFrames };
    }

    /// Keeps an admitted message that nobody has asked for. One that comes in pieces is not returned: a
    /// transfer [assembles](assembled) it.
    #[inline(always)]
    pub fn keep(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        (class, word, prefix): (Class, u64, Bytes),
        (first, more): (Bytes, usize),
    ) -> Option<Message> {
        let cost = cost(class, prefix.len() + first.len() + more);
        if more == 0 {
            return Some(Message::new(link, cost, Body::copy_of(first)));
        }
        link.hold_credit(cost);
        let label = Label { class, word, prefix: prefix.to_vec(), epoch: link.peer().epoch };
        let id = requests.open(Buffer::heap(first.len() + more));
        requests.expect(id, link.connection(), first.len() + more);
        requests[id].then(Then::Keep(Box::new(label)));
        self.take(link, requests, Some(id), (first, more));
        None
    }
}

/// The message that a finished `transfer` has assembled. If it was cut off, that is only its envelope.
pub fn assembled(connection: Key, transfer: &mut Transfer, label: &Label) -> Message {
    let len = transfer.buffer().len();
    let body = transfer.take_bytes().map_or_else(|cause| Body::lost(len, cause), Body::Here);
    Message::holding((connection, label.epoch), cost(label.class, label.prefix.len() + len), body)
}
