//! Which protocol long messages take on one host, when the two ends cannot both be copying.

use std::sync::Arc;
use std::sync::mpsc::channel;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use ucp::raw::{ActiveMessage, Payload};
use ucp::{Endpoint, Protocol, Worker};
use ucr_test::assert_same;

use crate::process::skip;
use crate::rig::*;

crate::cases! {
    long_messages_to_many_peers_take_one_copy: SHM;
    long_messages_from_many_peers_take_one_copy: SHM;
    an_active_message_comes_with_its_data_however_many_peers_there_are: SHM;
    a_long_message_takes_one_copy_only_if_its_ends_share_a_core: SHM;
}

/// Half as many again as a worker's shared memory serves with long frames.
const MANY: u64 = 24;

fn sent(worker: &Worker, protocol: Protocol) -> u64 {
    worker.counters().iter().filter(|it| it.protocol == protocol).map(|it| it.messages).sum()
}

/// Passes a message of `len` bytes between each pair, all at once, and returns how many took `protocol`.
fn pass(pairs: &[(&Worker, &Worker)], len: usize, protocol: Protocol) -> u64 {
    let mut senders = Vec::from_iter(pairs.iter().map(|pair| pair.0));
    senders.dedup_by_key(|it| std::ptr::from_ref(*it));
    let count = || senders.iter().map(|it| sent(it, protocol)).sum::<u64>();
    let (before, data) = (count(), pattern(len as u64, len));
    let peers = Vec::from_iter(pairs.iter().map(|(from, to)| from.endpoint(to.address()).unwrap()));
    let mut open = Vec::from_iter(pairs.iter().zip(&peers).map(|((_, to), peer)| {
        (to.receive(1, vec![0u8; len]).start(), peer.send(1, data.clone()).start())
    }));
    until(pairs[0].0, || {
        open.iter_mut().map(|(receive, send)| receive.is_done() & send.is_done()).min().unwrap()
    });
    for (receive, send) in open {
        send.wait().unwrap();
        assert_same(&receive.wait().unwrap().0, &data, "the message");
    }
    // The connections must last.
    std::mem::forget(peers);
    count() - before
}

fn with_others(transport: &str, more: &[(&str, &str)]) -> (Worker, Vec<Worker>) {
    let me = worker_with(transport, &[&[UNSERVED], more].concat());
    let others = (0..MANY).map(|_| me.context().worker().unwrap()).collect();
    (me, others)
}

fn long_messages_to_many_peers_take_one_copy(transport: &'static str) {
    let (me, others) = with_others(transport, &[]);
    let pairs = Vec::from_iter(others.iter().map(|to| (&me, to)));
    assert_eq!(pass(&pairs[..8], 65536, Protocol::Eager), 8);
    for len in [65536, 8193, 300_000] {
        // A peer counts for a second, for which a busy machine may stop this process.
        assert!((0..20).any(|_| pass(&pairs, len, Protocol::Rendezvous) >= MANY / 3), "{len} B");
    }
    assert_eq!(pass(&pairs, 8192, Protocol::Inline), MANY);
    // Once the others have gone quiet, one peer has the ring again.
    until(&me, || pass(&pairs[..1], 65536, Protocol::Eager) == 1);

    let (me, others) = with_others(transport, &[("UCX_RNDV_THRESH", "100k")]);
    let pairs = Vec::from_iter(others.iter().map(|to| (&me, to)));
    assert_eq!(pass(&pairs, 65536, Protocol::Eager), MANY);
}

fn long_messages_from_many_peers_take_one_copy(transport: &'static str) {
    let (me, others) = with_others(transport, &[]);
    let pairs = Vec::from_iter(others.iter().map(|from| (from, &me)));
    assert_eq!(pass(&pairs[..8], 300_000, Protocol::Pipelined), 8);
    assert!((0..20).any(|_| pass(&pairs, 300_000, Protocol::Rendezvous) >= MANY / 3));
}

fn an_active_message_comes_with_its_data_however_many_peers_there_are(transport: &'static str) {
    let ((me, others), data) = (with_others(transport, &[]), pattern(1, 20_000));
    let peers = Vec::from_iter(others.iter().map(|to| me.endpoint(to.address()).unwrap()));
    let (sender, inbox) = channel();
    let handler = Arc::new(move |message: ActiveMessage| sender.send(message.payload).unwrap());
    others.iter().for_each(|to| _ = to.enter().set_handler(1, Some(handler.clone()), false));
    let is_offered = |_| {
        let start = |peer: &Endpoint| peer.send_active(1, &[], data.clone()).start();
        let (mut sends, mut left) = (Vec::from_iter(peers.iter().map(start)), MANY);
        until(&me, || {
            others.iter().for_each(|to| _ = to.progress());
            for payload in inbox.try_iter() {
                let Payload::Here(bytes) = payload else { panic!("it came as an offer") };
                assert_same(&bytes, &data, "its data");
                left -= 1;
            }
            left == 0 && sends.iter_mut().all(|send| send.is_done())
        });
        sent(&me, Protocol::Rendezvous) > 0
    };
    assert!((0..20).any(is_offered));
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
