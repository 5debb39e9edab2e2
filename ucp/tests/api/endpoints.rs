//! Each endpoint's own identity, and the active messages that are lent to their handlers.

use std::sync::{Arc, Mutex};

use ucp::raw::{ActiveFlags, ActiveMessage, Data, EndpointId, Handle, Payload};
use ucp::{ErrorKind, Result, Span, Worker};

use crate::{Pair, connect, kind, pairs, unserved_with, until};

#[test]
fn endpoints_pair_up_in_the_order_of_their_making_and_clones_are_one() -> Result<()> {
    for Pair { alice, bob, to_bob, to_alice } in pairs() {
        let second = alice.endpoint(bob.address())?;
        second.write("second").wait()?;
        to_bob.clone().write("first!").wait()?;
        let mut bytes = [0u8; 6];
        to_alice.read_full(&mut bytes).wait()?;
        assert_eq!(&bytes, b"first!");
        bob.endpoint(alice.address())?.read_full(&mut bytes).wait()?;
        assert_eq!(&bytes, b"second");
    }
    Ok(())
}

#[test]
fn an_endpoint_that_is_aborted_ends_its_own_requests_and_no_others() -> Result<()> {
    for Pair { alice, bob, to_bob, to_alice } in pairs() {
        let second = alice.endpoint(bob.address())?;
        let (kept, lost) = (to_bob.receive(1, ()).start(), second.receive(1, ()).start());
        second.abort();
        assert_eq!(kind(lost.wait()), ErrorKind::Cancelled);
        to_alice.send(1, ()).wait()?;
        kept.wait()?;
    }
    Ok(())
}

/// Notes each message's bytes and whether they were lent, and runs `during` before it reads lent ones.
struct Borrower<F>(Mutex<Vec<(Vec<u8>, bool)>>, F);

impl<F: Fn(EndpointId) + Send + Sync> Handle for Borrower<F> {
    fn take(&self, message: ActiveMessage) {
        self.0.lock().unwrap().push((message.header, false));
    }

    fn borrows(&self) -> bool {
        true
    }

    fn borrow(&self, peer: EndpointId, _: ActiveFlags, header: Span, _: Span) {
        self.1(peer);
        // SAFETY: the header is readable until this returns.
        let header = unsafe { std::slice::from_raw_parts(header.address, header.len) };
        self.0.lock().unwrap().push((header.to_vec(), true));
    }
}

/// Two connected workers that move only when they are called.
fn unserved_pairs() -> impl Iterator<Item = (Worker, Worker, ucp::Endpoint)> {
    ["shm", "tcp"].into_iter().map(|transport| {
        let alice = unserved_with(transport, &[]).unwrap();
        let bob = alice.context().worker().unwrap();
        let to_bob = connect(&alice, &bob).unwrap();
        (alice, bob, to_bob)
    })
}

#[test]
fn short_active_messages_are_lent_in_order_though_their_handler_progresses() -> Result<()> {
    for (alice, bob, to_bob) in unserved_pairs() {
        let worker = bob.clone();
        let handler = Arc::new(Borrower(Mutex::default(), move |_| _ = worker.progress()));
        bob.enter().set_handler(1, Some(handler.clone()), true);
        let wanted = Vec::from_iter((0..200).map(|number| (vec![number; 24], true)));
        let _sends =
            Vec::from_iter(wanted.iter().map(|it| to_bob.send_active(1, &it.0, ()).start()));
        until([&alice, &bob], || handler.0.lock().unwrap().len() == wanted.len());
        assert_eq!(*handler.0.lock().unwrap(), wanted);
        bob.enter().set_handler(1, None, true);
    }
    Ok(())
}

#[test]
fn a_lent_message_outlasts_its_connection() -> Result<()> {
    for (alice, bob, to_bob) in unserved_pairs() {
        let worker = bob.clone();
        let handler = Arc::new(Borrower(Mutex::default(), move |peer| {
            worker.enter().retain(peer).unwrap();
            worker.enter().release(peer, true);
            (0..100).for_each(|_| _ = worker.progress());
        }));
        bob.enter().set_handler(1, Some(handler.clone()), true);
        let _send = to_bob.send_active(1, b"last words", ()).start();
        until([&alice, &bob], || to_bob.failure().is_some() && bob.enter().connections().0 == 0);
        assert_eq!(*handler.0.lock().unwrap(), [(b"last words".to_vec(), true)]);
        bob.enter().set_handler(1, None, true);
    }
    Ok(())
}

