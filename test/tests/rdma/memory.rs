//! The registration cache, against an application that changes its memory without saying so.

use std::ptr::null_mut;

use ucp::raw::{Registration, Rights};
use ucr_test::{Endpoint, assert_same};

use crate::lab::{Lab, NO_COPYING, ONE_RAIL, WRITES, count, counter, pattern, rise};
use crate::resources::objects;

crate::cases! {
    a_buffer_is_registered_once,
    new_pages_at_an_old_address_are_noticed,
    threads_that_swap_addresses_get_their_own_bytes,
    unmapped_memory_is_unpinned_unasked,
    the_cache_keeps_to_its_cap,
    without_a_cache_each_transfer_registers,
    without_a_cache_only_registered_memory_is_worth_reading,
    a_truncated_file_is_not_served_from_the_cache,
    a_mapping_that_was_sent_in_part_can_still_be_moved,
    registered_memory_of_any_sort_stays_pinned_until_it_is_deregistered,
    registered_memory_that_is_replaced_all_the_same_is_noticed,
    read_only_memory_is_sent_in_place,
    a_fork_leaves_both_sides_their_memory,
    a_buffer_is_closed_to_the_peer_soon_after_its_send,
}

const LEN: usize = 128 << 10;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// A mapping of `LEN` bytes.
struct Pages(*mut libc::c_void);

impl Pages {
    fn new() -> Self {
        Self::map(null_mut(), PRIVATE, -1)
    }

    fn map(address: *mut libc::c_void, flags: i32, file: i32) -> Self {
        // SAFETY: callers name a fixed address only if they own it.
        let address = unsafe { libc::mmap(address, LEN, READ_WRITE, flags, file, 0) };
        assert_ne!(address, libc::MAP_FAILED);
        Self(address)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, and that long.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast(), LEN) }
    }

    /// The result must be dropped first.
    fn register(&self, side: &Endpoint) -> Registration {
        let span = ucp::Span::new(self.0.cast::<u8>(), LEN);
        // SAFETY: peers get no rights, and the range stays mapped.
        unsafe { side.worker.context().register_span(span, Rights::empty()) }.unwrap()
    }

    /// Puts other pages at the same address, in the way with this number.
    fn replace(&mut self, way: usize) {
        // SAFETY: the mapping is ours, nothing borrows it, and each way leaves it mapped.
        unsafe {
            match way % 4 {
                0 => {
                    assert_eq!(libc::munmap(self.0, LEN), 0);
                    std::mem::forget(Self::map(self.0, PRIVATE | libc::MAP_FIXED_NOREPLACE, -1));
                }
                1 => std::mem::forget(Self::map(self.0, PRIVATE | libc::MAP_FIXED, -1)),
                2 => assert_eq!(libc::madvise(self.0.add(8192), 4096, libc::MADV_DONTNEED), 0),
                _ => {
                    let other = std::mem::ManuallyDrop::new(Self::new());
                    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                    assert_eq!(libc::mremap(other.0, LEN, LEN, flags, self.0), self.0);
                }
            }
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.0, LEN) };
    }
}

/// Sends the bytes called `seed` from one mapping to the other.
#[track_caller]
fn pass(lab: &Lab, seed: usize, from: &mut Pages, to: &mut Pages) {
    let bytes = pattern(seed as u64, LEN);
    from.bytes().copy_from_slice(&bytes);
    lab.near.transfer(from.bytes(), &lab.far, to.bytes());
    assert_same(to.bytes(), &bytes, format_args!("message {seed}"));
}

fn a_buffer_is_registered_once() {
    let (lab, mut from, mut to) = (Lab::new(&[ONE_RAIL]), Pages::new(), Pages::new());
    pass(&lab, 0, &mut from, &mut to);
    for side in [&lab.near, &lab.far] {
        let again = || (1..=5).for_each(|seed| pass(&lab, seed, &mut from, &mut to));
        assert_eq!(rise(side, ["registrations", "cache_hits"], again), [0, 5]);
    }
}

fn new_pages_at_an_old_address_are_noticed() {
    for changes in [&[][..], &[WRITES]] {
        let (lab, mut from, mut to) = (Lab::new(changes), Pages::new(), Pages::new());
        for round in 0..count(8, 64) {
            pass(&lab, 2 * round, &mut from, &mut to);
            pass(&lab, 2 * round + 1, &mut from, &mut to);
            (if round / 4 % 2 == 0 { &mut from } else { &mut to }).replace(round);
        }
        assert!(counter(&lab.near, "cache_hits") > 0 && counter(&lab.far, "cache_hits") > 0);
    }
}

