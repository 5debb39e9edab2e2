//! The allocator of the cases and of the library in them. It counts, and can be told to refuse.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static LONGEST: AtomicUsize = AtomicUsize::new(usize::MAX);
static REFUSALS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every block comes from the system's allocator, and goes back to it.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LONGEST.load(Relaxed) {
            REFUSALS.fetch_add(1, Relaxed);
            return std::ptr::null_mut();
        }
        // SAFETY: passed on to the caller.
        let block = unsafe { System.alloc(layout) };
        LIVE.fetch_add(if block.is_null() { 0 } else { layout.size() }, Relaxed);
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The bytes that are allocated. Unlike resident memory, it leaves out what the allocator only keeps.
pub fn live() -> usize {
    LIVE.load(Relaxed)
}

/// How many blocks have been refused.
pub fn refusals() -> usize {
    REFUSALS.load(Relaxed)
}

/// Runs `body` while no block of more than `longest` bytes can be had.
pub fn limited_to(longest: usize, body: impl FnOnce()) {
    LONGEST.store(longest, Relaxed);
    body();
    LONGEST.store(usize::MAX, Relaxed);
}
