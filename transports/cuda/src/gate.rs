//! Gates: holding one of the application's streams while a transfer runs.
//!
//! At a gate the stream writes one word of host memory, waits for another, and runs a
//! [servant](crate::servant). Opening it takes only stores, so it works whatever the application's
//! threads are doing in the driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ucs::{Result, error};
use uct::{Pending, Stream};

use crate::context::{Bound, Context};
use crate::driver::{call, is_capturing, is_idle, lock};
use crate::servant::{Mailbox, QUEUES};
use crate::signal::{self, Signal};
use crate::stall::Veto;
use crate::word::Word;
use crate::{queue, staging};

/// How long a context's first gate waits for a moment at which the servant can be loaded.
const FIRST_WAIT: Duration = Duration::from_secs(1);

/// Ready once its stream has arrived. Dropping it lets the stream go on.
pub struct Gate {
    context: Arc<Context>,
    mailbox: usize,
    number: u32,
    arrival: Signal,
    _veto: Veto,
}

impl Gate {
    /// # Safety
    /// `stream` is a live `CUstream`.
    pub unsafe fn new(stream: Stream) -> Result<Self> {
        let (stream, mut owner, mut id) = (stream.0 as sys::CUstream, std::ptr::null_mut(), 0);
        // SAFETY: the caller vouches for the stream, which keeps its context alive.
        unsafe {
            call!(cuStreamGetCtx(stream, &mut owner)).map_err(|error| {
                error.context("the stream has no context (a default stream needs a current one)")
            })?;
            let context = Context::find(owner)?;
            let bound = context.bind()?;
            if is_capturing(stream)? {
                return Err(error!(
                    Unsupported,
                    "the stream is being captured into a graph, which cannot hold a transfer"
                ));
            }
            call!(cuStreamGetId(stream, &mut id))?;
            prepare(&context, &bound, stream)?;
            Self::insert(&context, &bound, stream, id)
        }
    }

    /// # Safety
    /// The stream is live, and belongs to `context`, which is bound.
    unsafe fn insert(
        context: &Arc<Context>,
        bound: &Bound,
        stream: sys::CUstream,
        id: u64,
    ) -> Result<Self> {
        // From here on the kernels stay loaded or stay unloaded, for every gate that is shut.
        let veto = Veto::new();
        let (start, arrival) =
            (Arc::new(Word::new(context, bound)?), Arc::new(Word::new(context, bound)?));
        let kernels = context.kernels.loaded();
        let (mailbox, entrance, address) = loop {
            let mut mailboxes = lock(&context.mailboxes);
            if let Some(index) = mailboxes.find(id, kernels.is_some()) {
                break (index, mailboxes.0[index].entrance.clone(), mailboxes.0[index].address());
            }
            drop(mailboxes);
            let spare = Mailbox::new(bound)?;
            lock(&context.mailboxes).0.push(spare);
        };
        let _entrance = lock(&entrance);

        // SAFETY: passed on to the caller.
        let idle = unsafe { is_idle(stream) }?;
        let issuing = lock(&context.issuing);
        let number = lock(&context.mailboxes).0[mailbox].shut(start.clone(), arrival.clone(), idle);
        drop(issuing);
        // An idle stream has arrived, even if another's gate holds up its word.
        let signal = Signal::new(if idle { Vec::new() } else { vec![arrival.clone()] });
        let gate = Self { context: context.clone(), mailbox, number, arrival: signal, _veto: veto };
        if kernels.is_none() && lock(&context.mailboxes).are_crowded() {
            return Err(error!(
                OutOfResources,
                "transfers on this many streams could block all {} hardware queues, and UCR could not \
                 load the kernel that passes them; raise CUDA_DEVICE_MAX_CONNECTIONS, or start with a \
                 transfer on an idle stream",
                *QUEUES
            ));
        }

        // These calls block while the stream's queue is full, so they hold no lock that serving needs.
        // SAFETY: passed on to the caller. The words and the mailbox last as long as the context.
        unsafe {
            arrival.follow(stream)?;
            start.hold(stream)?;
            kernels.map_or(Ok(()), |kernels| kernels.serve(stream, address, number))?;
        }
        Ok(gate)
    }
}

/// Makes what serving a gate needs, as the driver may refuse to while one is shut.
///
/// # Safety
/// The stream is live, and belongs to `context`, which is bound.
unsafe fn prepare(context: &Arc<Context>, bound: &Bound, stream: sys::CUstream) -> Result<()> {
    let first = !context.has_gated.swap(true, Relaxed);
    if first {
        queue::check(context)?;
        staging::stock(context, bound)?;
    }
    // Loading waits for the work that is queued, which might be waiting for this very call.
    let deadline = Instant::now() + if first { FIRST_WAIT } else { Duration::ZERO };
    while !context.kernels.were_tried() {
        // SAFETY: passed on to the caller.
        if unsafe { is_idle(stream) }? {
            context.kernels.if_at_hand(bound);
        }
        if Instant::now() >= deadline {
            // With so few queues a gate is of no use without its servant.
            if *QUEUES <= 2 {
                context.kernels.load_after_waiting(bound);
            }
            break;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    Ok(())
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
        lock(&self.context.mailboxes).0[self.mailbox].open(self.number);
        signal::stir();
    }
}
