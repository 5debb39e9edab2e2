//! Each worker's pool of requests.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::ptr;

use ucs::{Result, error};

use super::{ALIGNMENT, Handle, OPERATION, Request};
use crate::abi::*;

/// How many slots are made at a time.
const CHUNK: usize = 64;

/// What a context's user wants in each request.
#[derive(Clone, Copy)]
pub struct Slots {
    chunk: Layout,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl Slots {
    pub fn new(
        area: usize,
        init: Option<RequestHook>,
        cleanup: Option<RequestHook>,
    ) -> Result<Self> {
        const LARGEST_AREA: usize = 1 << 20;
        if area > LARGEST_AREA {
            return Err(error!(InvalidInput, "request_size is {area}; the most is {LARGEST_AREA}"));
        }
        let slot = (size_of::<Request>() + area).next_multiple_of(ALIGNMENT);
        let chunk = Layout::from_size_align(slot * CHUNK, ALIGNMENT).expect("the size is bounded");
        Ok(Self { chunk, init, cleanup })
    }

    fn run(&self, hook: Option<RequestHook>, chunk: *mut u8) {
        for (hook, request) in hook.into_iter().cycle().zip(self.within(chunk)) {
            // SAFETY: the hook takes the caller's area of a slot.
            unsafe { hook(Handle::of(request).0) };
        }
    }

    fn within(&self, chunk: *mut u8) -> impl DoubleEndedIterator<Item = *mut Request> {
        let slot = self.chunk.size() / CHUNK;
        (0..CHUNK).map(move |index| chunk.wrapping_add(index * slot).cast())
    }
}

/// A worker's requests. It never shrinks: MPICH keeps pointers to requests that it has released.
pub struct Pool {
    free: Cell<*mut Request>,
    slots: Slots,
    chunks: RefCell<Vec<*mut u8>>,
}

impl Pool {
    pub fn new(slots: Slots) -> Self {
        Self { free: Cell::new(ptr::null_mut()), slots, chunks: RefCell::default() }
    }

    /// Room for a request, unless the pool must [grow](Pool::grow) first.
    #[inline(always)]
    pub fn take(&self) -> Option<*mut Request> {
        // SAFETY: the list holds this pool's slots, in each of which `put` has set the next.
        let next = unsafe { self.free.get().as_ref()?.next_free.get().assume_init() };
        Some(self.free.replace(next))
    }

    /// Notes that a pooled request's callback has returned.
    ///
    /// # Safety
    /// The request came from this pool.
    #[inline(always)]
    pub unsafe fn retire(&self, request: *mut Request) {
        // SAFETY: slots live as long as the pool.
        let Request { holders, .. } = unsafe { &*request };
        holders.update(|holders| holders & !OPERATION);
        if holders.get() == 0 {
            self.put(request);
        }
    }

    #[inline(always)]
    pub(super) fn put(&self, request: *mut Request) {
        // SAFETY: only this pool's slots get here, as a supplied request stays in use.
        unsafe { (*request).next_free.set(MaybeUninit::new(self.free.replace(request))) };
    }

    #[cold]
    pub fn grow(&self) {
        // SAFETY: the layout is not empty.
        let chunk = unsafe { alloc_zeroed(self.slots.chunk) };
        if chunk.is_null() {
            std::alloc::handle_alloc_error(self.slots.chunk);
        }
        self.chunks.borrow_mut().push(chunk);
        self.slots.run(self.slots.init, chunk);
        self.slots.within(chunk).rev().for_each(|request| self.put(request));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for chunk in self.chunks.take() {
            self.slots.run(self.slots.cleanup, chunk);
            // SAFETY: the chunk was allocated with this layout.
            unsafe { dealloc(chunk, self.slots.chunk) };
        }
    }
}
