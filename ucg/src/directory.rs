//! A rank's windows by symmetric offset: a table for the host, and one in GPU memory for kernels.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ucp::{Context, Memory, RemoteKey, Rights};
use ucr_cuda::Gpu;
use ucs::{MemoryKind, Result, error, lock};

use crate::layout::{WINDOW_BITS, WINDOWS, slot_of};
use crate::proxy::Queue;
use crate::reach::Reach;

/// What this rank has of one window.
pub struct Entry {
    pub memory: Memory,
    /// The symmetric offset of its first byte.
    pub origin: u64,
    pub keys: Vec<RemoteKey>,
    /// Each rank's memory as this process sees it, or 0.
    pub addresses: Vec<u64>,
    /// What keeps the peers' addresses valid, beside the keys.
    pub _backing: Vec<Box<dyn Send + Sync>>,
}

/// A row for each slot: a window's origin, its size, and each rank's address.
pub struct DeviceTable {
    rows: Memory,
    row_len: usize,
    pub gpu: Gpu,
}

impl DeviceTable {
    /// The address of a slot's row.
    pub fn row(&self, slot: usize) -> u64 {
        self.rows.span().address as u64 + (slot * self.row_len) as u64
    }

    fn write(&self, origin: u64, row: &[u64]) -> Result<()> {
        self.rows.write(slot_of(origin) * self.row_len, row)
    }
}

#[derive(Default)]
pub struct Directory {
    windows: Mutex<BTreeMap<usize, Arc<Entry>>>,
    /// The last window's serial number, on which all ranks agree.
    serial: Mutex<u64>,
    reach: [OnceLock<Reach>; 2],
    pub on_device: OnceLock<DeviceTable>,
    queues: Mutex<Vec<Weak<Queue>>>,
}

impl Directory {
    /// Who maps whom. The group's first window of each kind settles that for good.
    pub fn reach(&self, kind: MemoryKind) -> &OnceLock<Reach> {
        &self.reach[usize::from(kind != MemoryKind::Host)]
    }

    /// Makes the kernels' table on `gpu`, or checks that it is there.
    pub fn settle_on(&self, gpu: &Gpu, context: &Context, ranks: usize) -> Result<()> {
        if self.on_device.get().is_none() {
            let row_len = (2 + ranks) * size_of::<u64>();
            let backing = gpu.allocate(WINDOWS * row_len)?;
            // SAFETY: the registration keeps the memory, and the host cannot refer to it.
            let rows = unsafe {
                context.adopt(context.register_span(backing.span(), Rights::empty())?, backing)
            };
            let _ = self.on_device.set(DeviceTable { rows, row_len, gpu: gpu.clone() });
        }
        match self.on_device.get().is_some_and(|table| table.gpu.uuid() == gpu.uuid()) {
            true => Ok(()),
            false => Err(error!(
                InvalidUsage,
                "a rank keeps to the GPU of its first GPU window, and another is current"
            )),
        }
    }

    /// The slots that are taken, two bytes each.
    pub fn taken(&self) -> Vec<u8> {
        lock(&self.windows).keys().flat_map(|&slot| (slot as u16).to_le_bytes()).collect()
    }

    /// The origin of the next window, in a slot that is free on every rank.
    pub fn next_origin<'a>(&self, taken: impl Iterator<Item = &'a [u8]>) -> Result<u64> {
        let mut free = [true; WINDOWS];
        for slot in taken.flat_map(|slots| slots.as_chunks().0) {
            free[usize::from(u16::from_le_bytes(*slot)) % WINDOWS] = false;
        }
        let mut last = lock(&self.serial);
        let mut candidates = (*last + 1..1 << (u64::BITS - WINDOW_BITS)).take(WINDOWS);
        *last = candidates.find(|&serial| free[serial as usize % WINDOWS]).ok_or_else(|| {
            error!(OutOfResources, "a group has at most {WINDOWS} windows and communicators at once, and 16 million in all")
        })?;
        Ok(*last << WINDOW_BITS)
    }

    pub fn insert(&self, entry: &Arc<Entry>) -> Result<()> {
        lock(&self.windows).insert(slot_of(entry.origin), entry.clone());
        let row = [&[entry.origin, entry.memory.span().len as u64], &entry.addresses[..]].concat();
        self.table_of(entry).map_or(Ok(()), |table| table.write(entry.origin, &row))
    }

    /// Takes a window out, once the commands that kernels have left for it are under way.
    pub fn remove(&self, entry: &Entry) {
        let queues: Vec<_> = lock(&self.queues).iter().filter_map(Weak::upgrade).collect();
        queues.iter().for_each(|queue| queue.drain());
        if let Some(table) = self.table_of(entry).filter(|table| table.gpu.is_alive()) {
            // It fails only if the context has, and then no kernel reads it again.
            let _ = table.write(entry.origin, &[0, 0]);
        }
        lock(&self.windows).remove(&slot_of(entry.origin));
    }

    fn table_of(&self, entry: &Entry) -> Option<&DeviceTable> {
        self.on_device.get().filter(|_| entry.memory.kind() != MemoryKind::Host)
    }

    pub fn add_queue(&self, queue: &Arc<Queue>) {
        let mut queues = lock(&self.queues);
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(queue));
    }

    /// The window that has `size` bytes at a symmetric offset, and where in it they start.
    pub fn find(&self, offset: u64, size: u64) -> Result<(Arc<Entry>, usize)> {
        let entry = lock(&self.windows).get(&slot_of(offset)).cloned();
        let entry = entry.filter(|entry| entry.origin >> WINDOW_BITS == offset >> WINDOW_BITS);
        let entry =
            entry.ok_or_else(|| error!(InvalidInput, "the window has been freed, or never was"))?;
        let start = (offset - entry.origin) as usize;
        entry.locate(start, size as usize).map(|_| (entry, start))
    }
}

impl Entry {
    /// The symmetric offset of `size` bytes at `offset`, if the window has them.
    pub fn locate(&self, offset: usize, size: usize) -> Result<u64> {
        let len = self.memory.span().len;
        match offset <= len && size <= len - offset {
            true => Ok(self.origin + offset as u64),
            false => Err(error!(
                InvalidInput,
                "{size} bytes at offset {offset} are outside a window of {len}"
            )),
        }
    }
}
