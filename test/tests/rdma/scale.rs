//! Quiet peers on datagrams, busy ones on connected queue pairs, and the way between the two.

use std::time::{Duration, Instant};

use ucp::Worker;
use ucp::raw::Remote;
use ucr_test::{Endpoint, UNSERVED, assert_same};

use crate::cables::Fault;
use crate::lab::{
    ANY, Changes, Lab, ONE_RAIL, count, counter, device_counter, holding, pattern, rise, room,
    total, until, usual_worker, worker,
};
use crate::process::Usage;
use crate::resources::{census, objects};

crate::cases! {
    thirty_two_quiet_workers_have_one_queue_pair_and_one_completion_queue_each,
    busy_peers_get_queue_pairs_up_to_the_limit,
    idle_peers_give_their_queue_pairs_back,
    order_holds_while_peers_move_and_cables_lose_and_reorder,
    a_lost_datagram_is_sent_again_while_its_sender_is_away,
    a_peer_that_is_away_is_not_taken_for_a_failed_path,
    datagrams_move_to_the_other_rail,
    a_quiet_peer_with_no_path_left_fails,
    puts_that_the_limit_turns_into_messages_keep_their_order,
    without_the_socket_a_peer_may_pause,
    without_the_socket_a_completed_send_outlives_its_worker,
}

/// A slow emulator is then not taken for a silent peer.
const PATIENT: (&str, &str) = ("UCX_RC_TIMEOUT", "60s");
const QUIET: (&str, &str) = ("UCR_IB_BUSY", "inf");
/// One message of `LONGISH` bytes then makes a peer busy, however slow the emulator is.
const SOON_BUSY: (&str, &str) = ("UCR_IB_BUSY", "7k");
const LONGISH: usize = 8000;
const BRIEF_SILENCE: (&str, &str) = ("UCR_NETWORK_TIMEOUT", "4s");

fn connect(changes: Changes<'_>) -> Lab {
    Lab::between(&usual_worker(0, changes), &usual_worker(1, changes))
}

/// Those of the far worker's first rail, without the kernel's own.
fn far_pairs() -> usize {
    objects(1, "qp") - 1
}

fn thirty_two_quiet_workers_have_one_queue_pair_and_one_completion_queue_each() {
    const WORKERS: usize = 32;
    let idle = census();
    let hosts =
        [0, 1].map(|side| usual_worker(side, &[PATIENT, ("UCR_IB_RECEIVE_BUFFERS", "128")]));
    let workers = Vec::from_iter((0..WORKERS).map(|it| hosts[it % 2].context().worker().unwrap()));
    let (all, descriptors) = (Vec::from_iter(&workers), Usage::here().descriptors);
    let pairs =
        (0..WORKERS).flat_map(|from| (1..WORKERS).map(move |by| (from, (from + by) % WORKERS)));
    let ends =
        Vec::from_iter(pairs.map(|(from, to)| (from, to, Endpoint::new(all[from], all[to]))));
    let exchange = |round: usize| {
        let message = |from, to| pattern(((round * WORKERS + from) * WORKERS + to) as u64, 64);
        let start = |&(me, peer, ref end): &(usize, usize, Endpoint)| {
            let wanted = ucp::raw::Match { peer: Some(end.peer), ..ANY };
            let receive = end.receive(wanted, room(end, 64));
            (receive, end.send(0, holding(end, &message(me, peer))), message(peer, me))
        };
        for (receive, send, bytes) in Vec::from_iter(ends.iter().map(start)) {
            until(&all, "a message has passed", || receive.is_over() && send.is_over());
            assert_same(&receive.received(), &bytes, "a message");
        }
    };
    let sum = |name| hosts.iter().map(|host| total(host, name)).sum::<u64>() as usize;
    exchange(0);
    until(&all, "every pair has datagrams", || sum("datagram_paths") == ends.len());
    let (by_socket, by_datagram) = (sum("socket_sends"), sum("datagram_sends"));
    (1..3).for_each(exchange);
    assert_eq!(sum("socket_sends"), by_socket);
    assert!(sum("datagram_sends") >= by_datagram + 2 * ends.len());
    let held = |kind| (0..4).map(|device| objects(device, kind) - 1).sum::<usize>();
    assert_eq!((held("qp"), held("cq")), (WORKERS, WORKERS));
    // Beside a socket for each peer, a worker has its interface's poller and one completion channel.
    let most = descriptors + ends.len() + 2 * WORKERS;
    until(&all, "a peer costs one descriptor", || Usage::here().descriptors <= most);
    drop(ends);
    drop((workers, hosts));
    assert_eq!(census(), idle);
}

