//! More messages than a receiver wants, and more ranks than cores.

use std::collections::{HashMap, VecDeque};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use ucp::{Address, Endpoint, Tags, Worker};
use ucr_test::assert_same;

use crate::heap;
use crate::process::{Line, Process, Usage};
use crate::rig::*;

crate::cases! {
    a_flood_of_tiny_messages_levels_off_at_the_credit: BOTH;
    a_flood_of_medium_messages_levels_off_at_the_credit: BOTH;
    sixty_four_floods_stay_within_the_bound: BOTH;
    short_reads_of_a_long_write_keep_little_of_it: BOTH;
    thirty_two_ranks_on_two_cores_finish_an_all_to_all: BOTH;
}

const WINDOW: usize = 64;

/// Runs `body` on each rank, with endpoints to all of them. The ranks meet on their lines `meetings` times.
pub fn on_ranks(
    count: usize,
    transport: &str,
    meetings: usize,
    body: impl Fn(usize, Vec<Endpoint>, &Line),
) {
    let start = |rank| {
        Process::fork(|line| {
            let worker = worker(transport);
            line.say(&worker.address().to_bytes());
            let peers =
                (0..count).map(|_| worker.endpoint(&line.hear_address()).unwrap()).collect();
            drop(worker);
            body(rank, peers, line);
        })
    };
    let ranks: Vec<_> = (0..count).map(start).collect();
    for address in ranks.iter().map(|rank| rank.line.hear()).collect::<Vec<_>>() {
        ranks.iter().for_each(|rank| rank.line.say(&address));
    }
    for _ in 0..meetings {
        ranks.iter().for_each(|rank| _ = rank.line.hear());
        ranks.iter().for_each(|rank| rank.line.say(b""));
    }
    ranks.into_iter().for_each(Process::join);
}

/// A process that sends with a fixed window, says when all of that waits for receives, and sends a
/// thousand more. Its last message is empty.
pub fn flooder(target: &Address, transport: &str, len: usize) -> Process {
    Process::fork(|line| {
        let worker = worker(transport);
        let (peer, mut open) = (worker.endpoint(target).unwrap(), VecDeque::new());
        let held_back = || worker.counters().iter().map(|it| it.fallbacks).sum::<u64>() as usize;
        let (mut tag, mut end, data) = (0, u64::MAX, pattern(0, len));
        line.hear();
        let log = log_of(|| {
            while tag < end {
                let message = [&tag.to_le_bytes(), &data[8..]].concat();
                open.push_back(peer.send(tag, message).start());
                tag += 1;
                let Some(mut oldest) = open.pop_front_if(|_| tag >= WINDOW as u64) else {
                    continue;
                };
                if end == u64::MAX {
                    until(&worker, || oldest.is_done() || held_back() >= WINDOW);
                }
                if end == u64::MAX && !oldest.is_done() {
                    // A shorter refusal is not worth a warning, if it ends because the budget grows.
                    worker.probe(0).wait_for(std::time::Duration::from_millis(1100)).unwrap_err();
                    line.say(b"");
                    end = tag + 1000;
                }
                oldest.wait().unwrap();
            }
            open.into_iter().for_each(|send| _ = send.wait().unwrap());
            peer.send_synchronous(tag, ()).wait().unwrap();
        });
        assert_eq!(log.lines().count(), 1, "{log}");
        assert!(log.contains("UCR_UNEXPECTED_MEMORY"), "{log}");
    })
}

/// Receives all that the flooders send, which must be whole and in order.
pub fn drain(me: &Worker, flooders: Vec<Process>, len: usize) {
    let (mut next, mut buffer, data) = (HashMap::new(), vec![0u8; len], pattern(0, len));
    let mut left = flooders.len();
    while left > 0 {
        let envelope = me.receive(Tags::ANY, &mut buffer).wait().unwrap();
        let tag: &mut u64 = next.entry(envelope.source).or_default();
        assert_eq!(envelope.tag, *tag);
        if envelope.len == 0 {
            left -= 1;
        } else {
            assert!(buffer[..8] == tag.to_le_bytes() && buffer[8..envelope.len] == data[8..]);
        }
        *tag += 1;
    }
    flooders.into_iter().for_each(Process::join);
}

fn flood(transport: &str, senders: usize, len: usize) {
    let me = worker(transport);
    let flooders: Vec<_> = (0..senders).map(|_| flooder(me.address(), transport, len)).collect();
    let before = Usage::here().memory;
    flooders.iter().for_each(|flooder| flooder.line.say(b""));
    flooders.iter().for_each(|flooder| _ = flooder.line.hear());
    let grown = Usage::here().memory - before;
    // Beside its credit a connection has its buffers and its window's envelopes.
    let credit = (64 << 20) + senders * (64 << 10);
    eprintln!(
        "{senders} floods of {len} B took {} KiB; the credit is {} KiB",
        grown >> 10,
        credit >> 10
    );
    assert!((credit / 4..credit + (2 << 20) + senders * (128 << 10)).contains(&grown));
    drain(&me, flooders, len);
}

fn a_flood_of_tiny_messages_levels_off_at_the_credit(transport: &'static str) {
    flood(transport, 1, 8);
}

fn a_flood_of_medium_messages_levels_off_at_the_credit(transport: &'static str) {
    flood(transport, 1, 6000);
}

fn sixty_four_floods_stay_within_the_bound(transport: &'static str) {
    flood(transport, 64, 2000);
}

fn short_reads_of_a_long_write_keep_little_of_it(transport: &'static str) {
    let (me, data) = (worker(transport), pattern(1, 10 * LONG));
    let (process, address) =
        peer_with(&me, || worker(transport), |parent, _| parent.write(&data).wait().unwrap());
    let (peer, before, mut buffer) = (me.endpoint(&address).unwrap(), heap::live(), [0u8; 5000]);
    for wanted in data.chunks(buffer.len()) {
        peer.read_full(&mut buffer[..wanted.len()]).wait().unwrap();
        assert_same(&buffer[..wanted.len()], wanted, "the stream");
        assert!(heap::live() < before + (3 << 19), "it keeps {} bytes", heap::live() - before);
    }
    process.join();
}

/// The ranks spin on their requests, as MPI's do.
fn thirty_two_ranks_on_two_cores_finish_an_all_to_all(transport: &'static str) {
    let (allowed, mut two) = (sched_getaffinity(Pid::this()).unwrap(), CpuSet::new());
    let cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap());
    cores.take(2).for_each(|core| two.set(core).unwrap());
    sched_setaffinity(Pid::this(), &two).unwrap();
    on_ranks(32, transport, 1, |rank, peers, line| {
        for (tag, len) in (0..).zip([8, 4000, 200_000].repeat(by_form(1, 10))) {
            let data = |from, to| pattern(tag << 16 | (from << 8 | to) as u64, len);
            let receives: Vec<_> =
                peers.iter().map(|it| it.receive(tag, vec![0u8; len]).start()).collect();
            let sends: Vec<_> =
                (0..).zip(&peers).map(|(to, it)| it.send(tag, data(rank, to)).start()).collect();
            for (from, (mut receive, mut send)) in receives.into_iter().zip(sends).enumerate() {
                while !(receive.is_done() && send.is_done()) {}
                assert_same(&receive.wait().unwrap().0, &data(from, rank), "a block");
                send.wait().unwrap();
            }
        }
        line.meet();
    });
}
