//! `ucr perf collectives`: the time of each collective among threads of this process, with checked
//! results.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ucg::collective::{Blocks, Call, Datatype, Job, Kind, Op, Reduction, Team};
use ucp::Context;
use ucs::settings::Size;
use ucs::{MemoryKind, Result, Span, error};

use super::buffer::Buffer;
use super::report::figure;
use super::values::{Sizes, memory, names, sizes};
use crate::{print, setting};

/// Measure collectives of doubles, with a thread for each rank
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr perf collectives                              each collective, on two ranks
  ucr perf collectives all-reduce -n 8 -s 8..16m
  ucr perf collectives all-reduce --memory cuda
  UCX_TLS=tcp,self ucr perf collectives             as between hosts")]
pub struct Options {
    /// Such as barrier, all-reduce or all-to-all [default: all]
    #[arg(value_name = "COLLECTIVE", value_parser = kinds)]
    kinds: Vec<Kinds>,
    /// How many ranks take part
    #[arg(short = 'n', long, default_value_t = 2, value_parser = 1..=1024)]
    ranks: i64,
    /// The bytes in each rank's block, rounded up to whole doubles; FROM..TO doubles
    #[arg(short, long, alias = "sizes", default_value = "8,64k,1m", value_name = "SIZES", value_parser = sizes)]
    size: Vec<Sizes>,
    /// Where the buffers are: host, cuda or cuda-managed, or FIRST,OTHERS for two kinds
    #[arg(short, long, default_value = "host", value_name = "KIND", value_parser = memory)]
    memory: [MemoryKind; 2],
    /// How long each is measured for
    #[arg(long, default_value = "100ms", value_parser = setting::<Duration>)]
    time: Duration,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
struct Kinds(Vec<Kind>);

fn kinds(text: &str) -> Result<Kinds, String> {
    let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
    let find = |name| Kind::ALL.into_iter().find(|kind| plain(kind.name()) == plain(name));
    let known = || format!("possible values: {}", Kind::ALL.map(Kind::name).join(", "));
    names(text).map(find).collect::<Option<_>>().map(Kinds).ok_or_else(known)
}

/// The bytes of `blocks` blocks with `count` doubles each.
fn doubles(blocks: usize, count: usize, value: impl Fn(usize, usize) -> usize) -> Vec<u8> {
    let all = (0..blocks).flat_map(|block| (0..count).map(move |index| (block, index)));
    all.flat_map(|(block, index)| (value(block, index) as f64).to_le_bytes()).collect()
}

/// The seconds of one call, as rank 0 sees them.
fn trial(team: &Team, kind: Kind, len: usize, options: &Options) -> Result<f64> {
    let (rank, ranks, context) = (team.rank(), team.members().len(), team.job().worker().context());
    let (counts, memory) = (kind.blocks(ranks, rank == 0), options.memory[rank.min(1)]);
    let [input, output] = counts.map(|count| Buffer::new(context, memory, count * len + 8, false));
    let (input, output) = (input?, output?);
    let reduction = kind.reduces().then(|| Reduction::new(Datatype::F64, Op::Sum)).transpose()?;
    let blocks = |buffer: &Buffer, side: usize| Blocks::Even(buffer.span.take(len), counts[side]);
    let call = Call { reduction, ..Call::new(kind, blocks(&input, 0), blocks(&output, 1)) };

    let element = |from: usize, to: usize, index: usize| 1 + from + 1000 * to + 7 * index;
    let to = if kind.blocks(2, true)[0] == 2 { rank } else { 0 };
    let result = |from, index| match kind.reduces() {
        true => ranks * element(0, to, index) + ranks * (ranks - 1) / 2,
        false => element(from, to, index),
    };
    let (mut calls, mut seconds) = (1u64, 0.0);
    // SAFETY: each call is over before the next, and the buffers outlast them.
    unsafe {
        input.fill(&doubles(counts[0], len / 8, |to, index| element(rank, to, index)))?;
        team.run(&call)?;
        // The rounds double until one is long enough. The earlier ones warm up.
        while calls > 0 {
            let start = Instant::now();
            (0..calls).try_for_each(|_| team.run(&call))?;
            // A rank that only gives has not waited for the others.
            team.run(&Call::new(Kind::Barrier, Blocks::NONE, Blocks::NONE))?;
            seconds = start.elapsed().as_secs_f64() / calls as f64;
            calls = if start.elapsed() < options.time / 2 { 2 * calls } else { 0 };
            let [from, to] = Kind::Broadcast
                .blocks(ranks, rank == 0)
                .map(|it| Blocks::Even(Span::new(&raw mut calls, 8), it));
            team.run(&Call::new(Kind::Broadcast, from, to))?;
        }
        output.check(&doubles(counts[1], len / 8, result), len.max(1))?;
    }
    Ok(seconds)
}

fn rank(team: &Team, options: &Options) -> Result<Vec<Value>> {
    let (named, mut results) =
        (Vec::from_iter(options.kinds.iter().flat_map(|it| it.0.clone())), Vec::new());
    let show = |line: String| if team.rank() == 0 && !options.json { print(line) } else { Ok(()) };
    show(format!(
        "{} ranks\n  {:<16}{:>10}{:>12}{:>9}  through",
        options.ranks, "", "size", "µs", "GB/s"
    ))?;
    for kind in if named.is_empty() { Kind::ALL.into() } else { named } {
        let mut lens: Vec<_> =
            options.size.iter().flat_map(|it| &it.0).map(|it| it.next_multiple_of(8)).collect();
        lens.iter_mut().for_each(|len| *len *= usize::from(kind != Kind::Barrier));
        lens.dedup();
        for len in lens {
            let before = team.counters();
            let seconds = trial(team, kind, len, options)
                .map_err(|it| it.context(format_args!("{kind} of {}", Size(len))))?;
            let after = team.counters();
            let through = match () {
                () if after.by_kernel() > before.by_kernel() => "a kernel",
                () if after.staged() > before.staged() => "copies to the host",
                () if after.in_shared_memory() > 0 && kind.has_windows() => "shared memory",
                () => "messages",
            };
            let (size, time, rate) =
                (Size(len).to_string(), figure(seconds * 1e6), figure(len as f64 / seconds / 1e9));
            show(format!("  {kind:<16}{size:>10}{time:>12}{rate:>9}  {through}"))?;
            results.push(json!({"test": kind.name(), "size": len, "time_ns": seconds * 1e9, "through": through}));
        }
    }
    Ok(results)
}

pub fn measure(options: &Options) -> Result<()> {
    let jobs = Job::threads(&Context::new()?, options.ranks as usize)?;
    let run = |job: Job| {
        let team = job.whole();
        rank(&team, options).inspect_err(|error| team.fail(error.clone()))
    };
    let mut results = std::thread::scope(|scope| {
        let threads: Vec<_> = jobs.into_iter().map(|job| scope.spawn(|| run(job))).collect();
        let join = |it: std::thread::ScopedJoinHandle<_>| {
            it.join().unwrap_or_else(|_| Err(error!(Io, "a rank has panicked")))
        };
        threads.into_iter().map(join).collect::<Result<Vec<_>>>()
    })?;
    match options.json {
        true => print(format_args!(
            "{:#}",
            json!({"ranks": options.ranks, "results": results.swap_remove(0)})
        )),
        false => print("\nEvery result was right."),
    }
}
