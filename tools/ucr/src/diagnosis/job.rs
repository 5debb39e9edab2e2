//! The processes of one job, and finding the one that a rank, a peer or an MPI's tag stands for.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ucp::snapshot::{Entry, MpiTag, Name, Peer, Team, Worker};

use super::Process;
use crate::words;

/// Who an operation needs.
#[derive(Clone, Debug, PartialEq)]
pub enum Party {
    /// The process at this place in the job.
    Seen(usize),
    /// One that was not asked, with what is known of its name.
    Unseen(String),
    /// One whose connection has failed, and why.
    Lost(Name, String),
    /// Any process, for all that is known.
    Anyone,
}

/// Processes that have no rank count as one job.
pub struct Job {
    processes: Vec<Process>,
    by_name: HashMap<Name, usize>,
    /// A rank that several processes have stands for none.
    by_rank: HashMap<u32, Option<usize>>,
    /// By the job of their teams, and their number in that.
    by_number: HashMap<(u64, u32), usize>,
    /// The last sender to a process that had this communicator and this rank in it.
    by_source: HashMap<(usize, u32, u32), usize>,
    team_workers: HashSet<u64>,
}

/// Such a worker may have outlived its teams, but it talks only to others of its kind.
fn team_workers(processes: &[Process]) -> HashSet<u64> {
    let workers = processes.iter().flat_map(Process::workers);
    let mut peers = HashMap::<_, _>::from_iter(workers.map(|it| (it.id, &it.peers)));
    let mut next = Vec::from_iter(processes.iter().flat_map(Process::teams).map(|it| it.worker));
    let mut found = HashSet::new();
    while let Some(id) = next.pop() {
        found.insert(id);
        next.extend(peers.remove(&id).into_iter().flatten().map(|it| it.id));
    }
    found
}

impl Job {
    /// Of two accounts of one process, the later in the list counts.
    pub fn all(processes: Vec<Process>) -> Vec<Self> {
        let mut jobs = BTreeMap::<_, BTreeMap<_, _>>::new();
        for process in processes {
            let job = process.name.rank.map(|_| process.job.clone());
            jobs.entry((job.is_none(), job)).or_default().insert(process.name.clone(), process);
        }
        jobs.into_values().map(|job| Self::new(job.into_values().collect())).collect()
    }

    fn new(processes: Vec<Process>) -> Self {
        let by_name = HashMap::from_iter(processes.iter().map(|it| it.name.clone()).zip(0..));
        let (mut by_rank, mut by_number, mut by_source) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        for (index, process) in processes.iter().enumerate() {
            if let Some(rank) = process.name.rank {
                by_rank.entry(rank).and_modify(|it| *it = None).or_insert(Some(index));
            }
            by_number.extend(process.teams().iter().map(|team| ((team.job, team.rank), index)));
            let source = |peer: &Peer| {
                let tag = peer.last_tag.as_ref()?.mpi.as_ref().filter(|it| it.communicator != 0)?;
                Some(((*by_name.get(peer.name.as_ref()?)?, tag.communicator, tag.source?), index))
            };
            by_source.extend(process.workers().iter().flat_map(|it| &it.peers).filter_map(source));
        }
        let team_workers = team_workers(&processes);
        Self { processes, by_name, by_rank, by_number, by_source, team_workers }
    }

    /// Whether `worker` is one that UCR's collectives have made for themselves.
    pub fn carries_teams(&self, worker: &Worker) -> bool {
        self.team_workers.contains(&worker.id)
    }

    /// In the order of their ranks.
    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    pub fn name(&self, index: usize) -> &Name {
        &self.processes[index].name
    }

    pub fn names(&self, indexes: &[usize]) -> String {
        words::names(indexes.iter().map(|&it| self.name(it)))
    }

    /// How many ranks it has, seen or not.
    pub fn size(&self) -> Option<usize> {
        self.processes.iter().find_map(|it| it.name.rank.and(it.ranks)).map(|it| it as usize)
    }

    /// Whether it is known that every rank is here.
    pub fn is_whole(&self) -> bool {
        self.size().is_some_and(|size| self.by_rank.len() >= size)
    }

