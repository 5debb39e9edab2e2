//! The unified address space: which region, if any, an address belongs to.
//!
//! Device addresses come from an arena that is never readable, so the host faults on them before
//! and after they are freed. The lowest free address is always taken, so addresses are reused.

use crate::driver::{Handle, setting};
use crate::id::Ids;
use crate::status::{Error, Outcome, require};
use crate::storage::{Ledger, Storage};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

pub const GRANULARITY: usize = 2 << 20;
pub const PAGE: usize = 4096;
static ARENA_SIZE: LazyLock<usize> =
    LazyLock::new(|| (4 * crate::device::capacity()).max(32 << 30));

static ARENA: LazyLock<usize> = LazyLock::new(|| {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choosing.
    let start = unsafe { libc::mmap(0 as _, *ARENA_SIZE + GRANULARITY, 0, flags, -1, 0) };
    assert!(start != libc::MAP_FAILED, "no address space for device memory");
    (start as usize).next_multiple_of(GRANULARITY)
});

pub fn has_dma_bufs() -> bool {
    setting("FAKE_CUDA_DMA_BUFS", 0) != 0
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    /// Another process's allocation, and how many times it has been opened.
    Imported(usize),
    Pool,
    Mapped {
        chunk: Handle,
        /// A bit for each device that may use it.
        users: u32,
    },
    Managed,
    Pinned,
    Registered,
}

impl Kind {
    pub fn is_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Registered)
    }
}

/// Lent for reading only: [`AddressSpace`] makes every change.
pub struct Region {
    pub start: usize,
    pub size: usize,
    pub kind: Kind,
    /// Zero for pool and mapped memory, which belongs to no context.
    pub context: Handle,
    pub ordinal: i32,
    pub buffer_id: usize,
    pub sync_memops: bool,
    /// Absent for registered memory, which the application owns.
    pub storage: Option<Arc<Storage>>,
}

/// Contiguous bytes as the device reaches them.
pub struct Span {
    pub address: usize,
    pub size: usize,
    _keep_alive: Option<Arc<Storage>>,
}

impl Span {
    pub fn pageable(address: usize, size: usize) -> Self {
        Self { address, size, _keep_alive: None }
    }
}

#[derive(Default)]
pub struct AddressSpace {
    regions: BTreeMap<usize, Region>,
    /// The size of each range taken from the arena.
    reserved: BTreeMap<usize, usize>,
}

impl AddressSpace {
    pub fn reserve(&mut self, size: usize, alignment: usize) -> Outcome<usize> {
        let mut start = ARENA.next_multiple_of(alignment);
        for (&taken, &taken_size) in &self.reserved {
            if start.saturating_add(size) <= taken {
                break;
            }
            start = (taken + taken_size).next_multiple_of(alignment);
        }
        require(start.saturating_add(size) <= *ARENA + *ARENA_SIZE, Error::OutOfMemory)?;
        self.reserved.insert(start, size);
        Ok(start)
    }

    /// Gives back a whole reservation in which nothing is mapped.
    pub fn unreserve(&mut self, start: usize, size: usize) -> Outcome {
        let whole = self.reservation(start) == Some((start, size));
        require(whole && !self.overlaps(start, size), Error::InvalidValue)?;
        self.reserved.remove(&start);
        Ok(())
    }

    /// The start and size of the reservation that holds `address`.
    pub fn reservation(&self, address: usize) -> Option<(usize, usize)> {
        let (&start, &size) = self.reserved.range(..=address).next_back()?;
        (address - start < size).then_some((start, size))
    }

    pub fn starting_at(&self, start: usize) -> Option<&Region> {
        self.regions.get(&start)
    }

