//! Words of host memory through which a stream and the host tell each other that a point is reached.
//!
//! Each use of a word has a higher number than the last, and begins only when the last has been
//! written. So a stream that is late to look at it still finds its own number reached.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use cudarc::driver::sys;
use ucs::{Result, lock};

use crate::context::{Bound, Context};
use crate::driver::call;
use crate::staging::Pinned;

/// The words of one context.
#[derive(Default)]
pub struct Words {
    pages: Vec<Pinned>,
    free: Vec<Slot>,
    /// Given back before the stream wrote them.
    late: Vec<Slot>,
}

#[derive(Clone, Copy)]
struct Slot {
    on_host: usize,
    on_device: u64,
    number: u32,
}

impl Slot {
    fn cell(&self) -> &AtomicU32 {
        // SAFETY: slots are kept by their context, or beside a reference to it, and it keeps the page.
        unsafe { &*(self.on_host as *const AtomicU32) }
    }

    fn is_reached(&self) -> bool {
        self.cell().load(Acquire) == self.number
    }
}

/// One use of a word.
pub struct Word {
    pub context: Arc<Context>,
    slot: Slot,
    /// Whether a stream will write it.
    followed: AtomicBool,
}

impl Word {
    /// `context` is bound.
    pub fn new(context: &Arc<Context>, bound: &Bound) -> Result<Self> {
        loop {
            let mut words = lock(&context.words);
            let Words { free, late, .. } = &mut *words;
            free.extend(late.extract_if(.., |slot| slot.is_reached()));
            if let Some(slot) = free.pop() {
                let slot = Slot { number: slot.number.wrapping_add(1), ..slot };
                return Ok(Self { context: context.clone(), slot, followed: false.into() });
            }
            // The driver may be waiting for a gate, and opening that takes this lock.
            drop(words);
            let page = Pinned::new(bound, ucs::os::page_size())?;
            let addresses = (page.on_device..).step_by(size_of::<u32>());
            let mut words = lock(&context.words);
            words.free.extend(page.words().iter().zip(addresses).map(|(cell, on_device)| Slot {
                on_host: cell.as_ptr() as usize,
                on_device,
                number: 0,
            }));
            words.pages.push(page);
        }
    }

    /// Has `stream` reach it when the work that it has now has ended.
    ///
    /// # Safety
    /// The stream is live, and belongs to the word's context, which is bound.
    pub unsafe fn follow(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: passed on to the caller. The word lasts as long as the context.
        unsafe {
            call!(cuStreamWriteValue32_v2(stream, self.slot.on_device, self.slot.number, 0))
        }?;
        self.followed.store(true, Release);
        Ok(())
    }

    /// Makes the later work of `stream` wait until this is reached.
    ///
    /// # Safety
    /// The stream is live, and belongs to the word's context, which is bound.
    pub unsafe fn hold(&self, stream: sys::CUstream) -> Result<()> {
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: passed on to the caller. The word lasts as long as the context.
        unsafe {
            call!(cuStreamWaitValue32_v2(stream, self.slot.on_device, self.slot.number, at_least))
        }
    }

    pub fn reach(&self) {
        self.slot.cell().store(self.slot.number, Release);
    }

    pub fn is_reached(&self) -> bool {
        self.slot.is_reached()
    }
}

impl Drop for Word {
    fn drop(&mut self) {
        if !*self.followed.get_mut() {
            self.reach();
        }
        lock(&self.context.words).late.push(self.slot);
    }
}
