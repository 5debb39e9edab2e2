//! Atomics, and one-sided operations on a target that is busy elsewhere.

use std::time::{Duration, Instant};

use ucp::ErrorKind;
use ucp::raw::AtomicOp::{self, Add, And, CompareSwap, Or, Swap, Xor};
use ucp::raw::{Atomic, Remote, Width};
use ucr_test::{POISON, Random, Region, assert_same};

use crate::pair::{LONG, Pair, pattern};
use crate::setup::{Setup, Transport};

crate::cases! {
    each_atomic_does_what_it_says: Memory;
    a_misaligned_word_is_refused:;
    one_word_stays_atomic_across_transports: Once, Memory;
    the_target_need_not_call_in: Others, Addressed, Memory;
    a_sleeping_target_answers_within_ten_milliseconds: Others, Addressed, Full;
}

pub fn wide(op: AtomicOp, operand: u64) -> Atomic {
    Atomic { op, width: Width::U64, operand, compare: 0 }
}

fn result(Atomic { op, operand, compare, width }: Atomic, old: u64) -> u64 {
    let mask = u64::MAX >> (64 - 8 * width as u32);
    mask & match op {
        Add => old.wrapping_add(operand),
        And => old & operand,
        Or => old | operand,
        Xor => old ^ operand,
        Swap => operand,
        CompareSwap if old == compare & mask => operand,
        CompareSwap => old,
    }
}

fn each_atomic_does_what_it_says(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let mut random = Random::new(1);
    for region in far.regions(&[POISON; 40]) {
        for (width, skip) in [(Width::U64, 8), (Width::U32, 8), (Width::U32, 12)] {
            let (key, offset, len) = (region.key(), region.first_word() + skip, width as usize);
            for op in [Add, And, Or, Xor, Swap, CompareSwap] {
                for (fetches, is_equal) in
                    [(true, true), (true, false), (false, true), (false, false)]
                {
                    // The top bit of both makes an addition carry out of the word.
                    let [word, operand] = [(); 2].map(|()| random.word() | 1 << (8 * len - 1));
                    let old = word & u64::MAX >> (64 - 8 * len);
                    let atomic =
                        Atomic { op, width, operand, compare: word ^ u64::from(!is_equal) };
                    region.write(offset, &old.to_le_bytes()[..len]);
                    let mut image = region.read();
                    image[offset..][..len]
                        .copy_from_slice(&result(atomic, old).to_le_bytes()[..len]);
                    let room = fetches.then(|| near.room(len));
                    let operation = near.atomic(&key, region.address(offset), atomic, room);
                    pair.succeed(&operation);
                    if fetches {
                        assert_eq!(operation.fetched(), old, "{atomic:x?}");
                    } else {
                        pair.succeed(&near.flush());
                    }
                    assert_eq!(region.read(), image, "{atomic:x?}");
                }
            }
        }
    }
}

fn a_misaligned_word_is_refused(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&[POISON; 40]) {
        let key = region.key();
        pair.succeed(&near.map(&key));
        for (width, skip, room) in [(Width::U64, 4, 8), (Width::U32, 2, 4), (Width::U64, 0, 4)] {
            let (address, atomic) = (region.address(region.first_word() + skip), wide(Add, 1));
            let refused =
                near.atomic(&key, address, Atomic { width, ..atomic }, Some(near.room(room)));
            assert_eq!(pair.end(&refused), Some(ErrorKind::InvalidInput));
        }
        pair.succeed(&near.flush());
        assert_eq!(region.read(), [POISON; 40]);
    }
}

/// Each initiator has a thread. If no addition is lost or doubled, each old value is seen once.
fn one_word_stays_atomic_across_transports(setup: &Setup) {
    let rounds = match (ucr_test::is_full(), setup.has_device()) {
        (true, false) => 20_000,
        (true, true) | (false, false) => 500,
        (false, true) => 20,
    };
    let own = Pair::new(&setup.over(Transport::Myself));
    let others = [Transport::SharedMemory, Transport::Tcp, Transport::Wire];
    let others =
        others.map(|transport| Pair::towards(&setup.over(transport), &own.far.worker, &[]));
    for region in own.far.regions(&[0; 24]) {
        let offset = region.first_word();
        let add = |pair @ Pair { near, .. }: &Pair| -> Vec<u64> {
            let key = region.key();
            let start =
                |_| near.atomic(&key, region.address(offset), wide(Add, 1), Some(near.room(8)));
            let batch = |_| {
                let additions: Vec<_> = (0..4).map(start).collect();
                additions.iter().for_each(|addition| pair.succeed(addition));
                additions.into_iter().map(|addition| addition.fetched())
            };
            (0..rounds / 4).flat_map(batch).collect()
        };
        let mut seen: Vec<_> = std::thread::scope(|scope| {
            let threads = others.each_ref().map(|pair| scope.spawn(|| add(pair)));
            let theirs = threads.into_iter().flat_map(|thread| thread.join().unwrap());
            add(&own).into_iter().chain(theirs).collect()
        });
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..4 * rounds));
        assert_eq!(region.word(offset), 4 * rounds);
    }
}

/// The target leaves the library, first before it has ever polled and then straight after polling.
fn the_target_need_not_call_in(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&vec![0; LONG + 32]) {
        let (key, offset) = (region.key(), region.first_word());
        add_under_lock(pair, &region, 0);
        assert_eq!(region.word(offset + 8), 5);
        near.complete(&near.put(&key, Remote::At(region.address(32)), near.message(1, LONG)));
        near.complete(&near.flush());
        let get = near.get(&key, Remote::At(region.address(32)), near.room(LONG));
        near.complete(&get);
        assert_same(&get.bytes(), &pattern(1, LONG), "what was put");
        pair.round_trip();
    }
}

/// Takes the lock in the region's first word, adds 5 to the second, which holds `count`, and unlocks.
fn add_under_lock(Pair { near, .. }: &Pair, region: &Region, count: u64) {
    let (key, lock) = (region.key(), region.address(region.first_word()));
    for (address, atomic, old) in
        [(lock, wide(CompareSwap, 1), 0), (lock + 8, wide(Add, 5), count), (lock, wide(Swap, 0), 1)]
    {
        let operation = near.atomic(&key, address, atomic, Some(near.room(8)));
        near.complete(&operation);
        assert_eq!(operation.fetched(), old);
    }
}

/// The target has just polled, or has been away for a while. The median allows for a busy machine.
fn a_sleeping_target_answers_within_ten_milliseconds(setup: &Setup) {
    let pair = &Pair::new(setup);
    for (region, away) in [0, 0, 100, 100].into_iter().enumerate().map(|(sort, away)| {
        (pair.far.regions(&[0; 32]).into_iter().nth(sort % 2).unwrap(), Duration::from_millis(away))
    }) {
        let time = |round| {
            pair.round_trip();
            (0..1000).for_each(|_| _ = pair.far.progress());
            std::thread::sleep(away);
            let start = Instant::now();
            add_under_lock(pair, &region, 5 * round as u64);
            start.elapsed()
        };
        let mut times = Vec::from_iter((0..11).map(time));
        times.sort_unstable();
        eprintln!("{setup}, {away:?} away: median {:.1?}, slowest {:.1?}", times[5], times[10]);
        assert!(times[5] < Duration::from_millis(10));
    }
}