/// The kernel hands one thread the address that the other has just unmapped, and they share a cache.
fn threads_that_swap_addresses_get_their_own_bytes() {
    let first = Lab::new(&[ONE_RAIL]);
    let [near, far] = [&first.near, &first.far].map(|it| it.worker.context().worker().unwrap());
    let second = Lab::between(&near, &far);
    let race = |lab: &Lab, parity: usize| -> Vec<usize> {
        let round = |round| {
            let (mut from, mut to) = (Pages::new(), Pages::new());
            pass(lab, 2 * round + parity, &mut from, &mut to);
            from.0.addr()
        };
        (0..count(60, 1000)).map(round).collect()
    };
    let (mine, theirs) = std::thread::scope(|scope| {
        let other = scope.spawn(|| race(&second, 1));
        (race(&first, 0), other.join().unwrap())
    });
    let addresses: std::collections::HashSet<_> = mine.iter().chain(&theirs).collect();
    assert!(addresses.len() < mine.len(), "too few addresses were used again to show anything");
}

fn unmapped_memory_is_unpinned_unasked() {
    let (lab, mut from, mut to) = (Lab::new(&[]), Pages::new(), Pages::new());
    pass(&lab, 0, &mut from, &mut to);
    assert_eq!(counter(&lab.far, "cached_bytes"), LEN as u64);
    drop(to);
    lab.until("the cache is empty", || counter(&lab.far, "cached_bytes") == 0);
}

fn the_cache_keeps_to_its_cap() {
    let (lab, mut from) = (Lab::new(&[("UCR_IB_CACHE", "300k")]), Pages::new());
    for (seed, to) in [(); 5].map(|()| Pages::new()).iter_mut().enumerate() {
        pass(&lab, seed, &mut from, to);
        assert_eq!(counter(&lab.far, "cached_bytes"), (LEN * (seed + 1).min(2)) as u64);
    }
}

fn without_a_cache_each_transfer_registers() {
    let lab = Lab::new(&[ONE_RAIL, ("UCR_IB_CACHE", "0"), NO_COPYING]);
    let (mut from, mut to) = (Pages::new(), Pages::new());
    let thrice = || (0..3).for_each(|seed| pass(&lab, seed, &mut from, &mut to));
    assert_eq!(rise(&lab.far, ["registrations", "reads", "cache_hits"], thrice), [3, 3, 0]);
}

fn without_a_cache_only_registered_memory_is_worth_reading() {
    let lab = Lab::new(&[ONE_RAIL, ("UCR_IB_CACHE", "0")]);
    let (mut from, mut to) = (Pages::new(), Pages::new());
    let reads =
        |seed, from: &mut _, to: &mut _| rise(&lab.far, ["reads"], || pass(&lab, seed, from, to));
    assert_eq!((reads(0, &mut from, &mut to), counter(&lab.near, "grants")), ([0], 0));
    let _source = from.register(&lab.near);
    assert_eq!(reads(1, &mut from, &mut to), [0]);
    let _destination = to.register(&lab.far);
    assert_eq!(reads(2, &mut from, &mut to), [1]);
}

fn a_truncated_file_is_not_served_from_the_cache() {
    use std::os::fd::{AsRawFd, FromRawFd};
    // SAFETY: the name ends in a zero, and the descriptor is new.
    let file = unsafe { std::fs::File::from_raw_fd(libc::memfd_create(c"test".as_ptr(), 0)) };
    let (lab, mut to) = (Lab::new(&[]), Pages::new());
    let mut from = Pages::map(null_mut(), libc::MAP_SHARED, file.as_raw_fd());
    for seed in 0..3 {
        file.set_len(0).and_then(|()| file.set_len(LEN as u64)).unwrap();
        pass(&lab, seed, &mut from, &mut to);
    }
}

