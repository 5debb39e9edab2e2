//! What a process does and waits for, in the words of its program.

use std::collections::BTreeMap;

use ucp::snapshot::{Awaited, Entry, Fallback, Volume};

use super::job::{Job, Party, mpi_tag};
use super::waits::{Activity, Collective, Wait, Waits};
use crate::words::{self, bytes, duration};

pub fn communicator(number: u32) -> String {
    if number == 0 { "MPI_COMM_WORLD".into() } else { format!("communicator {number}") }
}

/// As in "tag 12".
pub fn tag(entry: &Entry) -> String {
    let Some(tag) = &entry.tag else { return "data".into() };
    match &tag.mpi {
        Some(mpi) => match (&mpi.collective, mpi.tag) {
            (Some(name), _) => format!("a message of the {name}"),
            (None, Some(tag)) => format!("tag {tag}"),
            (None, None) => "any tag".into(),
        },
        None if tag.mask == 0 => "any tag".into(),
        None if tag.mask != !0 => format!("tag {:#x} under mask {:#x}", tag.bits, tag.mask),
        None if tag.bits < 1 << 20 => format!("tag {}", tag.bits),
        None => format!("tag {:#x}", tag.bits),
    }
}

/// As in "tag 12 from rank 1", with the communicator and the source as the program wrote them if that is not the world.
pub fn envelope(job: &Job, entry: &Entry, party: &Party, is_send: bool) -> String {
    let (tag, who) = (tag(entry), job.describe(party));
    let Some(mpi) = mpi_tag(entry).filter(|it| it.communicator != 0) else {
        return format!("{tag} {} {who}", if is_send { "to" } else { "from" });
    };
    let place = communicator(mpi.communicator);
    match (is_send, mpi.source, party) {
        (true, ..) => format!("{tag} in {place} to {who}"),
        (false, Some(source), Party::Anyone) => format!("{tag} from rank {source} of {place}"),
        (false, Some(source), _) => format!("{tag} from {who} (rank {source} of {place})"),
        (false, None, _) => format!("{tag} in {place} from {who}"),
    }
}

/// As in "waits for tag 12 from rank 1".
pub fn wait(job: &Job, Wait { entry, party, is_send, .. }: &Wait) -> String {
    let (what, who) = (envelope(job, entry, party, *is_send), job.describe(party));
    let sends = |until: &str| format!("sends {what} and waits {until}");
    match entry.awaits {
        Awaited::Message => format!("waits for {what}"),
        Awaited::Probe => format!("probes for {what}"),
        Awaited::Stream => format!("reads the stream from {who}"),
        Awaited::Data => format!("receives {what} and waits for the rest of it"),
        Awaited::Receive => sends("for its receive"),
        Awaited::Connection => sends("for the connection"),
        Awaited::Credit => sends("until earlier messages are received"),
        Awaited::Room => sends("for room on the way"),
        Awaited::Answer => format!("waits for {who} to confirm a transfer"),
        _ => format!("waits for a GPU, with {what}"),
    }
}

/// As in "the all-reduce of MPI_COMM_WORLD".
pub fn collective(it: &Collective, has_mpi: bool) -> String {
    match it.communicator {
        Some(number) if has_mpi => format!("the {} of {}", it.name, communicator(number)),
        Some(number) => format!("the {} of team {number}", it.name),
        None => format!("the {}", it.name),
    }
}

pub fn has_mpi(job: &Job) -> bool {
    job.processes().iter().flat_map(|it| it.workers()).any(|it| it.mpi.is_some())
}

/// What follows a process's name, as in "is stopped".
pub fn activity(waits: &Waits, index: usize) -> String {
    let state = &waits.states[index];
    match (state.activity, state.participations.first(), state.waits.last()) {
        (Activity::Stopped, ..) => "is stopped".into(),
        (Activity::Silent, ..) => "does not answer".into(),
        (Activity::Closed, ..) => "has closed its workers".into(),
        (Activity::Away(time), ..) => {
            format!("has been outside the library for {}", duration(time))
        }
        (Activity::Finalizing, ..) => "waits for its launcher, as in MPI_Finalize".into(),
        (Activity::Busy, ..) => "is at work".into(),
        (_, Some(it), _) => {
            format!(
                "waits in {}",
                collective(&waits.collectives[it.collective], has_mpi(waits.job))
            )
        }
        (_, _, Some(youngest)) => wait(waits.job, youngest),
        _ if has_mpi(waits.job) => "polls with nothing open in UCR, as in MPI_Finalize".into(),
        _ => "polls with nothing open".into(),
    }
}

