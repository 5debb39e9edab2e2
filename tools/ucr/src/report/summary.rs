//! A job's snapshots added up. This is the report's JSON, and all that its page is made from.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::Serialize;
use ucp::Snapshot;
use ucp::snapshot::{Name, PathVolume, SizeCount, Volume};

use crate::diagnosis::{self, Activity, Finding, Job, Waits};

/// The version of this format. Fields may be added without a new one.
const VERSION: u32 = 1;
const FORMAT: &str = "ucr-report";

#[derive(Default, Serialize)]
pub struct Summary {
    /// With the version, it marks a file as one of these.
    format: &'static str,
    version: u32,
    pub programs: BTreeSet<String>,
    /// When its first process began to use UCR, in seconds since 1970.
    pub start: f64,
    /// The longest that a process has.
    pub seconds: f64,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    /// How many ranks its launcher started.
    pub ranks: Option<u32>,
    /// Whether each process has left its last word.
    pub is_complete: bool,
    /// Why it did not go on when it was last seen.
    pub findings: Vec<Finding>,
    pub sent: Volume,
    pub collectives: u64,
    pub paths: Vec<PathVolume>,
    pub sizes: Vec<SizeCount>,
    pub memory: BTreeMap<String, Volume>,
    pub fallbacks: Vec<Fallback>,
    /// In the order of their ranks.
    pub processes: Vec<Process>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Complete,
    /// Its last snapshot was of a time when it could still send.
    Partial,
    /// It is known only from its peers.
    Missing,
}

#[derive(Serialize)]
pub struct Process {
    #[serde(flatten)]
    pub name: Name,
    pub record: Record,
    pub sent: Volume,
    /// For each receiver, its place among the processes, and the messages and the bytes.
    pub to: Vec<(usize, u64, u64)>,
}

#[derive(Serialize)]
pub struct Fallback {
    pub from: String,
    pub to: String,
    pub count: u64,
    pub cause: String,
    pub remedy: String,
    /// The places of those that had it.
    pub processes: Vec<usize>,
}

/// Whether a process will send no more, for all that is known.
pub fn is_complete(snapshot: &Snapshot) -> bool {
    let is_seen = snapshot.workers.iter().all(|it| !it.is_locked);
    snapshot.workers.is_empty() || (snapshot.has_exited && is_seen)
}

/// What to try where a cause names nothing.
fn remedy(transport: &str) -> &'static str {
    match transport {
        "cuda_ipc" => {
            "send from memory that cudaMalloc gave, between processes that see each other's GPUs; \
             docs/gpu.md has each allocator's path"
        }
        "rc_verbs" => {
            "run `ucr info` on these hosts, which checks the ports and the limit on locked memory"
        }
        _ => "run `ucr info` on these hosts, and the job with UCX_LOG_LEVEL=info",
    }
}

/// Snapshots are taken at different times, so they show a hang only if all that wait did so at one moment.
fn findings(snapshots: Vec<Snapshot>) -> Vec<Finding> {
    let living = snapshots.into_iter().filter(|it| !is_complete(it));
    let of_job = |job: &Job| {
        let (waits, mut moments) = (Waits::of(job), f64::MIN..=f64::MAX);
        for (state, process) in waits.states.iter().zip(job.processes()) {
            if let (Activity::Waiting(time), Some(snapshot)) = (state.activity, &process.snapshot) {
                moments =
                    moments.start().max(snapshot.time - time)..=moments.end().min(snapshot.time);
            }
        }
        if moments.is_empty() {
            Vec::new()
        } else {
            diagnosis::findings(&waits, diagnosis::PATIENCE)
        }
    };
    Job::all(living.map(Into::into).collect()).iter().flat_map(of_job).collect()
}

