//! `ucr info`: what works on this machine, how it would be used, and why the rest does not.
//!
//! The facts are gathered once, as JSON, and the text is made from that, so the two cannot differ.

mod tree;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde_json::{Value, json};
use ucp::{Case, Context, MemoryKind, Reach};
use ucs::settings::Size;
use ucs::{OsContext, Result};
use uct::Capabilities;

use crate::print;
use crate::survey::Survey;

/// With no more descriptors than this, a job of common size runs out.
const FEW_DESCRIPTORS: u64 = 1024;

/// Show transports, devices, settings and the choice of protocols, and why anything is unavailable
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ucr info
  UCX_TLS=tcp UCX_RNDV_THRESH=64k ucr info    see what these settings would do
  ucr info --json")]
pub struct Options {
    /// Print one JSON object, which also has the tables for a worker that sends to itself and for
    /// managed memory
    #[arg(long)]
    json: bool,
    /// Show the collectives' algorithms for so many ranks of this host, and for as many hosts
    #[arg(short = 'n', long, default_value_t = 8, value_parser = 2..=1 << 20)]
    ranks: i64,
}

/// One of this process's limits, and the most that it may raise it to.
struct Limit {
    now: u64,
    most: u64,
}

impl Limit {
    fn read(resource: Resource) -> Result<Self> {
        let (now, most) = getrlimit(resource).os(format_args!("read {resource:?}"))?;
        Ok(Self { now, most })
    }

    /// How to reach `wanted`, for a limit that `ulimit` sets with `option` and others call `name`.
    fn remedy(&self, wanted: u64, option: &str, name: &str) -> String {
        match self.most >= wanted {
            true => format!("raise it with `ulimit -{option} $(ulimit -H{option})`"),
            false => {
                format!("raise `{name}` in /etc/security/limits.conf or the container's limits")
            }
        }
    }
}

pub fn show(options: &Options) -> Result<()> {
    let facts = gather(&Context::new()?, options.ranks as usize)?;
    print(if options.json { format!("{facts:#}") } else { describe(&facts).join("\n") })
}

fn reach_name(reach: Reach) -> String {
    format!("{reach:?}").to_lowercase()
}

fn gather(context: &Context, ranks: usize) -> Result<Value> {
    let (survey, settings) = (Survey::take(context), context.settings());
    let transports = survey.usable.iter().map(|(it, devices)| {
        let capabilities = it.capabilities.iter_names().map(|(name, _)| name.to_lowercase());
        json!({
            "name": it.name,
            "aliases": it.aliases,
            "reach": reach_name(it.reach),
            "capabilities": Value::from_iter(capabilities),
            "memory": Value::from_iter(it.memory.iter().map(MemoryKind::to_string)),
            "latency_ns": it.cost.latency,
            "overhead_ns": it.cost.overhead,
            "gigabytes_per_second": it.cost.bandwidth,
            "devices": devices,
        })
    });
    let unusable = survey.unusable.iter();
    let unusable = unusable.map(|(name, why)| json!({"name": name, "reason": why.to_string()}));
    let interfaces = context.interfaces().iter();
    let interfaces =
        interfaces.map(|it| json!({"name": it.name, "address": it.address.to_string()}));
    let entries = settings.entries().map(|(setting, value)| {
        let (name, default) = (setting.name, setting.default);
        json!({"name": name, "value": value, "default": default, "changed": value != default})
    });
    let kinds: Vec<_> =
        MemoryKind::ALL.into_iter().filter(|it| survey.memory(*it).is_ok()).collect();
    let descriptors = Limit::read(Resource::RLIMIT_NOFILE)?;
    let locked = Limit::read(Resource::RLIMIT_MEMLOCK)?;
    Ok(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "transports": Value::from_iter(transports),
        "unusable": Value::from_iter(unusable),
        "interfaces": Value::from_iter(interfaces),
        "tree": tree::gather(context),
        "memory": Value::from_iter(kinds.iter().map(MemoryKind::to_string)),
        "descriptor_limit": descriptors.now,
        "locked_memory_limit": (locked.now != RLIM_INFINITY).then_some(locked.now),
        "selection": selection(context, &kinds),
        "collectives": crate::algorithms::tables(ranks),
        "settings": Value::from_iter(entries),
        "ignored": settings.ignored,
        "settings_files": Value::from_iter(settings.files.iter().map(|it| it.to_string_lossy())),
        "advice": advice(context, &survey, &descriptors, &locked),
    }))
}

