//! What every operation shares: its parameters, and the way from [`Started`] to what C expects.
//!
//! An operation that is over at once returns its status and takes no request. One that is not gets a
//! request whose callback runs in later progress. With `NO_IMM_CMPL` the first kind gets a request
//! too, and its callback runs inside the call. With `FORCE_IMM_CMPL` the second kind does not happen.

pub mod flush;
mod params;

use std::marker::PhantomData;
use std::mem::{MaybeUninit, transmute};

use ucp::raw::{Completion, Data, EndpointId, Entered, Outcome, Record, Records, Started};
use ucs::{Error, ErrorKind, Result, Span};

pub use self::params::{Older, Params};
use crate::abi::*;
use crate::datatype::{BYTES, Direction, contiguous, describe};
use crate::endpoint::Endpoint;
use crate::request::{Handle, Place, Request, ucp_request_check_status};
use crate::status::{Returned, StatusPtr, account_for, boundary, must_wait, report};
use crate::worker::{Stage, Worker};

/// What an operation reports beside its status, which fixes the type of its callback.
pub trait Report: Sized {
    /// From when on a worker that is being destroyed does not call back.
    const SILENT_FROM: Stage = Stage::Closing;

    /// The parameters that are rare enough with it to put a hasty call off.
    const RARE: u32 = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

    /// What completes its request.
    const COMPLETE: unsafe fn(Record) = complete::<Self>;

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
    const RARE: u32 = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;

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
    records: Records<'a>,
    is_hasty: bool,
    params: Params<'a>,
    data: Option<Span>,
    /// The endpoint whose flushes answer for it, or its own place if it is a flush.
    endpoint: Option<&'a Endpoint>,
    place: Option<Place>,
    report: PhantomData<R>,
}

impl<'a, R: Report> Call<'a, R> {
    #[inline(always)]
    fn has(&self, flag: u32) -> bool {
        !(self.is_hasty && R::RARE & flag != 0) && self.params.has(flag)
    }

    /// Whether the operation must be over at once, or not happen.
    #[inline(always)]
    pub fn is_forced(&self) -> bool {
        self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
    }

    /// Fails a [forced](Call::is_forced) operation unless it `is_ready` to be over at once.
    #[inline(always)]
    pub fn check_forced(&self, is_ready: impl FnOnce() -> Result<bool>) -> Result<()> {
        if self.is_forced() && !is_ready()? { Err(must_wait()) } else { Ok(()) }
    }

    /// The operation's data, which a query of the request then describes.
    ///
    /// # Safety
    /// `buffer` holds `count` elements of the datatype.
    #[inline(always)]
    pub unsafe fn data(
        &mut self,
        entered: &Entered<'_>,
        buffer: Pointer,
        count: usize,
        direction: Direction,
    ) -> Result<Data> {
        let datatype = self.params.datatype().unwrap_or(BYTES);
        let data = if self.is_hasty {
            let Some(data) = contiguous(datatype, buffer, count) else {
                _ = entered.put_off();
                return Ok(Data::empty());
            };
            data
        } else {
            // SAFETY: passed on to the caller.
            unsafe { describe(datatype, buffer, count, direction) }?
        };
        self.data = Some(data.extent());
        Ok(self.params.with_kind(data))
    }

    /// The data of a message to `peer` with this `header`.
    ///
    /// # Safety
    /// `buffer` holds `count` elements of the datatype.
    #[inline(always)]
    pub unsafe fn message(
        &mut self,
        entered: &Entered<'_>,
        peer: EndpointId,
        header: &[u8],
        (buffer, count): (Pointer, usize),
    ) -> Result<Data> {
        // SAFETY: passed on to the caller.
        unsafe {
            let data = self.data(entered, buffer, count, Direction::Send)?;
            if !self.is_forced() {
                return Ok(data);
            }
            entered.ready_to_send(peer, header, data)?.ok_or_else(must_wait)
        }
    }

    /// Makes the request, and what completes it.
    #[inline(always)]
    fn completion(&self) -> (Handle, Completion) {
        let Self { worker, params, .. } = *self;
        let supplied = params.request().map(|end| Handle(end).record());
        let told = (params.cb().unwrap_or_default(), params.user_data().unwrap_or_default());
        let place =
            self.place.or(self.endpoint.map(|it| worker.unheard.borrow().place_operation(it.peer)));
        // SAFETY: the room is the pool's, or the caller's of the size that its context stated, which stays until
        // the request completes. That is made for an `R`.
        unsafe {
            let record = supplied.inspect(|it| it.supply()).unwrap_or_else(|| self.records.take());
            record.area::<Request>().write(Request::new(
                worker,
                supplied.is_none(),
                told,
                (self.data, place),
            ));
            (Handle::of(record), Completion::in_record(record, R::COMPLETE))
        }
    }

    /// What an operation of the engine takes. A forced one gets no request.
    #[inline(always)]
    pub fn if_pending(&self) -> impl FnOnce() -> Option<Completion> {
        let call = Self { ..*self };
        #[inline(always)]
        move || (!call.is_forced()).then(|| call.completion().1)
    }

    /// Turns an operation that is over into one that completes in later progress, unless it is forced.
    #[inline(always)]
    pub fn defer(&self, entered: &Entered<'_>, outcome: Outcome) -> Started {
        if self.is_forced() {
            return Started::Done(outcome);
        }
        Started::Pending(entered.defer(outcome, self.completion().1))
    }

