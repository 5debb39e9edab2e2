//! What `ucr top` shows of each process, with the rates since its last answer.

use std::collections::{BTreeMap, HashMap};

use ucp::Snapshot;
use ucp::snapshot::{Name, Volume};

use crate::diagnosis::{self, Activity, Job, Process, Waits};

/// The most lines for one queue.
const LINES: usize = 4;

pub struct Row {
    pub name: Name,
    pub activity: Activity,
    /// For each second, by transport.
    pub rates: BTreeMap<String, Volume>,
    /// Its receives, its unreceived messages and its sends.
    pub queues: [u64; 3],
    pub fallbacks: u64,
    /// The busiest first.
    pub peers: Vec<PeerRow>,
    pub details: Vec<(&'static str, String)>,
}

pub struct PeerRow {
    pub name: Name,
    pub path: String,
    pub rate: Volume,
    pub sent: Volume,
}

#[derive(Default)]
pub struct Rows {
    pub title: String,
    pub findings: Vec<String>,
    pub rows: Vec<Row>,
    earlier: HashMap<Name, Totals>,
}

/// What a process had sent at one time.
struct Totals {
    time: f64,
    transports: BTreeMap<String, Volume>,
    peers: BTreeMap<Name, Volume>,
}

impl Totals {
    /// A worker that was locked is missing from them.
    fn of(snapshot: &Snapshot) -> Option<Self> {
        let mut transports = BTreeMap::<_, Volume>::new();
        for path in &snapshot.traffic.paths {
            *transports.entry(path.transport.clone()).or_default() += path.sent;
        }
        let peers = snapshot.traffic.peers.iter().filter_map(|it| Some((it.to.clone()?, it.sent)));
        let totals = Self { time: snapshot.age, transports, peers: peers.collect() };
        snapshot.workers.iter().all(|it| !it.is_locked).then_some(totals)
    }
}

impl Rows {
    pub fn update(&mut self, processes: Vec<Process>) {
        let (jobs, mut earlier) = (Job::all(processes), std::mem::take(&mut self.earlier));
        self.title = Vec::from_iter(jobs.iter().map(Job::title)).join("; ");
        (self.findings, self.rows) = Default::default();
        for waits in jobs.iter().map(Waits::of) {
            self.findings.extend(
                diagnosis::findings(&waits, diagnosis::PATIENCE).into_iter().map(|it| it.text),
            );
            for (index, process) in waits.job.processes().iter().enumerate() {
                let (before, now) =
                    (earlier.remove(&process.name), process.snapshot.as_ref().and_then(Totals::of));
                self.rows.push(row(&waits, index, before.as_ref(), now.as_ref()));
                self.earlier.extend(now.or(before).map(|it| (process.name.clone(), it)));
            }
        }
    }
}

fn row(waits: &Waits, index: usize, before: Option<&Totals>, now: Option<&Totals>) -> Row {
    let process = &waits.job.processes()[index];
    let seconds =
        before.zip(now).map(|(before, now)| now.time - before.time).filter(|&it| it > 0.0);
    let rate = |sent: Volume, earlier: Option<&Volume>| {
        let earlier = earlier.copied().unwrap_or_default();
        let of = |now: u64, before| {
            seconds.map_or(0, |it| (now.saturating_sub(before) as f64 / it).round() as u64)
        };
        Volume {
            messages: of(sent.messages, earlier.messages),
            bytes: of(sent.bytes, earlier.bytes),
        }
    };
    let transports = now.iter().flat_map(|it| &it.transports);
    let rates = transports.map(|(name, &sent)| {
        (name.clone(), rate(sent, before.and_then(|it| it.transports.get(name))))
    });
    let mut paths = BTreeMap::from_iter(
        now.iter().flat_map(|it| it.peers.keys()).map(|name| (name, "closed".to_owned())),
    );
    for peer in process.workers().iter().flat_map(|it| &it.peers) {
        let path = match (&peer.failure, &peer.transports[..]) {
            (Some(_), _) => "lost".into(),
            (None, []) => "connecting".into(),
            (None, transports) => transports.join(", "),
        };
        paths.extend(peer.name.as_ref().map(|name| (name, path)));
    }
    let mut peers = Vec::from_iter(paths.into_iter().map(|(name, path)| {
        let sent = now.and_then(|it| it.peers.get(name)).copied().unwrap_or_default();
        PeerRow {
            name: name.clone(),
            path,
            rate: rate(sent, before.and_then(|it| it.peers.get(name))),
            sent,
        }
    }));
    peers.sort_by_key(|it| std::cmp::Reverse(it.sent.bytes));
    let own = process.workers().iter().filter(|it| !waits.job.carries_teams(it));
    let queues = own.map(|it| [it.receives.count, it.messages.count, it.sends.count]);
    let fallbacks = process.snapshot.iter().flat_map(|it| &it.traffic.fallbacks);
    let mut details = diagnosis::details(waits, index, LINES);
    details.retain(|(heading, _)| *heading != "peers");
    Row {
        name: process.name.clone(),
        activity: waits.states[index].activity,
        rates: rates.collect(),
        queues: queues.fold([0; 3], |sum, it| std::array::from_fn(|place| sum[place] + it[place])),
        fallbacks: fallbacks.map(|it| it.count).sum(),
        peers,
        details,
    }
}
