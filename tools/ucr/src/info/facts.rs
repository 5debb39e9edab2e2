//! The facts that `ucr info` shows, as JSON.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde_json::{Value, json};
use ucp::{Case, Context, MemoryKind, Reach};
use ucs::settings::Size;
use ucs::{OsContext, Result};
use uct::Capabilities;

use super::{algorithms, tree};
use crate::survey::Survey;

/// With no more descriptors than this, a job of common size runs out.
const FEW_DESCRIPTORS: u64 = 1024;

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

fn reach_name(reach: Reach) -> String {
    format!("{reach:?}").to_lowercase()
}

pub fn gather(context: &Context, ranks: usize) -> Result<Value> {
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
        "collectives": algorithms::tables(ranks),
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
