//! `ucc_coll_req_h`. It can be posted again once it is over.

use std::cell::Cell;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Poll;

use ucg::collective::{self, Blocks, Call, Caller, Completion, Kind};
use ucs::{Result, error};

use crate::abi::*;
use crate::arguments;
use crate::open_mpi::OpenMpi;
use crate::status::{boundary, caught};
use crate::team::Team;

#[repr(C)]
struct Request {
    /// The caller polls it. Once it shows an end, the request may be gone.
    status: AtomicI32,
    caller: Caller,
    /// The caller keeps it until the last post.
    team: *const collective::Team,
    open_mpi: Option<&'static OpenMpi>,
    callback: Option<ucc_coll_callback_t>,
    call: Call,
}

thread_local! {
    /// The last one that this thread has finalised. The allocator would take a tenth of a short
    /// call.
    static SPARE: Cell<Option<Box<Request>>> = const { Cell::new(None) };
}

impl Request {
    #[cold]
    fn blank() -> Box<Self> {
        let call = Call::new(Kind::Barrier, Blocks::NONE, Blocks::NONE);
        Box::new(Self {
            status: UCC_OK.into(),
            caller: Caller::Waits,
            team: std::ptr::null(),
            open_mpi: None,
            callback: None,
            call,
        })
    }
}

/// A request that has been posted.
struct Posted(*const Request);

// SAFETY: the caller accepts that any thread which progresses the context ends it.
unsafe impl Send for Posted {}

impl Posted {
    #[inline(always)]
    fn end(&self, status: Status) {
        // SAFETY: the caller keeps the request until it sees the status. The callback is the
        // caller's.
        unsafe {
            let callback = (*self.0).callback;
            (*self.0).status.store(status, Release);
            if let Some(ucc_coll_callback_t { cb: Some(callback), data }) = callback {
                callback(data, status);
            }
        }
    }

    /// The status for its result.
    #[inline(always)]
    fn judge(&self, result: Result<()>) -> Status {
        boundary(|| {
            // SAFETY: the caller keeps the request until it sees the status.
            result.inspect_err(|cause| _ = unsafe { (*self.0).open_mpi }.map(|it| it.abort(cause)))
        })
    }

    fn completion(self) -> Completion {
        Box::new(move |result| self.end(self.judge(result)))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_init(
    args: Masked<ucc_coll_args_t>,
    request: Out<Box<Request>>,
    team: &Team,
) -> Status {
    boundary(|| {
        let flags = given!(args.flags, UCC_COLL_ARGS_FIELD_FLAGS).unwrap_or(0);
        // Open MPI gives a callback with its non-blocking calls, and this hint with the others.
        let callback = given!(args.cb, UCC_COLL_ARGS_FIELD_CB);
        let inner = team.serving(callback.is_none())?;
        if args.with(UCC_COLL_ARGS_FIELD_ACTIVE_SET).is_some() {
            return Err(error!(Unsupported, "an active set is not supported"));
        }
        let mut new = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(Request::blank);
        // SAFETY: the arguments are the caller's.
        unsafe { arguments::read(args.address(), flags, inner, &mut new.call) }?;
        team.check(&new.call)?;
        new.caller = if flags & UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY != 0 {
            Caller::Waits
        } else {
            Caller::GoesOn
        };
        (new.status, new.team) = (UCC_OPERATION_INITIALIZED.into(), inner);
        (new.open_mpi, new.callback) = (team.open_mpi(), callback);
        request.write(new);
        Ok(())
    })
}

/// A failure that shows at once is returned, and the callback is not run.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_post(request: *const Request) -> Status {
    // SAFETY: the caller keeps the request, and the call's memory, until it has ended. That takes
    // the team's lock, so nothing here touches the request afterwards.
    unsafe {
        if (*request).status.load(Acquire) == UCC_INPROGRESS {
            return still_pending();
        }
        (*request).status.store(UCC_INPROGRESS, Relaxed);
        let (team, call, posted) = (&*(*request).team, &(*request).call, Posted(request));
        let start = || team.start(call, (*request).caller, || Posted(request).completion());
        let Poll::Ready(result) = caught(start).unwrap_or_else(|bug| Poll::Ready(Err(bug))) else {
            return UCC_OK;
        };
        let status = posted.judge(result);
        match status {
            UCC_OK => posted.end(status),
            _ => (*request).status.store(status, Release),
        }
        status
    }
}

#[cold]
fn still_pending() -> Status {
    boundary(|| Err(error!(InvalidInput, "the collective is still in progress")))
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_init_and_post(
    args: Masked<ucc_coll_args_t>,
    request: Out<Box<Request>>,
    team: &Team,
) -> Status {
    match ucc_collective_init(args, request, team) {
        // SAFETY: it has just been made.
        UCC_OK => unsafe { ucc_collective_post(request.as_ptr().cast::<*const Request>().read()) },
        failure => failure,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_finalize(request: *mut Request) -> Status {
    // SAFETY: the caller gives it up, and the library has no hold on one that is not in progress.
    unsafe {
        if (*request).status.load(Acquire) == UCC_INPROGRESS {
            return still_pending();
        }
        let request = Box::from_raw(request);
        _ = SPARE.try_with(|spare| spare.set(Some(request)));
    }
    UCC_OK
}
