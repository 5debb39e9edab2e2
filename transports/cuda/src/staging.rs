//! Pinned host memory: the words that UCR shares with the GPU, and the buffers of pipelines.
//!
//! The pages are UCR's own and are only registered with the driver, so they stay valid when their
//! context is destroyed.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ucs::os::Mapping;
use ucs::{Result, Span};

use crate::context::{Bound, Context};
use crate::driver::{call, get, lock};
use crate::pointer::id_at;
use crate::stall;

/// One step of a pipeline: long enough to hide the 6 µs that a copy takes to start.
const STEP: usize = 512 << 10;
/// How many buffers a context keeps for good, as giving one back stalls it.
const KEPT: usize = 16;
const IDLE: Duration = Duration::from_secs(1);

/// Zeroed host memory that the GPU can read and write. It is dropped only once it has been
/// unregistered, or its context is gone.
pub struct Pinned {
    pages: Mapping,
    id: u64,
    /// Its address as the GPU sees it.
    pub on_device: u64,
}

impl Pinned {
    pub fn new(_bound: &Bound, len: usize) -> Result<Self> {
        let pages = Mapping::private(len)?;
        let address = pages.span().address.cast();
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: a context is current, and the pages outlive their registration.
        let on_device = unsafe {
            // After a fork, a write would otherwise move this process to a copy of the pinned page.
            libc::madvise(address, len, libc::MADV_DONTFORK);
            call!(cuMemHostRegister_v2(address, len, flags))?;
            get!(cuMemHostGetDevicePointer_v2(address, 0))?
        };
        Ok(Self { id: id_at(address.cast()), pages, on_device })
    }

    pub fn is_registered(&self) -> bool {
        id_at(self.span().address) == self.id
    }

    /// Whether kernels see host memory at the processor's addresses, as on most systems.
    pub fn has_one_address(&self) -> bool {
        self.on_device == self.pages.span().address as u64
    }

    pub fn span(&self) -> Span {
        self.pages.span()
    }

    /// Unregisters and frees it, as soon as that cannot stall `context`.
    pub fn release(self, context: Arc<Context>) {
        stall::release(context, move || {
            // SAFETY: it is registered in the current context, and no copy or kernel uses it.
            let _ = unsafe { sys::cuMemHostUnregister(self.span().address.cast()) };
        });
    }

    pub fn words(&self) -> &[AtomicU32] {
        let Span { address, len } = self.pages.span();
        // SAFETY: the pages are aligned and live, and are shared only through these atomics.
        unsafe { std::slice::from_raw_parts(address.cast(), len / size_of::<AtomicU32>()) }
    }
}

/// A context's unused buffers, oldest first, each with the time it was returned.
pub type Pool = Vec<(Pinned, Instant)>;

/// A buffer on loan from a context's pool.
pub struct Staging {
    context: Arc<Context>,
    buffer: Option<Pinned>,
}

impl Staging {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let spare = lock(&context.staging).pop();
        let buffer = match spare {
            Some((buffer, _)) => buffer,
            None => Pinned::new(&context.bind()?, STEP)?,
        };
        Ok(Self { context, buffer: Some(buffer) })
    }
}

impl uct::Allocation for Staging {
    fn span(&self) -> Span {
        self.buffer.as_ref().map_or(Span::EMPTY, |buffer| buffer.pages.span())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        lock(&self.context.staging)
            .extend(self.buffer.take().map(|buffer| (buffer, Instant::now())));
    }
}

/// Makes the buffers that the bound `context` keeps for good, ahead of need.
pub fn stock(context: &Context, bound: &Bound) -> Result<()> {
    let missing = KEPT.saturating_sub(lock(&context.staging).len());
    for _ in 0..missing {
        let buffer = Pinned::new(bound, STEP)?;
        lock(&context.staging).push((buffer, Instant::now()));
    }
    Ok(())
}

/// Gives back the buffers that have lain idle, and returns when the next one will have.
pub fn trim(context: &Arc<Context>, now: Instant) -> Option<Instant> {
    let mut pool = lock(&context.staging);
    let surplus = pool.len().saturating_sub(KEPT);
    let count = pool[..surplus].partition_point(|(_, returned)| *returned + IDLE <= now);
    let next = pool[count..surplus].first().map(|(_, returned)| *returned + IDLE);
    let idle: Vec<_> = pool.drain(..count).collect();
    drop(pool);
    idle.into_iter().for_each(|(buffer, _)| buffer.release(context.clone()));
    next
}
