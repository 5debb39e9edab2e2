//! Fence, flush and put with signal. Registered memory is reached by message and allocated memory,
//! where it can be, by store, so each case mixes the two.

use ucp::MemoryKind::Host;
use ucp::Rights;
use ucp::raw::AtomicOp::{Add, Swap};
use ucp::raw::Remote;
use ucr_test::{Layout, POISON, Region, assert_same};

use crate::atomics::wide;
use crate::pair::{ANY, LONG, Pair, Side, eventually, pattern};
use crate::setup::{Setup, Transport};

crate::cases! {
    a_flag_behind_a_fence_follows_its_data: Protocols, Memory;
    a_fence_orders_writes_to_one_place: Protocols, Memory;
    a_get_and_an_atomic_keep_their_place_among_puts: Protocols;
    a_load_or_store_follows_an_access_by_message: Protocols, Memory;
    an_atomic_follows_earlier_puts_without_a_fence: Protocols;
    a_flush_covers_everything_before_it: Protocols, Memory;
    a_flush_follows_a_get_that_the_service_thread_has_ended: Others, Addressed;
    a_worker_flush_covers_every_peer: Others;
    a_flush_does_not_wait_for_receives: Protocols;
    a_signalled_put_takes_any_layout: Protocols, Memory;
    a_short_put_and_its_signal_need_no_answer: Memory;
    a_signal_never_shows_stale_data: Memory;
}

const SIZES: [usize; 4] = [8, 3000, 20_000, 300_000];

fn a_flag_behind_a_fence_follows_its_data(setup: &Setup) {
    raise_flags(setup, true);
}

fn an_atomic_follows_earlier_puts_without_a_fence(setup: &Setup) {
    raise_flags(setup, false);
}

fn raise_flags(setup: &Setup, is_fenced: bool) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let (regions, flags) = (far.regions(&vec![POISON; 300_000]), far.regions(&[0; 16]));
    let mut round = 0u64;
    for (data, flag) in regions.iter().flat_map(|data| flags.iter().map(move |flag| (data, flag))) {
        let (data_key, flag_key, word) = (data.key(), flag.key(), flag.first_word());
        for size in SIZES.repeat(2) {
            round += 1;
            let put = near.put(&data_key, Remote::At(data.address(0)), near.message(round, size));
            if is_fenced {
                near.enter().fence((!round.is_multiple_of(3)).then_some(near.peer));
            }
            let raise = match round / 4 % 2 * u64::from(is_fenced) {
                0 => near.atomic(&flag_key, flag.address(word), wide(Swap, round), None),
                _ => {
                    let buffer = near.holding(Layout::Contiguous, &round.to_le_bytes());
                    near.put(&flag_key, Remote::At(flag.address(word)), buffer)
                }
            };
            let mut sides = [near, far].into_iter().cycle();
            eventually("the flag is raised", || {
                (flag.word(word) == round).then_some(()).or_else(|| {
                    sides.next()?.progress();
                    None
                })
            });
            assert_same(&data.part(0, size), &pattern(round, size), format_args!("round {round}"));
            [put, raise, near.flush()].iter().for_each(|operation| pair.succeed(operation));
        }
    }
}

/// Packed data goes by message even to mapped memory, where the write after it is a store.
fn a_fence_orders_writes_to_one_place(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&vec![POISON; 300_008]) {
        let (key, start) = (region.key(), region.first_word());
        for (size, layout) in SIZES.into_iter().flat_map(|size| Layout::ALL.map(|it| (size, it))) {
            let last = start + size - 8;
            let first =
                near.put(&key, Remote::At(region.address(start)), near.room_as(layout, size));
            near.enter().fence(Some(near.peer));
            let second = near.put(&key, Remote::At(region.address(last)), near.message(1, 8));
            near.enter().fence(Some(near.peer));
            let third = near.atomic(&key, region.address(last), wide(Add, 1), None);
            [near.flush(), first, second, third].iter().for_each(|it| pair.succeed(it));
            let wanted = u64::from_le_bytes(pattern(1, 8).try_into().unwrap()) + 1;
            assert_eq!(region.word(last), wanted, "after {size} bytes of {layout:?}");
        }
    }
}

