//! UCR's streams in one context, and giving copies to the driver.
//!
//! Each batch is followed by a write to host memory, so polling reads one word and calls no driver. That is
//! the quickest way, and stays safe when the context has been destroyed.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use smallvec::SmallVec;
use ucs::{Result, lock};

use super::engines::{self, Engines};
use crate::copy_kernel::{LIST, Loaded, Order};
use crate::driver::binding::Bound;
use crate::driver::call::{Handle, call, status};
use crate::driver::context::Context;
use crate::driver::stream::{self, Stream};
use crate::stream_order::word::{Word, Words};

/// One to the host, one from it, and two for each of seven busy peers.
const STREAMS: usize = 16;
/// Copies up to this length are gathered into one launch. A longer one fills the GPU by itself.
const LONGEST_GATHERED: u64 = 1 << 20;

/// A sequence of copies. Each that is busy has a stream to itself, so that they overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Upload,
    Download,
    /// Between GPU buffers. Each connection has numbers of its own.
    Device(u64),
}

/// What may make a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// A kernel or the driver, whichever is quicker.
    Either,
    /// A kernel, as the driver could be held up by another context.
    Kernel,
    /// The driver, as no kernel reaches both ends, or one would wait for a time slice.
    Driver,
    /// The driver, whose copy engines join two GPUs without taking room from kernels. A gate's kernel may too.
    BetweenGpus,
    /// The [copy engines](super::engines), for a copy within a GPU.
    Engines,
}

/// One copy, of more than no bytes.
#[derive(Clone, Copy)]
pub struct Move {
    pub order: Order,
    pub way: Way,
}

#[derive(Default)]
pub struct Streams(Mutex<Vec<Queue>>);

struct Queue {
    stream: Stream,
    /// Its last user, and the end of that batch.
    last: Option<(Lane, Arc<Word>)>,
    engines: Engines,
}

impl Streams {
    /// Makes them all, which is a [blocking call](crate::deferred). Until then the lanes share one.
    pub fn create(&self, bound: &Bound) -> Result<()> {
        while lock(&self.0).len() < STREAMS {
            let queue = Queue::new(stream::create(bound)?);
            lock(&self.0).push(queue);
        }
        Ok(())
    }

    /// Starts `moves`. The word is reached when they have ended. On an error none is left running.
    ///
    /// # Safety
    /// The arguments belong to one live context, and the memory stays valid until the word is reached.
    pub unsafe fn issue(
        &self,
        (context, words, kernels): (&Context, &Arc<Words>, Option<&Loaded>),
        lane: Lane,
        moves: &[Move],
    ) -> Result<Arc<Word>> {
        let bound = context.bind()?;
        let (end, mut queues) = (words.take(&bound)?, lock(&self.0));
        if queues.is_empty() {
            queues.push(Queue::new(Handle(context.stream(&bound)?.0)));
        }
        let cost = |queue: &&mut Queue| match &queue.last {
            Some((user, _)) if *user == lane => 0,
            None => 1,
            Some((_, end)) => 2 + u8::from(!end.is_reached()),
        };
        let queue = queues.iter_mut().min_by_key(cost).expect("there is one");
        queue.last = Some((lane, end.clone()));
        // SAFETY: the caller vouches for the memory, and the stream lasts as long as the context.
        unsafe {
            let issued = queue.enqueue(context, &bound, kernels, lane, moves);
            if let Err(error) = issued.and_then(|()| end.follow(queue.stream.0)) {
                status!(cuStreamSynchronize(queue.stream.0));
                end.reach();
                return Err(error);
            }
        }
        Ok(end)
    }
}

impl Queue {
    fn new(stream: Stream) -> Self {
        Self { stream, last: None, engines: Engines::default() }
    }

    /// # Safety
    /// As for [`Streams::issue`]. The context is bound.
    unsafe fn enqueue(
        &mut self,
        context: &Context,
        bound: &Bound,
        kernels: Option<&Loaded>,
        lane: Lane,
        moves: &[Move],
    ) -> Result<()> {
        let stream: sys::CUstream = self.stream.0;
        let is_listed = |copy: &&Move| {
            copy.way == Way::Kernel
                || (copy.way == Way::Either && copy.order.len <= LONGEST_GATHERED)
        };
        let listed = moves.iter().filter(is_listed);
        let worth_it =
            listed.clone().enumerate().any(|(at, copy)| at > 0 || copy.way == Way::Kernel);
        let kernels = kernels.filter(|_| worth_it);
        if let Some(kernels) = kernels {
            let orders: SmallVec<[_; LIST]> = listed.map(|copy| copy.order).collect();
            // SAFETY: the caller vouches for the memory, and the way for its reach.
            orders.chunks(LIST).try_for_each(|list| unsafe { kernels.copy_list(stream, list) })?;
        }
        for &Move { order, way } in moves.iter().filter(|it| kernels.is_none() || !is_listed(it)) {
            let (from, to, len) = (order.from, order.to, order.len as usize);
            // SAFETY: the caller vouches for the memory. `cuMemcpyAsync` would take GPU memory that has
            // just been freed for the host's and fault, where these calls refuse it.
            unsafe {
                match lane {
                    Lane::Upload if context.is_private => engines::upload(stream, order),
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
