//! Registered buffers of one packet each, which the connections of a rail share.

use std::sync::{Arc, Mutex};

use ucs::os::Mapping;
use ucs::{Result, Span, lock};

use crate::verbs::{Access, Device, QueuePair, Region, SharedQueue};

/// The size of a buffer: a whole frame, and a cache line for its head.
const BUFFER: usize = uct::WHOLE_FRAME + 64;

/// How many send buffers are registered at a time.
const GROWTH: usize = 32;

/// Numbered buffers in one region.
pub struct Block {
    region: Region,
    pages: Mapping,
}

impl Block {
    pub fn new(device: &Arc<Device>, count: usize) -> Result<Self> {
        let pages = Mapping::private(count * BUFFER)?;
        // SAFETY: the pages are ours. Without this advice a fork would copy them all, as they are pinned.
        unsafe {
            libc::madvise(pages.span().address.cast(), pages.span().len, libc::MADV_WIPEONFORK)
        };
        // SAFETY: no remote access is given.
        let region = unsafe { device.register(pages.span(), None, Access::LOCAL_WRITE) }?;
        Ok(Self { region, pages })
    }

    #[inline]
    fn buffer(&self, number: u32) -> Span {
        self.pages.span().skip(number as usize * BUFFER).take(BUFFER)
    }
}

/// A send buffer, on loan from a [`Pool`].
#[derive(Clone, Copy)]
pub struct Loan {
    pub span: Span,
    pub key: u32,
}

/// Send buffers. It grows with the data in flight, so a stalled peer starves no other.
#[derive(Default)]
pub struct Pool(Mutex<(Vec<Loan>, Vec<Block>)>);

impl Pool {
    pub fn take(&self, device: &Arc<Device>) -> Result<Loan> {
        let (free, blocks) = &mut *lock(&self.0);
        if free.is_empty() {
            let block = Block::new(device, GROWTH)?;
            let key = block.region.local_key;
            free.extend((0..GROWTH as u32).map(|number| Loan { span: block.buffer(number), key }));
            blocks.push(block);
        }
        Ok(free.pop().expect("the pool has just grown"))
    }

    /// Takes back a buffer that the device is done with.
    pub fn give(&self, loan: Loan) {
        lock(&self.0).0.push(loan);
    }
}

/// Receive buffers: those of a shared queue, or of one queue pair.
pub struct Receives {
    pub queue: Option<SharedQueue>,
    block: Block,
    pub count: usize,
}

impl Receives {
    /// Buffers that are all posted to a new shared queue.
    pub fn shared(device: &Arc<Device>, count: usize) -> Result<Self> {
        let (block, queue) = (Block::new(device, count)?, device.shared_queue(count)?);
        let buffers = (0..count as u32).map(|number| (number, block.buffer(number)));
        // SAFETY: the queue is dropped before the block.
        unsafe { queue.post(buffers, block.region.local_key) }?;
        Ok(Self { queue: Some(queue), block, count })
    }

    /// Buffers of which none is posted yet.
    pub fn own(device: &Arc<Device>, count: usize) -> Result<Self> {
        Ok(Self { queue: None, block: Block::new(device, count)?, count })
    }

    #[inline]
    pub fn buffer(&self, number: u32) -> Span {
        self.block.buffer(number)
    }

    /// Posts buffers for `pair`, or for any that shares the queue.
    ///
    /// # Safety
    /// Nothing reads them any more, and `pair` is dropped first.
    pub unsafe fn post(&self, pair: &QueuePair, numbers: impl Iterator<Item = u32>) -> Result<()> {
        let buffers = numbers.map(|number| (number, self.buffer(number)));
        // SAFETY: passed on to the caller.
        unsafe {
            match &self.queue {
                Some(queue) => queue.post(buffers, self.block.region.local_key),
                None => pair.receive(buffers, self.block.region.local_key),
            }
        }
    }
}
