//! What becomes of operations when an endpoint or its peer goes.

use std::io::Read;
use std::time::{Duration, Instant};

use ucp::ErrorKind::{AccessDenied, PeerLost, TimedOut};
use ucp::{ByteStream, Result, Rights, Strided};

use crate::{LONG, connect, kind, pattern, unserved, unserved_with, until};

#[test]
fn completed_sends_to_the_worker_itself_outlive_their_endpoint() -> Result<()> {
    for is_forced in [false, true] {
        let worker = unserved()?;
        let myself = connect(&worker, &worker)?;
        // A close by force breaks the link only while something is open on it.
        let _open = is_forced.then(|| myself.send_synchronous(1000, ()).start());
        let column = || Strided { buffer: vec![7u8; 4], block: 1, stride: 2, count: 2 };
        (0..200).try_for_each(|tag| myself.send(tag, column()).wait())?;
        if is_forced {
            myself.abort()
        } else {
            drop(myself)
        }
        let mut last = worker.receive(199, vec![0u8; 2]).start();
        until([&worker; 2], || last.is_done());
        assert_eq!(last.wait()?.0, [7, 7]);
    }
    Ok(())
}

#[test]
fn a_flush_reports_a_refusal_although_the_target_has_closed_since() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let to_bob = connect(&alice, &bob)?;
    let key = bob.context().register(vec![0u8], Rights::all())?.key();
    to_bob.put(&key, 0, "x").wait()?;
    let mut after = bob.receive(1, ()).start();
    to_bob.send(1, ()).wait()?;
    until([&bob; 2], || after.is_done());
    let closing = std::thread::spawn(move || drop((after, bob)));
    std::thread::sleep(Duration::from_millis(100));
    let refusal = to_bob.flush().wait().unwrap_err();
    assert_eq!(refusal.kind(), AccessDenied);
    assert!(
        refusal.to_string().contains(&format!("process {} on ", std::process::id())),
        "{refusal}"
    );
    closing.join().unwrap();
    Ok(())
}

#[test]
fn a_flush_of_the_worker_waits_for_the_puts_of_an_endpoint_that_has_gone() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let (to_bob, to_alice) = (connect(&alice, &bob)?, connect(&bob, &alice)?);
    let memory = bob.context().register(vec![0u8], Rights::all())?;
    drop(to_alice);
    bob.progress();
    to_bob.put(&memory.key(), 0, "x").wait()?;
    drop(to_bob);
    (0..10_000).for_each(|_| _ = alice.progress());
    let mut flush = alice.flush().start();
    assert!(!flush.is_done());
    until([&alice, &bob], || flush.is_done());
    flush.wait()?;
    assert_eq!(memory.into_inner(), b"x");
    Ok(())
}

#[test]
fn a_close_by_force_leaves_no_put_for_a_flush_to_wait_for() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let (to_bob, memory) =
        (connect(&alice, &bob)?, bob.context().register(vec![0u8], Rights::all())?);
    to_bob.put(&memory.key(), 0, "x").wait()?;
    to_bob.abort();
    let mut flush = alice.flush().start();
    until([&alice; 2], || flush.is_done());
    Ok(flush.wait()?)
}

#[test]
fn long_writes_that_cross_on_a_listeners_connection_end_with_its_endpoints() -> Result<()> {
    let (server, client) = (unserved()?, unserved()?);
    let listener = server.listen("127.0.0.1:0")?;
    let (to_server, mut knock) = (client.connect(listener.address(), b"")?, None);
    until([&server, &client], || {
        knock = listener.next().now().unwrap();
        knock.is_some()
    });
    let ends = [to_server, server.accept(knock.unwrap())?];
    let mut writes = ends.map(|end| end.write(pattern(LONG)).start());
    until([&server, &client], || writes.iter_mut().all(|write| write.is_done()));
    until([&server, &client], || server.enter().connections().0 == 0);
    Ok(())
}

#[test]
fn a_worker_that_closes_still_serves_the_client_that_it_has_just_admitted() -> Result<()> {
    let server = unserved_with("shm", &[])?;
    let (listener, client) = (server.listen("127.0.0.1:0")?, crate::context("shm").worker()?);
    let to_server = client.connect(listener.address(), b"")?;
    let greeting = to_server.receive(1, vec![0u8; 5]).start();
    drop(server.accept(listener.next().wait()?)?.send(1, "hello").start());
    drop((listener, server));
    assert_eq!(greeting.wait()?.0, b"hello");
    Ok(())
}

