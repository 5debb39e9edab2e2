//! Snapshots. They are of a whole process, so these tests have one of their own, and take turns.

use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs};

use ucp::raw::Match;
use ucp::snapshot::{self, Awaited, Queue, Volume};
use ucp::{Context, Settings, Snapshot, Worker};

const LONG: usize = 1 << 20;

static TURN: Mutex<()> = Mutex::new(());

fn pair(own: &[(&str, &str)]) -> [Worker; 2] {
    let mut settings = Settings::default();
    for (name, value) in [("UCX_NET_DEVICES", "lo")].iter().chain(own) {
        settings.set(name, value).unwrap();
    }
    [(); 2].map(|()| Context::with_settings(settings.clone()).unwrap().worker().unwrap())
}

/// The first view of `worker` of which `holds` is true.
#[track_caller]
fn seen(worker: &Worker, holds: impl Fn(&snapshot::Worker) -> bool) -> snapshot::Worker {
    let start = Instant::now();
    loop {
        worker.progress();
        let view = Snapshot::take().workers.into_iter().find(|it| it.id == worker.address().id());
        let view = view.unwrap();
        if holds(&view) {
            return view;
        }
        assert!(start.elapsed().as_secs() < 60, "{view:#?}");
    }
}

fn entries(queue: &Queue) -> Vec<(Awaited, u64, u64, u64)> {
    let all = queue.entries.iter();
    let mut all = Vec::from_iter(
        all.map(|it| (it.awaits, it.tag.as_ref().unwrap().bits, it.count, it.bytes)),
    );
    all.sort_by_key(|it| it.1);
    all
}

#[test]
fn what_waits_is_shown_without_its_data_and_goes_on_afterwards() {
    let _turn = ucs::lock(&TURN);
    for transport in ["shm", "tcp"] {
        let [alice, bob] = pair(&[("UCX_TLS", transport)]);
        let to_bob = alice.endpoint(bob.address()).unwrap();
        let receives = [(); 2].map(|()| bob.receive(1, vec![0u8; 16]).start());
        to_bob.send(2, "classified").wait().unwrap();
        let long = to_bob.send(3, vec![7u8; 16 * LONG]).start();

        let view = seen(&bob, |it| it.messages.count == 2 && it.receives.entries[0].longest > 0.05);
        let offered = (Awaited::Receive, 3, 1, 16 * LONG as u64);
        assert_eq!(entries(&view.receives), [(Awaited::Message, 1, 2, 32)]);
        assert_eq!(entries(&view.messages), [(Awaited::Receive, 2, 1, 10), offered]);
        assert_eq!(view.messages.entries[0].peer, Some(view.peers[0].id));
        assert_eq!(view.peers[0].name, Some(Snapshot::take().name));
        assert_eq!(view.peers[0].transports[0], transport);
        assert_eq!(entries(&seen(&alice, |it| !it.is_locked).sends), [offered]);
        assert!(!format!("{:?}", Snapshot::take()).contains("classified"));

        assert_eq!(bob.receive(3, vec![0u8; 16 * LONG]).start().wait().unwrap().0, [7; 16 * LONG]);
        long.wait().unwrap();
        drop(receives);
        seen(&bob, |it| (it.receives.count, it.messages.count) == (0, 1));
    }
}

#[test]
fn a_long_queue_is_counted_whole_and_listed_in_part() {
    let _turn = ucs::lock(&TURN);
    let [worker, _] = pair(&[]);
    let _receives = Vec::from_iter((0..100_000).map(|tag| worker.receive(tag, vec![0u8]).start()));
    let queue = seen(&worker, |it| !it.is_locked).receives;
    assert_eq!((queue.count, queue.entries.len()), (100_000, 1024));
}

