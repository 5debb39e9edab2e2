//! Registered buffers of one packet each, which the connections of a rail share.

use std::sync::{Arc, Mutex, OnceLock};

use ucs::os::Mapping;
use ucs::{Result, Span, lock};

use crate::verbs::{Access, Device, QueuePair, Region, SharedQueue};

/// The size of a buffer: a whole frame, and a cache line for its head.
const BUFFER: usize = uct::WHOLE_FRAME + 64;

/// How many send buffers are registered at a time.
const GROWTH: usize = 32;
/// How many shared receive buffers are.
pub const BLOCK: usize = 512;

/// Numbered buffers in one region.
pub struct Block {
    region: Region,
    pages: Mapping,
    size: usize,
}

impl Block {
    pub fn new(device: &Arc<Device>, count: usize) -> Result<Self> {
        Self::of_size(device, count, BUFFER)
    }

    pub fn of_size(device: &Arc<Device>, count: usize, size: usize) -> Result<Self> {
        let pages = Mapping::private(count * size)?;
        // SAFETY: the pages are ours. Without this advice a fork would copy them all, as they are pinned.
        unsafe {
            libc::madvise(pages.span().address.cast(), pages.span().len, libc::MADV_WIPEONFORK)
        };
        // SAFETY: no remote access is given.
        let region = unsafe { device.register(pages.span(), None, Access::LOCAL_WRITE) }?;
        Ok(Self { region, pages, size })
    }

    #[inline]
    pub fn buffer(&self, number: u32) -> Span {
        self.pages.span().skip(number as usize * self.size).take(self.size)
    }

    #[inline]
    pub fn key(&self) -> u32 {
        self.region.local_key
    }
}

/// A send buffer, on loan from a [`SendPool`].
#[derive(Clone, Copy)]
pub struct SendBuffer {
    pub span: Span,
    pub key: u32,
}

/// Send buffers. It grows with the data in flight, so a stalled peer starves no other.
#[derive(Default)]
pub struct SendPool(Mutex<(Vec<SendBuffer>, Vec<Block>)>);

impl SendPool {
    pub fn take(&self, device: &Arc<Device>) -> Result<SendBuffer> {
        let (free, blocks) = &mut *lock(&self.0);
        if free.is_empty() {
            let block = Block::new(device, GROWTH)?;
            let key = block.key();
            free.extend(
                (0..GROWTH as u32).map(|number| SendBuffer { span: block.buffer(number), key }),
            );
            blocks.push(block);
        }
        Ok(free.pop().expect("the pool has just grown"))
    }

    /// Takes back a buffer that the device is done with.
    pub fn give(&self, loan: SendBuffer) {
        lock(&self.0).0.push(loan);
    }
}

/// Receive buffers: those of a shared queue, or of one queue pair.
pub struct Receives {
    pub queue: Option<SharedQueue>,
    /// All but the last have [`BLOCK`] buffers. Those beyond the first are made as they are needed.
    blocks: Vec<OnceLock<Block>>,
    /// How many buffers it has at first, and at most.
    pub count: usize,
    most: usize,
}

impl Receives {
    /// A new shared queue for the `most` buffers, to which the first block of them is posted.
    pub fn shared(device: &Arc<Device>, most: usize) -> Result<Self> {
        let blocks = Vec::from_iter((0..most.div_ceil(BLOCK)).map(|_| OnceLock::new()));
        let receives =
            Self { queue: Some(device.shared_queue(most)?), blocks, count: most.min(BLOCK), most };
        receives.provide(device, 1).map(|()| receives)
    }

    /// Buffers of which none is posted yet.
    pub fn own(device: &Arc<Device>, count: usize) -> Result<Self> {
        Ok(Self {
            queue: None,
            blocks: vec![Block::new(device, count)?.into()],
            count,
            most: count,
        })
    }

    /// Has the shared queue hold `wanted` buffers, or as many as it may. One thread calls this at a time.
    pub fn provide(&self, device: &Arc<Device>, wanted: usize) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        for (block, first) in self.blocks.iter().zip((0..wanted).step_by(BLOCK)) {
            let numbers = first as u32..self.most.min(first + BLOCK) as u32;
            if block.get().is_none() {
                _ = block.set(Block::new(device, numbers.len())?);
                // SAFETY: the queue is dropped before the blocks.
                unsafe { queue.post(numbers.map(|number| self.entry(number))) }?;
            }
        }
        Ok(())
    }

    /// A buffer's number, its bytes and its key.
    #[inline]
    fn entry(&self, number: u32) -> (u32, Span, u32) {
        let block = self.blocks[number as usize / BLOCK].get().expect("it has been posted");
        (number, block.buffer(number % BLOCK as u32), block.key())
    }

    #[inline]
    pub fn buffer(&self, number: u32) -> Span {
        self.entry(number).1
    }

    /// Posts buffers for `pair`, or for any that shares the queue.
    ///
    /// # Safety
    /// Nothing reads them any more, and `pair` is dropped first.
    pub unsafe fn post(&self, pair: &QueuePair, numbers: impl Iterator<Item = u32>) -> Result<()> {
        let buffers = numbers.map(|number| self.entry(number));
        // SAFETY: passed on to the caller.
        unsafe {
            match &self.queue {
                Some(queue) => queue.post(buffers),
                None => pair.receive(buffers),
            }
        }
    }
}
