//! Tagged and active messages, in each kind of buffer.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use ucp::ErrorKind::{Cancelled, Closed, InUse, InvalidInput, Io, TimedOut, Truncated};
use ucp::{Envelope, List, MemoryKind, Packed, Part, Result, Rights, Sink, Source, Strided, Tags};

use crate::{LONG, Pair, kind, pair, pairs, pattern};

const BRIEF: Duration = Duration::from_millis(2);

fn carry<S: Sink + 'static>(pair: &Pair, from: impl Source, to: S) -> Result<S> {
    let receive = pair.bob.receive(1, to).start();
    pair.to_bob.send(1, from).wait()?;
    Ok(receive.wait()?.0)
}

#[test]
fn each_kind_of_buffer_carries_its_bytes() -> Result<()> {
    let pair = &pair("shm");
    assert_eq!(carry(pair, &[1u16, 2], vec![0u16; 2])?, [1, 2]);
    assert_eq!(*carry(pair, Box::new([0.5f64]), Box::new([0f64]))?, [0.5]);
    assert_eq!(carry(pair, Bytes::from("abc"), BytesMut::zeroed(3))?, "abc");
    assert_eq!(carry(pair, String::from("abc"), vec![9u8; 4])?, b"abc\x09");
    assert_eq!(*carry(pair, Arc::<[u8]>::from([7]), Box::<[u8]>::from([0]))?, [7]);
    let memory = Arc::new(pair.bob.context().allocate(4, MemoryKind::Host, Rights::all())?);
    carry(pair, "wxyz", memory.clone())?;
    assert_eq!(carry(pair, &*memory, vec![0u8; 4])?, b"wxyz");
    Ok(())
}

#[test]
fn layouts_pick_and_place_their_bytes() -> Result<()> {
    let pair = &pair("shm");
    let spaced = Strided { buffer: Part("-ab-cd-ef", 1..9), block: 2, stride: 3, count: 3 };
    let List(halves) = carry(pair, spaced, List(vec![vec![0u8; 1], vec![], vec![0; 5]]))?;
    assert_eq!(halves, [&b"a"[..], b"", b"bcdef"]);
    let gaps = Strided { buffer: b"....".to_vec(), block: 1, stride: 3, count: 2 };
    assert_eq!(carry(pair, List(vec!["x", "y"]), gaps)?.buffer, b"x..y");
    for len in [0, 10, LONG] {
        let (from, to) = (Packed::new(Cursor::new(pattern(len)), len), Packed::new(vec![], LONG));
        assert!(carry(pair, from, to)?.into_inner() == pattern(len));
    }
    Ok(())
}

#[test]
fn a_layout_outside_its_buffer_is_refused() {
    let to_bob = pair("shm").to_bob;
    let strided = |block, stride, count| Strided { buffer: "12345678", block, stride, count };
    for layout in [strided(3, 3, 3), strided(1, usize::MAX, 3), strided(9, 9, 1), strided(2, 1, 2)]
    {
        assert_eq!(kind(to_bob.send(1, layout).wait()), InvalidInput);
    }
    assert_eq!(kind(to_bob.send(1, Part(Packed::new(io::empty(), 1), 0..1)).wait()), InvalidInput);
    let failed = to_bob.receive(1, Part(vec![5u8], 0..2)).start().wait().unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffer.0), (InvalidInput, vec![5]));
}

#[test]
fn a_packer_that_fails_or_panics_fails_only_its_operation() -> Result<()> {
    struct Panics;
    impl io::Read for Panics {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            panic!("on purpose")
        }
    }
    let pair = &pair("shm");
    assert_eq!(kind(pair.to_bob.send(1, Packed::new(&b"short"[..], 8)).wait()), Io);
    assert_eq!(kind(pair.to_bob.send(1, Packed::new(Panics, 8)).wait()), Io);
    // Each has its place in the order of messages, and fails the receive that it meets.
    (0..2).for_each(|_| assert_eq!(kind(pair.bob.receive(1, &mut [0u8; 8]).wait()), Io));
    assert_eq!(carry(pair, "fine", vec![0u8; 4])?, b"fine");
    Ok(())
}

#[test]
fn masks_peers_and_probes_choose_the_message() -> Result<()> {
    for Pair { bob, to_bob, to_alice, .. } in pairs() {
        let myself = bob.endpoint(bob.address())?;
        myself.send(0x21, "mine").wait()?;
        to_bob.send(0x31, "hers!").wait()?;
        let (ones, hers) = (Tags { tag: 1, mask: 0xf }, to_alice.probe(Tags::ANY).wait()?);
        assert_eq!(hers, Envelope { tag: 0x31, len: 5, source: to_alice.id() });
        assert_eq!(to_alice.claim(ones).wait()?.into_vec().wait()?, b"hers!");
        assert_eq!(to_alice.probe(ones).now()?, None);
        assert_eq!(kind(bob.claim(2).wait_for(BRIEF)), TimedOut);

        let failed = bob.receive(ones, vec![0u8; 2]).start().wait().unwrap_err();
        assert_eq!((failed.error.kind(), &failed.buffer[..]), (Truncated, &b"mi"[..]));
    }
    Ok(())
}

