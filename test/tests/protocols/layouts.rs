//! Data that is not contiguous, at either end of a tagged message.

use std::time::Duration;

use ucp::ErrorKind;
use ucr_test::{Layout, assert_same};

use crate::pair::{ANY, Pair, pattern};
use crate::setup::Setup;

crate::cases! {
    any_layout_meets_any_other: Protocols, Memory;
    scattered_room_truncates: Protocols, Memory;
    an_unpacker_gets_whole_words: Protocols;
    callbacks_wait_for_their_owner: Addressed;
    a_failing_packer_fails_both_ends: Protocols;
    a_failing_unpacker_fails_its_receive: Protocols;
}

fn any_layout_meets_any_other(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for (from, to) in Layout::ALL.into_iter().flat_map(|from| Layout::ALL.map(|to| (from, to))) {
        for size in [0, 1, 3000, 16_384, 16_400, 300_000] {
            for expected in [true, false] {
                let post = || far.receive(ANY, far.room_as(to, size + size % 3));
                let early = expected.then(post);
                let send = near.send(1, near.holding(from, &pattern(1, size)));
                let receive = early.unwrap_or_else(|| {
                    assert_eq!(pair.arrival(ANY).len, size);
                    post()
                });
                pair.succeed(&send);
                pair.succeed(&receive);
                let what = format_args!("{from:?} into {to:?}");
                assert_same(&receive.received(), &pattern(1, size), what);
            }
        }
    }
}

fn an_unpacker_gets_whole_words(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for from in [Layout::Contiguous, Layout::Words] {
        for size in [8, 16_400, 200_000, 3_000_000] {
            let receive = far.receive(ANY, far.room_as(Layout::Words, size));
            pair.succeed(&near.send(1, near.holding(from, &pattern(1, size))));
            pair.expect(&receive, 1, size);
        }
    }
}

fn scattered_room_truncates(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for layout in [Layout::List, Layout::Strided, Layout::Packed] {
        for (size, room) in [(8, 0), (3000, 1000), (40_000, 20_000), (300_000, 120_000)] {
            let receive = far.receive(ANY, far.room_as(layout, room));
            pair.succeed(&near.send(1, near.holding(layout, &pattern(1, size))));
            assert_eq!(pair.end(&receive), Some(ErrorKind::Truncated));
            assert_same(&receive.received(), &pattern(1, size)[..room], "what fits");
        }
    }
}

/// The buffers themselves note a callback on another thread. The pauses invite one.
fn callbacks_wait_for_their_owner(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in [8, 3000, 20_000, 300_000] {
        for from in [Layout::Contiguous, Layout::Packed] {
            let receive = far.receive(ANY, far.room_as(Layout::Packed, size));
            let send = near.send(1, near.holding(from, &pattern(1, size)));
            std::thread::sleep(Duration::from_millis(15));
            near.complete(&send);
            std::thread::sleep(Duration::from_millis(5));
            pair.expect(&receive, 1, size);
        }
    }
}

fn a_failing_packer_fails_both_ends(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for (size, at) in [(8, 0), (12_000, 6000), (300_000, 0), (300_000, 200_000)] {
        let receive = far.receive(ANY, far.room(size));
        let send = near.send(1, near.room_as(Layout::Failing(at), size));
        assert_eq!(pair.end(&send), Some(ErrorKind::InvalidInput), "{at} of {size}");
        assert!(pair.end(&receive).is_some(), "{at} of {size}");
        pair.round_trip();
    }
}

fn a_failing_unpacker_fails_its_receive(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for (size, at) in [(8, 0), (40_000, 20_000), (300_000, 0), (300_000, 200_000)] {
        let receive = far.receive(ANY, far.room_as(Layout::Failing(at), size));
        let send = near.send(1, near.message(1, size));
        assert_eq!(pair.end(&receive), Some(ErrorKind::InvalidInput), "{at} of {size}");
        // The send may have completed before the failure.
        pair.end(&send);
        pair.round_trip();
    }
}
