//! Requests as C sees them, and each worker's pool of them.
//!
//! The caller's pointer is the end of a [`Request`] and the start of the caller's own area. A pooled
//! request never moves, and its area is initialised once and then left alone. A request that the
//! caller supplies has no area, and may vanish the moment its status is published.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicI8;
use std::sync::atomic::Ordering::{Acquire, Release};

use ucp::raw::RequestId;
use ucs::{Result, error};

use crate::abi::*;
use crate::status::{boundary, ucs_status_string};
use crate::worker::Worker;

/// How many slots are made at a time.
const CHUNK: usize = 64;
/// Slots start on cache lines, which also aligns the caller's area for anything.
const ALIGNMENT: usize = 64;

/// Everything but `status` and what it publishes is guarded by the worker's lock.
pub struct Request {
    status: AtomicI8,
    /// Whether it belongs to the pool, and not to the caller.
    pub is_pooled: bool,
    /// Whether its operation or its callback still needs it.
    in_use: Cell<bool>,
    /// Whether the caller has given it up.
    released: Cell<bool>,
    pub id: Cell<Option<RequestId>>,
    pub worker: *const Worker,
    pub callback: Cell<Pointer>,
    pub user_data: Pointer,
    /// Set before `status` is published.
    info: Cell<MaybeUninit<ucp_tag_recv_info_t>>,
    next_free: Cell<MaybeUninit<*mut Request>>,
}

impl Request {
    /// A request whose operation has begun.
    #[inline(always)]
    pub fn new(worker: &Worker, is_pooled: bool, callback: Pointer, user_data: Pointer) -> Self {
        Self {
            status: AtomicI8::new(UCS_INPROGRESS),
            is_pooled,
            in_use: Cell::new(true),
            released: Cell::new(false),
            id: Cell::new(None),
            worker,
            callback: Cell::new(callback),
            user_data,
            info: Cell::new(MaybeUninit::uninit()),
            next_free: Cell::new(MaybeUninit::uninit()),
        }
    }

    /// Makes the outcome visible to every thread.
    ///
    /// # Safety
    /// The request is live. If it is the caller's, it must not be touched again.
    #[inline(always)]
    pub unsafe fn publish(request: *const Self, status: Status, info: ucp_tag_recv_info_t) {
        // SAFETY: it is live until the second store.
        unsafe {
            (*request).info.set(MaybeUninit::new(info));
            (*request).status.store(status, Release);
        }
    }
}

/// The pointer that the caller holds.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(pub Pointer);

impl Handle {
    #[inline(always)]
    pub fn of(request: *mut Request) -> Self {
        Self(request.wrapping_add(1).cast())
    }

    #[inline(always)]
    pub fn request(self) -> *mut Request {
        self.0.cast::<Request>().wrapping_sub(1)
    }

    #[inline(always)]
    fn get(&self) -> &Request {
        // SAFETY: the caller passes only requests that it still holds, and pooled ones stay mapped.
        unsafe { &*self.request() }
    }

    #[inline(always)]
    fn worker(&self) -> &Worker {
        // SAFETY: a request is used only while its worker lives.
        unsafe { &*self.get().worker }
    }

    /// The status, with what was received once there is one.
    #[inline(always)]
    fn outcome(&self, report: impl FnOnce(ucp_tag_recv_info_t)) -> Status {
        let status = self.get().status.load(Acquire);
        if status != UCS_INPROGRESS {
            // SAFETY: it was set before the status.
            report(unsafe { self.get().info.get().assume_init() });
        }
        status
    }

    /// Runs `action` under the lock, unless the operation is over.
    pub fn while_pending(&self, action: impl FnOnce(&ucp::raw::Entered<'_>, RequestId)) {
        // The caller's own request has no worker if its operation was over at once.
        let is_pending = || self.get().status.load(Acquire) == UCS_INPROGRESS;
        if let Some(entered) = is_pending().then(|| self.worker().enter())
            && let Some(id) = self.get().id.get().filter(|_| is_pending())
        {
            action(&entered, id);
        }
    }

    #[inline(always)]
    fn release(self, keep_callback: bool) {
        match self.worker().inner.enter_biased() {
            Some(_entered) => self.give_up(keep_callback),
            None => self.release_shared(keep_callback),
        }
    }

    #[inline(never)]
    fn release_shared(self, keep_callback: bool) {
        let _entered = self.worker().enter();
        self.give_up(keep_callback);
    }

    #[inline(always)]
    fn give_up(self, keep_callback: bool) {
        let request = self.get();
        if !keep_callback {
            request.callback.set(ptr::null_mut());
        }
        if !request.released.replace(true) && !request.in_use.get() {
            self.worker().pool.put(self.request());
        }
    }
}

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
        let Request { in_use, released, .. } = unsafe { &*request };
        in_use.set(false);
        if released.get() {
            self.put(request);
        }
    }

    #[inline(always)]
    fn put(&self, request: *mut Request) {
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

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Handle) {
    request.release(false);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Handle) {
    request.release(true);
}

/// To cancel a send to its own rank, MPICH 5.0 passes a pointer to an unrelated block of its heap.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: &Worker, request: Handle) {
    boundary(|| {
        // SAFETY: the bytes are readable, and any bits are a pointer.
        if ptr::eq(unsafe { (&raw const (*request.request()).worker).read_unaligned() }, worker) {
            request.while_pending(|entered, id| entered.cancel(id));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_check_status(request: Handle) -> Status {
    request.outcome(|_| {})
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Handle) -> c_int {
    (request.outcome(|_| {}) != UCS_INPROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Handle, to: Option<Out<ucp_tag_recv_info_t>>) -> Status {
    request.outcome(|info| _ = to.map(|to| to.write(info)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(request: Handle, to: Out<ucp_tag_recv_info_t>) -> Status {
    request.outcome(|info| _ = to.write(info))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Handle, length: Out<usize>) -> Status {
    request.outcome(|info| _ = length.write(info.length))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Handle, attr: Masked<ucp_request_attr_t>) -> Status {
    let status = request.outcome(|_| {});
    answer!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, status);
    answer!(attr.mem_type, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, UCS_MEMORY_TYPE_UNKNOWN);
    let Some(to) = given!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) else {
        return UCS_OK;
    };
    let Some(room) = given!(attr.debug_string_size, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE) else {
        return UCS_ERR_INVALID_PARAM;
    };
    // SAFETY: a status's text is a C string, and the caller passes `room` bytes.
    unsafe { store_text(CStr::from_ptr(ucs_status_string(status)).to_bytes(), to, room) };
    UCS_OK
}
