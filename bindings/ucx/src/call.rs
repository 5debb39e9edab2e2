//! What every operation shares: its parameters, and the way from [`Started`] to what C expects.
//!
//! An operation that is over at once returns its status and takes no request. One that is not gets a
//! request whose callback runs in later progress. With `NO_IMM_CMPL` the first kind gets a request
//! too, and its callback runs inside the call.
//!
//! Each short operation first tries its [common case](Params::common). That runs outside a [`boundary`],
//! which would cost a fifth of its time: it only moves numbers and bytes, and has no failure to report.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, transmute};
use std::ptr;

use ucp::raw::{Completion, Data, Entered, Outcome, RequestId, Started};
use ucs::{MemoryKind, Result, Span, error};

use crate::abi::*;
use crate::datatype::{BYTES, Direction, describe, element_size};
use crate::request::{Handle, Request, ucp_request_check_status};
use crate::status::{Returned, StatusPtr, boundary, report};
use crate::worker::Worker;

/// A caller's `ucp_request_param_t`, of which only the fields in its mask may be read.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Params<'a>(*const ucp_request_param_t, PhantomData<&'a ()>);

macro_rules! fields {
    ($($field:ident: $type:ty = $bit:ident;)+) => {$(
        #[inline(always)]
        pub fn $field(self) -> Option<$type> {
            // SAFETY: the mask says that the field exists and is set.
            self.has($bit).then(|| unsafe { (*self.0).$field })
        }
    )+};
}

impl Params<'_> {
    /// # Safety
    /// The pointer is a caller's, and stays valid during the call.
    pub unsafe fn at(params: *const ucp_request_param_t) -> Self {
        Self(params, PhantomData)
    }

    #[inline(always)]
    fn has(self, bits: u32) -> bool {
        // SAFETY: every version of the structure starts with its mask.
        unsafe { (*self.0).op_attr_mask & bits != 0 }
    }

    fields! {
        request: Pointer = UCP_OP_ATTR_FIELD_REQUEST;
        cb: Pointer = UCP_OP_ATTR_FIELD_CALLBACK;
        user_data: Pointer = UCP_OP_ATTR_FIELD_USER_DATA;
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE;
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS;
        reply_buffer: Pointer = UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        recv_info: Pointer = UCP_OP_ATTR_FIELD_RECV_INFO;
    }

    #[inline(always)]
    pub fn has_flag(self, flag: u32) -> bool {
        self.flags().is_some_and(|flags| flags & flag != 0)
    }

    /// Whether an operation that is over at once would have its callback run inside the call.
    #[inline(always)]
    pub fn calls_back_at_once(self) -> bool {
        self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && self.cb().is_some()
    }

    /// The worker's lock and the buffer, in the common case: contiguous host memory, none of the
    /// `unusual` flags, and a worker that this thread has to itself.
    #[inline(always)]
    pub fn common<'w>(
        self,
        worker: &'w Worker,
        (buffer, count): (Pointer, usize),
        unusual: u32,
    ) -> Option<(Entered<'w>, Span)> {
        let len = element_size(self.datatype().unwrap_or(BYTES))?.checked_mul(count)?;
        if self.has(unusual | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return None;
        }
        let span = Span::new(buffer, len);
        let is_stated = || self.memory_type() == Some(UCS_MEMORY_TYPE_HOST);
        if worker.device.is_some() && !is_stated() && !worker.is_host(span) {
            return None;
        }
        Some((worker.inner.enter_biased()?, span))
    }

    /// The answer for a common case that is over. A caller may look at its own request instead.
    #[inline(always)]
    pub fn done(self) -> StatusPtr {
        if let Some(end) = self.request() {
            // SAFETY: the room is the caller's, and of the size that its context stated.
            unsafe {
                Request::publish(Handle(end).request(), UCS_OK, Info { sender_tag: 0, length: 0 })
            };
        }
        StatusPtr::DONE
    }

    /// The operation's data.
    ///
    /// # Safety
    /// `buffer` holds `count` elements of the datatype.
    #[inline(always)]
    pub unsafe fn data(self, buffer: Pointer, count: usize, direction: Direction) -> Result<Data> {
        // SAFETY: passed on to the caller.
        let data = unsafe { describe(self.datatype().unwrap_or(BYTES), buffer, count, direction) }?;
        if !self.has(UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Ok(data);
        }
        if self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(cannot_force());
        }
        let is_host = self.memory_type() == Some(UCS_MEMORY_TYPE_HOST);
        Ok(if is_host { data.with_kind(MemoryKind::Host) } else { data })
    }
}

#[cold]
fn cannot_force() -> ucs::Error {
    error!(Unsupported, "UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL is not supported")
}

/// The parameters that the arguments of an older call amount to.
pub struct Older(MaybeUninit<ucp_request_param_t>);

macro_rules! setters {
    ($($field:ident: $type:ty = $bit:ident;)+) => {$(
        #[inline(always)]
        pub fn $field(&mut self, value: $type) -> &mut Self {
            // SAFETY: the field is written, not read.
            unsafe { (&raw mut (*self.0.as_mut_ptr()).$field).write(value) };
            self.set($bit)
        }
    )+};
}

