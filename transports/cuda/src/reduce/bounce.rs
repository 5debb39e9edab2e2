//! GPU memory that other processes can map, to stand for a buffer that they cannot.

use std::sync::Arc;

use ucs::{MemoryKind, Result, Span, error};
use uct::Allocation;

use super::handles;
use super::recent::Recent;
use crate::copy::copier::Copier;
use crate::driver::pointer::Place;
use crate::memory::allocated::Allocated;

type Owned = (Arc<Copier>, Allocated);

/// Allocating one and mapping it take longer than a reduction, so a loop of calls uses the same
/// ones.
static SPARE: Recent<Owned> = Recent::new();

/// A mappable buffer on loan.
pub struct BounceBuffer {
    /// `None` only while it is dropped.
    owned: Option<Owned>,
    span: Span,
}

impl BounceBuffer {
    /// One of the length of the GPU memory `original`, in its context.
    pub fn like(original: Span) -> Result<Self> {
        let (copier, mut spare) = (Copier::of(&Place::of(original)?)?, SPARE.lock());
        let len = original.len.next_power_of_two();
        let found = spare.iter().position(|((owner, memory), _)| {
            Arc::ptr_eq(owner, &copier) && memory.span().len == len
        });
        let found = found.map(|index| spare.remove(index).0.1);
        drop(spare);
        let has_handle = |memory: &Allocated| {
            Place::of(memory.span()).is_ok_and(|place| handles::of(&place, &copier).is_some())
        };
        let memory = match found.filter(has_handle) {
            Some(memory) => memory,
            None if handles::has_room_for_new(len, &copier) => {
                Allocated::new(&copier.deferred, MemoryKind::Cuda, len)?
            }
            None => return Err(error!(OutOfResources, "the GPU cannot spare {len} bytes now")),
        };
        Ok(Self { span: memory.span().take(original.len), owned: Some((copier, memory)) })
    }

    /// Where it is.
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        // If it cannot be kept, it is freed.
        _ = self.owned.take().map(|owned| SPARE.add(owned));
    }
}
