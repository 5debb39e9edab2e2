//! Why a job does not go on, in plain words.
//!
//! A process is *stuck* if it has settled into waiting, and so has every process that could end any one of its waits,
//! or that is stopped, lost or long away. Whatever is not known, such as a rank that was not asked, is taken to go on.
//! So a rank that only waits for a slower one is no finding. Causes are tried from the plainest on, and each explains
//! all who wait for its culprit.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::Serialize;
use ucp::snapshot::{Awaited, Entry, Name};

use super::graph::{self, Graph};
use super::job::{Party, mpi_tag};
use super::phrases;
use super::waits::{Activity, Collective, Wait, Waits};
use crate::words::{self, duration};

/// How long a rank may be outside the library while others wait for it, unless the user says otherwise.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// The most findings of one kind, and the most processes that one describes.
const MOST: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Stopped,
    Silent,
    Outside,
    Lost,
    Mismatch,
    Cycle,
    Collective,
    Idle,
    Standstill,
    Unseen,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub culprits: Vec<Name>,
    pub text: String,
}

struct Analysis<'a> {
    waits: &'a Waits<'a>,
    patience: f64,
    stuck: Vec<bool>,
    /// For each process and then each collective, those that wait for it by name.
    waiters: Vec<Vec<usize>>,
    explained: Vec<bool>,
    findings: Vec<Finding>,
}

pub fn findings(waits: &Waits, patience: Duration) -> Vec<Finding> {
    let mut analysis = Analysis::new(waits, patience.as_secs_f64());
    analysis.absent_processes();
    let held_up = analysis.explained.clone();
    analysis.losses();
    analysis.mismatches(&held_up);
    analysis.cycles(|wait| wait.collective().is_none());
    analysis.missing_members();
    analysis.cycles(|_| true);
    analysis.idlers();
    analysis.standstill();
    analysis.unseen();
    analysis.findings
}

/// Whether a collective ends nowhere until all have come.
fn needs_all(it: &Collective) -> bool {
    it.name.starts_with("all-") || matches!(it.name, "barrier" | "reduce-scatter")
}

/// Its nodes are the processes, the collectives, anyone, the unknown, and the hosts.
fn who_can_go_on(waits: &Waits, patience: f64) -> Vec<bool> {
    let (job, count, mut graph) = (waits.job, waits.states.len(), Graph::default());
    let (anyone, unknown) = (count + waits.collectives.len(), count + waits.collectives.len() + 1);
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    (0..count).for_each(|index| hosts.entry(&job.name(index).host).or_default().push(index));
    let host_nodes = HashMap::<_, _>::from_iter(hosts.keys().copied().zip(unknown + 1..));
    for (index, state) in waits.states.iter().enumerate() {
        let node = |party: &Party| match party {
            // Another of its threads may see to that.
            Party::Seen(it) if *it == index => Some(unknown),
            Party::Seen(it) => Some(*it),
            Party::Unseen(_) => Some(unknown),
            Party::Lost(..) => None,
            Party::Anyone => Some(anyone),
        };
        let of_wait = |it: &Wait| {
            if it.entry.awaits == Awaited::Device { Some(unknown) } else { node(&it.party) }
        };
        let mut awaited = Vec::from_iter(state.waits.iter().filter_map(of_wait));
        for it in &state.participations {
            awaited.extend(match (&waits.collectives[it.collective].absent[..], &it.awaits) {
                ([], Some(party)) => node(party),
                ([], None) => state.waits.is_empty().then_some(unknown),
                (absent, _) if absent.binary_search(&index).is_ok() => Some(unknown),
                _ => Some(count + it.collective),
            });
        }
        awaited.extend((state.is_idle() || state.has_more).then_some(anyone));
        awaited.extend(state.has_own_local_path.then(|| host_nodes[&job.name(index).host]));
        match state.activity {
            Activity::Waiting(time) if time >= patience || !state.may_be_at_work() => {
                graph.add(1, awaited)
            }
            Activity::Stopped | Activity::Finalizing => graph.add(1, Vec::new()),
            Activity::Away(time) if time >= patience => graph.add(1, Vec::new()),
            _ => graph.add(0, Vec::new()),
        }
    }
    for it in &waits.collectives {
        graph.add(
            if needs_all(it) { it.absent.len() } else { usize::from(it.unseen == 0) },
            it.absent.clone(),
        );
    }
    graph.add(job.is_whole().into(), (0..count).collect());
    graph.add(0, Vec::new());
    hosts.into_values().for_each(|neighbours| graph.add(1, neighbours));
    graph.going()
}