/// Each one-way table, and after it the table for two-way traffic if that differs.
fn selection(context: &Context, kinds: &[MemoryKind]) -> Vec<Value> {
    let mut tables = Vec::new();
    for reach in [Reach::Worker, Reach::Host, Reach::Network] {
        let Some(paths) = context.paths(reach) else { continue };
        for (&from, &to) in kinds.iter().flat_map(|from| kinds.iter().map(move |to| (from, to))) {
            let [one_way, two_way] = [false, true].map(|loaded| {
                let table = paths.table(Case { loaded, ..Case::new(from, to) });
                let ranges = table.ranges.iter().map(|it| {
                    let (protocol, transport) = (it.protocol.name(), it.transport);
                    json!({"start": it.start, "protocol": protocol, "transport": transport})
                });
                let rejected = table.rejected.iter();
                let rejected = rejected.map(|it| json!({"protocol": it.0.name(), "reason": it.1}));
                json!({
                    "reach": reach_name(reach),
                    "from": from.to_string(),
                    "to": to.to_string(),
                    "two_way": loaded,
                    "ranges": Value::from_iter(ranges),
                    "rejected": Value::from_iter(rejected),
                })
            });
            let differs = one_way["ranges"] != two_way["ranges"];
            tables.extend([one_way].into_iter().chain(differs.then_some(two_way)));
        }
    }
    tables
}

