//! Byte streams.

use std::ffi::c_uint;

use ucp::raw::Started;

use crate::abi::*;
use crate::active::{Loan, ucp_am_data_release};
use crate::call::{Counted, Older, Params, Plain, start};
use crate::datatype::{BYTES, Direction, describe, element_size};
use crate::endpoint::Endpoint;
use crate::status::{StatusPtr, boundary};
use crate::worker::Worker;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: the caller lends the buffer.
    start::<Plain>(endpoint, params, |entered, call| unsafe {
        let data = call.message(entered, endpoint.peer, &[], (buffer, count))?;
        Ok(entered.write_stream(endpoint.peer, data, call.if_pending()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nb(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    callback: Pointer,
    _flags: c_uint,
) -> StatusPtr {
    let mut older = Older::new();
    // SAFETY: the caller lends the buffer.
    unsafe {
        ucp_stream_send_nbx(endpoint, buffer, count, older.datatype(datatype).cb(callback).params())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    length: Option<Out<usize>>,
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: the caller lends the buffer.
    start::<Counted>(endpoint.worker(), params, |entered, call| unsafe {
        // A query does not describe it, so the call is not told.
        let datatype = params.datatype().unwrap_or(BYTES);
        let mut data = params.with_kind(describe(datatype, buffer, count, Direction::Receive)?);
        let unit = element_size(datatype).unwrap_or(1);
        let least = if params.has_flag(UCP_STREAM_RECV_FLAG_WAITALL) { data.len() } else { unit };
        call.check_forced(|| {
            Ok(entered.stream_holds(endpoint.peer, least.min(data.len()))
                && entered.is_at_hand(&mut data)?)
        })?;
        let started = entered.read_stream(endpoint.peer, data, least, unit, call.if_pending());
        if let (Started::Done(outcome), Some(length)) = (&started, length) {
            length.write(outcome.len);
        }
        Ok(started)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nb(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    callback: Pointer,
    length: Option<Out<usize>>,
    flags: c_uint,
) -> StatusPtr {
    let mut older = Older::new();
    let params = older.datatype(datatype).cb(callback).flags(flags).params();
    // SAFETY: the caller lends the buffer.
    unsafe { ucp_stream_recv_nbx(endpoint, buffer, count, length, params) }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: &Endpoint, length: Out<usize>) -> StatusPtr {
    boundary(|| {
        let (worker, entered) = (endpoint.worker(), endpoint.worker().enter());
        let Some(bytes) = entered.take_from_stream(endpoint.peer)? else {
            return Ok(StatusPtr::DONE);
        };
        length.write(bytes.len());
        Ok(StatusPtr(worker.loans.borrow_mut().lend(Loan::Bytes(bytes, 0)).0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(endpoint: &Endpoint, data: Pointer) {
    ucp_am_data_release(endpoint.worker(), data);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    ready: *mut ucp_stream_poll_ep_t,
    most: usize,
    _flags: c_uint,
) -> isize {
    boundary(|| {
        let (entered, endpoints) = (worker.enter(), worker.endpoints.borrow());
        let readable = endpoints.made().filter(|endpoint| entered.is_readable(endpoint.peer));
        let mut count = 0;
        for endpoint in readable.take(most) {
            let (ep, user_data) = (endpoint.handle(), endpoint.user_data.get());
            let entry = ucp_stream_poll_ep_t { ep, user_data, flags: 0, reserved: [0; _] };
            // SAFETY: the caller passes room for `most` entries.
            unsafe { ready.offset(count).write(entry) };
            count += 1;
        }
        Ok(count)
    })
}
