//! Active messages, in the new interface and the old, and the data that their handlers keep.

use std::ffi::c_uint;
use std::sync::Arc;
use std::{ptr, slice};

use rustc_hash::FxHashMap;
use ucp::raw::{ActiveFlags, ActiveMessage, EndpointId, Handle, Message, Payload, Started};
use ucs::{Result, Span, error};

use crate::abi::*;
use crate::call::{Counted, Older, Params, Plain, start, start_in_haste};
use crate::datatype::Direction;
use crate::endpoint::Endpoint;
use crate::status::{StatusPtr, boundary, report, required};
use crate::worker::{Owner, Worker};

/// Something that the caller holds by a pointer until it hands that back.
pub enum Loan {
    /// Data, which starts at an offset that aligns it.
    Bytes(Vec<u8>, usize),
    /// Data that is still the sender's.
    Offered(Message),
}

/// A worker's loans by pointer, each with a number that tells it from later ones at that address.
#[derive(Default)]
pub struct Loans {
    open: FxHashMap<Pointer, (usize, Loan)>,
    count: usize,
}

impl Loans {
    /// The caller's pointer, and the loan's number.
    pub fn lend(&mut self, mut loan: Loan) -> (Pointer, usize) {
        self.count += 1;
        let pointer = match &mut loan {
            Loan::Bytes(bytes, offset) => {
                // Even empty data needs an address of its own.
                bytes.reserve(usize::from(bytes.len() == *offset));
                bytes.as_mut_ptr().wrapping_add(*offset).cast()
            }
            // Nothing reads through it, and no allocation is at an odd address.
            Loan::Offered(_) => ptr::without_provenance_mut(2 * self.count + 1),
        };
        self.open.insert(pointer, (self.count, loan));
        (pointer, self.count)
    }

    fn take(&mut self, pointer: Pointer) -> Result<Loan> {
        let unknown =
            || error!(InvalidInput, "the data at {pointer:p} is not held from this worker");
        self.open.remove(&pointer).map(|(_, loan)| loan).ok_or_else(unknown)
    }

    fn is_offered(&self, pointer: Pointer) -> bool {
        matches!(self.open.get(&pointer), Some((_, Loan::Offered(_))))
    }

    fn is_open(&self, pointer: Pointer, number: usize) -> bool {
        self.open.get(&pointer).is_some_and(|(open, _)| *open == number)
    }
}

/// Moves `bytes` to a multiple of `alignment` if they are not at one, and gives their offset.
#[inline(always)]
fn align(bytes: Vec<u8>, alignment: usize) -> Result<(Vec<u8>, usize)> {
    if bytes.as_ptr().addr() & (alignment - 1) == 0 {
        return Ok((bytes, 0));
    }
    let mut aligned = Vec::new();
    ucs::make_room(&mut aligned, bytes.len() + alignment)?;
    let offset = aligned.as_ptr().addr().wrapping_neg() & (alignment - 1);
    aligned.resize(offset, 0);
    aligned.extend_from_slice(&bytes);
    Ok((aligned, offset))
}

/// A handler in the shape of the new interface, less its argument.
trait Receiver:
    Fn(Span, Pointer, usize, &ucp_am_recv_param_t) -> Status + Send + Sync + 'static
{
}
impl<T: Fn(Span, Pointer, usize, &ucp_am_recv_param_t) -> Status + Send + Sync + 'static> Receiver
    for T
{
}

/// A caller's handler.
struct Callback<R> {
    owner: Owner,
    persistent: bool,
    receiver: R,
}

impl<R> Callback<R> {
    #[inline(always)]
    fn param(&self, peer: EndpointId, flags: ActiveFlags) -> ucp_am_recv_param_t {
        if flags.contains(ActiveFlags::REPLY)
            && let Ok(reply_ep) = Endpoint::for_reply(self.owner.get(), peer).map_err(report)
        {
            return ucp_am_recv_param_t { recv_attr: UCP_AM_RECV_ATTR_FIELD_REPLY_EP, reply_ep };
        }
        ucp_am_recv_param_t { recv_attr: 0, reply_ep: ptr::null_mut() }
    }
}

impl<R: Receiver> Handle for Callback<R> {
    fn take(&self, message: ActiveMessage) {
        let (worker, mut param) = (self.owner.get(), self.param(message.peer, message.flags));
        let (len, loan, flag) = match message.payload {
            Payload::Offered(offer) => {
                (offer.len(), Loan::Offered(offer), UCP_AM_RECV_ATTR_FLAG_RNDV)
            }
            Payload::Here(bytes) => {
                let len = bytes.len();
                let Ok((mut bytes, offset)) = align(bytes, worker.alignment).map_err(report) else {
                    return;
                };
                if !self.persistent {
                    let data = bytes[offset..].as_mut_ptr().cast();
                    (self.receiver)(message.header[..].into(), data, len, &param);
                    return;
                }
                (len, Loan::Bytes(bytes, offset), UCP_AM_RECV_ATTR_FLAG_DATA)
            }
        };
        param.recv_attr |= flag;
        let (data, number) = worker.loans.borrow_mut().lend(loan);
        let answer = (self.receiver)(message.header[..].into(), data, len, &param);
        if answer != UCS_INPROGRESS && worker.loans.borrow().is_open(data, number) {
            let loan = worker.loans.borrow_mut().take(data);
            match loan {
                Ok(Loan::Offered(offer)) if answer == UCS_OK => worker.enter().discard(offer),
                Ok(Loan::Offered(offer)) => worker.enter().reject_with(offer, Some(answer.into())),
                _ => {}
            }
        }
    }

