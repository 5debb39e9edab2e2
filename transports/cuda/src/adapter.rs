//! What a network adapter needs to reach GPU memory itself: GPUDirect RDMA.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use cudarc::driver::sys;
use ucs::{Result, Span, error};

use crate::copy::copier::Copier;
use crate::driver::call::{call, get, own_descriptor};
use crate::driver::pointer::Place;
use crate::stream_order::retained::place_of;

/// The PCI address of the GPU that has `span`, as sysfs spells it.
pub fn pci_address(span: Span) -> Option<&'static str> {
    static BY_ORDINAL: OnceLock<Vec<Option<String>>> = OnceLock::new();
    let address = |ordinal| {
        let mut text = [0u8; 32];
        // SAFETY: the call needs no context, and the last byte stays NUL.
        unsafe { call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, ordinal)) }.ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().to_lowercase())
    };
    let ordinal = Place::at(span.address as u64)?.ordinal;
    // SAFETY: the driver has started, as it knows the memory.
    let all = || (0..unsafe { get!(cuDeviceGetCount()) }.unwrap_or(0)).map(address).collect();
    BY_ORDINAL.get_or_init(all).get(ordinal as usize)?.as_deref()
}

/// A dma-buf of `pages`, which may reach beyond both ends of a short allocation.
pub fn dma_buf(pages: Span) -> Result<OwnedFd> {
    let place = Place::at(pages.address as u64).ok_or_else(|| {
        error!(Unsupported, "no GPU allocation starts the page {:p}", pages.address)
    })?;
    let _bound = Copier::of(&place)?.context.bind()?;
    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    let (address, mut descriptor) = (pages.address as u64, -1);
    // SAFETY: a context is current, and the driver returns a new descriptor for this kind.
    unsafe {
        let result = (&raw mut descriptor).cast();
        call!(cuMemGetHandleForAddressRange(result, address, pages.len, kind, 0))?;
        Ok(own_descriptor(descriptor))
    }
}

/// Makes an adapter's finished writes to `span` visible, unless its GPU orders them by itself.
pub fn flush_writes(span: Span) -> Result<()> {
    use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING as ORDERING;
    use sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as OWNER;
    use sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;

    let place = place_of(span)?;
    // SAFETY: the call needs no context. Orderings and scopes are numbered alike.
    if unsafe { get!(cuDeviceGetAttribute(ORDERING, place.ordinal)) }? >= OWNER as i32 {
        return Ok(());
    }
    let _bound = Copier::of(&place)?.context.bind()?;
    // SAFETY: a context is current.
    unsafe { call!(cuFlushGPUDirectRDMAWrites(CURRENT, OWNER)) }
}
