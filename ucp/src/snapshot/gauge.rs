//! How a library of collectives shows a team's progress. A snapshot reads it with no lock of that library's.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use ucs::lock;

use crate::stamp::Stamp;

/// One rank's membership of a team.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Team {
    /// The same for all the teams of one job, at each of its ranks.
    pub job: u64,
    /// The same at each rank of the team.
    pub key: u64,
    /// The number that its maker gave it, as an MPI does a communicator's. A job's first team has none.
    pub id: Option<u32>,
    /// The [worker](super::Worker::id) that carries its messages.
    pub worker: u64,
    /// This rank's number in the job.
    pub rank: u32,
    /// The numbers of its ranks in order, as the first and the last of each run.
    pub members: Vec<[u32; 2]>,
    /// How many of its collectives this rank has ended.
    pub ended: u64,
    /// The time since the last of those ended, or the one that waits began to.
    pub quiet: f64,
    /// The collective that waits.
    pub call: Option<Call>,
}

/// A collective that waits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// Its kind, as in `all-reduce`.
    pub name: String,
    /// The rank that it waits for in shared memory, which may itself wait for another.
    pub awaits: Option<u32>,
}

type WaitingCall = Option<(&'static str, Option<u32>)>;

/// What a gauge shares with snapshots.
pub struct Readings {
    team: Team,
    ended: AtomicU64,
    since: AtomicU32,
    waiting: Mutex<WaitingCall>,
}

impl Readings {
    pub fn read(&self) -> Team {
        // The count moves on under this lock if the call has waited, so the two agree.
        let waiting = lock(&self.waiting);
        Team {
            ended: self.ended.load(Relaxed),
            quiet: Stamp::from_bits(self.since.load(Relaxed)).age(),
            call: waiting.map(|(name, awaits)| Call { name: name.into(), awaits }),
            ..self.team.clone()
        }
    }
}

/// The writing end, from [`Gauge::new`]. The team is in snapshots until it is dropped.
pub struct Gauge {
    readings: Arc<Readings>,
    waiting: WaitingCall,
}

impl Gauge {
    pub(crate) fn with_readings(team: Team) -> (Self, Arc<Readings>) {
        let (ended, waiting) = Default::default();
        let readings =
            Arc::new(Readings { team, ended, since: Stamp::now().to_bits().into(), waiting });
        (Self { readings: readings.clone(), waiting: None }, readings)
    }

    /// The current collective, of the kind with this `name`, has to wait.
    pub fn wait(&mut self, name: &'static str, awaits: Option<u32>) {
        if self.waiting.is_none() {
            self.readings.since.store(Stamp::now().to_bits(), Relaxed);
        }
        if self.waiting.is_none_or(|it| it.1 != awaits) {
            self.waiting = Some((name, awaits));
            *lock(&self.readings.waiting) = self.waiting;
        }
    }

    /// The current collective has ended, well or not.
    #[inline(always)]
    pub fn end(&mut self) {
        let Readings { ended, since, waiting, .. } = &*self.readings;
        let mut shown = self.waiting.take().map(|_| lock(waiting));
        shown.iter_mut().for_each(|it| **it = None);
        ended.store(ended.load(Relaxed) + 1, Relaxed);
        since.store(Stamp::now().to_bits(), Relaxed);
    }
}
