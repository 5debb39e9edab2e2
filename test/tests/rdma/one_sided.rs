//! Puts, gets and atomics that the adapters do by themselves.

use std::time::{Duration, Instant};

use ucp::ErrorKind;
use ucp::raw::{Atomic, AtomicOp, Remote, Width};
use ucr_test::{Operation, assert_same};

use crate::lab::{Lab, ONE_RAIL, counter, holding, pattern, rise, room};

crate::cases! {
    the_targets_processor_has_no_part_in_them,
    atomics_of_one_adapter_are_not_used_unasked,
    a_list_leaves_as_one_chain_on_each_rail,
    a_completed_put_outlives_its_worker,
    deregistered_memory_is_closed_to_the_adapter,
}

pub const ADAPTER_ATOMICS: (&str, &str) = ("UCR_IB_ADAPTER_ATOMICS", "y");
pub const ADD: Atomic = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 5, compare: 0 };

fn the_targets_processor_has_no_part_in_them() {
    let lab @ Lab { near, .. } = &Lab::new(&[ADAPTER_ATOMICS, ("UCR_SERVICE_THREAD", "n")]);
    let region = lab.region(300_016);
    let (key, word) = (region.key(), region.first_word());
    lab.succeed(&near.get(&key, Remote::At(region.address(0)), room(near, 1)));
    let alone = |operation: Operation| {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !operation.is_over() {
            assert!(Instant::now() < deadline, "an operation waits for its target");
            near.progress();
        }
        assert_eq!(operation.failure(), None);
        operation
    };
    for len in [1, 200, 8192, 8193, 300_000] {
        let (place, bytes) = (Remote::At(region.address(16)), pattern(1, len));
        alone(near.put(&key, place.clone(), holding(near, &bytes)));
        alone(near.flush());
        assert_same(&region.part(16, len), &bytes, "a put");
        assert_same(&alone(near.get(&key, place, room(near, len))).bytes(), &bytes, "a get");
    }
    let atomic = |atomic, old| alone(near.atomic(&key, region.address(word), atomic, old));
    atomic(ADD, None);
    alone(near.flush());
    assert_eq!(atomic(ADD, Some(room(near, 8))).fetched(), 5);
    for (compare, after) in [(9, 10), (10, 77)] {
        let swap = Atomic { op: AtomicOp::CompareSwap, operand: 77, compare, ..ADD };
        assert_eq!((atomic(swap, Some(room(near, 8))).fetched(), region.word(word)), (10, after));
    }
    assert_eq!(counter(near, "atomics"), 4);
}

/// Soft-RoCE, like most adapters, does not promise that its atomics are atomic with the processor's.
fn atomics_of_one_adapter_are_not_used_unasked() {
    let lab @ Lab { near, .. } = &Lab::new(&[ONE_RAIL]);
    let region = lab.region(16);
    let word = region.first_word();
    lab.succeed(&near.atomic(&region.key(), region.address(word), ADD, Some(room(near, 8))));
    assert_eq!((region.word(word), counter(near, "atomics")), (5, 0));
}

fn a_list_leaves_as_one_chain_on_each_rail() {
    const PIECES: usize = 40;
    for (rails, len) in [(1, 4096), (2, 10_000)] {
        let changes = [("UCX_MAX_RNDV_RAILS", &*rails.to_string()), ("UCX_RC_TIMEOUT", "8s")];
        let lab @ Lab { near, .. } = &Lab::new(&changes);
        let (region, bytes) = (lab.region(2 * PIECES * len), pattern(1, PIECES * len));
        let (key, offsets) = (region.key(), (0..PIECES).rev().map(|it| 2 * it * len));
        let list = Remote::List(offsets.clone().map(|it| (region.address(it), len)).collect());
        lab.succeed(&near.get(&key, list.clone(), room(near, bytes.len())));
        let put = || {
            let operations = [near.put(&key, list.clone(), holding(near, &bytes)), near.flush()];
            operations.iter().for_each(|it| lab.succeed(it));
        };
        // Each chain of writes is followed by its read back.
        let names = ["writes", "read_backs", "doorbells", "inline_sends"];
        let [writes, read_backs, doorbells, messages] = rise(near, names, put);
        assert_eq!([writes, read_backs, doorbells - messages], [PIECES as u64, rails, 2 * rails]);
        assert_same(
            &Vec::from_iter(offsets.flat_map(|it| region.part(it, len))),
            &bytes,
            "the puts",
        );
        let get = || {
            let get = near.get(&key, list.clone(), room(near, bytes.len()));
            lab.succeed(&get);
            assert_same(&get.bytes(), &bytes, "the gets");
        };
        let [reads, doorbells, messages] = rise(near, ["reads", "doorbells", "inline_sends"], get);
        assert_eq!([reads, doorbells - messages], [PIECES as u64, rails]);
    }
}

fn a_completed_put_outlives_its_worker() {
    let lab = Lab::new(&[ONE_RAIL]);
    let (region, bytes) = (lab.region(100 * 8000), pattern(1, 100 * 8000));
    let (key, near) = (region.key(), &lab.near);
    lab.succeed(&near.get(&key, Remote::At(region.address(0)), room(near, 1)));
    for (index, part) in bytes.chunks(8000).enumerate() {
        let put = near.put(&key, Remote::At(region.address(index * 8000)), holding(near, part));
        assert!(put.is_over());
    }
    drop(lab.near);
    assert_same(&region.read(), &bytes, "the region");
}

fn deregistered_memory_is_closed_to_the_adapter() {
    let lab @ Lab { near, .. } = &Lab::new(&[ONE_RAIL]);
    let (mut stale, good) = (lab.region(20_000), lab.region(20_000));
    let keys = [stale.key(), good.key()];
    let put = |which: usize, seed| {
        let (key, bytes) = (&keys[which], holding(near, &pattern(seed, 20_000)));
        let operations = [near.put(key, Remote::At(key.address()), bytes), near.flush()];
        lab.until("a put ends", || operations.iter().all(Operation::is_over));
        operations[1].failure()
    };
    assert_eq!((put(0, 1), put(1, 1)), (None, None));
    stale.deregister();
    assert_eq!(
        rise(near, ["writes"], || assert_eq!(put(0, 2), Some(ErrorKind::AccessDenied))),
        [1]
    );
    assert_same(&stale.read(), &pattern(1, 20_000), "deregistered memory");
    lab.until("the adapter is used again", || {
        rise(near, ["writes"], || assert_eq!(put(1, 3), None)) == [1]
    });
    assert_same(&good.read(), &pattern(3, 20_000), "the other region");
}