    /// Reports an outcome for which the caller gets no request, unless it insists. MPI_Recv looks only at its own.
    #[inline(always)]
    fn over(&self, outcome: Outcome) -> StatusPtr {
        if self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            let (request, completion) = self.completion();
            // SAFETY: the request was just made, and the lock is held.
            unsafe { completion.run(outcome) };
            return StatusPtr(request.0);
        }
        self.tell(outcome)
    }

    #[inline(always)]
    fn tell(&self, outcome: Outcome) -> StatusPtr {
        let (status, info) = split(outcome);
        // SAFETY: both pointers are the caller's, to room of the right size.
        unsafe {
            if let Some(request) = self.params.request().map(Handle) {
                if status != UCS_OK || info.length > 0 {
                    let made =
                        Request::new(self.worker, false, Default::default(), (self.data, None));
                    request.record().area::<Request>().write(made);
                }
                request.record().set_envelope(info.sender_tag, info.length);
                request.publish(status);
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
/// `record` was made by a [`Call`] with this report, and is being notified.
unsafe fn complete<R: Report>(record: Record) {
    // SAFETY: passed on to the caller.
    unsafe { conclude::<R>(record, record.take_outcome()) }
}

/// # Safety
/// As for [`complete`].
#[inline(always)]
unsafe fn conclude<R: Report>(record: Record, Outcome { result, tag, len, .. }: Outcome) {
    /// Apart, so that a success saves no registers for the call that reports an error.
    #[cold]
    #[inline(never)]
    unsafe fn failed<R: Report>(request: Handle, error: Error, tag: u64, len: usize) {
        if request.worker().stage.get() >= R::SILENT_FROM {
            return;
        }
        request.leave_to_flush(&error);
        if request.worker().stage.get() != Stage::Open {
            // A caller that destroys its worker has given the operation up, and needs no log.
            account_for(&error);
        }
        let (status, info) = split(Outcome { result: Err(error), tag, len, source: 0 });
        // SAFETY: passed on to the caller.
        unsafe {
            request.record().set_envelope(info.sender_tag, info.length);
            request
                .conclude(status, |callback, user| R::call(callback, request, status, &info, user));
        }
    }

    let (request, info) = (Handle::of(record), Info { sender_tag: tag, length: len });
    // SAFETY: passed on to the caller.
    unsafe {
        match result {
            Ok(()) if request.worker().stage.get() >= R::SILENT_FROM => {}
            Ok(()) => request
                .conclude(UCS_OK, |callback, user| R::call(callback, request, UCS_OK, &info, user)),
            Err(error) => failed::<R>(request, error, tag, len),
        }
    }
}

/// Starts an operation under the worker's lock. An error from `operation` is one of its arguments.
#[inline(always)]
pub fn start<R: Report>(
    origin: impl Origin,
    params: Params<'_>,
    operation: impl for<'b> FnOnce(&'b Entered<'b>, &mut Call<'b, R>) -> Result<Started>,
) -> StatusPtr {
    boundary(|| Ok(run(origin.parts(), &origin.parts().0.enter(), params, operation)))
}

/// As [`start`], for an operation that can be tried [in haste](ucp::Worker::in_haste).
#[inline(always)]
pub fn start_in_haste<'a, R: Report>(
    origin: impl Origin + 'a,
    params: Params<'a>,
    operation: impl for<'b> Fn(&'b Entered<'b>, &mut Call<'b, R>) -> Result<Started> + Copy,
) -> StatusPtr {
    boundary(
        #[inline(always)]
        move || {
            Ok(origin.parts().0.inner.in_haste(
                #[inline(always)]
                move |entered| {
                    run(
                        origin.parts(),
                        entered,
                        params,
                        #[inline(always)]
                        |entered, call| operation(entered, call),
                    )
                },
            ))
        },
    )
}

/// The handle that an operation is started on. If that is an endpoint, its flushes answer for the operation.
pub trait Origin: Copy {
    fn parts(&self) -> (&Worker, Option<&Endpoint>);
}

impl Origin for &Worker {
    #[inline(always)]
    fn parts(&self) -> (&Worker, Option<&Endpoint>) {
        (self, None)
    }
}

impl Origin for &Endpoint {
    #[inline(always)]
    fn parts(&self) -> (&Worker, Option<&Endpoint>) {
        (self.worker(), Some(self))
    }
}

#[inline(always)]
fn run<R: Report>(
    (worker, endpoint): (&Worker, Option<&Endpoint>),
    entered: &Entered<'_>,
    params: Params<'_>,
    operation: impl for<'b> FnOnce(&'b Entered<'b>, &mut Call<'b, R>) -> Result<Started>,
) -> StatusPtr {
    let mut call = Call {
        worker,
        records: entered.records(),
        is_hasty: entered.is_hasty(),
        params,
        data: None,
        endpoint,
        place: None,
        report: PhantomData,
    };
    let started = match entered.is_hasty() && params.has(R::RARE) {
        true => Ok(entered.put_off()),
        false => operation(entered, &mut call),
    };
    if entered.is_put_off() {
        return StatusPtr::failed(UCS_OK);
    }
    match (started, endpoint) {
        (Ok(Started::Pending(id)), Some(endpoint)) if call.is_forced() => {
            match entered.withdraw(endpoint.peer, id) {
                true => call.tell(Err(must_wait()).into()),
                false => call.over(Ok(()).into()),
            }
        }
        (Ok(Started::Pending(id)), _) => StatusPtr(Handle::of(id.record()).0),
        (Ok(Started::Done(outcome)), _) => call.over(outcome),
        (Err(error), _) => call.tell(Err(error).into()),
    }
}

/// Runs an operation to its end, progressing the worker.
pub fn block(worker: &Worker, operation: impl FnOnce(Params<'_>) -> StatusPtr) -> Status {
    let mut room = MaybeUninit::<[u128; Record::SIZE / size_of::<u128>()]>::uninit();
    let request = Handle(room.as_mut_ptr().wrapping_add(1).cast());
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
