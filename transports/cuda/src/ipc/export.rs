//! Describing this process's GPU memory so that a peer can map it. Nothing here keeps memory alive.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUpointer_attribute::*};
use rustc_hash::FxHashMap;
use ucs::{Result, Span, error};

use super::wire::{Block, Region, Share};
use crate::apart::context_for;
use crate::context::{Context, Uuid};
use crate::driver::{call, get, own_descriptor, status};
use crate::memory::{DESCRIPTOR, FABRIC};
use crate::plan::Way;
use crate::pointer::{self, Allocator, Place};

/// Freed blocks leave their entries behind, so the table starts afresh at this size.
const MOST_BLOCKS: usize = 1 << 14;

/// A live buffer of this process.
#[derive(Clone)]
pub struct Local {
    pub span: Span,
    pub context: Arc<Context>,
    is_owned: bool,
}

impl Local {
    pub fn new(span: Span) -> Result<(Self, Place)> {
        let place = Place::of(span)?;
        Ok((Self { span, context: context_for(&place)?, is_owned: place.is_owned() }, place))
    }

    /// The first `len` bytes of it.
    pub fn take(&self, len: usize) -> Self {
        Self { span: self.span.take(len), ..self.clone() }
    }

    /// How to copy between it and memory on the GPU `other` that its context's kernels reach.
    pub fn way_to(&self, other: Uuid) -> Way {
        Way::within(&self.context, self.is_owned, other == self.context.uuid)
    }
}

/// The blocks described to one peer, by id.
pub struct Exports {
    blocks: FxHashMap<u64, Option<Block>>,
    /// Whether the connection carries descriptors.
    descriptors: bool,
}

impl Exports {
    pub fn new(descriptors: bool) -> Self {
        Self { blocks: FxHashMap::default(), descriptors }
    }

    /// Describes `local`, which starts in `place`.
    pub fn describe(&mut self, local: &Local, place: Place) -> Region {
        if self.blocks.len() >= MOST_BLOCKS {
            self.blocks.clear();
        }
        let start = local.span.address as u64;
        let end = start + local.span.len as u64;
        let block = |place: Place| {
            // A classic mapping belongs to an application's context, which holds up the copies on it.
            if local.context.is_own && place.allocator == Allocator::Plain {
                return None;
            }
            *self.blocks.entry(place.id).or_insert_with(|| {
                let share = share(&local.context, &place, self.descriptors)?;
                Some(Block { id: place.id, base: place.base, end: place.base + place.size, share })
            })
        };
        let blocks = place.chunks(end).map(block).collect::<Option<_>>().unwrap_or_default();
        let mut region = Region { uuid: local.context.uuid, start, end, blocks };
        if !region.fits() {
            region.blocks.clear();
        }
        region
    }

    /// The descriptor of a block that was described, and is still allocated.
    pub fn descriptor(&self, id: u64) -> Result<OwnedFd> {
        let block = self.blocks.get(&id).copied().flatten();
        let place = block.and_then(|block| Place::at(block.base)).filter(|place| place.id == id);
        let place = place.ok_or_else(|| error!(InvalidInput, "the GPU memory has been freed"))?;
        descriptor(&place)
    }
}

/// The descriptor of a chunk of virtual memory.
pub fn descriptor(place: &Place) -> Result<OwnedFd> {
    // SAFETY: the driver returns a new descriptor of this type.
    Ok(unsafe { own_descriptor(export(place, DESCRIPTOR, -1)?) })
}

fn share(context: &Context, place: &Place, descriptors: bool) -> Option<Share> {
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
            Ok(Share::Classic(handle.reserved.map(|byte| byte as u8)))
        }),
        Allocator::Virtual if descriptors && allows(DESCRIPTOR) => Ok(Share::Descriptor),
        // The attribute does not promise that the export works, so it is tried.
        Allocator::Virtual if allows(FABRIC) => {
            // SAFETY: a fabric handle is 64 bytes.
            unsafe { export(place, FABRIC, [0; 64]) }.map(Share::Fabric)
        }
        _ => return None,
    };
    share.inspect_err(|error| ucs::log!(Info, "GPU memory cannot be shared: {error}")).ok()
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
