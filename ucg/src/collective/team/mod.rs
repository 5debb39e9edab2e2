//! A job, and its teams: the ranks that call collectives together.

mod counters;
mod gauge;
mod lifecycle;
mod liveness;
mod locked;
mod mismatch;
mod outcome;
mod queue;
mod resources;
mod roster;
mod setup;
mod waiting;
mod wire;

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use ucp::{Context, Endpoint, Worker};
use ucs::{Error, Result, error, lock};
use uct::Pending;

pub use self::counters::Counters;
use self::locked::Locked;
pub use self::outcome::Outcome;
pub use self::queue::Completion;
use self::queue::{Identity, Queue};
use self::resources::Resources;
use self::roster::Roster;
pub use self::waiting::Caller;
use super::call::Call;
use super::schedule::Peer;
use crate::polling::spin_with;

/// One rank's side of all the ranks that may form teams. Clones share it.
#[derive(Clone)]
pub struct Job(Arc<JobState>);

struct JobState {
    resources: Arc<Resources>,
    /// The teams that have calls pending, and whether there are any.
    busy: Mutex<Vec<Arc<TeamState>>>,
    is_busy: AtomicBool,
    has_thread: Mutex<bool>,
    /// How many teams there have been with each hash of an id and members.
    generations: Mutex<HashMap<u64, u64>>,
}

/// One rank's membership of a team. Clones share it, and any thread may use it.
///
/// All its ranks start the same calls in the same order. A failure ends the team: the other ranks
/// are told, and every later call fails.
#[derive(Clone)]
pub struct Team {
    job: Job,
    state: Arc<TeamState>,
}

struct TeamState {
    identity: Identity,
    queue: Locked<Queue>,
}

impl Job {
    /// The most bytes in an [introduction](Job::introduction).
    pub const INTRODUCTION: usize = roster::INTRODUCTION;

    /// What the other ranks must know of the one that has `worker`. It holds a secret. Teams use
    /// that worker's tags from 2²⁰ on.
    pub fn introduction(worker: &Worker) -> Result<Vec<u8>> {
        roster::introduction(worker)
    }

    /// The job of the ranks with these `introductions`, which may be padded. It connects to none of
    /// them.
    pub fn new(worker: &Worker, rank: usize, introductions: &[&[u8]]) -> Result<Self> {
        let resources = Arc::new(Resources::new(Roster::new(worker, rank, introductions)?));
        let (busy, is_busy, has_thread, generations) = Default::default();
        Ok(Self(Arc::new(JobState { resources, busy, is_busy, has_thread, generations })))
    }

    /// All the ranks of a job in this process, in order, each on a new worker.
    pub fn threads(context: &Context, size: usize) -> Result<Vec<Self>> {
        let workers = (0..size).map(|_| context.worker()).collect::<Result<Vec<_>>>()?;
        let all = workers.iter().map(Self::introduction).collect::<Result<Vec<_>>>()?;
        let all: Vec<_> = all.iter().map(Vec::as_slice).collect();
        workers.iter().enumerate().map(|(rank, worker)| Self::new(worker, rank, &all)).collect()
    }

    fn roster(&self) -> &Roster {
        &self.0.resources.roster
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.roster().me() as usize
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.roster().size()
    }

    /// Its worker.
    pub fn worker(&self) -> &Worker {
        self.roster().worker()
    }

    /// The team of this host's ranks, whose first call gives the host its shared memory. Only teams
    /// whose first call comes after that one use it. A job has one such team, this or
    /// [`Job::whole`].
    pub fn host(&self) -> Team {
        self.founding(self.roster().neighbours().to_vec())
    }

    /// As [`Job::host`], with all the ranks.
    pub fn whole(&self) -> Team {
        self.founding((0..self.size() as Peer).collect())
    }

    fn founding(&self, peers: Vec<Peer>) -> Team {
        let rank = peers.binary_search(&self.roster().me()).expect("a rank is in its own job");
        self.with(Identity {
            resources: self.0.resources.clone(),
            key: 1,
            peers,
            rank,
            is_founding: true,
        })
    }

