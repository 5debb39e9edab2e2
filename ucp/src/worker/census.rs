//! The process's workers and teams, of all its contexts, and the snapshot of them.
//!
//! A snapshot holds the list's lock, so a worker is gone once it is removed, and is never dropped by whoever looks.
//! It never waits long for a worker, whose owner may be waiting for that lock.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use ucs::{Identity, Launch, lock, os};

use super::{Core, view};
use crate::select::Ledger;
use crate::snapshot::{Name, Readings, Snapshot, Worker};
use crate::stamp::Stamp;

/// How long a snapshot tries to get into the workers, and its pause between tries.
const PATIENCE: Duration = Duration::from_millis(400);
const PAUSE: Duration = Duration::from_micros(50);

/// A value of which each process has its own. A forked child never touches its parent's, whose locks may be held.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let (current, generation) = (self.0.load(Acquire), os::fork_generation());
            // SAFETY: a value that has been published is never freed.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|it| it.0 == generation) {
                return value;
            }
            let new = Box::into_raw(Box::new((generation, T::default())));
            if self.0.compare_exchange(current, new, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

pub struct Census {
    /// The environment is read once, and not on a thread of the library's.
    who: (Identity, Launch),
    started: Instant,
    lists: Mutex<Lists>,
}

#[derive(Default)]
struct Lists {
    workers: Vec<Arc<Core>>,
    teams: Vec<Arc<Readings>>,
    /// What the workers and the teams that have gone have done.
    ledger: Ledger,
    collectives: u64,
    workers_made: u64,
}

impl Default for Census {
    fn default() -> Self {
        let who = (Identity::current(), Launch::current());
        Self { who, started: Instant::now(), lists: Mutex::default() }
    }
}

impl Lists {
    fn forget_ended_teams(&mut self) {
        let ended = self.teams.extract_if(.., |readings| Arc::strong_count(readings) == 1);
        let named = ended.map(|readings| readings.read()).filter(|team| team.id.is_some());
        self.collectives += named.map(|team| team.ended).sum::<u64>();
    }
}

impl Census {
    pub fn get() -> &'static Self {
        static CENSUS: PerProcess<Census> = PerProcess::new();
        CENSUS.get()
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn workers_made(&self) -> u64 {
        lock(&self.lists).workers_made
    }

    pub fn add(&self, core: Arc<Core>) {
        let mut lists = lock(&self.lists);
        lists.workers.push(core);
        lists.workers_made += 1;
    }

    /// Removes a worker that has shut down, and keeps its `ledger`. Returns whether it was the last.
    pub fn remove(&self, core: &Arc<Core>, ledger: &Ledger) -> bool {
        let mut lists = lock(&self.lists);
        lists.workers.retain(|it| !Arc::ptr_eq(it, core));
        lists.ledger.merge(ledger);
        lists.workers.is_empty()
    }

    pub fn add_team(&self, readings: Arc<Readings>) {
        let mut lists = lock(&self.lists);
        if lists.teams.len() == lists.teams.capacity() {
            lists.forget_ended_teams();
            let live = lists.teams.len();
            lists.teams.reserve(live);
        }
        lists.teams.push(readings);
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut lists = lock(&self.lists);
        Stamp::advance(Instant::now());
        lists.forget_ended_teams();
        let (mut ledger, deadline) = (lists.ledger.clone(), Instant::now() + PATIENCE);
        let age = self.age().as_millis() as f64 / 1e3;
        let describe = |core: &Arc<Core>| {
            let mut worker = Worker { id: core.address().id(), quiet: age, ..Worker::default() };
            core.describe_owner(&mut worker);
            let mut look = || {
                core.look(|engine, is_slept_on| {
                    view::account(engine, &mut ledger);
                    view::describe(engine, &mut worker, is_slept_on);
                    if is_slept_on {
                        (worker.away, worker.sleeps_between_polls) = (0.0, false);
                    }
                })
            };
            let mut is_seen = os::between_forks(&mut look);
            while !is_seen && Instant::now() < deadline {
                std::thread::sleep(PAUSE);
                is_seen = os::between_forks(&mut look);
            }
            Worker { is_locked: !is_seen, is_shared: core.is_shared(), ..worker }
        };
        let workers = lists.workers.iter().map(describe).collect();
        let teams = Vec::from_iter(lists.teams.iter().map(|readings| readings.read()));
        let named = teams.iter().filter(|team| team.id.is_some());
        let collectives = lists.collectives + named.map(|team| team.ended).sum::<u64>();
        let (identity, Launch { ranks, job, .. }) = self.who.clone();
        let program = std::fs::read("/proc/self/comm").unwrap_or_default();
        Snapshot {
            version: Snapshot::VERSION,
            name: Name::of(identity).unwrap_or_default(),
            program: ucs::printable(program.trim_ascii_end()),
            job,
            ranks,
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3,
            age,
            has_exited: false,
            workers,
            teams,
            traffic: ledger.into_traffic(collectives),
        }
    }
}
