//! Cancels and deadlines. The outcome says who won, and a message is delivered once or not at all.

use std::time::{Duration, Instant};

use ucp::ErrorKind::{Cancelled, TimedOut};
use ucp::raw::{Remote, Rights};
use ucr_test::{Endpoint, Layout, Operation, POISON, Region, UNSERVED, assert_same};

use crate::pair::{ANY, FEW_SIZES, Pair, Side, eventually, exactly, pattern};
use crate::setup::{Setup, Transport};

crate::cases! {
    a_cancelled_receive_ends_at_once_and_takes_nothing: Memory;
    a_cancelled_send_never_matches: Protocols, Memory;
    a_claim_beats_a_cancel: Protocols;
    a_cancel_that_races_a_match_has_one_winner: Protocols, Memory;
    a_receive_times_out:;
    a_send_times_out: Protocols;
    a_deadline_yields_to_a_match: Protocols;
    a_send_times_out_while_its_receiver_is_frozen: Others, Protocols, Memory;
    a_receive_times_out_while_its_sender_is_frozen: Others, Protocols, Memory;
    a_put_and_a_get_time_out_while_their_target_is_frozen: Others, Protocols, Memory;
    a_flush_times_out_while_its_peer_is_frozen: Others;
}

fn a_cancelled_receive_ends_at_once_and_takes_nothing(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for layout in Layout::ALL {
        let [first, second] = [(); 2].map(|()| far.receive(ANY, far.room_as(layout, 900)));
        far.cancel(&first);
        assert_eq!(first.failure(), Some(Cancelled));
        far.cancel(&first);
        pair.succeed(&near.send(1, near.message(1, 900)));
        pair.expect(&second, 1, 900);
        far.cancel(&second);
        assert_eq!(first.bytes(), [POISON; 900]);
    }
}

fn a_cancelled_send_never_matches(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for has_arrived in [false, true] {
        for (size, layout) in FEW_SIZES.into_iter().zip(Layout::ALL.repeat(2)) {
            let send = near.send_synchronous(1, near.room_as(layout, size));
            if has_arrived {
                pair.arrival(ANY);
            }
            near.cancel(&send);
            near.cancel(&send);
            assert_eq!(pair.end(&send), Some(Cancelled));
            let next = near.send(1, near.message(2, size));
            pair.expect(&far.receive(ANY, far.room(size)), 2, size);
            pair.succeed(&next);
        }
    }
}

fn a_claim_beats_a_cancel(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in FEW_SIZES {
        let send = near.send_synchronous(1, near.message(1, size));
        let (probed, message) = pair.until("a message arrives", || far.enter().claim(ANY));
        near.cancel(&send);
        pair.round_trip();
        pair.expect(&far.receive_message(Some(probed), message, far.room(size)), 1, size);
        pair.succeed(&send);
    }
}

fn a_cancel_that_races_a_match_has_one_winner(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for (tag, size) in (0..).zip([8, 20_000, 300_000].repeat(12)) {
        let send = near.send(tag, near.message(tag, size));
        let receive = far.receive(exactly(tag), far.room(size));
        for _ in 0..tag / 6 {
            near.progress();
            far.progress();
        }
        if tag % 2 == 0 {
            near.cancel(&send);
            if pair.end(&send) == Some(Cancelled) {
                pair.round_trip();
                far.cancel(&receive);
                assert_eq!(pair.end(&receive), Some(Cancelled));
                continue;
            }
        } else {
            far.cancel(&receive);
            if pair.end(&receive) == Some(Cancelled) {
                pair.expect(&far.receive(exactly(tag), far.room(size)), tag, size);
                assert!(receive.received().is_empty());
                pair.succeed(&send);
                continue;
            }
        }
        pair.succeed(&send);
        pair.expect(&receive, tag, size);
    }
}

fn soon() -> Instant {
    Instant::now() + Duration::from_millis(5)
}

fn a_receive_times_out(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let [late, patient] = [(); 2].map(|()| far.receive(ANY, far.room(8)));
    let deadline = soon();
    far.set_deadline(&patient, deadline + Duration::from_secs(3600));
    far.set_deadline(&late, deadline);
    assert_eq!(pair.end(&late), Some(TimedOut));
    assert!(Instant::now() >= deadline && !patient.is_over());
    pair.succeed(&near.send(1, near.message(1, 8)));
    pair.expect(&patient, 1, 8);
}

fn a_send_times_out(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in FEW_SIZES {
        let send = near.send_synchronous(1, near.message(1, size));
        near.set_deadline(&send, soon());
        assert_eq!(pair.end(&send), Some(TimedOut));
        pair.round_trip();
        assert_eq!(far.enter().probe(ANY), None);
    }
}

