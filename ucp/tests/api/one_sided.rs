//! Registered memory and the accesses to it.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use ucp::ErrorKind::{AccessDenied, InvalidInput};
use ucp::raw::{Atomic, AtomicOp, Data, Match, Remote, Started, Width};
use ucp::{List, MemoryKind, Packed, Part, Place, Result, Rights, Span, Update};

use crate::{LONG, Pair, connect, kind, pair, pairs, pattern, unserved, unserved_with, until};

#[test]
fn places_are_offsets_into_a_buffer_that_comes_back() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        let memory = bob.context().register(b"..........".to_vec(), Rights::all())?;
        let key = &memory.key();
        to_bob.put(key, 1, "a").wait()?;
        to_bob.put(key, Place::Strided { offset: 2, block: 1, stride: 2 }, "bc").wait()?;
        to_bob.put(key, Place::List(vec![(9, 1), (6, 2)]), "def").start().wait()?;
        to_bob.flush().wait()?;
        assert_eq!(to_bob.get(key, 6, vec![0u8; 4]).start().wait()?, b"ef.d");
        for offset in [10, usize::MAX] {
            assert_eq!(kind(to_bob.put(key, offset, "x").wait()), AccessDenied);
        }
        assert_eq!(memory.into_inner(), b".ab.c.ef.d");
        assert_eq!(kind(to_bob.get(key, 0, &mut [0u8]).wait()), AccessDenied);
    }
    Ok(())
}

#[test]
fn each_update_does_what_it_says_to_words_of_both_sizes() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        let memory = bob.context().allocate(16, MemoryKind::Host, Rights::all())?;
        let key = &memory.key();
        memory.word::<u64>(0)?.store(u64::MAX, Release);
        assert_eq!(to_bob.fetch(key, 0, Update::Add(2u64)).start().wait()?, u64::MAX);
        let swap = |expected, new| Update::CompareSwap { expected, new };
        let updates = [Update::Swap(12u32), Update::And(6), Update::Or(5), Update::Xor(3)];
        let updates = updates.into_iter().chain([swap(0, 1), swap(6, 9)]);
        let started = Vec::from_iter(updates.map(|update| {
            to_bob.fence();
            to_bob.fetch(key, 8, update).start()
        }));
        assert_eq!(
            Vec::from_iter(started.into_iter().flat_map(|it| it.wait())),
            [0, 12, 4, 5, 6, 6]
        );
        to_bob.update(key, 8, Update::Add(1u32)).wait()?;
        to_bob.put_with_signal(key, 12, &[7u32], (key, 0, Update::Add(1u64))).wait()?;
        to_bob.worker().flush().wait()?;
        let mut words = [0u32; 2];
        memory.read(8, &mut words)?;
        assert_eq!((memory.word::<u64>(0)?.load(Acquire), words), (2, [10, 7]));
    }
    Ok(())
}

#[test]
fn allocated_memory_is_mapped_on_one_host_only() -> Result<()> {
    for (transport, is_mapped) in [("shm", true), ("tcp", false)] {
        let Pair { bob, to_bob, .. } = pair(transport);
        let memory = bob.context().allocate(8, MemoryKind::Host, Rights::all())?;
        let key = memory.key();
        memory.write(0, &[42u8])?;
        to_bob.map(&key).wait()?;
        // SAFETY: the key keeps the mapping, and nobody is writing.
        let first = key.mapping().map(|span| unsafe { span.address.read() });
        assert_eq!(first, is_mapped.then_some(42));
    }
    Ok(())
}

#[test]
fn read_only_memory_is_written_by_nobody() -> Result<()> {
    let Pair { bob, to_bob, .. } = pair("shm");
    let memory = bob.context().register_read_only(Arc::<[u64]>::from([5]))?;
    assert_eq!(to_bob.get(&memory.key(), 0, vec![0u64]).start().wait()?, [5]);
    assert_eq!(kind(to_bob.put(&memory.key(), 0, "x").wait()), AccessDenied);
    assert_eq!(kind(memory.write(0, "x")), AccessDenied);
    assert_eq!(kind(memory.word::<u64>(0)), AccessDenied);
    assert_eq!(kind(bob.receive(1, &memory).wait()), AccessDenied);
    Ok(())
}

