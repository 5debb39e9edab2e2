//! What every operation shares: its parameters, and the way from [`Started`] to what C expects.
//!
//! An operation that is over at once returns its status and takes no request. One that is not gets a
//! request whose callback runs in later progress. With `NO_IMM_CMPL` the first kind gets a request
//! too, and its callback runs inside the call. With `FORCE_IMM_CMPL` the second kind does not happen.
//!
//! Each short operation first tries its [common case](Params::common). That runs outside a [`boundary`],
//! which would cost a fifth of its time: it only moves numbers and bytes, and has no failure to report.

pub mod flush;
mod params;

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::{MaybeUninit, transmute};
use std::ptr;

use ucp::raw::{Completion, Data, Entered, Outcome, PeerId, RequestId, Started};
use ucs::{Error, ErrorKind, Result};

pub use self::params::{Older, Params};
use crate::abi::*;
use crate::datatype::Direction;
use crate::endpoint::Endpoint;
use crate::request::{About, Handle, Place, Request, ucp_request_check_status};
use crate::status::{Returned, StatusPtr, account_for, boundary, must_wait, report};
use crate::worker::{Stage, Worker};

/// What an operation reports beside its status, which fixes the type of its callback.
pub trait Report: Sized {
    /// From when on a worker that is being destroyed does not call back.
    const SILENT_FROM: Stage = Stage::Closing;

    /// What completes its request.
    const COMPLETE: unsafe fn(*mut (), Outcome) = complete::<Self>;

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

/// Reports nothing more: a send or a one-sided operation.
pub struct Plain;
/// Reports a tag and a length.
pub struct Tagged;
/// Reports a length: a receive from a stream, or of an active message's data.
pub struct Counted;

impl Report for Plain {
    const SILENT_FROM: Stage = Stage::Closed;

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
    about: Cell<About>,
    report: PhantomData<R>,
}

impl<'a, R: Report> Call<'a, R> {
    #[inline(always)]
    pub fn new(worker: &'a Worker, params: Params<'a>) -> Self {
        Self {
            worker,
            params,
            request: Cell::default(),
            about: Cell::default(),
            report: PhantomData,
        }
    }

    /// As [`Params::data`], which a query of the request then describes.
    ///
    /// # Safety
    /// `buffer` holds `count` elements of the datatype.
    #[inline(always)]
    pub unsafe fn data(&self, buffer: Pointer, count: usize, direction: Direction) -> Result<Data> {
        // SAFETY: passed on to the caller.
        let data = unsafe { self.params.data(buffer, count, direction) }?;
        self.about.update(|about| About { data: Some(data.extent()), ..about });
        Ok(data)
    }

    /// The data of a message to `peer` with this `header`.
    ///
    /// # Safety
    /// `buffer` holds `count` elements of the datatype.
    #[inline(always)]
    pub unsafe fn message(
        &self,
        entered: &Entered<'_>,
        peer: PeerId,
        header: &[u8],
        (buffer, count): (Pointer, usize),
    ) -> Result<Data> {
        // SAFETY: passed on to the caller.
        unsafe {
            let data = self.data(buffer, count, Direction::Send)?;
            if !self.params.is_forced() {
                return Ok(data);
            }
            entered.ready_to_send(peer, header, data)?.ok_or_else(must_wait)
        }
    }

    #[inline(always)]
    fn set_place(&self, place: Place) {
        self.about.update(|about| About { place: Some(place), ..about });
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
                Some(completion) => {
                    // SAFETY: the request has just been made.
                    unsafe { (*self.request.get()).set_about(self.about.get()) };
                    return completion;
                }
                None => self.worker.pool.grow(),
            }
        }
    }

    /// As [`Call::completion`], for a short receive, unless the pool would have to grow.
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
        Some(unsafe { Completion::new(R::COMPLETE, request.cast()) })
    }

    /// What an operation of the engine takes. A forced one gets no request.
    #[inline(always)]
    pub fn if_pending(&self) -> impl FnOnce() -> Option<Completion> {
        #[inline(always)]
        || (!self.params.is_forced()).then(|| self.completion())
    }

    /// Turns an operation that is over into one that completes in later progress, unless it is forced.
    #[inline(always)]
    pub fn defer(&self, entered: &Entered<'_>, outcome: Outcome) -> Started {
        if self.params.is_forced() {
            return Started::Done(outcome);
        }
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
    // As in UCX, a truncated receive reports the length that was sent. Open MPI passes it on.
    let truncated = result.as_ref().err().filter(|error| error.kind() == ErrorKind::Truncated);
    let length = truncated.and_then(Error::number).map_or(len, |sent| sent as usize);
    (result.map_or_else(report, |()| UCS_OK), Info { sender_tag: tag, length })
}

/// # Safety
/// `request` was made by a [`Call`] with this report, and the worker's lock is held.
unsafe fn complete<R: Report>(request: *mut (), outcome: Outcome) {
    /// Apart, so that a success saves no registers for the call that reports an error.
    #[cold]
    #[inline(never)]
    unsafe fn failed<R: Report>(request: *mut Request, outcome: Outcome) {
        // SAFETY: passed on to the caller.
        unsafe {
            if let Err(error) = &outcome.result {
                let worker = &*(*request).worker;
                (*request).leave_to_flush(worker, error);
                if worker.stage.get() != Stage::Open {
                    // A caller that destroys its worker has given the operation up, and needs no log.
                    account_for(error);
                }
            }
            let (status, info) = split(outcome);
            conclude::<R>(request, status, info)
        }
    }

    let request = request.cast::<Request>();
    // SAFETY: passed on to the caller.
    unsafe {
        if (*(*request).worker).stage.get() >= R::SILENT_FROM {
        } else if outcome.result.is_ok() {
            conclude::<R>(request, UCS_OK, Info { sender_tag: outcome.tag, length: outcome.len })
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

/// As [`start`], for an operation towards `endpoint`, whose flushes answer for it.
#[inline(always)]
pub fn start_on(
    endpoint: &Endpoint,
    params: Params<'_>,
    operation: impl FnOnce(&Entered<'_>, &Call<'_, Plain>) -> Result<Started>,
) -> StatusPtr {
    let (worker, peer) = (endpoint.worker(), endpoint.peer);
    start(
        worker,
        params,
        #[inline(always)]
        |entered, call| {
            call.set_place(worker.unheard.borrow().place_operation(peer));
            match operation(entered, call)? {
                Started::Pending(id) if params.is_forced() => match entered.withdraw(peer, id) {
                    true => Err(must_wait()),
                    false => Ok(Ok(()).into()),
                },
                started => Ok(started),
            }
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
