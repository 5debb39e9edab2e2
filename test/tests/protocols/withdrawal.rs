//! Cancels and deadlines. The outcome says who won, and a message is delivered once or not at all.

use std::time::{Duration, Instant};

use ucp::ErrorKind::{Cancelled, TimedOut};
use ucr_test::{Layout, POISON};

use crate::pair::{ANY, FEW_SIZES, Pair, exactly};
use crate::setup::Setup;

crate::cases! {
    a_cancelled_receive_ends_at_once_and_takes_nothing: Memory;
    a_cancelled_send_never_matches: Protocols, Memory;
    a_claim_beats_a_cancel: Protocols;
    a_cancel_that_races_a_match_has_one_winner: Protocols, Memory;
    a_receive_times_out:;
    a_send_times_out: Protocols;
    a_deadline_yields_to_a_match: Protocols;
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
        near.set_deadline(&send, Instant::now());
        far.set_deadline(&receive, Instant::now());
        pair.succeed(&send);
        pair.expect(&receive, 1, size);
    }
}
