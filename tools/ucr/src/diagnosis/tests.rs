//! Jobs that are made up, for the cases that real ones are slow or unsure to show. `test/mpi/inspection.py` has those.

use serde_json::{Value, json};
use ucp::Snapshot;
use ucp::snapshot::Worker;

use super::*;

/// A rank of Open MPI that has polled with nothing to do for 30 s.
pub struct Rank(pub Value);

pub fn name(rank: u32) -> Value {
    json!({"rank": rank, "host": "node", "process": 100 + rank})
}

pub fn rank(rank: u32, ranks: u32) -> Rank {
    let (mut snapshot, mut worker) = (json!(Snapshot::default()), json!(Worker::default()));
    let near = [rank.checked_sub(1), Some(rank + 1), Some(0)]
        .into_iter()
        .flatten()
        .filter(|&it| it < ranks);
    let peer = |it| json!({"id": it, "name": name(it), "transports": ["shm"], "sent": {"messages": 0, "bytes": 0}});
    (worker["id"], worker["mpi"], worker["peers"]) =
        (rank.into(), "Open MPI".into(), near.map(peer).collect());
    (worker["polling"], worker["quiet"]) = (30.into(), 30.into());
    (snapshot["version"], snapshot["program"]) = (Snapshot::VERSION.into(), "test".into());
    (snapshot["name"], snapshot["ranks"], snapshot["workers"]) =
        (name(rank), ranks.into(), json!([worker]));
    Rank(snapshot)
}

impl Rank {
    pub fn worker(mut self, change: impl FnOnce(&mut Value)) -> Self {
        change(&mut self.0["workers"][0]);
        self
    }

    fn queue(self, (queue, awaits): (&str, &str), peer: Option<u32>, mpi: Value) -> Self {
        let tag = json!({"bits": 0, "mask": 0, "mpi": mpi});
        let entry = json!({"awaits": awaits, "tag": tag, "peer": peer, "count": 1, "bytes": 4, "longest": 30, "shortest": 30});
        self.worker(|it| {
            it[queue]["entries"].as_array_mut().unwrap().push(entry);
            it[queue]["count"] = it[queue]["entries"].as_array().unwrap().len().into();
        })
    }

    pub fn receive(self, source: impl Into<Option<u32>>, tag: i32) -> Self {
        self.queue(
            ("receives", "message"),
            None,
            json!({"communicator": 0, "source": source.into(), "tag": tag}),
        )
    }

    fn in_barrier(self, source: u32) -> Self {
        let tag = json!({"communicator": 0, "source": source, "tag": -16, "collective": "barrier"});
        self.queue(("receives", "message"), None, tag)
    }

    fn holding(self, source: u32, tag: i32) -> Self {
        self.queue(
            ("messages", "receive"),
            Some(source),
            json!({"communicator": 0, "source": source, "tag": tag}),
        )
    }

    fn away(self, seconds: u32) -> Self {
        self.worker(|it| it["away"] = seconds.into())
    }

    fn in_team(mut self, ended: u32, call: Option<&str>) -> Self {
        let (rank, last) = (&self.0["name"]["rank"], self.0["ranks"].as_u64().unwrap() - 1);
        let call = call.map(|name| json!({"name": name}));
        self.0["teams"] = json!([{"job": 1, "key": 2, "id": 0, "worker": 1 << 30, "rank": rank, "members": [[0, last]],
            "ended": ended, "quiet": 30, "call": call}]);
        self
    }

    pub fn build(self) -> Process {
        serde_json::from_value::<Snapshot>(self.0).unwrap().into()
    }
}

fn found(ranks: impl IntoIterator<Item = Rank>) -> Vec<String> {
    let jobs = Job::all(ranks.into_iter().map(Rank::build).collect());
    jobs.iter().flat_map(|job| findings(&Waits::of(job), PATIENCE)).map(|it| it.text).collect()
}

const NOTHING: [&str; 0] = [];

#[test]
fn waiting_for_a_slower_rank_is_no_finding_until_it_has_been_away_for_minutes() {
    let job = |seconds| {
        [
            rank(0, 3).receive(1, 12).holding(1, 11),
            rank(1, 3).receive(2, 1),
            rank(2, 3).away(seconds),
        ]
    };
    assert_eq!(found(job(100)), NOTHING);
    assert_eq!(
        found(job(300))[0],
        "rank 2 (process 102 on node) has been outside the library for 5 min. That holds up ranks 0 and 1."
    );
    assert_eq!(found([rank(0, 2).away(300), rank(1, 2).away(300)]), NOTHING);
}

#[test]
fn a_message_that_came_early_is_no_mismatch_while_its_sender_is_absent() {
    use super::findings::Kind::{Mismatch, Outside, Stopped};
    let kinds = |source: Option<u32>, sender: &Process| {
        let jobs =
            Job::all(vec![rank(0, 2).receive(source, 12).holding(1, 11).build(), sender.clone()]);
        Vec::from_iter(findings(&Waits::of(&jobs[0]), PATIENCE).iter().map(|it| it.kind))
    };
    let away = rank(1, 2).away(300).build();
    for source in [Some(1), None] {
        assert_eq!(kinds(source, &away), [Outside]);
        assert_eq!(kinds(source, &Process { state: Response::Stopped, ..away.clone() }), [Stopped]);
    }
    // It may be in MPICH's MPI_Finalize.
    assert_eq!(kinds(Some(1), &Process { awaits_launcher: None, ..away }), [Outside, Mismatch]);
}

