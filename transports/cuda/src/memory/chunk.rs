//! Chunks of GPU memory that UCR creates or maps.

use std::ffi::c_void;

use cudarc::driver::sys;
use ucs::{Result, Span};

use crate::driver::call::{call, get, status};
use crate::driver::pointer::location;

/// The driver maps GPU memory in pages of this size.
pub const PAGE: usize = 2 << 20;

/// One chunk of virtual memory, mapped for one device. It belongs to no context, and unmapping it waits
/// for no kernel.
pub struct Chunk {
    address: u64,
    size: usize,
}

impl Chunk {
    /// New memory that can be exported as a descriptor, and registered with a network adapter where the
    /// GPU allows. `size` is a multiple of [`PAGE`].
    pub fn create(ordinal: i32, size: usize) -> Result<Self> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as RDMA;
        // SAFETY: all zeros is valid for each field, and the call needs no context.
        unsafe {
            let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
            properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.requestedHandleTypes = DESCRIPTOR;
            properties.location = location(ordinal);
            properties.allocFlags.gpuDirectRDMACapable =
                (get!(cuDeviceGetAttribute(RDMA, ordinal)) == Ok(1)).into();
            Self::map(get!(cuMemCreate(size, &properties, 0))?, ordinal, size)
        }
    }

    /// Maps another process's chunk.
    ///
    /// # Safety
    /// `shared` is what `cuMemImportFromShareableHandle` expects for `kind`.
    pub unsafe fn import(
        shared: *mut c_void,
        kind: sys::CUmemAllocationHandleType,
        ordinal: i32,
        size: usize,
    ) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::map(get!(cuMemImportFromShareableHandle(shared, kind))?, ordinal, size) }
    }

    /// Takes `handle` over.
    unsafe fn map(
        handle: sys::CUmemGenericAllocationHandle,
        ordinal: i32,
        size: usize,
    ) -> Result<Self> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(ordinal), flags };
        // SAFETY: the range is this function's own, and the driver checks `size` against the handle.
        unsafe {
            let mapped = get!(cuMemAddressReserve(size, 0, 0, 0)).and_then(|address| {
                let chunk = Self { address, size };
                call!(cuMemMap(address, size, 0, handle, 0))?;
                call!(cuMemSetAccess(address, size, &access, 1)).map(|()| chunk)
            });
            status!(cuMemRelease(handle));
            mapped
        }
    }
}

impl uct::Allocation for Chunk {
    fn span(&self) -> Span {
        Span::new(self.address as *const u8, self.size)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: the range is this chunk's, and no copy uses it.
        unsafe {
            status!(cuMemUnmap(self.address, self.size));
            status!(cuMemAddressFree(self.address, self.size));
        }
    }
}

/// A chunk that is shared as a file descriptor.
pub const DESCRIPTOR: sys::CUmemAllocationHandleType = sys::CUmemAllocationHandleType_enum(1);
/// A chunk that is shared as 64 bytes, which CUDA 12.3 brought.
pub const FABRIC: sys::CUmemAllocationHandleType = sys::CUmemAllocationHandleType_enum(8);
