//! Atomics, in UCX's three generations of calls.
//!
//! Operands are copied in the call. So an atomic that fetches nothing is over, for its caller, at
//! once: OpenSHMEM neither waits for one nor frees its request.

use std::ffi::c_uint;

use ucp::raw::{Atomic, AtomicOp, Data, Started, Width};
use ucs::{MemoryKind, Result, Span, error};

use crate::abi::*;
use crate::call::{Older, Params, Plain, block, start_in_haste};
use crate::datatype::element_size;
use crate::endpoint::Endpoint;
use crate::memory::{Key, usable};
use crate::status::{StatusPtr, required};
use crate::worker::Worker;

/// The operation that `ucp_atomic_op_t` names.
#[inline(always)]
pub fn operation(code: c_uint) -> Result<AtomicOp> {
    Ok(match code {
        UCP_ATOMIC_OP_ADD => AtomicOp::Add,
        UCP_ATOMIC_OP_SWAP => AtomicOp::Swap,
        UCP_ATOMIC_OP_CSWAP => AtomicOp::CompareSwap,
        UCP_ATOMIC_OP_AND => AtomicOp::And,
        UCP_ATOMIC_OP_OR => AtomicOp::Or,
        UCP_ATOMIC_OP_XOR => AtomicOp::Xor,
        _ => return Err(unknown(code)),
    })
}

#[inline(always)]
fn posted_operation(code: c_uint) -> Result<AtomicOp> {
    Ok(match code {
        UCP_ATOMIC_POST_OP_ADD => AtomicOp::Add,
        UCP_ATOMIC_POST_OP_AND => AtomicOp::And,
        UCP_ATOMIC_POST_OP_OR => AtomicOp::Or,
        UCP_ATOMIC_POST_OP_XOR => AtomicOp::Xor,
        _ => return Err(unknown(code)),
    })
}

#[inline(always)]
fn fetching_operation(code: c_uint) -> Result<AtomicOp> {
    Ok(match code {
        UCP_ATOMIC_FETCH_OP_FADD => AtomicOp::Add,
        UCP_ATOMIC_FETCH_OP_SWAP => AtomicOp::Swap,
        UCP_ATOMIC_FETCH_OP_CSWAP => AtomicOp::CompareSwap,
        UCP_ATOMIC_FETCH_OP_FAND => AtomicOp::And,
        UCP_ATOMIC_FETCH_OP_FOR => AtomicOp::Or,
        UCP_ATOMIC_FETCH_OP_FXOR => AtomicOp::Xor,
        _ => return Err(unknown(code)),
    })
}

#[cold]
fn unknown(code: c_uint) -> ucs::Error {
    error!(InvalidInput, "{code} is not an atomic operation")
}

#[inline(always)]
fn width_of(size: usize) -> Result<Width> {
    match size {
        4 => Ok(Width::U32),
        8 => Ok(Width::U64),
        _ => Err(error!(InvalidInput, "an atomic works on one word of 4 or 8 bytes")),
    }
}

/// # Safety
/// `at` points to a word of that width.
#[inline(always)]
unsafe fn read_operand(worker: &Worker, at: Pointer, width: Width) -> Result<u64> {
    if worker.inner.context().kind_of(Span::new(at, width as usize))? == MemoryKind::Cuda {
        return Err(error!(Unsupported, "an atomic's operands must not be in GPU memory"));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe {
        match width {
            Width::U32 => at.cast::<u32>().read_unaligned().into(),
            Width::U64 => at.cast::<u64>().read_unaligned(),
        }
    })
}