fn advice(context: &Context, survey: &Survey, descriptors: &Limit, locked: &Limit) -> Vec<String> {
    let mut advice = Vec::new();
    if let Err(error) = context.worker() {
        advice.push(format!("No worker can be made: {error}."));
    }
    if descriptors.now <= FEW_DESCRIPTORS {
        advice.push(format!(
            "A process may open {} descriptors, and each connected peer takes one; for larger jobs {}.",
            descriptors.now,
            descriptors.remedy(FEW_DESCRIPTORS + 1, "n", "nofile")
        ));
    }
    // A network adapter reaches only memory that is pinned.
    let pins =
        survey.usable.iter().find(|(it, _)| it.capabilities.contains(Capabilities::ONE_SIDED));
    let wanted = context.settings().ib_cache.0 as u64;
    if let Some((transport, _)) = pins.filter(|_| locked.now < wanted) {
        advice.push(format!(
            "A process without CAP_IPC_LOCK may lock {} of memory, and what {} cannot lock is \
             copied; {}.",
            Size(locked.now as usize),
            transport.name,
            locked.remedy(wanted, "l", "memlock")
        ));
    }
    if context.paths(Reach::Network).is_none() {
        advice.push("Other hosts cannot be reached: allow tcp in UCX_TLS, or unset it.".into());
    } else if context.interfaces().iter().all(|it| it.address.is_loopback()) {
        let remedy = "Bring another interface up, and name it in UCX_NET_DEVICES or unset that";
        advice.push(format!("Other hosts cannot connect: only loopback is in use. {remedy}."));
    }
    for transport in context.transports().iter().map(|it| it.attributes()) {
        if survey.unusable.iter().any(|(name, _)| *name == transport.name)
            && transport.memory.contains(&MemoryKind::Host)
        {
            let name = transport.name;
            advice.push(format!("Messages meant for {name} will take the next best protocol."));
        }
    }
    advice
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn list(value: &Value, show: impl Fn(&Value) -> String) -> String {
    let shown: Vec<_> = items(value).map(show).collect();
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}

fn words(value: &Value) -> String {
    list(value, |word| text(word).into())
}

fn describe(facts: &Value) -> Vec<String> {
    let mut lines = vec![format!("UCR {}", text(&facts["version"]))];
    let mut section = |title: &str, body: Vec<String>| {
        if !body.is_empty() {
            lines.push(format!("\n{title}"));
            lines.extend(body.iter().map(|line| format!("  {}", line.trim_end())));
        }
    };
    section("Transports (costs are the estimates that protocols are chosen by)", transports(facts));
    let unusable = |it: &Value| format!("{:<11}{}", text(&it["name"]), text(&it["reason"]));
    section("Unusable", items(&facts["unusable"]).map(unusable).collect());

    let interface = |it: &Value| format!("{} {}", text(&it["name"]), text(&it["address"]));
    let locked = facts["locked_memory_limit"].as_u64().unwrap_or(u64::MAX);
    let mut machine = vec![
        format!("memory      {}", words(&facts["memory"])),
        format!("interfaces  {}", list(&facts["interfaces"], interface)),
        format!("descriptors {}", facts["descriptor_limit"]),
        format!("lockable    {}", Size(locked as usize)),
    ];
    let devices = items(&facts["transports"]).flat_map(|it| items(&it["devices"]));
    machine.extend(devices.map(|device| format!("device      {}", text(device))));
    section("This machine", machine);
    section("Adapters and GPUs", tree::describe(&facts["tree"]));

    for (reach, title) in [("host", "a peer on this host"), ("network", "another host")] {
        let tables = items(&facts["selection"]).filter(|it| {
            it["reach"] == reach && it["from"] != "cuda-managed" && it["to"] != "cuda-managed"
        });
        section(&format!("Protocols to {title}"), tables.flat_map(table).collect());
    }

    let ranks = &facts["collectives"][0]["ranks"];
    for (reach, among) in [("host", "ranks of this host"), ("network", "hosts")] {
        let tables = items(&facts["collectives"]).filter(|it| it["reach"] == reach);
        section(&format!("Collectives among {ranks} {among}"), tables.map(algorithms).collect());
    }

    let mut settings: Vec<_> = items(&facts["settings"]).map(setting).collect();
    if items(&facts["ignored"]).next().is_some() {
        settings.push(format!("Set, but without meaning here: {}", words(&facts["ignored"])));
    }
    let files = items(&facts["settings_files"]);
    settings.extend(files.map(|file| format!("Read from {:?}", text(file))));
    section("Settings (* changed)", settings);
    section("Advice", items(&facts["advice"]).map(|it| text(it).into()).collect());
    lines
}

fn transports(facts: &Value) -> Vec<String> {
    let row = |[name, reach, latency, overhead, bandwidth, offers]: [&str; 6]| {
        format!("{name:<11}{reach:<8}{latency:>9}{overhead:>10}{bandwidth:>11}  {offers}")
    };
    let mut lines = vec![row(["", "reach", "latency", "overhead", "bandwidth", "capabilities"])];
    lines.extend(items(&facts["transports"]).map(|it| {
        let amount = |name: &str, unit| format!("{} {unit}", it[name].as_f64().unwrap_or_default());
        row([
            text(&it["name"]),
            text(&it["reach"]),
            &amount("latency_ns", "ns"),
            &amount("overhead_ns", "ns"),
            &amount("gigabytes_per_second", "GB/s"),
            &words(&it["capabilities"]),
        ])
    }));
    lines
}

fn start(range: &Value) -> Size {
    Size(range["start"].as_u64().unwrap_or_default() as usize)
}

fn algorithms(table: &Value) -> String {
    let ranges =
        list(&table["ranges"], |it| format!("from {} {}", start(it), text(&it["algorithm"])));
    format!("{:<16}{ranges}", text(&table["collective"]))
}

fn table(table: &Value) -> Vec<String> {
    let ranges = list(&table["ranges"], |it| {
        format!("from {} {} ({})", start(it), text(&it["protocol"]), text(&it["transport"]))
    });
    let (from, to) = (text(&table["from"]), text(&table["to"]));
    let when = if table["two_way"] == true { " while both send" } else { "" };
    let mut lines = vec![format!("{from} to {to}{when}: {ranges}")];
    // A two-way table's reasons mostly repeat those just above it.
    let rejected: Vec<_> = items(&table["rejected"]).filter(|_| when.is_empty()).collect();
    for alike in rejected.chunk_by(|a, b| a["reason"] == b["reason"]) {
        let names: Vec<_> = alike.iter().map(|it| text(&it["protocol"])).collect();
        lines.push(format!("    not {}: {}", names.join(", "), text(&alike[0]["reason"])));
    }
    lines
}

fn setting(setting: &Value) -> String {
    let typed = format!("{}={}", text(&setting["name"]), text(&setting["value"]));
    match (setting["changed"] == true, text(&setting["default"])) {
        (false, _) => format!("  {typed}"),
        (true, "") => format!("* {typed}"),
        (true, default) => format!("* {typed} (default {default})"),
    }
}
