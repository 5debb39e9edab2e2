//! Mappings of other processes' GPU memory, and the cache that keeps them between transfers.
//!
//! A mapping keeps its memory allocated even after the owner has freed it, so none is kept for long.
//! Entries are found by connection and block id, neither of which is ever used again.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use rustc_hash::FxHashMap;
use ucs::{Result, Span, error, lock};

use super::wire::{Block, Share};
use crate::context::Context;
use crate::driver::{call, status};
use crate::memory::{Chunk, DESCRIPTOR, FABRIC, PAGE};
use crate::pointer::Place;
use crate::stall;

/// How long memory is held for a peer after its last use.
pub const IDLE: Duration = Duration::from_millis(1500);

/// One block of a peer's, mapped for one device.
pub enum Import {
    Classic { context: Arc<Context>, address: u64 },
    Chunk(Chunk),
}

impl Import {
    /// Maps `block` for the device of `near`, a live context.
    pub fn open(block: &Block, descriptor: Option<&OwnedFd>, near: &Arc<Context>) -> Result<Self> {
        let size = (block.end - block.base) as usize;
        let (shared, kind) = match (&block.share, descriptor) {
            (Share::Classic(handle), _) => return Self::open_classic(handle, size, near),
            (Share::Fabric(handle), _) => (handle.as_ptr() as *mut _, FABRIC),
            (Share::Descriptor, Some(descriptor)) => (descriptor.as_raw_fd() as *mut _, DESCRIPTOR),
            (Share::Descriptor, None) => return Err(error!(Io, "the peer could not export it")),
        };
        let _bound = near.bind()?;
        // SAFETY: a fabric handle is passed by address, and a descriptor by value.
        unsafe { Chunk::import(shared, kind, near.ordinal, size) }.map(Self::Chunk)
    }

    fn open_classic(handle: &[u8; 64], size: usize, near: &Context) -> Result<Self> {
        let (context, mut address) = (importer(near)?, 0);
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let bound = context.bind()?;
        // SAFETY: a context is current, and the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        drop(bound);
        let import = Self::Classic { context, address };
        // The size is the peer's word.
        Place::of(Span::new(address as *const u8, size)).map(|_| import)
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Classic { address, .. } | Self::Chunk(Chunk { address, .. }) => *address,
        }
    }

    /// Whether a kernel in `context`, which is on the mapping's device, can reach it.
    pub fn is_in(&self, context: &Arc<Context>) -> bool {
        !matches!(self, Self::Classic { context: own, .. } if !Arc::ptr_eq(own, context))
    }

    /// Whether `near` may copy it. From another context only the driver can, which may be held.
    pub fn suits(&self, near: &Arc<Context>) -> bool {
        self.is_in(near)
            || matches!(self, Self::Classic { context, .. } if !context.has_gated() && !near.has_gated())
    }

    fn is_alive(&self, near: &Arc<Context>) -> bool {
        self.is_in(near) || matches!(self, Self::Classic { context, .. } if context.is_alive())
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Self::Classic { context, address } = self {
            let address = *address;
            stall::release(context.clone(), move || {
                // SAFETY: the mapping is open in the current context, and no copy uses it.
                unsafe { status!(cuIpcCloseMemHandle(address)) };
            });
        }
    }
}

/// The context that opens classic handles for the device of `near`. The driver refuses a second one,
/// but lets the device's other contexts copy to and from its mappings.
fn importer(near: &Context) -> Result<Arc<Context>> {
    static IMPORTERS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());
    let mut importers = lock(&IMPORTERS);
    importers.retain(|context| context.is_alive());
    if let Some(context) = importers.iter().find(|context| context.ordinal == near.ordinal) {
        return Ok(context.clone());
    }
    let context = Context::on_device(near.ordinal)?;
    importers.push(context.clone());
    Ok(context)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    connection: u64,
    block: u64,
    ordinal: i32,
}

struct Entry {
    import: Arc<Import>,
    /// Its addresses in its owner.
    range: std::ops::Range<u64>,
    used: Instant,
}