/// Starts the atomic that `describe` gives. To compare and swap, its value is the one to compare
/// with, and `reply` holds the new one.
///
/// # Safety
/// `reply` is a word that is lent until the request completes.
#[inline(always)]
unsafe fn apply(
    (endpoint, address, key): (&Endpoint, u64, Option<&Key>),
    reply: Option<Pointer>,
    params: Params<'_>,
    describe: impl Fn() -> Result<(AtomicOp, Width, u64)> + Copy,
) -> StatusPtr {
    let (worker, peer) = (endpoint.worker(), endpoint.peer);
    // SAFETY: passed on to the caller.
    start_in_haste::<Plain>(
        endpoint,
        params,
        #[inline(always)]
        move |entered, call| unsafe {
            let ((op, width, value), key) = (describe()?, usable(key)?);
            let mut atomic = Atomic { op, width, operand: value, compare: value };
            if op == AtomicOp::CompareSwap {
                atomic.operand = read_operand(worker, required(reply, "reply_buffer")?, width)?;
            }
            let mut old = reply
                .map_or(Data::empty(), |reply| Data::contiguous(Span::new(reply, width as usize)));
            call.check_forced(|| Ok(reply.is_none() || entered.is_mapped(peer, key, &mut old)?))?;
            let completion = call.if_pending();
            Ok(
                match entered.atomic(peer, key, address, atomic, old, move || {
                    reply.and_then(|_| completion())
                }) {
                    Started::Pending(_) if reply.is_none() => Ok(()).into(),
                    started => started,
                },
            )
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    code: c_uint,
    buffer: Pointer,
    count: usize,
    address: u64,
    key: Option<&Key>,
    params: Params<'_>,
) -> StatusPtr {
    let target = (endpoint, address, key);
    // SAFETY: the caller passes the operand, and lends the reply buffer.
    unsafe {
        apply(
            target,
            params.reply_buffer(),
            params,
            #[inline(always)]
            move || {
                let size = params.datatype().and_then(element_size).filter(|_| count == 1);
                let width = width_of(size.unwrap_or(0))?;
                Ok((operation(code)?, width, read_operand(endpoint.worker(), buffer, width)?))
            },
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    endpoint: &Endpoint,
    code: c_uint,
    value: u64,
    size: usize,
    address: u64,
    key: Option<&Key>,
) -> Status {
    let describe = || Ok((posted_operation(code)?, width_of(size)?, value));
    // SAFETY: there is no reply buffer.
    let started = unsafe { apply((endpoint, address, key), None, Older::new().params(), describe) };
    started.status().unwrap_or(UCS_OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fetch_nb(
    endpoint: &Endpoint,
    code: c_uint,
    value: u64,
    reply: Pointer,
    size: usize,
    address: u64,
    key: Option<&Key>,
    callback: Pointer,
) -> StatusPtr {
    let describe = || Ok((fetching_operation(code)?, width_of(size)?, value));
    // SAFETY: the caller lends the reply buffer.
    unsafe {
        apply((endpoint, address, key), Some(reply), Older::new().cb(callback).params(), describe)
    }
}

fn fetch_and_wait<T>(
    target: (&Endpoint, u64, Option<&Key>),
    op: AtomicOp,
    value: u64,
    reply: Out<T>,
) -> Status {
    let describe = || Ok((op, width_of(size_of::<T>())?, value));
    let reply = Some(reply.as_mut_ptr().cast());
    // SAFETY: the reply is borrowed until the wait is over.
    block(target.0.worker(), |params| unsafe { apply(target, reply, params, describe) })
}

/// Defines the oldest calls for one width. Those that fetch wait for the answer.
macro_rules! oldest {
    ($word:ty, $add:ident, $fetch_add:ident, $swap:ident, $compare_swap:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $add(ep: &Endpoint, value: $word, at: u64, key: Option<&Key>) -> Status {
            ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, value.into(), size_of::<$word>(), at, key)
        }

        oldest!($word, $fetch_add => AtomicOp::Add);
        oldest!($word, $swap => AtomicOp::Swap);

        #[unsafe(no_mangle)]
        extern "C" fn $compare_swap(
            endpoint: &Endpoint,
            compare: $word,
            value: $word,
            address: u64,
            key: Option<&Key>,
            old: Out<$word>,
        ) -> Status {
            old.write(value);
            fetch_and_wait((endpoint, address, key), AtomicOp::CompareSwap, compare.into(), old)
        }
    };
    ($word:ty, $name:ident => $op:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            endpoint: &Endpoint,
            value: $word,
            address: u64,
            key: Option<&Key>,
            old: Out<$word>,
        ) -> Status {
            fetch_and_wait((endpoint, address, key), $op, value.into(), old)
        }
    };
}

oldest!(u32, ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
oldest!(u64, ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);
