//! Puts and gets that are posted together. They travel together, and each still ends as if it were alone.

use std::thread::scope;

use ucp::ErrorKind::{AccessDenied, Cancelled};
use ucp::raw::{Remote, Rights};
use ucr_test::{Layout, Operation, POISON, Region, UNSERVED, assert_same};

use crate::pair::{LONG, Pair, eventually, pattern};
use crate::setup::{Setup, Transport};

crate::cases! {
    scattered_pages_arrive_each_in_its_place: Protocols, Memory;
    pages_that_are_posted_together_travel_together: Others, Memory;
    another_threads_progress_leaves_a_batch_to_grow_and_then_sends_it: Others;
    a_lone_put_leaves_within_its_call: Others, Addressed;
    one_of_many_is_cancelled_alone: Others, Memory;
    one_of_many_fails_alone: Memory;
    the_last_put_to_a_place_wins:;
    a_long_get_that_is_cancelled_writes_no_more: Others;
    a_put_that_is_cancelled_writes_nothing_but_its_own_bytes: Others, Protocols;
}

/// Too long for a put that needs no answer.
const PAGE: usize = 16 << 10;

/// A connected pair that moves only when it is called, and registered memory at its far end whose key has been used.
fn pool(setup: &Setup, bytes: &[u8]) -> (Pair, Region, ucp::RemoteKey) {
    let pair = Pair::with(setup, &[UNSERVED]);
    let region = Region::register(pair.far.context(), pair.far.kind, bytes, Rights::all());
    let key = region.key();
    pair.succeed(&pair.near.get(&key, Remote::At(region.address(0)), pair.near.room(8)));
    (pair, region, key)
}

/// The offsets of `count` pages, of which the first few are neighbours and the rest are shuffled.
fn scattered(count: usize, page: usize) -> Vec<usize> {
    (0..count).map(|at| page * if at < 5 { at } else { 5 + at * 7919 % (count - 5) }).collect()
}

/// Posts a put of each page at once, and then a get of each, and checks every byte.
fn put_and_get(pair @ Pair { near, .. }: &Pair, region: &Region, offsets: &[usize], page: usize) {
    let (key, mut image) = (region.key(), region.read());
    let place = |offset| Remote::At(region.address(offset));
    let put = |&offset: &usize| {
        image[offset..][..page].copy_from_slice(&pattern(offset as u64, page));
        near.put(&key, place(offset), near.message(offset as u64, page))
    };
    let puts = Vec::from_iter(offsets.iter().map(put));
    pair.succeed(&near.flush());
    assert_same(&region.read(), &image, format_args!("pages of {page} B"));
    puts.iter().for_each(|put| pair.succeed(put));
    let gets = Vec::from_iter(offsets.iter().map(|&at| near.get(&key, place(at), near.room(page))));
    for (get, &offset) in gets.iter().zip(offsets) {
        pair.succeed(get);
        assert_same(&get.bytes(), &image[offset..][..page], format_args!("the page at {offset}"));
    }
}

fn scattered_pages_arrive_each_in_its_place(setup: &Setup) {
    let pair @ Pair { far, .. } = &Pair::new(setup);
    for region in far.regions(&vec![POISON; 1 << 20]) {
        for (count, page) in [(600, 3), (500, 512), (40, PAGE + 1), (9, 100_000)] {
            put_and_get(pair, &region, &scattered(count, page), page);
        }
    }
}

fn transfers(pair: &Pair) -> u64 {
    let counters = [&pair.near, &pair.far].map(|side| side.enter().counters());
    counters.iter().flatten().map(|it| it.messages).sum()
}

fn pages_that_are_posted_together_travel_together(setup: &Setup) {
    const COUNT: usize = 100;
    let (pair, region, _) = pool(setup, &vec![POISON; COUNT * PAGE]);
    let before = transfers(&pair);
    put_and_get(&pair, &region, &scattered(COUNT, PAGE), PAGE);
    let made = transfers(&pair) - before;
    let singly = match setup.transport {
        // An adapter is given each page, and needs no message.
        Transport::Rdma => 2 * COUNT,
        // Each put is done in its call, as a frame, and the channel writes those together.
        Transport::Tcp if !setup.has_device() => COUNT,
        _ => 0,
    };
    assert!(made <= singly as u64 + 20, "{made} transfers");
}

fn another_threads_progress_leaves_a_batch_to_grow_and_then_sends_it(setup: &Setup) {
    let image = pattern(1, 20 * PAGE);
    let (pair @ Pair { near, far, .. }, region, key) = &pool(setup, &image);
    let before = transfers(pair);
    let get = |at| near.get(key, Remote::At(region.address(at * PAGE)), near.room(PAGE));
    let mut gets = vec![get(0)];
    for at in 1..20 {
        gets.push(get(at));
        scope(|threads| _ = threads.spawn(|| (far.progress(), near.progress())));
    }
    scope(|threads| _ = threads.spawn(|| gets.iter().for_each(|get| pair.succeed(get))));
    for (get, page) in gets.iter().zip(image.chunks(PAGE)) {
        assert_same(&get.bytes(), page, "a page");
    }
    let made = transfers(pair) - before;
    assert!(made <= 10 || setup.transport == Transport::Rdma, "{made} transfers");
}

