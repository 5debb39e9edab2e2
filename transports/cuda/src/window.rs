//! Memory that the application's kernels share with other processes and with the host.
//!
//! Giving any of it back waits for no kernel, and is safe after its context has been destroyed.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys;
use ucs::{Result, Span, error};
use uct::Allocation;

use crate::copy::copier::Copier;
use crate::deferred::Deferred;
use crate::driver::call::{call, get, load, status};
use crate::driver::context::{Uuid, ordinal_of};
use crate::driver::pinned::Pinned;
use crate::driver::pointer::Place;
use crate::driver::stream::NON_BLOCKING;
use crate::ipc::export;
use crate::memory::chunk::{Chunk, DESCRIPTOR, PAGE};

/// One context on one GPU.
#[derive(Clone)]
pub struct Gpu(Arc<Copier>);

/// Virtual memory, ours or a peer's, mapped for one GPU.
pub struct GpuMemory {
    chunk: Chunk,
    len: usize,
}

/// Zeroed host memory that kernels can read and write.
pub struct PinnedMemory {
    /// `None` only while it is dropped.
    pages: Option<Pinned>,
    deferred: Arc<Deferred>,
}

fn whole_pages(len: usize) -> Result<usize> {
    let pages = len.max(1).checked_next_multiple_of(PAGE);
    pages.ok_or_else(|| error!(OutOfResources, "no GPU has {len} bytes"))
}

impl Gpu {
    /// The calling thread's context, else one on the first device. This starts the driver.
    pub fn current() -> Result<Self> {
        load().and_then(|_| Copier::current_or(0)).map(Self)
    }

    /// The GPU's name in every process.
    pub fn uuid(&self) -> Uuid {
        self.0.context.uuid
    }

    /// Whether the application has yet to destroy or reset the context.
    pub fn is_alive(&self) -> bool {
        self.0.context.is_alive()
    }

    /// Whether its kernels' atomics on the memory of the GPU `other` are atomic there too, as they
    /// are over NVLink and are not over PCIe.
    pub fn shares_atomics_with(&self, other: Uuid) -> bool {
        let native = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: the call needs no context.
        let ask =
            |peer| unsafe { get!(cuDeviceGetP2PAttribute(native, self.0.context.ordinal, peer)) };
        other == self.uuid() || ordinal_of(other).map(ask) == Some(Ok(1))
    }

    /// `len` zeroed bytes that can be exported.
    pub fn allocate(&self, len: usize) -> Result<GpuMemory> {
        let _bound = self.0.context.bind_if_alive()?;
        let chunk = Chunk::create(self.0.context.ordinal, whole_pages(len)?)?;
        // SAFETY: a context is current, and the stream and the memory are this function's own.
        unsafe {
            let stream = get!(cuStreamCreate(NON_BLOCKING))?;
            let zeroed = call!(cuMemsetD8Async(chunk.span().address as u64, 0, len.max(1), stream))
                .and_then(|()| call!(cuStreamSynchronize(stream)));
            status!(cuStreamDestroy_v2(stream));
            zeroed.map(|()| GpuMemory { chunk, len })
        }
    }

    /// Maps the `len` bytes that a peer allocated and [exported](GpuMemory::export). They stay
    /// allocated for as long as they are mapped.
    pub fn import(&self, file: &OwnedFd, len: usize) -> Result<GpuMemory> {
        let _bound = self.0.context.bind_if_alive()?;
        let shared = file.as_raw_fd() as *mut _;
        // SAFETY: a descriptor is passed by value.
        let chunk = unsafe {
            Chunk::import(shared, DESCRIPTOR, self.0.context.ordinal, whole_pages(len)?)
        }?;
        Ok(GpuMemory { chunk, len })
    }

    /// `len` bytes of host memory for its kernels.
    pub fn pin(&self, len: usize) -> Result<PinnedMemory> {
        let pages = Pinned::new(&self.0.context.bind_if_alive()?, len)?;
        Ok(PinnedMemory { pages: Some(pages), deferred: self.0.deferred.clone() })
    }

    /// Gets ready to make copies that running kernels wait for.
    pub fn serve_kernels(&self) -> Result<()> {
        let bound = self.0.context.bind_if_alive()?;
        self.0.staging.stock(&bound)?;
        self.0.prepare();
        // A short copy gains from the kernels, and they can be loaded only before the application's start.
        _ = self.0.kernels.compile(&bound);
        self.0.deferred.attend(std::time::Duration::from_secs(1));
        Ok(())
    }
}

impl GpuMemory {
    /// Its address and length.
    pub fn span(&self) -> Span {
        self.chunk.span().take(self.len)
    }

    /// The descriptor by which another process, or this one, can [import](Gpu::import) it.
    pub fn export(&self) -> Result<OwnedFd> {
        export::descriptor(&Place::of(self.span())?)
    }
}

impl PinnedMemory {
    /// Where the processor sees it.
    pub fn span(&self) -> Span {
        self.pages.as_ref().map_or(Span::EMPTY, Pinned::span)
    }

    /// Where kernels see it.
    pub fn on_device(&self) -> u64 {
        self.pages.as_ref().map_or(0, Pinned::on_device)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take() {
            self.deferred.defer(|bound| pages.release(bound));
        }
    }
}
