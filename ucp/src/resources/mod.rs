//! What the workers of a context share: its settings, transports, devices, tables and registrations.

mod network;
mod registry;
mod transports;

use std::sync::{Arc, Mutex};

use ucs::os::{self, host};
use ucs::{Error, MemoryKind, Result, Settings, error, lock, log};
use uct::{Attributes, Capabilities, Peer, Reach, Transport};

pub use self::registry::Quickest;
use self::transports::{Unusable, code};
use crate::data::Devices;
use crate::memory::Regions;
use crate::select::{Paths, TablePrinter};
use crate::wire::Profile;

/// A mover, with the reason if it cannot be used.
type Described = (Attributes, Option<String>);

pub struct Resources {
    settings: Settings,
    transports: Vec<Arc<dyn Transport>>,
    unusable: Unusable,
    devices: Devices,
    interfaces: Vec<host::Interface>,
    /// This process's profile, less a worker's id.
    profile: Profile,
    paths: Mutex<Vec<Arc<Paths>>>,
    report: TablePrinter,
    regions: Regions,
    forks: u32,
}

impl Resources {
    /// Opens the built-in transports, beside the application's `own`.
    pub fn open(settings: Settings, own: Vec<Arc<dyn Transport>>) -> Result<Self> {
        let (transports, unusable) = transports::open(&settings, own)?;
        let attributes = || transports.iter().map(|transport| transport.attributes());
        let names: Vec<_> = attributes().map(|attributes| attributes.name).collect();
        log!(Info, "running on UCR {} with {}", env!("CARGO_PKG_VERSION"), names.join(", "));
        let codes = std::array::from_fn(|index| attributes().nth(index).map_or(0, code));
        let (kernel, process) = (host::kernel_id()?, os::process_id()?);
        let mut resources = Self {
            devices: Devices::of(&transports),
            interfaces: Vec::new(),
            profile: Profile {
                id: 0,
                kernel,
                process,
                identity: ucs::Identity::current(),
                transports: codes,
            },
            paths: Mutex::default(),
            report: TablePrinter::default(),
            regions: Regions::default(),
            forks: os::fork_generation(),
            settings,
            transports,
            unusable,
        };
        if resources.has_channel(Reach::Network) {
            let (all, wanted) = (host::interfaces()?, &resources.settings.net_devices);
            resources.interfaces = network::select(all, wanted, registry::is_adapter);
        }
        Ok(resources)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn transports(&self) -> &[Arc<dyn Transport>] {
        &self.transports
    }

    pub fn unusable(&self) -> &[(&'static str, Error)] {
        &self.unusable
    }

    #[inline(always)]
    pub fn devices(&self) -> &Devices {
        &self.devices
    }

    /// The addresses to listen on, the preferred first.
    pub fn interfaces(&self) -> &[host::Interface] {
        &self.interfaces
    }

    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    /// What the worker `id` tells its peers.
    pub fn profile(&self, id: u64) -> Profile {
        Profile { id, ..self.profile }
    }

    /// Fails in a forked child.
    #[inline]
    pub fn check_fork(&self) -> Result<()> {
        match self.forks == os::fork_generation() {
            true => Ok(()),
            false => Err(error!(
                InvalidInput,
                "this handle was inherited through fork; a child must make a context of its own"
            )),
        }
    }

    /// The transports with `capability` that a peer has too.
    fn common(
        &self,
        capability: Capabilities,
        theirs: &Profile,
    ) -> impl Iterator<Item = &Arc<dyn Transport>> {
        let codes = theirs.transports;
        self.transports.iter().filter(move |it| {
            it.attributes().capabilities.contains(capability)
                && codes.contains(&code(it.attributes()))
        })
    }

    pub fn has_channel(&self, reach: Reach) -> bool {
        self.channel(reach, &self.profile).is_some()
    }

    /// The quickest channel for a control link of this reach.
    pub fn channel(&self, reach: Reach, theirs: &Profile) -> Option<&Arc<dyn Transport>> {
        let fit =
            self.common(Capabilities::CHANNEL, theirs).filter(|it| it.attributes().reach == reach);
        fit.min_by(|a, b| a.attributes().cost.latency.total_cmp(&b.attributes().cost.latency))
    }

    pub fn movers(
        &self,
        reach: Reach,
        theirs: &Profile,
    ) -> impl Iterator<Item = &Arc<dyn Transport>> {
        self.common(Capabilities::MOVER, theirs).filter(move |it| it.attributes().reach >= reach)
    }

    /// What movers are told of a peer that the worker `local_id` reaches over `channel`.
    pub fn describe_peer(
        &self,
        local_id: u64,
        theirs: &Profile,
        channel: &Attributes,
        process: Option<u32>,
    ) -> Peer {
        let is_near = theirs.kernel == self.profile.kernel;
        Peer {
            local_id,
            id: theirs.id,
            identity: theirs.identity,
            reach: if is_near { channel.reach.min(Reach::Host) } else { Reach::Network },
            same_process: theirs.process == self.profile.process,
            process,
            descriptors: channel.capabilities.contains(Capabilities::DESCRIPTORS),
        }
    }

    /// The tables for a peer at `reach` that has this context's transports, before it is connected.
    pub fn likely_paths(&self, reach: Reach) -> Option<Arc<Paths>> {
        let (is_myself, alike) = (reach == Reach::Worker, &self.profile);
        let channel = self.channel(reach, alike).or_else(|| self.channel(Reach::Network, alike))?;
        let (channel, theirs) = (channel.attributes(), self.profile(if is_myself { 1 } else { 3 }));
        let process = (channel.reach == Reach::Host).then(std::process::id);
        let peer = self.describe_peer(1, &theirs, channel, process);
        let peer = Peer { reach, same_process: is_myself, ..peer };
        let movers = self.movers(reach, alike).map(|transport| {
            let mover = transport.interface().and_then(|mut it| it.mover(&peer, 0));
            (*transport.attributes(), mover.err().map(|error| error.to_string()))
        });
        Some(self.paths(*channel, movers.collect()))
    }

    /// The tables for a set of transports, which are built once.
    pub fn paths(&self, channel: Attributes, movers: Vec<Described>) -> Arc<Paths> {
        let mut all = lock(&self.paths);
        let names = |movers: &[Described]| {
            movers.iter().map(|(mover, why)| (mover.name, why.is_some())).collect::<Vec<_>>()
        };
        let is_same = |paths: &&Arc<Paths>| {
            (paths.channel.name, paths.channel.max_frame, paths.channel.fragment)
                == (channel.name, channel.max_frame, channel.fragment)
                && names(&paths.movers) == names(&movers)
        };
        all.iter().find(is_same).cloned().unwrap_or_else(|| {
            let devices = self.common(Capabilities::DEVICE, &self.profile);
            let devices = Vec::from_iter(devices.map(|transport| transport.attributes()));
            all.push(Arc::new(Paths::new(channel, movers, &devices, &self.settings)));
            all[all.len() - 1].clone()
        })
    }

    /// Hears that a connection uses `paths`.
    pub fn report(&self, paths: &Arc<Paths>) {
        let kinds =
            if self.devices.is_empty() { &[MemoryKind::Host] } else { &MemoryKind::ALL[..] };
        self.report.add(paths, kinds, &self.settings);
    }
}