fn a_lone_put_leaves_within_its_call(setup: &Setup) {
    let (Pair { near, far, .. }, region, key) = &pool(setup, &[POISON; 100]);
    for seed in 0..3 {
        near.progress();
        near.put(key, Remote::At(region.address(0)), near.message(seed, 100));
        eventually("it arrives with no other call of its sender's", || {
            far.progress();
            (region.part(0, 100) == pattern(seed, 100)).then_some(())
        });
    }
}

/// Posts a get of each of ten pages.
fn ten_gets(Pair { near, .. }: &Pair, region: &Region, key: &ucp::RemoteKey) -> Vec<Operation> {
    let get = |at| near.get(key, Remote::At(region.address(at * PAGE)), near.room(PAGE));
    (0..10).map(get).collect()
}

fn one_of_many_is_cancelled_alone(setup: &Setup) {
    let image = pattern(1, 10 * PAGE);
    let (pair, region, key) = &pool(setup, &image);
    for victim in [1, 5, 9] {
        let gets = ten_gets(pair, region, key);
        pair.near.cancel(&gets[victim]);
        for (at, get) in gets.iter().enumerate() {
            // An adapter, or the processor, has begun it.
            if at == victim && pair.end(get).is_some() {
                assert_eq!((get.failure(), get.bytes()), (Some(Cancelled), vec![POISON; PAGE]));
            } else {
                assert!(at != victim || setup.transport != Transport::Tcp, "it was still queued");
                pair.succeed(get);
                assert_same(&get.bytes(), &image[at * PAGE..][..PAGE], format_args!("page {at}"));
            }
        }
    }
}

fn one_of_many_fails_alone(setup: &Setup) {
    let image = pattern(1, 10 * PAGE);
    let (pair @ Pair { near, .. }, region, key) = &pool(setup, &image);
    let before = ten_gets(pair, region, key);
    let outside = near.get(key, Remote::At(region.address(9 * PAGE + 1)), near.room(PAGE));
    let after = ten_gets(pair, region, key);
    assert_eq!(pair.end(&outside), Some(AccessDenied));
    for (get, page) in before.iter().chain(&after).zip(image.chunks(PAGE).cycle()) {
        pair.succeed(get);
        assert_same(&get.bytes(), page, "a page beside the bad one");
    }
}

fn the_last_put_to_a_place_wins(setup: &Setup) {
    let (pair @ Pair { near, .. }, region, key) = &pool(setup, &vec![POISON; 4 * PAGE]);
    let (mut image, mut random) = (region.read(), ucr_test::Random::new(1));
    for seed in 0..200 {
        let len = [8, 5000, PAGE, PAGE, 2 * PAGE][random.word() as usize % 5];
        let offset = random.word() as usize % (image.len() - len);
        image[offset..][..len].copy_from_slice(&pattern(seed, len));
        near.put(key, Remote::At(region.address(offset)), near.message(seed, len));
    }
    pair.succeed(&near.flush());
    assert_same(&region.read(), &image, "overlapping puts");
}

fn a_long_get_that_is_cancelled_writes_no_more(setup: &Setup) {
    let len = setup.beyond_the_channel();
    let image = pattern(1, len);
    let (pair @ Pair { near, far, .. }, region, key) = &pool(setup, &image);
    for rounds in 0..3 {
        let get = near.get(key, Remote::At(region.address(0)), near.room(len));
        (0..rounds).for_each(|_| _ = (far.progress(), near.progress()));
        near.cancel(&get);
        let failure = pair.end(&get);
        // All that the peer sends for it comes before this ends. Each look at its bytes checks that they stay.
        ten_gets(pair, region, key).iter().for_each(|get| pair.succeed(get));
        match failure {
            None => assert_same(&get.bytes(), &image, "a get that had gone too far"),
            _ => assert!(failure == Some(Cancelled) && get.bytes() != image),
        }
        assert!(failure.is_some() || setup.transport != Transport::Tcp || rounds > 0);
    }
}

/// Its buffer is overwritten as it ends.
fn a_put_that_is_cancelled_writes_nothing_but_its_own_bytes(setup: &Setup) {
    let (pair @ Pair { near, .. }, region, key) = &pool(setup, &vec![POISON; LONG]);
    let put = near.put(
        key,
        Remote::At(region.address(0)),
        near.holding(Layout::Contiguous, &vec![1; LONG]),
    );
    near.cancel(&put);
    let failure = pair.end(&put);
    pair.succeed(&near.flush());
    assert!(matches!(failure, None | Some(Cancelled)), "{failure:?}");
    assert!(region.read().iter().all(|&byte| byte == 1 || failure.is_some() && byte == POISON));
}
