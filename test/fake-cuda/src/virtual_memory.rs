//! Virtual memory management: chunks made apart from the addresses they are mapped at.

use crate::address_space::{AddressSpace, GRANULARITY, Kind};
use crate::device;
use crate::driver::{Driver, Handle, driver, setting};
use crate::id::Ids;
use crate::status::{Error, In, Out, Outcome, require};
use crate::storage::{Ledger, Storage};
use std::collections::BTreeMap;
use std::os::fd::IntoRawFd;
use std::sync::Arc;

const DESCRIPTOR: u32 = 1;
const FABRIC: u32 = 8;
const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;

/// `CUmemAllocationProp`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: u32,
    ordinal: i32,
    unused: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: u32,
    ordinal: i32,
    flags: u32,
}

struct Chunk {
    storage: Arc<Storage>,
    ordinal: i32,
    handle_types: u32,
    /// Handles not yet released, plus mappings.
    references: usize,
}

#[derive(Default)]
pub struct Chunks(BTreeMap<Handle, Chunk>);

impl Chunks {
    pub fn handle_types(&self, handle: Handle) -> Option<u32> {
        self.0.get(&handle).map(|chunk| chunk.handle_types)
    }

    fn add(
        &mut self,
        ids: &mut Ids,
        storage: Arc<Storage>,
        ordinal: i32,
        handle_types: u32,
    ) -> Handle {
        let handle = ids.next();
        self.0.insert(handle, Chunk { storage, ordinal, handle_types, references: 1 });
        handle
    }

    fn get(&mut self, handle: Handle) -> Outcome<&mut Chunk> {
        self.0.get_mut(&handle).ok_or(Error::InvalidValue)
    }

    fn release(&mut self, ledger: &mut Ledger, handle: Handle) -> Outcome {
        self.get(handle)?.references -= 1;
        self.0.retain(|_, chunk| chunk.references > 0);
        ledger.sweep();
        Ok(())
    }
}

/// The address and chunk of each mapping in a range, which must consist of whole mappings.
fn mappings(space: &AddressSpace, start: usize, size: usize) -> Outcome<Vec<(usize, Handle)>> {
    let (mut found, mut address) = (Vec::new(), start);
    while address < start + size {
        let region = space.starting_at(address).ok_or(Error::InvalidValue)?;
        let Kind::Mapped { chunk, .. } = region.kind else { return Err(Error::InvalidValue) };
        found.push((address, chunk));
        address += region.size;
    }
    require(address == start + size, Error::InvalidValue)?;
    Ok(found)
}

/// Lets the processor touch a mapping, or no longer, where a test runs its kernels on threads.
fn expose(start: usize, size: usize, storage: Option<&Storage>) {
    if setting("FAKE_CUDA_HOST_KERNELS", 0) == 0 {
        return;
    }
    let (access, flags, file) = match storage {
        Some(storage) => {
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, storage.descriptor())
        }
        None => (0, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1),
    };
    // SAFETY: the range is a reservation in the arena, which nothing else maps.
    let mapped = unsafe { libc::mmap(start as _, size, access, flags | libc::MAP_FIXED, file, 0) };
    assert!(mapped != libc::MAP_FAILED, "cannot map device memory for the processor");
}

fn require_granular(size: usize) -> Outcome {
    require(size > 0 && size.is_multiple_of(GRANULARITY), Error::InvalidValue)
}

