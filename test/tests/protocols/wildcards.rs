//! Wildcard receives that are left to their owner's progress calls, as MPICH needs them to be.

use ucp::ErrorKind::Cancelled;
use ucp::Snapshot;
use ucp::raw::Match;
use ucr_test::{Operation, UNSERVED};

use crate::pair::{Pair, eventually, exactly};
use crate::setup::Setup;

crate::cases! {
    a_postponed_message_is_received: Others, Addressed, Memory;
    a_backlog_of_sends_matches_nothing_and_keeps_the_order: Others;
    a_postponed_offer_can_be_cancelled: Others, Addressed;
    a_postponed_offer_gets_its_data_with_the_credit: Others, Addressed;
}

const SOURCE: u64 = 0xffff << 32;

/// Connects, and posts a receive for `tag` from any source on the far side.
fn post_wildcard(pair: &Pair, tag: u64) -> Operation {
    pair.round_trip();
    pair.far.enter().leave_wildcards_to_owner(SOURCE);
    pair.far.receive(Match { mask: !SOURCE, ..exactly(tag) }, pair.far.room(8))
}

/// Has the far side's service thread take in what has been sent, until `count` messages wait there.
fn await_messages(Pair { near, far, .. }: &Pair, count: u64) {
    eventually("the far side's service thread has the messages", || {
        near.progress();
        let mut workers = Snapshot::take().workers.into_iter();
        workers.find(|it| it.id == far.worker.address().id() && it.messages.count == count)
    });
}

fn a_postponed_message_is_received(setup: &Setup) {
    let pair @ Pair { near, .. } = &Pair::new(setup);
    let wildcard = post_wildcard(pair, 1);
    let send = near.send(1, near.message(1, 8));
    await_messages(pair, 1);
    pair.expect(&wildcard, 1, 8);
    pair.succeed(&send);
}

fn a_backlog_of_sends_matches_nothing_and_keeps_the_order(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::with(setup, &[UNSERVED]);
    let wildcard = post_wildcard(pair, 1);
    // So many sends make their worker read its peer's frames.
    let flood = || Vec::from_iter((0..1000).map(|_| far.send(2, far.room(4000))));
    near.complete(&near.send(1, near.message(1, 8)));
    let mut sends = flood();
    far.cancel(&wildcard);
    assert_eq!(wildcard.failure(), Some(Cancelled));
    let receives = [(); 2].map(|()| far.receive(exactly(1), far.room(8)));
    near.complete(&near.send(1, near.message(2, 8)));
    sends.extend(flood());
    (1..).zip(&receives).for_each(|(seed, receive)| pair.expect(receive, seed, 8));
    for send in sends {
        pair.succeed(&near.receive(exactly(2), near.room(4000)));
        pair.succeed(&send);
    }
}

fn a_postponed_offer_can_be_cancelled(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let wildcard = post_wildcard(pair, 1);
    let send = near.send_synchronous(2, near.message(1, 8));
    near.cancel(&send);
    eventually("the far side's service thread answers", || {
        near.progress();
        send.is_over().then_some(())
    });
    assert_eq!(send.failure(), Some(Cancelled));
    far.cancel(&wildcard);
}

fn a_postponed_offer_gets_its_data_with_the_credit(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::with(setup, &[("UCR_UNEXPECTED_MEMORY", "0")]);
    let wildcard = post_wildcard(pair, 1);
    // These take the connection's credit.
    (0..15).for_each(|_| pair.succeed(&near.send(2, near.room(4000))));
    pair.round_trip();
    let send = near.send(3, near.message(1, 7000));
    await_messages(pair, 16);
    let receives = Vec::from_iter((0..15).map(|_| far.receive(exactly(2), far.room(4000))));
    near.complete(&send);
    receives.iter().for_each(|receive| pair.succeed(receive));
    pair.expect(&far.receive(exactly(3), far.room(7000)), 1, 7000);
    far.cancel(&wildcard);
}
