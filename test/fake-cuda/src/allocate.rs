//! Device, managed, pinned, registered and pool memory.

use crate::address_space::Kind;
use crate::device;
use crate::driver::{Driver, Guard, Handle, driver};
use crate::engine::{self, DELAY, Work};
use crate::status::{Error, In, Out, Outcome, require};
use crate::storage::Storage;

const FIRST_POOL: Handle = 0xb000_0000;

fn allocate_host_visible(result: Out<usize>, size: usize, kind: Kind) -> Outcome {
    let driver = &mut *driver()?;
    let owner = (driver.contexts.current()?, driver.contexts.current_ordinal()?);
    require(size > 0, Error::InvalidValue)?;
    let storage = Storage::new(size, 0)?;
    let start = storage.view;
    driver.space.add_region(&mut driver.ids, (start, size), kind, owner, Some(storage));
    result.set(start)
}

fn allocate_from_pool(
    result: Out<usize>,
    size: usize,
    pool: Option<Handle>,
    stream: Handle,
) -> Outcome {
    let driver = &mut *driver()?;
    let context = driver.streams.context(&driver.contexts, stream)?;
    let ordinal =
        pool.map_or(driver.contexts.ordinal(context), |pool| pool.wrapping_sub(FIRST_POOL) as i32);
    let physical = driver.devices.physical(ordinal)?;
    let storage = driver.ledger.allocate(size, physical)?;
    result.set(driver.space.place(&mut driver.ids, storage, Kind::Pool, (0, ordinal))?)
}

fn depart(start: usize) {
    let Driver { space, departing, ledger, .. } = &mut *driver().unwrap();
    departing.move_region(space, start);
    space.release_region(ledger, start);
}

pub fn pool_of(ordinal: i32) -> Handle {
    FIRST_POOL + ordinal as usize
}

/// Frees the region at `start` if it is of an accepted kind, first waiting for all of its
/// context's work as the driver does.
pub fn free(driver: Guard, start: usize, accepts: fn(Kind) -> bool) -> Outcome {
    let region = driver.space.starting_at(start).filter(|region| accepts(region.kind));
    let context = region.ok_or(Error::InvalidValue)?.context;
    let Driver { space, ledger, .. } = &mut *engine::finish_holding(driver, context);
    space.release_region(ledger, start);
    Ok(())
}

export! {
    fn cuMemGetInfo_v2(available: Out<usize>, total: Out<usize>) {
        let mut driver = driver()?;
        let physical = driver.devices.physical(driver.contexts.current_ordinal()?)?;
        available.set_if_wanted(driver.ledger.available(physical))?;
        total.set_if_wanted(device::capacity())
    }
    fn cuMemAlloc_v2(result: Out<usize>, size: usize) {
        let driver = &mut *engine::entered()?;
        let (context, ordinal) = (driver.contexts.current()?, driver.contexts.current_ordinal()?);
        require(size > 0, Error::InvalidValue)?;
        driver.streams.forbid_during_capture()?;
        let physical = driver.devices.physical(ordinal)?;
        let storage = driver.ledger.allocate(size, physical)?;
        result.set(driver.space.place(&mut driver.ids, storage, Kind::Device, (context, ordinal))?)
    }
    fn cuMemAllocManaged(result: Out<usize>, size: usize, _flags: u32) {
        allocate_host_visible(result, size, Kind::Managed)
    }
    fn cuMemFree_v2(start: usize) {
        let driver = driver()?;
        if start == 0 {
            return Ok(());
        }
        free(driver, start, |kind| matches!(kind, Kind::Device | Kind::Managed | Kind::Pool))
    }

    fn cuMemAllocHost_v2(result: Out<usize>, size: usize) {
        allocate_host_visible(result, size, Kind::Pinned)
    }
    fn cuMemHostAlloc(result: Out<usize>, size: usize, _flags: u32) {
        allocate_host_visible(result, size, Kind::Pinned)
    }
    fn cuMemFreeHost(start: usize) {
        free(driver()?, start, |kind| kind == Kind::Pinned)
    }
    fn cuMemHostRegister_v2(start: usize, size: usize, _flags: u32) {
        let driver = &mut *engine::entered()?;
        let owner = (driver.contexts.current()?, driver.contexts.current_ordinal()?);
        require(start != 0 && size > 0, Error::InvalidValue)?;
        require(!driver.space.overlaps(start, size), Error::AlreadyRegistered)?;
        driver.space.add_region(&mut driver.ids, (start, size), Kind::Registered, owner, None);
        Ok(())
    }
    fn cuMemHostUnregister(start: usize) {
        let driver = driver()?;
        driver.space.find(start).ok_or(Error::NotRegistered)?;
        free(driver, start, |kind| kind == Kind::Registered)
    }
    fn cuMemHostGetDevicePointer_v2(result: Out<usize>, address: usize, _flags: u32) {
        let driver = driver()?;
        driver.contexts.current()?;
        let pinned = driver.space.find(address).is_some_and(|region| region.kind.is_host());
        require(pinned, Error::InvalidValue)?;
        result.set(address)
    }

    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool(result: Out<Handle>, ordinal: i32) {
        driver()?.devices.physical(ordinal)?;
        result.set(pool_of(ordinal))
    }
    fn cuMemAllocAsync(result: Out<usize>, size: usize, stream: Handle) {
        allocate_from_pool(result, size, None, stream)
    }
    fn cuMemAllocFromPoolAsync(result: Out<usize>, size: usize, pool: Handle, stream: Handle) {
        allocate_from_pool(result, size, Some(pool), stream)
    }
    fn cuMemFreeAsync(start: usize, stream: Handle) {
        let driver = &mut *driver()?;
        driver.streams.key(&driver.contexts, stream)?;
        let kind = driver.space.starting_at(start).map(|region| region.kind);
        require(matches!(kind, Some(Kind::Pool | Kind::Device)), Error::InvalidValue)?;
        // The driver forgets the address at once. Kernels reach it until the stream gets here.
        driver.space.move_region(&mut driver.departing, start);
        driver.enqueue(stream, *DELAY, Work::Device(Box::new(move || depart(start)))).map(drop)
    }
    fn cuMemPoolGetAccess(flags: Out<u32>, pool: Handle, location: In<i32>) {
        drop(driver()?);
        let own_device = matches!(*location.items(2)?, [1, ordinal] if pool_of(ordinal) == pool);
        flags.set(if own_device { 3 } else { 0 })
    }
}
