//! Senders that run out of credit: they are slowed while their receiver is, and go on when it waits for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, setrlimit};
use ucp::raw::ActiveMessage;
use ucp::{Endpoint, ErrorKind, Worker};

use crate::load::on_ranks;
use crate::process::{Line, Process, Usage};
use crate::rig::*;

crate::cases! {
    ranks_that_both_send_first_finish: BOTH;
    a_worker_that_sends_to_itself_first_finishes: ALL;
    the_budget_grows_for_a_receiver_that_waits_in_any_way: BOTH;
    a_slow_receiver_with_a_receive_posted_holds_its_sender_back: SHM;
    a_limit_that_was_set_is_firm: SHM;
    sends_fail_when_a_waiting_receiver_has_no_memory_left: SHM;
    idle_peers_give_their_credit_back: BOTH;
    ranks_that_both_start_sends_and_never_poll_keep_them_moving: SHM;
    a_pile_of_sends_waits_with_its_sender: BOTH;
    a_pile_of_sends_holds_up_nothing_behind_it: BOTH;
}

const DATA: u64 = 1;
const LAST: u64 = 2;
/// So many messages of 1,000 bytes are half as much again as a worker's budget starts with.
const MANY: u64 = 100_000;

fn numbered(number: u64, len: usize) -> Vec<u8> {
    let mut message = vec![number as u8; len];
    message[..8].copy_from_slice(&number.to_le_bytes());
    message
}

fn send_each(peer: &Endpoint, count: u64, len: usize) {
    (0..count).for_each(|number| peer.send(DATA, &numbered(number, len)).wait().unwrap());
}

fn receive_each(me: &Worker, numbers: std::ops::Range<u64>, len: usize) {
    let mut room = vec![0u8; len];
    for number in numbers {
        me.receive(DATA, &mut room).wait().unwrap();
        assert!(room == numbered(number, len), "message {number} is wrong");
    }
}

/// A process that runs `body` when it is told to, and stays until it is told again.
fn sender(me: &Worker, transport: &str, body: impl FnOnce(&Endpoint, &Line)) -> Process {
    let body = |parent: &Endpoint, line: &Line| {
        line.hear();
        body(parent, line);
        line.hear();
    };
    peer_with(me, || worker_with(transport, &[("UCX_LOG_LEVEL", "error")]), body).0
}

/// One that makes `count` blocking sends of 1,000 bytes, and then sends its last message.
fn blocking_sender(me: &Worker, transport: &str, count: u64) -> Process {
    sender(me, transport, |parent, _| {
        send_each(parent, count, 1000);
        parent.send(LAST, ()).wait().unwrap();
    })
}

fn dismiss(sender: Process) {
    sender.line.say(b"");
    sender.join();
}

fn ranks_that_both_send_first_finish(transport: &'static str) {
    // Over TCP each blocking send is a system call.
    let tiny = (transport != "tcp").then_some((1_000_000, 8));
    for (count, len) in tiny.into_iter().chain([(MANY, 1000)]) {
        on_ranks(2, transport, 1, |rank, peers, line| {
            let (peer, before) = (&peers[1 - rank], Usage::here().memory);
            send_each(peer, count, len);
            let grown = Usage::here().memory - before;
            assert!(grown < count as usize * (len + 72) + (4 << 20), "they took {grown} bytes");
            receive_each(peer.worker(), 0..count, len);
            line.meet();
        });
    }
}

fn a_worker_that_sends_to_itself_first_finishes(transport: &'static str) {
    let me = worker(transport);
    send_each(&me.endpoint(me.address()).unwrap(), MANY, 1000);
    receive_each(&me, 0..MANY, 1000);
}