#[test]
fn receives_that_are_only_posted_early_are_no_cycle() {
    let pair = || [rank(0, 3).receive(1, 1), rank(1, 3).receive(0, 1)];
    let cycle = "ranks 0 and 1 wait for each other: rank 0 waits for tag 1 from rank 1; rank 1 waits for tag 1 from rank 0.";
    assert_eq!(found(pair()), [cycle]);
    for field in ["polling", "quiet"] {
        assert_eq!(
            found(pair().map(|it| it.worker(|it| it[field] = 0.into()))),
            NOTHING,
            "{field}"
        );
    }
    for third in [Some(2), None] {
        let [first, second] = pair();
        assert_eq!(found([first.receive(third, 2), second, rank(2, 3).away(5)]), NOTHING);
    }
}

#[test]
fn ranks_that_sleep_between_their_polls_are_no_finding_until_the_patience_has_passed() {
    let poller = |own: u32| {
        rank(own, 2).receive(1 - own, 1).worker(|it| it["sleeps_between_polls"] = true.into())
    };
    let jobs = Job::all(vec![poller(0).build(), poller(1).build()]);
    let count = |patience| findings(&Waits::of(&jobs[0]), patience).len();
    assert_eq!((count(PATIENCE), count(std::time::Duration::from_secs(10))), (0, 1));
}

#[test]
fn sleeping_between_polls_with_nothing_open_is_a_finding_at_once_only_in_open_mpi() {
    for (mpi, count) in [("Open MPI".into(), 1), (Value::Null, 0)] {
        let sleeper =
            rank(1, 2).worker(|it| (it["sleeps_between_polls"], it["mpi"]) = (true.into(), mpi));
        let jobs = Job::all(vec![rank(0, 2).receive(1, 1).build(), sleeper.build()]);
        assert_eq!(findings(&Waits::of(&jobs[0]), PATIENCE).len(), count);
    }
}

#[test]
fn a_thread_that_listens_beside_others_is_no_finding_until_the_patience_has_passed() {
    let listener =
        |own: u32| rank(own, 2).receive(1 - own, 1).worker(|it| it["is_shared"] = true.into());
    let jobs = Job::all(vec![listener(0).build(), listener(1).build()]);
    let count = |patience| findings(&Waits::of(&jobs[0]), patience).len();
    assert_eq!((count(PATIENCE), count(std::time::Duration::from_secs(10))), (0, 1));

    let beside_a_library = |own: u32| {
        let (mut it, mut other) = (rank(own, 2).receive(1 - own, 1), json!(Worker::default()));
        (other["id"], other["quiet"], other["is_shared"]) = (9.into(), 30.into(), true.into());
        it.0["workers"].as_array_mut().unwrap().push(other);
        it
    };
    assert_eq!(found([0, 1].map(beside_a_library)).len(), 1);
}

#[test]
fn a_rank_that_was_not_asked_is_taken_to_go_on() {
    assert_eq!(found([rank(0, 3).receive(2, 1), rank(1, 3).receive(None, 1)]), NOTHING);
    let long = rank(0, 3).receive(2, 1).worker(|it| {
        (it["polling"], it["quiet"], it["receives"]["entries"][0]["shortest"]) =
            (600.into(), 600.into(), 600.into())
    });
    assert!(
        found([long])[0]
            .starts_with("rank 0 waits for tag 1 from rank 2, and has for 10 min. The other side")
    );
}

#[test]
fn mpich_may_wait_for_a_neighbour_unseen() {
    let on = |host: &str, mut it: Rank| {
        it.0["name"]["host"] = host.into();
        it.worker(|it| (it["mpi"], it["peers"]) = ("MPICH".into(), json!([])))
    };
    let job = |third| {
        [
            on("a", rank(0, 3).receive(1, 1)),
            on("b", rank(1, 3).receive(0, 1)),
            on(third, rank(2, 3).away(5)),
        ]
    };
    assert_eq!((found(job("a")).len(), found(job("c")).len()), (0, 1));
}

#[test]
fn a_cause_explains_those_that_wait_behind_it() {
    let job = [
        rank(0, 4).receive(1, 12).holding(1, 11),
        rank(1, 4).in_barrier(0),
        rank(2, 4).in_barrier(1),
        rank(3, 4).in_barrier(2),
    ];
    assert_eq!(
        found(job),
        ["rank 0 waits for tag 12 from rank 1, which sent tag 11. That holds up ranks 2 and 3."]
    );
    let lost =
        |it: Rank| it.receive(0, 1).worker(|it| it["peers"][0]["failure"] = "it died".into());
    assert_eq!(
        found([lost(rank(1, 2))]),
        ["rank 1 waits for tag 1 from rank 0, which is lost: it died."]
    );
    assert!(
        found([rank(0, 2).receive(1, 1), rank(1, 2)])[0]
            .contains("but rank 1 (process 101 on node) polls")
    );
    assert!(
        found([0, 1].map(|it| rank(it, 2).receive(None, 1)))[0]
            .starts_with("nothing that these ranks wait for")
    );
}

#[test]
fn a_collective_names_who_has_not_come_once_that_rank_is_stuck_too() {
    let job = |last: Rank| {
        (0..3).map(|it| rank(it, 4).in_team(6, Some("all-reduce"))).chain([last.in_team(6, None)])
    };
    assert_eq!(found(job(rank(3, 4).away(5))), NOTHING);
    assert_eq!(
        found(job(rank(3, 4).receive(0, 9))),
        [
            "ranks 0-2 wait in the all-reduce of MPI_COMM_WORLD for rank 3, which has not entered it: \
          rank 3 (process 103 on node) waits for tag 9 from rank 0."
        ]
    );
}

#[test]
fn a_ring_of_ten_thousand_is_one_short_finding() {
    let found = found((0..10_000).map(|it| rank(it, 10_000).receive((it + 1) % 10_000, 1)));
    assert!(
        matches!(&found[..], [it] if it.starts_with("ranks 0-9999 wait for each other") && it.len() < 250)
    );
}