fn a_mapping_that_was_sent_in_part_can_still_be_moved() {
    let (lab, mut from, mut to) = (Lab::new(&[ONE_RAIL]), Pages::new(), Pages::new());
    let middle = 8192..LEN - 8192;
    lab.near.transfer(&from.bytes()[middle.clone()], &lab.far, &mut to.bytes()[middle.clone()]);
    assert_eq!(counter(&lab.far, "cached_bytes"), middle.len() as u64);
    for pages in [&mut from, &mut to] {
        // SAFETY: the mapping is ours, and ends up as long as it was.
        unsafe {
            pages.0 = libc::mremap(pages.0, LEN, 64 * LEN, libc::MREMAP_MAYMOVE);
            assert_ne!(pages.0, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
            assert_eq!(libc::mremap(pages.0, 64 * LEN, LEN, 0), pages.0);
        }
    }
    pass(&lab, 1, &mut from, &mut to);
}

fn registered_memory_of_any_sort_stays_pinned_until_it_is_deregistered() {
    let shared = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    for (flags, cache) in [(shared, "4g"), (PRIVATE, "0")] {
        let lab = Lab::new(&[ONE_RAIL, ("UCR_IB_CACHE", cache), NO_COPYING]);
        let [mut from, mut to] = [(); 2].map(|()| Pages::map(null_mut(), flags, -1));
        pass(&lab, 0, &mut from, &mut to);
        let regions = || [0, 1].map(|device| objects(device, "mr"));
        let (before, registrations) =
            (regions(), [from.register(&lab.near), to.register(&lab.far)]);
        assert_eq!(regions(), before, "it was pinned before any use");
        lab.near.transfer(&from.bytes()[LEN / 2..], &lab.far, &mut to.bytes()[..LEN / 2]);
        for side in [&lab.near, &lab.far] {
            let again = || (1..=3).for_each(|seed| pass(&lab, seed, &mut from, &mut to));
            assert_eq!(rise(side, ["registrations", "cache_hits"], again), [0, 3]);
        }
        drop(registrations);
        lab.until("the memory is unpinned", || regions() == before);
    }
}

fn registered_memory_that_is_replaced_all_the_same_is_noticed() {
    let (lab, mut from, mut to) = (Lab::new(&[ONE_RAIL]), Pages::new(), Pages::new());
    for way in 0..4 {
        let _registrations = [from.register(&lab.near), to.register(&lab.far)];
        pass(&lab, 2 * way, &mut from, &mut to);
        [&mut from, &mut to].into_iter().for_each(|pages| pages.replace(way));
        pass(&lab, 2 * way + 1, &mut from, &mut to);
    }
}

fn read_only_memory_is_sent_in_place() {
    let (lab, mut from, mut to) = (Lab::new(&[ONE_RAIL]), Pages::new(), Pages::new());
    from.bytes().copy_from_slice(&pattern(1, LEN));
    // SAFETY: the mapping is ours, and is only read from here on.
    assert_eq!(unsafe { libc::mprotect(from.0, LEN, libc::PROT_READ) }, 0);
    let send = || _ = lab.near.transfer(from.bytes(), &lab.far, to.bytes());
    assert_eq!(rise(&lab.far, ["reads"], send), [1]);
    assert_same(to.bytes(), &pattern(1, LEN), "the message");
}

/// The parent's first writes after a fork would move it to new pages, were they not pinned.
fn a_fork_leaves_both_sides_their_memory() {
    let (lab, mut from, mut to) = (Lab::new(&[]), Pages::new(), Pages::new());
    pass(&lab, 0, &mut from, &mut to);
    let (before, (reader, writer)) = (pattern(0, LEN), std::io::pipe().unwrap());
    // SAFETY: the child only waits, compares memory and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(writer);
        let _ = std::io::Read::read(&mut &reader, &mut [0]);
        // SAFETY: the call has no precondition.
        unsafe { libc::_exit((from.bytes() != before || to.bytes() != before).into()) };
    }
    assert_eq!(rise(&lab.far, ["cache_hits"], || pass(&lab, 1, &mut from, &mut to)), [1]);
    drop(writer);
    let mut status = -1;
    // SAFETY: the child is ours.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

fn a_buffer_is_closed_to_the_peer_soon_after_its_send() {
    for (linger, open) in [("0", 0), ("2s", 1)] {
        let lab = Lab::new(&[("UCR_IB_LINGER", linger)]);
        let (mut from, mut to) = (Pages::new(), Pages::new());
        pass(&lab, 0, &mut from, &mut to);
        let grants = || counter(&lab.near, "grants") - counter(&lab.near, "revocations");
        assert_eq!((counter(&lab.near, "grants"), grants()), (1, open));
        lab.until("the grant has ended", || grants() == 0);
    }
}