export! {
    fn cuMemGetAllocationGranularity(result: Out<usize>, _properties: usize, _option: u32) {
        drop(driver()?);
        result.set(GRANULARITY)
    }
    fn cuMemCreate(result: Out<Handle>, size: usize, properties: In<Properties>, _flags: u64) {
        let driver = &mut *driver()?;
        let Properties { kind, handle_types, location, ordinal, .. } = properties.items(1)?[0];
        require(kind == PINNED && location == ON_DEVICE, Error::InvalidValue)?;
        require(handle_types & FABRIC == 0, Error::NotPermitted)?;
        require_granular(size)?;
        let physical = driver.devices.physical(ordinal)?;
        let storage = driver.ledger.allocate(size, physical)?;
        result.set(driver.chunks.add(&mut driver.ids, storage, ordinal, handle_types))
    }
    fn cuMemRelease(handle: Handle) {
        let Driver { chunks, ledger, .. } = &mut *driver()?;
        chunks.release(ledger, handle)
    }
    fn cuMemRetainAllocationHandle(result: Out<Handle>, address: usize) {
        let mut driver = driver()?;
        let kind = driver.space.find(address).map(|region| region.kind);
        let Some(Kind::Mapped { chunk, .. }) = kind else { return Err(Error::InvalidValue) };
        driver.chunks.get(chunk)?.references += 1;
        result.set(chunk)
    }
    fn cuMemGetAllocationPropertiesFromHandle(result: Out<Properties>, handle: Handle) {
        let &mut Chunk { ordinal, handle_types, .. } = driver()?.chunks.get(handle)?;
        result.set(Properties {
            kind: PINNED,
            handle_types,
            location: ON_DEVICE,
            ordinal,
            unused: [0; 2],
        })
    }

    fn cuMemExportToShareableHandle(result: Out<i32>, handle: Handle, kind: u32, _flags: u64) {
        let mut driver = driver()?;
        let chunk = driver.chunks.get(handle)?;
        require(kind == DESCRIPTOR && chunk.handle_types & kind != 0, Error::InvalidValue)?;
        result.set(chunk.storage.export()?.into_raw_fd())
    }
    fn cuMemImportFromShareableHandle(result: Out<Handle>, descriptor: usize, kind: u32) {
        let driver = &mut *driver()?;
        require(kind == DESCRIPTOR, Error::NotPermitted)?;
        let storage = Storage::open(std::process::id(), descriptor as i32)?;
        let ordinal = driver.devices.ordinal(storage.physical)?;
        result.set(driver.chunks.add(&mut driver.ids, storage, ordinal, DESCRIPTOR))
    }

    fn cuMemAddressReserve(
        result: Out<usize>,
        size: usize,
        alignment: usize,
        _hint: usize,
        _flags: u64,
    ) {
        let mut driver = driver()?;
        require_granular(size)?;
        result.set(driver.space.reserve(size, alignment.max(GRANULARITY))?)
    }
    fn cuMemAddressFree(start: usize, size: usize) {
        driver()?.space.unreserve(start, size)
    }
    fn cuMemMap(start: usize, size: usize, offset: usize, handle: Handle, _flags: u64) {
        let driver = &mut *driver()?;
        let (base, reserved) = driver.space.reservation(start).ok_or(Error::InvalidValue)?;
        let fits = start.is_multiple_of(GRANULARITY) && size <= base + reserved - start;
        require(fits && !driver.space.overlaps(start, size), Error::InvalidValue)?;
        let chunk = driver.chunks.get(handle)?;
        require(offset == 0 && size == chunk.storage.size, Error::NotSupported)?;
        chunk.references += 1;
        let (storage, ordinal) = (chunk.storage.clone(), chunk.ordinal);
        expose(start, size, Some(&storage));
        let kind = Kind::Mapped { chunk: handle, users: 0 };
        driver.space.add_region(&mut driver.ids, (start, size), kind, (0, ordinal), Some(storage));
        Ok(())
    }
    fn cuMemUnmap(start: usize, size: usize) {
        let Driver { space, chunks, ledger, .. } = &mut *driver()?;
        for (address, chunk) in mappings(space, start, size)? {
            space.unmap(address);
            chunks.release(ledger, chunk)?;
        }
        expose(start, size, None);
        Ok(())
    }
    fn cuMemSetAccess(start: usize, size: usize, accesses: In<Access>, count: usize) {
        let mut driver = driver()?;
        for (address, chunk) in mappings(&driver.space, start, size)? {
            for access in accesses.items(count)? {
                require(access.location == ON_DEVICE, Error::InvalidValue)?;
                let owner = driver.chunks.0[&chunk].storage.physical;
                require(
                    device::reaches(driver.devices.physical(access.ordinal)?, owner),
                    Error::InvalidDevice,
                )?;
                driver.space.set_access(address, access.ordinal, access.flags != 0);
            }
        }
        Ok(())
    }
    fn cuMemGetAccess(flags: Out<u64>, location: In<u32>, address: usize) {
        let kind = driver()?.space.find(address).map(|region| region.kind);
        let Some(Kind::Mapped { users, .. }) = kind else { return Err(Error::InvalidValue) };
        let may_use = matches!(location.items(2)?, &[ON_DEVICE, ordinal] if users >> ordinal & 1 != 0);
        flags.set(if may_use { 3 } else { 0 })
    }
}
