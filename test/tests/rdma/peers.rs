//! Peers in other processes that die or stop while the adapters work for them.
//!
//! This process has the far worker. No path times out here, so only a hang-up can end a request.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};
use ucp::{Endpoint, ErrorKind, RemoteKey, Rights, Worker};
use ucr_test::assert_same;

use crate::cables::Fault;
use crate::lab::{
    Changes, NO_COPYING, ONE_RAIL, WRITES, count, device_counter, pattern, total, until, worker,
};
use crate::process::{Line, Process, Usage};
use crate::resources::{census, objects};

crate::cases! {
    a_death_at_any_step_of_wire_up_fails_its_requests_and_leaves_nothing,
    a_death_in_mid_transfer_fails_its_requests_and_leaves_nothing,
    a_peer_that_timed_out_writes_nothing_when_it_resumes,
}

/// A narrow cable takes many seconds over this.
const LONG: usize = 2 << 20;
const NARROW: &str = "rate 2mbit";
const SETTINGS: Changes<'_> = &[
    ONE_RAIL,
    ("UCX_RC_TIMEOUT", "8s"),
    ("UCR_IB_RECEIVE_BUFFERS", "64"),
    ("UCR_IB_CACHE", "0"),
    NO_COPYING,
];

/// Starts a process that registers `len` bytes, and runs `body` with an endpoint to `me`.
fn peer_of(
    me: &Worker,
    changes: Changes<'_>,
    len: usize,
    body: impl FnOnce(&Endpoint, &Line),
) -> (Process, Endpoint, RemoteKey) {
    let process = Process::fork(|line| {
        let worker = worker(0, &[SETTINGS, changes].concat());
        let memory = worker.context().register(vec![0u8; len], Rights::all()).unwrap();
        line.say(&worker.address().to_bytes());
        line.say(&memory.key().to_bytes());
        body(&worker.endpoint(me.address()).unwrap(), line);
    });
    let peer = me.endpoint(&process.line.hear_address()).unwrap();
    let key = RemoteKey::from_bytes(&process.line.hear()).unwrap();
    (process, peer, key)
}

/// Runs `death` for each of the `cases`. It returns how long the requests took to fail.
fn outlive<T>(cases: &[T], changes: Changes<'_>, mut death: impl FnMut(&Worker, &T) -> Duration) {
    let (idle, me) = (census(), worker(1, &[SETTINGS, changes].concat()));
    let (_process, bystander, key) = peer_of(&me, changes, 20_000, |parent, _| {
        while parent.receive(1, vec![0u8; 100_000]).start().wait().is_ok() {}
    });
    let converse = || {
        bystander.send(1, &pattern(1, 100_000)).wait().unwrap();
        bystander.put(&key, 0, &pattern(1, 20_000)).wait().unwrap();
    };
    converse();
    let held = || {
        let open = total(&me, "grants") - total(&me, "revocations");
        (objects(1, "qp"), objects(1, "cq"), open, Usage::here().descriptors)
    };
    let (before, mut slowest) = (held(), Duration::ZERO);
    for case in cases {
        slowest = slowest.max(death(&me, case));
        converse();
        until(&[&me], "the peer's resources are released", || held() == before);
    }
    eprintln!("the slowest of {} deaths failed its requests in {slowest:.1?}", cases.len());
    assert!(slowest < Duration::from_secs(5));
    drop((bystander, _process, me));
    assert_eq!(census(), idle);
}

/// How long it takes until the requests are `over`.
fn time(me: &Worker, over: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    until(&[me], "the requests end", over);
    start.elapsed()
}

/// The victim dies after so many rounds with work, from before the handshake to the first transfer.
/// How much a round does depends on timing, so one more dies in the round that opens its connection.
fn a_death_at_any_step_of_wire_up_fails_its_requests_and_leaves_nothing() {
    let mut seen = Vec::new();
    let steps: Vec<_> = (0..12).step_by(count(3, 1)).map(Some).chain([None]).collect();
    outlive(&steps, &[], |me, &steps| {
        let live_briefly = |parent: &Endpoint, line: &Line| {
            line.hear();
            let _receive = (steps > Some(0)).then(|| parent.receive(1, vec![0u8; LONG]).start());
            while steps.is_none() && parent.worker().enter().connections().0 == 0 {
                parent.worker().enter().progress();
            }
            for _ in 0..steps.unwrap_or(0) {
                let idle = Instant::now();
                while !parent.worker().progress() && idle.elapsed() < Duration::from_millis(200) {}
            }
            line.say(&[total(parent.worker(), "proven_paths") as u8]);
            raise(Signal::SIGKILL).unwrap();
        };
        let _narrow = Fault::netem(0, NARROW);
        let (mut victim, peer, key) =
            peer_of(me, &[("UCR_SERVICE_THREAD", "n")], LONG, live_briefly);
        let mut send = peer.send(1, vec![1u8; LONG]).start();
        let mut put = peer.put(&key, 0, vec![1u8; LONG]).start();
        let mut receive = peer.receive(2, vec![0u8; 8]).start();
        victim.line.say(b"");
        until(&[me], "the peer is about to die", || victim.line.has_news());
        let proven = victim.line.hear()[0];
        victim.wait();
        let took = time(me, || send.is_done() & put.is_done() & receive.is_done());
        assert!(send.wait().is_err() && put.wait().is_err() && receive.wait().is_err());
        seen.push((peer.failure().unwrap().kind(), proven));
        took
    });
    eprintln!("the errors, and the paths that each victim had proven: {seen:?}");
    assert!(seen.contains(&(ErrorKind::Unreachable, 0)), "none died before its handshake");
    assert!(seen.contains(&(ErrorKind::PeerLost, 0)), "none died before its paths were proven");
}