fn the_budget_grows_for_a_receiver_that_waits_in_any_way(transport: &'static str) {
    let ways: [fn(&Worker); 4] = [
        |me| _ = me.receive(LAST, &mut [0u8; 0]).wait().unwrap(),
        |me| _ = me.probe(LAST).wait().unwrap(),
        |me| _ = until(me, || me.claim(LAST).now().unwrap().is_some()),
        |me| {
            let called = Arc::new(AtomicBool::new(false));
            let flag = called.clone();
            let handler = Arc::new(move |_: ActiveMessage| flag.store(true, SeqCst));
            me.enter().set_handler(1, Some(handler), false);
            until(me, || called.load(SeqCst));
        },
    ];
    for (way, wait) in ways.into_iter().enumerate() {
        let me = worker(transport);
        let sender = sender(&me, transport, |parent, _| {
            send_each(parent, MANY, 1000);
            match way {
                3 => parent.send_active(1, b"", ()).wait().unwrap(),
                _ => parent.send(LAST, ()).wait().unwrap(),
            }
        });
        sender.line.say(b"");
        wait(&me);
        receive_each(&me, 0..MANY, 1000);
        dismiss(sender);
    }
}

/// Runs `step` again and again for half a second, and returns the memory that this process gained.
fn gain_during(mut step: impl FnMut()) -> usize {
    let (before, start) = (Usage::here().memory, Instant::now());
    while start.elapsed() < Duration::from_millis(500) {
        step();
    }
    Usage::here().memory.saturating_sub(before)
}

fn a_slow_receiver_with_a_receive_posted_holds_its_sender_back(transport: &'static str) {
    let me = worker(transport);
    let (sender, mut next) = (blocking_sender(&me, transport, 3 * MANY), 0);
    let last = me.receive(LAST, vec![0u8; 0]).start();
    sender.line.say(b"");
    let grown = gain_during(|| {
        receive_each(&me, next..next + 1, 1000);
        next += 1;
        for _ in 0..3 {
            me.progress();
            std::thread::sleep(Duration::from_micros(500));
        }
    });
    assert!(grown < 66 << 20, "it keeps {grown} bytes");
    receive_each(&me, next..3 * MANY, 1000);
    last.wait().unwrap();
    dismiss(sender);
}

fn a_limit_that_was_set_is_firm(transport: &'static str) {
    let me = worker_with(transport, &[("UCR_UNEXPECTED_MEMORY", "8M")]);
    let sender = blocking_sender(&me, transport, MANY);
    let mut last = me.receive(LAST, vec![0u8; 0]).start();
    sender.line.say(b"");
    let grown = gain_during(|| _ = me.progress());
    assert!(grown < 10 << 20 && !last.is_done(), "it keeps {grown} bytes");
    receive_each(&me, 0..MANY, 1000);
    last.wait().unwrap();
    dismiss(sender);
}

fn sends_fail_when_a_waiting_receiver_has_no_memory_left(transport: &'static str) {
    let me = worker(transport);
    let flood = |parent: &Endpoint, line: &Line| {
        let failed =
            |number| Some((number, parent.send(DATA, &numbered(number, 1000)).wait().err()?));
        let (sent, error) = (0..10 * MANY).find_map(failed).expect("all were kept");
        assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
        assert!(
            sent > MANY && error.to_string().contains("UCR_UNEXPECTED_MEMORY"),
            "{sent}: {error}"
        );
        line.hear();
    };
    let log = log_of(|| {
        let (sender, address) = peer_with(&me, || worker(transport), flood);
        setrlimit(Resource::RLIMIT_DATA, 500 << 20, 500 << 20).unwrap();
        let lost = me.endpoint(&address).unwrap().receive(LAST, &mut [0u8; 0]).wait().unwrap_err();
        assert_eq!(lost.kind(), ErrorKind::PeerLost, "{lost}");
        dismiss(sender);
    });
    assert!(log.contains("unreceived messages hold"), "{log}");
    receive_each(&me, 0..MANY, 1000);
}

