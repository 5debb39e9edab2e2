//! The devices that NCCL is shown. They last from the first `init` until the last `finalize`.
//!
//! Each RDMA port is one, so that NCCL matches them with its GPUs, and has a context that keeps to that port. Without
//! ports there is one device, on no PCI bus, for which UCR chooses the wire to each peer.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, Weak};

use ucp::{Case, Context, Reach};
use ucs::settings::Names;
use ucs::{MemoryKind, Result, Settings, error, lock};
use uct::{Capabilities, Port};

use crate::abi::{MAX_GROUP, MAX_LEN, POINTER_CUDA, POINTER_DMA_BUF, POINTER_HOST, Properties};
use crate::device::Device;

static CURRENT: Mutex<Weak<Process>> = Mutex::new(Weak::new());

pub struct Process {
    devices: Vec<Listed>,
}

struct Listed {
    properties: Properties,
    settings: Settings,
    /// It is opened at its first use.
    open: Mutex<Option<Arc<Device>>>,
}

/// A copy of `text` that is never freed, as NCCL keeps the pointers that it is given.
fn intern(text: &[u8]) -> *const c_char {
    static KEPT: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let (text, mut kept) = (CString::new(text).unwrap_or_default(), lock(&KEPT));
    kept.insert(text.clone());
    kept.get(&text).map_or(std::ptr::null(), |it| it.as_ptr())
}

/// The estimates for the farthest peer that can be reached, in Mb/s and microseconds.
fn speed_and_latency(context: &Context) -> Result<(c_int, f32)> {
    let outward = context.interfaces().iter().find(|it| !it.address.is_loopback());
    let reach = if outward.is_some() { Reach::Network } else { Reach::Host };
    let paths = context.paths(reach).ok_or_else(|| {
        let names = &context.settings().transports;
        error!(InvalidInput, "UCX_TLS={names} leaves no path to another process")
    })?;
    let movers = paths.movers.iter().filter(|(_, unusable)| unusable.is_none());
    let per_nanosecond =
        movers.map(|(mover, _)| mover.cost.bandwidth).fold(paths.channel.cost.bandwidth, f64::max);
    // A socket's estimate is for the processor, and its interface may well be slower.
    let link = outward
        .filter(|_| paths.channel.capabilities.contains(Capabilities::KERNEL))
        .and_then(|it| std::fs::read_to_string(format!("/sys/class/net/{}/speed", it.name)).ok())
        .and_then(|speed| speed.trim().parse().ok().filter(|&speed| speed > 0));
    let speed = ((per_nanosecond * 8000.0) as c_int).min(link.unwrap_or(c_int::MAX));
    let latency = paths.table(Case::new(MemoryKind::Host, MemoryKind::Host)).at(0).estimate(0);
    Ok((speed, (latency / 1000.0) as f32))
}

/// The properties of a device that is all of `context`.
fn whole(context: &Context) -> Result<Properties> {
    let (speed, latency) = speed_and_latency(context)?;
    Ok(Properties {
        name: c"ucr".as_ptr(),
        pci_path: std::ptr::null(),
        guid: 0,
        pointers: POINTER_HOST | context.device().map_or(0, |_| POINTER_CUDA),
        registration_is_global: 1,
        force_flush: 0,
        speed,
        port: 0,
        latency,
        max_connections: c_int::MAX,
        max_group: MAX_GROUP as c_int,
        offload: 0,
        offload_version: 0,
        part_count: 1,
        parts: [0; 4],
        max_point_to_point_len: MAX_LEN,
        max_collective_len: MAX_LEN,
        max_multi_request: 1,
    })
}

/// The settings of `context`, narrowed to `port`. Peers on this host are reached through it too, as the transports
/// within a host do not keep LL128's lines whole.
fn settings_for(context: &Context, port: &Port) -> Settings {
    let interfaces = context.interfaces().iter().map(|it| it.name.clone());
    let transports = context.transports().iter().map(|it| it.attributes());
    let transports = transports.filter(|it| it.reach != Reach::Host).map(|it| it.name.to_owned());
    let mut settings = context.settings().clone();
    settings.net_devices =
        Names { listed: interfaces.chain([port.name.clone()]).collect(), excluded: false };
    settings.transports = Names { listed: transports.collect(), excluded: false };
    settings
}

fn list(context: Context) -> Result<Vec<Listed>> {
    let (properties, mut transports) = (whole(&context)?, context.transports().iter());
    let Some(transport) = transports.find(|it| !it.ports().is_empty()) else {
        let settings = context.settings().clone();
        return Ok(vec![Listed {
            properties,
            settings,
            open: Some(Device::new(context, false).into()).into(),
        }]);
    };
    let (ports, is_direct) =
        (transport.ports(), transport.attributes().memory.contains(&MemoryKind::Cuda));
    let listed = ports.iter().enumerate().map(|(index, port)| {
        let path = port.location.as_ref().map(|it| intern(it.path.as_os_str().as_bytes()));
        // Left to itself NCCL passes GPU buffers to a device that is near, and it stages them better than UCR could.
        let pointers = match (is_direct, path) {
            (true, _) => properties.pointers | POINTER_DMA_BUF,
            (false, Some(_)) => POINTER_HOST,
            (false, None) => properties.pointers,
        };
        let properties = Properties {
            name: intern(port.name.as_bytes()),
            pci_path: path.unwrap_or(std::ptr::null()),
            guid: port.guid,
            pointers,
            speed: (port.rate * 1000.0) as c_int,
            // NCCL takes devices with one GUID and one port for a single cable.
            port: 1 + ports[..index].iter().filter(|it| it.guid == port.guid).count() as c_int,
            parts: [index as c_int, 0, 0, 0],
            ..properties
        };
        Listed { properties, settings: settings_for(&context, port), open: Mutex::default() }
    });
    Ok(listed.collect())
}

impl Process {
    /// The current state, or a new one with the settings that the environment has now.
    pub fn open() -> Result<Arc<Self>> {
        let mut current = lock(&CURRENT);
        if let Some(process) = current.upgrade() {
            return Ok(process);
        }
        let process = Arc::new(Self { devices: list(Context::new()?)? });
        *current = Arc::downgrade(&process);
        Ok(process)
    }

    pub fn current() -> Result<Arc<Self>> {
        lock(&CURRENT).upgrade().ok_or_else(|| error!(InvalidInput, "init has not been called"))
    }

    /// Those of each device.
    pub fn properties(&self) -> impl ExactSizeIterator<Item = Properties> {
        self.devices.iter().map(|device| device.properties)
    }

    /// The place of NCCL's `device`.
    pub fn index(&self, device: c_int) -> Result<usize> {
        let index = usize::try_from(device).ok().filter(|&index| index < self.devices.len());
        index.ok_or_else(|| error!(InvalidInput, "there is no device {device}"))
    }

    pub fn device(&self, index: usize) -> Result<Arc<Device>> {
        let Listed { properties, settings, open } = &self.devices[index];
        let mut open = lock(open);
        let make = || {
            let context = Context::with_settings(settings.clone())?;
            Ok(Arc::new(Device::new(context, !properties.pci_path.is_null())))
        };
        open.clone().map_or_else(make, Ok).map(|device| open.insert(device).clone())
    }

    /// Those that are in use.
    pub fn open_devices(&self) -> impl Iterator<Item = Arc<Device>> {
        self.devices.iter().filter_map(|device| lock(&device.open).clone())
    }
}