    /// As in "4 ranks of halo on node1".
    pub fn title(&self) -> String {
        let some = |all: BTreeSet<&String>, noun| match all.len() {
            ..=3 => words::listed(all.into_iter().cloned().collect(), 0),
            count => words::counted(count, noun),
        };
        let programs = some(self.processes.iter().map(|it| &it.program).collect(), "program");
        let hosts = some(self.processes.iter().map(|it| &it.name.host).collect(), "host");
        let seen = self.processes.len();
        let count = match self.size() {
            Some(size) if size > seen => format!("{seen} of the {size} ranks"),
            _ if self.by_rank.is_empty() => words::counted(seen, "process"),
            _ => words::counted(seen, "rank"),
        };
        format!("{count} of {programs} on {hosts}")
    }

    fn rank(&self, rank: u32) -> Party {
        let seen = self.by_rank.get(&rank).copied().flatten();
        seen.map_or_else(|| Party::Unseen(format!("rank {rank}")), Party::Seen)
    }

    /// The process with this number in the job of `team`. One that has no team goes by its rank.
    pub fn member(&self, team: &Team, number: u32) -> Party {
        self.by_number
            .get(&(team.job, number))
            .map_or_else(|| self.rank(number), |&it| Party::Seen(it))
    }

    /// The members of `team` that are here.
    pub fn members(&self, team: &Team) -> Vec<usize> {
        let most = self.size().unwrap_or(0).max(self.by_number.len()).min(1 << 24);
        let numbers = team.members.iter().flat_map(|&[first, last]| first..=last).take(most);
        let seen =
            |it| if let Party::Seen(index) = self.member(team, it) { Some(index) } else { None };
        numbers.filter_map(seen).collect()
    }

    fn peer(&self, peer: &Peer) -> Party {
        match (&peer.name, &peer.failure) {
            (Some(name), Some(cause)) => Party::Lost(name.clone(), cause.clone()),
            (Some(name), None) => self
                .by_name
                .get(name)
                .map_or_else(|| Party::Unseen(words::short(name)), |&it| Party::Seen(it)),
            (None, _) => Party::Unseen("a peer".into()),
        }
    }

    /// The party at the other end of each entry of `worker`, which is the process at `index`'s.
    pub fn parties<'a>(
        &'a self,
        index: usize,
        worker: &'a Worker,
    ) -> impl Fn(&Entry) -> Party + 'a {
        let peers = HashMap::<_, _>::from_iter(worker.peers.iter().map(|peer| (peer.id, peer)));
        let ranked = worker.peers.iter().filter_map(|it| Some((it.name.as_ref()?.rank?, it)));
        let lost = HashMap::<_, _>::from_iter(ranked.filter(|it| it.1.failure.is_some()));
        let sender = |it: &Entry| {
            let tag = mpi_tag(it)?;
            Some(((tag.communicator, tag.source?), *peers.get(&it.peer?)?))
        };
        let senders = HashMap::<_, _>::from_iter(worker.messages.entries.iter().filter_map(sender));
        let by_source = move |communicator, source| match communicator {
            0 => Some(lost.get(&source).map_or_else(|| self.rank(source), |it| self.peer(it))),
            _ => (senders.get(&(communicator, source)).map(|it| self.peer(it)))
                .or_else(|| {
                    self.by_source.get(&(index, communicator, source)).map(|&it| Party::Seen(it))
                })
                .or_else(|| {
                    let team = self.processes[index]
                        .teams()
                        .iter()
                        .find(|it| it.id == Some(communicator))?;
                    let mut numbers = team.members.iter().flat_map(|&[first, last]| first..=last);
                    Some(self.member(team, numbers.nth(source as usize)?))
                }),
        };
        move |entry| {
            let by_tag = || mpi_tag(entry).and_then(|it| by_source(it.communicator, it.source?));
            match entry.peer.map(|id| peers.get(&id)) {
                Some(Some(peer)) => self.peer(peer),
                Some(None) => by_tag().unwrap_or(Party::Unseen("a peer that has left".into())),
                None => by_tag().unwrap_or(Party::Anyone),
            }
        }
    }

    pub fn describe(&self, party: &Party) -> String {
        match party {
            Party::Seen(index) => words::short(self.name(*index)),
            Party::Unseen(name) => name.clone(),
            Party::Lost(name, _) => words::short(name),
            Party::Anyone => "any source".into(),
        }
    }
}

pub fn mpi_tag(entry: &Entry) -> Option<&MpiTag> {
    entry.tag.as_ref()?.mpi.as_ref()
}