fn a_get_and_an_atomic_keep_their_place_among_puts(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&vec![POISON; 300_008]) {
        let (key, word) = (region.key(), region.first_word());
        let place = || Remote::At(region.address(word));
        for size in SIZES {
            let operations = [
                near.put(&key, place(), near.message(1, size)),
                near.get(&key, place(), near.room(size)),
                near.put(&key, place(), near.message(2, size)),
                near.atomic(&key, region.address(word), wide(Swap, 7), None),
                near.atomic(&key, region.address(word), wide(Swap, 8), Some(near.room(8))),
                near.get(&key, place(), near.room(8)),
                near.flush(),
            ];
            operations.iter().for_each(|it| pair.succeed(it));
            assert_same(&operations[1].bytes(), &pattern(1, size), "the get");
            let seen = [4, 5].map(|index| operations[index].bytes());
            assert_eq!(seen, [7, 8].map(u64::to_le_bytes), "after {size} bytes");
        }
    }
}

/// Packed and device data go by message even to mapped memory, where contiguous host data takes a short cut.
fn a_load_or_store_follows_an_access_by_message(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let host = Side { kind: Host, ..near.clone() };
    for region in far.regions(&vec![POISON; 300_000]) {
        let (key, place) = (region.key(), || Remote::At(region.address(0)));
        pair.succeed(&near.map(&key));
        for layout in [Layout::Contiguous, Layout::Packed] {
            for size in SIZES {
                let (data, what) = (pattern(1, size), format!("{size} bytes of {layout:?}"));
                let put = near.put(&key, place(), near.holding(layout, &data));
                let load = near.get(&key, place(), host.room(size));
                [&put, &load, &near.flush()].into_iter().for_each(|it| pair.succeed(it));
                assert_same(&load.bytes(), &data, format_args!("a get after a put of {what}"));

                let get = near.get(&key, place(), near.room_as(layout, size));
                let store = near.put(&key, place(), host.message(2, size));
                [&get, &store, &near.flush()].into_iter().for_each(|it| pair.succeed(it));
                assert_same(&get.bytes(), &data, format_args!("a get of {what} before a put"));
            }
        }
    }
}

/// Starts many puts and additions, and returns what the region holds once they are done.
fn flood(near: &Side, region: &Region) -> Vec<u8> {
    let (key, mut image, word) = (region.key(), region.read(), region.first_word());
    let mut offset = 16;
    for (seed, size) in (0..).zip(SIZES.repeat(3)) {
        near.put(&key, Remote::At(region.address(offset)), near.message(seed, size));
        near.atomic(&key, region.address(word), wide(Add, 1), None);
        image[offset..][..size].copy_from_slice(&pattern(seed, size));
        image[word] += 1;
        offset += size;
    }
    image
}

fn a_flush_covers_everything_before_it(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&vec![0; LONG]) {
        let image = flood(near, &region);
        let get =
            near.get(&region.key(), Remote::At(region.address(LONG - 30_000)), near.room(30_000));
        let [first, second] = [near.flush(), near.flush()];
        pair.succeed(&second);
        assert_same(&region.read(), &image, "the region");
        assert_same(&get.bytes(), &[0; 30_000], "the get");
        pair.succeed(&first);
    }
}

fn a_flush_follows_a_get_that_the_service_thread_has_ended(setup: &Setup) {
    for flush in
        [ucr_test::Endpoint::flush, ucr_test::Endpoint::flush_worker, ucr_test::Endpoint::close]
    {
        let pair @ Pair { near, far, .. } = &Pair::new(setup);
        let [registered, _] = far.regions(&pattern(1, 100));
        let room = near.room_as(Layout::Packed, 100);
        let get = near.get(&registered.key(), Remote::At(registered.address(0)), room);
        eventually("the get waits to be unpacked", || {
            far.progress();
            near.enter().has_completions_due().then_some(())
        });
        pair.succeed(&flush(near));
        assert_same(&get.bytes(), &pattern(1, 100), "the get");
    }
}

fn a_worker_flush_covers_every_peer(setup: &Setup) {
    let first = Pair::new(setup);
    let second = first.beside();
    let regions = [&first, &second].map(|pair| pair.near.regions(&vec![0; LONG]));
    let images = [0, 1]
        .map(|kind| [flood(&first.far, &regions[0][kind]), flood(&second.far, &regions[1][kind])]);
    let flush = first.far.flush_worker();
    first.until("the flush ends", || {
        second.near.progress();
        flush.is_over().then_some(())
    });
    assert_eq!(flush.failure(), None);
    for (peer, kind) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        assert_same(&regions[peer][kind].read(), &images[kind][peer], "a peer's region");
    }
}