#[test]
fn each_message_counts_once_whichever_way_it_goes_and_after_its_worker_has_closed() {
    let _turn = ucs::lock(&TURN);
    for transport in ["shm", "tcp"] {
        for own in [
            ("UCR_UNEXPECTED_MEMORY", "0"),
            ("UCR_UNEXPECTED_MEMORY", "200k"),
            ("UCX_RNDV_THRESH", "0"),
        ] {
            let before = Snapshot::take().traffic.total();
            let [alice, bob] = pair(&[("UCX_TLS", transport), own]);
            let to_bob = alice.endpoint(bob.address()).unwrap();
            let lengths = [0, 8, 1000, 5000, 70_000].repeat(60).into_iter().chain([LONG]);
            let sends =
                Vec::from_iter(lengths.clone().map(|len| to_bob.send(1, vec![1u8; len]).start()));
            seen(&bob, |it| it.messages.count > 0);
            for len in lengths.clone() {
                alice.progress();
                assert_eq!(bob.receive(1, &mut vec![0u8; len]).wait().unwrap().len, len);
            }
            let messages = sends.len() as u64;
            sends.into_iter().for_each(|it| _ = it.wait().unwrap());
            drop((to_bob, alice, bob));

            let (traffic, mut expected) = (Snapshot::take().traffic, before);
            expected += Volume { messages, bytes: lengths.sum::<usize>() as u64 };
            assert_eq!(traffic.total(), expected, "{transport} with {own:?}");
            assert_eq!(traffic.peers.iter().map(|it| it.sent).sum::<Volume>(), expected);
            assert_eq!(traffic.memory["host"], expected);
            assert_eq!(traffic.sizes.iter().map(|it| it.messages).sum::<u64>(), expected.messages);
        }
    }
}

#[test]
fn a_process_that_has_closed_its_workers_writes_no_more_until_it_makes_another() {
    const SETTING: &str = "UCR_REPORT_DIR";
    let take_all = |folder: &str| {
        fs::read_dir(folder).unwrap().map(|it| fs::remove_file(it.unwrap().path()).unwrap()).count()
    };
    if let Ok(folder) = env::var(SETTING) {
        for _ in 0..2 {
            drop(pair(&[(SETTING, &folder)]));
            assert_eq!(take_all(&folder), 1);
        }
        return;
    }
    // What a process does as it exits shows only from outside.
    let folder = format!("{}/parts-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    fs::create_dir_all(&folder).unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.arg("writes_no_more").env(SETTING, &folder).stderr(Stdio::inherit());
    let printed = String::from_utf8(child.output().unwrap().stdout).unwrap();
    let left = take_all(&folder);
    fs::remove_dir(&folder).unwrap();
    assert!(printed.contains("ok. 1 passed") && left == 0, "{left} left after {printed}");
}

#[test]
fn a_worker_is_shared_once_a_second_thread_has_used_it() {
    let _turn = ucs::lock(&TURN);
    let [alice, bob] = pair(&[]);
    alice.endpoint(bob.address()).unwrap().send(1, "the service thread takes this").wait().unwrap();
    assert!(!seen(&bob, |it| it.messages.count == 1).is_shared);
    std::thread::scope(|scope| _ = scope.spawn(|| _ = bob.progress()));
    assert!(seen(&bob, |it| !it.is_locked).is_shared);
}

#[test]
fn a_probe_waits_only_while_it_is_repeated() {
    let _turn = ucs::lock(&TURN);
    let [worker, _] = pair(&[]);
    seen(&worker, |it| {
        assert!(worker.enter().probe(Match { tag: 1, mask: !0, peer: None }).is_none());
        it.receives.entries.iter().any(|it| it.awaits == Awaited::Probe && it.longest > 1.0)
    });
    seen(&worker, |it| !it.is_locked && it.receives.count == 0);
}

#[test]
fn an_owner_that_sleeps_between_its_polls_is_told_from_one_that_spins() {
    let _turn = ucs::lock(&TURN);
    let [worker, _] = pair(&[]);
    seen(&worker, |it| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        it.sleeps_between_polls
    });
    seen(&worker, |it| {
        (0..100_000).for_each(|_| _ = worker.progress());
        !it.sleeps_between_polls
    });
}