#[test]
fn the_result_tells_whether_a_cancel_won() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        assert_eq!(kind(bob.receive(1, &mut [0u8]).timeout(BRIEF).wait()), TimedOut);
        assert_eq!(kind(to_bob.send_synchronous(1, "a").timeout(BRIEF).wait()), TimedOut);
        let send = to_bob.send(1, pattern(LONG)).start();
        send.cancel();
        let failed = send.wait().unwrap_err();
        assert!(failed.error.kind() == Cancelled && failed.buffer == pattern(LONG));

        let mut send = to_bob.send(1, pattern(LONG)).timeout(Duration::MAX).start();
        let claimed = bob.claim(1).wait()?;
        send.cancel();
        assert!(!send.is_done());
        assert!(claimed.into_vec().wait()? == pattern(LONG));
        send.wait()?;
        assert!(bob.probe(Tags::ANY).now()?.is_none());
    }
    Ok(())
}

#[test]
fn waiting_for_one_peers_message_ends_when_it_leaves() {
    for Pair { alice, to_bob, to_alice, .. } in pairs() {
        let waiter = std::thread::spawn(move || (kind(to_alice.claim(1).wait()), to_alice));
        drop((alice, to_bob));
        let (kind, to_alice) = waiter.join().unwrap();
        assert_eq!((kind, to_alice.failure().unwrap().kind()), (Closed, Closed));
    }
}

#[test]
fn an_inbox_keeps_order_and_can_be_answered() -> Result<()> {
    for Pair { bob, to_bob, .. } in pairs() {
        let inbox = bob.inbox(3)?;
        assert_eq!(kind(bob.inbox(3)), InUse);
        let long = to_bob.send_active(3, b"long", pattern(LONG)).start();
        to_bob.send_active(3, b"short", "data").wait()?;
        let (first, second) = (inbox.next().wait()?, inbox.next().wait()?);
        assert_eq!((&first.header[..], first.data.bytes()), (&b"long"[..], None));
        assert_eq!(second.data.bytes(), Some(&b"data"[..]));
        assert!(first.data.into_vec().wait()? == long.wait()?);
        second.sender()?.send(4, "answer").wait()?;
        assert_eq!(to_bob.claim(4).wait()?.into_vec().wait()?, b"answer");
        drop(inbox);
        bob.inbox(3)?;
    }
    Ok(())
}

#[test]
fn an_inbox_that_nobody_reads_holds_its_sender_back() -> Result<()> {
    let Pair { bob, to_bob, .. } = pair("shm");
    let (inbox, data) = (bob.inbox(3)?, Bytes::from(pattern(8000)));
    // That is more than a worker's 64 MiB of credit.
    let sends =
        Vec::from_iter((0..12_000).map(|_| to_bob.send_active(3, b"", data.clone()).start()));
    let kept = sends.iter().map(|_| inbox.next().wait()).collect::<Result<Vec<_>>>()?;
    let here: usize = kept.iter().filter_map(|it| it.data.bytes()).map(<[u8]>::len).sum();
    assert!(here > 0 && here <= 65 << 20, "{here} bytes were kept");
    drop(kept);
    sends.into_iter().try_for_each(|send| Ok(send.wait().map(drop)?))
}

/// Both receivers have their senders' first requests on offer, so the two messages name the same things.
#[test]
fn a_worker_refuses_another_workers_message() -> ucp::Result<()> {
    use ucp::raw::{Entered, Match, Message};

    let ends: [fn(&Entered, Message); 2] = [|it, one| it.discard(one), |it, one| it.reject(one)];
    for end in ends {
        let [first, second] = [crate::pair("shm"), crate::pair("shm")];
        let _lost = first.to_bob.send(1, vec![1u8; LONG]).start();
        let innocent = second.to_bob.send(1, pattern(LONG)).start();
        first.bob.probe(1).wait()?;
        second.bob.probe(1).wait()?;
        let (_, message) = first.bob.enter().claim(Match { tag: 1, mask: !0, peer: None }).unwrap();
        let misuse = std::panic::AssertUnwindSafe(|| end(&second.bob.enter(), message));
        let complaint = std::panic::catch_unwind(misuse).expect_err("it took the message");
        assert!(complaint.downcast::<String>().unwrap().contains("another worker"));
        assert!(second.bob.claim(1).wait()?.into_vec().wait()? == pattern(LONG));
        innocent.wait()?;
    }
    Ok(())
}
