//! Tagged messages.

use std::ffi::c_int;

use ucp::raw::{Match, Message, Probed, Started};

use crate::abi::*;
use crate::call::{Older, Params, Plain, Tagged, start, start_in_haste};
use crate::datatype::Direction;
use crate::endpoint::Endpoint;
use crate::status::{StatusPtr, boundary};
use crate::worker::Worker;

/// `ucp_tag_message_h`.
type Claimed = (Probed, Message);

/// # Safety
/// The buffer stays valid and unchanged until the send completes.
#[inline(always)]
unsafe fn send<const SYNCHRONOUS: bool>(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    tag: u64,
    params: Params<'_>,
) -> StatusPtr {
    start_in_haste::<Plain>(
        endpoint,
        params,
        #[inline(always)]
        move |entered, call| {
            // SAFETY: passed on to the caller.
            unsafe {
                call.check_forced(|| Ok(!SYNCHRONOUS))?;
                let data = call.message(entered, endpoint.peer, &[], (buffer, count))?;
                Ok(entered.send(endpoint.peer, tag, data, SYNCHRONOUS, call.if_pending()))
            }
        },
    )
}

/// Defines the current form of a send and the older one. In each, the caller lends the buffer.
macro_rules! forms {
    ($synchronous:literal, $nbx:ident, $nb:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nbx(
            endpoint: &Endpoint,
            buffer: Pointer,
            count: usize,
            tag: u64,
            params: Params<'_>,
        ) -> StatusPtr {
            // SAFETY: the buffer is lent until the request completes.
            unsafe { send::<$synchronous>(endpoint, buffer, count, tag, params) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nb(
            endpoint: &Endpoint,
            buffer: Pointer,
            count: usize,
            datatype: u64,
            tag: u64,
            callback: Pointer,
        ) -> StatusPtr {
            let mut older = Older::new();
            let params = older.datatype(datatype).cb(callback).params();
            // SAFETY: the buffer is lent until the request completes.
            unsafe { $nbx(endpoint, buffer, count, tag, params) }
        }
    };
}

forms!(false, ucp_tag_send_nbx, ucp_tag_send_nb);
forms!(true, ucp_tag_send_sync_nbx, ucp_tag_send_sync_nb);

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbr(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    request: Pointer,
) -> Status {
    let mut older = Older::new();
    let params = older.datatype(datatype).request(request).params();
    // SAFETY: the caller lends the buffer and the request.
    unsafe { ucp_tag_send_nbx(endpoint, buffer, count, tag, params) }
        .status()
        .unwrap_or(UCS_INPROGRESS)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params<'_>,
) -> StatusPtr {
    start_in_haste::<Tagged>(
        worker,
        params,
        #[inline(always)]
        move |entered, call| {
            // SAFETY: the caller lends the buffer.
            unsafe {
                let (wanted, mut data) = (
                    Match { tag, mask, peer: None },
                    call.data(entered, buffer, count, Direction::Receive)?,
                );
                call.check_forced(|| {
                    Ok(entered.has_arrived(wanted) && entered.is_at_hand(&mut data)?)
                })?;
                Ok(match entered.receive(wanted, data, call.if_pending()) {
                    // MPICH hangs if a receive from any source calls back before it has returned.
                    Started::Done(outcome) if mask != !0 && params.calls_back_at_once() => {
                        call.defer(entered, outcome)
                    }
                    started => started,
                })
            }
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nb(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    callback: Pointer,
) -> StatusPtr {
    let mut older = Older::new();
    let params = older.datatype(datatype).cb(callback).set(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).params();
    // SAFETY: the caller lends the buffer.
    unsafe { ucp_tag_recv_nbx(worker, buffer, count, tag, mask, params) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    request: Pointer,
) -> Status {
    let mut older = Older::new();
    let params =
        older.datatype(datatype).request(request).set(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).params();
    // SAFETY: the caller lends the buffer and the request.
    unsafe { ucp_tag_recv_nbx(worker, buffer, count, tag, mask, params) }.status().unwrap_or(UCS_OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: Out<ucp_tag_recv_info_t>,
) -> Pointer {
    boundary(|| {
        let (entered, wanted) = (worker.enter(), Match { tag, mask, peer: None });
        // A message that stays in the queue cannot be received by its handle, so any will do.
        let found = match remove {
            0 => entered.probe(wanted).map(|probed| (probed, std::ptr::dangling_mut())),
            _ => entered.claim(wanted).map(|it| (it.0, Box::<Claimed>::into_raw(Box::new(it)))),
        };
        let Some((probed, message)) = found else { return Ok(Pointer::default()) };
        info.write(ucp_tag_recv_info_t { sender_tag: probed.tag, length: probed.len });
        Ok(message.cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    claimed: *mut Claimed,
    params: Params<'_>,
) -> StatusPtr {
    start::<Tagged>(worker, params, |entered, call| {
        if claimed.is_null() || claimed == std::ptr::dangling_mut() {
            return Err(ucs::error!(
                InvalidInput,
                "the message did not come from a removing probe"
            ));
        }
        // SAFETY: the caller lends the buffer, and gives up the message unless this fails first.
        unsafe {
            let mut data = call.data(entered, buffer, count, Direction::Receive)?;
            call.check_forced(|| {
                Ok((*claimed).1.bytes().is_some() && entered.is_at_hand(&mut data)?)
            })?;
            let (probed, message) = *Box::from_raw(claimed);
            Ok(entered.receive_message(Some(probed), message, data, call.if_pending()))
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: &Worker,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    claimed: *mut Claimed,
    callback: Pointer,
) -> StatusPtr {
    let mut older = Older::new();
    let params = older.datatype(datatype).cb(callback).set(UCP_OP_ATTR_FLAG_NO_IMM_CMPL).params();
    // SAFETY: the contracts are the same.
    unsafe { ucp_tag_msg_recv_nbx(worker, buffer, count, claimed, params) }
}
