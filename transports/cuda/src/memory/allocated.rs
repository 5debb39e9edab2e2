//! Classic and managed GPU memory that UCR allocates.
//!
//! It is freed once its context is idle, so no stream that still uses it finds it handed out again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ucs::{ErrorKind, MemoryKind, Result, Span, error};

use crate::deferred::Deferred;
use crate::driver::call::{get, status};
use crate::driver::pointer::make_synchronous;

pub struct Allocated {
    deferred: Arc<Deferred>,
    span: Span,
}

impl Allocated {
    /// Allocates in the context of `deferred`, which is alive.
    pub fn new(deferred: &Arc<Deferred>, kind: MemoryKind, len: usize) -> Result<Self> {
        let _bound = deferred.context().bind()?;
        let (size, global) = (len.max(1), sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32);
        // SAFETY: a context is current.
        let address = unsafe {
            match kind {
                MemoryKind::Cuda => get!(cuMemAlloc_v2(size)),
                MemoryKind::CudaManaged => get!(cuMemAllocManaged(size, global)),
                MemoryKind::Host => Err(error!(InvalidInput, "CUDA does not provide it")),
            }
        };
        let address = address.map_err(|why| {
            why.context(format_args!("cannot allocate {len} bytes of {kind} memory"))
        })?;
        // Peers reach it with no transfer of this process's, which would settle it first.
        _ = make_synchronous(address);
        Ok(Self { deferred: deferred.clone(), span: Span::new(address as *const u8, len) })
    }

    /// As [`Allocated::new`], for the application's thread. If the GPU is full, it waits a while for what
    /// has been dropped to be freed.
    pub fn reclaiming(deferred: &Arc<Deferred>, kind: MemoryKind, len: usize) -> Result<Self> {
        let end = Instant::now() + Duration::from_secs(3);
        loop {
            deferred.attend(Duration::from_millis(20));
            let may_wait = deferred.has_jobs() && Instant::now() < end;
            match Self::new(deferred, kind, len) {
                Err(error) if may_wait && error.kind() == ErrorKind::OutOfResources => {}
                outcome => return outcome,
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl uct::Allocation for Allocated {
    fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        let address = self.span.address as u64;
        // SAFETY: the memory belongs to the current context, and its owner is done with it.
        self.deferred.defer(move |_| _ = unsafe { status!(cuMemFree_v2(address)) });
    }
}