impl Older {
    #[inline(always)]
    pub fn new() -> Self {
        let mut older = Self(MaybeUninit::uninit());
        // SAFETY: the field is written, not read.
        unsafe { (&raw mut (*older.0.as_mut_ptr()).op_attr_mask).write(0) };
        older
    }

    /// Adds bits to the mask.
    #[inline(always)]
    pub fn set(&mut self, bits: u32) -> &mut Self {
        // SAFETY: the mask is initialised.
        unsafe { (*self.0.as_mut_ptr()).op_attr_mask |= bits };
        self
    }

    // An older callback lacks the last argument, which is passed in a register that it ignores.
    setters! {
        request: Pointer = UCP_OP_ATTR_FIELD_REQUEST;
        cb: Pointer = UCP_OP_ATTR_FIELD_CALLBACK;
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE;
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS;
    }

    #[inline(always)]
    pub fn params(&self) -> Params<'_> {
        Params(self.0.as_ptr(), PhantomData)
    }
}

/// What an operation reports beside its status, which fixes the type of its callback.
pub trait Report {
    /// # Safety
    /// `callback` has the type that goes with this report.
    unsafe fn call(callback: Pointer, request: Handle, status: Status, info: &Info, user: Pointer);

    /// Tells a caller that gets no request.
    ///
    /// # Safety
    /// `to` is the caller's `recv_info`.
    #[inline(always)]
    unsafe fn store(_to: Pointer, _info: Info) {}
}

type Info = ucp_tag_recv_info_t;

/// Reports nothing more: a send, a one-sided operation, a flush or a close.
pub struct Plain;
/// Reports a tag and a length.
pub struct Tagged;
/// Reports a length: a receive from a stream, or of an active message's data.
pub struct Counted;

impl Report for Plain {
    #[inline(always)]
    unsafe fn call(callback: Pointer, request: Handle, status: Status, _: &Info, user: Pointer) {
        type Callback = unsafe extern "C" fn(Handle, Status, Pointer);
        // SAFETY: passed on to the caller.
        unsafe { transmute::<Pointer, Callback>(callback)(request, status, user) }
    }
}

impl Report for Tagged {
    #[inline(always)]
    unsafe fn call(callback: Pointer, request: Handle, status: Status, info: &Info, user: Pointer) {
        type Callback = unsafe extern "C" fn(Handle, Status, *mut Info, Pointer);
        // SAFETY: passed on to the caller. An older callback may write, so it gets a copy.
        unsafe { transmute::<Pointer, Callback>(callback)(request, status, &mut { *info }, user) }
    }

    #[inline(always)]
    unsafe fn store(to: Pointer, info: Info) {
        // SAFETY: passed on to the caller.
        unsafe { to.cast::<Info>().write(info) }
    }
}

impl Report for Counted {
    #[inline(always)]
    unsafe fn call(callback: Pointer, request: Handle, status: Status, info: &Info, user: Pointer) {
        type Callback = unsafe extern "C" fn(Handle, Status, usize, Pointer);
        // SAFETY: passed on to the caller.
        unsafe { transmute::<Pointer, Callback>(callback)(request, status, info.length, user) }
    }

    #[inline(always)]
    unsafe fn store(to: Pointer, info: Info) {
        // SAFETY: passed on to the caller.
        unsafe { to.cast::<usize>().write(info.length) }
    }
}

/// One operation on its way in. It makes a request only if asked.
pub struct Call<'a, R> {
    worker: &'a Worker,
    params: Params<'a>,
    request: Cell<*mut Request>,
    report: PhantomData<R>,
}

impl<'a, R: Report> Call<'a, R> {
    #[inline(always)]
    pub fn new(worker: &'a Worker, params: Params<'a>) -> Self {
        Self { worker, params, request: Cell::default(), report: PhantomData }
    }

    /// The answer for an operation that has made its request, which has not completed.
    #[inline(always)]
    pub fn pending(&self, id: RequestId) -> StatusPtr {
        // SAFETY: the request is live.
        unsafe { (*self.request.get()).id.set(Some(id)) };
        self.handle()
    }

    /// Makes the request, and what completes it.
    #[inline(always)]
    pub fn completion(&self) -> Completion {
        loop {
            match self.try_completion() {
                Some(completion) => return completion,
                None => self.worker.pool.grow(),
            }
        }
    }

    /// As [`Call::completion`], unless the pool would have to grow.
    #[inline(always)]
    pub fn try_completion(&self) -> Option<Completion> {
        let Self { worker, params, .. } = *self;
        let supplied = params.request().map(|end| Handle(end).request());
        let (callback, user_data) = (params.cb(), params.user_data());
        let (callback, user_data) = (callback.unwrap_or_default(), user_data.unwrap_or_default());
        let request = supplied.or_else(|| worker.pool.take())?;
        // SAFETY: the room is the pool's, or the caller's of the size that its context stated.
        unsafe { request.write(Request::new(worker, supplied.is_none(), callback, user_data)) };
        self.request.set(request);
        // SAFETY: the request has just been made for an `R`, and stays until it completes.
        Some(unsafe { Completion::new(complete::<R>, request.cast()) })
    }

