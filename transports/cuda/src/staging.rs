//! Pinned host memory: the words that UCR shares with the GPU, and the buffers of pipelines.
//!
//! The pages are UCR's own and are only registered with the driver, so they stay valid when their
//! context is destroyed.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ucs::os::Mapping;
use ucs::{Result, Span, lock};

use crate::context::{Bound, Context};
use crate::driver::{call, get, status};
use crate::pointer::id_at;
use crate::stall;

/// One step of a pipeline: long enough to hide the 6 µs that a copy takes to start.
pub const STEP: usize = 512 << 10;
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
            unsafe { status!(cuMemHostUnregister(self.span().address.cast())) };
        });
    }

    pub fn words(&self) -> &[AtomicU32] {
        let Span { address, len } = self.pages.span();
        // SAFETY: the pages are aligned and live, and are shared only through these atomics.
        unsafe { std::slice::from_raw_parts(address.cast(), len / size_of::<AtomicU32>()) }
    }
}

/// A context's buffers.
#[derive(Default)]
pub struct Pool {
    /// The unused ones, oldest first, each with the time it was returned.
    spare: Vec<(Pinned, Instant)>,
    /// How many pageable ones are on loan, and the most that were since the pool last grew.
    pageable: usize,
    lacking: usize,
}

/// A buffer on loan from a context's pool.
pub struct Staging {
    context: Arc<Context>,
    /// `None` only while it is dropped.
    buffer: Option<Buffer>,
}

enum Buffer {
    Pinned(Pinned),
    /// Pinning can be [held](crate::held) while a gate is shut. This is [relayed](crate::relay) instead.
    Pageable(Mapping),
}

impl Staging {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let spare = lock(&context.staging).spare.pop().map(|(buffer, _)| Ok(buffer));
        let pin = || context.unless_gated(|| Pinned::new(&context.bind()?, STEP));
        let buffer = match spare.or_else(pin) {
            Some(pinned) => Buffer::Pinned(pinned?),
            None => {
                let pages = Mapping::private(STEP)?;
                let mut pool = lock(&context.staging);
                pool.pageable += 1;
                pool.lacking = pool.lacking.max(pool.pageable);
                Buffer::Pageable(pages)
            }
        };
        Ok(Self { context, buffer: Some(buffer) })
    }
}

impl uct::Allocation for Staging {
    fn span(&self) -> Span {
        match &self.buffer {
            Some(Buffer::Pinned(pinned)) => pinned.span(),
            Some(Buffer::Pageable(pages)) => pages.span(),
            None => Span::EMPTY,
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let buffer = self.buffer.take();
        let mut pool = lock(&self.context.staging);
        match buffer {
            Some(Buffer::Pinned(pinned)) => pool.spare.push((pinned, Instant::now())),
            _ => pool.pageable -= 1,
        }
    }
}

/// Makes the buffers that the bound `context` keeps for good, ahead of need.
pub fn stock(context: &Context, bound: &Bound) -> Result<()> {
    let missing = KEPT.saturating_sub(lock(&context.staging).spare.len());
    add(context, bound, missing)
}

/// Makes as many buffers as the bound `context` has lacked. No gate depends on the calling thread.
pub fn replenish(context: &Context, bound: &Bound) -> Result<()> {
    let lacking = std::mem::take(&mut lock(&context.staging).lacking);
    add(context, bound, lacking)
}

fn add(context: &Context, bound: &Bound, count: usize) -> Result<()> {
    for _ in 0..count {
        let buffer = Pinned::new(bound, STEP)?;
        lock(&context.staging).spare.push((buffer, Instant::now()));
    }
    Ok(())
}

/// Gives back the buffers that have lain idle, and returns when the next one will have.
pub fn trim(context: &Arc<Context>, now: Instant) -> Option<Instant> {
    // One that cannot be given back now would stay pinned, and be of no use.
    let is_quiet = || context.bind().is_ok_and(|bound| stall::if_quiet(&bound, || ()).is_some());
    let is_idle = |(_, returned): &(Pinned, Instant)| *returned + IDLE <= now;
    let has_idle = lock(&context.staging).spare.iter().rev().skip(KEPT).any(is_idle);
    if has_idle && !is_quiet() {
        return Some(now + IDLE);
    }
    let mut held = lock(&context.staging);
    let pool = &mut held.spare;
    let surplus = pool.len().saturating_sub(KEPT);
    let count = pool[..surplus].partition_point(is_idle);
    let next = pool[count..surplus].first().map(|(_, returned)| *returned + IDLE);
    let idle: Vec<_> = pool.drain(..count).collect();
    drop(held);
    idle.into_iter().for_each(|(buffer, _)| buffer.release(context.clone()));
    next
}
