//! The mover between processes: its ways, its claims and its mappings.

use std::task::Waker;

use cudarc::driver::sys;
use ucs::ErrorKind;
use uct::{Action, Fetch, Report, Transport};

use crate::application::Allocator::{Managed, Pool, Private, Shareable};
use crate::application::*;
use crate::pair::{FOLLOWER, LEADER, Pair};
use crate::{eventually, for_a_while};

crate::cases! {
    every_pair_of_allocators_stays_on_the_gpu_in_both_directions,
    a_message_longer_than_the_bounce_buffer_goes_in_steps,
    more_messages_than_claim_words_all_arrive,
    descriptors_are_asked_for_a_few_at_a_time,
    one_way_traffic_is_copied_by_its_receiver,
    an_absent_leader_is_replaced_and_writes_nothing_later,
    a_leader_stopped_after_its_claim_is_waited_for,
    closing_withdraws_an_invitation,
    a_pull_from_a_closed_sender_fails,
    a_receiver_that_is_out_of_descriptors_declines,
    mappings_are_kept_until_their_memory_is_freed_or_the_link_is_closed,
    the_initiator_alone_puts_and_gets_and_an_exposure_outlasts_its_copies,
    each_busy_peer_has_a_stream,
    bounce_buffers_do_not_grow_with_the_peers,
    fetches_that_wait_for_different_descriptors_all_arrive,
}

fn every_pair_of_allocators_stays_on_the_gpu_in_both_directions() {
    const LEN: usize = 3 * CHUNK;
    let (_device, mut pair, bytes) = (start(), Pair::new(), pattern(1, LEN));
    let allocators = [Managed, Pool, Private, Shareable];
    for (source, target) in
        allocators.iter().flat_map(|&source| allocators.map(|target| (source, target)))
    {
        let (from, to) = (Memory::holding(source, &bytes), Memory::new(target, LEN));
        for (sender, start, len) in
            [(LEADER, 3, 8), (FOLLOWER, 7, 2 * CHUNK), (LEADER, CHUNK - 1, CHUNK + 9)]
        {
            let mut expected = vec![0; LEN];
            to.write(&expected);
            pair.pass(sender, from.buffer(start, len), to.buffer(1001, len));
            expected[1001..][..len].copy_from_slice(&bytes[start..][..len]);
            assert!(to.read() == expected, "{len} bytes from {source:?} to {target:?}");
        }
    }
}

fn a_message_longer_than_the_bounce_buffer_goes_in_steps() {
    const LEN: usize = (70 << 20) + 5;
    let (_device, bytes) = (start(), pattern(2, LEN));
    let (from, to) = (Memory::holding(Pool, &bytes), Memory::new(Pool, LEN));
    Pair::new().pass(FOLLOWER, from.buffer(0, LEN), to.buffer(0, LEN));
    assert!(to.read() == bytes);
}

fn more_messages_than_claim_words_all_arrive() {
    const COUNT: usize = 2500;
    let (_device, mut pair, bytes) = (start(), Pair::new(), pattern(3, 8 * COUNT));
    for allocator in [Shareable, Pool] {
        let (from, to) = (Memory::holding(allocator, &bytes), Memory::new(allocator, bytes.len()));
        let start = |index| pair.start(LEADER, from.buffer(8 * index, 8), to.buffer(8 * index, 8));
        let ids: Vec<_> = (0..COUNT).map(start).collect();
        ids.into_iter().for_each(|id| pair.finish(id.unwrap()));
        assert!(to.read() == bytes, "{allocator:?}");
    }
}

fn descriptors_are_asked_for_a_few_at_a_time() {
    const LEN: usize = 100 * CHUNK;
    let (_device, mut pair) = (start(), Pair::new());
    let (from, to) = (Memory::new(Shareable, LEN), Memory::new(Private, LEN));
    cu!(cuMemsetD8_v2(from.address + LEN as u64 - 8, 7, 8));
    cu!(cuCtxSynchronize());
    let id = pair.start(FOLLOWER, from.buffer(0, LEN), to.buffer(0, LEN)).unwrap();
    pair.progress(LEADER);
    pair.deliver(LEADER);
    pair.progress(FOLLOWER);
    assert!((1..=64).contains(&pair.descriptors_from(FOLLOWER)));
    pair.finish(id);
    assert_eq!(to.read()[LEN - 8..], [7; 8]);
}

