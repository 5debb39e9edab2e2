//! `ucr inspect`: what the live processes wait for, and why.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucp::Snapshot;
use ucs::{OsContext, Result};

use crate::diagnosis::{self, Activity, Finding, Job, Process, Waits};
use crate::{ask, print, words};

/// Unless all are wanted: the most processes of a job that are listed, and the most lines for a queue.
const PROCESSES: usize = 8;
const LINES: usize = 5;
const WIDTH: usize = 100;

/// Show what running processes wait for, and why a job hangs
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr inspect                              all your processes on this host
  ucr inspect 4711                         this one, or the ranks that it has started
  srun -o %n.json ucr inspect --json       each host of a job, and then
  ucr inspect --from *.json                all of them together")]
pub struct Options {
    /// The processes to ask, or their launcher. By default, all of yours
    #[arg(value_name = "PID")]
    processes: Vec<u32>,
    /// Read what --json has written, or snapshots, and ask nobody. `-` is the standard input
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "processes")]
    from: Vec<PathBuf>,
    /// Print the findings and the snapshots as one line of JSON
    #[arg(long)]
    json: bool,
    /// List every process, and all of each queue
    #[arg(long)]
    all: bool,
    /// How long a rank may be outside the library while others wait for it [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = crate::setting::<Duration>)]
    patience: Option<Duration>,
}

#[derive(Serialize)]
struct Written<'a> {
    version: u32,
    findings: Vec<Finding>,
    processes: Vec<&'a Process>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is neither a snapshot nor from `ucr inspect --json`")]
enum Stored {
    Written { processes: Vec<Process> },
    Snapshot(Box<Snapshot>),
}

fn read(file: &Path) -> Result<Vec<Process>> {
    let mut text = Vec::new();
    let read = match file == Path::new("-") {
        true => std::io::stdin().read_to_end(&mut text),
        false => std::fs::File::open(file).and_then(|mut it| it.read_to_end(&mut text)),
    };
    read.os(format_args!("read {file:?}"))?;
    let all = diagnosis::parse(&text).map_err(|error| error.context(format_args!("{file:?}")))?;
    let processes = |stored| match stored {
        Stored::Written { processes } => processes,
        Stored::Snapshot(it) => vec![(*it).into()],
    };
    Ok(all.into_iter().flat_map(processes).collect())
}

pub fn show(options: &Options) -> Result<()> {
    let processes = match &options.from[..] {
        [] => ask::check(&options.processes).and_then(|()| ask::processes(&options.processes))?,
        files => files.iter().map(|it| read(it)).collect::<Result<Vec<_>>>()?.concat(),
    };
    let (jobs, patience) = (Job::all(processes), options.patience.unwrap_or(diagnosis::PATIENCE));
    let all = Vec::from_iter(jobs.iter().map(Waits::of));
    let findings = Vec::from_iter(all.iter().map(|waits| diagnosis::findings(waits, patience)));
    if options.json {
        let processes = jobs.iter().flat_map(Job::processes).collect();
        let findings = findings.into_iter().flatten().collect();
        let written = Written { version: Snapshot::VERSION, findings, processes };
        return print(
            serde_json::to_string(&written).map_err(std::io::Error::from).os("write JSON")?,
        );
    }
    let mut sections = Vec::from_iter(all.iter().zip(&findings));
    sections.sort_by_key(|(_, findings)| findings.is_empty());
    let sections =
        sections.into_iter().map(|(waits, findings)| section(waits, findings, options.all));
    let lines = match Vec::from_iter(sections).join(&String::new()) {
        lines if lines.is_empty() => vec!["No process of yours runs on UCR here.".into()],
        lines => lines,
    };
    // A file may hold anything.
    print(Vec::from_iter(lines.iter().map(ucs::printable)).join("\n"))
}

/// The lines for one job.
fn section(waits: &Waits, findings: &[Finding], shows_all: bool) -> Vec<String> {
    let (job, mut lines) = (waits.job, Vec::new());
    let wrapping =
        textwrap::Options::new(WIDTH).initial_indent("Finding: ").subsequent_indent("         ");
    for finding in findings {
        lines.extend(textwrap::wrap(&finding.text, &wrapping).into_iter().map(Into::into));
    }
    if findings.is_empty() {
        lines.push("No finding.".into());
    }
    lines.extend([String::new(), job.title()]);
    if waits.states.len() > 1
        && waits.states.iter().all(|it| it.has_own_local_path && it.waits.is_empty())
    {
        lines.push(
            "MPICH shows UCR the messages within a host only with MPIR_CVAR_NOLOCAL=1.".into(),
        );
    }
    let mut order = Vec::from_iter(0..waits.states.len());
    let is_culprit = |index| {
        findings.iter().any(|it| it.culprits.iter().take(PROCESSES).any(|it| it == job.name(index)))
    };
    order.sort_by_cached_key(|&index| {
        (!is_culprit(index), waits.states[index].activity == Activity::Busy)
    });
    let (shown, others) =
        order.split_at_mut(if shows_all { usize::MAX } else { PROCESSES }.min(waits.states.len()));
    shown.sort_unstable();
    for &index in &*shown {
        let status = diagnosis::status(waits.states[index].activity);
        lines.extend([String::new(), format!("{}: {status}", words::long(job.name(index)))]);
        let details = diagnosis::details(waits, index, if shows_all { usize::MAX } else { LINES });
        lines.extend(details.into_iter().map(|(heading, text)| format!("  {heading:<11}{text}")));
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for &index in &*others {
        let status = diagnosis::status(waits.states[index].activity);
        let word = status.split(|it: char| it.is_ascii_digit()).next().unwrap_or_default();
        alike.entry(word.trim().to_owned()).or_default().push(index);
    }
    if !alike.is_empty() {
        lines.extend([String::new(), "The others, which --all lists:".into()]);
        lines.extend(
            alike.iter().map(|(word, indexes)| format!("  {word:<11}{}", job.names(indexes))),
        );
    }
    lines
}
