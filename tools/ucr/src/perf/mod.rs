//! `ucr perf`: latency, rate and bandwidth, with checked data.
//!
//! One process leads: it chooses each [`Plan`], times it and reports. Its peer follows.

mod buffer;
mod child;
mod collectives;
mod control;
mod link;
mod operations;
mod plan;
mod report;
mod route;
mod trial;
mod values;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::ValueEnum;
use ucp::{Context, Reach};
use ucs::{MemoryKind, Result, Settings, error};
use uct::Attributes;

use self::child::{Child, Processors};
use self::control::{Control, Place};
use self::link::Link;
use self::plan::{MAX_WINDOW, Plan, Test};
use self::report::Report;
use self::route::{Peer, Route};
use self::values::{Sizes, Tests, memory, names, sizes, tests};
use crate::setting;
use crate::survey::Survey;

/// Measure latency, message rate and bandwidth, checking every byte
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr perf                                  every usable transport, with a peer of its own
  ucr perf tag put --size 8,4k,1.5MB        these operations at these sizes
  ucr perf tag --size 1k..1m --transport shm --time 1s
  ucr perf --memory cuda                    GPU to GPU
  ucr perf collectives all-reduce -n 4      a collective
  ucr perf --listen                         on one host,
  ucr perf --connect HOST                   and on the other")]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Options {
    #[command(subcommand)]
    other: Option<Other>,
    /// The operations to measure: tag, am, stream, put, get, atomic, put-signal [default: all]
    #[arg(value_name = "TEST", value_parser = tests)]
    tests: Vec<Tests>,
    /// Sizes such as 8,64k,1.5MB; FROM..TO doubles [default: 8,64k,1m]
    #[arg(short, long, alias = "sizes", value_name = "SIZES", value_parser = sizes)]
    size: Vec<Sizes>,
    /// Transports, as `ucr info` names them [default: each usable one; with a TEST or --memory, shm, tcp
    /// and rc_verbs]
    #[arg(short, long, value_name = "NAMES", conflicts_with = "connect")]
    transport: Vec<String>,
    /// Where the buffers are: host, cuda or cuda-managed, or HERE,PEER for two kinds
    #[arg(short, long, value_name = "KIND", value_parser = memory)]
    memory: Option<[MemoryKind; 2]>,
    /// How long each latency and each rate is measured for, such as 200ms or 2s
    #[arg(long, default_value = "100ms", value_parser = setting::<Duration>)]
    time: Duration,
    /// The most operations in flight while the rate is measured
    #[arg(short, long, default_value_t = 64, value_parser = 1..=MAX_WINDOW as i64)]
    window: i64,
    /// Be the peer of one `ucr perf --connect`, at PORT, ADDRESS or ADDRESS:PORT
    #[arg(long, value_name = "WHERE", exclusive = true, value_parser = Place::to_listen)]
    #[arg(num_args = 0..=1, default_missing_value = control::PORT)]
    listen: Option<Place>,
    /// Measure against `ucr perf --listen` at HOST or HOST:PORT
    #[arg(long, value_name = "HOST", value_parser = Place::to_connect)]
    connect: Option<Place>,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Other {
    Collectives(Box<collectives::Options>),
}

impl Options {
    /// The routes that were asked for. Those that only add detail run when nothing was.
    fn routes(&self, context: &Context, survey: &Survey) -> Result<Vec<Route>> {
        if let Some(place) = &self.connect {
            return Ok(vec![Route::to_listener(context, place)]);
        }
        let usable = survey.usable.iter().map(|(attributes, _)| attributes);
        if self.transport.is_empty() {
            let mut routes: Vec<_> =
                usable.map(|it| Route::over(context, it)).collect::<Result<_>>()?;
            let is_particular = !self.tests.is_empty() || self.memory.is_some();
            if is_particular && routes.iter().any(|route| route.is_main) {
                routes.retain(|route| route.is_main);
            }
            return Ok(routes);
        }
        let find = |wanted: &str| {
            let is_wanted = |name: &str| name.eq_ignore_ascii_case(wanted);
            if let Some((name, why)) = survey.unusable.iter().find(|(name, _)| is_wanted(name)) {
                return Err(why.context(format_args!("{name} is unusable")));
            }
            let by_alias = || usable.clone().find(|it| it.aliases.iter().copied().any(is_wanted));
            let found = usable.clone().find(|it| is_wanted(it.name)).or_else(by_alias);
            let found = found.ok_or_else(|| {
                let names = usable.clone().map(|it| it.name).collect::<Vec<_>>().join(", ");
                error!(
                    InvalidInput,
                    "no usable transport is called {wanted:?}; the usable ones are {names}"
                )
            });
            Route::over(context, found?)
        };
        // An empty list is refused as an empty name.
        let wanted: Vec<_> = self.transport.iter().flat_map(|list| names(list)).collect();
        if wanted.is_empty() { vec![""] } else { wanted }.into_iter().map(find).collect()
    }