#[test]
fn each_endpoint_gets_the_bytes_that_came_before_its_peer_closed() -> Result<()> {
    for (alice, bob, to_bob) in unserved_pairs() {
        let second = alice.endpoint(bob.address())?;
        let (mut writes, address) =
            ([&to_bob, &second].map(|it| it.write("kept").start()), alice.address().clone());
        until([&alice, &bob], || writes.iter_mut().all(|write| write.is_done()));
        std::thread::scope(|scope| {
            let closing = scope.spawn(move || drop((writes, second, to_bob, alice)));
            until([&bob, &bob], || closing.is_finished() && bob.enter().connections().0 == 0);
        });
        for to_alice in [bob.endpoint(&address)?, bob.endpoint(&address)?] {
            let mut bytes = [0u8; 4];
            to_alice.read_full(&mut bytes).wait()?;
            assert_eq!(&bytes, b"kept");
        }
    }
    Ok(())
}

/// The sender's ring is the only thing that can make the descriptor readable, as the receiver is not armed.
#[test]
fn a_worker_that_waits_rings_for_a_peer_that_has_been_left() -> Result<()> {
    let (alice, bob, to_bob) = unserved_pairs().next().unwrap();
    let has_news =
        || ucs::os::sleep_on(&[bob.descriptor().unwrap()], Some(std::time::Instant::now()))[0];
    while has_news() {
        to_bob.send(1, ()).wait()?;
        (0..1000).for_each(|_| _ = bob.progress());
    }
    let _send = to_bob.send_synchronous(1, ()).start();
    until([&alice, &alice], has_news);
    Ok(())
}

/// MPICH counts the posts to a window until their number is equal to a group's size.
#[test]
fn a_progress_call_runs_the_handlers_of_one_peer_and_the_peers_take_turns() {
    const EACH: usize = 150;
    for ((_, bob, _), is_lent) in
        [true, false].into_iter().flat_map(|it| unserved_pairs().zip([it; 2]))
    {
        let borrower = Arc::new(Borrower(Mutex::default(), |_| {}));
        let taker = borrower.clone();
        let handler: ucp::raw::Handler =
            if is_lent { borrower.clone() } else { Arc::new(move |it| taker.take(it)) };
        bob.enter().set_handler(1, Some(handler), true);
        let senders = [(); 3].map(|()| bob.context().worker().unwrap());
        let peers = senders.each_ref().map(|it| it.endpoint(bob.address()).unwrap());
        for peer in &peers {
            let (_send, mut receive) = (peer.send(0, ()).start(), bob.receive(0, ()).start());
            until([peer.worker(), &bob], || receive.is_done());
        }
        for (name, peer) in (0..).zip(&peers) {
            (0..EACH).for_each(|_| peer.send_active(1, &[name], ()).wait().unwrap());
        }
        let mut order = Vec::new();
        while order.len() < peers.len() * EACH {
            bob.progress();
            let names = Vec::from_iter(borrower.0.lock().unwrap().drain(..).map(|it| it.0[0]));
            assert!(names.iter().all(|&it| it == names[0]), "one call delivered {names:?}");
            order.extend(names);
        }
        assert!((0..3).all(|name| order[..2 * EACH].contains(&name)), "a peer waited: {order:?}");
    }
}

/// It would take many minutes if each fetch gave all the messages behind it another turn.
#[test]
fn a_flood_of_active_messages_whose_data_is_fetched_arrives_in_order() -> Result<()> {
    let (alice, bob, _to_bob) = unserved_pairs().next().unwrap();
    let (peer, heard) = (alice.enter().endpoint(bob.address())?, Arc::new(Mutex::new(Vec::new())));
    let (worker, list) = (bob.clone(), heard.clone());
    let handler = move |ActiveMessage { header, payload, .. }| {
        let is_here = matches!(payload, Payload::Here(_));
        if let Payload::Offered(message) = payload {
            worker.enter().discard(message);
        }
        list.lock().unwrap().push((header, is_here));
    };
    bob.enter().set_handler(1, Some(Arc::new(handler)), false);
    let (offered, mut sent) = (ActiveFlags::RENDEZVOUS, Vec::new());
    for number in 0..40_000u32 {
        let flags = match number % 100 {
            0 | 50 => ActiveFlags::empty(),
            1 | 2 | 60 => offered,
            _ => offered | ActiveFlags::WHOLE,
        };
        let (header, data) = (number.to_le_bytes(), Data::host(b"data"[..].into()));
        // SAFETY: the data is static.
        _ = unsafe { alice.enter().send_active(peer, 1, flags, &header, data, || None) };
        sent.push((header.to_vec(), flags != offered));
    }
    until([&alice, &bob], || heard.lock().unwrap().len() == sent.len());
    assert!(*heard.lock().unwrap() == sent);
    bob.enter().set_handler(1, None, false);
    Ok(())
}