impl<'a> Analysis<'a> {
    fn new(waits: &'a Waits<'a>, patience: f64) -> Self {
        let (count, going) = (waits.states.len(), who_can_go_on(waits, patience));
        let mut waiters = vec![Vec::new(); count + waits.collectives.len()];
        for (index, state) in waits.states.iter().enumerate().filter(|it| it.1.is_waiting()) {
            let all_came = state
                .participations
                .iter()
                .filter(|it| waits.collectives[it.collective].absent.is_empty());
            for party in
                state.waits.iter().map(|it| &it.party).chain(all_came.flat_map(|it| &it.awaits))
            {
                if let &Party::Seen(awaited) = party {
                    waiters[awaited].push(index);
                }
            }
            state.participations.iter().for_each(|it| waiters[count + it.collective].push(index));
        }
        for (node, it) in (count..).zip(&waits.collectives) {
            it.absent.iter().for_each(|&absent| waiters[absent].push(node));
        }
        let stuck =
            waits.states.iter().zip(going).map(|(it, goes)| it.is_waiting() && !goes).collect();
        Self {
            waits,
            patience,
            stuck,
            explained: vec![false; waiters.len()],
            waiters,
            findings: Vec::new(),
        }
    }

    /// The waits of the processes that are stuck for a reason not yet found.
    fn open_waits(&self) -> Vec<(usize, &'a Wait<'a>)> {
        let open = self.waits.states.iter().enumerate().filter(|it| self.is_open(it.0));
        open.flat_map(|(index, state)| state.waits.iter().map(move |wait| (index, wait))).collect()
    }

    fn is_open(&self, index: usize) -> bool {
        self.stuck[index] && !self.explained[index]
    }

    /// Counts these processes as explained, and returns the others that now are, as they wait for them.
    fn explain(&mut self, causes: &[usize]) -> Vec<usize> {
        causes.iter().for_each(|&it| self.explained[it] = true);
        let (mut next, mut others) = (causes.to_vec(), Vec::new());
        while let Some(node) = next.pop() {
            for &waiter in &self.waiters[node] {
                if !std::mem::replace(&mut self.explained[waiter], true) {
                    next.push(waiter);
                    others.extend((waiter < self.stuck.len()).then_some(waiter));
                }
            }
        }
        others
    }

    /// Reports `text`, which explains why the processes that it is `about` do not go on.
    fn report(&mut self, kind: Kind, culprits: Vec<Name>, about: &[usize], mut text: String) {
        let others = self.explain(about);
        if !others.is_empty() {
            text += &format!(". That holds up {}", self.waits.job.names(&others));
        }
        if self.findings.iter().filter(|it| it.kind == kind).count() < MOST {
            self.findings.push(Finding { kind, culprits, text: text + "." });
        }
    }

    fn names(&self, indexes: &[usize]) -> Vec<Name> {
        indexes.iter().map(|&it| self.waits.job.name(it).clone()).collect()
    }

    /// As in "rank 2 (process 7 on node1) is stopped", for the first few.
    fn activities(&self, indexes: &[usize]) -> String {
        let describe = |&it: &usize| {
            format!(
                "{} {}",
                words::long(self.waits.job.name(it)),
                phrases::activity(self.waits, it)
            )
        };
        let mut parts = Vec::from_iter(indexes.iter().take(MOST).map(describe));
        parts.extend(
            indexes
                .get(MOST..)
                .filter(|it| !it.is_empty())
                .map(|it| format!("likewise {}", self.waits.job.names(it))),
        );
        parts.join("; ")
    }

    fn waiting(&self, index: usize, wait: &Wait) -> String {
        format!(
            "{} {}",
            words::short(self.waits.job.name(index)),
            phrases::wait(self.waits.job, wait)
        )
    }

