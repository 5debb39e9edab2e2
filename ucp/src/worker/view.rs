//! An engine as a snapshot shows it. Looking changes nothing that an operation depends on.

use rustc_hash::FxHashMap;
use ucs::slab::Key;

use super::Engine;
use crate::connection::Connection;
use crate::request::{Ending, Flags, Receiving, Selector, Sending, State, Transfer};
use crate::select::Ledger;
use crate::snapshot::{Awaited, Name, Peer, Summary, Tag, TagLayout, Worker};
use crate::wire::Class;

/// What a transfer that has begun waits for, and whether it is a receive. Queued ones are found in their outbox.
fn awaited(transfer: &Transfer) -> Option<(Awaited, bool)> {
    let is_receive = transfer.envelope().1 != 0 || transfer.has(Flags::READS);
    Some(match transfer.state() {
        State::Reading { .. } => (Awaited::Stream, true),
        State::Receiving(Receiving::Matched) => (Awaited::Device, true),
        State::Receiving(_) if transfer.has(Flags::ONE_SIDED) && !is_receive => {
            (Awaited::Answer, false)
        }
        State::Receiving(_) => (Awaited::Data, true),
        State::Sending(Sending::Offered(Class::Put | Class::Reply) | Sending::Asked) => {
            (Awaited::Answer, false)
        }
        State::Sending(Sending::Offered(_)) => (Awaited::Receive, false),
        State::Sending(Sending::Wanted) => (Awaited::Device, false),
        State::Sending(Sending::Pushing { .. }) | State::Ending(Ending::Leaving) => {
            (Awaited::Room, false)
        }
        State::Ending(Ending::Draining) => (Awaited::Device, is_receive),
        _ => return None,
    })
}

/// What the head of a connection's outbox waits for.
fn obstacle(connection: &mut Connection) -> Awaited {
    match connection.link() {
        None => Awaited::Connection,
        Some(link) if link.flow().allowance().is_refused() => Awaited::Credit,
        Some(_) => Awaited::Room,
    }
}

fn peer(connection: &mut Connection, layout: Option<TagLayout>) -> Peer {
    let mut peer = Peer {
        id: connection.name().get(),
        name: Name::of(connection.identity()),
        failure: connection.failure().map(ToString::to_string),
        ..Peer::default()
    };
    if let Some(link) = connection.link() {
        peer.transports = link.paths().to_string().split(", ").map(Into::into).collect();
        peer.sent = link.tally().sent();
        peer.last_tag = link.tally().last_tag().map(|tag| Tag::new((tag, !0), layout));
    }
    peer
}

/// Adds all that `engine` has sent to `ledger`.
pub fn account(engine: &mut Engine, ledger: &mut Ledger) {
    ledger.merge(&engine.parts.ledger);
    for connection in engine.connections.iter() {
        let identity = connection.identity();
        connection.link().into_iter().for_each(|link| ledger.absorb(identity, link.tally()));
    }
}

/// Fills in what `worker` has to say of its peers and its queues.
pub(super) fn describe(engine: &mut Engine, worker: &mut Worker, is_slept_on: bool) {
    let Engine { connections, parts } = engine;
    let (layout, requests) = (parts.tags.layout(), &parts.requests);
    let [mut receives, mut messages, mut sends] = [(); 3].map(|()| Summary::new(layout));
    let mut names = FxHashMap::<Key, u64>::default();
    for connection in connections.iter().filter(|it| it.has_begun()) {
        let (name, awaits) = (connection.name().get(), obstacle(connection));
        names.insert(connection.key(), name);
        worker.peers.push(peer(connection, layout));
        for (id, tag) in connection.queued() {
            if let Some(it) = requests.get(id).filter(|it| it.state() == State::Queued) {
                sends.add((awaits, tag.map(|tag| (tag, !0)), Some(name)), it.len(), it.since());
            }
        }
        if let Some(link) = connection.link() {
            worker.quiet = worker.quiet.min(link.last_traffic().age());
        }
    }
    worker.quiet = worker.quiet.min(parts.link_ended_at.age());
    let wanted = |awaits, Selector { tag, mask, source }| {
        (awaits, Some((tag & mask, mask)), source.map(Into::into))
    };
    for receive in parts.tags.receives() {
        let len = receive.transfer().map_or(receive.room().len(), |id| requests[id].len());
        receives.add(wanted(Awaited::Message, receive.selector()), len, receive.posted_at());
    }
    if let Some((selector, since)) = parts.tags.open_probe(is_slept_on) {
        receives.add(wanted(Awaited::Probe, selector), 0, since);
    }
    for transfer in requests.iter() {
        let Some((awaits, is_receive)) = awaited(transfer) else { continue };
        let is_tagged = transfer.envelope().1 != 0
            || transfer.state() == State::Sending(Sending::Offered(Class::Tag));
        let tag = is_tagged.then(|| (transfer.envelope().0, !0));
        let peer = transfer.connection().and_then(|key| names.get(&key).copied());
        let queue = if is_receive { &mut receives } else { &mut sends };
        queue.add((awaits, tag, peer), transfer.len(), transfer.since());
    }
    for (envelope, len, since) in parts.tags.messages() {
        let (tag, peer) = (Some((envelope.tag, !0)), Some(envelope.source.get()));
        messages.add((Awaited::Receive, tag, peer), len, since);
    }
    worker.mpi = layout.map(|it| it.mpi.into());
    [worker.receives, worker.messages, worker.sends] =
        [receives, messages, sends].map(Summary::finish);
}