    /// A team of these ranks of the job, in this order. They all give the same `id`, which no other
    /// live team of theirs has. Making it takes no communication.
    pub fn team(&self, id: u32, members: Vec<u32>) -> Result<Team> {
        const GENERATIONS: u64 = 1 << (u64::BITS - wire::KEY_SHIFT - u32::BITS - 2);
        let mut seen = vec![false; self.size()];
        let is_new = |&peer: &Peer| {
            seen.get_mut(peer as usize).is_some_and(|it| !std::mem::replace(it, true))
        };
        let rank = members.iter().position(|&peer| peer == self.roster().me());
        let Some(rank) = rank.filter(|_| members.iter().all(is_new)) else {
            return Err(error!(
                InvalidInput,
                "a team is this rank and other ranks of its job, each once"
            ));
        };
        // What a failed team left behind must not reach a later one with its id.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((id, &members));
        let generation =
            *lock(&self.0.generations).entry(hash).and_modify(|it| *it += 1).or_insert(hash >> 32);
        let key = (GENERATIONS + generation % GENERATIONS) << u32::BITS | u64::from(id);
        Ok(self.with(Identity {
            resources: self.0.resources.clone(),
            key,
            peers: members,
            rank,
            is_founding: false,
        }))
    }

    fn with(&self, identity: Identity) -> Team {
        Team {
            job: self.clone(),
            state: Arc::new(TeamState { identity, queue: Locked::new(Queue::default()) }),
        }
    }

    /// Moves every pending call along and runs the completions that are due. Returns whether
    /// anything happened.
    #[inline(always)]
    pub fn progress(&self) -> bool {
        self.0.is_busy.load(Relaxed) && self.0.progress()
    }

    /// Has a thread of the library's make the progress, until no call is pending.
    pub(crate) fn progress_in_background(&self) -> Result<()> {
        let mut has_thread = lock(&self.0.has_thread);
        if !*has_thread {
            let job = self.clone();
            let is_idle = |job: &Job| {
                let mut has_thread = lock(&job.0.has_thread);
                *has_thread = job.is_busy();
                !*has_thread
            };
            ucs::os::thread::spawn("ucr-collectives", move || {
                _ = spin_with(|| job.progress(), Duration::MAX, || is_idle(&job))
            })?;
            *has_thread = true;
        }
        Ok(())
    }

    /// Whether any call is pending.
    pub fn is_busy(&self) -> bool {
        self.0.is_busy.load(Relaxed)
    }

    /// What the teams that have been dropped have done.
    pub fn counters(&self) -> Counters {
        self.0.resources.counters()
    }
}

impl JobState {
    #[inline(never)]
    fn progress(&self) -> bool {
        let (mut index, mut has_worked) = (0, false);
        while let Some(team) = { lock(&self.busy).get(index).cloned() } {
            let mut over = Vec::new();
            let advance = |queue: &mut Queue| {
                let has_moved = !queue.is_empty() && queue.advance(&team.identity, &mut over);
                if queue.is_empty() {
                    self.change(|busy| busy.retain(|it| !Arc::ptr_eq(it, &team)));
                }
                has_moved
            };
            has_worked |= team.queue.try_with(advance).unwrap_or(false);
            over.into_iter().for_each(|(completion, result)| completion(result));
            index += 1;
        }
        has_worked || self.resources.roster.worker().progress()
    }

    fn change(&self, change: impl FnOnce(&mut Vec<Arc<TeamState>>)) {
        let mut busy = lock(&self.busy);
        change(&mut busy);
        self.is_busy.store(!busy.is_empty(), Relaxed);
    }
}

/// Calls that nobody waits for any more are given up. One that a peer will not let go of keeps its
/// memory.
impl Drop for JobState {
    fn drop(&mut self) {
        for team in lock(&self.busy).iter() {
            let cause = error!(Cancelled, "it left with a collective unfinished");
            team.queue.with(|queue| queue.lifecycle(&team.identity).fail(cause));
        }
        let limit = self.resources.roster.worker().context().settings().close_timeout;
        spin_with(|| self.progress(), limit, || !self.is_busy.load(Relaxed));
        lock(&self.busy).drain(..).for_each(std::mem::forget);
    }
}