    /// Processes that are stopped, and those that others wait for while they are silent or long away.
    fn absent_processes(&mut self) {
        let states = &self.waits.states;
        let is_vague = |index: &usize| {
            let state = &states[*index];
            self.stuck[*index]
                && (state.is_idle() || state.waits.iter().any(|it| it.party == Party::Anyone))
        };
        // With nobody waiting by name, whoever is away may be the one that the others need.
        let suspects_all =
            (0..states.len()).any(|it| is_vague(&it)) && self.waiters.iter().all(Vec::is_empty);
        let kind_of = |index: usize| {
            let is_awaited = self.waiters[index]
                .iter()
                .any(|&it| it < states.len() || !self.waiters[it].is_empty());
            match states[index].activity {
                Activity::Stopped => Some(Kind::Stopped),
                Activity::Silent if is_awaited => Some(Kind::Silent),
                Activity::Away(time) if time >= self.patience && (is_awaited || suspects_all) => {
                    Some(Kind::Outside)
                }
                _ => None,
            }
        };
        let kinds = Vec::from_iter((0..states.len()).map(kind_of));
        for kind in [Kind::Stopped, Kind::Silent, Kind::Outside] {
            let culprits = Vec::from_iter((0..states.len()).filter(|&it| kinds[it] == Some(kind)));
            if !culprits.is_empty() {
                self.report(kind, self.names(&culprits), &culprits, self.activities(&culprits));
            }
        }
    }

    fn losses(&mut self) {
        for (index, wait) in self.open_waits() {
            if let Party::Lost(name, cause) = &wait.party
                && self.findings.iter().all(|it| !it.culprits.contains(name))
            {
                let text = format!("{}, which is lost: {cause}", self.waiting(index, wait));
                self.report(Kind::Lost, vec![name.clone()], &[index], text);
            } else if matches!(wait.party, Party::Lost(..)) {
                self.explain(&[index]);
            }
        }
    }

    /// A receive that waits, though its sender has sent something else. That holds even if the sender is to blame
    /// for something more, but not if either is absent or `held_up` by one that is: the message may yet come.
    fn mismatches(&mut self, held_up: &[bool]) {
        let (job, mut found) = (self.waits.job, Vec::new());
        let is_own = |entry: &Entry| mpi_tag(entry).is_none_or(|it| it.collective.is_none());
        let place = |entry: &Entry| mpi_tag(entry).map(|it| it.communicator);
        for (index, state) in self.waits.states.iter().enumerate().filter(|it| self.stuck[it.0]) {
            let is_receive = |it: &&Wait| {
                matches!(it.entry.awaits, Awaited::Message | Awaited::Probe) && is_own(it.entry)
            };
            let near_miss = |wait: &'a Wait<'a>| {
                let party = job.parties(index, wait.worker);
                let mut messages =
                    wait.worker.messages.entries.iter().rev().filter(|it| is_own(it));
                let is_near =
                    |it: &&Entry| match (&wait.party, mpi_tag(wait.entry).and_then(|it| it.source))
                    {
                        (Party::Anyone, None) => place(it) == place(wait.entry),
                        (Party::Anyone, Some(_)) => false,
                        (wanted, _) => party(it) == *wanted,
                    };
                messages.find(is_near).map(|message| (wait, message, party(message)))
            };
            let mut receives = state.waits.iter().rev().filter(is_receive).take(MOST);
            found.extend(receives.find_map(near_miss).map(|it| (index, it)));
        }
        for (index, (wait, message, sender)) in found {
            let mut sent = phrases::tag(message);
            if let Some(other) = place(message).filter(|_| place(message) != place(wait.entry)) {
                sent += &format!(" in {}", phrases::communicator(other));
            }
            let text = match wait.party {
                Party::Anyone => format!(
                    "{}, and {} sent {sent}",
                    self.waiting(index, wait),
                    job.describe(&sender)
                ),
                _ => format!("{}, which sent {sent}", self.waiting(index, wait)),
            };
            let sender = if let Party::Seen(it) = sender { Some(it) } else { None };
            let pair = Vec::from_iter([index].into_iter().chain(sender));
            let may_have_ended = |it: usize| {
                matches!(self.waits.states[it].activity, Activity::Away(_))
                    && job.processes()[it].awaits_launcher.is_none()
            };
            if pair.iter().any(|&it| held_up[it]) && !sender.is_some_and(may_have_ended) {
                continue;
            }
            // A sender that goes on to wait for something else may be the victim of another cause.
            let is_its_cause = |&it: &usize| {
                it == index || self.waits.states[it].is_idle() || self.waiters[index].contains(&it)
            };
            let about = Vec::from_iter(pair.iter().copied().filter(is_its_cause));
            self.report(Kind::Mismatch, self.names(&pair), &about, text);
        }
    }

