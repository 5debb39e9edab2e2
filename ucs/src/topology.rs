//! Where devices and processors are in this host, as sysfs tells it.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use socket2::{Domain, SockAddr};

use crate::os::Socket;

/// The kernel's distance from a NUMA node to itself.
const SAME_NODE: u32 = 10;

/// How far data travels between two places. The least is the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Distance {
    /// It stays below one root port, and crosses this many bridges.
    Switches(usize),
    /// It turns round in one host bridge.
    HostBridge,
    /// It crosses the processors' interconnect, between NUMA nodes that are this far apart.
    Nodes(u32),
}

impl Distance {
    /// What is assumed of a place that is not known.
    pub const UNKNOWN: Self = Self::Nodes(SAME_NODE);
}

/// The place of a PCI device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    /// Its NUMA node, if the firmware names one.
    pub node: Option<u32>,
    /// Its host bridge, such as `pci0000:15`, the addresses of the bridges below that, and its own.
    pub steps: Vec<String>,
    /// Its folder in sysfs.
    pub path: PathBuf,
}

impl Location {
    /// The device that a `link` in sysfs leads to, if it is on a PCI bus.
    pub fn of(link: &Path) -> Option<Self> {
        // A subfunction has a folder below its device's.
        let is_address = |it: &&Path| {
            it.file_name().is_some_and(|name| name.to_string_lossy().matches(':').count() == 2)
        };
        let path = link.canonicalize().ok()?.ancestors().find(is_address)?.to_owned();
        let names = path.iter().map(|name| name.to_string_lossy().into_owned());
        let is_above = |name: &String| !(name.starts_with("pci") && name.contains(':'));
        let steps = Vec::from_iter(names.skip_while(is_above));
        let node = read(&path.join("numa_node")).parse().ok();
        (!steps.is_empty()).then_some(Self { node, steps, path })
    }

    /// Its address, such as `0000:18:00.0`.
    pub fn address(&self) -> &str {
        self.steps.last().map_or("", String::as_str)
    }
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// The numbers in a list such as `0-3,8`.
fn numbers(list: &str) -> impl Iterator<Item = usize> {
    let ranges = list.split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    });
    ranges.flatten()
}

struct Node {
    number: u32,
    /// Whether this thread may run there.
    is_mine: bool,
    /// To each node, in the order of their numbers.
    distances: Vec<u32>,
}

/// This host's NUMA nodes and PCI devices, as the thread that made it sees them.
pub struct Topology {
    sysfs: PathBuf,
    nodes: Vec<Node>,
}

impl Topology {
    /// Reads the NUMA nodes, and which of them the calling thread may run on.
    pub fn here() -> Self {
        let mine = sched_getaffinity(Pid::from_raw(0));
        Self::read(Path::new("/sys"), |cpu| mine.is_ok_and(|it| it.is_set(cpu) == Ok(true)))
    }

    /// The same of the tree at `sysfs`, for a thread with the processors for which `is_mine` holds.
    pub fn read(sysfs: &Path, is_mine: impl Fn(usize) -> bool) -> Self {
        let folder = sysfs.join("devices/system/node");
        let node = |number: usize| {
            let file = |name| read(&folder.join(format!("node{number}/{name}")));
            let distances = file("distance").split(' ').flat_map(str::parse).collect();
            Node {
                number: number as u32,
                is_mine: numbers(&file("cpulist")).any(&is_mine),
                distances,
            }
        };
        Self {
            sysfs: sysfs.into(),
            nodes: numbers(&read(&folder.join("online"))).map(node).collect(),
        }
    }

    /// The PCI device with this `address`.
    pub fn device(&self, address: &str) -> Option<Location> {
        Location::of(&self.sysfs.join("bus/pci/devices").join(address))
    }

    /// Every NVIDIA GPU, whether or not this process may use it, in the tree's order.
    pub fn gpus(&self) -> Vec<Location> {
        let devices = self.sysfs.join("bus/pci/devices").read_dir().into_iter().flatten().flatten();
        let is_gpu = |folder: &PathBuf| {
            read(&folder.join("vendor")) == "0x10de"
                && read(&folder.join("class")).starts_with("0x03")
        };
        let folders = devices.map(|entry| entry.path()).filter(is_gpu);
        let mut gpus = Vec::from_iter(folders.filter_map(|folder| Location::of(&folder)));
        gpus.sort();
        gpus
    }

    fn between_nodes(&self, from: Option<u32>, to: Option<u32>) -> Distance {
        let index = |number| self.nodes.iter().position(|node| Some(node.number) == number);
        let known =
            index(from).zip(index(to)).and_then(|(from, to)| self.nodes[from].distances.get(to));
        known.map_or(Distance::UNKNOWN, |&distance| Distance::Nodes(distance))
    }

    /// The distance between two devices.
    pub fn distance(&self, from: &Location, to: &Location) -> Distance {
        match from.steps.iter().zip(&to.steps).take_while(|(a, b)| a == b).count() {
            0 => self.between_nodes(from.node, to.node),
            1 => Distance::HostBridge,
            shared => Distance::Switches(from.steps.len() + to.steps.len() - 2 * shared),
        }
    }

    /// The distance of a device from the nearest of the thread's processors.
    pub fn distance_from_processors(&self, to: &Location) -> Distance {
        let mine = self.nodes.iter().filter(|node| node.is_mine);
        let distances = mine.map(|node| self.between_nodes(Some(node.number), to.node));
        distances.min().unwrap_or(Distance::UNKNOWN)
    }
}

/// A number that no other user of the same things on this host has while this lives. It spreads
/// processes over equal devices, however they were launched and bound.
pub struct Turn {
    /// The lowest that was free.
    pub number: usize,
    /// Its name is the claim. It neither listens nor connects.
    _claim: Option<Socket>,
}

impl Turn {
    /// Takes the next turn at the things that `name` stands for. Where no claim can be made, the number is the process's id.
    pub fn take(name: u64) -> Self {
        const MOST: usize = 1024;
        let claim = || {
            let socket = Socket::new(Domain::UNIX).ok()?;
            let is_free = |number: &usize| {
                let address = SockAddr::unix(format!("\0ucr-turn-{name:x}-{number}"));
                address.and_then(|address| socket.bind(&address)).is_ok()
            };
            Some(Self { number: (0..MOST).find(is_free)?, _claim: Some(socket) })
        };
        claim().unwrap_or(Self { number: std::process::id() as usize, _claim: None })
    }
}
