//! The zero-copy rendezvous: a transport's mover takes the data from buffer to buffer, and the
//! receiver then ends the send. A mover that declines leaves the message to the pipelined protocol.

use std::ops::Range;

use ucs::slab::Key;
use uct::Capabilities;

use crate::link::Link;
use crate::request::{Flags, Receiving, Requests, Transfer};
use crate::wire::Offered;

/// Has a mover make the data of the send `id` fetchable, if one can. Returns its place and its key.
pub fn offer(link: &mut Link, requests: &mut Requests, id: Key) -> Option<(u8, Vec<u8>)> {
    let buffer = requests[id].buffer();
    let whole = buffer.whole().filter(|it| it.span.len > 0)?;
    let index =
        link.paths().mover_for(whole.kind).filter(|&it| !link.is_better_copied(it, whole))?;
    // A put cannot be taken back from a mover, and within a host it is as fast without.
    let is_immediate =
        link.paths().movers[usize::from(index)].0.capabilities.contains(Capabilities::IMMEDIATE);
    (!is_immediate || !buffer.is_alone()).then_some(())?;
    let key =
        link.with_mover(index, |mover, reports| buffer.offer(id.to_bits(), mover, reports))?;
    let key = key.map_err(|reason| link.fall_back(index, reason)).ok()?;
    requests.note_offer(id, index);
    Some((index, key))
}

/// Has the offer's mover fill the matched receive `id`.
pub fn fetch(link: &mut Link, transfer: &mut Transfer, id: Key) {
    transfer.receive(Receiving::ByMover, transfer.len());
    transfer.mark(Flags::CONFIRM);
    fetch_part(link, transfer, id, 0..transfer.len());
}

pub(super) fn fetch_part(link: &mut Link, transfer: &Transfer, id: Key, range: Range<usize>) {
    if let Some((buffer, offer)) = transfer.with_offer()
        && let Offered::Ready(Some((index, key))) = &offer.data
    {
        let (part, offer) = ((id.to_bits(), range), (offer.id, &key[..]));
        link.with_mover(*index, |mover, reports| buffer.fetch(part, offer, mover, reports));
    }
}
