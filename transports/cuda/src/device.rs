//! The `cuda_copy` transport: CUDA as a [`Device`].

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{MemoryKind, Result, Settings, Span, error};
use uct::{
    Allocation, Attributes, Capabilities, Cost, Device, Pending, Piece, Reach, Stream, Transport,
};

use crate::adapter;
use crate::copy::copier::{Copier, note_failure};
use crate::copy::private_context::{Served, copier_for};
use crate::copy::{settle, start};
use crate::driver::call::{call, get, load, version_name};
use crate::driver::pointer::{Allocator, Place};
use crate::driver::{binding, context, stream};
use crate::memory::allocated::Allocated;
use crate::memory::locate::locate;
use crate::stream_order::gate::Gate;
use crate::stream_order::retained::{place_of, retain};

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
        load().map(|_| Self(()))
    }
}

impl Transport for CudaCopy {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn describe(&self) -> Result<Vec<String>> {
        let version = version_name(load()?);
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

/// Has `cudaMemcpy` and `cudaMemset` in the calling thread's CUDA context, if it has one, return only
/// when they are over. This waits for the context's work, and spoils a graph capture that is open.
///
/// UCX does so as it starts. Otherwise it is done at the context's first idle moment after a transfer,
/// unless the process has made a graph by then.
pub fn prepare_current_context() {
    if let Some(current) = load().ok().and_then(|_| binding::current()) {
        // SAFETY: the context is live.
        note_failure(unsafe { Copier::find(current) }.and_then(|it| it.prepare_at_start_up()));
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
        locate(span)
    }

    fn settle(&self, span: Span) -> Result<Option<Box<dyn Pending>>> {
        settle::settle(span)
    }

    fn settled_around(&self, span: Span) -> Option<Span> {
        settle::settled_around(span)
    }

    unsafe fn gate(&self, stream: Stream) -> Result<Box<dyn Pending>> {
        let (stream, mut owner) = (stream.0 as _, std::ptr::null_mut());
        // SAFETY: the caller vouches for the stream, which keeps its context alive.
        unsafe {
            call!(cuStreamGetCtx(stream, &mut owner)).map_err(|error| {
                error.context("the stream has no context (a default stream needs a current one)")
            })?;
            let copier @ Copier { context, deferred, kernels, words, gates, staging, .. } =
                &*Copier::find(owner)?;
            let bound = context.bind()?;
            if stream::is_capturing(stream)? {
                return Err(error!(
                    Unsupported,
                    "the stream is being captured into a graph, which cannot hold a transfer"
                ));
            }
            // The driver may refuse these while a gate is shut. The first time, they wait for the work that
            // the context has queued, as any kernel's first launch does.
            let kernels = kernels.load(&bound)?;
            context.stream(&bound)?;
            staging.stock(&bound)?;
            // Transfers go by this answer while the gate is shut.
            copier.check_synchronous(&bound);
            Ok(Box::new(Gate::insert((gates, words, deferred), &bound, kernels, stream)?))
        }
    }

    fn retain(&self, span: Span) -> Result<Box<dyn Send>> {
        Ok(Box::new(retain(span)?))
    }

    unsafe fn copy(&self, pieces: &[Piece]) -> Result<Box<dyn Pending>> {
        // SAFETY: passed on to the caller.
        Ok(Box::new(unsafe { start::start(pieces) }?))
    }

    fn staging(&self, near: Span) -> Result<Box<dyn Allocation>> {
        let copier = copier_for(&place_of(near)?)?;
        copier.staging.take(&copier.deferred)
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Allocated::reclaiming(&Copier::current_or(0)?.deferred, kind, len)?))
    }

    fn identify(&self, span: Span) -> Option<u64> {
        let place = Place::at(span.address as u64)?;
        (place.allocator != Allocator::Pinned && place.holds(span)).then_some(place.id)
    }

    fn allocation(&self, span: Span) -> Option<Span> {
        Place::at(span.address as u64).map(|it| it.span())
    }

    fn pci_address(&self, span: Span) -> Option<&str> {
        adapter::pci_address(span)
    }

    fn export(&self, pages: Span) -> Result<OwnedFd> {
        adapter::dma_buf(pages)
    }

    fn flush_adapter_writes(&self, span: Span) -> Result<()> {
        adapter::flush_writes(span)
    }

    fn serve_kernels(&self, span: Span) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(Served::new(span)?))
    }
}
