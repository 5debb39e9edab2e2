//! The tree of NUMA nodes, PCI bridges, GPUs and adapters, with the ports that each kind of memory takes.

use serde_json::{Value, json};
use ucp::Context;
use ucs::topology::{Location, Topology};

/// It is null on a host without adapters.
pub fn gather(context: &Context) -> Value {
    let mut transports = context.transports().iter();
    let Some(transport) = transports.find(|it| !it.ports().is_empty()) else { return Value::Null };
    let place = |it: Option<&Location>| it.map(|it| json!({"node": it.node, "path": it.steps}));
    let ports = transport.ports().into_iter().map(|it| {
        json!({"name": it.name, "gigabits_per_second": it.rate, "place": place(it.location.as_ref())})
    });
    let gpus = Topology::here().gpus().into_iter().map(|gpu| {
        let ports = transport.ports_for(Some(gpu.address()));
        json!({"address": gpu.address(), "place": place(Some(&gpu)), "ports": ports})
    });
    json!({"ports": Value::from_iter(ports), "gpus": Value::from_iter(gpus), "host": transport.ports_for(None)})
}

/// The names on the way from a device's node down to it.
fn branch(place: &Value, leaf: String) -> Vec<String> {
    let path: Vec<String> = serde_json::from_value(place["path"].clone()).unwrap_or_default();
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

pub fn describe(tree: &Value) -> Vec<String> {
    let names =
        |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).map(|it| it.join(", "));
    let Ok(host) = names(&tree["host"]) else { return Vec::new() };
    let all = |name: &str| tree[name].as_array().into_iter().flatten();
    let ports = all("ports").map(|it| {
        let (name, rate) = (it["name"].as_str(), it["gigabits_per_second"].as_f64());
        branch(
            &it["place"],
            format!("{}, {} Gb/s", name.unwrap_or_default(), rate.unwrap_or_default()),
        )
    });
    let gpus = all("gpus").map(|it| {
        branch(&it["place"], format!("GPU, takes {}", names(&it["ports"]).unwrap_or_default()))
    });
    let (mut branches, mut lines) = (Vec::from_iter(ports.chain(gpus)), Vec::new());
    branches.sort();
    draw(&Vec::from_iter(branches.iter().map(Vec::as_slice)), 0, &mut lines);
    lines.push(format!("This process's host memory takes {host}"));
    lines
}