/// A message from the leader, which each end has mapped the other's buffer for. The follower's
/// invitation is on its way.
fn invited() -> (Memory, Memory, Pair, u64) {
    start();
    let (from, to) = (Memory::holding(Shareable, &[1; 8]), Memory::new(Shareable, 8));
    let mut pair = Pair::new();
    // The leader maps `to` by pulling from it, and the follower maps `from` likewise.
    let scratch = Memory::new(Pool, 8);
    pair.pass(FOLLOWER, to.buffer(0, 8), scratch.buffer(0, 8));
    pair.pass(LEADER, from.buffer(0, 8), scratch.buffer(0, 8));
    to.write(&[0; 8]);
    let id = pair.start(LEADER, from.buffer(0, 8), to.buffer(0, 8)).unwrap();
    pair.progress(FOLLOWER);
    (from, to, pair, id)
}

fn stays(memory: &Memory, value: u8, mut meanwhile: impl FnMut()) {
    for_a_while("nothing writes the buffer", || {
        meanwhile();
        memory.read() == [value; 8]
    });
}

fn one_way_traffic_is_copied_by_its_receiver() {
    let (from, to, mut pair, id) = invited();
    pair.finish(id);
    (0..300).for_each(|_| pair.pass(LEADER, from.buffer(0, 8), to.buffer(0, 8)));
    // An invitation would be claimed, and then wait for the leader, which never progresses.
    let id = pair.start(LEADER, from.buffer(0, 8), to.buffer(0, 8)).unwrap();
    let pulled = || {
        pair.progress(FOLLOWER);
        pair.deliver(FOLLOWER);
        pair.outcomes.remove(&id)
    };
    eventually("the follower copies", pulled).unwrap();
}

fn an_absent_leader_is_replaced_and_writes_nothing_later() {
    let (_from, to, mut pair, id) = invited();
    let alone = || {
        pair.progress(FOLLOWER);
        pair.outcomes.remove(&id)
    };
    eventually("the follower copies", alone).unwrap();
    assert_eq!(to.read(), [1; 8]);
    to.write(&[2; 8]);
    stays(&to, 2, || _ = pair.step());
}

fn a_leader_stopped_after_its_claim_is_waited_for() {
    let (_from, to, mut pair, _) = invited();
    pair.deliver(FOLLOWER);
    stays(&to, 0, || _ = pair.progress(FOLLOWER));
    assert!(pair.outcomes.is_empty());
    for_a_while("the close waits", || pair.ends[FOLLOWER].close().is_pending());
    eventually("the close is ready", || {
        pair.progress(LEADER);
        pair.ends[FOLLOWER].close().is_ready().then_some(())
    });
    assert_eq!(to.read(), [1; 8]);
}

fn closing_withdraws_an_invitation() {
    let (_from, to, mut pair, _) = invited();
    assert!(pair.ends[FOLLOWER].close().is_ready());
    pair.deliver(FOLLOWER);
    stays(&to, 0, || _ = pair.progress(LEADER));
}

fn a_pull_from_a_closed_sender_fails() {
    let (_from, _to, mut pair, id) = invited();
    assert!(pair.ends[LEADER].close().is_ready());
    let outcome = eventually("the fetch ends", || {
        pair.progress(FOLLOWER);
        pair.outcomes.remove(&id)
    });
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PeerLost);
}

fn a_receiver_that_is_out_of_descriptors_declines() {
    let (_device, mut pair) = (start(), Pair::new());
    let (memory, mut key, mut reports) = (Memory::new(Pool, 8), Vec::new(), Vec::new());
    let [sender, receiver] = &mut pair.ends;
    unsafe { sender.offer(1, memory.buffer(0, 4), &mut key, &mut reports) }.unwrap();
    for report in std::mem::take(&mut reports) {
        let Report::Notice(bytes, _lost) = report else { panic!("{report:?}") };
        receiver.notice(&bytes, None, &mut reports).unwrap();
    }
    let fetch = Fetch { id: 1, offer: 1, key: &key, offset: 0, to: memory.buffer(4, 4) };
    unsafe { receiver.fetch(fetch, &mut reports) };
    receiver.progress(Waker::noop(), &mut reports);
    assert!(matches!(reports[..], [Report::Declined(1, _)]), "{reports:?}");
}

/// How many chunks this process has mapped. Free memory would count other processes' too.
fn chunks() -> usize {
    let is_chunk = |&address: &u64| {
        let (mut name, mut size) =
            (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MAPPING_SIZE, 0usize);
        let mut result = (&raw mut size).cast();
        cu!(cuPointerGetAttributes(1, &mut name, &mut result, address));
        size == CHUNK
    };
    // The driver takes its addresses from ranges that it has closed to the processor.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps.lines().filter_map(|line| line.split_once(" ---p ")?.0.split_once('-'));
    let number = |text| u64::from_str_radix(text, 16).unwrap().next_multiple_of(CHUNK as u64);
    ranges
        .flat_map(|(start, end)| (number(start)..number(end)).step_by(CHUNK))
        .filter(is_chunk)
        .count()
}