fn busy_peers_get_queue_pairs_up_to_the_limit() {
    let changes = [ONE_RAIL, PATIENT, SOON_BUSY, ("UCR_IB_IDLE", "inf")];
    let near = usual_worker(0, &changes);
    let far = usual_worker(1, &[&changes[..], &[("UCR_IB_MAX_CONNECTED", "2")]].concat());
    let labs = [(); 4].map(|()| Lab::between(&near.context().worker().unwrap(), &far));
    let all = Vec::from_iter(labs.iter().map(|lab| &lab.near.worker).chain([&far]));
    labs.iter().for_each(|lab| lab.pass(LONGISH));
    until(&all, "two peers are connected and two refused", || {
        total(&far, "proven_paths") == 2 && total(&near, "returned_paths") >= 2
    });
    // The far end would read and write these itself, if it had a queue pair left.
    for lab in &labs {
        lab.pass(100_000);
        Lab { near: lab.far.clone(), far: lab.near.clone() }.pass(100_000);
    }
    // It has one for datagrams, and one that binds windows.
    assert_eq!(far_pairs(), 2 + 2);
    assert_eq!(
        [&near, &far].map(|it| [total(it, "reads"), total(it, "failed_paths")]),
        [[0; 2]; 2]
    );
}

fn idle_peers_give_their_queue_pairs_back() {
    let lab @ Lab { near, far } =
        &connect(&[ONE_RAIL, PATIENT, SOON_BUSY, ("UCR_IB_IDLE", "500ms")]);
    for _ in 0..2 {
        let before = counter(near, "buffered_sends");
        lab.until("messages take a connected queue pair", || {
            lab.pass(LONGISH);
            counter(near, "buffered_sends") > before + 2
        });
        assert_eq!(rise(far, ["reads"], || lab.pass(100_000)), [1]);
        lab.until("only datagrams are left", || far_pairs() == 1);
        assert_eq!(rise(near, ["datagram_sends", "socket_sends"], || lab.pass(8)), [1, 0]);
    }
    assert_eq!([near, far].map(|side| counter(side, "failed_paths")), [0, 0]);
}

/// With no idle time, queue pairs are given back while messages are crossing them.
fn order_holds_while_peers_move_and_cables_lose_and_reorder() {
    let lab @ Lab { near, far } =
        &connect(&[ONE_RAIL, SOON_BUSY, ("UCR_IB_IDLE", "0"), ("UCX_RC_TIMEOUT", "500ms")]);
    let back = Lab { near: far.clone(), far: near.clone() };
    let _faults = [0, 1].map(|device| Fault::netem(device, "delay 1ms reorder 10% loss 1%"));
    let (mut seed, moves) = (0, count(4, 100) as u64);
    lab.until("the peers have moved often, and datagrams were lost", || {
        let messages =
            [8, 3000, 100, LONGISH, 8, 8, 500].map(|len| (seed += 1, pattern(seed, len)).1);
        let both = messages.iter().flat_map(|it| [lab, &back].map(|lab| (lab.start(it), it)));
        Vec::from_iter(both).iter().for_each(|(operations, bytes)| lab.finish(operations, bytes));
        counter(near, "returned_paths") >= moves
            && ["buffered_sends", "retransmissions"].iter().all(|it| counter(near, it) > moves)
    });
    assert!([near, far].iter().all(|it| it.enter().probe(ANY).is_none()), "a message came twice");
}

fn a_lost_datagram_is_sent_again_while_its_sender_is_away() {
    let lab @ Lab { near, far } = &connect(&[ONE_RAIL, PATIENT, QUIET, UNSERVED]);
    let (fault, bytes) = (Fault::netem(1, "loss 100%"), pattern(1, LONGISH));
    let [send, receive] = lab.start(&bytes);
    lab.succeed(&send);
    let (sent, by_socket) = (device_counter(0, "sent_pkts"), counter(near, "socket_sends"));
    until(&[&far.worker], "it is sent again", || device_counter(0, "sent_pkts") > sent);
    assert!(!receive.is_over());
    drop(fault);
    until(&[&far.worker], "it arrives", || receive.is_over());
    assert_same(&receive.received(), &bytes, "a message");
    assert_eq!(counter(near, "socket_sends"), by_socket);
}

