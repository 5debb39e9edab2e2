//! Describing this process's GPU memory so that a peer can map it. Nothing here keeps memory alive.
//!
//! A peer's mapping does, so the peer is told of each block that is freed. The driver says nothing when
//! that happens, but the address then has another id or none.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUpointer_attribute::*};
use rustc_hash::{FxHashMap, FxHashSet};
use ucs::{Result, Span, error};

use super::wire::{Block, Notice, Outbox, Region, Share};
use crate::copy::copier::Copier;
use crate::copy::plan::way_within;
use crate::copy::private_context::copier_for;
use crate::copy::streams::Way;
use crate::driver::call::{call, get, own_descriptor, status};
use crate::driver::context::{Context, Uuid};
use crate::driver::pointer::{self, Allocator, Place};
use crate::memory::chunk::{DESCRIPTOR, FABRIC};
use crate::stream_order::retained::place_of;

/// How often the blocks are looked at.
const SWEEP: Duration = Duration::from_millis(500);

/// A live buffer of this process.
#[derive(Clone)]
pub struct Local {
    pub span: Span,
    pub copier: Arc<Copier>,
    is_owned: bool,
}

impl Local {
    pub fn new(span: Span) -> Result<(Self, Place)> {
        let place = place_of(span)?;
        Ok((Self { span, copier: copier_for(&place)?, is_owned: place.is_owned() }, place))
    }

    /// Whether its copies are made as those of `other` are.
    pub fn is_like(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.copier, &other.copier) && self.is_owned == other.is_owned
    }

    /// The first `len` bytes of it.
    pub fn take(&self, len: usize) -> Self {
        Self { span: self.span.take(len), ..self.clone() }
    }

    /// How to copy between it and memory on the GPU `other` that its context's kernels reach.
    pub fn way_to(&self, other: Uuid) -> Way {
        way_within(&self.copier, self.is_owned, other == self.copier.context.uuid)
    }
}

/// The blocks described to one peer, by id.
#[derive(Default)]
pub struct Exports {
    blocks: FxHashMap<u64, Block>,
    /// Those that the peer may ask for with no transfer open here.
    lasting: FxHashSet<u64>,
    next_sweep: Option<Instant>,
    /// How many blocks the new ones since the last sweep pay for looking at.
    credit: usize,
}

impl Exports {
    /// Describes `local`, which starts in `place`, to a peer that may not get `descriptors`.
    pub fn describe(&mut self, local: &Local, place: Place, descriptors: bool) -> Region {
        let (start, context) = (local.span.address as u64, &local.copier.context);
        let end = start + local.span.len as u64;
        let block = |place: Place| {
            // A classic mapping belongs to an application's context, which holds up the copies on it.
            if context.is_private && place.allocator == Allocator::Plain {
                return None;
            }
            self.blocks.get(&place.id).copied().or_else(|| {
                let share = share(context, &place, descriptors)?;
                let block = Block { id: place.id, base: place.base, end: place.end(), share };
                self.blocks.insert(block.id, block);
                self.credit += 64 + (place.size >> 16) as usize;
                Some(block)
            })
        };
        let blocks = place.chunks(end).map(block).collect::<Option<_>>().unwrap_or_default();
        let mut region = Region { uuid: context.uuid, start, end, blocks };
        if !region.fits() {
            region.blocks.clear();
        }
        region
    }

    /// Tells the peer of the blocks that have been freed, and returns when to look again. It looks sooner
    /// as new blocks come, or a loop that allocates and frees could fill the GPU.
    pub fn sweep(&mut self, now: Instant, outbox: &mut Outbox) -> Option<Instant> {
        if self.credit >= self.blocks.len().max(1) || self.next_sweep.is_some_and(|at| at <= now) {
            let freed = self.blocks.extract_if(|&id, block| pointer::id_at(block.base as _) != id);
            for (id, _) in freed {
                self.lasting.remove(&id);
                outbox.post(&Notice::Freed(id));
            }
            (self.credit, self.next_sweep) = (0, (!self.blocks.is_empty()).then(|| now + SWEEP));
        }
        (!self.blocks.is_empty()).then(|| *self.next_sweep.get_or_insert(now + SWEEP))
    }

    pub fn note_lasting(&mut self, region: &Region) {
        self.lasting.extend(region.blocks.iter().map(|block| block.id));
    }

    /// The descriptor of a block that was described, and is still allocated. Unless it is lasting, one of the `open`
    /// transfers must use it: else the application may be freeing it right now, and the driver would crash.
    pub fn descriptor(&self, id: u64, mut open: impl Iterator<Item = Span>) -> Result<OwnedFd> {
        let is_used = |block: &&Block| {
            let overlaps = |it: Span| {
                (it.address as u64) < block.end && block.base < it.address as u64 + it.len as u64
            };
            self.lasting.contains(&id) || open.any(overlaps)
        };
        let block = self.blocks.get(&id).filter(is_used);
        let block = block.ok_or_else(|| error!(Unsupported, "no transfer uses it any more"))?;
        let place = Place::at(block.base).filter(|it| it.id == id);
        let place = place.ok_or_else(|| error!(InvalidInput, "the GPU memory has been freed"))?;
        descriptor(&place)
    }
}

/// The descriptor of a chunk of virtual memory.
pub fn descriptor(place: &Place) -> Result<OwnedFd> {
    // SAFETY: the driver returns a new descriptor of this type.
    Ok(unsafe { own_descriptor(export(place, DESCRIPTOR, -1)?) })
}

/// How another process can map `place`, if it can.
pub fn share(context: &Context, place: &Place, descriptors: bool) -> Option<Share> {
    matches!(place.allocator, Allocator::Plain | Allocator::Virtual).then_some(())?;
    let [classic, kinds] = pointer::attributes(
        place.base,
        [
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        ],
    );
    let allows = |kind: sys::CUmemAllocationHandleType| kinds as u32 & kind.0 != 0;
    let share = match place.allocator {
        Allocator::Plain if classic != 0 => context.bind().and_then(|_bound| {
            // SAFETY: the allocation's context is current.
            let handle = unsafe { get!(cuIpcGetMemHandle(place.base)) }?;
            Ok(Share::Classic(handle.reserved.map(|byte| byte as u8).into()))
        }),
        Allocator::Virtual if descriptors && allows(DESCRIPTOR) => Ok(Share::Descriptor),
        // The attribute does not promise that the export works, so it is tried.
        Allocator::Virtual if allows(FABRIC) => {
            // SAFETY: a fabric handle is 64 bytes.
            unsafe { export(place, FABRIC, [0; 64]) }.map(|handle| Share::Fabric(handle.into()))
        }
        _ => return None,
    };
    share.inspect_err(|error| ucs::log!(Debug, "GPU memory cannot be shared: {error}")).ok()
}

/// # Safety
/// `T` is what the driver writes for `kind`.
unsafe fn export<T>(
    place: &Place,
    kind: sys::CUmemAllocationHandleType,
    mut shared: T,
) -> Result<T> {
    // SAFETY: passed on to the caller. The calls need no context.
    unsafe {
        let handle = get!(cuMemRetainAllocationHandle(place.base as *mut _))?;
        let exported =
            call!(cuMemExportToShareableHandle((&raw mut shared).cast(), handle, kind, 0));
        status!(cuMemRelease(handle));
        exported.map(|()| shared)
    }
}
