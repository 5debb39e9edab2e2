//! What the driver says about an address.

use crate::address_space::{GRANULARITY, Kind, PAGE, Region, has_dma_bufs};
use crate::allocate;
use crate::driver::{Driver, driver};
use crate::status::{Error, In, Out, Outcome, require};
use std::io::{Seek, SeekFrom};
use std::os::fd::IntoRawFd;

const SYNC_MEMOPS: u32 = 6;

/// The whole pages that hold a region, which small allocations share.
fn mapping(region: &Region) -> (usize, usize) {
    let page =
        if region.kind.is_host() || region.kind == Kind::Managed { 4096 } else { GRANULARITY };
    let start = region.start - region.start % page;
    (start, (region.start + region.size).next_multiple_of(page) - start)
}

/// Writes one `CUpointer_attribute`; memory the driver does not know has a default for each.
fn report(driver: &Driver, attribute: u32, address: usize, result: *mut u8) -> Outcome {
    let region = driver.space.find(address);
    let of = |read: &dyn Fn(&Region) -> usize| region.map_or(0, read);
    let handle_types = region.and_then(|region| match region.kind {
        Kind::Mapped { chunk, .. } => driver.chunks.handle_types(chunk),
        _ => None,
    });
    // For mapped memory the range is the reservation, not the chunk.
    let range =
        |region: &Region| driver.space.reservation(address).unwrap_or((region.start, region.size));
    let on_host = |region: &Region| region.kind.is_host() || region.kind == Kind::Managed;
    let is_reached = |region: &Region| {
        driver.contexts.current().is_ok_and(|it| driver.contexts.reaches(it, region))
    };
    let (value, width) = match attribute {
        1 => (of(&|region| region.context), 8),
        2 => (of(&|region| if region.kind.is_host() { 1 } else { 2 }), 4),
        3 => (of(&|_| address), 8),
        4 => (if region.is_none_or(on_host) { address } else { 0 }, 8),
        SYNC_MEMOPS => (of(&|region| region.sync_memops.into()), 4),
        7 | 20 => (of(&|region| region.buffer_id), 8),
        8 => (of(&|region| (region.kind == Kind::Managed).into()), 4),
        9 => (region.map_or(-2, |region| region.ordinal) as usize, 4),
        10 => (of(&|region| (region.kind == Kind::Device).into()), 4),
        11 => (of(&|region| range(region).0), 8),
        12 => (of(&|region| range(region).1), 8),
        13 => (of(&|_| 1), 4),
        14 => (handle_types.unwrap_or(0) as usize, 8),
        15 => (0, 4),
        16 => (of(&|region| if is_reached(region) { 3 } else { 0 }), 4),
        17 => (
            of(&|region| {
                if region.kind == Kind::Pool { allocate::pool_of(region.ordinal) } else { 0 }
            }),
            8,
        ),
        18 => (of(&|region| mapping(region).1), 8),
        19 => (of(&|region| mapping(region).0), 8),
        _ => return Err(Error::InvalidValue),
    };
    require(!result.is_null(), Error::InvalidValue)?;
    // SAFETY: the caller's variable has the attribute's documented width.
    unsafe { result.copy_from(value.to_le_bytes().as_ptr(), width) };
    Ok(())
}

export! {
    fn cuPointerGetAttribute(result: *mut u8, attribute: u32, address: usize) {
        let driver = driver()?;
        driver.space.find(address).ok_or(Error::InvalidValue)?;
        report(&driver, attribute, address, result)
    }
    fn cuPointerGetAttributes(
        count: u32,
        attributes: In<u32>,
        results: In<*mut u8>,
        address: usize,
    ) {
        let driver = driver()?;
        let mut wanted =
            attributes.items(count as usize)?.iter().zip(results.items(count as usize)?);
        wanted.try_for_each(|(&attribute, &result)| report(&driver, attribute, address, result))
    }
    fn cuPointerSetAttribute(value: In<u8>, attribute: u32, address: usize) {
        let space = &mut driver()?.space;
        require(attribute == SYNC_MEMOPS, Error::InvalidValue)?;
        let region = space.find(address).ok_or(Error::InvalidValue)?;
        require(!matches!(region.kind, Kind::Mapped { .. }), Error::NotSupported)?;
        space.set_sync_memops(region.start, value.items(1)?[0] != 0);
        Ok(())
    }
    fn cuMemGetHandleForAddressRange(result: Out<i32>, at: usize, size: usize, _kind: u32, _flags: u64) {
        let driver = driver()?;
        driver.contexts.current()?;
        require(has_dma_bufs(), Error::NotSupported)?;
        let region = driver.space.find(at).ok_or(Error::InvalidValue)?;
        let offset = at - region.start;
        require((at | size).is_multiple_of(PAGE), Error::InvalidValue)?;
        require(offset + size <= region.size.next_multiple_of(PAGE), Error::InvalidValue)?;
        let mut file = region.storage.as_ref().ok_or(Error::InvalidValue)?.export()?;
        file.seek(SeekFrom::Start(offset as u64))?;
        result.set(file.into_raw_fd())
    }
    fn cuFlushGPUDirectRDMAWrites(_target: u32, _scope: u32) {
        driver()?.contexts.current().map(drop)
    }
    fn cuMemGetAddressRange_v2(start: Out<usize>, size: Out<usize>, address: usize) {
        let driver = driver()?;
        driver.contexts.current()?;
        let region = driver.space.find(address).ok_or(Error::NotFound)?;
        start.set_if_wanted(region.start)?;
        size.set_if_wanted(region.size)
    }
}
