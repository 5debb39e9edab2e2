//! The owner's access to registered memory, and what its end waits for.

use std::io::Read;
use std::sync::{Arc, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use ucp::ErrorKind::InvalidInput;
use ucp::raw::{Match, Started};
use ucp::{Context, MemoryKind, Packed, Part, Result, Rights, Span};

use crate::{LONG, Pair, context, kind, pair, pattern, until};

#[test]
fn no_two_words_of_different_widths_overlap() -> Result<()> {
    let memory = Arc::new(context("shm").allocate(4096, MemoryKind::Host, Rights::all())?);
    for wide in (0..4096).step_by(16) {
        memory.word::<u64>(wide)?;
        memory.word::<u32>(wide + 12)?;
    }
    for wide in (0..4096).step_by(16) {
        assert_eq!([0, 4].map(|half| kind(memory.word::<u32>(wide + half))), [InvalidInput; 2]);
        assert_eq!(kind(memory.word::<u64>(wide + 8)), InvalidInput);
        memory.word::<u64>(wide)?;
        memory.word::<u32>(wide + 8)?;
    }
    let within = context("shm").register(Part(memory.clone(), 0..8), Rights::all())?;
    assert_eq!(kind(within.word::<u32>(0)), InvalidInput);
    Ok(())
}

#[test]
fn every_range_is_written_and_read_back_and_nothing_around_it() -> Result<()> {
    let memory = context("shm").register(vec![0u8; 1100], Rights::all())?;
    for (offset, len) in (0..17).flat_map(|at| (0..40).chain(1000..1020).map(move |n| (at, n))) {
        let (mut image, mut all, mut part) = (vec![0xffu8; 1100], vec![0u8; 1100], vec![0u8; len]);
        memory.write(0, &image)?;
        memory.write(offset, pattern(len))?;
        image[offset..][..len].copy_from_slice(&pattern(len));
        memory.read(0, &mut all)?;
        memory.read(offset, &mut part)?;
        assert_eq!((all, part), (image, pattern(len)), "{len} bytes at {offset}");
    }
    Ok(())
}

#[test]
fn memory_ends_without_waiting_for_data_that_no_operation_has() -> Result<()> {
    // The endpoints keep the connection open, so that the send has its turn at once.
    let Pair { alice, bob, .. } = &pair("shm");
    let memory = alice.context().allocate(8, MemoryKind::Host, Rights::all())?;
    let (data, (done, ended)) = (memory.registration().data(0, 8)?, mpsc::channel());
    thread::spawn(move || {
        drop(memory);
        done.send(()).unwrap();
    });
    ended.recv_timeout(Duration::from_secs(60)).expect("the drop waits for ever");

    let entered = alice.enter();
    // SAFETY: the data of a registration looks after its own memory.
    let started =
        unsafe { entered.send(entered.endpoint(bob.address())?, 1, data, false, || None) };
    let Started::Done(outcome) = started else { panic!("memory that has gone is being sent") };
    assert_eq!(kind(outcome.result), InvalidInput);
    Ok(())
}

#[test]
fn the_end_of_any_registration_cancels_its_unmatched_receives() -> Result<()> {
    let context = context("shm");
    let worker = context.worker()?;
    let allocated = context.allocate(8, MemoryKind::Host, Rights::all())?;
    let registered = context.register(vec![0u8; 8], Rights::all())?;
    for registration in [allocated.registration(), registered.registration()] {
        let (wanted, data) = (Match { tag: 1, mask: !0, peer: None }, registration.data(0, 8)?);
        // SAFETY: the data of a registration looks after its own memory.
        let started = unsafe { worker.enter().receive(wanted, data, || None) };
        assert!(matches!(started, Started::Pending(_)));
    }
    let (done, ended) = mpsc::channel();
    thread::spawn(move || {
        drop((allocated, registered));
        done.send(()).unwrap();
    });
    ended.recv_timeout(Duration::from_secs(60)).expect("the drop waits for ever");
    Ok(())
}

/// Gives zeroes, and tells which threads asked for them.
struct Witness(mpsc::Sender<ThreadId>);

impl Read for Witness {
    fn read(&mut self, room: &mut [u8]) -> std::io::Result<usize> {
        self.0.send(thread::current().id()).unwrap();
        std::io::repeat(0).read(room)
    }
}

#[test]
fn the_end_of_a_registration_runs_no_code_of_another_threads_worker() -> Result<()> {
    let mut settings = context("shm").settings().clone();
    settings.set("UCR_SERVICE_THREAD", "n")?;
    let context = Context::with_settings(settings)?;
    let (alice, bob) = (context.worker()?, crate::context("shm").worker()?);
    let (to_bob, (witness, packers)) = (alice.endpoint(bob.address())?, mpsc::channel());
    let mut send = to_bob.send(1, Packed::new(Witness(witness), LONG)).start();
    until([&alice, &bob], || bob.enter().probe(Match { tag: 1, mask: !0, peer: None }).is_some());
    let mut receive = bob.receive(1, vec![0u8; LONG]).start();
    bob.progress();

    // The receive holds the registration, whose end must therefore work on Alice.
    let mut room = [0u8; 8];
    // SAFETY: the memory outlives its registration.
    let own = unsafe { context.register_own(Span::from(&mut room[..]), MemoryKind::Host) }?;
    let (wanted, data) = (Match { tag: 2, mask: !0, peer: None }, own.data(0, 8)?);
    // SAFETY: as above.
    assert!(matches!(unsafe { alice.enter().receive(wanted, data, || None) }, Started::Pending(_)));
    thread::scope(|scope| _ = scope.spawn(|| drop(own)));

    until([&alice, &bob], || send.is_done() & receive.is_done());
    let mut packers = Vec::from_iter(packers.try_iter());
    packers.dedup();
    assert_eq!(packers, [thread::current().id()]);
    Ok(())
}
