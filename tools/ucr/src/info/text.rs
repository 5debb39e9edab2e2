//! The text of `ucr info`, made from its facts.

use serde_json::Value;
use ucs::settings::Size;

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

pub fn describe(facts: &Value) -> Vec<String> {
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
    section("Adapters and GPUs", tree(&facts["tree"]));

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

/// The names on the way from a device's node down to it.
fn branch(place: &Value, leaf: String) -> Vec<String> {
    let path = Vec::from_iter(items(&place["path"]).map(|it| text(it).to_owned()));
    let Some((address, bridges)) = path.split_last() else {
        return vec!["no PCI bus".into(), leaf];
    };
    let node = place["node"].as_u64().map_or("no NUMA node".into(), |it| format!("NUMA node {it}"));
    [node].into_iter().chain(bridges.iter().cloned()).chain([format!("{address} {leaf}")]).collect()
}

/// Draws sorted `branches`. A run of bridges that does not fork shares a line.
fn draw(branches: &[&[String]], indent: usize, lines: &mut Vec<String>) {
    for alike in branches.chunk_by(|a, b| a[0] == b[0]) {
        let is_shared =
            |&depth: &usize| alike.iter().all(|it| it.get(depth) == alike[0].get(depth));
        let shared =
            if indent == 0 { 1 } else { (0..alike[0].len()).take_while(is_shared).count() };
        lines.push(format!("{:indent$}{}", "", alike[0][..shared].join(" / ")));
        let rest = alike.iter().map(|it| &it[shared..]).filter(|it| !it.is_empty());
        draw(&Vec::from_iter(rest), indent + 2, lines);
    }
}

fn tree(tree: &Value) -> Vec<String> {
    if tree.is_null() {
        return Vec::new();
    }
    let ports = items(&tree["ports"]).map(|it| {
        let rate = it["gigabits_per_second"].as_f64().unwrap_or_default();
        branch(&it["place"], format!("{}, {rate} Gb/s", text(&it["name"])))
    });
    let gpus = items(&tree["gpus"])
        .map(|it| branch(&it["place"], format!("GPU, takes {}", words(&it["ports"]))));
    let (mut branches, mut lines) = (Vec::from_iter(ports.chain(gpus)), Vec::new());
    branches.sort();
    draw(&Vec::from_iter(branches.iter().map(Vec::as_slice)), 0, &mut lines);
    lines.push(format!("This process's host memory takes {}", words(&tree["host"])));
    lines
}
