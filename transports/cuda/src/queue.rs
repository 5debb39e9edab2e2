//! Issuing copies, and seeing them end.
//!
//! Each batch is followed by a write of its number to host memory, so polling reads one word and calls
//! no driver. That is the quickest way, and stays safe when the context has been destroyed.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use cudarc::driver::sys;
use smallvec::SmallVec;
use ucs::{Error, Result};

use crate::context::{Bound, Context, Pulse};
use crate::driver::{Handle, call, get, is_idle, lock};
use crate::kernel::{LIST, Order};

/// Copies up to this length are gathered into one launch. A longer one fills the GPU by itself.
const LONGEST_GATHERED: u64 = 1 << 20;

/// The direction of a copy. Each has a stream, so that they overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Device,
    /// For a copy within the GPU that follows another: on one stream, the GPU would idle between them.
    Beside,
    Upload,
    Download,
}

/// A context's streams, each made on first use, with the number of its latest batch.
pub type Lanes = [Mutex<Option<Queue>>; 4];
type Queue = (Handle<sys::CUstream_st>, u32);

/// One copy, of more than no bytes.
#[derive(Clone, Copy)]
pub struct Move {
    pub order: Order,
    /// Whether a kernel in the issuing context can reach both ends.
    pub direct: bool,
}

/// A batch that has been issued.
#[derive(Clone)]
pub struct Ticket {
    pub context: Arc<Context>,
    /// The numbers at which it is done, on a lane and in a mailbox.
    on_lane: Option<(Lane, u32)>,
    at_servant: Option<(usize, u32)>,
    /// Why some of it was not issued.
    failure: Option<Error>,
    pulse: Pulse,
}

/// A non-blocking stream whose work goes before the application's waiting kernels.
fn new_stream(_bound: &Bound) -> Result<Handle<sys::CUstream_st>> {
    let (flags, mut highest) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, 0);
    // SAFETY: a context is current.
    unsafe {
        call!(cuCtxGetStreamPriorityRange(&mut 0, &mut highest))?;
        get!(cuStreamCreateWithPriority(flags, highest)).map(Handle)
    }
}

fn made<'a>(queue: &'a mut Option<Queue>, bound: &Bound) -> Result<&'a mut Queue> {
    Ok(match queue {
        Some(queue) => queue,
        none => none.insert((new_stream(bound)?, 0)),
    })
}

/// Fails if work in `context`, which is alive, has failed. Any of its streams would say so.
pub fn check(context: &Context) -> Result<()> {
    let bound = context.bind()?;
    // A thread that has the lane may be blocked in the driver, and will hear of a failure itself.
    let Ok(mut held) = context.lanes[Lane::Device as usize].try_lock() else { return Ok(()) };
    // SAFETY: the stream lasts as long as the context.
    unsafe { is_idle(made(&mut held, &bound)?.0.0) }.map(drop)
}

/// Starts `moves`, in no particular order. A failure shows when the ticket is polled.
///
/// # Safety
/// The context is alive, and the memory stays valid until the ticket is ready.
pub unsafe fn issue(context: Arc<Context>, lane: Lane, moves: &[Move]) -> Ticket {
    let mut at_servant = post(&context, moves);
    let issuing = at_servant.is_none().then(|| lock(&context.issuing));
    if issuing.is_some() {
        at_servant = post(&context, moves);
    }
    let rest = moves.iter().filter(|copy| !(copy.direct && at_servant.is_some()));
    let mut on_lane = None;
    let failure = match rest.clone().next() {
        // SAFETY: passed on to the caller.
        Some(_) => unsafe { issue_on_lane(&context, lane, rest, &mut on_lane) }.err(),
        None => None,
    };
    drop(issuing);
    Ticket { context, on_lane, at_servant, failure, pulse: Pulse::new() }
}

/// Gives the direct moves to a gate's servant, if one should have them.
fn post(context: &Context, moves: &[Move]) -> Option<(usize, u32)> {
    let mut mailboxes = lock(&context.mailboxes);
    let index = mailboxes.choose().filter(|_| context.kernels.loaded().is_some())?;
    let direct = moves.iter().filter(|copy| copy.direct).map(|copy| copy.order);
    Some((index, mailboxes.0[index].post(direct)))
}

unsafe fn issue_on_lane<'a>(
    context: &Context,
    lane: Lane,
    moves: impl Iterator<Item = &'a Move> + Clone,
    marker: &mut Option<(Lane, u32)>,
) -> Result<()> {
    let bound = context.bind()?;
    let mut held = lock(&context.lanes[lane as usize]);
    let (Handle(stream), number) = made(&mut held, &bound)?;
    *number = number.wrapping_add(1);
    let counter = context.counters.on_device + (lane as usize * size_of::<u32>()) as u64;
    // SAFETY: the caller vouches for the memory, and the stream lasts as long as the context.
    unsafe {
        let copied = enqueue(context, &bound, (lane, *stream), moves);
        if let Err(error) = call!(cuStreamWriteValue32_v2(*stream, counter, *number, 0)) {
            let _ = sys::cuStreamSynchronize(*stream);
            return Err(error);
        }
        *marker = Some((lane, *number));
        copied
    }
}

unsafe fn enqueue<'a>(
    context: &Context,
    bound: &Bound,
    (lane, stream): (Lane, sys::CUstream),
    moves: impl Iterator<Item = &'a Move> + Clone,
) -> Result<()> {
    // UCR's own context has the kernels only if the driver's copies could be held up there.
    let longest = if context.is_own { u64::MAX } else { LONGEST_GATHERED };
    let is_short = |copy: &&Move| copy.direct && copy.order.len <= longest;
    let kernels = if context.is_own {
        context.kernels.loaded()
    } else {
        moves.clone().filter(is_short).nth(1).and_then(|_| context.kernels.if_at_hand(bound))
    };
    if let Some(kernels) = kernels {
        let short: SmallVec<[_; LIST]> =
            moves.clone().filter(is_short).map(|copy| copy.order).collect();
        // SAFETY: the caller vouches for the memory, and `direct` for its reach.
        short.chunks(LIST).try_for_each(|list| unsafe { kernels.copy_list(stream, list) })?;
    }
    for Move { order, .. } in moves.filter(|copy| kernels.is_none() || !is_short(copy)) {
        let (from, to, len) = (order.from, order.to, order.len as usize);
        // SAFETY: the caller vouches for the memory. `cuMemcpyAsync` would take GPU memory that has
        // just been freed for the host's and fault, where these calls refuse it.
        unsafe {
            match lane {
                Lane::Upload => call!(cuMemcpyHtoDAsync_v2(to, from as _, len, stream)),
                Lane::Download => call!(cuMemcpyDtoHAsync_v2(to as _, from, len, stream)),
                Lane::Device | Lane::Beside => call!(cuMemcpyDtoDAsync_v2(to, from, len, stream)),
            }
        }?;
    }
    Ok(())
}

impl Ticket {
    fn is_done(&self) -> bool {
        let reached = |count: u32, number: u32| count.wrapping_sub(number) as i32 >= 0;
        let counters = self.context.counters.words();
        self.at_servant.is_none_or(|(index, number)| {
            reached(lock(&self.context.mailboxes).0[index].advance(), number)
        }) && self
            .on_lane
            .is_none_or(|(lane, number)| reached(counters[lane as usize].load(Acquire), number))
    }
}

impl uct::Pending for Ticket {
    fn poll(&mut self) -> Poll<Result<()>> {
        if self.is_done() {
            return Poll::Ready(self.failure.clone().map_or(Ok(()), Err));
        }
        self.pulse.check(&self.context)?;
        Poll::Pending
    }
}
