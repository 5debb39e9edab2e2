//! Blocking: by many threads, inside handlers, and across a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use ucp::Result;

use crate::{LONG, Pair, pair, pairs, pattern};

/// Far longer than a waiter spins.
const NAP: Duration = Duration::from_millis(2);

#[test]
fn many_threads_sleep_on_one_worker_and_each_gets_its_own() {
    for Pair { bob, to_bob, to_alice, .. } in pairs() {
        let (bob, to_alice) = (&bob, &to_alice);
        thread::scope(|scope| {
            for tag in 0..8u64 {
                scope.spawn(move || {
                    for round in 0..10 {
                        let envelope = match (tag + round) % 2 {
                            0 => bob.receive(tag, ()).wait().unwrap(),
                            _ => to_alice.claim(tag).wait().unwrap().envelope(),
                        };
                        to_alice.send(envelope.tag, &[round]).wait().unwrap();
                    }
                });
            }
            for (round, tag) in (0..10).flat_map(|round| (0..8).map(move |it| (round, it * 3 % 8)))
            {
                thread::sleep(NAP);
                to_bob.send(tag, ()).wait().unwrap();
                assert_eq!(to_bob.receive(tag, vec![0u64]).start().wait().unwrap().0, [round]);
            }
        });
    }
}

#[test]
fn a_handler_may_block_while_other_threads_sleep_and_is_never_entered_twice() -> Result<()> {
    const CALLS: u32 = 20;
    for Pair { bob, to_bob, .. } in pairs() {
        let served = Arc::new(AtomicU32::new(0));
        let count = served.clone();
        let _handler = bob.on_active(1, move |call| {
            assert_eq!(call.header, count.load(SeqCst).to_le_bytes());
            call.sender().unwrap().send_synchronous(2, &call.header).wait().unwrap();
            count.fetch_add(1, SeqCst);
        })?;
        thread::scope(|scope| -> Result<()> {
            for _ in 0..3 {
                scope.spawn(|| bob.wait_until(|| served.load(SeqCst) == CALLS));
            }
            thread::sleep(NAP);
            (0..CALLS)
                .try_for_each(|call| to_bob.send_active(1, &call.to_le_bytes(), ()).wait())?;
            for call in 0..CALLS {
                thread::sleep(NAP);
                assert_eq!(to_bob.receive(2, vec![0u32]).start().wait()?.0, [call]);
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_handler_is_in_time_if_it_is_set_on_seeing_the_message_before() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        let go_ahead = bob.receive(1, ()).start();
        to_bob.send(1, ()).wait()?;
        to_bob.send_active(1, b"next", ()).wait()?;
        // Both arrive while their worker's owner is away.
        thread::sleep(20 * NAP);
        go_ahead.wait()?;
        assert_eq!(bob.inbox(1)?.next().wait_for(Duration::from_secs(10))?.header, b"next");
    }
    Ok(())
}

#[test]
fn a_handler_that_panics_loses_only_its_message() -> Result<()> {
    let Pair { bob, to_bob, .. } = pair("shm");
    let (sender, headers) = std::sync::mpsc::channel();
    let _handler = bob.on_active(1, move |call| sender.send(call.header[0]).unwrap())?;
    to_bob.send_active(1, b"", ()).wait()?;
    to_bob.send_active(1, b"x", ()).wait()?;
    to_bob.send(1, ()).wait()?;
    bob.receive(1, ()).wait()?;
    assert_eq!(Vec::from_iter(headers.try_iter()), b"x");
    Ok(())
}

#[test]
fn a_panic_through_a_wait_takes_its_borrowed_buffer_out_of_use() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        bob.enter().set_handler(1, Some(Arc::new(|_| panic!("on purpose"))), true);
        let mut buffer = vec![0u8; LONG];
        to_bob.send_active(1, b"", ()).wait()?;
        catch_unwind(AssertUnwindSafe(|| bob.receive(2, &mut buffer).wait())).unwrap_err();

        let send = to_bob.send(2, pattern(LONG)).start();
        assert!(bob.claim(2).wait()?.into_vec().wait()? == send.wait()?);
        assert!(buffer == vec![0; LONG]);
    }
    Ok(())
}

#[test]
fn a_worker_stays_locked_until_its_last_entry_ends_whichever_that_is() {
    let (worker, inside) = (crate::context("shm").worker().unwrap(), AtomicU32::new(1));
    let (outer, inner) = (worker.enter(), worker.enter());
    drop(outer);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!((worker.enter(), inside.load(SeqCst)).1, 0));
        thread::sleep(10 * NAP);
        inside.store(0, SeqCst);
        drop(inner);
    });
}
