//! What a process's communicators share: the context, the one device that NCCL is shown, and the
//! registered memory. It lasts from the first `init` until the last `finalize`.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;
use ucp::raw::{Data, Registration};
use ucp::{Case, Context, Reach};
use ucs::slab::{Key, Slab};
use ucs::{MemoryKind, Result, Span, error, lock};
use uct::Capabilities;

use crate::abi::{MAX_GROUP, MAX_LEN, POINTER_CUDA, POINTER_HOST, Properties};

static CURRENT: Mutex<Weak<Process>> = Mutex::new(Weak::new());

pub struct Process {
    pub context: Context,
    registry: Mutex<Registry>,
}

/// An address, a length and a kind of pointer.
type Range = (usize, usize, c_int);

#[derive(Default)]
struct Registry {
    entries: Slab<Entry>,
    by_range: FxHashMap<Range, Key>,
}

struct Entry {
    registration: Registration,
    range: Range,
    holders: usize,
}

impl Process {
    /// The current state, or a new one with the settings that the environment has now.
    pub fn open() -> Result<Arc<Self>> {
        let mut current = lock(&CURRENT);
        if let Some(process) = current.upgrade() {
            return Ok(process);
        }
        let process = Arc::new(Self { context: Context::new()?, registry: Mutex::default() });
        *current = Arc::downgrade(&process);
        Ok(process)
    }

    pub fn current() -> Result<Arc<Self>> {
        lock(&CURRENT).upgrade().ok_or_else(|| error!(InvalidInput, "init has not been called"))
    }

    /// UCR chooses the wire for each peer, so there is one device, on no PCI bus.
    pub fn properties(&self) -> Result<Properties> {
        let (speed, latency) = self.speed_and_latency()?;
        Ok(Properties {
            name: c"ucr".as_ptr(),
            pci_path: std::ptr::null(),
            guid: 0,
            pointers: POINTER_HOST | self.context.device().map_or(0, |_| POINTER_CUDA),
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

    /// The estimates for the farthest peer that can be reached, in Mb/s and microseconds.
    fn speed_and_latency(&self) -> Result<(c_int, f32)> {
        let outward = self.context.interfaces().iter().find(|it| !it.address.is_loopback());
        let reach = if outward.is_some() { Reach::Network } else { Reach::Host };
        let paths = self.context.paths(reach).ok_or_else(|| {
            let names = &self.context.settings().transports;
            error!(InvalidInput, "UCX_TLS={names} leaves no path to another process")
        })?;
        let movers = paths.movers.iter().filter(|(_, unusable)| unusable.is_none());
        let per_nanosecond = movers
            .map(|(mover, _)| mover.cost.bandwidth)
            .fold(paths.channel.cost.bandwidth, f64::max);
        // A socket's estimate is for the processor, and its interface may well be slower.
        let link = outward
            .filter(|_| paths.channel.capabilities.contains(Capabilities::KERNEL))
            .and_then(|it| {
                std::fs::read_to_string(format!("/sys/class/net/{}/speed", it.name)).ok()
            })
            .and_then(|speed| speed.trim().parse().ok().filter(|&speed| speed > 0));
        let speed = ((per_nanosecond * 8000.0) as c_int).min(link.unwrap_or(c_int::MAX));
        let latency = paths.table(Case::new(MemoryKind::Host, MemoryKind::Host)).at(0).estimate(0);
        Ok((speed, (latency / 1000.0) as f32))
    }

    /// Registers `span`, or adds a holder if it is registered.
    ///
    /// # Safety
    /// The memory stays valid until it is released.
    pub unsafe fn register(&self, span: Span, pointer: c_int) -> Result<Key> {
        let kind = match pointer {
            POINTER_HOST => MemoryKind::Host,
            POINTER_CUDA => MemoryKind::Cuda,
            _ => {
                return Err(error!(Unsupported, "pointer type {pointer} is neither host nor CUDA"));
            }
        };
        // SAFETY: passed on to the caller. This can wait for the driver, so no lock is held.
        let registration = unsafe { self.context.register_own(span, kind) }?;
        let range = (span.address as usize, span.len, pointer);
        // One that is not needed is dropped after the lock.
        let Registry { entries, by_range } = &mut *lock(&self.registry);
        let key = match by_range.get(&range) {
            Some(&key) => key,
            None => entries.insert(Entry { registration, range, holders: 0 }),
        };
        by_range.insert(range, key);
        entries[key].holders += 1;
        Ok(key)
    }

    /// Removes a holder. After the last, no transfer touches the memory.
    pub fn release(&self, key: Key) -> Result<()> {
        let mut registry = lock(&self.registry);
        let entry = registry.entries.get_mut(key).ok_or_else(unregistered)?;
        entry.holders -= 1;
        if let Entry { holders: 0, range, .. } = *entry {
            registry.by_range.remove(&range);
            let entry = registry.entries.remove(key);
            // Ending a registration enters the workers.
            drop(registry);
            drop(entry);
        }
        Ok(())
    }

    /// `span`, which lies in the registration `key` unless it is empty.
    pub fn data(&self, key: Key, span: Span) -> Result<Data> {
        if span.len == 0 {
            return Ok(Data::empty());
        }
        let registry = lock(&self.registry);
        let Entry { registration, range, .. } =
            registry.entries.get(key).ok_or_else(unregistered)?;
        let data = registration.data((span.address as usize).wrapping_sub(range.0), span.len);
        data.map_err(|error| error!(InvalidInput, "{error}"))
    }

    pub fn registrations(&self) -> usize {
        lock(&self.registry).by_range.len()
    }
}

fn unregistered() -> ucs::Error {
    error!(InvalidInput, "the memory handle did not come from regMr, or has been released")
}
