//! What the connections of one context share: the rails, which are the ports that may be used, with their
//! buffers, and the registration cache.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ucs::os::Event;
use ucs::topology::Topology;
use ucs::{ErrorKind, Result, Settings, error, lock, log};
use uct::Buffer;

use crate::buffers::{BLOCK, Block, Receives, SendPool};
use crate::cache::{Cache, Registrar};
use crate::counters::{Counter, Counters};
use crate::nearness::{Nearness, Rails, Ranking};
use crate::read_back::ReadBack;
use crate::verbs::{Device, Port, PortEvent, discover};
use crate::windows::Windows;

/// The most rails in all, and the most queue pairs that a mover has between two of them.
pub const MAX_PORTS: usize = 64;
pub const MAX_PAIRS: usize = 16;

/// The fewest receive buffers that a queue has, and what a queue pair has when none are shared.
const FEWEST_RECEIVES: usize = 32;
/// The shared receive buffers that a rail has for each connection.
const RECEIVES_EACH: usize = 64;

pub struct Rail {
    pub port: Arc<Port>,
    pub pool: SendPool,
    pub windows: Windows,
    pub read_back: ReadBack,
    /// What movers have moved, by the number of their queue pair.
    pub bytes: [Counter; MAX_PAIRS],
    /// The shared receive queue, and how many queue pairs have left it.
    receives: Mutex<Option<(Arc<Receives>, usize)>>,
    up: AtomicBool,
}

pub struct Fabric {
    pub rails: Vec<Arc<Rail>>,
    pub nearness: Nearness,
    pub cache: Cache,
    pub settings: Settings,
    pub counters: Arc<Counters>,
    /// A line about each port that was found.
    pub description: Vec<String>,
    /// Has an edge when an adapter or a link of datagrams fails, for the workers that sleep.
    pub failure: Event,
}

impl Rail {
    /// The port, unless the adapter has reported it down.
    pub fn live_port(&self) -> Result<&Arc<Port>> {
        self.up.load(Relaxed).then_some(&self.port).ok_or_else(|| error!(Unreachable, "it is down"))
    }

    /// Receive buffers for a new queue pair.
    pub fn receives(&self, settings: &Settings) -> Result<Arc<Receives>> {
        let device = &self.port.device;
        if !settings.ib_shared_receives || device.shared_queue_depth() < FEWEST_RECEIVES {
            return Receives::own(device, FEWEST_RECEIVES).map(Arc::new);
        }
        let mut current = lock(&self.receives);
        current.take_if(|(receives, left)| *left >= receives.count / 2);
        if let Some((receives, _)) = &*current {
            if let Err(cause) =
                receives.provide(device, Arc::strong_count(receives) * RECEIVES_EACH)
            {
                log!(Info, "{} gets no more receive buffers: {cause}", self.port.name);
            }
            return Ok(receives.clone());
        }
        let mut count = settings.ib_receive_buffers.0.min(device.shared_queue_depth());
        let mut refusal = None;
        // Half of what fits is left for sending, and for the application's buffers.
        let receives = loop {
            let tried = if refusal.is_some() { (count / 2).max(FEWEST_RECEIVES) } else { count };
            let spare = refusal.as_ref().map(|_| Block::new(device, tried)).transpose();
            match spare.and_then(|_spare| Receives::shared(device, tried)) {
                Err(cause) if tried > FEWEST_RECEIVES => {
                    (count, refusal) = (count.min(BLOCK) / 2, Some(cause))
                }
                made => break Arc::new(made?),
            }
        };
        if let Some(cause) = refusal {
            log!(Warn, "{} has only {} receive buffers: {cause}", self.port.name, receives.count);
        }
        *current = Some((receives.clone(), 0));
        Ok(receives)
    }

    /// A queue pair that stops in the middle of a message may take that buffer with it, and no
    /// completion says which. So a shared queue that may have lost half takes no new queue pair.
    pub fn leave(&self, receives: &Arc<Receives>) {
        if let Some((current, left)) = &mut *lock(&self.receives) {
            *left += usize::from(Arc::ptr_eq(current, receives));
        }
    }
}

fn why_gpus_are_staged(settings: &Settings, devices: &[Arc<Device>]) -> Option<&'static str> {
    let modules = ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"];
    match settings.ib_gpu_direct {
        Some(true) => None,
        Some(false) => Some("UCX_IB_GPU_DIRECT_RDMA is off"),
        None if modules.iter().any(|module| Path::new(module).exists()) => None,
        None if devices.iter().all(|device| device.has_dma_bufs()) => None,
        None => Some("an adapter takes no dma-bufs, and nvidia_peermem is not loaded"),
    }
}

