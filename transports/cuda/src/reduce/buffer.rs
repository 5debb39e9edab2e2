//! Describing a buffer to another process in a few plain bytes, and mapping one that is so
//! described.
//!
//! A mapping keeps its owner's memory alive, and nothing says when that is freed. So it is closed
//! when its addresses turn up in another allocation, or when it has not been used for a while.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use ucs::{Result, Span, error};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::handles::{self, IpcHandle};
use super::recent::Recent;
use crate::copy::copier::Copier;
use crate::driver::context::Uuid;
use crate::driver::pointer::Place;
use crate::ipc::import::Import;
use crate::ipc::wire::{Block, Share};

static PROCESS: LazyLock<Result<u64>> = LazyLock::new(ucs::os::random_id);
static MAPPINGS: Recent<Mapping> = Recent::new();

/// GPU memory of one process, as a [`Reducer`](super::Reducer) in any process of the host can find
/// it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SharedBuffer {
    gpu: Uuid,
    process: u64,
    address: u64,
    len: u64,
    /// Its allocation.
    id: u64,
    base: u64,
    end: u64,
    /// Zeros if it has none.
    handle: IpcHandle,
}

struct Mapping {
    of: SharedBuffer,
    /// The id of the context that it is for.
    context: u64,
    import: Arc<Import>,
}

impl SharedBuffer {
    /// `span` is GPU memory, or is empty.
    pub fn describe(span: Span) -> Result<Self> {
        if span.len == 0 {
            return Ok(Self::new_zeroed());
        }
        let place = Place::of(span)?;
        let copier = Copier::of(&place)?;
        let handle = handles::of(&place, &copier).unwrap_or([0; 64]);
        let (address, len, end) = (span.address as u64, span.len as u64, place.end());
        Ok(Self {
            gpu: copier.context.uuid,
            process: PROCESS.clone()?,
            address,
            len,
            id: place.id,
            base: place.base,
            end,
            handle,
        })
    }

    /// The name of its GPU in every process.
    pub fn gpu(&self) -> Uuid {
        self.gpu
    }

    /// Whether another process may map it.
    pub fn has_handle(&self) -> bool {
        self.handle != [0; 64]
    }

    /// Where the kernels of `near` see it, and what keeps it there.
    pub(super) fn reach(&self, near: &Arc<Copier>) -> Result<(Span, Option<Arc<Import>>)> {
        let own = Span::new(self.address as *const u8, self.len as usize);
        if self.len == 0 {
            return Ok((Span::EMPTY, None));
        }
        if Ok(self.process) == *PROCESS {
            let place = Place::of(own)?;
            near.enable_peer_access(&place)?;
            return match near.context.is(place.context)
                || near.context.reaches(&place, self.address + self.len)?
            {
                true => Ok((own, None)),
                false => Err(error!(Unreachable, "one rank's GPU cannot reach another's memory")),
            };
        }
        let import = self.import(near)?;
        let span = import.span().skip(self.address.wrapping_sub(self.base) as usize).take(own.len);
        Ok((span, Some(import)))
    }

    fn import(&self, near: &Arc<Copier>) -> Result<Arc<Import>> {
        let context = near.context.id;
        let is_same = |it: &Mapping| {
            (it.of.process, it.of.id, it.context) == (self.process, self.id, context)
        };
        // Its owner may have stopped giving the handle out, so that the mapping lapses.
        if !self.has_handle() || self.end <= self.base {
            return Err(error!(
                Unsupported,
                "another process maps only memory from cudaMalloc, and no more than the GPU has free"
            ));
        }
        if let Some((known, last_use)) = MAPPINGS.lock().iter_mut().find(|it| is_same(&it.0)) {
            *last_use = Instant::now();
            return Ok(known.import.clone());
        }
        let block = Block {
            id: self.id,
            base: self.base,
            end: self.end,
            share: Share::Classic(self.handle.into()),
        };
        let import = Arc::new(Import::open_for_kernels(&block, near)?);
        MAPPINGS.lock().retain(|(Mapping { of, .. }, _)| {
            of.process != self.process
                || of.id == self.id
                || of.end <= self.base
                || self.end <= of.base
        });
        MAPPINGS.add(Mapping { of: *self, context, import: import.clone() }).map(|()| import)
    }
}
