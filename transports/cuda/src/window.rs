//! Memory that the application's kernels share with other processes and with the host.
//!
//! Giving any of it back waits for no kernel, and is safe after its context has been destroyed.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys;
use ucs::{Result, Span, error};

use crate::context::{self, Bound, Context, Uuid};
use crate::driver::{self, call, get, status};
use crate::ipc::export;
use crate::memory::{self, Chunk, DESCRIPTOR, PAGE};
use crate::pointer::Place;
use crate::queue;
use crate::staging::{self, Pinned};
use crate::stall::Veto;

/// One context on one GPU.
#[derive(Clone)]
pub struct Gpu(pub(crate) Arc<Context>);

/// Virtual memory, ours or a peer's, mapped for one GPU.
pub struct GpuMemory {
    chunk: Chunk,
    len: usize,
}

/// Zeroed host memory that kernels can read and write.
pub struct PinnedMemory {
    /// `None` only while it is dropped.
    pages: Option<Pinned>,
    context: Arc<Context>,
    on_device: u64,
}

fn whole_pages(len: usize) -> Result<usize> {
    let pages = len.max(1).checked_next_multiple_of(PAGE);
    pages.ok_or_else(|| error!(OutOfResources, "no GPU has {len} bytes"))
}

impl Gpu {
    /// The calling thread's context, else one on the first device. This starts the driver.
    pub fn current() -> Result<Self> {
        driver::load().and_then(|_| memory::callers_context()).map(Self)
    }

    /// The GPU's name in every process.
    pub fn uuid(&self) -> Uuid {
        self.0.uuid
    }

    /// Whether the application has yet to destroy or reset the context.
    pub fn is_alive(&self) -> bool {
        self.0.is_alive()
    }

    /// The handle of a context that is gone must not reach the driver.
    fn bind(&self) -> Result<Bound> {
        match self.is_alive() {
            true => self.0.bind(),
            false => Err(error!(InvalidUsage, "the CUDA context has been destroyed or reset")),
        }
    }

    /// Whether its kernels' atomics on the memory of the GPU `other` are atomic there too, as they
    /// are over NVLink and are not over PCIe.
    pub fn shares_atomics_with(&self, other: Uuid) -> bool {
        let native = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: the calls need no context.
        other == self.uuid()
            || unsafe {
                (0..get!(cuDeviceGetCount()).unwrap_or(0))
                    .filter(|&ordinal| context::uuid(ordinal) == Ok(other))
                    .any(|ordinal| {
                        get!(cuDeviceGetP2PAttribute(native, self.0.ordinal, ordinal)) == Ok(1)
                    })
            }
    }

    /// `len` zeroed bytes that can be exported.
    pub fn allocate(&self, len: usize) -> Result<GpuMemory> {
        let _bound = self.bind()?;
        let chunk = Chunk::create(self.0.ordinal, whole_pages(len)?)?;
        // SAFETY: a context is current, and the stream and the memory are this function's own.
        unsafe {
            let stream = get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            let zeroed = call!(cuMemsetD8Async(chunk.address, 0, len.max(1), stream))
                .and_then(|()| call!(cuStreamSynchronize(stream)));
            status!(cuStreamDestroy_v2(stream));
            zeroed.map(|()| GpuMemory { chunk, len })
        }
    }

    /// Maps the `len` bytes that a peer allocated and [exported](GpuMemory::export). They stay
    /// allocated for as long as they are mapped.
    pub fn import(&self, file: &OwnedFd, len: usize) -> Result<GpuMemory> {
        let _bound = self.bind()?;
        let shared = file.as_raw_fd() as *mut _;
        // SAFETY: a descriptor is passed by value.
        let chunk =
            unsafe { Chunk::import(shared, DESCRIPTOR, self.0.ordinal, whole_pages(len)?) }?;
        Ok(GpuMemory { chunk, len })
    }

    /// `len` bytes of host memory for its kernels.
    pub fn pin(&self, len: usize) -> Result<PinnedMemory> {
        let pages = Pinned::new(&self.bind()?, len)?;
        Ok(PinnedMemory { on_device: pages.on_device, pages: Some(pages), context: self.0.clone() })
    }

    /// Gets ready to make copies that running kernels wait for. While the result lives, UCR makes no
    /// driver call that would in turn wait for those kernels.
    pub fn serve_kernels(&self) -> Result<Veto> {
        let bound = self.bind()?;
        queue::check(&self.0)?;
        staging::stock(&self.0, &bound)?;
        self.0.kernels.if_at_hand(&bound);
        Ok(Veto::new())
    }
}

impl GpuMemory {
    /// Its address and length.
    pub fn span(&self) -> Span {
        Span::new(self.chunk.address as *const u8, self.len)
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
        self.on_device
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        self.pages.take().into_iter().for_each(|pages| pages.release(self.context.clone()));
    }
}
