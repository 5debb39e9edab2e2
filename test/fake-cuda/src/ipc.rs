//! Classic IPC handles.
//!
//! A handle names a whole `cuMemAlloc` allocation, cannot be opened in the process that made it,
//! and is open in at most one context of a device at a time.

use crate::address_space::Kind;
use crate::driver::driver;
use crate::status::{Error, Out, require};
use crate::storage::Storage;
use crate::{allocate, device};

const LAZY_PEER_ACCESS: u32 = 1;

/// `CUipcMemHandle`.
#[repr(C)]
struct MemoryHandle {
    process: u32,
    descriptor: i32,
    inode: u64,
    unused: [u64; 6],
}

export! {
    fn cuIpcGetMemHandle(result: Out<MemoryHandle>, address: usize) {
        let driver = driver()?;
        driver.current()?;
        let region = driver.space.find(address).filter(|region| region.kind == Kind::Device);
        let storage =
            region.and_then(|region| region.storage.as_ref()).ok_or(Error::InvalidValue)?;
        let (process, descriptor) = (std::process::id(), storage.descriptor());
        result.set(MemoryHandle { process, descriptor, inode: storage.inode, unused: [0; 6] })
    }
    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(
        result: Out<usize>,
        handle: MemoryHandle,
        flags: u32,
    ) {
        let mut driver = driver()?;
        let (context, ordinal) = (driver.current()?, driver.current_ordinal()?);
        require(handle.process != std::process::id(), Error::InvalidContext)?;
        for region in driver.space.regions.values_mut() {
            if let (Kind::Imported(opened), Some(storage)) = (&mut region.kind, &region.storage)
                && (storage.inode, region.ordinal) == (handle.inode, ordinal)
            {
                require(region.context == context, Error::InvalidHandle)?;
                *opened += 1;
                return result.set(region.start);
            }
        }
        let storage = Storage::open(handle.process, handle.descriptor).ok();
        let storage =
            storage.filter(|storage| storage.inode == handle.inode && !storage.is_freed());
        let storage = storage.ok_or(Error::InvalidValue)?;
        let physical = driver.devices.physical(ordinal)?;
        require(device::reaches(physical, storage.physical), Error::PeerAccessUnsupported)?;
        require(physical == storage.physical || flags == LAZY_PEER_ACCESS, Error::InvalidValue)?;
        result.set(driver.place(storage, Kind::Imported(1), (context, ordinal))?)
    }
    fn cuIpcCloseMemHandle(start: usize) {
        let mut driver = driver()?;
        driver.current()?;
        let region = driver.space.regions.get_mut(&start).ok_or(Error::InvalidValue)?;
        if let Kind::Imported(opened @ 2..) = &mut region.kind {
            *opened -= 1;
            return Ok(());
        }
        allocate::free(driver, start, |kind| matches!(kind, Kind::Imported(_)))
    }
}
