//! What connections take from the devices, by the kernel's own count.

use ucp::Worker;

use crate::lab::{Lab, ONE_RAIL, count, counter, run, worker};
use crate::process::Usage;

crate::cases! {
    connections_leave_nothing_behind,
    queue_pairs_are_made_on_first_use,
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
    let few_buffers = [ONE_RAIL, ("UCR_IB_RECEIVE_BUFFERS", "32"), ("UCR_IB_CACHE", "0")];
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
