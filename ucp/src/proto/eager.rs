//! Inline and eager: the data travels with its envelope, as one frame, and the send is complete as
//! soon as that has left. The receiver may have to keep it, so it takes credit.
//!
//! A message that is refused credit goes as an offer, so that it can still be matched. If it is tagged, its data
//! follows [late](Late) once credit comes. An offer costs both ends far more than a place in the outbox does, so
//! after the first few the messages wait there, until the receiver looks for one.

use std::collections::VecDeque;

use ucs::Result;
use ucs::slab::Key;
use uct::Sent;

use super::{Body, Heading, Message, rendezvous};
use crate::data::{Buffer, Bytes, Run};
use crate::link::{Credit, Link, Need, cost};
use crate::request::{Flags, Label, Requests, Sending, State, Then, Transfer};
use crate::wire::{Class, TAKEN_WHOLE};

/// With more transfers than this open on a connection, messages that are refused credit wait.
const FEW: u32 = 512;

/// How a message left its outbox.
#[derive(PartialEq, Eq)]
pub enum Left {
    WithData,
    AsOffer,
    /// As an offer, though it is short.
    WithoutCredit,
}

/// Sends the message at the head of an outbox, with its data if it may, unless it has to wait. It `may_pile` if
/// it holds up only its like.
pub fn send(
    link: &mut Link,
    requests: &mut Requests,
    (id, heading): (Key, &Heading),
    may_pile: bool,
) -> Option<Left> {
    let Heading { class, word, ref prefix, eager } = *heading;
    let run = eager.then(|| requests[id].buffer().run()).flatten();
    let Some(run) = run.filter(|run| link.is_eager(prefix, run.len())) else {
        rendezvous::offer(link, requests, id, heading);
        return Some(Left::AsOffer);
    };
    let piles = may_pile
        && requests.count(link.connection()) > FEW
        && !link.flow().allowance().are_envelopes_wanted();
    match link.with_flow(|flow, _| flow.credit_for(Need::of(class, prefix.len() + run.len()))) {
        Credit::Enough => {
            send_data(link, &mut requests[id], (class, word, prefix), run).then(|| {
                requests.end(id, Ok(()));
                Left::WithData
            })
        }
        Credit::Refused if !piles => {
            link.tally().note_refusal();
            // Whether a handler gets the data with the message must not depend on the load.
            let word = if class == Class::Active { word | TAKEN_WHOLE } else { word };
            let heading = Heading { word, prefix: prefix.clone(), ..*heading };
            rendezvous::offer(link, requests, id, &heading);
            Some(Left::WithoutCredit)
        }
        Credit::Refused | Credit::Asked => None,
    }
}

/// Sends the frame of a transfer that has its credit, unless the channel is full.
fn send_data(
    link: &mut Link,
    transfer: &mut Transfer,
    (class, word, prefix): (Class, u64, &[u8]),
    run: Run,
) -> bool {
    let sent = link.send_eager(class, word, prefix, run);
    if let Sent::Held(_) = sent {
        transfer.mark(Flags::LENT);
    }
    sent != Sent::Full
}

/// A link's tagged sends that were offered for want of credit, oldest first. Some have been matched since.
///
/// Such a send stays on offer when its data has gone. The receiver ends it if the message was still waiting, and
/// otherwise drops the data, so nothing changes for a receive that has matched the offer meanwhile.
#[derive(Default)]
pub struct Late(VecDeque<Key>);

fn is_on_offer(requests: &Requests, id: Key) -> bool {
    requests.state(id) == Some(State::Sending(Sending::Offered(Class::Tag)))
}

impl Late {
    /// Notes a send that has left without credit. Only a tagged one is kept.
    pub fn push(&mut self, id: Key, requests: &Requests) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|&id| is_on_offer(requests, id));
            self.0.reserve(self.0.len());
        }
        self.0.extend(is_on_offer(requests, id).then_some(id));
    }

    /// The oldest that is still on offer.
    pub fn oldest(&mut self, requests: &Requests) -> Option<Key> {
        while self.0.pop_front_if(|id| !is_on_offer(requests, *id)).is_some() {}
        self.0.front().copied()
    }

    /// Sends the data for which there is credit, asks for the rest, and returns whether any went.
    pub fn run(&mut self, link: &mut Link, requests: &mut Requests) -> bool {
        let mut worked = false;
        // Its offer may wait among the control frames.
        while let Some(id) = self.oldest(requests).filter(|_| !link.has_control_frames())
            && let Some(run) = requests[id].buffer().run()
            && link.with_flow(|flow, _| flow.credit_for(Need::of(Class::Late, run.len())))
                == Credit::Enough
            && send_data(link, &mut requests[id], (Class::Late, id.to_bits(), &[]), run)
        {
            requests[id].note_went_late();
            (_, worked) = (self.0.pop_front(), true);
        }
        worked
    }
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

/// Copies the `first` piece of a frame that fills `room`, and the others for as long as they keep coming. Returns
/// how many bytes that was, and whether the link has failed.
pub fn gather(link: &mut Link, room: Run, first: Bytes) -> (usize, Result<()>) {
    let mut done = room.fill(first);
    while done < room.len() {
        match link.receive() {
            Ok(Some(piece)) => done += room.skip(done).fill(piece.bytes),
            other => return (done, other.map(drop)),
        }
    }
    (done, Ok(()))
}

/// The message that a finished `transfer` has assembled. If it was cut off, that is only its envelope.
pub fn assembled(connection: Key, transfer: &mut Transfer, label: &Label) -> Message {
    let len = transfer.buffer().len();
    let body = transfer.take_bytes().map_or_else(|cause| Body::lost(len, cause), Body::from);
    Message::holding((connection, label.epoch), cost(label.class, label.prefix.len() + len), body)
}
