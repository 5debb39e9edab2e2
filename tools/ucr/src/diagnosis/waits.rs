//! What each process of a job is doing, and what it waits for.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ucp::snapshot::{Awaited, Entry, Worker};

use super::job::{Job, Party, mpi_tag};
use super::{Process, Response};

/// A process has settled when nothing in it has changed for this many seconds.
const SETTLED: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Stopped,
    /// It did not answer, or a thread stays inside one of its workers.
    Silent,
    /// It has no worker.
    Closed,
    /// It has made no progress call for so long.
    Away(f64),
    /// It communicates, or computes between progress calls.
    Busy,
    /// It has done nothing but wait in the library for so long.
    Waiting(f64),
    /// It waits outside the library for its launcher, as MPICH does in `MPI_Finalize`.
    Finalizing,
}

/// Like operations of one process.
pub struct Wait<'a> {
    pub entry: &'a Entry,
    pub worker: &'a Worker,
    pub is_send: bool,
    pub party: Party,
}

/// One collective call, with the processes that are in it.
pub struct Collective<'a> {
    pub name: &'a str,
    pub communicator: Option<u32>,
    /// Which of its team's calls it is, if it is UCR's own. Otherwise it is made of an MPI's messages.
    pub number: Option<u64>,
    pub present: Vec<usize>,
    /// Those that are known not to have come, or cannot say, in rising order.
    pub absent: Vec<usize>,
    /// How many members were not asked.
    pub unseen: usize,
}

/// A process's part in one of UCR's own collectives.
pub struct Participation {
    pub collective: usize,
    pub since: f64,
    /// The member that it polls for in shared memory.
    pub awaits: Option<Party>,
}

pub struct ProcessState<'a> {
    pub activity: Activity,
    pub waits: Vec<Wait<'a>>,
    pub participations: Vec<Participation>,
    /// Whether it has waits that the snapshot left out.
    pub has_more: bool,
    /// Whether its MPI carries its host's messages itself.
    pub has_own_local_path: bool,
    is_threaded: bool,
    sleeps_between_polls: bool,
    is_open_mpi: bool,
}

pub struct Waits<'a> {
    pub job: &'a Job,
    /// In the order of the job's processes.
    pub states: Vec<ProcessState<'a>>,
    pub collectives: Vec<Collective<'a>>,
}

fn activity(job: &Job, process: &Process, waits: &[Wait]) -> Activity {
    let workers = process.workers();
    let least = |all: &mut dyn Iterator<Item = f64>| all.fold(f64::INFINITY, f64::min);
    let away = least(&mut workers.iter().map(|it| it.away));
    let polled = workers.iter().filter(|it| it.away < SETTLED);
    let polling = polled.map(|it| it.polling).fold(0.0, f64::max);
    // Ranks that wait in a collective tell each other so, which is no progress.
    let counts =
        |it: &&Worker| !job.carries_teams(it) || waits.iter().any(|wait| wait.worker.id == it.id);
    let changes = workers
        .iter()
        .filter(counts)
        .map(|it| it.quiet)
        .chain(process.teams().iter().map(|it| it.quiet));
    let still = least(&mut changes.chain(waits.iter().map(|it| it.entry.shortest))).min(polling);
    match process.state {
        Response::Stopped => Activity::Stopped,
        Response::Silent => Activity::Silent,
        _ if workers.is_empty() => Activity::Closed,
        _ if workers.iter().any(|it| it.is_locked && it.away >= SETTLED) => Activity::Silent,
        _ if workers.iter().any(|it| it.is_locked) => Activity::Busy,
        _ if away >= SETTLED && process.awaits_launcher == Some(true) => Activity::Finalizing,
        _ if away >= SETTLED => Activity::Away(away),
        _ if still >= SETTLED => Activity::Waiting(still),
        _ => Activity::Busy,
    }
}

impl<'a> ProcessState<'a> {
    fn new(job: &'a Job, index: usize) -> Self {
        let (process, mut waits, mut has_more) = (&job.processes()[index], Vec::new(), false);
        for worker in process.workers() {
            let party = job.parties(index, worker);
            for (queue, is_send) in [(&worker.receives, false), (&worker.sends, true)] {
                waits.extend(queue.entries.iter().map(|entry| Wait {
                    entry,
                    worker,
                    is_send,
                    party: party(entry),
                }));
                has_more |= queue.entries.iter().fold(0, |sum, it| it.count.saturating_add(sum))
                    < queue.count;
            }
        }
        let has_mpi = process.workers().iter().any(|it| it.mpi.is_some());
        // Beside an MPI, only libraries probe another worker, for notices that need never come.
        if has_mpi {
            waits.retain(|it| it.worker.mpi.is_some() || it.entry.awaits != Awaited::Probe);
        }
        waits.sort_by(|a, b| b.entry.longest.total_cmp(&a.entry.longest));
        let keeps_local = |worker: &Worker| {
            let mut names = worker.peers.iter().flat_map(|it| &it.name);
            worker.mpi.as_deref() == Some("MPICH") && !names.any(|it| it.host == process.name.host)
        };
        let has_own_local_path = process.workers().iter().any(keeps_local);
        // UCR's collectives have threads of their own.
        let is_own = |it: &Worker| if has_mpi { it.mpi.is_some() } else { !job.carries_teams(it) };
        let mut own = process.workers().iter().filter(|it| is_own(it));
        Self {
            activity: Activity::Busy,
            waits,
            participations: Vec::new(),
            has_more,
            has_own_local_path,
            is_threaded: own.clone().any(|it| it.is_shared),
            is_open_mpi: own.clone().any(|it| it.mpi.as_deref() == Some("Open MPI")),
            sleeps_between_polls: own.any(|it| it.sleeps_between_polls),
        }
    }