    fn plans(&self, route: &Route) -> Vec<Plan> {
        let tests: Vec<_> = self.tests.iter().flat_map(|tests| tests.0.clone()).collect();
        let tests = match (&tests[..], route.is_main || !self.transport.is_empty()) {
            ([], true) => Test::value_variants(),
            ([], false) => &[Test::Tag],
            (tests, _) => tests,
        };
        let sizes: Vec<_> = self.size.iter().flat_map(|sizes| sizes.0.clone()).collect();
        let sizes = if sizes.is_empty() { route.sizes } else { &sizes };
        let (mut memory, window) = (self.memory.unwrap_or([route.memory; 2]), self.window as usize);
        if matches!(route.peer, Peer::Myself) {
            memory[1] = memory[0];
        }
        let mut plans = Vec::new();
        for &test in tests {
            plans.extend(sizes.iter().map(|&size| Plan::new(test, size, memory, window)));
        }
        plans.dedup();
        plans
    }
}

pub fn measure(options: &Options) -> Result<()> {
    if let Some(Other::Collectives(options)) = &options.other {
        return collectives::measure(options);
    }
    let context = Context::new()?;
    if let Some(place) = &options.listen {
        let control = Control::accept(place, |address| {
            let _ = writeln!(std::io::stderr(), "Listening on {address}");
        })?;
        return follow(Link::open(context.settings(), control)?);
    }
    let survey = Survey::take(&context);
    // A listener answers for its own memory.
    for &kind in options.memory.iter().flatten().take(if options.connect.is_some() { 1 } else { 2 })
    {
        survey
            .memory(kind)
            .map_err(|why| why.context(format_args!("{kind} memory is unusable")))?;
    }
    let routes = options.routes(&context, &survey)?;
    drop(context);

    let processors = options.connect.is_none().then(Processors::choose).transpose()?;
    processors.map_or(Ok(()), |processors| child::pin(processors.here))?;
    let rows = routes.iter().map(|route| options.plans(route).len()).sum();
    let mut report = Report::start(options.json, rows, processors)?;
    for route in &routes {
        let (link, _child) = open(route, processors.map(|processors| processors.peer))?;
        for (index, plan) in options.plans(route).into_iter().enumerate() {
            report.begin(&route.name, &plan, index == 0)?;
            let measured = trial::lead(&link, plan, options.time)
                .map_err(|error| error.context(format_args!("{}, {plan}", route.name)))?;
            report.add(&route.name, &plan, &measured)?;
        }
        link.dismiss()?;
    }
    report.finish(&survey.unusable)
}

fn open(route: &Route, processor: Option<usize>) -> Result<(Link, Option<Child>)> {
    let settings = &route.settings;
    match &route.peer {
        Peer::Myself => Ok((Link::to_myself(settings)?, None)),
        Peer::Child => {
            let (child, control) = Child::start(settings, processor)?;
            Ok((Link::open(settings, control)?, Some(child)))
        }
        Peer::Listener(place) => {
            Ok((Link::open(settings, Control::connect(place, settings.connect_timeout)?)?, None))
        }
    }
}

fn follow(link: Link) -> Result<()> {
    while trial::follow(&link)? {}
    Ok(())
}

/// Follows the process that started this one, which reports any failure once it can be told.
pub fn serve_parent(processor: Option<usize>) -> Result<ExitCode> {
    let control = child::attach(processor)?;
    let followed = Link::open(&Settings::from_environment()?, control).and_then(follow);
    Ok(if followed.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Sends a few messages each way over a mover of host memory, and says why if they went another way.
pub fn try_mover(context: &Context, mover: &Attributes) -> Result<()> {
    let paths = context.paths(Reach::Host);
    let mut movers = paths.iter().flat_map(|paths| &paths.movers);
    if let Some((_, Some(reason))) = movers.find(|(it, _)| it.name == mover.name) {
        return Err(error!(Unsupported, "{reason}"));
    }
    let route = Route::over(context, mover)?;
    let (link, _child) = open(&route, None)?;
    let plan = Plan::new(Test::Tag, route.sizes[0], [route.memory; 2], 1);
    let fallback = trial::lead(&link, plan, Duration::ZERO)?.fallback;
    link.dismiss()?;
    fallback.map_or(Ok(()), |reason| Err(error!(Unsupported, "{reason}")))
}
