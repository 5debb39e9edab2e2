//! Issuing copies, and seeing them end.
//!
//! Each batch is followed by a write of its number to host memory, so polling reads one word and calls
//! no driver. That is the quickest way, and stays safe when the context has been destroyed.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use cudarc::driver::sys;
use smallvec::SmallVec;
use ucs::{Error, Result, lock};

use crate::context::{Bound, Context, Pulse};
use crate::driver::{Handle, call, get, is_idle, status};
use crate::engines::{self, Engines};
use crate::kernel::LIST;
use crate::plan::{Move, Way};
use crate::servant::{self, Posted};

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

/// A context's streams, each made on first use.
pub type Lanes = [Mutex<Option<Queue>>; 4];

pub struct Queue {
    stream: Handle<sys::CUstream_st>,
    /// That of its latest batch.
    number: u32,
    engines: Engines,
}

/// A batch that has been issued.
#[derive(Clone)]
pub struct Ticket {
    pub context: Arc<Context>,
    /// The number at which it is done on a lane.
    on_lane: Option<(Lane, u32)>,
    at_servant: Option<Posted>,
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
        none => none.insert(Queue {
            stream: new_stream(bound)?,
            number: 0,
            engines: Engines::default(),
        }),
    })
}

/// One of the streams of `context`, which is bound.
pub fn first_stream(context: &Context, bound: &Bound) -> Result<Handle<sys::CUstream_st>> {
    Ok(made(&mut lock(&context.lanes[Lane::Device as usize]), bound)?.stream)
}

/// Fails if work in `context`, which is alive, has failed. Any of its streams would say so.
pub fn check(context: &Context) -> Result<()> {
    let bound = context.bind()?;
    // A thread that has the lane may be blocked in the driver, and will hear of a failure itself.
    let Ok(mut held) = context.lanes[Lane::Device as usize].try_lock() else { return Ok(()) };
    // SAFETY: the stream lasts as long as the context.
    unsafe { is_idle(made(&mut held, &bound)?.stream.0) }.map(drop)
}

/// Starts `moves`, in no particular order. A failure shows when the ticket is polled.
///
/// # Safety
/// The context is alive, and the memory stays valid until the ticket is ready.
pub unsafe fn issue(context: Arc<Context>, lane: Lane, moves: &[Move]) -> Ticket {
    let orders = moves.iter().filter(|copy| copy.way.suits_a_kernel()).map(|copy| copy.order);
    let mut at_servant = servant::post(&context, orders.clone());
    let issuing = at_servant.is_none().then(|| lock(&context.issuing));
    if issuing.is_some() {
        at_servant = servant::post(&context, orders);
    }
    let rest = moves.iter().filter(|copy| !(copy.way.suits_a_kernel() && at_servant.is_some()));
    let mut on_lane = None;
    let failure = match rest.clone().next() {
        // SAFETY: passed on to the caller.
        Some(_) => unsafe { issue_on_lane(&context, lane, rest, &mut on_lane) }.err(),
        None => None,
    };
    drop(issuing);
    Ticket { context, on_lane, at_servant, failure, pulse: Pulse::new() }
}

/// # Safety
/// As for [`issue`].
unsafe fn issue_on_lane<'a>(
    context: &Context,
    lane: Lane,
    moves: impl Iterator<Item = &'a Move> + Clone,
    marker: &mut Option<(Lane, u32)>,
) -> Result<()> {
    let bound = context.bind()?;
    let mut held = lock(&context.lanes[lane as usize]);
    let queue = made(&mut held, &bound)?;
    queue.number = queue.number.wrapping_add(1);
    let (stream, number) = (queue.stream.0, queue.number);
    let counter = context.counters.on_device + (lane as usize * size_of::<u32>()) as u64;
    // SAFETY: the caller vouches for the memory, and the stream lasts as long as the context.
    unsafe {
        let copied = queue.enqueue(context, &bound, lane, moves);
        if let Err(error) = call!(cuStreamWriteValue32_v2(stream, counter, number, 0)) {
            status!(cuStreamSynchronize(stream));
            return Err(error);
        }
        *marker = Some((lane, number));
        copied
    }
}

impl Queue {
    /// # Safety
    /// As for [`issue`]. The queue is that of `lane` in `context`, which is bound.
    unsafe fn enqueue<'a>(
        &mut self,
        context: &Context,
        bound: &Bound,
        lane: Lane,
        moves: impl Iterator<Item = &'a Move> + Clone,
    ) -> Result<()> {
        let stream = self.stream.0;
        let is_listed = |copy: &&Move| {
            copy.way == Way::Kernel
                || (copy.way == Way::Either && copy.order.len <= LONGEST_GATHERED)
        };
        let listed = moves.clone().filter(is_listed);
        let worth_it =
            listed.clone().enumerate().any(|(at, copy)| at > 0 || copy.way == Way::Kernel);
        let kernels = worth_it.then(|| context.kernels.if_at_hand(bound)).flatten();
        if let Some(kernels) = kernels {
            let orders: SmallVec<[_; LIST]> = listed.map(|copy| copy.order).collect();
            // SAFETY: the caller vouches for the memory, and the way for its reach.
            orders.chunks(LIST).try_for_each(|list| unsafe { kernels.copy_list(stream, list) })?;
        }
        for &Move { order, way } in moves.filter(|copy| kernels.is_none() || !is_listed(copy)) {
            let (from, to, len) = (order.from, order.to, order.len as usize);
            // SAFETY: the caller vouches for the memory. `cuMemcpyAsync` would take GPU memory that has
            // just been freed for the host's and fault, where these calls refuse it.
            unsafe {
                match lane {
                    Lane::Upload if context.is_own => engines::upload(stream, order),
                    Lane::Upload => call!(cuMemcpyHtoDAsync_v2(to, from as _, len, stream)),
                    Lane::Download => call!(cuMemcpyDtoHAsync_v2(to as _, from, len, stream)),
                    _ if way == Way::Engines => self.engines.within(bound, stream, order),
                    _ => call!(cuMemcpyDtoDAsync_v2(to, from, len, stream)),
                }
            }?;
        }
        Ok(())
    }
}

impl Ticket {
    fn is_done(&self) -> bool {
        let reached = |count: u32, number: u32| count.wrapping_sub(number) as i32 >= 0;
        let counters = self.context.counters.words();
        self.at_servant.is_none_or(|Posted { mailbox, count }| {
            reached(lock(&self.context.mailboxes).0[mailbox].advance(), count)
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