#[test]
fn local_access_outside_the_memory_is_refused() -> Result<()> {
    let context = crate::context("shm");
    let memory = context.allocate(16, MemoryKind::Host, Rights::all())?;
    assert_eq!(kind(memory.read(9, &mut [0u64])), InvalidInput);
    assert_eq!(kind(memory.write(usize::MAX, "ab")), InvalidInput);
    assert_eq!(kind(memory.write(1, Part(&memory, 0..4))), InvalidInput);
    assert_eq!(kind(memory.write(0, Part("backwards", Range { start: 8, end: 4 }))), InvalidInput);
    assert_eq!(
        (kind(memory.word::<u64>(4)), kind(memory.word::<u32>(16))),
        (InvalidInput, InvalidInput)
    );
    let failed = context.register(List(vec![vec![1u8], vec![2]]), Rights::all()).unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer.0.len()), (InvalidInput, 2));
    Ok(())
}

/// Each thread is inside one worker, as a handler is, and ends a registration that the other worker holds.
#[test]
fn two_workers_can_end_each_others_registrations_at_once() -> Result<()> {
    let context = crate::context("shm");
    let workers = [context.worker()?, context.worker()?];
    let (both_inside, (done, finished)) = (Arc::new(Barrier::new(2)), mpsc::channel());
    for (mine, other) in [(0, 1), (1, 0)] {
        let span = Span::from(&mut Vec::leak(vec![0u8; 8])[..]);
        // SAFETY: the memory is leaked.
        let registration = unsafe { context.register_own(span, MemoryKind::Host) }?;
        let (wanted, data) = (Match { tag: 1, mask: !0, peer: None }, registration.data(0, 8)?);
        // SAFETY: as above.
        let started = unsafe { workers[other].enter().receive(wanted, data, || None) };
        assert!(matches!(started, Started::Pending(_)));
        let (worker, both_inside, done) =
            (workers[mine].clone(), both_inside.clone(), done.clone());
        thread::spawn(move || {
            // The second receive is posted before anybody goes in.
            both_inside.wait();
            let _inside = worker.enter();
            both_inside.wait();
            drop(registration);
            done.send(()).unwrap();
        });
    }
    // Dropping a deadlocked worker would hang the test.
    let workers = ManuallyDrop::new(workers);
    (0..2).for_each(|_| finished.recv_timeout(Duration::from_secs(60)).expect("a deadlock"));
    drop(ManuallyDrop::into_inner(workers));
    Ok(())
}

#[test]
fn a_put_whose_packer_fails_writes_nothing() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        let memory = bob.context().allocate(12_000, MemoryKind::Host, Rights::all())?;
        memory.write(0, &[0xaau8; 12_000])?;
        let dry = Packed::new(std::io::empty(), 12_000);
        assert!(to_bob.put(&memory.key(), 0, dry).wait().is_err());
        let _reported_again = to_bob.flush().wait();
        assert!(to_bob.get(&memory.key(), 0, vec![0u8; 12_000]).start().wait()? == [0xaa; 12_000]);
    }
    Ok(())
}

