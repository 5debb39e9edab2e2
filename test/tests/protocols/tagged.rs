//! Tagged messages: their data, their protocols, and how they are matched.

use std::sync::{Mutex, PoisonError};

use ucp::raw::{Match, Probed};
use ucp::{ErrorKind, Protocol};
use ucr_test::memory::Options;
use ucr_test::{Random, assert_same};

use crate::pair::{ANY, FEW_SIZES, LONG, Pair, exactly, pattern};
use crate::setup::{Setup, Transport};

crate::cases! {
    expected_messages_arrive: Protocols, Memory;
    unexpected_messages_arrive: Protocols, Memory;
    each_size_takes_the_protocol_in_its_table: Protocols, Memory;
    a_forced_protocol_runs_or_says_why_not: Protocols;
    both_sides_send_at_once: Protocols, Memory;
    a_long_message_is_truncated: Protocols, Memory;
    order_holds_across_protocols_and_wildcards: Protocols, Memory;
    an_envelope_that_waits_for_room_is_not_overtaken: Once;
    a_mask_chooses_the_bits_that_count:;
    a_probe_leaves_the_message_and_a_claim_takes_it: Protocols, Memory;
    a_discarded_message_completes_its_send: Protocols;
    a_synchronous_send_waits_for_its_match: Protocols, Memory;
    short_synchronous_sends_bring_their_data_and_leak_no_credit:;
    short_sends_complete_before_their_receives:;
    a_receive_can_name_its_peer: Others;
    out_of_credit_the_last_message_is_received_first: Protocols;
    a_message_can_exceed_four_gibibytes: Full;
}

fn expected_messages_arrive(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in pair.sizes() {
        let tag = !(size as u64);
        let receive = far.receive(exactly(tag), far.room(size + size % 2 * 100));
        let send = near.send(tag, near.message(1, size));
        pair.succeed(&send);
        pair.expect(&receive, 1, size);
        let outcome = receive.outcome();
        assert_eq!((outcome.tag, outcome.source), (tag, near.worker.address().id()));
    }
}

fn unexpected_messages_arrive(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in pair.sizes() {
        let (tag, source) = (!(size as u64), near.worker.address().id());
        let send = near.send(tag, near.message(1, size));
        assert_eq!(pair.arrival(ANY), Probed { tag, len: size, source });
        let receive = far.receive(ANY, far.room(size + size % 2 * 100));
        pair.expect(&receive, 1, size);
        pair.succeed(&send);
        assert_eq!((receive.outcome().tag, receive.outcome().source), (tag, source));
    }
}

/// Sends one message, and returns the protocols that counted it.
fn counted_by(pair @ Pair { near, far, .. }: &Pair, size: usize) -> Vec<Protocol> {
    let before = Protocol::ALL.map(|protocol| pair.sent(protocol));
    let receive = far.receive(ANY, far.room(size));
    pair.succeed(&near.send(1, near.message(1, size)));
    pair.expect(&receive, 1, size);
    let counted = Protocol::ALL.into_iter().zip(before);
    counted.filter(|&(it, before)| pair.sent(it) > before).map(|(it, _)| it).collect()
}

fn each_size_takes_the_protocol_in_its_table(setup: &Setup) {
    let pair = Pair::new(setup);
    // An envelope with no data behind it needs no protocol.
    let sizes = pair.sizes().into_iter().filter(|&size| size > 0);
    let taken = sizes.map(|size| (size, pair.protocol(size), counted_by(&pair, size)));
    let wrong: Vec<_> = taken.filter(|(_, table, counted)| *counted != [*table]).collect();
    assert!(wrong.is_empty(), "size, its table's protocol, and what was counted: {wrong:?}");
    let counters = pair.near.enter().counters();
    let channel = setup.transport.names().2;
    let strays = counters.iter().filter(|it| it.protocol != Protocol::Rendezvous);
    assert!(strays.clone().all(|it| it.transport == channel), "{counters:?}");
    assert!(counters.iter().all(|it| it.fallbacks == 0), "{counters:?}");
}

fn a_forced_protocol_runs_or_says_why_not(setup: &Setup) {
    let pair @ Pair { near, .. } = &Pair::new(setup);
    pair.round_trip();
    let is_eager = |size| counted_by(pair, size)[0] <= Protocol::Eager;
    match setup.forcing.map(|(name, _)| name) {
        None => assert!(is_eager(8192) && !is_eager(64 << 20)),
        Some("threshold_100") => assert!(is_eager(99) && !is_eager(100)),
        Some("threshold_inf") => assert!(is_eager(uct::WHOLE_FRAME)),
        Some(name) => {
            let forced = Protocol::ALL.into_iter().find(|it| it.name() == name).unwrap();
            let path = near.enter().path(near.peer, 3000, near.kind, near.kind).unwrap();
            let reason = path.rejected.iter().find(|(protocol, _)| *protocol == forced);
            let lacks_mover = reason.is_some_and(|(_, reason)| {
                forced == Protocol::Rendezvous && !reason.contains("faster")
            });
            let wanted = if lacks_mover { Protocol::Pipelined } else { forced };
            assert_eq!(counted_by(pair, 3000), [wanted], "{path:?}");
        }
    }
}

