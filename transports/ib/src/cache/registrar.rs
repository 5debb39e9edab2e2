//! Registering pages with the adapters, one rail at a time as each is needed.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use ucs::os::page_size;
use ucs::{Error, ErrorKind, MemoryKind, Result, Span, error};
use uct::Buffer;

use crate::verbs::{Access, Device, Region};

pub fn bytes_of(span: Span) -> Range<usize> {
    span.address.addr()..span.address.addr().saturating_add(span.len)
}

pub fn pages_of(span: Span) -> Range<usize> {
    let (Range { start, end }, page) = (bytes_of(span), page_size());
    start / page * page..end.saturating_add(page - 1) / page * page
}

pub fn span_of(range: &Range<usize>) -> Span {
    Span::new(range.start as *const u8, range.len())
}

pub fn no_adapter() -> Error {
    error!(Io, "every RDMA adapter has failed, or is down")
}

/// Memory that is registered on the rails that have needed it.
pub struct Registered {
    buffer: Buffer,
    access: Access,
    /// By rail.
    regions: Box<[OnceLock<Region>]>,
    /// Whether the cache knew these pages, so that it may hand out this registration again.
    pub is_cached: bool,
}

impl Registered {
    /// An adapter that has failed has none, and does not hold the others back.
    pub fn region(&self, rail: u8) -> Option<&Region> {
        self.regions[usize::from(rail)].get()
    }

    pub fn allows(&self, access: Access) -> bool {
        self.access.contains(access)
    }
}

pub struct Registrar {
    /// By rail.
    devices: Vec<Arc<Device>>,
    /// The GPUs, if the adapters are given their memory.
    gpu: Option<Arc<dyn uct::Device>>,
    is_relaxed: bool,
}

impl Registrar {
    pub fn new(
        devices: Vec<Arc<Device>>,
        gpu: Option<Arc<dyn uct::Device>>,
        is_relaxed: bool,
    ) -> Self {
        Self { devices, gpu, is_relaxed }
    }

    pub fn gpu(&self) -> Option<&dyn uct::Device> {
        self.gpu.as_deref()
    }

    pub fn gpu_of(&self, buffer: Buffer) -> Option<&dyn uct::Device> {
        self.gpu().filter(|_| buffer.kind != MemoryKind::Host)
    }

    pub fn has_windows(&self) -> bool {
        self.devices.iter().all(|device| device.has_windows())
    }

    /// Makes what adapters have written to `buffer` visible to its device.
    pub fn flush(&self, buffer: Buffer) -> Result<()> {
        self.gpu_of(buffer).map_or(Ok(()), |gpu| gpu.flush_adapter_writes(buffer.span))
    }

    /// A registration that is on no rail yet.
    ///
    /// # Safety
    /// While the result lives, peers may do to `buffer` what `access` allows.
    pub unsafe fn begin(&self, buffer: Buffer, access: Access, is_cached: bool) -> Registered {
        // An atomic must not pass the writes before it.
        let access = access
            .with(Access::RELAXED, self.is_relaxed && !access.contains(Access::REMOTE_ATOMIC));
        Registered {
            buffer,
            access,
            regions: self.devices.iter().map(|_| OnceLock::new()).collect(),
            is_cached,
        }
    }

    /// Adds `rails` to a registration whose pages are still there. While locked memory is short it calls `evict`,
    /// until that has nothing left.
    pub fn extend(
        &self,
        registered: &Registered,
        rails: &[u8],
        mut evict: impl FnMut() -> bool,
    ) -> Result<()> {
        let Registered { buffer, access, ref regions, .. } = *registered;
        for rail in rails.iter().map(|&rail| usize::from(rail)) {
            let device = &self.devices[rail];
            if regions[rail].get().is_some() || device.has_failed() {
                continue;
            }
            // A GPU that cannot make an adapter's writes visible is better found before there are any.
            self.flush(buffer)?;
            // Without a dma-buf, a peer-memory module may still know the address.
            let pages = span_of(&pages_of(buffer.span));
            let dma_buf = self.gpu_of(buffer).and_then(|gpu| gpu.export(pages).ok());
            let dma_buf = dma_buf.as_ref().map(AsFd::as_fd);
            let region = loop {
                // SAFETY: whoever began the registration has vouched for that access.
                match unsafe { device.register(buffer.span, dma_buf, access) } {
                    Err(error) if error.kind() == ErrorKind::OutOfResources && evict() => {}
                    result => break result?,
                }
            };
            _ = regions[rail].set(region);
        }
        match rails.iter().any(|&rail| registered.region(rail).is_some()) {
            true => Ok(()),
            false => Err(no_adapter()),
        }
    }
}
