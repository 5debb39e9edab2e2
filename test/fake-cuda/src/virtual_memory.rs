//! Virtual memory management: chunks made apart from the addresses they are mapped at.

use crate::address_space::{AddressSpace, GRANULARITY, Kind};
use crate::device;
use crate::driver::{Driver, Handle, driver, setting};
use crate::status::{Error, In, Out, Outcome, require};
use crate::storage::Storage;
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

pub struct Chunk {
    storage: Arc<Storage>,
    ordinal: i32,
    pub handle_types: u32,
    /// Handles not yet released, plus mappings.
    references: usize,
}

impl Driver {
    fn add_chunk(&mut self, storage: Arc<Storage>, ordinal: i32, handle_types: u32) -> Handle {
        let handle = self.ids.next();
        self.chunks.insert(handle, Chunk { storage, ordinal, handle_types, references: 1 });
        handle
    }

    fn chunk(&mut self, handle: Handle) -> Outcome<&mut Chunk> {
        self.chunks.get_mut(&handle).ok_or(Error::InvalidValue)
    }

    fn release_chunk(&mut self, handle: Handle) -> Outcome {
        self.chunk(handle)?.references -= 1;
        self.chunks.retain(|_, chunk| chunk.references > 0);
        self.ledger.sweep();
        Ok(())
    }
}

/// The address and chunk of each mapping in a range, which must consist of whole mappings.
fn mappings(space: &AddressSpace, start: usize, size: usize) -> Outcome<Vec<(usize, Handle)>> {
    let (mut found, mut address) = (Vec::new(), start);
    while address < start + size {
        let region = space.regions.get(&address).ok_or(Error::InvalidValue)?;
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
        let mut driver = driver()?;
        let Properties { kind, handle_types, location, ordinal, .. } = properties.items(1)?[0];
        require(kind == PINNED && location == ON_DEVICE, Error::InvalidValue)?;
        require(handle_types & FABRIC == 0, Error::NotPermitted)?;
        require_granular(size)?;
        let physical = driver.devices.physical(ordinal)?;
        let storage = driver.ledger.allocate(size, physical)?;
        result.set(driver.add_chunk(storage, ordinal, handle_types))
    }
    fn cuMemRelease(handle: Handle) {
        driver()?.release_chunk(handle)
    }
    fn cuMemRetainAllocationHandle(result: Out<Handle>, address: usize) {
        let mut driver = driver()?;
        let kind = driver.space.find(address).map(|region| region.kind);
        let Some(Kind::Mapped { chunk, .. }) = kind else { return Err(Error::InvalidValue) };
        driver.chunk(chunk)?.references += 1;
        result.set(chunk)
    }
    fn cuMemGetAllocationPropertiesFromHandle(result: Out<Properties>, handle: Handle) {
        let &mut Chunk { ordinal, handle_types, .. } = driver()?.chunk(handle)?;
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
        let chunk = driver.chunk(handle)?;
        require(kind == DESCRIPTOR && chunk.handle_types & kind != 0, Error::InvalidValue)?;
        result.set(chunk.storage.export()?.into_raw_fd())
    }
    fn cuMemImportFromShareableHandle(result: Out<Handle>, descriptor: usize, kind: u32) {
        let mut driver = driver()?;
        require(kind == DESCRIPTOR, Error::NotPermitted)?;
        let storage = Storage::open(std::process::id(), descriptor as i32)?;
        let ordinal = driver.devices.ordinal(storage.physical)?;
        result.set(driver.add_chunk(storage, ordinal, DESCRIPTOR))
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
        let space = &mut driver()?.space;
        let whole = space.reservation(start) == Some((start, size));
        require(whole && !space.overlaps(start, size), Error::InvalidValue)?;
        space.reserved.remove(&start);
        Ok(())
    }
    fn cuMemMap(start: usize, size: usize, offset: usize, handle: Handle, _flags: u64) {
        let mut driver = driver()?;
        let (base, reserved) = driver.space.reservation(start).ok_or(Error::InvalidValue)?;
        let fits = start.is_multiple_of(GRANULARITY) && size <= base + reserved - start;
        require(fits && !driver.space.overlaps(start, size), Error::InvalidValue)?;
        let chunk = driver.chunk(handle)?;
        require(offset == 0 && size == chunk.storage.size, Error::NotSupported)?;
        chunk.references += 1;
        let (storage, ordinal) = (chunk.storage.clone(), chunk.ordinal);
        expose(start, size, Some(&storage));
        let kind = Kind::Mapped { chunk: handle, users: 0 };
        driver.add_region((start, size), kind, (0, ordinal), Some(storage));
        Ok(())
    }
    fn cuMemUnmap(start: usize, size: usize) {
        let mut driver = driver()?;
        for (address, chunk) in mappings(&driver.space, start, size)? {
            driver.space.regions.remove(&address);
            driver.release_chunk(chunk)?;
        }
        expose(start, size, None);
        Ok(())
    }
    fn cuMemSetAccess(start: usize, size: usize, accesses: In<Access>, count: usize) {
        let mut driver = driver()?;
        for (address, chunk) in mappings(&driver.space, start, size)? {
            for access in accesses.items(count)? {
                require(access.location == ON_DEVICE, Error::InvalidValue)?;
                let owner = driver.chunks[&chunk].storage.physical;
                require(
                    device::reaches(driver.devices.physical(access.ordinal)?, owner),
                    Error::InvalidDevice,
                )?;
                let region = driver.space.regions.get_mut(&address);
                if let Some(Kind::Mapped { users, .. }) = region.map(|region| &mut region.kind) {
                    *users &= !(1 << access.ordinal);
                    *users |= u32::from(access.flags != 0) << access.ordinal;
                }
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