fn a_deadline_yields_to_a_match(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in FEW_SIZES {
        let send = near.send_synchronous(1, near.message(1, size));
        pair.arrival(ANY);
        let receive = far.receive(ANY, far.room(size));
        let deadline = Instant::now();
        near.set_deadline(&send, deadline);
        far.set_deadline(&receive, deadline);
        if [&send, &receive].map(|it| pair.end(it)) != [None; 2] {
            // Only so slow a machine can give it up, and the connection may have ended with it.
            return assert!(deadline.elapsed() >= OVERTIME);
        }
        pair.expect(&receive, 1, size);
    }
}

/// How long a request that has begun may outlast its deadline.
const OVERTIME: Duration = Duration::from_millis(100);

/// A connected pair, of which a side is frozen while it is not called.
fn unserved(setup: &Setup) -> Pair {
    let pair = Pair::with(setup, &[UNSERVED]);
    pair.round_trip();
    pair
}

/// Gives the operation a deadline, and has `side` alone see it end.
fn expire(side: &Side, operation: &Operation) {
    side.set_deadline(operation, Instant::now());
    eventually("it times out", || {
        side.progress();
        operation.is_over().then_some(())
    });
    assert!(matches!(operation.failure(), None | Some(TimedOut)), "{:?}", operation.outcome());
}

/// The connection works as before, unless hardware had the buffer.
fn goes_on(pair: &Pair) {
    if !pair.setup.has_device() && pair.setup.transport != Transport::Rdma {
        let send = pair.near.send(2, pair.near.message(2, 100_000));
        pair.expect(&pair.far.receive(exactly(2), pair.far.room(100_000)), 2, 100_000);
        pair.succeed(&send);
    }
}

fn a_send_times_out_while_its_receiver_is_frozen(setup: &Setup) {
    let huge = setup.beyond_the_channel();
    for rounds in [0, 2] {
        let pair @ Pair { near, far, .. } = &unserved(setup);
        let receive = far.receive(exactly(1), far.room(huge));
        let send = near.send_synchronous(1, near.message(1, huge));
        (0..rounds).for_each(|_| _ = (near.progress(), far.progress()));
        // As it ends its buffer is overwritten.
        expire(near, &send);
        assert!(rounds > 0 || send.failure() == Some(TimedOut));
        goes_on(pair);
        far.cancel(&receive);
        if pair.end(&receive).is_none() {
            assert_same(&receive.received(), &pattern(1, huge), "a message that was given up");
        }
    }
}

fn a_receive_times_out_while_its_sender_is_frozen(setup: &Setup) {
    let huge = setup.beyond_the_channel();
    let pair @ Pair { near, far, .. } = &unserved(setup);
    let send = near.send(1, near.message(1, huge));
    pair.arrival(ANY);
    let receive = far.receive(exactly(1), far.room(huge));
    expire(far, &receive);
    pair.end(&send);
    goes_on(pair);
    // This also checks that nothing was written after its end.
    let bytes = receive.bytes();
    assert!(receive.failure().is_some() || bytes == pattern(1, huge));
    assert!(receive.failure().is_some() || setup.transport != Transport::Tcp);
}

fn a_put_and_a_get_time_out_while_their_target_is_frozen(setup: &Setup) {
    let huge = setup.beyond_the_channel();
    for is_put in [true, false] {
        let pair @ Pair { near, far, .. } = &unserved(setup);
        let region = Region::register(far.context(), far.kind, &pattern(1, huge), Rights::all());
        let (key, place) = (region.key(), Remote::At(region.address(0)));
        pair.succeed(&near.get(&key, place.clone(), near.room(8)));
        let access = match is_put {
            true => near.put(&key, place, near.message(1, huge).alone()),
            false => near.get(&key, place, near.room(huge).alone()),
        };
        expire(near, &access);
        assert!(access.failure().is_some() || setup.transport != Transport::Tcp);
        pair.end(&near.flush());
        goes_on(pair);
        // A put that has ended has had its buffer overwritten, and none of that may follow.
        assert_same(&region.read(), &pattern(1, huge), "the target's memory");
        assert!(is_put || access.bytes() == pattern(1, huge) || access.failure().is_some());
    }
}

fn a_flush_times_out_while_its_peer_is_frozen(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &unserved(setup);
    let region = Region::register(far.context(), far.kind, &[POISON; 8], Rights::all());
    let (key, place) = (region.key(), Remote::At(region.address(0)));
    pair.succeed(&near.get(&key, place.clone(), near.room(8)));
    for flush in [Endpoint::flush, Endpoint::flush_worker] {
        near.put(&key, place.clone(), near.message(1, 8));
        let flush = flush(near);
        expire(near, &flush);
        assert!(flush.failure().is_some() || setup.transport == Transport::Rdma);
    }
}
