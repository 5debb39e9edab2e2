//! Accesses that a key does not allow. Each fails at its initiator and leaves the memory untouched.

use ucp::ErrorKind::{self, AccessDenied};
use ucp::raw::AtomicOp::Add;
use ucp::raw::{Remote, RemoteKey, Rights};
use ucr_test::{Operation, POISON, Region, assert_same};

use crate::atomics::wide;
use crate::pair::{Pair, pattern};
use crate::setup::Setup;

crate::cases! {
    an_access_out_of_range_fails: Memory;
    an_access_without_the_right_fails: Memory;
    a_stale_key_fails: Protocols, Memory;
    an_altered_key_gains_nothing:;
    a_signal_is_withheld_when_its_put_fails: Protocols;
    deregistering_waits_for_transfers: Protocols, Memory;
}

const LEN: usize = 100_000;
const SIZES: [usize; 3] = [8, 20_000, LEN];

/// The failure of an operation, or of the flush that follows it. A second flush has nothing to report.
#[track_caller]
fn refusal(pair: &Pair, operation: Operation) -> Option<ErrorKind> {
    let failures = [pair.end(&operation), pair.end(&pair.near.flush())];
    pair.succeed(&pair.near.flush());
    failures[0].or(failures[1])
}

#[track_caller]
fn deny_reads(pair @ Pair { near, .. }: &Pair, key: &RemoteKey, remote: Remote, size: usize) {
    let get = near.get(key, remote, near.room(size));
    assert_eq!(pair.end(&get), Some(AccessDenied), "a get of {size} bytes");
    assert_same(&get.bytes(), &vec![POISON; size], "a refused get's buffer");
}

#[track_caller]
fn deny_writes(pair @ Pair { near, .. }: &Pair, key: &RemoteKey, remote: Remote, size: usize) {
    let put = near.put(key, remote, near.message(2, size));
    assert_eq!(refusal(pair, put), Some(AccessDenied), "a put of {size} bytes");
}

#[track_caller]
fn deny_atomics(pair @ Pair { near, .. }: &Pair, key: &RemoteKey, address: u64) {
    for room in [None, Some(near.room(8))] {
        assert_eq!(
            refusal(pair, near.atomic(key, address, wide(Add, 1), room)),
            Some(AccessDenied)
        );
    }
}

fn an_access_out_of_range_fails(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for region in far.regions(&pattern(1, LEN)) {
        let (key, start, end) = (region.key(), region.address(0), region.address(LEN));
        pair.succeed(&near.map(&key));
        for size in SIZES {
            let (half, len) = (size / 2, size as u64);
            let places = [start - 1, end - len + 1, end, 0, u64::MAX - 3].map(Remote::At);
            let scattered = [
                Remote::List(vec![(start, half), (end - 1, half)]),
                Remote::Strided { address: start, block: half, stride: LEN - half + 1 },
            ];
            for remote in places.into_iter().chain(scattered) {
                deny_writes(pair, &key, remote.clone(), size);
                deny_reads(pair, &key, remote, size);
            }
        }
        for address in [(start - 1) & !7, end & !7] {
            deny_atomics(pair, &key, address);
        }
        assert_same(&region.read(), &pattern(1, LEN), "the region");
    }
}

fn an_access_without_the_right_fails(setup: &Setup) {
    let pair @ Pair { far, .. } = &Pair::new(setup);
    for rights in [Rights::READ, Rights::WRITE, Rights::empty()] {
        for region in far.regions_with(&pattern(1, LEN), rights) {
            let (key, start) = (region.key(), Remote::At(region.address(0)));
            for size in SIZES {
                if !rights.contains(Rights::WRITE) {
                    deny_writes(pair, &key, start.clone(), size);
                }
                if !rights.contains(Rights::READ) {
                    deny_reads(pair, &key, start.clone(), size);
                }
            }
            deny_atomics(pair, &key, region.address(region.first_word()));
            assert_same(&region.read(), &pattern(1, LEN), "the region");
        }
    }
}

