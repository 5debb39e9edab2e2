//! Waiting for the copies and fills that the application takes to be finished.
//!
//! `cudaMemset`, and `cudaMemcpy` from pageable or device memory, return while their work is still on
//! the default stream. The first use of an allocation therefore sets `SYNC_MEMOPS`, which makes later
//! such calls wait, and then waits for the default stream once. After that there is nothing to do.

use std::ffi::c_uint;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Poll, Waker};

use cudarc::driver::sys;
use rustc_hash::FxHashSet;
use ucs::{Result, Span, lock};
use uct::Pending;

use crate::context::{self, Bound, Context};
use crate::driver::{LEGACY_STREAM, call, get, is_capturing, is_idle};
use crate::pointer::{self, Allocator, Place};
use crate::signal::Signal;
use crate::stall;
use crate::word::Word;

const CONTEXT_SYNC_MEMOPS: c_uint = 0x80;
/// Freed allocations leave their ids behind, so the set starts afresh at this size.
const MOST_SETTLED: usize = 1 << 16;

/// The ids of the allocations that have `SYNC_MEMOPS`, and no work left from before they had it.
/// Virtual memory takes it only as a flag of the context, so the complement of that id stands for it.
static SETTLED: LazyLock<Mutex<FxHashSet<u64>>> = LazyLock::new(Mutex::default);

struct Settling {
    signal: Signal,
    /// The id that is settled for good once the wait is over.
    lasting: Option<u64>,
}

/// The wait that `span` needs, if any.
pub fn settle(span: Span) -> Result<Option<Box<dyn Pending>>> {
    let id = pointer::id_at(span.address);
    if lock(&SETTLED).contains(&id) {
        return Ok(None);
    }
    let place = Place::of(span)?;
    let (context, is_virtual) = (Context::of(&place)?, place.allocator == Allocator::Virtual);
    let id = if is_virtual { !context.id } else { place.id };
    // The work is on the default stream of the context under which it was asked for.
    let other = context::current().filter(|current| !context.is(*current));
    let bound = context.bind()?;
    // SAFETY: a context is current.
    let flags = is_virtual.then(|| context.unless_gated(|| unsafe { get!(cuCtxGetFlags()) }));
    let flags = flags.flatten().transpose()?;
    // `cudaSetDeviceFlags` can clear the flag again.
    let is_cleared = flags.is_some_and(|flags| flags & CONTEXT_SYNC_MEMOPS == 0);
    let settled = !is_cleared && lock(&SETTLED).contains(&id);
    if settled && other.is_none() {
        return Ok(None);
    }
    let (mut words, mut lasting) = (Vec::new(), None);
    if !settled {
        lock(&SETTLED).remove(&id);
        let synchronous = match is_virtual {
            true => flags.is_some_and(|it| set_context_flags(&bound, it | CONTEXT_SYNC_MEMOPS)),
            false => set_on_allocation(&bound, place.base),
        };
        lasting = (follow_default_stream(&context, &mut words)? && synchronous).then_some(id);
    }
    if let Some(other) = other {
        // SAFETY: the context is live, and current on this thread beneath ours.
        follow_default_stream(&unsafe { Context::find(other) }?, &mut words)?;
    }
    let mut settling = Settling { signal: Signal::new(words), lasting };
    match settling.poll() {
        Poll::Ready(outcome) => outcome.map(|()| None),
        Poll::Pending => Ok(Some(Box::new(settling))),
    }
}

/// Has later copies and fills of the allocation at `base` return only when they are over.
pub fn set_on_allocation(_bound: &Bound, base: u64) -> bool {
    let (on, attribute) = (1u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    // SAFETY: the attribute's value is an unsigned int.
    unsafe { call!(cuPointerSetAttribute((&raw const on).cast(), attribute, base)) }.is_ok()
}

fn set_context_flags(bound: &Bound, flags: c_uint) -> bool {
    type SetFlags = unsafe extern "C" fn(c_uint) -> c_uint;
    // SAFETY: this is the call's signature. It came with CUDA 12.1.
    static SET: LazyLock<Option<SetFlags>> =
        LazyLock::new(|| unsafe { sys::culib().get("cuCtxSetFlags").ok().map(|call| *call) });
    // SAFETY: a context is current.
    SET.and_then(|set| stall::if_quiet(bound, || unsafe { set(flags) })) == Some(0)
}

/// Adds a word for the default stream if it is busy. Returns `false` if a graph capture forbids its use.
fn follow_default_stream(context: &Arc<Context>, words: &mut Vec<Arc<Word>>) -> Result<bool> {
    let bound = context.bind()?;
    // SAFETY: a context is current.
    unsafe {
        if is_capturing(LEGACY_STREAM)? {
            return Ok(false);
        }
        if !is_idle(LEGACY_STREAM)? {
            let word = Word::new(context, &bound)?;
            word.follow(LEGACY_STREAM)?;
            words.push(word.into());
        }
    }
    Ok(true)
}

impl Pending for Settling {
    fn poll(&mut self) -> Poll<Result<()>> {
        std::task::ready!(self.signal.poll())?;
        let mut settled = lock(&SETTLED);
        if settled.len() >= MOST_SETTLED {
            settled.clear();
        }
        settled.extend(self.lasting);
        Poll::Ready(Ok(()))
    }

    fn wake(&mut self, waker: &Waker) -> bool {
        self.signal.wake(waker)
    }
}
