//! Peers that die or stop at each step of an exchange of GPU memory, over CUDA IPC and staged over TCP.
//!
//! The source is memory that the receiver can map, and then memory that it cannot, which over IPC has the
//! sender write the receiver's buffer.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};
use ucp::MemoryKind::{self, Cuda, CudaManaged};
use ucp::raw::Match;
use ucp::{Address, ErrorKind, Protocol, Worker};
use ucr_test::{Buffer, Endpoint, Layout, Operation, assert_same};

use crate::process::{Line, Process, Usage, skip};
use crate::rig::*;

crate::cases! {
    a_death_at_any_step_fails_its_requests_and_leaves_nothing: GPU;
    a_stopped_peer_is_waited_for: GPU;
    a_peer_that_was_given_up_writes_nothing_when_it_resumes: GPU;
}

/// A send and a receive, which the peer starts too.
struct Exchange {
    peer: Endpoint,
    send: Operation,
    receive: Operation,
}

impl Exchange {
    fn start(worker: &Worker, address: &Address, source: MemoryKind, line: &Line) -> Self {
        let peer = worker.enter().endpoint(address).unwrap();
        let peer = Endpoint { worker: worker.clone(), peer };
        let buffer =
            |kind, bytes: &[u8]| Buffer::new(worker.context(), kind, Layout::Contiguous, bytes);
        let wanted = |tag| Match { tag, mask: !0, peer: Some(peer.peer) };
        let (from, to) = (
            buffer(source, &pattern(1, LONG)),
            Buffer::room(worker.context(), Cuda, Layout::Contiguous, LONG),
        );
        let greetings =
            [peer.send(0, buffer(Cuda, &[1])), peer.receive(wanted(0), buffer(Cuda, &[0]))];
        until(worker, || greetings.iter().all(Operation::is_over));
        line.say(b"");
        until(worker, || line.has_news());
        line.hear();
        Self { receive: peer.receive(wanted(1), to), send: peer.send(1, from), peer }
    }

    fn finish(&self) -> Duration {
        until(&self.peer.worker, || self.send.is_over() && self.receive.is_over())
    }

    fn pass(&self, time: Duration) {
        let start = Instant::now();
        until(&self.peer.worker, || start.elapsed() > time);
    }

    /// How its halves failed. What was received is right, and has not changed since its receive ended.
    #[track_caller]
    fn failures(&self) -> [Option<ErrorKind>; 2] {
        let bytes = self.receive.bytes();
        if self.receive.failure().is_none() {
            assert_same(&bytes, &pattern(1, LONG), "the message");
        }
        [self.send.failure(), self.receive.failure()]
    }
}

/// Raises `signal` after `steps` rounds with work. If it goes on, it says whether all went well.
fn victim(parent: &Worker, transport: &str, plan: (usize, MemoryKind), signal: Signal) -> Process {
    Process::fork(|line| {
        line.hear();
        let worker = worker_with(transport, &[UNSERVED, ("UCX_LOG_LEVEL", "fatal")]);
        line.say(&worker.address().to_bytes());
        let exchange = Exchange::start(&worker, parent.address(), plan.1, line);
        for _ in 0..plan.0 {
            let idle = Instant::now();
            while !worker.progress() && idle.elapsed() < Duration::from_millis(10) {}
        }
        raise(signal).unwrap();
        exchange.finish();
        line.say(&[u8::from(exchange.failures() == [None; 2])]);
        until(&worker, || line.has_news());
    })
}

/// Has `round` deal with each of a series of victims, and say whether the signal held a transfer up.
fn at_each_step(
    transport: &str,
    signal: Signal,
    mut round: impl FnMut(&Exchange, &mut Process) -> bool,
) {
    let me = worker_with(transport, &[("UCX_LOG_LEVEL", "fatal")]);
    let steps = [0, 1, 2, 3, 5, 8].repeat(by_form(1, 8));
    let plans = steps.into_iter().flat_map(|steps| [(steps, Cuda), (steps, CudaManaged)]);
    // A child can use CUDA only if it was forked before its parent did.
    let mut victims: Vec<_> = plans.map(|it| (victim(&me, transport, it, signal), it.1)).collect();
    if let Err(reason) = me.context().device().and_then(|device| device.allocate(Cuda, 1)) {
        skip(reason.to_string());
    }
    let (mut held_up, mut first) = (0, None);
    for (victim, source) in &mut victims {
        victim.line.say(b"");
        let exchange = Exchange::start(&me, &victim.line.hear_address(), *source, &victim.line);
        held_up += usize::from(round(&exchange, victim));
        drop(exchange);
        until(&me, || me.enter().connections().0 == 0);
        first.get_or_insert_with(Usage::here);
    }
    eprintln!("{held_up} of {} signals came in the middle of a transfer", victims.len());
    assert!(held_up >= victims.len() / 6);
    let is_mapped = |it: &ucp::Counter| it.transport == "cuda_ipc" && it.messages > 0;
    let is_staged = |it: &ucp::Counter| it.protocol == Protocol::Staged && it.messages > 0;
    let path = if transport == "all" { is_mapped } else { is_staged };
    assert!(me.counters().iter().any(path), "{:?}", me.counters());
    until(&me, || {
        let (now, first) = (Usage::here(), first.unwrap());
        now.descriptors <= first.descriptors && now.mappings <= first.mappings
    });
}

fn a_death_at_any_step_fails_its_requests_and_leaves_nothing(transport: &'static str) {
    at_each_step(transport, Signal::SIGKILL, |exchange, victim| {
        victim.wait();
        assert!(exchange.finish() < Duration::from_secs(1));
        let failures: Vec<_> = exchange.failures().into_iter().flatten().collect();
        assert!(failures.iter().all(|&kind| kind == ErrorKind::PeerLost), "{failures:?}");
        !failures.is_empty()
    });
}

fn a_stopped_peer_is_waited_for(transport: &'static str) {
    at_each_step(transport, Signal::SIGSTOP, |exchange, victim| {
        victim.await_stop();
        exchange.pass(Duration::from_millis(30));
        let is_held_up = !(exchange.send.is_over() && exchange.receive.is_over());
        victim.resume();
        exchange.finish();
        assert_eq!((victim.line.hear(), exchange.failures()), (vec![1], [None; 2]));
        victim.line.say(b"");
        victim.wait();
        is_held_up
    });
}

fn a_peer_that_was_given_up_writes_nothing_when_it_resumes(transport: &'static str) {
    at_each_step(transport, Signal::SIGSTOP, |exchange, victim| {
        victim.await_stop();
        exchange.peer.enter().release(exchange.peer.peer, true);
        exchange.pass(Duration::from_millis(30));
        victim.resume();
        exchange.finish();
        victim.line.hear();
        victim.line.say(b"");
        victim.wait();
        exchange.failures() != [None; 2]
    });
}
