//! The `cuda_copy` transport: CUDA as a [`Device`].

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use smallvec::SmallVec;
use ucs::{MemoryKind, Result, Settings, Span, error};
use uct::{
    Allocation, Attributes, Capabilities, Cost, Device, Pending, Piece, Reach, Stream, Transport,
};

use crate::adapter;
use crate::apart::{Apart, context_for};
use crate::context::{self, Context};
use crate::driver::{self, call, get};
use crate::gate::Gate;
use crate::kernel::Order;
use crate::memory::Allocated;
use crate::pointer::{self, Allocator, Place};
use crate::queue::{self, Lane, Move, Ticket};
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
        let mut batches = SmallVec::<[(Arc<Context>, Lane, Vec<Move>); 1]>::new();
        for piece in pieces.iter().filter(|piece| piece.from.len > 0) {
            let (context, lane, copy) = plan(piece)?;
            match batches
                .iter_mut()
                .find(|batch| Arc::ptr_eq(&batch.0, &context) && batch.1 == lane)
            {
                Some((.., moves)) => moves.push(copy),
                None => batches.push((context, lane, vec![copy])),
            }
        }
        let tickets = batches.into_iter().map(|(context, lane, moves)| {
            // SAFETY: the caller vouches for the memory, which keeps its context alive.
            unsafe { queue::issue(context, lane, &moves) }
        });
        Ok(Box::new(Copies { tickets: tickets.collect(), outcome: Ok(()) }))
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
        Context::all().iter().filter_map(|context| staging::trim(context, now)).min()
    }
}

/// Checks a piece, and says where and how to copy it.
pub fn plan(piece: &Piece) -> Result<(Arc<Context>, Lane, Move)> {
    let (from, to) = (End::of(piece.from)?, End::of(piece.to)?);
    let (place, lane) = match (&from, &to) {
        (End::Device(_), End::Device(to)) => (to, Lane::Device),
        (_, End::Device(to)) => (to, Lane::Upload),
        (End::Device(from), _) => (from, Lane::Download),
        _ => {
            let (from, to) = (piece.from.address, piece.to.address);
            return Err(error!(InvalidInput, "neither {from:p} nor {to:p} is GPU memory"));
        }
    };
    let context = context_for(place)?;
    if let End::Device(from) = &from {
        context.approach(from)?;
    }
    let direct = [from, to].iter().all(|end| match end {
        End::Device(place) if context.is_own => place.ordinal == context.ordinal,
        End::Device(place) => context.reaches(place),
        End::Pinned => context.counters.has_one_address(),
        End::Pageable => false,
    });
    let (from, to) = (piece.from.address as u64, piece.to.address as u64);
    Ok((context, lane, Move { order: Order { from, to, len: piece.from.len as u64 }, direct }))
}

/// One end of a piece.
enum End {
    Device(Place),
    Pinned,
    Pageable,
}

impl End {
    fn of(span: Span) -> Result<Self> {
        match Place::of(span) {
            Ok(place) if place.allocator == Allocator::Pinned => Ok(Self::Pinned),
            Ok(place) => Ok(Self::Device(place)),
            // The driver would take freed GPU memory for the host's, and fault on it.
            Err(_) if pointer::locate(span) == Ok(MemoryKind::Host) => Ok(Self::Pageable),
            Err(error) => Err(error),
        }
    }
}

/// The batches of one call to `copy`.
struct Copies {
    tickets: SmallVec<[Ticket; 1]>,
    outcome: Result<()>,
}

impl Pending for Copies {
    fn poll(&mut self) -> Poll<Result<()>> {
        while let Some(ticket) = self.tickets.last_mut() {
            let outcome = std::task::ready!(ticket.poll());
            self.outcome = self.outcome.clone().and(outcome);
            self.tickets.pop();
        }
        Poll::Ready(self.outcome.clone())
    }
}
