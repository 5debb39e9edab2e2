//! Gates: holding one of the application's streams while a transfer runs.
//!
//! At a gate the stream writes one word of host memory, and waits for another. Opening it is one
//! store, which needs no driver and so works whatever the application's threads are doing.

use std::sync::LazyLock;
use std::task::{Poll, Waker};

use cudarc::driver::sys;
use rustc_hash::FxHashMap;
use ucs::{Result, error};
use uct::{Pending, Stream};

use crate::context::Context;
use crate::driver::{call, is_capturing, is_idle, lock};
use crate::signal::{self, Signal};
use crate::stall::Veto;
use crate::word::Word;

/// How many hardware queues the streams of a context share.
static QUEUES: LazyLock<usize> = LazyLock::new(|| {
    let setting = |name| std::env::var(name).ok()?.trim().parse().ok().filter(|count| *count > 0);
    let compute = setting("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8).min(MOST_QUEUES);
    setting("CUDA_DEVICE_MAX_COPY_CONNECTIONS").map_or(compute, |copy: usize| copy.min(compute))
});
const MOST_QUEUES: usize = 32;

/// How many gates are shut on each stream of a context that has any.
pub type Gates = FxHashMap<usize, usize>;

/// Ready once its stream has arrived. Dropping it lets the stream go on.
pub struct Gate {
    arrival: Signal,
    _bar: Bar,
}

/// What the stream waits for.
struct Bar {
    stream: Stream,
    word: Word,
    _veto: Veto,
}

impl Gate {
    /// # Safety
    /// `stream` is a live `CUstream`.
    pub unsafe fn new(stream: Stream) -> Result<Self> {
        let (handle, mut owner) = (stream.0 as sys::CUstream, std::ptr::null_mut());
        // SAFETY: the caller vouches for the stream, which keeps its context alive.
        let context = unsafe {
            call!(cuStreamGetCtx(handle, &mut owner)).map_err(|error| {
                error.context("the stream has no context (a default stream needs a current one)")
            })?;
            Context::find(owner)?
        };
        let bound = context.bind()?;
        // SAFETY: as above.
        if unsafe { is_capturing(handle) }? {
            return Err(error!(
                Unsupported,
                "the stream is being captured into a graph, which cannot hold a transfer"
            ));
        }
        let word = Word::new(&context, &bound)?;

        let mut gates = lock(&context.gates);
        let streams = gates.len() + usize::from(!gates.contains_key(&stream.0));
        // Copies to and from the host have half of the queues each.
        let kernels = (2 * streams >= *QUEUES).then(|| context.kernels.waiting(&bound));
        *gates.entry(stream.0).or_default() += 1;
        let bar = Bar { stream, word, _veto: Veto::new() };
        drop(gates);
        match kernels {
            None => {}
            Some(Some(Ok(kernels))) => context.servant.start(&bound, kernels)?,
            Some(Some(Err(error))) => return Err(too_many(streams).context(error)),
            Some(None) => return Err(too_many(streams)),
        }

        // These calls block while the stream's queue is full, so no lock is held.
        // SAFETY: the stream is live, and its context is bound.
        unsafe {
            // An idle stream has arrived, even if another's gate would hold up its word.
            let arrival = (!is_idle(handle)?).then(|| Word::after(&context, &bound, handle));
            let arrival = Signal::new(Vec::from_iter(arrival.transpose()?));
            bar.word.hold(handle).map(|()| Self { arrival, _bar: bar })
        }
    }
}

fn too_many(streams: usize) -> ucs::Error {
    error!(
        OutOfResources,
        "transfers on {streams} streams at once could block all {} hardware queues; use fewer \
         streams, or raise CUDA_DEVICE_MAX_CONNECTIONS above {} (it goes up to {MOST_QUEUES})",
        *QUEUES,
        2 * streams
    )
}

impl Pending for Gate {
    fn poll(&mut self) -> Poll<Result<()>> {
        self.arrival.poll()
    }

    fn wake(&mut self, waker: &Waker) -> bool {
        self.arrival.wake(waker)
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.word.reach();
        signal::stir();
        let mut gates = lock(&self.word.context.gates);
        gates.entry(self.stream.0).and_modify(|count| *count -= 1);
        gates.retain(|_, count| *count > 0);
        if gates.is_empty() {
            self.word.context.servant.dismiss();
        }
    }
}
