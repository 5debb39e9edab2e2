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