impl Summary {
    /// Whether `text` is the start of one as JSON.
    pub fn begins(text: &str) -> bool {
        text.starts_with(&format!(r#"{{"format":"{FORMAT}","#))
    }

    pub fn new(snapshots: Vec<Snapshot>, status: Option<ExitStatus>) -> Self {
        let mut summary = Self {
            format: FORMAT,
            version: VERSION,
            programs: snapshots.iter().map(|it| it.program.clone()).collect(),
            start: snapshots.iter().map(|it| it.time - it.age).reduce(f64::min).unwrap_or(0.0),
            seconds: snapshots.iter().map(|it| it.age).fold(0.0, f64::max),
            exit_status: status.and_then(|it| it.code()),
            signal: status.and_then(|it| it.signal()),
            ranks: snapshots.iter().filter_map(|it| it.ranks).max(),
            ..Self::default()
        };
        summary.add_up(&snapshots);
        let ranked = summary.processes.iter().filter(|it| it.name.rank.is_some()).count();
        summary.is_complete = summary.processes.iter().all(|it| it.record == Record::Complete)
            && ranked >= summary.ranks.unwrap_or(0) as usize;
        summary.findings = findings(snapshots);
        summary
    }

    fn add_up(&mut self, snapshots: &[Snapshot]) {
        let mut places = HashMap::<&Name, usize>::new();
        for snapshot in snapshots {
            let peers = snapshot.traffic.peers.iter().flat_map(|it| &it.to);
            places.extend(peers.chain([&snapshot.name]).map(|name| (name, 0)));
        }
        for (place, name) in BTreeSet::from_iter(places.keys().copied()).into_iter().enumerate() {
            places.insert(name, place);
            let (sent, to) = Default::default();
            self.processes.push(Process { name: name.clone(), record: Record::Missing, sent, to });
        }
        let (mut paths, mut sizes) = (BTreeMap::<_, Volume>::new(), BTreeMap::<_, u64>::new());
        let (mut fallbacks, mut pairs) = (BTreeMap::new(), BTreeMap::<_, Volume>::new());
        for snapshot @ Snapshot { name, traffic, .. } in snapshots {
            let process = &mut self.processes[places[name]];
            let is_partial = !is_complete(snapshot) || process.record == Record::Partial;
            process.record = if is_partial { Record::Partial } else { Record::Complete };
            let named = traffic.peers.iter().filter_map(|it| Some((places[it.to.as_ref()?], it)));
            process.sent += traffic.total() - named.clone().map(|it| it.1.fetched).sum();
            for (peer, it) in named {
                *pairs.entry((places[name], peer)).or_default() += it.sent - it.fetched;
                if it.fetched.messages > 0 {
                    *pairs.entry((peer, places[name])).or_default() += it.fetched;
                    self.processes[peer].sent += it.fetched;
                }
            }
            self.sent += traffic.total();
            self.collectives = self.collectives.max(traffic.collectives);
            for it in &traffic.paths {
                *paths.entry((&it.transport, &it.protocol)).or_default() += it.sent;
            }
            for it in &traffic.sizes {
                let sum = sizes.entry(it.from).or_default();
                *sum = sum.saturating_add(it.messages);
            }
            for (kind, &sent) in &traffic.memory {
                *self.memory.entry(kind.clone()).or_default() += sent;
            }
            for it in &traffic.fallbacks {
                // Causes that differ only in a process id or a length are one.
                let likeness =
                    (&it.from, &it.to, it.cause.replace(|it: char| it.is_ascii_digit(), ""));
                let (cause, remedy) =
                    it.cause.split_once("; ").unwrap_or((&it.cause, remedy(&it.from)));
                let sum = fallbacks.entry(likeness).or_insert_with(|| Fallback {
                    from: it.from.clone(),
                    to: it.to.clone(),
                    count: 0,
                    cause: cause.into(),
                    remedy: remedy.into(),
                    processes: Vec::new(),
                });
                sum.count = sum.count.saturating_add(it.count);
                sum.processes.push(places[name]);
            }
        }
        for ((from, to), sent) in pairs.into_iter().filter(|it| it.1.messages > 0) {
            self.processes[from].to.push((to, sent.messages, sent.bytes));
        }
        self.paths.extend(paths.into_iter().map(|((transport, protocol), sent)| PathVolume {
            transport: transport.clone(),
            protocol: protocol.clone(),
            sent,
        }));
        self.sizes.extend(sizes.into_iter().map(|(from, messages)| SizeCount { from, messages }));
        self.fallbacks.extend(fallbacks.into_values());
        self.fallbacks.iter_mut().for_each(|it| it.processes.sort_unstable());
        self.fallbacks.sort_by_key(|it| std::cmp::Reverse(it.count));
    }
}
