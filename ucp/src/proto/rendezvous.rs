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
//!
//! A short synchronous send encloses its data in the offer, if it has the credit, and the match ends it.

use std::task::Poll;

use ucs::slab::Key;
use ucs::{Error, ErrorKind, MemoryKind, Result, error};
use uct::{Capabilities, Contention};
use zerocopy::IntoBytes;

use super::{Heading, direct};
use crate::link::Link;
use crate::request::{Flags, Receiving, Requests, Sending, State};
use crate::select::{Case, Protocol};
use crate::wire::{
    self, Class, Frame, Kind, Offer, OfferFields, Offered, Readiness, header, malformed,
};

/// Sends the envelope of the transfer `id`. If the channel is full it waits with the control frames.
pub fn offer(link: &mut Link, requests: &mut Requests, id: Key, heading: &Heading) {
    let ready = requests[id].buffer().ready();
    let is_synchronous = heading.class == Class::Tag && !heading.eager;
    let (readiness, detail, rest) = match &ready {
        Poll::Ready(Ok(()))
            if is_synchronous
                && let Some(run) = requests[id].buffer().run()
                && link.enclose(run.len()) =>
        {
            (Readiness::Enclosed, 0, run.bytes().to_vec())
        }
        Poll::Ready(Ok(())) => {
            // The receiver's choice depends on how this end is placed.
            link.contention(requests[id].len());
            let (mover, key) = direct::offer(link, requests, id).unzip();
            (Readiness::Ready, mover.map_or(0, |mover| mover + 1), key.unwrap_or_default())
        }
        Poll::Ready(Err(error)) => {
            (Readiness::Failed, error.kind() as u8, wire::encode_error(error))
        }
        Poll::Pending => (Readiness::Later, 0, Vec::new()),
    };
    let transfer = &mut requests[id];
    let (len, memory) = (transfer.len() as u64, transfer.buffer().kind() as u8);
    let named = if readiness == Readiness::Failed { 0 } else { id.to_bits() };
    let fields = OfferFields { id: named, len, memory, readiness: readiness as u8, detail };
    // Whether a handler gets the data with the message must not depend on how many peers there are.
    let is_whole = heading.class == Class::Active
        && heading.eager
        && link.is_usually_eager(&heading.prefix, transfer.len())
        && transfer.buffer().run().is_some();
    let word = if is_whole { heading.word | wire::TAKEN_WHOLE } else { heading.word };
    let frame = header(Kind::Offer, heading.class as u8, heading.prefix.len(), word);
    link.control(frame, &[&heading.prefix, fields.as_bytes(), &rest].concat());
    transfer.offered(heading.class);
    if heading.class == Class::Tag {
        transfer.set_envelope(word, 0);
        link.tally().note_tag(word);
    }
    if let Poll::Ready(Err(error)) = ready {
        requests.end(id, Err(error));
    }
}

/// Offers the data of a transfer that is wanted, as soon as it is ready.
pub fn offer_again(link: &mut Link, requests: &mut Requests, id: Key) {
    let (class, word) = (Class::Reply, requests[id].remote());
    match requests[id].buffer().ready() {
        Poll::Pending => requests.wait(id),
        _ => offer(link, requests, id, &Heading { class, word, prefix: Vec::new(), eager: false }),
    }
}

/// Asks for the offer of the send `id` back.
pub fn withdraw(link: &mut Link, requests: &Requests, id: Key) {
    let by_force = requests[id].has(Flags::ABORTED);
    link.control(header(Kind::Cancel, by_force.into(), 0, id.to_bits()), &[]);
}

pub fn on_await(link: &Link, requests: &mut Requests, mut frame: Frame) -> Result<()> {
    let (id, transfer) = requests.named_by(link.connection(), frame.word).ok_or_else(malformed)?;
    let State::Sending(Sending::Offered(_)) = transfer.state() else { return Err(malformed()) };
    transfer.wanted(frame.body.read()?);
    requests.resume(id);
    Ok(())
}

/// Takes an offer that is addressed to the transfer `awaiting`.
pub fn on_reply(link: &Link, requests: &mut Requests, awaiting: u64, offer: Offer) -> Result<()> {
    let (id, transfer) = requests.named_by(link.connection(), awaiting).ok_or_else(malformed)?;
    if transfer.state() != State::Receiving(Receiving::Awaiting) || offer.len < transfer.len() {
        return Err(malformed());
    }
    requests.match_offer(id, link.connection(), offer);
    Ok(())
}

