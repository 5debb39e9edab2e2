//! Requests as C sees them.
//!
//! The caller's pointer is the end of a [`Request`] and the start of the caller's own area. A pooled
//! request never moves, and its area is initialised once and then left alone. A request that the
//! caller supplies has no area, and may vanish the moment its status is published.

mod pool;
mod query;
mod unheard;

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI8};

use ucp::raw::RequestId;
use ucs::{Error, ErrorKind, Span};

pub use self::pool::{Pool, Slots};
pub use self::unheard::{Place, Unheard};
use crate::abi::*;
use crate::status::boundary;
use crate::worker::Worker;

/// Slots start on cache lines, which also aligns the caller's area for anything.
const ALIGNMENT: usize = 64;

/// Who still needs a pooled request: its caller, and its operation with its callback.
const CALLER: u8 = 1;
const OPERATION: u8 = 2;

/// What is known of any operation but a short receive, which has no time to note it.
#[derive(Clone, Copy, Default)]
pub struct About {
    /// Its first byte and its length, if it moves a message or reaches remote memory.
    pub data: Option<Span>,
    /// Given if it is a flush, or if flushes answer for it.
    pub place: Option<Place>,
}

/// Everything but `status`, what it publishes and `is_unheard` is guarded by the worker's lock.
#[repr(C)]
pub struct Request {
    /// It has a cache line to itself, which a short receive never touches.
    about: Cell<MaybeUninit<About>>,
    _rest_of_line: MaybeUninit<[u8; ALIGNMENT - size_of::<About>()]>,
    status: AtomicI8,
    holders: Cell<u8>,
    has_about: Cell<bool>,
    /// Whether it has failed, and its worker keeps that for a flush until the status is read.
    is_unheard: AtomicBool,
    /// Whether it belongs to the pool, and not to the caller.
    pub is_pooled: bool,
    pub id: Cell<Option<RequestId>>,
    pub worker: *const Worker,
    pub callback: Cell<Pointer>,
    pub user_data: Pointer,
    /// Set before `status` is published.
    info: Cell<MaybeUninit<ucp_tag_recv_info_t>>,
    next_free: Cell<MaybeUninit<*mut Request>>,
}

const _: () = assert!(size_of::<Request>().is_multiple_of(ALIGNMENT));

impl Request {
    /// A request whose operation has begun.
    #[inline(always)]
    pub fn new(worker: &Worker, is_pooled: bool, callback: Pointer, user_data: Pointer) -> Self {
        Self {
            about: Cell::new(MaybeUninit::uninit()),
            _rest_of_line: MaybeUninit::uninit(),
            status: AtomicI8::new(UCS_INPROGRESS),
            holders: Cell::new(CALLER | OPERATION),
            has_about: Cell::new(false),
            is_unheard: AtomicBool::new(false),
            is_pooled,
            id: Cell::new(None),
            worker,
            callback: Cell::new(callback),
            user_data,
            info: Cell::new(MaybeUninit::uninit()),
            next_free: Cell::new(MaybeUninit::uninit()),
        }
    }

    #[inline(always)]
    pub fn set_about(&self, about: About) {
        self.about.set(MaybeUninit::new(about));
        self.has_about.set(true);
    }

    pub fn about(&self) -> Option<About> {
        // SAFETY: the flag is set with it.
        self.has_about.get().then(|| unsafe { self.about.get().assume_init() })
    }

    /// Leaves a failure that is about to be published to the next flush, unless the caller is sure to hear
    /// of it or has asked for it.
    pub fn leave_to_flush(&self, worker: &Worker, error: &Error) {
        let is_told = !self.is_pooled || !self.callback.get().is_null();
        if let Some(place) = self.about().and_then(|about| about.place)
            && !is_told
            && error.kind() != ErrorKind::Cancelled
        {
            self.is_unheard.store(true, Relaxed);
            // SAFETY: it is pooled.
            unsafe { worker.unheard.borrow_mut().add(self, place, error.clone()) };
        }
    }

    /// Whether the caller can still read the status of the failure that was [left](Request::leave_to_flush).
    pub fn may_be_heard(&self) -> bool {
        self.is_unheard.load(Relaxed) && self.holders.get() & CALLER != 0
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

    /// The status, for a look that the caller does not get.
    #[inline(always)]
    fn peek(&self) -> Status {
        self.get().status.load(Acquire)
    }

    /// The status, for the caller.
    #[inline(always)]
    fn status(self) -> Status {
        let status = self.peek();
        if status < UCS_OK { self.hear() } else { status }
    }

    /// What was received, if the `status` that was just read says that the operation is over.
    #[inline(always)]
    fn info(&self, status: Status) -> Option<ucp_tag_recv_info_t> {
        // SAFETY: it was set before the status.
        (status != UCS_INPROGRESS).then(|| unsafe { self.get().info.get().assume_init() })
    }

    /// The status, with what was received once there is one.
    #[inline(always)]
    fn outcome(self, report: impl FnOnce(ucp_tag_recv_info_t)) -> Status {
        let status = self.status();
        if let Some(info) = self.info(status) {
            report(info);
        }
        status
    }

    /// Gives the status of a request that has failed. It cannot unwind, so its callers need no frame.
    #[cold]
    #[inline(never)]
    extern "C" fn hear(self) -> Status {
        if self.get().is_unheard.swap(false, Relaxed) {
            let _entered = self.worker().enter();
            self.worker().unheard.borrow_mut().hear(self.request());
        }
        self.peek()
    }

    /// Runs `action` under the lock, unless the operation is over.
    pub fn while_pending(&self, action: impl FnOnce(&ucp::raw::Entered<'_>, RequestId)) {
        // The caller's own request has no worker if its operation was over at once.
        let is_pending = || self.peek() == UCS_INPROGRESS;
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
        if request.holders.get() == CALLER {
            request.holders.set(0);
            return self.worker().pool.put(self.request());
        }
        request.holders.update(|holders| holders & !CALLER);
        if !keep_callback {
            request.callback.set(ptr::null_mut());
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
    request.status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Handle) -> c_int {
    (request.peek() != UCS_INPROGRESS).into()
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
