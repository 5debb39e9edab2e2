//! The bytes with which a rail reads back, to make sure that its writes have landed.

use std::cell::UnsafeCell;
use std::sync::Arc;

use ucs::{Result, Span};

use crate::verbs::{Access, Device, Operation, Region, Remote, Work};

struct Byte {
    region: Region,
    byte: Box<UnsafeCell<u8>>,
}

// SAFETY: only adapters touch the byte.
unsafe impl Sync for Byte {}

impl Byte {
    fn new(device: &Arc<Device>, access: Access) -> Result<Self> {
        let byte = Box::<UnsafeCell<u8>>::default();
        // SAFETY: the region is dropped before the byte, which is never read here.
        let region = unsafe { device.register(Span::new(byte.get(), 1), None, access) }?;
        Ok(Self { region, byte })
    }
}

/// One that peers read, which is always zero, and one into which the rail reads theirs.
pub struct ReadBack {
    source: Byte,
    sink: Byte,
}

impl ReadBack {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self {
            source: Byte::new(device, Access::REMOTE_READ)?,
            sink: Byte::new(device, Access::LOCAL_WRITE)?,
        })
    }

    /// Where a peer finds it.
    pub fn place(&self) -> Remote {
        Remote { address: self.source.byte.get() as u64, key: self.source.region.remote_key }
    }

    /// The request that reads the peer's.
    pub fn of(&self, peer: Remote) -> Work {
        let (local, key) = (Span::new(self.sink.byte.get(), 1), Some(self.sink.region.local_key));
        Work { operation: Operation::Read(peer), local, key, signalled: true }
    }
}