fn both_sides_send_at_once(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let mut started = Vec::new();
    for (tag, size) in (0..).zip(FEW_SIZES.repeat(3)) {
        for (tag, from, to) in [(2 * tag, near, far), (2 * tag + 1, far, near)] {
            let send = from.send(tag, from.message(tag, size));
            started.push((tag, size, send, to.receive(exactly(tag), to.room(size))));
        }
    }
    for (tag, size, send, receive) in started {
        pair.succeed(&send);
        pair.expect(&receive, tag, size);
    }
}

fn a_long_message_is_truncated(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in [8, 3000, 40_000, LONG] {
        for (room, expected) in [0, size / 2, size - 1].into_iter().flat_map(both_ways) {
            let early = expected.then(|| far.receive(ANY, far.room(room)));
            let send = near.send(5, near.message(1, size));
            let receive = early.unwrap_or_else(|| {
                pair.arrival(ANY);
                far.receive(ANY, far.room(room))
            });
            assert_eq!(pair.end(&receive), Some(ErrorKind::Truncated), "{size} into {room}");
            assert_same(&receive.received(), &pattern(1, size)[..room], "what fits");
            assert_eq!(receive.outcome().tag, 5);
            pair.succeed(&send);
        }
    }
    pair.round_trip();
}

fn both_ways<T: Copy>(value: T) -> [(T, bool); 2] {
    [(value, true), (value, false)]
}

fn order_holds_across_protocols_and_wildcards(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let sizes = [200_000, 8, 20_000, 0, 3000, 70_000, 8, 8, 9000, 200_000, 1, 100];
    let patterns = [exactly(7), ANY, Match { peer: Some(far.peer), ..exactly(7) }];
    for posted in [0, 5, sizes.len()] {
        let post = |index: usize| far.receive(patterns[index % 3], far.room(200_000));
        let mut receives: Vec<_> = (0..posted).map(post).collect();
        let send = |(seed, size)| match seed % 5 {
            1 => near.send_synchronous(7, near.message(seed, size)),
            _ => near.send(7, near.message(seed, size)),
        };
        let sends: Vec<_> = (0..).zip(sizes).map(send).collect();
        if posted < sizes.len() {
            pair.arrival(ANY);
        }
        receives.extend((posted..sizes.len()).map(post));
        for ((seed, size), receive) in (0..).zip(sizes).zip(&receives) {
            pair.expect(receive, seed, size);
        }
        sends.iter().for_each(|send| pair.succeed(send));
    }
}

/// This wire holds one frame, so the envelope finds it full and the last message finds it empty.
fn an_envelope_that_waits_for_room_is_not_overtaken(setup: &Setup) {
    let setup = setup.over(Transport::Wire);
    let workers = [(); 2].map(|()| setup.worker(&[]));
    let options = Options { capacity: 1, ..Options::CALM };
    let pair @ Pair { near, far, .. } = &Pair::wired(&setup, workers.each_ref(), options);
    let mut sends = vec![near.send(1, near.message(0, 8)), near.send(1, near.message(1, LONG))];
    far.complete(&far.receive(ANY, far.room(8)));
    sends.push(near.send(1, near.message(2, 8)));
    pair.expect(&far.receive(ANY, far.room(LONG)), 1, LONG);
    pair.expect(&far.receive(ANY, far.room(LONG)), 2, 8);
    sends.iter().for_each(|send| pair.succeed(send));
}

fn a_mask_chooses_the_bits_that_count(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let tags = [0x1_0001, 0x2_0001, 1 << 63 | 0x2_0002, u64::MAX, 0];
    // Each takes the oldest that is left and fits; the bits outside its mask are noise.
    let wanted = [(0xf_0002, 0xffff, 2), (0x2_ffff, 0xf_0000, 1), (0, !0, 4), (!0, 1 << 63, 3)];
    for expected in [true, false] {
        let post =
            || wanted.map(|(tag, mask, _)| far.receive(Match { tag, mask, ..ANY }, far.room(8)));
        let early = expected.then(post);
        let sends = tags.map(|tag| near.send(tag, near.message(tag, 8)));
        sends.iter().for_each(|send| pair.succeed(send));
        pair.arrival(exactly(tags[if expected { 0 } else { 4 }]));
        for (receive, (.., index)) in early.unwrap_or_else(post).iter().zip(wanted) {
            pair.expect(receive, tags[index], 8);
            assert_eq!(receive.outcome().tag, tags[index]);
        }
        pair.expect(&far.receive(ANY, far.room(8)), tags[0], 8);
    }
}

