//! Peers that leave, in order or not.

use std::time::Duration;

use ucp::{Endpoint, ErrorKind, MemoryKind, Tags};
use ucr_test::memory::Options;
use ucr_test::{Buffer, Layout, POISON, assert_same};

use crate::load::on_ranks;
use crate::process::{Line, exit};
use crate::rig::*;

crate::cases! {
    ranks_that_flush_and_close_at_once_all_exit: BOTH;
    an_orderly_close_loses_no_completed_send: BOTH;
    a_close_on_a_full_ring_is_still_seen_as_orderly: SHM;
    an_exit_that_cuts_data_off_fails_the_receive: BOTH;
    a_message_cut_off_before_its_receive_fails_it_and_frees_its_credit: ALL;
}

/// Each leaves the others' messages unread.
fn ranks_that_flush_and_close_at_once_all_exit(transport: &'static str) {
    for _ in 0..by_form(3, 30) {
        on_ranks(8, transport, 1, |_, peers, line| {
            for peer in &peers {
                (0..20).for_each(|tag| peer.send(tag, &pattern(tag, 8000)).wait().unwrap());
            }
            line.meet();
            let log = log_of(|| {
                peers[0].worker().flush().wait().unwrap();
                let closes: Vec<_> = peers.into_iter().map(|it| it.close().start()).collect();
                closes.into_iter().for_each(|close| close.wait().unwrap());
            });
            assert_eq!(log, "");
        });
    }
}

/// The sender closes while input is still coming, and the receiver asks only once it has gone.
fn an_orderly_close_loses_no_completed_send(transport: &'static str) {
    let me = worker_with(transport, &[UNSERVED]);
    let send_and_close = |parent: &Endpoint, line: &Line| {
        (0..500).for_each(|tag| parent.send(tag, &pattern(tag, 8000)).wait().unwrap());
        line.say(b"");
    };
    let (process, address) = peer_with(&me, || worker_with(transport, &[UNSERVED]), send_and_close);
    let peer = me.endpoint(&address).unwrap();
    while peer.failure().is_none() {
        drop(peer.send(0, pattern(0, 100)).start());
        me.progress();
        std::thread::sleep(Duration::from_micros(200));
    }
    process.join();
    assert_eq!(peer.failure().unwrap().kind(), ErrorKind::Closed);
    for tag in 0..500 {
        let (got, _) = peer.receive(Tags::ANY, vec![0u8; 8000]).start().wait().unwrap();
        assert_same(&got, &pattern(tag, 8000), format_args!("message {tag}"));
    }
}

fn a_close_on_a_full_ring_is_still_seen_as_orderly(transport: &'static str) {
    let me = worker_with(transport, &[UNSERVED]);
    let memory = me.context().register(vec![0u8], ucp::Rights::all()).unwrap();
    let fill_and_close = |parent: &Endpoint, line: &Line| {
        parent.send_synchronous(0, ()).wait().unwrap();
        line.hear();
        // Puts need no credit, which would run out first.
        while parent.put(&memory.key(), 0, "x").timeout(Duration::from_millis(10)).wait().is_ok() {}
        line.say(b"");
    };
    let (process, address) = peer_with(&me, || worker(transport), fill_and_close);
    let peer = me.endpoint(&address).unwrap();
    peer.receive(0, ()).wait().unwrap();
    me.progress();
    process.line.meet();
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(peer.watch().wait().unwrap_err().kind(), ErrorKind::Closed);
    process.join();
}

fn an_exit_that_cuts_data_off_fails_the_receive(transport: &'static str) {
    let me = worker(transport);
    let send_and_exit = |parent: &Endpoint, _: &Line| {
        let _open = parent.send(1, pattern(1, LONG)).start();
        parent.send_synchronous(2, ()).wait().unwrap();
        exit(0);
    };
    let (process, _) = peer_with(&me, || worker(transport), send_and_exit);
    me.receive(2, ()).wait().unwrap();
    process.join();
    let failed = me.receive(1, vec![0u8; LONG]).start().wait().unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::PeerLost);
}

/// Each message takes most of the pool, so one that leaked would leave the next no credit.
fn a_message_cut_off_before_its_receive_fails_it_and_frees_its_credit(_: &'static str) {
    const LEN: usize = 120_000;
    let settings = [UNSERVED, ("UCX_RNDV_THRESH", "inf"), ("UCR_UNEXPECTED_MEMORY", "130k")];
    let (me, mut cut_off) = (worker_with("self", &settings), 0);
    let buffer =
        |bytes: &[u8]| Buffer::new(me.context(), MemoryKind::Host, Layout::Contiguous, bytes);
    for seed in 0..40 {
        let sender = worker_with("self", &settings);
        let options = Options { pieces: true, ..Options::CALM };
        let (wire, [near, far]) = ucr_test::join([&sender, &me], seed, options);
        let send = near.send(1, buffer(&pattern(seed, LEN)));
        until(&me, || (near.progress(), send.is_over()).1);
        wire.cut();
        until(&me, || far.enter().failure(far.peer).is_some());
        let any = ucp::raw::Match { tag: 0, mask: 0, peer: Some(far.peer) };
        let arrived = far.enter().probe(any).map(|probed| probed.len);
        let receive = far.receive(any, buffer(&[POISON; LEN]));
        match receive.failure() {
            None => assert_same(&receive.received(), &pattern(seed, LEN), "the message"),
            Some(kind) => assert_eq!(kind, ErrorKind::PeerLost),
        }
        cut_off += usize::from(arrived == Some(LEN) && receive.failure().is_some());
    }
    assert!(cut_off >= 3, "only {cut_off} messages were cut off");
}
