//! Words of host memory through which a stream and the host tell each other that a point is reached.
//!
//! Each use of a word has a higher number than the last, and begins only when the last has been
//! written. So a stream that is late to look at it still finds its own number reached.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use ucs::{Result, lock};

use crate::driver::binding::Bound;
use crate::driver::call::call;
use crate::driver::context::Context;
use crate::driver::pinned::Pinned;

/// The words of one context.
pub struct Words {
    context: Arc<Context>,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    pages: Vec<Pinned>,
    free: Vec<Slot>,
    /// Given back, perhaps before the stream wrote them.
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
        // SAFETY: slots are kept by their `Words`, or beside a reference to it, and it keeps the page.
        unsafe { &*(self.on_host as *const AtomicU32) }
    }

    fn is_reached(&self) -> bool {
        self.cell().load(Acquire) == self.number
    }
}

impl Words {
    /// `context` is bound.
    pub fn new(context: Arc<Context>, bound: &Bound) -> Result<Arc<Self>> {
        let words = Self { context, slots: Mutex::default() };
        words.add_page(bound).map(|()| words.into())
    }

    /// The driver may be waiting for a gate, and opening that takes the lock. So it is taken afterwards.
    fn add_page(&self, bound: &Bound) -> Result<()> {
        let page = Pinned::new(bound, ucs::os::page_size())?;
        let cells = page.words().iter().map(|cell| cell.as_ptr() as usize);
        let places = cells.zip((page.on_device()..).step_by(size_of::<u32>()));
        let mut slots = lock(&self.slots);
        slots.free.extend(places.map(|(on_host, on_device)| Slot {
            on_host,
            on_device,
            number: 0,
        }));
        slots.pages.push(page);
        Ok(())
    }

    pub fn take(self: &Arc<Self>, bound: &Bound) -> Result<Arc<Word>> {
        loop {
            let mut slots = lock(&self.slots);
            let Slots { free, late, .. } = &mut *slots;
            free.extend(late.extract_if(.., |slot| slot.is_reached()));
            if let Some(slot) = free.pop() {
                let slot = Slot { number: slot.number.wrapping_add(1), ..slot };
                return Ok(Word { words: self.clone(), slot, followed: false.into() }.into());
            }
            drop(slots);
            self.add_page(bound)?;
        }
    }
}

/// One use of a word.
pub struct Word {
    words: Arc<Words>,
    slot: Slot,
    /// Whether a stream will write it.
    followed: AtomicBool,
}

impl Word {
    pub fn context(&self) -> &Context {
        &self.words.context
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
        lock(&self.words.slots).late.push(self.slot);
    }
}
