//! Gates: holding one of the application's streams while a transfer runs.
//!
//! A gate is a callback that reports the stream's arrival, followed by a wait for a word of host memory
//! to reach a number. Opening it is one store, which needs no driver and so works whatever the
//! application's threads are doing. A word's numbers only rise, so it can be used again at once.

use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, LazyLock};
use std::task::{Poll, Waker};

use cudarc::driver::sys;
use rustc_hash::FxHashMap;
use ucs::{Result, error};
use uct::{Pending, Stream};

use crate::context::{Bound, Context};
use crate::driver::{call, is_capturing, is_idle, lock};
use crate::signal::Signal;
use crate::staging::Pinned;
use crate::stall::Veto;

/// How many hardware queues the streams of a context share.
static QUEUES: LazyLock<usize> = LazyLock::new(|| {
    let setting = |name| std::env::var(name).ok()?.trim().parse().ok().filter(|count| *count > 0);
    let compute = setting("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8);
    setting("CUDA_DEVICE_MAX_COPY_CONNECTIONS").map_or(compute, |copy: usize| copy.min(compute))
});

/// The gates of one context.
#[derive(Default)]
pub struct Gates {
    pages: Vec<Pinned>,
    free: Vec<Word>,
    /// How many are shut on each stream that has any.
    shut: FxHashMap<usize, usize>,
}

#[derive(Clone, Copy)]
struct Word {
    page: usize,
    index: usize,
    /// The value that opens its latest gate.
    number: u32,
}

/// Ready once its stream has arrived. Dropping it lets the stream go on.
pub struct Gate {
    context: Arc<Context>,
    stream: Stream,
    word: Word,
    arrival: Signal,
    _veto: Veto,
}

impl Gates {
    fn take_word(&mut self, bound: &Bound) -> Result<Word> {
        loop {
            if let Some(word) = self.free.pop() {
                return Ok(Word { number: word.number.wrapping_add(1), ..word });
            }
            let (page, memory) = (self.pages.len(), Pinned::new(bound, ucs::os::page_size())?);
            self.free.extend((0..memory.words().len()).map(|index| Word {
                page,
                index,
                number: 0,
            }));
            self.pages.push(memory);
        }
    }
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
        // SAFETY: as above.
        let idle = unsafe { is_idle(handle) }?;

        let mut gates = lock(&context.gates);
        let streams = gates.shut.len() + usize::from(!gates.shut.contains_key(&stream.0));
        // A stream with copies in both directions behind its gate blocks two queues.
        let crowded = 2 * streams >= *QUEUES;
        let kernels = crowded.then(|| context.kernels.waiting(&bound));
        let veto = Veto::new();
        let word = gates.take_word(&bound)?;
        let address = gates.pages[word.page].on_device + (word.index * size_of::<u32>()) as u64;
        *gates.shut.entry(stream.0).or_default() += 1;
        drop(gates);
        let arrival = Signal::default();
        let gate = Self { context: context.clone(), stream, word, arrival, _veto: veto };

        match kernels {
            None => {}
            Some(Some(Ok(kernels))) => context.servant.start(&bound, kernels)?,
            Some(Some(Err(error))) => return Err(too_many(streams).context(error)),
            Some(None) => return Err(too_many(streams)),
        }
        let at_least = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        // SAFETY: the stream is live, and the word lasts as long as its context.
        unsafe {
            // An idle stream has arrived, even if another's gate would hold up its callback.
            if !idle {
                gate.arrival.follow(handle)?;
            }
            call!(cuStreamWaitValue32_v2(handle, address, word.number, at_least))?;
        }
        Ok(gate)
    }
}

fn too_many(streams: usize) -> ucs::Error {
    error!(
        OutOfResources,
        "transfers on {streams} streams at once could block all {} hardware queues; raise \
         CUDA_DEVICE_MAX_CONNECTIONS above {}",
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

impl Drop for Gate {
    fn drop(&mut self) {
        let mut gates = lock(&self.context.gates);
        gates.pages[self.word.page].words()[self.word.index].store(self.word.number, Release);
        gates.free.push(self.word);
        gates.shut.entry(self.stream.0).and_modify(|count| *count -= 1);
        gates.shut.retain(|_, count| *count > 0);
        if gates.shut.is_empty() {
            self.context.servant.dismiss();
        }
    }
}