/// Returns once a long transfer is crossing the `narrow` cable of the device `rxe{number}`.
fn await_data(me: &Worker, narrow: &Fault, number: usize) {
    until(&[me], "packets queue up", || narrow.backlog() > 16);
    let before = device_counter(number, "rcvd_pkts");
    until(&[me], "some have come", || device_counter(number, "rcvd_pkts") > before + 4);
}

#[derive(Clone, Copy, PartialEq)]
enum Transfer {
    Send,
    Receive,
    Put,
    Get,
    /// A put of the peer's.
    Target,
}

fn a_death_in_mid_transfer_fails_its_requests_and_leaves_nothing() {
    use Transfer::*;
    let by_reads = (&[][..], &[Send, Put, Receive, Get, Target][..count(2, 5)]);
    for (changes, transfers) in [by_reads, (&[WRITES], &[Receive, Send][..count(1, 2)])] {
        outlive(transfers, changes, |me, &transfer| {
            let memory = me.context().register(vec![0u8; LONG], Rights::all()).unwrap();
            let (victim, peer, key) = peer_of(me, changes, LONG, |parent, line| {
                line.hear();
                match transfer {
                    Send => _ = parent.receive(1, vec![0u8; LONG]).start().wait(),
                    Receive => _ = parent.send(1, vec![1u8; LONG]).wait(),
                    Target => _ = parent.put(&memory.key(), 0, vec![1u8; LONG]).wait(),
                    Put | Get => _ = line.hear(),
                }
            });
            let bound_for = usize::from(!matches!(transfer, Send | Put));
            let narrow = Fault::netem(bound_for, NARROW);
            macro_rules! started {
                ($operation:expr) => {{
                    let mut request = Some($operation.start());
                    Box::new(move || {
                        let request = request.take_if(|it| it.is_done())?;
                        Some(request.wait().err().expect("it outlived its peer").error.kind())
                    })
                }};
            }
            let buffer = vec![1u8; LONG];
            let mut over: Box<dyn FnMut() -> Option<ErrorKind>> = match transfer {
                Send => started!(peer.send(1, buffer)),
                Receive => started!(peer.receive(1, buffer)),
                Put => started!(peer.put(&key, 0, buffer)),
                Get => started!(peer.get(&key, 0, buffer)),
                Target => started!(peer.watch()),
            };
            victim.line.say(b"");
            await_data(me, &narrow, bound_for);
            assert_eq!(over(), None);
            victim.kill();
            time(me, || over().inspect(|kind| assert_eq!(*kind, ErrorKind::PeerLost)).is_some())
        });
    }
}

/// Its adapter goes on writing while it is stopped, and packets are still on the cable when the
/// buffer is handed back.
fn a_peer_that_timed_out_writes_nothing_when_it_resumes() {
    for is_put in [false, true] {
        let me = worker(1, &[SETTINGS, &[WRITES, ("UCR_CLOSE_TIMEOUT", "200ms")]].concat());
        let memory = me.context().register(vec![0u8; LONG], Rights::all()).unwrap();
        let (process, peer, key) = peer_of(&me, &[WRITES], 8, |parent, line| {
            line.hear();
            let (key, data) = (memory.key(), vec![1u8; LONG]);
            let write = if is_put { parent.put(&key, 0, data) } else { parent.send(1, data) };
            write.wait().expect_err("it was given up half way");
        });
        let narrow = Fault::netem(1, NARROW);
        let receive = peer.receive(1, vec![0u8; LONG]).start();
        process.line.say(b"");
        await_data(&me, &narrow, 1);
        process.stop();

        let unanswered = peer.get(&key, 0, vec![0u8; 8]).start();
        assert_eq!(peer.close().wait().unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(unanswered.wait().is_err());
        let received = receive.wait().unwrap_err().buffer;
        let mut buffer = if is_put { memory.into_inner() } else { received };
        assert_eq!((buffer[0], buffer[LONG - 1]), (1, 0), "the write was not half done");
        buffer.fill(7);
        assert!(narrow.backlog() > 0, "no write was still on its way");
        process.resume();
        process.join();
        until(&[&me], "the cable is empty", || narrow.backlog() == 0);
        assert_same(&buffer, &vec![7; LONG], "a buffer that was handed back");
    }
}
