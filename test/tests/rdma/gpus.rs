//! GPU memory that the adapters reach themselves, through the stand-in driver's dma-bufs.

use std::time::{Duration, Instant};

use ucp::raw::{Data, Remote, Rights};
use ucp::{MemoryKind::Cuda, Span};
use ucr_test::{Buffer, Endpoint, Layout, Region, assert_same, exactly};

use crate::lab::{Lab, ONE_RAIL, counter, pattern, rise};
use crate::one_sided::ADD;
use crate::resources::objects;

crate::cases! {
    the_blocks_of_a_registered_pool_are_read_with_no_further_registration,
    a_put_needs_nothing_of_its_target_and_is_read_back_from_the_gpu,
    a_signal_behind_a_put_waits_for_the_read_back,
    an_allocation_is_registered_once_and_until_it_is_freed,
}

fn lab(service_thread: &str) -> Lab {
    Lab::new(&[ONE_RAIL, ("UCX_RC_TIMEOUT", "8s"), ("UCR_SERVICE_THREAD", service_thread)])
}

fn pool(side: &Endpoint, bytes: &[u8]) -> Region {
    Region::register(side.worker.context(), Cuda, bytes, Rights::all())
}

fn on_gpu(side: &Endpoint, bytes: &[u8]) -> Buffer {
    Buffer::new(side.worker.context(), Cuda, Layout::Contiguous, bytes)
}

fn the_blocks_of_a_registered_pool_are_read_with_no_further_registration() {
    const BLOCKS: usize = 4000;
    const BLOCK: usize = 256;
    let (lab @ Lab { near, far }, bytes) = (&lab("y"), pattern(1, BLOCKS * BLOCK));
    let (theirs, ours) = (pool(far, &bytes), pool(near, &vec![0; bytes.len()]));
    let key = theirs.key();
    let read = |blocks: std::ops::Range<usize>| {
        // In rising order, neighbours would be merged into one read.
        for offset in blocks.rev().map(|block| block * BLOCK) {
            let to = Data::contiguous(Span::new(ours.address(offset) as *const u8, BLOCK));
            // SAFETY: the pool outlives the flush.
            _ = unsafe {
                near.enter().get(near.peer, &key, Remote::At(theirs.address(offset)), to, || None)
            };
        }
        lab.succeed(&near.flush());
    };
    read(0..1);
    let at_the_target = counter(far, "registrations");
    assert_eq!(rise(near, ["registrations", "reads"], || read(0..BLOCKS)), [0, BLOCKS as u64]);
    assert_eq!(counter(far, "registrations"), at_the_target);
    assert_same(&ours.read(), &bytes, "the pool");
}

fn a_put_needs_nothing_of_its_target_and_is_read_back_from_the_gpu() {
    let (lab @ Lab { near, far }, bytes) = (&lab("n"), pattern(1, 100_000));
    let region = pool(far, &vec![0; bytes.len()]);
    let (key, place) = (region.key(), Remote::At(region.address(0)));
    lab.succeed(&near.get(&key, place.clone(), on_gpu(near, &[0])));
    let put = || {
        let operations = [near.put(&key, place.clone(), on_gpu(near, &bytes)), near.flush()];
        let deadline = Instant::now() + Duration::from_secs(60);
        while !operations.iter().all(|it| it.is_over()) {
            assert!(Instant::now() < deadline, "a put waits for its target");
            near.progress();
        }
    };
    assert_eq!(rise(near, ["writes", "read_backs"], put), [1, 1]);
    assert_same(&region.read(), &bytes, "the region");
    assert_eq!(crate::quirks::last_read(), region.address(0));
}

fn a_signal_behind_a_put_waits_for_the_read_back() {
    let (lab @ Lab { near, far }, bytes) = (&lab("y"), pattern(1, 100_000));
    let (data, flag) = (pool(far, &vec![0; bytes.len()]), lab.region(16));
    let put = near.put_with_signal(
        (&data.key(), Remote::At(data.address(0)), on_gpu(near, &bytes)),
        (&flag.key(), flag.address(flag.first_word()), ADD),
    );
    lab.until("the signal comes", || flag.word(flag.first_word()) == ADD.operand);
    assert_eq!(
        ["writes", "read_backs", "separate_immediates"].map(|it| counter(near, it)),
        [1, 1, 0]
    );
    assert_same(&data.read(), &bytes, "the data behind the signal");
    lab.succeed(&put);
}

/// The stand-in gives the second round's allocations the first's addresses.
fn an_allocation_is_registered_once_and_until_it_is_freed() {
    const PART: usize = 20_000;
    let lab @ Lab { near, far } = &lab("y");
    lab.pass(100);
    for seed in 0..2 {
        let (device, bytes) = (near.worker.context().device().unwrap(), pattern(seed, 5 * PART));
        let [from, to] = [(); 2].map(|()| device.allocate(Cuda, bytes.len()).unwrap());
        // SAFETY: both spans outlive the copy.
        let copy =
            |from, to| unsafe { device.copy(&[uct::Piece { from, to }]) }.unwrap().wait().unwrap();
        copy(bytes[..].into(), from.span());
        let pass = |index: usize| {
            let [from, to] =
                [&from, &to].map(|it| Data::contiguous(it.span().skip(index * PART).take(PART)));
            let reads = counter(far, "bytes/rxe1:1/0");
            // SAFETY: the allocations outlive the read.
            unsafe {
                _ = far.enter().receive(exactly(1), to, || None);
                _ = near.enter().send(near.peer, 1, from, false, || None);
            }
            lab.until("the part is read", || counter(far, "bytes/rxe1:1/0") == reads + PART as u64);
            lab.succeed(&near.flush());
        };
        let registrations = || [near, far].map(|side| counter(side, "registrations"));
        let ((), before, regions) = (pass(3), registrations(), objects(1, "mr"));
        [0, 4, 1, 2].into_iter().for_each(pass);
        assert_eq!(registrations(), before);
        let mut received = vec![0; bytes.len()];
        copy(to.span(), received.as_mut_slice().into());
        assert_same(&received, &bytes, "the allocation");
        drop((from, to));
        if seed == 1 {
            lab.until("the allocation is unpinned", || objects(1, "mr") < regions);
        }
    }
}