impl Entry {
    fn size(&self) -> u64 {
        (self.range.end - self.range.start).next_multiple_of(PAGE as u64)
    }

    fn is_busy(&self) -> bool {
        Arc::strong_count(&self.import) > 1
    }
}

/// The mappings of all of a transport's connections.
#[derive(Default)]
pub struct Cache {
    entries: FxHashMap<Key, Entry>,
    size: u64,
    limit: u64,
    connections: u64,
}

impl Cache {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    fn remove_where(&mut self, mut test: impl FnMut(&Key, &mut Entry) -> bool) {
        let removed = self.entries.extract_if(|key, entry| test(key, entry));
        self.size -= removed.map(|(_, entry)| entry.size()).sum::<u64>();
    }
}

/// One connection's part of the cache. Dropping it lets go of all that peer's memory.
pub struct Imports {
    cache: Arc<Mutex<Cache>>,
    connection: u64,
    /// When a mapping may next have lain idle for long enough.
    next_expiry: Option<Instant>,
}

impl Imports {
    pub fn new(cache: Arc<Mutex<Cache>>) -> Self {
        let connection = {
            let mut cache = lock(&cache);
            cache.connections += 1;
            cache.connections
        };
        Self { cache, connection, next_expiry: None }
    }

    fn key(&self, block: &Block, near: &Context) -> Key {
        Key { connection: self.connection, block: block.id, ordinal: near.ordinal }
    }

    /// The mapping of `block` for the device of `near`, if there is one.
    pub fn find(&self, block: &Block, near: &Arc<Context>) -> Option<Arc<Import>> {
        let mut cache = lock(&self.cache);
        let entry = cache.entries.get_mut(&self.key(block, near))?;
        entry.used = Instant::now();
        let valid = entry.range == (block.base..block.end) && entry.import.is_alive(near);
        valid.then(|| entry.import.clone())
    }

    /// Maps a block that was not found.
    pub fn open(
        &mut self,
        block: &Block,
        descriptor: Option<&OwnedFd>,
        near: &Arc<Context>,
    ) -> Result<Arc<Import>> {
        let key = self.key(block, near);
        // Whatever else the peer had at these addresses has been freed.
        lock(&self.cache).remove_where(|other, entry| {
            let overlaps = entry.range.start < block.end && block.base < entry.range.end;
            *other == key
                || (other.connection == key.connection && other.block != key.block && overlaps)
        });
        let import = Import::open(block, descriptor, near);
        let import =
            Arc::new(import.map_err(|error| error.context("cannot map the peer's GPU memory"))?);
        let entry =
            Entry { import: import.clone(), range: block.base..block.end, used: Instant::now() };
        self.next_expiry.get_or_insert(entry.used + IDLE);
        let mut cache = lock(&self.cache);
        cache.size += entry.size();
        cache.entries.insert(key, entry);
        Ok(import)
    }

    /// Lets go of the mappings that have lain unused longest, until the cache is within its limit.
    pub fn shrink(&self) {
        let mut cache = lock(&self.cache);
        while cache.size > cache.limit {
            let idle = cache.entries.iter().filter(|(_, entry)| !entry.is_busy());
            let Some((&oldest, _)) = idle.min_by_key(|(_, entry)| entry.used) else { return };
            cache.remove_where(|key, _| *key == oldest);
        }
    }

    /// Lets go of this peer's idle mappings, and returns when to do so again.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        if self.next_expiry.take_if(|time| *time <= now).is_some() {
            lock(&self.cache).remove_where(|key, entry| {
                if key.connection != self.connection {
                    return false;
                }
                let expiry = if entry.is_busy() { now } else { entry.used } + IDLE;
                if expiry > now {
                    self.next_expiry =
                        Some(self.next_expiry.map_or(expiry, |next| next.min(expiry)));
                }
                expiry <= now
            });
        }
        self.next_expiry
    }

    pub fn clear(&mut self) {
        if self.next_expiry.take().is_some() {
            lock(&self.cache).remove_where(|key, _| key.connection == self.connection);
        }
    }
}

impl Drop for Imports {
    fn drop(&mut self) {
        self.clear();
    }
}