    fn cycles(&mut self, counts: impl Fn(&Wait) -> bool) {
        // The two ends of a service may always have a receive open.
        let is_telling =
            |index: usize, wait: &Wait| wait.is_send || self.waits.job.name(index).rank.is_some();
        let mut open = self.open_waits();
        open.retain(|&(index, wait)| counts(wait) && is_telling(index, wait));
        for _ in 0..MOST {
            let mut edges = vec![Vec::new(); self.stuck.len()];
            for &(index, wait) in open.iter().filter(|it| self.is_open(it.0)) {
                edges[index].extend(if let Party::Seen(it) = wait.party { Some(it) } else { None });
            }
            let Some(cycle) = graph::cycle(edges) else { return };
            let step = |(&index, &next): (&usize, &usize)| {
                let found =
                    open.iter().rfind(|it| it.0 == index && it.1.party == Party::Seen(next));
                found.map(|&(index, wait)| self.waiting(index, wait))
            };
            let steps = cycle.iter().zip(cycle.iter().cycle().skip(1)).take(MOST).filter_map(step);
            let rest = if cycle.len() > MOST { "; and so on" } else { "" };
            let steps = Vec::from_iter(steps).join("; ");
            let text =
                format!("{} wait for each other: {steps}{rest}", self.waits.job.names(&cycle));
            self.report(Kind::Cycle, self.names(&cycle), &cycle, text);
        }
    }

    /// Where ranks are in different collectives, the fewer are taken to be wrong.
    fn missing_members(&mut self) {
        let (job, mut all) = (self.waits.job, Vec::from_iter(&self.waits.collectives));
        all.sort_by_key(|it| std::cmp::Reverse(it.present.len()));
        for it in all {
            let culprits = Vec::from_iter(it.absent.iter().copied().filter(|&it| self.is_open(it)));
            if culprits.is_empty() || !it.present.iter().any(|&it| self.is_open(it)) {
                continue;
            }
            let text = format!(
                "{} {} in {} for {}, which {} not entered it: {}",
                job.names(&it.present),
                if it.present.len() == 1 { "waits" } else { "wait" },
                phrases::collective(it, phrases::has_mpi(job)),
                job.names(&culprits),
                if culprits.len() == 1 { "has" } else { "have" },
                self.activities(&culprits),
            );
            self.report(
                Kind::Collective,
                self.names(&culprits),
                &[&culprits[..], &it.present].concat(),
                text,
            );
        }
    }

    /// A process that others wait for, and that has nothing to do.
    fn idlers(&mut self) {
        for (index, wait) in self.open_waits() {
            if let Party::Seen(idler) = wait.party
                && self.is_open(idler)
                && self.waits.states[idler].is_idle()
            {
                let text =
                    format!("{}, but {}", self.waiting(index, wait), self.activities(&[idler]));
                self.report(Kind::Idle, self.names(&[idler]), &[idler, index], text);
            }
        }
    }

    fn standstill(&mut self) {
        let is_blocked = |&it: &usize| self.is_open(it) && !self.waits.states[it].is_idle();
        let blocked = Vec::from_iter((0..self.stuck.len()).filter(is_blocked));
        if self.findings.is_empty() && self.waits.job.is_whole() && !blocked.is_empty() {
            let text = format!(
                "nothing that these ranks wait for can come: {}",
                self.activities(&blocked)
            );
            self.report(Kind::Standstill, self.names(&blocked), &blocked, text);
        }
    }

    /// A long wait of which the other side is not known.
    fn unseen(&mut self) {
        let text = self.waits.states.iter().enumerate().find_map(|(index, state)| {
            let Activity::Waiting(time) = state.activity else { return None };
            let wait = state.waits.iter().find(|it| matches!(it.party, Party::Unseen(_)));
            let lacking = state
                .participations
                .iter()
                .find(|it| self.waits.collectives[it.collective].unseen > 0);
            let what = wait.map(|it| phrases::wait(self.waits.job, it));
            let what = what.or_else(|| lacking.map(|_| phrases::activity(self.waits, index)))?;
            let name = self.waits.job.name(index);
            (time >= self.patience && name.rank.is_some())
                .then(|| format!("{} {what}, and has for {}", words::short(name), duration(time)))
        });
        if let Some(text) = text.filter(|_| self.findings.is_empty()) {
            let advice =
                "The other side was not seen: it has ended, or is on a host that was not asked";
            self.report(Kind::Unseen, Vec::new(), &[], format!("{text}. {advice}"));
        }
    }
}