    fn borrows(&self) -> bool {
        !self.persistent && self.owner.get().alignment == 1
    }

    fn borrow(&self, peer: EndpointId, flags: ActiveFlags, header: Span, data: Span) {
        (self.receiver)(header, data.address.cast(), data.len, &self.param(peer, flags));
    }
}

fn set_handler(worker: &Worker, id: u16, flags: u32, whole: bool, receiver: Option<impl Receiver>) {
    let (owner, persistent) = (Owner::new(worker), flags & UCP_AM_FLAG_PERSISTENT_DATA != 0);
    let handler = receiver.map(|receiver| Arc::new(Callback { owner, persistent, receiver }) as _);
    worker.enter().set_handler(id, handler, whole);
}

#[inline(always)]
fn checked_id(id: c_uint) -> Result<u16> {
    id.try_into().map_err(
        #[cold]
        move |_| error!(InvalidInput, "active message id {id} is above {}", u16::MAX),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    params: Masked<ucp_am_handler_param_t>,
) -> Status {
    boundary(|| {
        let id = checked_id(required(given!(params.id, UCP_AM_HANDLER_PARAM_FIELD_ID), "id")?)?;
        let handler = required(given!(params.cb, UCP_AM_HANDLER_PARAM_FIELD_CB), "cb")?;
        let flags = given!(params.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        let arg = Argument(given!(params.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default());
        let receiver = handler.map(|handler| {
            move |header: Span, data, len, param: &ucp_am_recv_param_t| {
                // SAFETY: the caller set this handler, and everything lives until it returns.
                unsafe { handler(arg.get(), header.address, header.len, data, len, param) }
            }
        });
        set_handler(worker, id, flags, false, receiver);
        Ok(UCS_OK)
    })
}

/// An older handler cannot ask for data, so it always gets the whole message.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    handler: Option<OldAmHandler>,
    arg: Pointer,
    flags: u32,
) -> Status {
    let arg = Argument(arg);
    let receiver = handler.map(|handler| {
        move |_: Span, data, len, param: &ucp_am_recv_param_t| {
            let may_keep = param.recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA != 0;
            let flags = if may_keep { UCP_CB_PARAM_FLAG_DATA } else { 0 };
            // SAFETY: the caller set this handler, and everything lives until it returns.
            unsafe { handler(arg.get(), data, len, param.reply_ep, flags) }
        }
    });
    boundary(|| {
        set_handler(worker, id, flags, true, receiver);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    buffer: Pointer,
    count: usize,
    params: Params<'_>,
) -> StatusPtr {
    let mut flags = ActiveFlags::empty();
    flags.set(ActiveFlags::REPLY, params.has_flag(UCP_AM_SEND_FLAG_REPLY));
    flags.set(ActiveFlags::WHOLE, params.has_flag(UCP_AM_SEND_FLAG_EAGER));
    flags.set(ActiveFlags::RENDEZVOUS, params.has_flag(UCP_AM_SEND_FLAG_RNDV));
    // SAFETY: the caller passes the header, and lends the buffer.
    unsafe {
        let header = if header_len > 0 { slice::from_raw_parts(header, header_len) } else { &[] };
        start_in_haste::<Plain>(
            endpoint,
            params,
            #[inline(always)]
            move |entered, call| {
                let id = checked_id(id)?;
                call.check_forced(|| Ok(!flags.contains(ActiveFlags::RENDEZVOUS)))?;
                let data = call.message(entered, endpoint.peer, header, (buffer, count))?;
                Ok(entered.send_active(endpoint.peer, id, flags, header, data, call.if_pending()))
            },
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nb(
    endpoint: &Endpoint,
    id: u16,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    callback: Pointer,
    flags: c_uint,
) -> StatusPtr {
    let mut older = Older::new();
    let flags = flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER;
    let params = older.datatype(datatype).cb(callback).flags(flags).params();
    // SAFETY: the caller lends the buffer.
    unsafe { ucp_am_send_nbx(endpoint, id.into(), ptr::null(), 0, buffer, count, params) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    descriptor: Pointer,
    buffer: Pointer,
    count: usize,
    params: Params<'_>,
) -> StatusPtr {
    // SAFETY: the caller lends the buffer.
    start::<Counted>(worker, params, |entered, call| unsafe {
        // The descriptor is ours even if the call fails, unless it is only too early.
        let data = call.data(entered, buffer, count, Direction::Receive);
        let mut data = data.inspect_err(|_| ucp_am_data_release(worker, descriptor))?;
        call.check_forced(|| {
            let is_offered = worker.loans.borrow().is_offered(descriptor);
            Ok(!is_offered && entered.is_at_hand(&mut data).unwrap_or(true))
        })?;
        let loan = worker.loans.borrow_mut().take(descriptor)?;
        Ok(match loan {
            Loan::Bytes(mut bytes, offset) => {
                bytes.drain(..offset);
                entered.receive_bytes(bytes, data, call.if_pending())
            }
            // MPICH needs a request here, and fills it in for the callback after this returns.
            Loan::Offered(offer) => {
                match entered.receive_message(None, offer, data, call.if_pending()) {
                    Started::Done(outcome) => call.defer(entered, outcome),
                    pending => pending,
                }
            }
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_am_data_release(worker: &Worker, data: Pointer) {
    boundary(|| {
        let entered = worker.enter();
        let loan = worker.loans.borrow_mut().take(data)?;
        if let Loan::Offered(offer) = loan {
            entered.discard(offer);
        }
        Ok(())
    })
}
