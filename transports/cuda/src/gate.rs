//! Gates: holding one of the application's streams while a transfer runs.
//!
//! At a gate the stream writes one word of host memory, waits for another, and runs a
//! [servant](crate::servant). Opening it takes only stores, so it works whatever the application's
//! threads are doing in the driver.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use cudarc::driver::sys;
use ucs::{Result, error, lock};
use uct::{Pending, Stream};

use crate::context::{Bound, Context};
use crate::driver::{call, is_capturing, is_idle};
use crate::escort::Escort;
use crate::held;
use crate::kernel::Loaded;
use crate::servant::Mailbox;
use crate::signal::{self, Signal};
use crate::staging::{self, Pinned, STEP};
use crate::stall::{self, Veto};
use crate::word::Word;

/// What a context's copies need while a gate is shut, when the driver may refuse to make it.
pub struct Reserves {
    pub escort: Escort,
    /// The buffer of the [relay](crate::relay).
    pub relay: Mutex<Pinned>,
}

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
            Self::insert(&context, &bound, prepare(&context, &bound)?, stream, id)
        }
    }

    /// # Safety
    /// The stream is live, and belongs to `context`, which is bound.
    unsafe fn insert(
        context: &Arc<Context>,
        bound: &Bound,
        kernels: &Loaded,
        stream: sys::CUstream,
        id: u64,
    ) -> Result<Self> {
        let veto = Veto::new();
        let (start, arrival) =
            (Arc::new(Word::new(context, bound)?), Arc::new(Word::new(context, bound)?));
        let (mailbox, entrance, address) = loop {
            let mut mailboxes = lock(&context.mailboxes);
            if let Some(index) = mailboxes.find(id) {
                break (index, mailboxes.0[index].entrance.clone(), mailboxes.0[index].address());
            }
            drop(mailboxes);
            let spare = Mailbox::new(bound)?;
            lock(&context.mailboxes).0.push(spare);
        };
        let _entrance = lock(&entrance);

        // SAFETY: passed on to the caller.
        let idle = unsafe { has_arrived(bound, stream) }?;
        let issuing = lock(&context.issuing);
        let number = lock(&context.mailboxes).0[mailbox].shut(start.clone(), arrival.clone(), idle);
        drop(issuing);
        // An idle stream has arrived, even if another's gate holds up its word.
        let signal = Signal::new(if idle { Vec::new() } else { vec![arrival.clone()] });
        let gate = Self { context: context.clone(), mailbox, number, arrival: signal, _veto: veto };

        // These calls block while the stream's queue is full, so they hold no lock that serving needs.
        // Another thread may start to wait for the held stream before the launch, and so hold that up.
        // The stream is then let go as far as the servant, which holds it just as well.
        // SAFETY: passed on to the caller. The words and the mailbox last as long as the context.
        unsafe {
            arrival.follow(stream)?;
            start.hold(stream)?;
            held::reaching_if_held(&start, || kernels.serve(stream, address, number))?;
        }
        lock(&context.mailboxes).0[mailbox].launched(number);
        Ok(gate)
    }
}

/// Whether work that is queued on `stream` now would wait for nothing.
///
/// # Safety
/// The stream is live, and belongs to the bound context.
unsafe fn has_arrived(bound: &Bound, stream: sys::CUstream) -> Result<bool> {
    let non_blocking = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    let mut flags = 0;
    // SAFETY: passed on to the caller.
    let is_idle =
        unsafe { call!(cuStreamGetFlags(stream, &mut flags)).and_then(|()| is_idle(stream)) }?;
    // A blocking stream follows the default one, which its own query does not show.
    Ok(is_idle && (flags & non_blocking != 0 || !stall::is_busy(bound)))
}

/// Makes what serving a gate needs, as the driver may refuse to while one is shut. `context` is bound.
///
/// Loading the servant waits for the work that the context has queued, as any kernel's first launch does.
fn prepare<'a>(context: &'a Arc<Context>, bound: &Bound) -> Result<&'a Loaded> {
    let kernels = context.kernels.load(bound).as_ref().map_err(|error| {
        error.context("cannot load the GPU kernel that serves stream-ordered transfers")
    })?;
    if !context.has_gated() {
        staging::stock(context, bound)?;
        let (escort, relay) = (Escort::new(context, bound)?, Pinned::new(bound, STEP)?.into());
        // Another thread has made them too.
        if let Err(Reserves { relay, .. }) = context.reserves.set(Reserves { escort, relay }) {
            relay.into_inner().into_iter().for_each(|relay| relay.release(context.clone()));
        }
    }
    staging::replenish(context, bound)?;
    Ok(kernels)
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