fn a_stale_key_fails(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let [mut registered, allocated] = far.regions(&pattern(1, LEN));
    let used = [registered.key(), allocated.key()];
    used.iter().for_each(|key| pair.succeed(&near.map(key)));
    let unused = [registered.key(), allocated.key()];
    registered.deregister();
    drop(allocated);
    // These are likely to get the places of the old ones, in the table and in memory.
    let successors = far.regions(&pattern(1, LEN));
    for key in used.iter().chain(&unused) {
        for size in SIZES {
            deny_writes(pair, key, Remote::At(key.address()), size);
            deny_reads(pair, key, Remote::At(key.address()), size);
        }
        deny_atomics(pair, key, key.address().next_multiple_of(8));
    }
    for region in successors.iter().chain([&registered]) {
        assert_same(&region.read(), &pattern(1, LEN), "a region");
    }
}

/// Every key that differs from the region's in one bit, and still unpacks.
fn alterations(region: &Region) -> impl Iterator<Item = RemoteKey> {
    let genuine = region.key().to_bytes();
    (0..genuine.len() * 8).filter_map(move |bit| {
        let mut bytes = genuine.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        RemoteKey::from_bytes(&bytes).ok()
    })
}

fn an_altered_key_gains_nothing(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let put = |key, address| refusal(pair, near.put(&key, Remote::At(address), near.message(2, 8)));
    for region in far.regions_with(&[1; 100], Rights::READ) {
        for key in alterations(&region) {
            assert!(put(key, region.address(0)).is_some(), "read-only memory was written");
        }
        assert_eq!(region.read(), [1; 100]);
    }
    for region in far.regions(&[1; 100]) {
        for key in alterations(&region) {
            assert!(put(key, region.address(96)).is_some(), "a put went beyond the end");
        }
        assert_eq!(region.read(), [1; 100]);
        // A key whose range and rights are genuine differs in what names it, or in its secret.
        let looks_genuine =
            |key: &RemoteKey| (key.address(), key.len()) == (region.address(0), 100);
        let secrets = alterations(&region).filter(looks_genuine);
        let refused = secrets.filter_map(|key| put(key, region.address(0))).count();
        assert!(refused >= 128, "only {refused} bits of a key are checked");
    }
}

fn a_signal_is_withheld_when_its_put_fails(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let [mut stale, good] = far.regions(&pattern(1, LEN));
    stale.deregister();
    for signal in far.regions(&[0; 16]) {
        let (key, word) = (signal.key(), signal.first_word());
        let put = |region: &Region, size| {
            let data = (&region.key(), Remote::At(region.address(0)), near.message(2, size));
            refusal(pair, near.put_with_signal(data, (&key, signal.address(word), wide(Add, 1))))
        };
        for (count, size) in (0..).zip(SIZES) {
            assert_eq!((put(&stale, size), signal.word(word)), (Some(AccessDenied), count));
            assert_eq!((put(&good, size), signal.word(word)), (None, count + 1));
        }
    }
    assert_same(&stale.read(), &pattern(1, LEN), "the stale region");
}

/// The initiator keeps going on a thread of its own while the target takes its memory back.
fn deregistering_waits_for_transfers(setup: &Setup) {
    const SIZE: usize = 600_000;
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for head_start in [0, 1, 2, 4, 8] {
        let mut region =
            Region::register(far.context(), far.kind, &vec![0; 2 * SIZE], Rights::all());
        let key = region.key();
        let put = near.put(&key, Remote::At(region.address(0)), near.message(1, SIZE));
        let get = near.get(&key, Remote::At(region.address(SIZE)), near.room(SIZE));
        for _ in 0..head_start {
            near.progress();
            far.progress();
        }
        std::thread::scope(|scope| {
            scope.spawn(|| (pair.end(&put), pair.end(&get), pair.end(&near.flush())));
            region.deregister();
            region.write(0, &vec![7; 2 * SIZE]);
        });
        assert_same(&region.read(), &vec![7; 2 * SIZE], "memory that was taken back");
        match get.failure() {
            None => assert_same(&get.bytes(), &vec![0; SIZE], "a get that was in time"),
            failure => assert_eq!(failure, Some(AccessDenied)),
        }
    }
}
