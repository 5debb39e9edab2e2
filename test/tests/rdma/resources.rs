//! What connections take from the devices, by the kernel's own count.

use ucp::Worker;

use crate::lab::{
    Changes, Lab, NO_COPYING, ONE_RAIL, count, counter, device_counter, pattern, run, until, worker,
};
use crate::process::Usage;

crate::cases! {
    connections_leave_nothing_behind,
    queue_pairs_are_made_on_first_use,
    a_worker_has_one_completion_queue_on_each_rail,
    completions_fit_while_their_worker_is_away,
    a_completion_queue_that_cannot_grow_is_joined_by_another,
    receive_memory_does_not_grow_with_the_peers,
}

pub fn census() -> String {
    run("rdma resource show")
}

/// How many objects of a `kind`, such as `qp`, the device `rxe{number}` has.
pub fn objects(number: usize, kind: &str) -> usize {
    let line = run(&format!("rdma resource show rxe{number}"));
    line.split(' ').skip_while(|word| *word != kind).nth(1).unwrap().parse().unwrap()
}

fn connections_leave_nothing_behind() {
    let idle = census();
    let few_buffers =
        [ONE_RAIL, ("UCR_IB_RECEIVE_BUFFERS", "32"), ("UCR_IB_CACHE", "0"), NO_COPYING];
    let workers = [0, 1].map(|side| worker(side, &few_buffers));
    let cycle = |[near, far]: &[Worker; 2]| {
        let lab = Lab::between(near, far);
        lab.pass(20_000);
        [lab.near.close(), lab.far.close()].iter().for_each(|close| lab.succeed(close));
        let is_connected = |side: &ucr_test::Endpoint| side.enter().is_connected(side.peer);
        lab.until("they have parted", || !is_connected(&lab.near) && !is_connected(&lab.far));
        lab
    };
    // Beside the kernel's own queue pair, the sender keeps the one that binds its windows.
    let settled = |lab: Lab| {
        lab.until("the queue pairs are gone", || (objects(0, "qp"), objects(1, "qp")) == (2, 1));
        (census(), Usage::here().descriptors)
    };
    let before = settled(cycle(&workers));
    // A rail replaces its shared queue after every 16.
    let cycles = count(32, 1000);
    (1..cycles).for_each(|_| drop(cycle(&workers)));
    let last = cycle(&workers);
    assert_eq!(counter(&last.far, "reads"), cycles as u64 + 1);
    assert_eq!(settled(last), before);
    drop(workers);
    assert_eq!(census(), idle);
}

fn queue_pairs_are_made_on_first_use() {
    let [near, far] = [0, 1].map(|side| worker(side, &[ONE_RAIL]));
    let _unused = ucr_test::Endpoint::new(&near, &far);
    assert_eq!(objects(1, "qp"), 1);
    let lab = Lab::between(&near, &far);
    assert_eq!(objects(1, "qp"), 2);
    lab.pass(100_000);
    assert_eq!(objects(1, "qp"), 3);
}

/// Connects one far worker to so many `peers`.
fn star(peers: usize, changes: Changes<'_>) -> Vec<Lab> {
    let [near, far] = [0, 1].map(|side| worker(side, changes));
    (0..peers).map(|_| Lab::between(&near.context().worker().unwrap(), &far)).collect()
}

fn a_worker_has_one_completion_queue_on_each_rail() {
    let held = |kind| [1, 3].map(|device| objects(device, kind) - 1);
    let labs = star(6, &[]);
    labs.iter().for_each(|lab| lab.pass(200_000));
    assert_eq!((held("qp"), held("cq")), ([12, 12], [1, 1]));
    let other = Lab::between(&labs[0].near.worker, &labs[0].far.worker.context().worker().unwrap());
    other.pass(200_000);
    assert_eq!(held("cq"), [2, 2]);
    let before = Usage::here().descriptors;
    let one_more = Lab::between(&labs[1].near.worker, &other.far.worker);
    one_more.pass(200_000);
    one_more.until("each end has only its socket", || Usage::here().descriptors <= before + 2);
}

/// With buffers of its own, a connection claims 160 entries, and the first gets a queue of 255.
fn completions_fit_while_their_worker_is_away() {
    const PEERS: usize = 40;
    const EACH: usize = 7;
    let unserved = [ONE_RAIL, ("UCR_IB_SHARED_RECEIVES", "n"), ("UCR_SERVICE_THREAD", "n")];
    let (labs, bytes) = (star(PEERS, &unserved), pattern(1, 8));
    let before = device_counter(1, "rdma_recvs");
    let senders: Vec<_> = labs.iter().map(|lab| &lab.near.worker).collect();
    let started: Vec<_> = labs.iter().map(|lab| [(); EACH].map(|()| lab.start(&bytes))).collect();
    let arrived = || (device_counter(1, "rdma_recvs") - before) as usize;
    until(&senders, "the adapter has every message", || arrived() >= PEERS * EACH);
    started.iter().flatten().for_each(|operations| labs[0].finish(operations, &bytes));
    assert_eq!((objects(1, "cq") - 1, counter(&labs[0].far, "failed_paths")), (1, 0));
}

/// Soft-RoCE allows 32,767 entries, and each peer here claims 2,176.
fn a_completion_queue_that_cannot_grow_is_joined_by_another() {
    let mut labs = star(16, &[ONE_RAIL, ("UCR_IB_QUEUE_PAIRS", "16"), ("UCX_RC_TIMEOUT", "8s")]);
    labs.iter().for_each(|lab| lab.pass(100_000));
    assert_eq!((objects(1, "qp") - 1, objects(1, "cq") - 1), (16 * 17, 2));
    labs.iter().for_each(|lab| lab.pass(100_000));
    let far = labs[0].far.worker.clone();
    assert_eq!(counter(&labs[0].far, "failed_paths"), 0);
    labs.clear();
    until(&[&far], "the queues are gone", || objects(1, "cq") == 1);
}

fn receive_memory_does_not_grow_with_the_peers() {
    for (shared, growth) in [("y", 0), ("n", 4)] {
        let changes = [ONE_RAIL, ("UCR_IB_SHARED_RECEIVES", shared)];
        let first = Lab::new(&changes);
        let (context, before) = (first.near.worker.context(), objects(1, "mr"));
        let others = [(); 4].map(|()| Lab::between(&context.worker().unwrap(), &first.far.worker));
        others.iter().for_each(|lab| lab.pass(8000));
        assert_eq!(objects(1, "mr") - before, growth);
    }
}
