//! Requests as C sees them.
//!
//! The caller's pointer is the end of a [`Record`] and the start of the caller's own room. What C needs beside the
//! record lies in its area. A request that the caller supplies has no room, and may vanish the moment its status is
//! published.

mod query;
mod unheard;

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI8};

use ucp::raw::{Entered, Record, RequestId};
use ucs::{Error, ErrorKind, Span};

pub use self::unheard::{Place, Unheard};
use crate::abi::*;
use crate::status::boundary;
use crate::worker::Worker;

/// Who still needs a pooled request: its caller, and its operation with its callback.
const CALLER: u8 = 1;
const OPERATION: u8 = 2;

/// Everything but `status` and `is_unheard` is guarded by the worker's lock.
#[repr(C)]
pub struct Request {
    status: AtomicI8,
    /// Nobody, if the caller has supplied it.
    holders: Cell<u8>,
    has_data: bool,
    has_place: bool,
    /// Whether it has failed, and its worker keeps that for a flush until the status is read.
    is_unheard: AtomicBool,
    worker: *const Worker,
    callback: Cell<Pointer>,
    user_data: Pointer,
    /// Its first byte and its length, if it moves a message or reaches remote memory.
    data: MaybeUninit<Span>,
    /// Given if it is a flush, or if flushes answer for it.
    place: MaybeUninit<Place>,
}

impl Request {
    /// A request whose operation has begun.
    #[inline(always)]
    pub fn new(
        worker: &Worker,
        is_pooled: bool,
        (callback, user_data): (Pointer, Pointer),
        (data, place): (Option<Span>, Option<Place>),
    ) -> Self {
        Self {
            status: AtomicI8::new(UCS_INPROGRESS),
            holders: Cell::new(if is_pooled { CALLER | OPERATION } else { 0 }),
            has_data: data.is_some(),
            has_place: place.is_some(),
            is_unheard: AtomicBool::new(false),
            worker,
            callback: Cell::new(callback),
            user_data,
            data: data.map_or(MaybeUninit::uninit(), MaybeUninit::new),
            place: place.map_or(MaybeUninit::uninit(), MaybeUninit::new),
        }
    }
}

/// The pointer that the caller holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub Pointer);

impl Handle {
    #[inline(always)]
    pub fn of(record: Record) -> Self {
        Self(record.end().cast())
    }

    #[inline(always)]
    pub fn record(self) -> Record {
        // SAFETY: the caller passes only requests, or room for them of the size that its context stated.
        unsafe { Record::before(self.0.cast()) }
    }

    #[inline(always)]
    fn get(&self) -> &Request {
        // SAFETY: the caller passes only requests that it still holds, and pooled ones stay mapped.
        unsafe { &*self.record().area() }
    }

    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        // SAFETY: a request is used only while its worker lives.
        unsafe { &*self.get().worker }
    }

    pub fn place(self) -> Option<Place> {
        // SAFETY: the flag is set with it.
        self.get().has_place.then(|| unsafe { self.get().place.assume_init() })
    }

    /// Leaves a failure that is about to be published to the next flush, unless the caller is sure to hear
    /// of it or has asked for it.
    pub fn leave_to_flush(self, error: &Error) {
        let Request { holders, callback, is_unheard, .. } = self.get();
        let is_told = holders.get() == 0 || !callback.get().is_null();
        if let Some(place) =
            self.place().filter(|_| !is_told && error.kind() != ErrorKind::Cancelled)
        {
            is_unheard.store(true, Relaxed);
            self.worker().unheard.borrow_mut().add(self.id(), place, error.clone());
        }
    }

    /// The id of a pooled one, under the lock. It changes when its record is recycled.
    fn id(self) -> RequestId {
        // SAFETY: the callers hold the lock, and a pool's records stay mapped.
        unsafe { self.record().request() }
    }

    /// Whether the caller can still read the status of the failure that was [left](Handle::leave_to_flush) with `id`.
    fn may_be_heard(self, id: RequestId) -> bool {
        self.id() == id
            && self.get().is_unheard.load(Relaxed)
            && self.get().holders.get() & CALLER != 0
    }

    /// Makes the status, and the envelope in its record, visible to every thread.
    ///
    /// # Safety
    /// If the request is the caller's, it must not be touched again.
    #[inline(always)]
    pub unsafe fn publish(self, status: Status) {
        // SAFETY: it is live until this store, which may be all that it is ever given.
        unsafe { AtomicI8::from_ptr(self.record().area()) }.store(status, Release);
    }

    /// Publishes `status`, and has `call` run its callback, if it has one, with the caller's data.
    ///
    /// # Safety
    /// Its operation is over, and the worker's lock is held.
    #[inline(always)]
    pub unsafe fn conclude(self, status: Status, call: impl FnOnce(Pointer, Pointer)) {
        let Request { holders, callback, user_data, .. } = self.get();
        let (is_pooled, callback, user_data) = (holders.get() != 0, callback.get(), *user_data);
        // SAFETY: only a pooled one is touched after this.
        unsafe { self.publish(status) };
        if !callback.is_null() {
            call(callback, user_data);
        }
        if is_pooled {
            self.let_go(OPERATION);
        }
    }

    /// Takes `holder` off a pooled request, and recycles that if it was the last.
    #[inline(always)]
    fn let_go(self, holder: u8) {
        let holders = &self.get().holders;
        if holders.replace(holders.get() & !holder) == holder {
            // SAFETY: it is pooled, its operation is over, and the callers hold the lock.
            unsafe { self.record().recycle() };
        }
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
        let envelope = (status != UCS_INPROGRESS).then(|| unsafe { self.record().envelope() });
        envelope.map(|(sender_tag, length)| ucp_tag_recv_info_t { sender_tag, length })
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
            self.worker().unheard.borrow_mut().hear(self);
        }
        self.peek()
    }

    /// Runs `action` under the lock, unless the operation is over.
    pub fn while_pending(&self, action: impl FnOnce(&Entered<'_>, RequestId)) {
        // The caller's own request has no worker if its operation was over at once.
        let is_pending = || self.peek() == UCS_INPROGRESS;
        if let Some(entered) = is_pending().then(|| self.worker().enter()).filter(|_| is_pending())
        {
            // SAFETY: it is pending, and the lock is held.
            action(&entered, unsafe { self.record().request() });
        }
    }

    #[inline(always)]
    fn release(self, keep_callback: bool) {
        self.worker().inner.in_haste(move |_| {
            if !keep_callback {
                self.get().callback.set(ptr::null_mut());
            }
            self.let_go(CALLER);
        });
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
        let area = request.record().area::<Request>();
        // SAFETY: the bytes are readable, and any bits are a pointer.
        if ptr::eq(unsafe { (&raw const (*area).worker).read_unaligned() }, worker) {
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