fn a_peer_that_is_away_is_not_taken_for_a_failed_path() {
    let [near, far]: [Worker; 2] = [(0, "1s"), (1, "60s")]
        .map(|(side, time)| usual_worker(side, &[QUIET, UNSERVED, ("UCX_RC_TIMEOUT", time)]));
    let (lab, bytes) = (Lab::between(&near, &far), pattern(1, 100));
    let (before, start, mut started) = (total(&near, "socket_sends"), Instant::now(), Vec::new());
    // The far end's transport answers for as long as it has timers of its own, so one goes every few seconds.
    until(&[&near], "the socket stands in", || {
        started.resize_with(1 + start.elapsed().as_secs() as usize / 3, || lab.start(&bytes));
        total(&near, "socket_sends") > before
    });
    started.iter().for_each(|operations| lab.finish(operations, &bytes));
    lab.until("datagrams are back", || rise(&lab.near, ["datagram_sends"], || lab.pass(8)) == [1]);
    assert_eq!(["failed_paths", "proven_paths"].map(|it| total(&near, it)), [0, 0]);
}

fn datagrams_move_to_the_other_rail() {
    let lab @ Lab { near, .. } = &connect(&[QUIET, ("UCX_RC_TIMEOUT", "1s")]);
    let _fault = Fault::netem(1, "loss 100%");
    let before = device_counter(3, "rcvd_pkts");
    lab.until("the other rail carries them", || {
        rise(near, ["datagram_sends", "socket_sends"], || lab.pass(LONGISH)) == [1, 0]
    });
    lab.until("its device has counted them", || device_counter(3, "rcvd_pkts") > before);
    assert_eq!(counter(near, "proven_paths"), 0);
}

fn a_quiet_peer_with_no_path_left_fails() {
    let lab @ Lab { near, far } = &connect(&[QUIET]);
    let _faults = [1, 3].map(|device| Fault::netem(device, "loss 100%"));
    let watch = near.receive(ucp::raw::Match { peer: Some(near.peer), ..ANY }, room(near, 8));
    let _send = near.send(0, room(near, 8));
    lab.until("a request fails", || watch.is_over());
    let error = watch.outcome().result.as_ref().unwrap_err().to_string();
    // The end that finds it out first hangs up.
    assert!(counter(near, "failed_paths") + counter(far, "failed_paths") > 0, "{error}");
}

/// Both wait for the one queue pair, which the target refuses.
fn puts_that_the_limit_turns_into_messages_keep_their_order() {
    let changes = [ONE_RAIL, PATIENT];
    let far = worker(1, &[&changes[..], &[("UCR_IB_MAX_CONNECTED", "1")]].concat());
    let lab @ Lab { near, .. } = &Lab::between(&worker(0, &changes), &far);
    let region = lab.region(8);
    let (key, place) = (region.key(), Remote::At(region.address(0)));
    let puts = [1, 2].map(|it| near.put(&key, place.clone(), holding(near, &[it; 8])));
    puts.iter().chain([&near.flush()]).for_each(|it| lab.succeed(it));
    assert_eq!((region.read(), counter(near, "writes")), (vec![2; 8], 0));
}

fn without_the_socket_a_peer_may_pause() {
    let lab = connect(&[ONE_RAIL, QUIET, UNSERVED, BRIEF_SILENCE, ("UCX_RC_TIMEOUT", "2s")]);
    let (_silence, bytes) = (Fault::silence_sockets(&lab), pattern(1, 100));
    // With its answers lost, the far end seems stopped even while its transport has timers.
    let (fault, operations) = (Fault::netem(0, "loss 100%"), lab.start(&bytes));
    let start = Instant::now();
    until(&[&lab.near.worker], "a timeout has passed", || start.elapsed().as_secs() >= 4);
    drop(fault);
    lab.finish(&operations, &bytes);
    lab.pass(8);
}

fn without_the_socket_a_completed_send_outlives_its_worker() {
    let lab = connect(&[ONE_RAIL, QUIET, PATIENT, BRIEF_SILENCE]);
    let (_silence, bytes) = (Fault::silence_sockets(&lab), pattern(1, 100));
    let (fault, [send, receive]) = (Fault::netem(1, "loss 100%"), lab.start(&bytes));
    lab.succeed(&send);
    let Lab { near, far } = lab;
    std::thread::scope(|scope| {
        scope.spawn(|| (std::thread::sleep(Duration::from_millis(300)), drop(fault)));
        drop((send, near));
    });
    until(&[&far.worker], "it arrives", || receive.is_over());
    assert_same(&receive.received(), &bytes, "a message");
}
