//! Messages that race with their receiver's falling asleep.
//!
//! There is no service thread, and the workers' timers are taken away, which is why these tests are
//! inside the crate. So nothing would make up for a lost wake-up, and the ping-pong would stop for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::wait::SPIN;
use crate::{Context, Endpoint, Settings};

/// Only a ping-pong that has stopped stands still for this long.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Waiter {
    Thread,
    #[cfg(feature = "tokio")]
    Task,
}

fn connected(transport: &str) -> [Endpoint; 2] {
    let mut settings = Settings::default();
    settings.set("UCX_TLS", transport).unwrap();
    settings.set("UCX_NET_DEVICES", "lo").unwrap();
    settings.set("UCR_SERVICE_THREAD", "n").unwrap();
    let context = Context::with_settings(settings).unwrap();
    let workers = [(); 2].map(|()| context.worker().unwrap());
    let ends = [0, 1].map(|it| workers[it].endpoint(workers[1 - it].address()).unwrap());
    let mut sends = ends.each_ref().map(|end| end.send(u64::MAX, ()).start());
    let mut receives = ends.each_ref().map(|end| end.receive(u64::MAX, ()).start());
    while (0..2).filter(|&it| sends[it].is_done() & receives[it].is_done()).count() < 2 {}
    // The periodic ones are set again only when they fire.
    workers.iter().for_each(|worker| _ = worker.enter().inspect().parts.reactor.clear_timers());
    ends
}

/// Spins for a time that falls on either side of the peer's going to sleep.
fn dawdle(round: u64) {
    let fraction = (round.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as u32;
    let until = Instant::now() + SPIN / 2 + 2 * SPIN * fraction / 1024;
    while Instant::now() < until {}
}

/// One side of a ping-pong on `tag`, which takes messages by receive and by claim in turn.
fn play(waiter: Waiter, peer: &Endpoint, tag: u64, serves: bool, rounds: u64, done: &AtomicU64) {
    let send = |round| {
        dawdle(round + tag);
        peer.send(tag, ()).start()
    };
    let is_mine = |round: u64| round.is_multiple_of(2) == serves;
    match waiter {
        Waiter::Thread => (0..rounds).for_each(|round| {
            match (is_mine(round), round % 4 < 2) {
                (true, _) => return send(round).wait().unwrap(),
                (false, true) => _ = peer.receive(tag, ()).wait().unwrap(),
                (false, false) => _ = peer.claim(tag).wait().unwrap(),
            }
            done.fetch_add(1, Relaxed);
        }),
        #[cfg(feature = "tokio")]
        Waiter::Task => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
            runtime.unwrap().block_on(async {
                for round in 0..rounds {
                    // Progress on the driver's own thread must not leave it asleep and unarmed.
                    if round % 3 == 0 {
                        peer.worker().progress();
                    }
                    match (is_mine(round), round % 4 < 2) {
                        (true, _) => send(round).await.unwrap(),
                        (false, true) => _ = peer.receive(tag, ()).await.unwrap(),
                        (false, false) => _ = peer.claim(tag).await.unwrap(),
                    }
                    done.fetch_add(u64::from(!is_mine(round)), Relaxed);
                }
            });
        }
    }
}

/// Plays a ping-pong for each of `waiters` at once, between one pair of workers. The full form has
/// `full` races on each transport.
fn race(waiters: &[Waiter], full: u64) {
    let is_full = std::env::var("UCR_TEST_FULL").is_ok_and(|value| value == "1");
    let rounds = if is_full { full } else { 3000 } / waiters.len() as u64;
    for transport in ["shm", "tcp"] {
        let (ends, done, mut players) = (connected(transport), Arc::new(AtomicU64::new(0)), vec![]);
        for (tag, &waiter) in (0..).zip(waiters) {
            for (peer, serves) in ends.clone().into_iter().zip([true, false]) {
                let done = done.clone();
                players
                    .push(thread::spawn(move || play(waiter, &peer, tag, serves, rounds, &done)));
            }
        }
        let mut last = (0, Instant::now());
        while !players.iter().all(thread::JoinHandle::is_finished) {
            thread::sleep(Duration::from_millis(20));
            let now = (done.load(Relaxed), Instant::now());
            last = if now.0 == last.0 { last } else { now };
            assert!(now.1 - last.1 < PATIENCE, "{transport}: wake-up {} was lost", now.0 + 1);
        }
        players.into_iter().for_each(|player| player.join().unwrap());
        let has_timers =
            |end: &Endpoint| end.worker().enter().inspect().parts.reactor.clear_timers();
        assert!(!ends.iter().any(has_timers), "{transport}: a timer could have hidden a loss");
    }
}

#[test]
fn a_thread_loses_no_wake_up() {
    race(&[Waiter::Thread], 1_000_000);
}

#[test]
fn threads_that_take_turns_to_lead_lose_no_wake_up() {
    race(&[Waiter::Thread; 3], 100_000);
}

#[test]
#[cfg(feature = "tokio")]
fn a_task_loses_no_wake_up() {
    race(&[Waiter::Task], 1_000_000);
}

#[test]
#[cfg(feature = "tokio")]
fn a_thread_and_two_runtimes_on_one_worker_lose_no_wake_up() {
    race(&[Waiter::Thread, Waiter::Task, Waiter::Task], 100_000);
}
