//! Making sure that writes have landed.
//!
//! An acknowledgement says only that the peer's adapter has the data, which may still be crossing its PCIe bus while
//! a flag that came through another adapter is there already. A read passes no earlier write of its adapter. So a lane
//! that has written reads a byte back, and its writes are over only then. One such read is in flight at a time, and
//! stands for all the writes before it.

use std::cell::UnsafeCell;
use std::sync::Arc;

use ucs::{Result, Span};

use crate::verbs::{Access, Device, Operation, Region, Remote, Work};

/// A rail's byte for that, which peers read and into which it reads theirs. It is always zero.
pub struct ReadBack {
    region: Region,
    byte: Box<UnsafeCell<u8>>,
}

// SAFETY: only adapters touch the byte.
unsafe impl Sync for ReadBack {}

impl ReadBack {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let (byte, access) =
            (Box::<UnsafeCell<u8>>::default(), Access::LOCAL_WRITE.with(Access::REMOTE_READ, true));
        // SAFETY: the region is dropped before the byte, which holds nothing.
        let region = unsafe { device.register(Span::new(byte.get(), 1), None, access) }?;
        Ok(Self { region, byte })
    }

    /// Where a peer finds it.
    pub fn place(&self) -> Remote {
        Remote { address: self.byte.get() as u64, key: self.region.remote_key }
    }

    /// The request that reads the peer's.
    pub fn of(&self, peer: Remote) -> Work {
        let (local, key) = (Span::new(self.byte.get(), 1), Some(self.region.local_key));
        Work { operation: Operation::Read(peer), local, key, signalled: true }
    }
}

/// What a lane has written that is not known to have landed.
pub struct Landing<T> {
    /// Whether a write has been posted since the last read.
    is_due: bool,
    /// How many of the lane's requests are ahead of the read in flight.
    ahead: Option<usize>,
    acknowledged: Vec<T>,
}

impl<T> Default for Landing<T> {
    fn default() -> Self {
        Self { is_due: false, ahead: None, acknowledged: Vec::new() }
    }
}

impl<T> Landing<T> {
    pub fn is_busy(&self) -> bool {
        self.is_due || self.ahead.is_some()
    }

    /// Whether the lane must keep a place in its queue for the next read.
    pub fn needs_room(&self) -> bool {
        self.ahead.is_none()
    }

    pub fn note_write(&mut self) {
        self.is_due = true;
    }

    /// Returns whether a read must now follow the requests that are `posted`.
    pub fn begin_read(&mut self, posted: usize) -> bool {
        let begins = self.ahead.is_none() && std::mem::take(&mut self.is_due);
        self.ahead = self.ahead.or(begins.then_some(posted));
        begins
    }

    pub fn is_read_next(&self) -> bool {
        self.ahead == Some(0)
    }

    /// Counts a request that has succeeded. If it is the read, this returns the writes that have landed.
    pub fn on_done(&mut self) -> Option<Vec<T>> {
        self.ahead = self.ahead?.checked_sub(1);
        self.ahead.is_none().then(|| std::mem::take(&mut self.acknowledged))
    }

    pub fn keep(&mut self, write: T) {
        self.acknowledged.push(write);
    }

    /// The lane is lost. These were acknowledged.
    pub fn abandon(&mut self) -> Vec<T> {
        std::mem::take(self).acknowledged
    }
}