/// The same in a few words.
pub fn status(activity: Activity) -> String {
    match activity {
        Activity::Stopped => "stopped".into(),
        Activity::Silent => "no answer".into(),
        Activity::Closed => "closed".into(),
        Activity::Away(time) => format!("outside {}", duration(time)),
        Activity::Finalizing => "finalizing".into(),
        Activity::Busy => "at work".into(),
        Activity::Waiting(time) => format!("waiting {}", duration(time)),
    }
}

fn amount(entry: &Entry) -> String {
    match (entry.count, entry.bytes) {
        (1, 0) => String::new(),
        (1, len) => format!(", {}", bytes(len)),
        (count, len) => format!(", {count} times, {} in all", bytes(len)),
    }
}

/// Lines with a heading each, of which a queue has at `most` so many.
pub fn details(waits: &Waits, index: usize, most: usize) -> Vec<(&'static str, String)> {
    let (job, state, mut lines) = (waits.job, &waits.states[index], Vec::new());
    let process = &job.processes()[index];
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    for peer in process.workers().iter().flat_map(|it| &it.peers) {
        let path = match (&peer.failure, &peer.transports[..]) {
            (Some(_), _) => "lost".into(),
            (None, []) => "being connected".into(),
            (None, transports) => format!("over {}", transports.join(", ")),
        };
        paths.entry(path).or_default().extend(&peer.name);
    }
    for (path, names) in paths {
        let who = if names.is_empty() { "a peer".into() } else { words::names(names) };
        lines.push(("peers", format!("{who} {path}")));
    }
    for participation in &state.participations {
        let it = &waits.collectives[participation.collective];
        let missing = match (&it.absent[..], &participation.awaits) {
            ([], Some(party)) => format!("; waits for {}", job.describe(party)),
            ([], None) => String::new(),
            (absent, _) => format!("; not arrived: {}", job.names(absent)),
        };
        let (name, number) = (collective(it, has_mpi(job)), it.number.unwrap_or(0));
        lines.push((
            "collective",
            format!("{:>6}  {name}, its call {number}{missing}", duration(participation.since)),
        ));
    }
    let mut list = |heading, total: u64, entries: Vec<(&Entry, String)>| {
        let shown = entries.iter().take(most);
        let line = |(entry, text): &(&Entry, String)| {
            format!("{:>6}  {text}{}", duration(entry.longest), amount(entry))
        };
        lines.extend(shown.clone().map(|it| (heading, line(it))));
        let more = shown.fold(total, |left, it| left.saturating_sub(it.0.count));
        lines.extend(
            (more > 0 && !entries.is_empty())
                .then(|| (heading, format!("{:>6}  and {more} more", ""))),
        );
    };
    for worker in process.workers() {
        for (heading, queue, is_send) in
            [("receive", &worker.receives, false), ("send", &worker.sends, true)]
        {
            let own =
                state.waits.iter().filter(|it| it.worker.id == worker.id && it.is_send == is_send);
            list(heading, queue.count, own.map(|it| (it.entry, wait(job, it))).collect());
        }
        if job.carries_teams(worker) {
            continue;
        }
        let party = job.parties(index, worker);
        let messages =
            worker.messages.entries.iter().map(|it| (it, envelope(job, it, &party(it), false)));
        list("unreceived", worker.messages.count, messages.collect());
    }
    if let Some(traffic) = process.snapshot.as_ref().map(|it| &it.traffic) {
        let Volume { messages, bytes: len } = traffic.total();
        let sent = format!("{} in {}", bytes(len), words::counted(messages as usize, "message"));
        lines.extend((messages > 0).then_some(("sent", sent)));
        let fallback = |Fallback { from, to, count, cause }: &Fallback| {
            ("fallback", format!("{count} by {to} instead of {from}: {cause}"))
        };
        lines.extend(traffic.fallbacks.iter().map(fallback));
    }
    lines
}