/// Each burst takes half of the limit, and so does the last sender.
fn idle_peers_give_their_credit_back(transport: &'static str) {
    const BURST: u64 = 3500;
    let me = worker_with(transport, &[("UCR_UNEXPECTED_MEMORY", "8M")]);
    let senders = [(); 6].map(|()| blocking_sender(&me, transport, BURST));
    for sender in &senders {
        sender.line.say(b"");
        me.receive(LAST, &mut [0u8; 0]).wait().unwrap();
        receive_each(&me, 0..BURST, 1000);
    }
    senders.into_iter().for_each(dismiss);
}

fn ranks_that_both_start_sends_and_never_poll_keep_them_moving(transport: &'static str) {
    let [one, other] = [(); 2].map(|()| worker_with(transport, &[UNSERVED]));
    let peers = [(&one, &other), (&other, &one)].map(|(me, it)| me.endpoint(it.address()).unwrap());
    let mut greeting = peers[0].send_synchronous(LAST, ()).start();
    let _receive = other.receive(LAST, vec![0u8; 0]).start();
    until(&one, || (other.progress(), greeting.is_done()).1);
    let start = |number| peers.each_ref().map(|it| it.send(DATA, numbered(number, 1000)).start());
    let sends = Vec::from_iter((0..2 * MANY).flat_map(start));
    for worker in [&one, &other] {
        let sent: u64 = worker.counters().iter().map(|it| it.messages).sum();
        assert!(sent > 2 * MANY - 10_000, "only {sent} messages have left");
    }
    // Without these, the first to finish would wait for nothing, and so might hold the other back.
    let _waits = [&one, &other].map(|worker| worker.receive(LAST, vec![0u8; 0]).start());
    let mut open = sends.into_iter().peekable();
    until(&one, || {
        other.progress();
        while open.peek_mut().is_some_and(|send| send.is_done()) {
            open.next().unwrap().wait().unwrap();
        }
        open.peek().is_none()
    });
    [one, other].iter().for_each(|worker| receive_each(worker, 0..2 * MANY, 1000));
}

const PILE: u64 = 50_000;

/// A receiver whose limit holds a fifth of a pile, and a process that starts such a pile and runs `then`.
fn pile(transport: &str, then: impl FnOnce(&Endpoint, &Line)) -> (Worker, Process) {
    let me = worker_with(transport, &[("UCR_UNEXPECTED_MEMORY", "1M")]);
    let sender = sender(&me, transport, |parent, line| {
        let sends = Vec::from_iter((0..PILE).map(|it| parent.send(DATA, numbered(it, 8)).start()));
        then(parent, line);
        sends.into_iter().for_each(|send| _ = send.wait().unwrap());
    });
    sender.line.say(b"");
    (me, sender)
}

fn a_pile_of_sends_waits_with_its_sender(transport: &'static str) {
    let (me, sender) = pile(transport, |parent, line| {
        let counters = || parent.worker().counters();
        let envelopes = || counters().iter().map(|it| it.fallbacks).sum::<u64>();
        // So many fit in the limit, however long they take to leave.
        until(parent.worker(), || counters().iter().map(|it| it.messages).sum::<u64>() > 9000);
        gain_during(|| _ = parent.worker().progress());
        assert!(envelopes() < 1000, "{} envelopes went", envelopes());
        line.say(b"");
    });
    sender.line.hear();
    receive_each(&me, 0..PILE, 8);
    dismiss(sender);
}

fn a_pile_of_sends_holds_up_nothing_behind_it(transport: &'static str) {
    let (me, sender) = pile(transport, |parent, _| parent.send(LAST, ()).wait().unwrap());
    me.probe(LAST).wait().unwrap();
    me.receive(LAST, &mut [0u8; 0]).wait().unwrap();
    receive_each(&me, 0..PILE, 8);
    dismiss(sender);

    let (me, sender) = pile(transport, |parent, line| {
        parent.flush().wait().unwrap();
        line.say(b"");
    });
    sender.line.hear();
    receive_each(&me, 0..PILE, 8);
    dismiss(sender);
}
