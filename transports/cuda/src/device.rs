//! The `cuda_copy` transport: CUDA as a [`Device`].

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ucs::{MemoryKind, Result, Settings, Span};
use uct::{
    Allocation, Attributes, Capabilities, Cost, Device, Pending, Piece, Reach, Stream, Transport,
};

use crate::adapter;
use crate::allocated::Allocated;
use crate::apart::{self, Apart, context_for};
use crate::context::{self, Context};
use crate::driver::{self, call, get};
use crate::gate::Gate;
use crate::pointer::{self, Allocator, Place};
use crate::retained::Retained;
use crate::staging::{self, Staging};

const ATTRIBUTES: Attributes = Attributes {
    name: "cuda_copy",
    aliases: &["cuda"],
    capabilities: Capabilities::DEVICE,
    reach: Reach::Worker,
    memory: &[MemoryKind::Cuda, MemoryKind::CudaManaged],
    cost: Cost { latency: 4000.0, overhead: 3000.0, bandwidth: 50.0 },
    max_frame: 0,
    fragment: 0,
};

/// Recognises GPU memory, orders transfers with streams, and copies to and from the host.
pub struct CudaCopy(());

impl CudaCopy {
    /// Loads the driver without starting it. The error says why there is none to use.
    pub fn new(_settings: &Settings) -> Result<Self> {
        driver::load().map(|_| Self(()))
    }
}

impl Transport for CudaCopy {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn describe(&self) -> Result<Vec<String>> {
        let version = driver::version_name(driver::load()?);
        (0..device_count()?)
            .map(|ordinal| {
                let mut name = [0u8; 256];
                // SAFETY: the calls need no context, and the name's last byte stays NUL.
                let size = unsafe {
                    call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal))?;
                    get!(cuDeviceTotalMem_v2(ordinal))? >> 20
                };
                let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
                let uuid = format!("{:032x}", u128::from_be_bytes(context::uuid(ordinal)?));
                let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &uuid[part]).join("-");
                Ok(format!("GPU {ordinal}: {name}, {size} MiB, GPU-{uuid}, CUDA {version}"))
            })
            .collect()
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        Some(Arc::new(Cuda))
    }
}

/// Starts the driver, and counts the GPUs.
fn device_count() -> Result<i32> {
    // SAFETY: the calls have no precondition.
    unsafe { call!(cuInit(0)).and_then(|()| get!(cuDeviceGetCount())) }
}

/// Its state belongs to the process, as CUDA's contexts do.
struct Cuda;

impl Device for Cuda {
    fn locate(&self, span: Span) -> Result<MemoryKind> {
        pointer::locate(span)
    }

    fn settle(&self, span: Span) -> Result<Option<Box<dyn Pending>>> {
        crate::settle::settle(span)
    }

    unsafe fn gate(&self, stream: Stream) -> Result<Box<dyn Pending>> {
        // SAFETY: passed on to the caller.
        Ok(Box::new(unsafe { Gate::new(stream) }?))
    }

    fn retain(&self, span: Span) -> Result<Box<dyn Send>> {
        Ok(Box::new(Retained::new(span)?))
    }

    unsafe fn copy(&self, pieces: &[Piece]) -> Result<Box<dyn Pending>> {
        // SAFETY: passed on to the caller.
        unsafe { crate::copy::start(pieces) }
    }

    fn staging(&self, near: Span) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Staging::new(context_for(&Place::of(near)?)?)?))
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Allocated::new(kind, len)?))
    }

    fn identify(&self, span: Span) -> Option<u64> {
        let place = Place::at(span.address as u64)?;
        (place.allocator != Allocator::Pinned && place.holds(span)).then_some(place.id)
    }

    fn export(&self, pages: Span) -> Result<OwnedFd> {
        adapter::dma_buf(pages)
    }

    fn flush_adapter_writes(&self, span: Span) -> Result<()> {
        adapter::flush_writes(span)
    }

    fn serve_kernels(&self, span: Span) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(Apart::new(span)?))
    }

    fn trim(&self, now: Instant) -> Option<Instant> {
        let contexts = Context::all().into_iter().chain(apart::contexts());
        contexts.filter_map(|context| staging::trim(&context, now)).min()
    }
}