impl Fabric {
    pub fn open(settings: &Settings, gpu: Option<Arc<dyn uct::Device>>) -> Result<Self> {
        let (counters, names) = (Arc::<Counters>::default(), &settings.net_devices);
        let (mut ports, closed) = discover(settings, &counters)?;
        let is_called = |port: &Port, name: &str| {
            [&port.name, &port.device.name].iter().any(|it| it.eq_ignore_ascii_case(name))
        };
        for name in names.listed.iter().filter(|name| name.contains(':') && !names.excluded) {
            if !ports.iter().any(|port| is_called(port, name)) {
                log!(Warn, "UCX_NET_DEVICES={names}: there is no RDMA port called {name}");
            }
        }
        let place = |port: &Port| names.listed.iter().position(|name| is_called(port, name));
        ports.sort_by_key(|port| {
            (place(port), port.is_ethernet(), -port.rate as i64, port.name.clone())
        });
        let (mut rails, mut description) = (Vec::<Arc<Rail>>::new(), Vec::new());
        // Ports that are down or left out are as their owner wants them.
        let mut kind = if ports.is_empty() { ErrorKind::Io } else { ErrorKind::Unreachable };
        for port in ports {
            let mut read_back = None;
            let unused = if !names.allows(&[&port.name, &port.device.name]) {
                Some(format!("UCX_NET_DEVICES={names} leaves it out"))
            } else if port.fault.is_some() {
                port.fault.clone()
            } else if place(&port).is_none()
                && rails.first().is_some_and(|first| first.port.is_ethernet() != port.is_ethernet())
            {
                Some(
                    "beside InfiniBand, an Ethernet port is used only if UCX_NET_DEVICES names it"
                        .into(),
                )
            } else if rails.len() == MAX_PORTS {
                Some(format!("only {MAX_PORTS} ports are used"))
            } else {
                // The least that a connection needs, to receive and to send.
                let buffers =
                    rails.is_empty().then(|| Block::new(&port.device, 2 * FEWEST_RECEIVES));
                let trial = buffers.transpose().and_then(|_| ReadBack::new(&port.device));
                let trial = trial.map(|it| read_back = Some(it));
                trial.inspect_err(|error| kind = error.kind()).err().map(|error| error.to_string())
            };
            description.push(match &unused {
                Some(reason) => format!("{port}; unused: {reason}"),
                None => format!("{port}; rail {}", rails.len()),
            });
            rails.extend(read_back.map(|read_back| {
                let (pool, bytes, receives) = Default::default();
                let (port, up) = (Arc::new(port), AtomicBool::new(true));
                let windows = Windows::new(&port);
                Arc::new(Rail { port, pool, windows, read_back, bytes, receives, up })
            }));
        }
        description.extend(closed.iter().map(|error| error.to_string()));
        if description.is_empty() {
            return Err(error!(Io, "libibverbs has no driver for them, or no /dev/infiniband"));
        } else if rails.is_empty() {
            return Err(ucs::Error::new(kind, description.join("\n")));
        }
        let devices: Vec<_> = rails.iter().map(|rail| rail.port.device.clone()).collect();
        let gpu = gpu.filter(|_| {
            let staged = why_gpus_are_staged(settings, &devices);
            description.push(staged.map_or(
                "GPU memory is registered directly, where its driver allows".into(),
                |reason| format!("GPU memory is staged through the host: {reason}"),
            ));
            staged.is_none()
        });
        let ports = rails.iter().map(|rail| rail.port.summary()).collect();
        let nearness = Nearness::new(ports, Topology::here());
        let cache = Cache::new(
            Registrar::new(devices, gpu, settings.ib_relaxed_ordering != Some(false)),
            settings,
            counters.clone(),
        );
        let (settings, failure) = (settings.clone(), Event::new()?);
        Ok(Self { rails, nearness, cache, settings, counters, description, failure })
    }

    pub fn rail(&self, number: u8) -> &Arc<Rail> {
        &self.rails[usize::from(number)]
    }

    pub fn is_up(&self, number: u8) -> bool {
        self.rail(number).up.load(Relaxed)
    }

    /// The order in which `buffer` wants the rails.
    pub fn ranking(&self, buffer: Buffer) -> Arc<Ranking> {
        self.nearness.ranking(self.pci_address(buffer))
    }

    /// That of the GPU which has `buffer`.
    pub fn pci_address(&self, buffer: Buffer) -> Option<&str> {
        self.cache.registrar.gpu_of(buffer)?.pci_address(buffer.span)
    }

    /// The rails that are best now for a transfer of memory with this `ranking`.
    pub fn best(&self, ranking: &Ranking) -> Rails {
        ranking.best(|rail| self.is_up(rail), self.settings.ib_rails.0)
    }

    /// Takes in the adapters' asynchronous events.
    pub fn take_events(&self) {
        for device in self.rails.iter().map(|rail| &rail.port.device) {
            while let Some(event) = device.next_event() {
                let (number, up) = match event {
                    PortEvent::Up(number) => (Some(number), true),
                    PortEvent::Down(number) => (Some(number), false),
                    PortEvent::Fatal => {
                        device.fail();
                        self.failure.set();
                        (None, false)
                    }
                    PortEvent::Other(what) => {
                        log!(Debug, "{}: {what}", device.name);
                        continue;
                    }
                };
                for Rail { port, up: state, .. } in self.rails.iter().map(|rail| &**rail) {
                    let is_meant = Arc::ptr_eq(&port.device, device)
                        && number.is_none_or(|number| number == port.number);
                    if is_meant && state.swap(up, Relaxed) != up {
                        log!(Warn, "{} is {}", port.name, if up { "up again" } else { "down" });
                    }
                }
            }
        }
    }
}