    pub fn find(&self, address: usize) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address - region.start < region.size).then_some(region)
    }

    pub fn overlaps(&self, start: usize, size: usize) -> bool {
        self.find(start).is_some() || self.regions.range(start..start + size).next().is_some()
    }

    pub fn is_pageable(&self, address: usize) -> bool {
        self.find(address).is_none() && !(*ARENA..*ARENA + *ARENA_SIZE).contains(&address)
    }

    /// The bytes of a range, which may cross from one region to the next only between chunks.
    pub fn resolve(&self, mut address: usize, mut size: usize) -> Outcome<Vec<Span>> {
        require(address != 0, Error::InvalidValue)?;
        if self.is_pageable(address) {
            return Ok(vec![Span::pageable(address, size)]);
        }
        let mut spans = Vec::new();
        while size > 0 {
            let region = self.find(address).ok_or(Error::InvalidValue)?;
            let offset = address - region.start;
            let taken = size.min(region.size - offset);
            let allowed = match region.kind {
                Kind::Mapped { users, .. } => users != 0,
                _ => spans.is_empty() && taken == size,
            };
            require(allowed, Error::InvalidValue)?;
            let base = region.storage.as_ref().map_or(region.start, |storage| storage.view);
            let storage = region.storage.clone();
            spans.push(Span { address: base + offset, size: taken, _keep_alive: storage });
            address += taken;
            size -= taken;
        }
        Ok(spans)
    }

    /// The bytes of a range that is not pageable.
    pub fn resolve_on_device(&self, address: usize, size: usize) -> Outcome<Vec<Span>> {
        require(!self.is_pageable(address), Error::InvalidValue)?;
        self.resolve(address, size)
    }

    pub fn add_region(
        &mut self,
        ids: &mut Ids,
        (start, size): (usize, usize),
        kind: Kind,
        (context, ordinal): (Handle, i32),
        storage: Option<Arc<Storage>>,
    ) {
        let (buffer_id, sync_memops) = (ids.next(), kind == Kind::Managed);
        let region =
            Region { start, size, kind, context, ordinal, buffer_id, sync_memops, storage };
        self.regions.insert(start, region);
    }

    /// Gives `storage` a device address of its own.
    pub fn place(
        &mut self,
        ids: &mut Ids,
        storage: Arc<Storage>,
        kind: Kind,
        owner: (Handle, i32),
    ) -> Outcome<usize> {
        let alignment = if storage.size >= GRANULARITY {
            GRANULARITY
        } else if has_dma_bufs() {
            PAGE
        } else {
            512
        };
        let start = self.reserve(storage.size, alignment)?;
        self.add_region(ids, (start, storage.size), kind, owner, Some(storage));
        Ok(start)
    }

    /// Undoes [`Self::place`], or removes a region of host addresses.
    pub fn release_region(&mut self, ledger: &mut Ledger, start: usize) {
        self.reserved.remove(&start);
        if let Some(Region { kind: Kind::Device, storage: Some(storage), .. }) =
            self.regions.remove(&start)
        {
            storage.mark_freed();
        }
        ledger.sweep();
    }

    pub fn release_regions_of(&mut self, ledger: &mut Ledger, context: Handle) {
        let owned = self.regions.values().filter(|region| region.context == context);
        for start in owned.map(|region| region.start).collect::<Vec<_>>() {
            self.release_region(ledger, start);
        }
    }

    /// Removes a chunk's mapping. Its addresses stay reserved.
    pub fn unmap(&mut self, start: usize) {
        self.regions.remove(&start);
    }

    /// Hands the region at `start` to `other`. Its addresses stay reserved where they were.
    pub fn move_region(&mut self, other: &mut Self, start: usize) {
        other.regions.insert(start, self.regions.remove(&start).unwrap());
    }

    pub fn set_sync_memops(&mut self, start: usize, enabled: bool) {
        self.regions.get_mut(&start).unwrap().sync_memops = enabled;
    }

    /// Says whether a device may use the mapping at `start`.
    pub fn set_access(&mut self, start: usize, ordinal: i32, allowed: bool) {
        if let Some(Region { kind: Kind::Mapped { users, .. }, .. }) = self.regions.get_mut(&start)
        {
            *users &= !(1 << ordinal);
            *users |= u32::from(allowed) << ordinal;
        }
    }

    /// Opens another process's allocation once more, if the device has it open. Returns where.
    pub fn reopen_import(
        &mut self,
        inode: u64,
        (context, ordinal): (Handle, i32),
    ) -> Outcome<Option<usize>> {
        for region in self.regions.values_mut() {
            if let (Kind::Imported(opened), Some(storage)) = (&mut region.kind, &region.storage)
                && (storage.inode, region.ordinal) == (inode, ordinal)
            {
                require(region.context == context, Error::InvalidHandle)?;
                *opened += 1;
                return Ok(Some(region.start));
            }
        }
        Ok(None)
    }

    /// Undoes one [`Self::reopen_import`]. Returns whether there was one to undo.
    pub fn close_reopened(&mut self, start: usize) -> bool {
        let kind = self.regions.get_mut(&start).map(|region| &mut region.kind);
        let Some(Kind::Imported(opened @ 2..)) = kind else { return false };
        *opened -= 1;
        true
    }
}
