//! Mappings of other processes' GPU memory.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use ucs::{Result, Span, error, lock};
use uct::Allocation;

use super::wire::{Block, Region, Share};
use crate::copy::copier::Copier;
use crate::driver::call::{call, status};
use crate::driver::context::ordinal_of;
use crate::driver::pointer::Place;
use crate::memory::chunk::{Chunk, DESCRIPTOR, FABRIC};

/// One block of a peer's, mapped for one device. It stays allocated while it is, even if the peer frees it.
pub enum Import {
    Classic(Arc<Copier>, Span),
    Chunk(Chunk),
}

/// Part of a block, mapped for the application.
pub struct View {
    _import: Import,
    span: Span,
}

impl Import {
    /// Maps `block` for the device of `near`, a live context.
    pub fn open(block: &Block, descriptor: Option<&OwnedFd>, near: &Copier) -> Result<Self> {
        let size = (block.end - block.base) as usize;
        let (shared, kind) = match (&block.share, descriptor) {
            (Share::Classic(handle), _) => return Self::open_classic(handle, size, near),
            (Share::Fabric(handle), _) => (handle.as_ptr() as *mut _, FABRIC),
            (Share::Descriptor, Some(descriptor)) => (descriptor.as_raw_fd() as *mut _, DESCRIPTOR),
            (Share::Descriptor, None) => return Err(error!(Unsupported, "it has no IPC handle")),
        };
        let _bound = near.context.bind()?;
        // SAFETY: a fabric handle is passed by address, and a descriptor by value.
        unsafe { Chunk::import(shared, kind, near.context.ordinal, size) }.map(Self::Chunk)
    }

    /// As [`Import::open`] with no descriptor, for the kernels of `near` itself.
    pub fn open_for_kernels(block: &Block, near: &Arc<Copier>) -> Result<Self> {
        let import = Self::open(block, None, near)?;
        match import.elsewhere(near) {
            None => Ok(import),
            Some(_) => {
                Err(error!(Unsupported, "another CUDA context on this GPU maps the peer's memory"))
            }
        }
    }

    fn open_classic(handle: &[u8; 64], size: usize, near: &Copier) -> Result<Self> {
        let (copier, mut address) = (importer(near.context.ordinal)?, 0);
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let _bound = copier.context.bind()?;
        // SAFETY: a context is current, and the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        let import = Self::Classic(copier, Span::new(address as *const u8, size));
        // The size is the peer's word.
        Place::of(import.span()).map(|_| import)
    }

    pub fn span(&self) -> Span {
        match self {
            Self::Classic(_, span) => *span,
            Self::Chunk(chunk) => chunk.span(),
        }
    }

    /// The context that has it, unless the kernels of `near`, which is on its device, can reach it.
    pub fn elsewhere(&self, near: &Arc<Copier>) -> Option<&Copier> {
        match self {
            Self::Classic(own, _) if !Arc::ptr_eq(own, near) => Some(own),
            _ => None,
        }
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Self::Classic(copier, span) = self {
            let address = span.address as u64;
            // SAFETY: the mapping is open in the current context, and no copy uses it.
            copier.deferred.defer(move |_| _ = unsafe { status!(cuIpcCloseMemHandle(address)) });
        }
    }
}

impl View {
    /// Maps `region` in the calling thread's context, else in one on its own GPU.
    pub fn open(region: &Region) -> Result<Self> {
        let [block] = &region.blocks[..] else {
            return Err(error!(Unsupported, "it is not within one allocation"));
        };
        let near = Copier::current_or(ordinal_of(region.uuid).unwrap_or(0))?;
        let import = Import::open_for_kernels(block, &near)?;
        let span =
            import.span().skip((region.start - block.base) as usize).take(region.len() as usize);
        Ok(Self { _import: import, span })
    }
}

impl Allocation for View {
    fn span(&self) -> Span {
        self.span
    }
}

/// The context that opens classic handles for a device. The driver refuses a second one, but lets the
/// device's other contexts copy to and from its mappings.
fn importer(ordinal: i32) -> Result<Arc<Copier>> {
    static IMPORTERS: Mutex<Vec<Arc<Copier>>> = Mutex::new(Vec::new());
    let mut importers = lock(&IMPORTERS);
    importers.retain(|copier| copier.context.is_alive());
    match importers.iter().find(|copier| copier.context.ordinal == ordinal) {
        Some(copier) => Ok(copier.clone()),
        None => Copier::on_device(ordinal).inspect(|copier| importers.push(copier.clone())),
    }
}