#[test]
fn an_operation_of_several_parts_times_out_while_none_has_left() -> Result<()> {
    let (silent, alice) = (unserved_with("shm", &[])?, crate::context("shm").worker()?);
    let memory = silent.context().register(vec![0u64; 1000], Rights::all())?;
    let (peer, key, soon) =
        (alice.endpoint(silent.address())?, &memory.key(), Duration::from_millis(10));
    let (signal, bytes) = ((key, 0, Update::Add(1u64)), [1u8; 1000]);
    let scattered = || Place::List((0..1000).map(|at| (8 + 2 * at, 1)).collect());
    let kinds = [
        kind(peer.put_with_signal(key, 8, "data", signal).timeout(soon).wait()),
        kind(peer.put_with_signal(key, 8, (), signal).timeout(soon).wait()),
        kind(peer.put_with_signal(key, scattered(), &bytes, signal).timeout(soon).wait()),
        kind(peer.put(key, scattered(), &bytes).timeout(soon).wait()),
    ];
    assert_eq!(kinds, [ucp::ErrorKind::TimedOut; 4]);
    Ok(())
}

#[test]
fn a_signal_is_cancelled_with_a_put_whose_registration_ends() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let memory = bob.context().register(vec![0u64; 2], Rights::all())?;
    let (to_bob, key) = (alice.enter().endpoint(bob.address())?, &memory.key());
    let mut data = [7u8; 8];
    // SAFETY: the memory outlives its registration.
    let own = unsafe { alice.context().register_own(Span::from(&mut data[..]), MemoryKind::Host) }?;
    let put = (key, Remote::At(key.address() + 8), own.data(0, 8)?);
    let add = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 1, compare: 0 };
    let signal = (key, key.address(), add);
    // SAFETY: as above.
    let started = unsafe { alice.enter().put_with_signal(to_bob, put, signal, || None) };
    assert!(matches!(started, Started::Pending(_)));
    drop(own);
    let mut flush = alice.flush().start();
    until([&alice, &bob], || flush.is_done());
    assert_eq!(memory.into_inner(), [0, 0]);
    Ok(())
}

#[test]
fn a_put_that_waits_in_a_batch_is_withdrawn() -> Result<()> {
    const LEN: usize = 16 << 10;
    let (alice, bob) = (unserved_with("shm", &[])?, unserved_with("shm", &[])?);
    let (to_bob, peer) = (connect(&alice, &bob)?, alice.enter().endpoint(bob.address())?);
    let mapped = bob.context().allocate(LEN, MemoryKind::Host, Rights::all())?;
    let (key, unmapped) = (&mapped.key(), bob.context().register(vec![0u8], Rights::all())?);
    let mut map = to_bob.map(key).start();
    until([&alice, &bob], || map.is_done());

    let _unanswered = to_bob.get(&unmapped.key(), 0, vec![0u8]).start();
    static ONES: [u8; LEN] = [1; LEN];
    let (place, data) = (Remote::At(key.address()), Data::host(ONES[..].into()));
    // SAFETY: the data is static.
    let started = unsafe { alice.enter().put(peer, key, place, data, || None) };
    let Started::Pending(put) = started else { panic!("it has overtaken the get") };
    assert!(alice.enter().withdraw(peer, put));

    let mut flush = alice.flush().start();
    until([&alice, &bob], || flush.is_done());
    assert_eq!(mapped.word::<u64>(0)?.load(Acquire), 0);
    Ok(flush.wait()?)
}

#[test]
fn a_long_put_of_several_parts_times_out_and_leaves_the_connection_open() -> Result<()> {
    let (alice, frozen) = (unserved_with("shm,cma", &[])?, unserved_with("shm,cma", &[])?);
    let memory = frozen.context().register(vec![0u64; LONG], Rights::all())?;
    let (peer, key, soon) = (connect(&alice, &frozen)?, &memory.key(), Duration::from_millis(10));
    let (signal, data) = ((key, 0, Update::Add(1u64)), pattern(LONG));
    let scattered = Place::List((0..1024).map(|at| (8 + 2048 * at, LONG / 1024)).collect());
    for put in [peer.put_with_signal(key, 8, &data, signal), peer.put(key, scattered, &data)] {
        assert_eq!(kind(put.timeout(soon).wait()), ucp::ErrorKind::TimedOut);
        assert!(peer.failure().is_none());
        let mut flush = peer.flush().start();
        until([&alice, &frozen], || flush.is_done());
    }
    Ok(())
}
