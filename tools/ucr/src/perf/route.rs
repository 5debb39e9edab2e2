//! The peer, settings and memory under which traffic takes one particular transport.

use ucp::{Context, Reach};
use ucs::settings::Names;
use ucs::{MemoryKind, Result, Settings};
use uct::{Attributes, Capabilities};

use super::control::Place;

const SIZES: &[usize] = &[8, 64 << 10, 1 << 20];

pub enum Peer {
    Myself,
    Child,
    Listener(Place),
}

pub struct Route {
    pub name: String,
    pub peer: Peer,
    pub settings: Settings,
    /// Whether this is how two processes would talk, rather than a part of that on its own.
    pub is_main: bool,
    /// The defaults for what the user leaves open.
    pub memory: MemoryKind,
    pub sizes: &'static [usize],
}

impl Route {
    fn new(context: &Context, name: String, peer: Peer) -> Self {
        let settings = context.settings().clone();
        Self { name, peer, settings, is_main: true, memory: MemoryKind::Host, sizes: SIZES }
    }

    /// Whichever way the two ends' own settings lead.
    pub fn to_listener(context: &Context, place: &Place) -> Self {
        Self::new(context, place.to_string(), Peer::Listener(place.clone()))
    }

    /// Over `transport`, without leaving this host.
    pub fn over(context: &Context, transport: &Attributes) -> Result<Self> {
        let has = |it: &Attributes, capability| it.capabilities.contains(capability);
        let mut route = Self::new(context, transport.name.into(), Peer::Child);
        let ports = (transport.reach == Reach::Network).then(|| without_interfaces(context));
        route.settings.set("UCX_NET_DEVICES", &ports.map_or("lo".into(), |it| it.to_string()))?;
        route.memory = transport.memory[0];
        route.is_main = has(transport, Capabilities::CHANNEL) && transport.reach > Reach::Worker;

        let is_left_out: &dyn Fn(&Attributes) -> bool = if route.is_main {
            // A nearer transport would be preferred, and so might another channel.
            &|it| {
                let is_rival = has(it, Capabilities::CHANNEL) && it.name != transport.name;
                it.reach > Reach::Worker && (it.reach != transport.reach || is_rival)
            }
        } else if has(transport, Capabilities::CHANNEL) || context.paths(Reach::Host).is_none() {
            route.peer = Peer::Myself;
            return Ok(route);
        } else if has(transport, Capabilities::DEVICE) {
            &|it| has(it, Capabilities::MOVER) && it.memory.contains(&transport.memory[0])
        } else {
            if route.memory == MemoryKind::Host {
                route.settings.set("UCR_PROTOCOLS", "inline,rendezvous")?;
                route.sizes = &SIZES[1..];
            }
            &|_| false
        };
        let all = context.transports().iter().map(|it| it.attributes());
        let mut left_out: Vec<_> = all.filter(|it| is_left_out(it)).map(|it| it.name).collect();
        if !left_out.is_empty() {
            left_out.extend(context.unusable_transports().iter().map(|(name, _)| name));
            route.settings.set("UCX_TLS", &format!("^{}", left_out.join(",")))?;
        }
        Ok(route)
    }
}

/// The user's devices, less every network interface but loopback. RDMA ports stay.
fn without_interfaces(context: &Context) -> Names {
    let mut devices = context.settings().net_devices.clone();
    let outward = context.interfaces().iter().filter(|it| !it.address.is_loopback());
    let outward: Vec<_> = outward.map(|it| it.name.clone()).collect();
    if devices.excluded {
        devices.listed.extend(outward);
    } else {
        devices.listed.retain(|name| !outward.iter().any(|it| it.eq_ignore_ascii_case(name)));
        devices.listed.push("lo".into());
    }
    devices
}
