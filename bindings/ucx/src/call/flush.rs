//! Flushes, of which an endpoint's close is one. Each adds the [unheard](crate::request::Unheard) failures before it.

use std::ffi::c_uint;

use ucp::raw::{EndpointId, Entered, Outcome, Record, Started};
use ucs::Result;

use super::{Call, Info, Older, Params, Plain, Report, block, conclude, start};
use crate::abi::*;
use crate::endpoint::Endpoint;
use crate::request::{Handle, Place};
use crate::status::StatusPtr;
use crate::worker::{Stage, Worker};

/// Reports what [`Plain`] does, for a flush.
pub struct Flushed;

impl Report for Flushed {
    const SILENT_FROM: Stage = Plain::SILENT_FROM;
    const COMPLETE: unsafe fn(Record) = complete_flush;

    unsafe fn call(callback: Pointer, request: Handle, status: Status, info: &Info, user: Pointer) {
        // SAFETY: passed on to the caller.
        unsafe { Plain::call(callback, request, status, info, user) }
    }
}

/// # Safety
/// `record` is a flush's, and is being notified.
unsafe fn complete_flush(record: Record) {
    // SAFETY: passed on to the caller.
    let (flush, mut outcome) = (Handle::of(record), unsafe { record.take_outcome() });
    flush.place().into_iter().for_each(|place| add_unheard(flush.worker(), place, &mut outcome));
    // SAFETY: as above.
    unsafe { conclude::<Flushed>(record, outcome) }
}

fn add_unheard(worker: &Worker, flush: Place, outcome: &mut Outcome) {
    if let (Some(error), Ok(())) = (worker.unheard.borrow_mut().take(flush), &outcome.result) {
        outcome.result = Err(error);
    }
}

/// Fails a forced flush of `peer`, or of all peers, that would have to wait.
pub fn check_forced(
    entered: &Entered<'_>,
    call: &Call<'_, Flushed>,
    peer: Option<EndpointId>,
) -> Result<()> {
    call.check_forced(|| Ok(entered.is_flushed(peer) && !entered.has_completions_due()))
}

/// Runs `begin`, which starts a flush of `peer` or of all peers.
pub fn flush(
    worker: &Worker,
    call: &mut Call<'_, Flushed>,
    peer: Option<EndpointId>,
    begin: impl FnOnce(&Call<'_, Flushed>) -> Started,
) -> Started {
    let place = worker.unheard.borrow_mut().place_flush(peer);
    call.place = Some(place);
    match begin(call) {
        Started::Done(mut outcome) => {
            add_unheard(worker, place, &mut outcome);
            Started::Done(outcome)
        }
        pending => pending,
    }
}

fn start_flush(worker: &Worker, peer: Option<EndpointId>, params: Params<'_>) -> StatusPtr {
    start(worker, params, |entered, call| {
        check_forced(entered, call, peer)?;
        Ok(flush(worker, call, peer, |call| entered.flush(peer, call.if_pending())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, params: Params<'_>) -> StatusPtr {
    start_flush(endpoint.worker(), Some(endpoint.peer), params)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(endpoint: &Endpoint, _flags: c_uint, callback: Pointer) -> StatusPtr {
    ucp_ep_flush_nbx(endpoint, Older::new().cb(callback).params())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(endpoint: &Endpoint) -> Status {
    block(endpoint.worker(), |params| ucp_ep_flush_nbx(endpoint, params))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nbx(worker: &Worker, params: Params<'_>) -> StatusPtr {
    start_flush(worker, None, params)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(worker: &Worker, _flags: c_uint, callback: Pointer) -> StatusPtr {
    ucp_worker_flush_nbx(worker, Older::new().cb(callback).params())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &Worker) -> Status {
    block(worker, |params| ucp_worker_flush_nbx(worker, params))
}
