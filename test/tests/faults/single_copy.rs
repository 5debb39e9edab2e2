//! Which protocol long messages take on one host, when the two ends cannot both be copying.

use std::sync::Arc;
use std::sync::mpsc::channel;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use ucp::raw::{ActiveMessage, Payload};
use ucp::{Protocol, Worker};
use ucr_test::assert_same;

use crate::process::skip;
use crate::rig::*;

crate::cases! {
    long_messages_to_many_peers_take_one_copy: SHM;
    long_messages_from_many_peers_take_one_copy: SHM;
    an_active_message_comes_with_its_data_however_many_peers_there_are: SHM;
    a_long_message_takes_one_copy_only_if_its_ends_share_a_core: SHM;
}

/// More peers than a worker's shared memory serves with long frames.
const MANY: usize = 24;

fn sent(worker: &Worker, protocol: Protocol) -> u64 {
    worker.counters().iter().filter(|it| it.protocol == protocol).map(|it| it.messages).sum()
}

/// Passes a message of `len` bytes, and returns the protocol that its sender counted.
fn pass(from: &Worker, to: &Worker, len: usize) -> Protocol {
    let (peer, data) = (from.endpoint(to.address()).unwrap(), pattern(len as u64, len));
    let before = Protocol::ALL.map(|protocol| sent(from, protocol));
    let mut receive = to.receive(1, vec![0u8; len]).start();
    let mut send = peer.send(1, data.clone()).start();
    until(from, || receive.is_done() & send.is_done());
    assert_same(&receive.wait().unwrap().0, &data, "the message");
    // The connection must last.
    std::mem::forget(peer);
    Protocol::ALL.into_iter().find(|&it| sent(from, it) > before[it as usize]).unwrap()
}

fn with_others(transport: &str, more: &[(&str, &str)]) -> (Worker, Vec<Worker>) {
    let me = worker_with(transport, &[&[UNSERVED], more].concat());
    let others = (0..MANY).map(|_| me.context().worker().unwrap()).collect();
    (me, others)
}

fn long_messages_to_many_peers_take_one_copy(transport: &'static str) {
    let (me, others) = with_others(transport, &[]);
    let round = |len| Vec::from_iter(others.iter().map(|to| pass(&me, to, len)));
    assert_eq!(round(8192), [Protocol::Inline; MANY]);
    assert_eq!(round(65536)[..8], [Protocol::Eager; 8]);
    for len in [65536, 8193, 300_000] {
        // A peer counts for a second, which a busy machine may take for a round.
        until(&me, || round(len) == [Protocol::Rendezvous; MANY]);
    }
    assert_eq!(round(8192), [Protocol::Inline; MANY]);
    // Once the others have gone quiet, one peer has the ring again.
    until(&me, || pass(&me, &others[0], 65536) == Protocol::Eager);

    let (me, others) = with_others(transport, &[("UCX_RNDV_THRESH", "100k")]);
    assert!(others.iter().all(|to| pass(&me, to, 65536) == Protocol::Eager));
}

fn long_messages_from_many_peers_take_one_copy(transport: &'static str) {
    let (me, others) = with_others(transport, &[]);
    let round = || Vec::from_iter(others.iter().map(|from| pass(from, &me, 300_000)));
    assert_eq!(round()[..8], [Protocol::Pipelined; 8]);
    until(&me, || round() == [Protocol::Rendezvous; MANY]);
}

fn an_active_message_comes_with_its_data_however_many_peers_there_are(transport: &'static str) {
    let ((me, others), data) = (with_others(transport, &[]), pattern(1, 20_000));
    let peers = Vec::from_iter(others.iter().map(|to| me.endpoint(to.address()).unwrap()));
    until(&me, || {
        for (to, peer) in others.iter().zip(&peers) {
            let (sender, inbox) = channel();
            let handler = move |message: ActiveMessage| sender.send(message.payload).unwrap();
            to.enter().set_handler(1, Some(Arc::new(handler)), false);
            let (send, mut payload) = (peer.send_active(1, &[], data.clone()).start(), None);
            until(&me, || {
                to.progress();
                payload = inbox.try_recv().ok();
                payload.is_some()
            });
            let Some(Payload::Here(bytes)) = payload else { panic!("it came as an offer") };
            assert_same(&bytes, &data, "its data");
            to.progress();
            send.wait().unwrap();
        }
        sent(&me, Protocol::Rendezvous) > 0
    });
}

fn a_long_message_takes_one_copy_only_if_its_ends_share_a_core(transport: &'static str) {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let cores = Vec::from_iter((0..CpuSet::count()).filter(|&it| allowed.is_set(it).unwrap()));
    let [first, second, ..] = cores[..] else { skip("it needs two cores".into()) };
    let run_on = |core| {
        let mut one = CpuSet::new();
        one.set(core).and_then(|()| sched_setaffinity(Pid::this(), &one)).unwrap();
    };
    run_on(first);
    let (me, data) = (worker_with(transport, &[UNSERVED]), pattern(1, LONG));
    let cases = [(second, Protocol::Pipelined), (first, Protocol::Rendezvous)].repeat(2);
    let (process, _) = peer_with(
        &me,
        || worker_with(transport, &[UNSERVED]),
        |parent, _| {
            for &(core, protocol) in &cases {
                run_on(core);
                let before = sent(parent.worker(), protocol);
                parent.send(1, &data).wait().unwrap();
                assert_eq!(sent(parent.worker(), protocol), before + 1, "{protocol}");
            }
        },
    );
    for _ in &cases {
        let (received, _) = me.receive(1, vec![0u8; LONG]).start().wait().unwrap();
        assert_same(&received, &data, "the message");
    }
    process.join();
}
