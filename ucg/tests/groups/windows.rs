//! Windows: who maps whom, and their lifetimes.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ucg::ErrorKind::*;
use ucg::MemoryKind::{Cuda, Host};
use ucg::{Group, Requirements, Window};

use crate::ranks::*;

crate::cases! {
    once: the_barrier_orders_loads_and_stores, a_rank_that_maps_nothing_is_mapped_by_nobody,
        a_mapping_outlives_its_owner, slots_run_out_and_come_back, handles_keep_to_their_side_on_gpus;
    each: a_window_is_zeroed_and_knows_its_peers, any_order_of_teardown_delivers_the_last_put;
}

fn word(window: &Window, peer: usize) -> Option<&AtomicU64> {
    // SAFETY: a host window's mappings are aligned and live as long as it does.
    window.peer(peer).unwrap().map(|span| unsafe { AtomicU64::from_ptr(span.address.cast()) })
}

fn a_window_is_zeroed_and_knows_its_peers(setup: Setup) {
    setup.run(3, |group| {
        for size in [1, 4097, (2 << 20) + 1] {
            let window = group.window(size, setup.kind).unwrap();
            assert!(read(&window, 0, size) == vec![0; size]);
            window.memory().write(0, vec![0xffu8; size]).unwrap();
            for peer in 0..3 {
                let reached =
                    window.peer(peer).unwrap().map(|span| (span.address.addr() % 4096, span.len));
                assert_eq!(
                    reached,
                    (setup.is_mapped() || peer == group.rank()).then_some((0, size))
                );
            }
            fails(window.peer(3), InvalidInput, "has no rank 3");
        }
    });
}

fn the_barrier_orders_loads_and_stores() {
    run(&[&[][..]; 3], |group| {
        let (window, communicator) = (group.window(8, Host).unwrap(), communicator(&group));
        for round in 1..=300 {
            word(&window, group.rank()).unwrap().store(round * 3 + group.rank() as u64, Relaxed);
            communicator.barrier(0).unwrap();
            (0..3).for_each(|peer| {
                assert_eq!(word(&window, peer).unwrap().load(Relaxed), round * 3 + peer as u64)
            });
            communicator.barrier(0).unwrap();
        }
    });
}

fn a_rank_that_maps_nothing_is_mapped_by_nobody() {
    run(&[&[], &[("UCR_WINDOW_MAPPING", "n")], &[]], |group| {
        let (window, communicator) = (group.window(8, Host).unwrap(), communicator(&group));
        let is_apart = group.rank() == 1;
        assert_eq!(
            [0, 1, 2].map(|peer| word(&window, peer).is_some()),
            [!is_apart, is_apart, !is_apart]
        );
        // The barrier is among those that map each other, so these counts need not match.
        (0..if is_apart { 1 } else { 3 }).for_each(|_| communicator.barrier(0).unwrap());
        group.barrier().unwrap();
    });
}

fn a_mapping_outlives_its_owner() {
    let gone = Barrier::new(2);
    run(&[&[][..]; 2], |group| {
        let window = group.window(8, Host).unwrap();
        word(&window, group.rank()).unwrap().store(7, Relaxed);
        let window = (group.rank() == 0).then_some(window);
        drop(group);
        gone.wait();
        window.inspect(|window| assert_eq!(word(window, 1).unwrap().load(Relaxed), 7));
    });
}

fn any_order_of_teardown_delivers_the_last_put(setup: Setup) {
    const SIZE: usize = 300_000;
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        setup.run(2, |group| {
            let (window, communicator) =
                (group.window(SIZE, setup.kind).unwrap(), communicator(&group));
            let channel = communicator.channel(1 - group.rank(), 0).unwrap();
            if group.rank() == order[0] % 2 {
                window.memory().write(0, vec![5u8; SIZE]).unwrap();
                channel.put_with_signal((&window, 0), (&window, 0), SIZE).unwrap();
            } else {
                channel.wait().unwrap();
                assert!(read(&window, 0, SIZE) == vec![5; SIZE]);
            }
            let mut parts: [Option<Box<dyn Send>>; 3] =
                [Some(Box::new(group)), Some(Box::new(window)), Some(Box::new(communicator))];
            order.into_iter().for_each(|index| parts[index] = None);
        });
    }
}

fn slots_run_out_and_come_back() {
    run(&[&[("UCR_WINDOW_MAPPING", "n")][..]; 2], |group| {
        let mut windows: Vec<_> = (0..1024).map(|_| group.window(1, Host).unwrap()).collect();
        for rank in 0..2 {
            fails(group.window(1, Host), OutOfResources, "at most 1024 windows");
            windows.truncate(if group.rank() == rank { 1023 } else { 1024 });
        }
        group.window(1, Host).unwrap();
    });
}

fn handles_keep_to_their_side_on_gpus() {
    let group = Group::threads(&context(&[]), 1).unwrap().remove(0);
    let (for_kernels, for_host) =
        (group.device_communicator(&Requirements::default()).unwrap(), communicator(&group));
    for_kernels.on_device().unwrap();
    group.window(8, Cuda).unwrap().on_device().unwrap();
    fails(for_host.on_device(), InvalidUsage, "only a device communicator");
    fails(group.window(8, Host).unwrap().on_device(), InvalidUsage, "only windows in GPU memory");
    fails(for_kernels.barrier(0), InvalidUsage, "is for kernels");
    fails(group.window((1 << 40) - 1, Cuda), OutOfResources, "out of memory");
}