    /// What an operation of the engine takes.
    #[inline(always)]
    pub fn if_pending(&self) -> impl FnOnce() -> Option<Completion> {
        #[inline(always)]
        || Some(self.completion())
    }

    /// Turns an operation that is over into one that completes in later progress.
    #[inline(always)]
    pub fn defer(&self, entered: &Entered<'_>, outcome: Outcome) -> Started {
        Started::Pending(entered.defer(outcome, self.completion()))
    }

    #[inline(always)]
    fn handle(&self) -> StatusPtr {
        StatusPtr(Handle::of(self.request.get()).0)
    }

    /// Reports an outcome for which the caller gets no request. MPI_Recv looks only at its own.
    #[inline(always)]
    fn over(&self, outcome: Outcome) -> StatusPtr {
        let (status, info) = split(outcome);
        // SAFETY: both pointers are the caller's, to room of the right size.
        unsafe {
            if let Some(end) = self.params.request() {
                let request = Handle(end).request();
                request.write(Request::new(self.worker, false, ptr::null_mut(), ptr::null_mut()));
                Request::publish(request, status, info);
            }
            if let Some(to) = self.params.recv_info() {
                R::store(to, info);
            }
        }
        StatusPtr::failed(status)
    }
}

#[inline(always)]
fn split(Outcome { result, tag, len, .. }: Outcome) -> (Status, Info) {
    (result.map_or_else(report, |()| UCS_OK), Info { sender_tag: tag, length: len })
}

/// # Safety
/// `request` was made by a [`Call`] with this report, and the worker's lock is held.
unsafe fn complete<R: Report>(request: *mut (), outcome: Outcome) {
    /// Apart, so that a success saves no registers for the call that reports an error.
    #[cold]
    #[inline(never)]
    unsafe fn failed<R: Report>(request: *mut Request, outcome: Outcome) {
        let (status, info) = split(outcome);
        // SAFETY: passed on to the caller.
        unsafe { conclude::<R>(request, status, info) }
    }

    let (request, Outcome { tag, len, .. }) = (request.cast::<Request>(), &outcome);
    // SAFETY: passed on to the caller.
    unsafe {
        if (*(*request).worker).is_closing.get() {
        } else if outcome.result.is_ok() {
            conclude::<R>(request, UCS_OK, Info { sender_tag: *tag, length: *len })
        } else {
            failed::<R>(request, outcome)
        }
    }
}

/// # Safety
/// As for [`complete`].
#[inline(always)]
unsafe fn conclude<R: Report>(request: *mut Request, status: Status, info: Info) {
    // SAFETY: the request is live until it is published, and a pooled one until it is retired.
    unsafe {
        let (Request { is_pooled, user_data, .. }, callback) =
            (&*request, (*request).callback.get());
        let (is_pooled, user_data) = (*is_pooled, *user_data);
        Request::publish(request, status, info);
        if !callback.is_null() {
            R::call(callback, Handle::of(request), status, &info, user_data);
        }
        if is_pooled {
            (*(*request).worker).pool.retire(request);
        }
    }
}

/// Starts an operation under the worker's lock. An error from `operation` is one of its arguments.
#[inline(always)]
pub fn start<R: Report>(
    worker: &Worker,
    params: Params<'_>,
    operation: impl FnOnce(&Entered<'_>, &Call<'_, R>) -> Result<Started>,
) -> StatusPtr {
    boundary(
        #[inline(always)]
        || {
            let entered = worker.enter();
            let call = Call::new(worker, params);
            Ok(match operation(&entered, &call) {
                Ok(Started::Pending(id)) => call.pending(id),
                Ok(Started::Done(outcome)) if params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
                    // SAFETY: the request was just made, and the lock is held.
                    unsafe { call.completion().run(outcome) };
                    call.handle()
                }
                Ok(Started::Done(outcome)) => call.over(outcome),
                Err(error) => call.over(Err(error).into()),
            })
        },
    )
}

/// Keeps the general case of an operation from weighing on the common one's registers and stack.
#[inline(never)]
pub fn apart(general: impl FnOnce() -> StatusPtr) -> StatusPtr {
    general()
}

/// Runs an operation to its end, progressing the worker.
pub fn block(worker: &Worker, operation: impl FnOnce(Params<'_>) -> StatusPtr) -> Status {
    let mut room = MaybeUninit::<Request>::uninit();
    let request = Handle::of(room.as_mut_ptr());
    if let Some(status) = operation(Older::new().request(request.0).params()).status() {
        return status;
    }
    loop {
        match ucp_request_check_status(request) {
            // Not even a panic may end the wait: the request lives in this frame.
            UCS_INPROGRESS => _ = crate::worker::ucp_worker_progress(worker),
            status => return status,
        }
    }
}

/// Starts an operation whose end only a flush tells.
#[inline(always)]
pub fn implicit(operation: impl FnOnce() -> Result<Started>) -> Status {
    boundary(|| match operation()? {
        Started::Done(outcome) => outcome.result.map(|()| UCS_OK),
        Started::Pending(_) => Ok(UCS_INPROGRESS),
    })
}
