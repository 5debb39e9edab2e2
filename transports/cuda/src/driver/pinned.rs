//! Pinned host memory. The pages are UCR's own and are only registered with the driver, so they stay
//! valid when their context is destroyed.

use std::sync::atomic::AtomicU32;

use cudarc::driver::sys;
use ucs::os::Mapping;
use ucs::{Result, Span};

use super::binding::Bound;
use super::call::{call, get, status};
use super::pointer::id_at;

/// Zeroed host memory that the GPU can read and write. It is dropped only once its context is gone.
pub struct Pinned {
    pages: Mapping,
    id: u64,
    on_device: u64,
}

impl Pinned {
    pub fn new(_bound: &Bound, len: usize) -> Result<Self> {
        let pages = Mapping::private(len)?;
        let address = pages.span().address.cast();
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: a context is current, and the pages outlive their registration.
        let on_device = unsafe {
            // After a fork, a write would otherwise move this process to a copy of the pinned page.
            libc::madvise(address, len, libc::MADV_DONTFORK);
            call!(cuMemHostRegister_v2(address, len, flags))?;
            get!(cuMemHostGetDevicePointer_v2(address, 0))?
        };
        Ok(Self { id: id_at(address.cast()), pages, on_device })
    }

    pub fn is_registered(&self) -> bool {
        id_at(self.span().address) == self.id
    }

    pub fn span(&self) -> Span {
        self.pages.span()
    }

    /// Its address as the GPU sees it.
    pub fn on_device(&self) -> u64 {
        self.on_device
    }

    pub fn words(&self) -> &[AtomicU32] {
        let Span { address, len } = self.pages.span();
        // SAFETY: the pages are aligned and live, and are shared only through these atomics.
        unsafe { std::slice::from_raw_parts(address.cast(), len / size_of::<AtomicU32>()) }
    }

    /// Frees it sooner, which is a [blocking call](crate::deferred). Its context is bound.
    pub fn release(self, _bound: &Bound) {
        // SAFETY: it is registered in the current context, and its owner is done with it.
        unsafe { status!(cuMemHostUnregister(self.span().address.cast())) };
    }
}
