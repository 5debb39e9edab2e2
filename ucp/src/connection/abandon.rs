//! Giving up a request that has begun, with no help from its peer, which may be frozen.
//!
//! The transports let go of the buffer and the request ends. Its transfer stays behind with no memory, so the
//! protocol goes on as it would have, and the peer gets an error in place of the data that is missing.

use ucs::Error;
use ucs::slab::Key;

use super::{Connection, Parts};
use crate::link::Link;
use crate::request::{Flags, Receiving, State, Transfer};

/// Has the transports let go of the buffer of the transfer `id`, and returns whether they have.
fn reclaim(link: &mut Link, transfer: &Transfer, id: Key) -> bool {
    match transfer.state() {
        State::Receiving(Receiving::ByMover) => return false,
        State::Receiving(Receiving::ByChannel) => link.stop_landing(),
        _ => {}
    }
    let is_lent = transfer.has(Flags::LENT) || transfer.is_over();
    let revoke = |link: &mut Link, index| link.with_mover(index, |it, _| it.revoke(id.to_bits()));
    // A fetch learns only afterwards that it came too late, and must not leave other bytes in a put's target.
    let is_put = transfer.has(Flags::ONE_SIDED);
    (!is_lent || !link.holds_frames() || link.reclaim())
        && transfer.mover().is_none_or(|index| !is_put && revoke(link, index) == Some(true))
}

/// Ends the request `id` with `cause`. Returns `false` if hardware still has some of its buffer, and so it goes on.
pub fn abandon(connection: &mut Connection, id: Key, cause: &Error, parts: &mut Parts) -> bool {
    let requests = &mut parts.requests;
    let is_group = |it: &Transfer| matches!(it.state(), State::Group { .. });
    let mut open = if is_group(&requests[id]) {
        requests.of(connection.key, |it| !is_group(it))
    } else {
        vec![id]
    };
    open.retain(|&part| requests.outermost(part) == id && !requests[part].is_done_with_peer());
    open.retain(|&part| {
        // A connection that has failed is waiting for its movers.
        let is_free = match connection.link() {
            Some(link) => reclaim(link, &requests[part], part),
            None => requests[part].state() == State::Queued,
        };
        if is_free {
            requests.detach(part, cause.clone());
        }
        !is_free
    });
    open.is_empty()
}
