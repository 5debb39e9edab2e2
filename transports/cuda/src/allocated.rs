//! GPU memory that UCR allocates for the application.
//!
//! Freeing it would [stall](crate::stall) its context, and may have to wait as long as a group or a
//! communicator lives. Meanwhile it serves later allocations, so that a loop of them does not run out.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use ucs::{MemoryKind, Result, Span, error, lock};

use crate::context::{Bound, Context};
use crate::driver::{get, status};
use crate::memory::callers_context;
use crate::{settle, stall};

/// The blocks that wait to be freed, by their context's id. Each entry has one release on its way.
static DROPPED: Mutex<BTreeMap<u64, Vec<Block>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
struct Block {
    kind: MemoryKind,
    address: u64,
    size: usize,
}

impl Block {
    fn new(bound: &Bound, kind: MemoryKind, size: usize) -> Result<Self> {
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: a context is current.
        let address = unsafe {
            match kind {
                MemoryKind::Cuda => get!(cuMemAlloc_v2(size)),
                MemoryKind::CudaManaged => get!(cuMemAllocManaged(size, global)),
                MemoryKind::Host => Err(error!(InvalidInput, "CUDA does not provide it")),
            }
        }?;
        // Peers reach it with no transfer of this process's, which would settle it first.
        settle::set_on_allocation(bound, address);
        Ok(Self { kind, address, size })
    }

    /// A dropped block of about that size, unless the default stream shows work that may still use it.
    fn reuse(context: &Context, bound: &Bound, kind: MemoryKind, size: usize) -> Option<Self> {
        let suits = |it: &Self| it.kind == kind && (it.size / 2..=it.size).contains(&size);
        let mut dropped = lock(&DROPPED);
        let blocks = dropped.get_mut(&context.id)?;
        let index = blocks.iter().position(suits).filter(|_| !stall::is_busy(bound))?;
        Some(blocks.swap_remove(index))
    }
}

pub struct Allocated {
    context: Arc<Context>,
    block: Block,
    len: usize,
}

impl Allocated {
    /// Allocates in the calling thread's context, else on the first device.
    pub fn new(kind: MemoryKind, len: usize) -> Result<Self> {
        let (context, size) = (callers_context()?, len.max(1));
        let bound = context.bind()?;
        let block = Block::reuse(&context, &bound, kind, size)
            .map_or_else(|| Block::new(&bound, kind, size), Ok)
            .map_err(|why| {
                why.context(format_args!("cannot allocate {len} bytes of {kind} memory"))
            })?;
        Ok(Self { context, block, len })
    }
}

impl uct::Allocation for Allocated {
    fn span(&self) -> Span {
        Span::new(self.block.address as *const u8, self.len)
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        let id = self.context.id;
        match lock(&DROPPED).entry(id) {
            Entry::Occupied(blocks) => return blocks.into_mut().push(self.block),
            Entry::Vacant(place) => _ = place.insert(vec![self.block]),
        }
        stall::release(self.context.clone(), move || {
            let blocks = lock(&DROPPED).remove(&id);
            for Block { address, .. } in blocks.into_iter().flatten() {
                // SAFETY: the block belongs to the current context, and its owner is done with it.
                unsafe { status!(cuMemFree_v2(address)) };
            }
        });
    }
}