fn mappings_are_kept_until_their_memory_is_freed_or_the_link_is_closed() {
    const LEN: usize = 5 * CHUNK;
    let (_device, mut pair, to) = (start(), Pair::new(), Memory::new(Private, LEN));
    let before = chunks();
    let [kept, freed] = [(); 2].map(|()| Memory::new(Shareable, LEN));
    for from in [&kept, &freed] {
        pair.pass(FOLLOWER, from.buffer(0, LEN), to.buffer(0, LEN));
    }
    std::thread::sleep(std::time::Duration::from_secs(2));
    pair.step();
    assert_eq!(chunks() - before, 20);
    drop(freed);
    eventually("its mappings end", || (pair.step(), chunks() - before == 10).1.then_some(()));
    assert!(pair.ends[LEADER].close().is_ready());
    assert_eq!(chunks() - before, 5);
}

fn the_initiator_alone_puts_and_gets_and_an_exposure_outlasts_its_copies() {
    let (_device, mut pair) = (start(), Pair::new());
    let [theirs, mine] = [1, 2].map(|value| Memory::holding(Shareable, &[value; 8]));
    let mut settings = ucs::Settings::default();
    settings.set("UCR_CLOSE_TIMEOUT", "1ms").unwrap();
    let ipc = ucr_cuda::CudaIpc::new(&settings).unwrap();
    let exposure = unsafe { ipc.expose(theirs.buffer(0, 8), true, true) }.unwrap();
    let first = pair.access(&*exposure, Action::Get, mine.buffer(0, 4));
    pair.finish(first);
    let put = pair.access(&*exposure, Action::Put, mine.buffer(0, 8));
    let ending = std::thread::spawn(move || drop(exposure));
    for_a_while("the exposure waits for the put", || !ending.is_finished());
    eventually("the put ends", || (pair.progress(LEADER), pair.outcomes.remove(&put)).1).unwrap();
    ending.join().unwrap();
    assert_eq!(theirs.read(), [1, 1, 1, 1, 2, 2, 2, 2]);
}

fn each_busy_peer_has_a_stream() {
    let (device, memory) = (start(), Memory::new(Shareable, 64));
    let streams = stand_in("only the stand-in counts streams");
    prepare(&*device);
    for at in 0..7 {
        Pair::new().pass(FOLLOWER, memory.buffer(0, 8), memory.buffer(8 + 8 * at, 8));
    }
    assert_eq!(unsafe { streams.read_volatile() }, 7);
}

fn bounce_buffers_do_not_grow_with_the_peers() {
    let (_device, memory) = (start(), Memory::holding(Pool, &pattern(1, 16)));
    let (from, to) = (memory.buffer(0, 8), memory.buffer(8, 8));
    let mut pairs = Vec::from_iter((0..8).map(|_| Pair::new()));
    pairs.iter_mut().for_each(|pair| pair.pass(FOLLOWER, from, to));
    let mut ninth = Pair::new();
    let id = ninth.start(FOLLOWER, from, to).unwrap();
    let outcome = eventually("the fetch ends", || (ninth.step(), ninth.outcomes.remove(&id)).1);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutOfResources);
    pairs.pop();
    ninth.pass(FOLLOWER, from, to);
    assert_eq!(memory.read(), pattern(1, 8).repeat(2));
}

/// Each crosses from one chunk to the next, and the last chunks are asked for first.
fn fetches_that_wait_for_different_descriptors_all_arrive() {
    const COUNT: usize = 80;
    let (_device, mut pair) = (start(), Pair::new());
    let (from, to) = (Memory::new(Shareable, (COUNT + 1) * CHUNK), Memory::new(Private, 8 * COUNT));
    let sources = Vec::from_iter((1..=COUNT).rev().map(|at| from.buffer(at * CHUNK - 4, 8)));
    for (index, source) in sources.iter().enumerate() {
        cu!(cuMemsetD8_v2(source.span.address as u64, 1 + index as u8, 8));
    }
    cu!(cuCtxSynchronize());
    let start = |(index, from)| pair.start(FOLLOWER, from, to.buffer(8 * index, 8)).unwrap();
    let ids = Vec::from_iter(sources.into_iter().enumerate().map(start));
    ids.into_iter().for_each(|id| pair.finish(id));
    assert!(to.read().into_iter().eq((1..=COUNT as u8).flat_map(|value| [value; 8])));
}
