//! Forming a group, and its own collective calls.

use std::net::TcpListener;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use ucg::ErrorKind::*;
use ucg::{Error, Group, Result};

use crate::ranks::*;

crate::cases! {
    once: threads_gather_in_order, nobody_leaves_a_barrier_early, calls_that_differ_fail_everywhere,
        a_timeout_names_the_missing_ranks, a_late_rank_0_fails_too, a_rank_that_left_is_named,
        ranks_meet_in_any_order, a_stranger_is_kept_out,
        a_stranger_at_the_address_neither_fills_nor_holds_a_rank, a_rendezvous_names_the_missing,
        a_rendezvous_refuses_muddled_ranks, a_rank_without_a_context_tells_the_others,
        impossible_groups_are_refused;
    each: ;
}

const SECRET: &[u8] = b"sixteen bytes or more";
const HASTY: Variables = &[("UCR_GROUP_TIMEOUT", "2s")];

fn gathers(group: &Group) {
    for len in [0, 3, Group::MAX_VALUE] {
        let expected: Vec<_> = (0..group.size()).map(|rank| vec![rank as u8; len]).collect();
        assert_eq!(group.all_gather(&expected[group.rank()]).unwrap(), expected);
    }
}

fn threads_gather_in_order() {
    for size in [1, 2, 9] {
        let groups = Group::threads(&context(&[]), size).unwrap();
        let threads: Vec<_> =
            groups.into_iter().map(|group| std::thread::spawn(move || gathers(&group))).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    }
}

fn nobody_leaves_a_barrier_early() {
    let arrived = AtomicUsize::new(0);
    run(&[TCP; 4], |group| {
        for round in 1..=40 {
            std::thread::sleep(Duration::from_millis((round % 4 == group.rank()).into()));
            arrived.fetch_add(1, SeqCst);
            group.barrier().unwrap();
            assert!(arrived.load(SeqCst) >= 4 * round);
        }
    });
}

fn calls_that_differ_fail_everywhere() {
    same(run(&[TCP; 3], |group| {
        let is_odd = group.rank() == 2;
        let other_call = if is_odd { group.barrier() } else { group.all_gather(b"a").map(drop) };
        let errors = [
            fails(
                other_call,
                InvalidUsage,
                "rank 2 came to a barrier, and rank 0 to an all-gather",
            ),
            fails(group.all_gather(&vec![0; 1 + usize::from(is_odd)]), InvalidUsage, "of 2 bytes"),
            fails(group.all_gather(&vec![0; 4096 + usize::from(is_odd)]), InvalidInput, "rank 2: "),
        ];
        gathers(&group);
        errors
    }));
}

fn a_timeout_names_the_missing_ranks() {
    let gave_up = Barrier::new(4);
    same(run(&[HASTY; 4], |group| {
        let is_late = group.rank() % 2 == 1;
        let early = (!is_late).then(|| group.barrier());
        gave_up.wait();
        let error = fails(
            early.unwrap_or_else(|| group.barrier()),
            TimedOut,
            "ranks 1, 3 did not come to a barrier",
        );
        assert_eq!(group.barrier(), Err(error.clone()));
        gave_up.wait();
        error
    }));
}

fn a_late_rank_0_fails_too() {
    let gave_up = Barrier::new(2);
    same(run(&[HASTY; 2], |group| {
        let early = (group.rank() == 1).then(|| group.barrier());
        gave_up.wait();
        let error =
            fails(early.unwrap_or_else(|| group.barrier()), TimedOut, "rank 0 did not come");
        gave_up.wait();
        error
    }));
}

fn a_rank_that_left_is_named() {
    for leaver in [0, 2] {
        run(&[TCP; 3], |group| {
            if group.rank() != leaver {
                fails(group.barrier(), PeerLost, &format!("rank {leaver} was lost"));
            }
        });
    }
}

/// A port of an address on loopback that no other test uses, so that it stays free.
fn free_address() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(2);
    let [.., high, low] = std::process::id().to_be_bytes();
    let host = format!("127.{}.{low}.{}", high | 1, NEXT.fetch_add(1, SeqCst));
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}

