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
        driver.contexts.current()?;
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
        let driver = &mut *driver()?;
        let owner = (driver.contexts.current()?, driver.contexts.current_ordinal()?);
        require(handle.process != std::process::id(), Error::InvalidContext)?;
        if let Some(start) = driver.space.reopen_import(handle.inode, owner)? {
            return result.set(start);
        }
        let storage = Storage::open(handle.process, handle.descriptor).ok();
        let storage =
            storage.filter(|storage| storage.inode == handle.inode && !storage.is_freed());
        let storage = storage.ok_or(Error::InvalidValue)?;
        let physical = driver.devices.physical(owner.1)?;
        require(device::reaches(physical, storage.physical), Error::PeerAccessUnsupported)?;
        require(physical == storage.physical || flags == LAZY_PEER_ACCESS, Error::InvalidValue)?;
        result.set(driver.space.place(&mut driver.ids, storage, Kind::Imported(1), owner)?)
    }
    fn cuIpcCloseMemHandle(start: usize) {
        let mut driver = driver()?;
        driver.contexts.current()?;
        if driver.space.close_reopened(start) {
            return Ok(());
        }
        allocate::free(driver, start, |kind| matches!(kind, Kind::Imported(_)))
    }
}
