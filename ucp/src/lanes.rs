//! Which transports a context has, and which of them one connection uses.

use std::sync::Arc;

use ucs::os::Poller;
use ucs::settings::Names;
use ucs::{Error, MemoryKind, Result, Settings, error, lock, log};
use uct::{
    Attributes, Capabilities, Channel, Control, Interface, Mover, Peer, Reach, Token, Transport,
};

use crate::context::Shared;
use crate::proto::select::{Paths, Protocol};
use crate::registry;
use crate::wireup::handshake::{MAX_TRANSPORTS, Profile};

/// The transports that a context cannot or may not use, each with the reason.
pub type Unusable = Vec<(&'static str, Error)>;
type Opened = (Box<dyn Channel>, Arc<Paths>, Vec<Option<Box<dyn Mover>>>);

/// The interfaces that one worker has opened.
pub struct Interfaces {
    opened: Vec<(Attributes, Box<dyn Interface>)>,
    /// What watches those that are multiplexed, and under which token.
    poller: (Arc<Poller>, u64),
    /// Whether they are polled or armed, and whether there was traffic since the last sweep.
    pub polled: bool,
    pub heard: bool,
    pub ready: Vec<Token>,
}

impl Interfaces {
    pub fn new(poller: Arc<Poller>, token: u64) -> Self {
        let (opened, polled, heard, ready) = Default::default();
        Self { opened, poller: (poller, token), polled, heard, ready }
    }

    fn of(&mut self, transport: &dyn Transport) -> Result<&mut dyn Interface> {
        let attributes = *transport.attributes();
        let known = self.opened.iter().position(|it| it.0.name == attributes.name);
        let index = known.unwrap_or(self.opened.len());
        if known.is_none() {
            let (interface, (poller, token)) = (transport.interface()?, &self.poller);
            interface.descriptor().map(|it| poller.watch(it, *token, false)).transpose()?;
            self.opened.push((attributes, interface));
        }
        Ok(&mut *self.opened[index].1)
    }

    pub fn multiplexed(&mut self) -> impl Iterator<Item = &mut Box<dyn Interface>> {
        let opened = self.opened.iter_mut();
        opened
            .filter(|it| it.0.capabilities.contains(Capabilities::MULTIPLEXED))
            .map(|it| &mut it.1)
    }
}

/// Stands for a transport's name in the handshake, and gives both ends one order.
fn code(attributes: &Attributes) -> u32 {
    attributes
        .name
        .bytes()
        .fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
        | 1
}

fn is_selected(attributes: &Attributes, names: &Names) -> bool {
    // A list need not name these two: without them it would only break sends that have no other way.
    let implied = match attributes.capabilities {
        Capabilities::DEVICE => !names.excluded,
        _ => attributes.reach == Reach::Worker,
    };
    implied || names.selects_transport(attributes.name, attributes.aliases)
}

/// Fails if no channel is selected. With only a worker's own, a job of one rank runs as it does on UCX.
fn check_channels(usable: &[Arc<dyn Transport>], unusable: &Unusable, names: &Names) -> Result<()> {
    let attributes = usable.iter().map(|transport| transport.attributes());
    let mut channels = attributes.filter(|it| it.capabilities.contains(Capabilities::CHANNEL));
    if channels.clone().any(|channel| channel.reach > Reach::Worker) {
        return Ok(());
    }
    let causes = unusable.iter().map(|(name, reason)| format!("\n{name}: {reason}"));
    let no_path = error!(
        InvalidInput,
        "UCX_TLS={names} leaves no path to any peer; allow shm or tcp, or unset it{}",
        causes.filter(|cause| !cause.contains("UCX_TLS")).collect::<String>()
    );
    if !channels.any(|channel| names.allows(&[channel.name])) {
        return Err(no_path);
    }
    if names.excluded || names.listed.len() > 1 {
        log!(Warn, "{no_path}");
    }
    Ok(())
}

/// Opens the built-in transports, adds the application's `own`, and keeps those that `UCX_TLS` selects.
pub fn open_transports(
    settings: &Settings,
    own: Vec<Arc<dyn Transport>>,
) -> Result<(Vec<Arc<dyn Transport>>, Unusable)> {
    let names = &settings.transports;
    let built_in = registry::TRANSPORTS.iter().map(|(name, open)| (*name, open(settings)));
    let (mut usable, mut unusable, mut known) = (Vec::new(), Vec::new(), Vec::new());
    for (name, transport) in built_in
        .chain(own.into_iter().map(|transport| (transport.attributes().name, Ok(transport))))
    {
        known.push(name);
        known.extend(transport.iter().flat_map(|transport| transport.attributes().aliases));
        match transport {
            Ok(transport) if is_selected(transport.attributes(), names) => usable.push(transport),
            Ok(_) => unusable.push((name, error!(Unsupported, "UCX_TLS={names} leaves it out"))),
            Err(reason) => unusable.push((name, reason)),
        }
    }
    known.sort_unstable();
    known.dedup();
    let is_among =
        |name: &str, names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    if let Some(name) = names.unknown_transport(&known) {
        return Err(error!(
            InvalidInput,
            "UCX_TLS={names}: {name:?} is not a transport; expected some of {}",
            known.join(", ")
        ));
    }
    check_channels(&usable, &unusable, names)?;
    if let Some(name) = settings
        .protocols
        .listed
        .iter()
        .find(|name| !is_among(name, &Protocol::ALL.map(Protocol::name)))
    {
        return Err(error!(
            InvalidInput,
            "UCR_PROTOCOLS: {name:?} is not one of {}",
            Protocol::ALL.map(Protocol::name).join(", ")
        ));
    }
    if usable.len() > MAX_TRANSPORTS {
        return Err(error!(
            InvalidInput,
            "a context has at most {MAX_TRANSPORTS} transports, not {}",
            usable.len()
        ));
    }
    usable.sort_by_key(|transport| code(transport.attributes()));
    unusable.iter().for_each(|(name, reason)| log!(Debug, "{name} is not used: {reason}"));
    Ok((usable, unusable))
}

impl Shared {
    fn offering(&self, capability: Capabilities) -> impl Iterator<Item = &Arc<dyn Transport>> {
        self.transports
            .iter()
            .filter(move |transport| transport.attributes().capabilities.contains(capability))
    }

    pub fn has_channel(&self, reach: Reach) -> bool {
        self.offering(Capabilities::CHANNEL).any(|transport| transport.attributes().reach == reach)
    }

    pub fn profile(&self, id: u64) -> Profile {
        let transports = std::array::from_fn(|index| {
            self.transports.get(index).map_or(0, |transport| code(transport.attributes()))
        });
        Profile { id, kernel: self.kernel, process: self.process, transports }
    }

    /// The quickest channel for a control link of this reach, among the transports that pass `common`.
    fn channel(
        &self,
        reach: Reach,
        common: impl Fn(&Attributes) -> bool,
    ) -> Option<&Arc<dyn Transport>> {
        let fit = self.offering(Capabilities::CHANNEL).filter(|transport| {
            transport.attributes().reach == reach && common(transport.attributes())
        });
        fit.min_by(|a, b| a.attributes().cost.latency.total_cmp(&b.attributes().cost.latency))
    }

    /// Opens the transports that the worker `local_id` shares with the other end of `control`.
    pub fn open(
        &self,
        interfaces: &mut Interfaces,
        token: Token,
        local_id: u64,
        control: Control,
        theirs: &Profile,
    ) -> Result<Opened> {
        let (link, process) = match &control {
            Control::Myself => (Reach::Worker, None),
            Control::Socket(socket)
                if socket.local_addr().is_ok_and(|address| address.is_unix()) =>
            {
                (Reach::Host, socket.peer_process())
            }
            Control::Socket(_) => (Reach::Network, None),
        };
        let codes = theirs.transports;
        let common = |attributes: &Attributes| codes.contains(&code(attributes));
        let transport = self.channel(link, common).ok_or_else(|| {
            error!(Unreachable, "it has no transport in common with this process; check UCX_TLS")
        })?;
        let channel = *transport.attributes();
        let reach =
            if theirs.kernel == self.kernel { link.min(Reach::Host) } else { Reach::Network };
        let descriptors = channel.capabilities.contains(Capabilities::DESCRIPTORS);
        let peer = Peer {
            local_id,
            id: theirs.id,
            reach,
            same_process: theirs.process == self.process,
            process,
            descriptors,
        };
        let (mut movers, mut described) = (Vec::new(), Vec::new());
        for transport in self.offering(Capabilities::MOVER).filter(|transport| {
            common(transport.attributes()) && transport.attributes().reach >= reach
        }) {
            let mover = interfaces.of(&**transport).and_then(|it| it.mover(&peer, token));
            described.push((*transport.attributes(), mover.as_ref().err().map(Error::to_string)));
            movers.push(mover.ok());
        }
        let opened = interfaces.of(&**transport)?.channel(control, token)?;
        let paths = self.paths(channel, described);
        let kinds = if self.device.is_some() { &MemoryKind::ALL[..] } else { &[MemoryKind::Host] };
        self.report.add(&paths, kinds, &self.settings);
        Ok((opened, paths, movers))
    }

    /// The tables for a peer at `reach` that has this context's transports, before it is connected.
    pub fn likely_paths(&self, reach: Reach) -> Option<Arc<Paths>> {
        let channel = self
            .channel(reach, |_| true)
            .or_else(|| self.channel(Reach::Network, |_| true))?
            .attributes();
        let descriptors = channel.capabilities.contains(Capabilities::DESCRIPTORS);
        let process = (channel.reach == Reach::Host).then(std::process::id);
        let peer = Peer {
            local_id: 1,
            id: if reach == Reach::Worker { 1 } else { 3 },
            reach,
            same_process: reach == Reach::Worker,
            process,
            descriptors,
        };
        let movers = self
            .offering(Capabilities::MOVER)
            .filter(|transport| transport.attributes().reach >= reach);
        let movers = movers.map(|transport| {
            let mover = transport.interface().and_then(|mut it| it.mover(&peer, 0));
            (*transport.attributes(), mover.err().map(|error| error.to_string()))
        });
        Some(self.paths(*channel, movers.collect()))
    }

    pub fn paths(
        &self,
        channel: Attributes,
        movers: Vec<(Attributes, Option<String>)>,
    ) -> Arc<Paths> {
        let mut all = lock(&self.paths);
        let names = |movers: &[(Attributes, Option<String>)]| {
            movers.iter().map(|(mover, why)| (mover.name, why.is_some())).collect::<Vec<_>>()
        };
        let is_same = |paths: &&Arc<Paths>| {
            (paths.channel.name, paths.channel.max_frame, paths.channel.fragment)
                == (channel.name, channel.max_frame, channel.fragment)
                && names(&paths.movers) == names(&movers)
        };
        all.iter().find(is_same).cloned().unwrap_or_else(|| {
            let device =
                self.offering(Capabilities::DEVICE).next().map(|transport| transport.attributes());
            all.push(Arc::new(Paths::new(channel, movers, device, &self.settings)));
            all[all.len() - 1].clone()
        })
    }
}