fn meet(variables: Variables, (rank, size): (usize, usize), address: &str) -> Result<Group> {
    Group::meet(&context(variables), rank, size, address, SECRET)
}

fn ranks_meet_in_any_order() {
    let address = free_address();
    together(3, |rank| {
        for (variables, last) in [(TCP, 0), (&[][..], 2)] {
            std::thread::sleep(Duration::from_millis(if rank == last { 100 } else { 0 }));
            gathers(&meet(variables, (rank, 3), &address).unwrap());
        }
    });
}

fn a_stranger_is_kept_out() {
    let address = free_address();
    together(2, |rank| {
        if rank == 1 {
            let stranger = Group::meet(&context(&[]), 1, 2, &address, b"the secret of another job");
            fails(stranger, Rejected, "has another secret");
        }
        gathers(&meet(&[], (rank, 2), &address).unwrap());
    });
}

fn a_stranger_at_the_address_neither_fills_nor_holds_a_rank() {
    for (len, kind, text) in
        [(64 << 20, Rejected, "another secret"), (1 << 20, TimedOut, "arrive whole")]
    {
        let (address, stranger) = (free_address(), context(TCP).worker().unwrap());
        let listener = stranger.listen(&address[..]).unwrap();
        std::thread::scope(|scope| {
            let rank = scope.spawn(|| fails(meet(HASTY, (1, 2), &address), kind, text));
            let guest = stranger.accept(listener.next().wait().unwrap()).unwrap();
            // Only the worker's owner may pack, and it makes no further call.
            let _unpacked = guest.send(0, ucp::Packed::new(std::io::repeat(0), len)).start();
            rank.join().unwrap();
        });
    }
}

fn a_rendezvous_names_the_missing() {
    let address = free_address();
    same(together(2, |rank| {
        fails(meet(HASTY, (2 * rank, 3), &address), TimedOut, "rank 1 did not come")
    }));
    fails(meet(HASTY, (1, 2), &address), TimedOut, "rank 0 did not come");
}

fn a_rendezvous_refuses_muddled_ranks() {
    for (places, text) in [
        ([(0, 3), (1, 3), (1, 3)], "two processes say that they are rank 1"),
        ([(0, 3), (1, 3), (2, 4)], "rank 2 of "),
        ([(0, 3), (1, 3), (3, 4)], "rank 3 came to a group of 3"),
    ] {
        let address = free_address();
        same(together(3, |index| fails(meet(&[], places[index], &address), InvalidUsage, text)));
    }
}

fn a_rank_without_a_context_tells_the_others() {
    let board = Board::new(2);
    together(2, |rank| match rank {
        0 => {
            _ = fails(
                Group::from_all_gather(&context(&[]), 0, 2, board.all_gather(0)),
                InvalidInput,
                "rank 1: a bad",
            )
        }
        _ => Group::decline(
            &Error::new(InvalidInput, "a bad setting".repeat(99)),
            2,
            board.all_gather(1),
        )
        .unwrap(),
    });
}

fn impossible_groups_are_refused() {
    let (context, address) = (context(&[]), free_address());
    fails(Group::threads(&context, 0), InvalidInput, "1 to 4096 ranks, not 0");
    fails(Group::threads(&context, 4097), InvalidInput, "1 to 4096 ranks");
    fails(Group::meet(&context, 2, 2, &address, SECRET), InvalidInput, "has no rank 2");
    fails(Group::meet(&context, 0, 2, &address, b"short"), InvalidInput, "at least 16 bytes");
    fails(Group::meet(&context, 0, 2, "127.0.0.1", SECRET), InvalidAddress, "a port");
    fails(Group::from_all_gather(&context, 0, 2, |_, _| Ok(())), Protocol, "malformed");
    fails(
        Group::from_all_gather(&context, 0, 2, |_, _| Err(Error::new(Io, "no MPI"))),
        Io,
        "no MPI",
    );
}