/// The peer has ended the transfer `id`.
pub fn on_end(
    link: &mut Link,
    requests: &mut Requests,
    id: Key,
    failure: Option<Error>,
) -> Result<()> {
    let transfer = &mut requests[id];
    match (transfer.state(), transfer.mover(), &failure) {
        (State::Sending(_), ..) if transfer.went_late() => {}
        (State::Sending(Sending::Offered(_)), Some(mover), None) => {
            link.tally().by_mover(mover, transfer.len(), transfer.buffer().kind());
        }
        (State::Sending(Sending::Offered(_)), None, None) if transfer.len() == 0 => {
            link.tally().eager(0)
        }
        (State::Sending(_), ..) => {}
        // Only the data itself may complete a receive.
        (State::Receiving(Receiving::Awaiting | Receiving::ByChannel), _, Some(error))
            if error.kind() != ErrorKind::Truncated => {}
        _ => return Err(malformed()),
    }
    transfer.set_remote(0);
    requests.end(id, failure.map_or(Ok(()), Err));
    Ok(())
}

/// How a matched receive gets its data.
pub enum Choice {
    /// Through the channel. A mover may take over if the sender stalls.
    Pull {
        may_take_over: bool,
    },
    Fetch,
    /// Either: the mover is the better only because this processor is busy.
    Trial,
}

/// The sender wants an offer back. It gets it if the matcher still `had` that, or else if it insists and no transfer
/// has begun.
pub fn on_cancel(link: &mut Link, requests: &Requests, frame: Frame, had: bool) {
    if had || (frame.detail != 0 && link.offers().is_waiting(frame.word, requests)) {
        link.send_end(frame.word, Some(&error!(Cancelled, "the send was cancelled")));
    }
}

/// Chooses the protocol for a matched receive, unless that is over or has to wait.
pub fn choose(link: &mut Link, requests: &mut Requests, id: Key) -> Option<Choice> {
    let (loaded, is_starting) = (requests.has_offers(), requests.is_starting(id));
    let transfer = &mut requests[id];
    let (ready, len, remote) = (transfer.buffer().ready(), transfer.len(), transfer.remote());
    let (buffer, offer) = transfer.with_offer()?;
    // A caller that posts its receive and then its send is about to be busy, which changes the choice.
    let has_choice =
        offer.memory == MemoryKind::Host && matches!(offer.data, Offered::Ready(Some(_)));
    let result = match (ready, &offer.data) {
        (ready, _) if ready.is_pending() || (has_choice && is_starting && !loaded) => {
            requests.wait(id);
            return None;
        }
        (_, Offered::Failed(error)) => Err(error.clone()),
        (Poll::Ready(Err(error)), _) => Err(error),
        _ if len == 0 => Ok(()),
        (_, Offered::Enclosed(_)) => unreachable!("enclosed data is stored when it is matched"),
        (_, Offered::Later) => {
            transfer.receive(Receiving::Awaiting, 0);
            link.control(header(Kind::Await, 0, 0, remote), id.to_bits().as_bytes());
            return None;
        }
        (_, Offered::Ready(key)) => {
            let key = key.as_ref().filter(|_| !transfer.has(Flags::PART));
            // Staging would cost a device's memory more than any registration here.
            let is_copied =
                |mover, to| offer.memory == MemoryKind::Host && link.is_better_copied(mover, to);
            let mover = key.and_then(|&(mover, _)| {
                link.usable_mover(mover, buffer.whole().filter(|&to| !is_copied(mover, to))?.kind)
            });
            let is_immediate =
                mover.is_some_and(|it| it.capabilities.contains(Capabilities::IMMEDIATE));
            let is_best = |loaded| {
                let case = Case { from: offer.memory, to: buffer.kind(), loaded, offered: true };
                link.paths().table(case).at(len).protocol == Protocol::Rendezvous
            };
            // Two copies are faster than one only while both ends run.
            let is_contended = link.contention(len) != Contention::None;
            return Some(match mover.is_some() && is_best(loaded) {
                _ if is_contended && is_immediate && link.paths().may_fetch => Choice::Fetch,
                false => Choice::Pull { may_take_over: is_immediate },
                true if !is_immediate || is_best(false) => Choice::Fetch,
                true => Choice::Trial,
            });
        }
    };
    transfer.mark(Flags::CONFIRM);
    requests.end(id, result);
    None
}
