//! What UCX lacks, as `include/ucr.h` declares and describes it.

use std::ffi::c_uint;
use std::time::{Duration, Instant};

use ucp::raw::{Atomic, AtomicOp, Gate, Match, Remote, Width};
use ucs::{Result, error};

use crate::abi::*;
use crate::atomic::operation;
use crate::call::{Params, Plain, Tagged, start};
use crate::datatype::{Direction, memory_kind};
use crate::endpoint::Endpoint;
use crate::memory::{Key, usable};
use crate::request::Handle;
use crate::status::{StatusPtr, boundary};
use crate::worker::Worker;

/// # Safety
/// `stream` is a live CUDA stream.
unsafe fn gate(worker: &Worker, stream: Pointer) -> Result<Gate> {
    // SAFETY: passed on to the caller.
    unsafe { worker.inner.context().gate(uct::Stream(stream.expose_provenance())) }
}

/// # Safety
/// The buffer is lent until the request completes.
unsafe fn send_behind(
    gate: Result<Gate>,
    endpoint: &Endpoint,
    (buffer, count): (Pointer, usize),
    tag: u64,
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: passed on to the caller.
    start::<Plain>(endpoint, params, |entered, call| unsafe {
        call.check_forced(|| Ok(false))?;
        let data = call.data(entered, buffer, count, Direction::Send)?.behind(gate?);
        Ok(entered.send(endpoint.peer, tag, data, false, call.if_pending()))
    })
}

/// # Safety
/// The buffer is lent until the request completes.
unsafe fn receive_behind(
    gate: Result<Gate>,
    worker: &Worker,
    (buffer, count): (Pointer, usize),
    (tag, mask): (u64, u64),
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: passed on to the caller.
    start::<Tagged>(worker, params, |entered, call| unsafe {
        call.check_forced(|| Ok(false))?;
        let data = call.data(entered, buffer, count, Direction::Receive)?.behind(gate?);
        Ok(entered.receive(Match { tag, mask, peer: None }, data, call.if_pending()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucr_tag_send_on_stream(
    endpoint: &Endpoint,
    buffer: *const u8,
    count: usize,
    tag: u64,
    stream: Pointer,
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: the caller passes a stream, and lends the buffer.
    boundary(|| unsafe {
        let gate = gate(endpoint.worker(), stream);
        Ok(send_behind(gate, endpoint, (buffer.cast_mut().cast(), count), tag, params))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucr_tag_recv_on_stream(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    tag: u64,
    mask: u64,
    stream: Pointer,
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: the caller passes a stream, and lends the buffer.
    boundary(|| unsafe {
        Ok(receive_behind(gate(worker, stream), worker, (buffer, count), (tag, mask), params))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucr_tag_exchange_on_stream(
    worker: &Worker,
    transfers: *mut ucr_transfer_t,
    count: usize,
    stream: Pointer,
) -> Status {
    // SAFETY: the caller passes a stream and `count` transfers, and lends their buffers.
    boundary(|| unsafe {
        let gate = gate(worker, stream)?;
        for transfer in (0..count).map(|index| transfers.add(index)) {
            let ucr_transfer_t { ep, buffer, count, tag, param, .. } = *transfer;
            let (gate, data, params) = (Ok(gate.clone()), (buffer, count), Params::at(param));
            (*transfer).request = match ep.cast::<Endpoint>().as_ref() {
                Some(endpoint) => send_behind(gate, endpoint, data, tag, params).0,
                None => receive_behind(gate, worker, data, (tag, (*transfer).tag_mask), params).0,
            };
        }
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucr_put_signal_nbx(
    endpoint: &Endpoint,
    buffer: *const u8,
    count: usize,
    address: u64,
    key: Option<&Key>,
    signal: &ucr_signal_t,
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: the caller passes a key in the signal, and lends the buffer.
    start::<Plain>(endpoint, params, |entered, call| unsafe {
        call.check_forced(|| Ok(false))?;
        let op = operation(signal.op)?;
        if op == AtomicOp::CompareSwap {
            return Err(error!(InvalidInput, "a signal cannot compare and swap"));
        }
        let atomic = Atomic { op, width: Width::U64, operand: signal.value, compare: 0 };
        let signal_key = usable(signal.rkey.cast::<Key>().as_ref())?;
        let data = call.data(entered, buffer.cast_mut().cast(), count, Direction::Send)?;
        let put = (usable(key)?, Remote::At(address), data);
        let signal = (signal_key, signal.remote_addr, atomic);
        Ok(entered.put_with_signal(endpoint.peer, put, signal, call.if_pending()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucr_request_set_timeout(request: Handle, seconds: f64) -> Status {
    boundary(|| {
        let wait = Duration::try_from_secs_f64(seconds).ok();
        let deadline = wait.and_then(|wait| Instant::now().checked_add(wait));
        let invalid = || error!(InvalidInput, "{seconds} is not a number of seconds to wait");
        let deadline = deadline.ok_or_else(invalid)?;
        // The caller may pass on whatever an operation returned.
        if StatusPtr(request.0).status().is_none() {
            request.while_pending(|entered, id| entered.set_deadline(id, deadline));
        }
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucr_ep_query_path(
    endpoint: &Endpoint,
    size: usize,
    from: c_uint,
    to: c_uint,
    answer: Out<ucr_path_t>,
) -> Status {
    boundary(|| {
        let (from, to) = (memory_kind(from)?, memory_kind(to)?);
        let path = endpoint.worker().enter().path(endpoint.peer, size, from, to)?;
        answer.write(ucr_path_t {
            protocol: entity_name(path.protocol.name()),
            transport: entity_name(path.transport),
            estimated_time: path.estimate * 1e-9,
            connected: path.connected.into(),
        });
        Ok(UCS_OK)
    })
}