fn a_probe_leaves_the_message_and_a_claim_takes_it(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in FEW_SIZES {
        assert_eq!(far.enter().probe(ANY), None);
        let sends = [1, 2].map(|seed| near.send(9, near.message(seed, size)));
        let probed = pair.arrival(exactly(9));
        assert_eq!((far.enter().probe(ANY), far.enter().probe(exactly(8))), (Some(probed), None));
        let (claimed, message) = far.enter().claim(ANY).unwrap();
        assert_eq!((claimed, message.len()), (probed, size));
        pair.expect(&far.receive(ANY, far.room(size)), 2, size);
        let receive = far.receive_message(Some(claimed), message, far.room(size));
        pair.expect(&receive, 1, size);
        assert_eq!((receive.outcome().tag, receive.outcome().source), (9, probed.source));
        sends.iter().for_each(|send| pair.succeed(send));
    }
}

fn a_discarded_message_completes_its_send(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in FEW_SIZES {
        let send = near.send(1, near.message(1, size));
        let (_, message) = pair.until("a message arrives", || far.enter().claim(ANY));
        far.enter().discard(message);
        pair.succeed(&send);
    }
    pair.round_trip();
}

fn a_synchronous_send_waits_for_its_match(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for size in FEW_SIZES {
        let send = near.send_synchronous(1, near.message(1, size));
        assert_eq!(pair.arrival(ANY).len, size);
        pair.round_trip();
        pair.succeed(&near.flush());
        assert!(!send.is_over());
        let receive = far.receive(ANY, far.room(size));
        pair.succeed(&send);
        pair.expect(&receive, 1, size);
    }
}

/// In all they take many times the credit that a connection starts with.
fn short_synchronous_sends_bring_their_data_and_leak_no_credit(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for seed in 0..200 {
        let send = near.send_synchronous(1, near.message(seed, 4000));
        pair.arrival(ANY);
        if seed % 2 == 0 {
            near.cancel(&send);
            assert_eq!(pair.end(&send), Some(ErrorKind::Cancelled));
        } else {
            let receive = far.receive(ANY, far.room(4000));
            assert!(receive.is_over(), "it needs nothing more of the sender");
            pair.expect(&receive, seed, 4000);
            pair.succeed(&send);
        }
        pair.round_trip();
    }
}

fn short_sends_complete_before_their_receives(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    (0..1000).for_each(|seed| pair.succeed(&near.send(1, near.message(seed, 8192))));
    (0..1000).for_each(|seed| pair.expect(&far.receive(ANY, far.room(8192)), seed, 8192));
}

fn a_receive_can_name_its_peer(setup: &Setup) {
    let first = Pair::new(setup);
    let second = first.beside();
    let from = |pair: &Pair| {
        pair.far.receive(Match { peer: Some(pair.far.peer), ..ANY }, pair.far.room(LONG))
    };
    for size in FEW_SIZES {
        let waiting = from(&second);
        let older = first.near.send(1, first.near.message(1, size));
        first.arrival(ANY);
        assert!(!waiting.is_over());
        let sends = [2, 3].map(|seed| second.near.send(1, second.near.message(seed, size)));
        second.expect(&waiting, 2, size);
        assert_eq!(waiting.outcome().source, second.near.worker.address().id());
        second.arrival(Match { peer: Some(second.far.peer), ..ANY });
        second.expect(&from(&second), 3, size);
        first.expect(&from(&first), 1, size);
        first.succeed(&older);
        sends.iter().for_each(|send| second.succeed(send));
    }
}

fn out_of_credit_the_last_message_is_received_first(setup: &Setup) {
    const COUNT: u64 = 300;
    let pair @ Pair { near, far, .. } = &Pair::with(setup, &[("UCR_UNEXPECTED_MEMORY", "64k")]);
    for _twice in 0..2 {
        let sends: Vec<_> = (0..COUNT).map(|tag| near.send(tag, near.message(tag, 4000))).collect();
        pair.arrival(exactly(COUNT - 1));
        let kept = sends.iter().filter(|send| send.is_over()).count();
        assert!(kept * 4000 <= 128 * 1024, "{kept} messages are more than the limit");
        for tag in (0..COUNT).rev() {
            pair.expect(&far.receive(exactly(tag), far.room(4000)), tag, 4000);
        }
        sends.iter().for_each(|send| pair.succeed(send));
    }
    pair.round_trip();
    if pair.protocol(4000) <= Protocol::Eager {
        assert!(near.enter().counters().iter().any(|counter| counter.fallbacks > 0));
        assert_eq!(counted_by(pair, 4000), [pair.protocol(4000)], "credit comes back");
    }
}

fn a_message_can_exceed_four_gibibytes(setup: &Setup) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let Pair { near, far, .. } = &Pair::new(setup);
    let len = (4 << 30) + LONG;
    // Pages of zeros that are only read take no memory.
    let (mut from, mut to) = (vec![0; len], vec![ucr_test::POISON; len + 1]);
    let mut random = Random::new(1);
    from.chunks_mut(1 << 20).for_each(|chunk| chunk[0] = random.word() as u8 | 1);
    assert_eq!(near.transfer(&from, far, &mut to), len);
    assert_eq!(to.pop(), Some(ucr_test::POISON));
    assert_same(&to, &from, "the message");
}