    /// Whether one of its threads, or a GPU, may be at work while another waits or polls. A rank of Open MPI
    /// that sleeps between polls with nothing open is in `MPI_Finalize`.
    pub fn may_be_at_work(&self) -> bool {
        self.is_threaded || (self.sleeps_between_polls && !(self.is_open_mpi && self.is_idle()))
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.activity, Activity::Waiting(_) | Activity::Finalizing)
    }

    /// Whether it polls with nothing open.
    pub fn is_idle(&self) -> bool {
        self.is_waiting() && self.waits.is_empty() && self.participations.is_empty()
    }
}

impl Wait<'_> {
    /// The communicator and the name of the MPI's own collective that it is part of.
    pub fn collective(&self) -> Option<(u32, &str)> {
        mpi_tag(self.entry).and_then(|it| Some((it.communicator, it.collective.as_deref()?)))
    }
}

impl<'a> Waits<'a> {
    pub fn of(job: &'a Job) -> Self {
        let states =
            (0..job.processes().len()).map(|index| ProcessState::new(job, index)).collect();
        let mut waits = Self { job, states, collectives: Vec::new() };
        waits.find_team_collectives();
        for (state, process) in waits.states.iter_mut().zip(job.processes()) {
            // A team's own messages say something only of a call to which all have come.
            let is_under_way = state
                .participations
                .iter()
                .any(|it| waits.collectives[it.collective].absent.is_empty());
            let is_telling = |it: &Wait| is_under_way && it.entry.awaits != Awaited::Probe;
            state.waits.retain(|it| !job.carries_teams(it.worker) || is_telling(it));
            state.activity = activity(job, process, &state.waits);
            if state.activity == Activity::Finalizing {
                state.waits.clear();
            }
        }
        waits.find_mpi_collectives();
        waits
    }

    /// A team's calls are numbered alike at each rank, so whoever has begun fewer has not come.
    fn find_team_collectives(&mut self) {
        let (job, mut begun, mut calls) = (self.job, HashMap::new(), BTreeMap::<_, Vec<_>>::new());
        for (index, process) in job.processes().iter().enumerate() {
            for team in process.teams() {
                let count = team.ended.saturating_add(team.call.is_some().into());
                // Threads of one process may be ranks of their own.
                let least = begun.entry((team.job, team.key, index)).or_insert(count);
                *least = count.min(*least);
                if let Some(call) = &team.call {
                    calls.entry((team.job, team.key, count)).or_default().push((index, team, call));
                }
            }
        }
        for ((id, key, number), present) in calls {
            let ((_, team, call), collective) = (present[0], self.collectives.len());
            let members = job.members(team);
            let size: usize =
                team.members.iter().map(|&[first, last]| (first..=last).size_hint().0).sum();
            let is_absent = |&it: &usize| begun.get(&(id, key, it)).is_none_or(|&it| it < number);
            let mut absent = Vec::from_iter(members.iter().copied().filter(is_absent));
            absent.sort_unstable();
            for &(index, team, call) in &present {
                let awaits = call.awaits.map(|it| job.member(team, it));
                self.states[index].participations.push(Participation {
                    collective,
                    since: team.quiet,
                    awaits,
                });
            }
            self.collectives.push(Collective {
                name: &call.name,
                communicator: team.id,
                number: Some(number),
                present: present.iter().map(|it| it.0).collect(),
                absent,
                unseen: size.saturating_sub(members.len()),
            });
        }
    }

    /// Of an MPI's own collective it is only known whose messages are missing.
    fn find_mpi_collectives(&mut self) {
        let mut calls = BTreeMap::<_, [BTreeSet<usize>; 2]>::new();
        for (index, state) in self.states.iter().enumerate() {
            for wait in &state.waits {
                let Some(tag) = mpi_tag(wait.entry) else { continue };
                let Some(name) = tag.collective.as_deref() else { continue };
                let [present, awaited] = calls.entry((tag.communicator, name)).or_default();
                present.insert(index);
                awaited.extend(if let Party::Seen(it) = wait.party { Some(it) } else { None });
            }
        }
        self.collectives.extend(calls.into_iter().map(
            |((communicator, name), [present, awaited])| Collective {
                name,
                communicator: Some(communicator),
                number: None,
                absent: awaited.difference(&present).copied().collect(),
                present: present.into_iter().collect(),
                unseen: 0,
            },
        ));
    }
}