#[test]
fn a_stream_that_is_cut_off_never_reads_as_ended() -> Result<()> {
    for turns in 0..12 {
        let (alice, bob) = (unserved()?, unserved()?);
        let (to_bob, to_alice) = (connect(&alice, &bob)?, connect(&bob, &alice)?);
        drop(to_bob.write(pattern(8 * LONG)).start());
        let read = || to_alice.read(vec![0u8; 64 << 10]).start();
        for _ in 0..turns {
            let mut read = read();
            until([&alice, &bob], || read.is_done());
        }
        // The read takes a slot before that of the part which is fetched for it.
        let first = read();
        let closing = std::thread::spawn(move || drop((to_bob, alice)));
        while !closing.is_finished() && to_alice.failure().is_none() {
            std::thread::sleep(Duration::from_millis(20));
            bob.progress();
        }
        let mut reads = [first].into_iter().chain(std::iter::repeat_with(read)).take(1000);
        assert_eq!(reads.find_map(|it| it.wait().err()).unwrap().error.kind(), PeerLost);
        until([&bob; 2], || closing.is_finished());
    }
    Ok(())
}

#[test]
fn the_end_of_one_stream_does_not_end_the_next() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let (to_bob, to_alice) = (connect(&alice, &bob)?, connect(&bob, &alice)?);
    drop(ByteStream::new(to_bob));
    to_alice.end_stream().wait()?;
    let (_send, mut after) = (to_alice.send(1, ()).start(), alice.receive(1, ()).start());
    until([&alice, &bob], || after.is_done());

    let (to_bob, to_alice) = (alice.endpoint(bob.address())?, bob.endpoint(alice.address())?);
    let mut read = to_bob.read(vec![0u8; 8]).start();
    to_alice.write("again").wait()?;
    until([&alice, &bob], || read.is_done());
    assert_eq!(read.wait()?.1, 5);
    Ok(())
}

#[test]
fn a_caller_that_has_dropped_its_endpoint_can_be_answered() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let (calls, mut answer) = (bob.inbox(1)?, alice.receive(2, ()).start());
    connect(&alice, &bob)?.send_active(1, b"", ()).wait()?;
    (0..10_000).for_each(|_| _ = alice.progress() | bob.progress());
    let _send = calls.next().wait()?.sender()?.send(2, ()).start();
    until([&alice, &bob], || answer.is_done() && bob.enter().connections().0 == 0);
    Ok(answer.wait().map(drop)?)
}

#[test]
fn a_stream_whose_writer_has_closed_with_writes_queued_never_reads_as_ended() -> Result<()> {
    let alice = unserved_with("shm", &[("UCR_CLOSE_TIMEOUT", "10ms")])?;
    let bob = unserved_with("shm", &[])?;
    let (to_bob, to_alice) = (connect(&alice, &bob)?, connect(&bob, &alice)?);
    // The channel has room for them all, but the credit runs out.
    (0..1000).for_each(|_| drop(to_bob.write("x").start()));
    drop((to_bob, alice));
    let mut bytes = Vec::new();
    assert!(ByteStream::new(to_alice).read_to_end(&mut bytes).is_err());
    assert!((1..1000).contains(&bytes.len()), "{}", bytes.len());
    Ok(())
}

#[test]
fn a_worker_that_closes_does_not_wait_to_send_what_has_timed_out() -> Result<()> {
    let (alice, frozen) =
        (unserved_with("shm", &[("UCR_CLOSE_TIMEOUT", "60s")])?, unserved_with("shm", &[])?);
    let to_frozen = alice.endpoint(frozen.address())?;
    assert_eq!(kind(to_frozen.send(1, "late").timeout(Duration::ZERO).wait()), TimedOut);
    to_frozen.fence();
    let start = Instant::now();
    drop((to_frozen, alice));
    assert!(start.elapsed().as_secs() < 30);
    Ok(())
}

#[test]
fn a_flush_of_the_worker_reports_a_refusal_on_a_connection_that_has_gone() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let stale = bob.context().register(vec![0u8], Rights::all())?.key();
    connect(&alice, &bob)?.put(&stale, 0, "x").wait()?;
    until([&alice, &bob], || alice.enter().connections().0 == 0);
    alice.progress();
    assert_eq!(kind(alice.flush().wait()), AccessDenied);
    alice.flush().wait()
}