fn a_flush_does_not_wait_for_receives(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let sends = [8, LONG].map(|size| (size, near.send(1, near.message(1, size))));
    pair.succeed(&near.flush());
    pair.succeed(&near.flush_worker());
    for (size, send) in sends {
        pair.expect(&far.receive(ANY, far.room(size)), 1, size);
        pair.succeed(&send);
    }
}

fn a_signalled_put_takes_any_layout(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&vec![0; 300_016]) {
        let (key, word) = (region.key(), region.first_word());
        let cases = SIZES.into_iter().flat_map(|size| Layout::ALL.map(|layout| (size, layout)));
        for (count, (size, layout)) in (1..).zip(cases) {
            let buffer = near.holding(layout, &pattern(count, size));
            let data = (&key, Remote::At(region.address(16)), buffer);
            pair.succeed(&near.put_with_signal(data, (&key, region.address(word), wide(Add, 1))));
            pair.until("the signal comes", || (region.word(word) == count).then_some(()));
            assert_same(&region.part(16, size), &pattern(count, size), format_args!("{layout:?}"));
        }
    }
}

/// The data comes from the host and the signal goes there, whatever the target's memory is.
fn a_short_put_and_its_signal_need_no_answer(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let [mut region, _] = far.regions(&[0; 3000]);
    let signal = Region::register(far.context(), Host, &[0; 16], Rights::all());
    let (keys, word, place) =
        ([&region, &signal].map(Region::key), signal.first_word(), region.address(0));
    let put = |seed| {
        let buffer = Side { kind: Host, ..near.clone() }.message(seed, 3000);
        let data = (&keys[0], Remote::At(place), buffer);
        near.put_with_signal(data, (&keys[1], signal.address(word), wide(Add, 1)))
    };
    for count in 1..4 {
        let operation = put(count);
        near.progress();
        // The first one connects.
        if count > 1 && setup.transport == Transport::Tcp {
            let _stopped = near.enter();
            eventually("the signal comes", || {
                (far.progress(), signal.word(word) == count).1.then_some(())
            });
        }
        pair.until("the signal comes", || (signal.word(word) == count).then_some(()));
        assert_same(&region.read(), &pattern(count, 3000), "the data");
        pair.succeed(&operation);
        pair.succeed(&near.flush());
    }
    region.deregister();
    let refused = [pair.end(&put(9)), pair.end(&near.flush())];
    assert!(refused.contains(&Some(ucp::ErrorKind::AccessDenied)) && signal.word(word) == 3);
}

/// Two threads play ping-pong. The data and the signal word change between the two sorts of memory.
fn a_signal_never_shows_stale_data(setup: &Setup) {
    let rounds = match (ucr_test::is_full(), setup.has_device()) {
        (true, false) => 100_000,
        (true, true) | (false, false) => 400,
        (false, true) => 16,
    };
    let pair = Pair::new(setup);
    let sides = [&pair.near, &pair.far];
    let memory = sides.map(|side| (side.regions(&vec![0; 300_000]), side.regions(&[0; 16])));
    let play = |me: usize| {
        let (side, (my_data, my_signal), (data, signal)) =
            (sides[me], &memory[me], &memory[1 - me]);
        let [data_keys, signal_keys] = [data, signal].map(|it| it.each_ref().map(Region::key));
        for turn in 0..2 * rounds {
            let (round, seed) = (turn / 2, turn as u64 + 1);
            let (size, sort, signal_sort) = (SIZES[round / 4 % 4], round % 2, round / 2 % 2);
            if turn % 2 == me {
                let (data, signal) = (&data[sort], &signal[signal_sort]);
                let word = signal.address(signal.first_word());
                side.complete(&side.put_with_signal(
                    (&data_keys[sort], Remote::At(data.address(0)), side.message(seed, size)),
                    (&signal_keys[signal_sort], word, wide(Swap, seed)),
                ));
            } else {
                let signal = &my_signal[signal_sort];
                eventually("the signal comes", || {
                    side.progress();
                    (signal.word(signal.first_word()) == seed).then_some(())
                });
                let data = my_data[sort].part(0, size);
                assert_same(&data, &pattern(seed, size), format_args!("turn {turn}"));
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(1));
        play(0);
    });
}