impl Team {
    /// This rank's number in it.
    #[inline]
    pub fn rank(&self) -> usize {
        self.state.identity.rank
    }

    /// The job's number for each of its ranks.
    #[inline]
    pub fn members(&self) -> &[u32] {
        &self.state.identity.peers
    }

    /// Its job.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// A second team of its ranks, whose calls have an order of their own. A team has at most one,
    /// which each rank may make at any time.
    pub fn twin(&self) -> Self {
        const TWIN: u64 = 1 << (u64::BITS - wire::KEY_SHIFT - 1);
        let first = &self.state.identity;
        self.job.with(Identity { key: first.key | TWIN, is_founding: false, ..first.clone() })
    }

    /// The endpoint to one of its ranks.
    pub(crate) fn endpoint(&self, rank: usize) -> Result<&Endpoint> {
        self.job.roster().endpoint(self.members()[rank])
    }

    /// Starts a call. If that is pending, the `completion` is made, and runs in a later
    /// [`Job::progress`].
    ///
    /// # Safety
    /// The call's memory stays valid until it is over. Meanwhile nothing else writes it, or reads
    /// its output. Blocks do not overlap, unless they are the same.
    #[inline(always)]
    pub unsafe fn start(
        &self,
        call: &Call,
        caller: Caller,
        completion: impl FnOnce() -> Completion,
    ) -> Poll<Result<()>> {
        self.state.queue.with(
            #[inline(always)]
            |queue| {
                // SAFETY: passed on to the caller.
                unsafe {
                    if queue.is_empty()
                        && let Poll::Ready(result) =
                            queue.attempt(&self.state.identity, call, caller)
                    {
                        return Poll::Ready(result);
                    }
                    self.push(queue, call, Vec::new(), completion());
                }
                Poll::Pending
            },
        )
    }

    /// Makes a call, and blocks the thread until it is over.
    ///
    /// # Safety
    /// As for [`Team::start`].
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        let mut outcome = None;
        // SAFETY: passed on to the caller.
        match unsafe {
            self.start(call, Caller::Waits, || outcome.insert(Outcome::default()).completion())
        } {
            Poll::Ready(result) => result,
            Poll::Pending => {
                outcome.expect("a pending call has a completion").wait(|| self.job.progress())
            }
        }
    }

    /// As [`Team::start`], for a call that must wait for some GPU work to end.
    ///
    /// # Safety
    /// As for [`Team::start`].
    pub unsafe fn start_after(
        &self,
        call: &Call,
        work: Vec<Box<dyn Pending>>,
        completion: Completion,
    ) {
        // SAFETY: passed on to the caller.
        self.state.queue.with(|queue| unsafe { self.push(queue, call, work, completion) });
    }

    #[inline(never)]
    unsafe fn push(
        &self,
        queue: &mut Queue,
        call: &Call,
        after: Vec<Box<dyn Pending>>,
        completion: Completion,
    ) {
        if queue.is_empty() {
            self.job.0.change(|busy| busy.push(self.state.clone()));
        }
        // SAFETY: passed on to the caller.
        unsafe { queue.push(call.clone(), after, completion) };
    }

    /// Ends the team, in place of a call that this rank cannot make. The others get `cause` instead
    /// of waiting.
    pub fn fail(&self, cause: Error) {
        self.state.queue.with(|queue| queue.lifecycle(&self.state.identity).fail(cause));
    }

    /// As [`Team::fail`], where the others know of it already.
    pub(crate) fn stop(&self, cause: Error) {
        self.state.queue.with(|queue| queue.lifecycle(&self.state.identity).stop(cause));
    }

    /// A tag, from number 2 on, that only this team has and that its collectives do not use.
    pub(crate) fn spare_tag(&self, number: u8) -> u64 {
        wire::notice_tag(self.state.identity.key) + u64::from(number)
    }

    /// What it has done.
    pub fn counters(&self) -> Counters {
        self.state.queue.with(|queue| queue.counters())
    }
}
