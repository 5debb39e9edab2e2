//! Asking Intel's Level Zero. The numbers are from `ze_api.h`.
//!
//! A question needs a context, which a driver answers for all its allocations. One is made only for an
//! address that the processor cannot read, so host buffers never reach the runtime.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::Runtime;
use crate::os::{Library, is_readable};

const SUCCESS: u32 = 0;
const STRUCTURE_CONTEXT: u32 = 0xd;
const STRUCTURE_ALLOCATION: u32 = 0x17;
const MEMORY_UNKNOWN: u32 = 0;
const MEMORY_DEVICE: u32 = 2;
const MEMORY_SHARED: u32 = 3;
/// More than any host has: there is one for GPUs, and one for neural processors.
const MOST_DRIVERS: usize = 8;

type Handle = *mut c_void;

/// `ze_context_desc_t`.
#[derive(Default)]
#[repr(C)]
struct ContextDescription {
    structure: u32,
    next: usize,
    flags: u32,
}

/// `ze_memory_allocation_properties_t`.
#[derive(Default)]
#[repr(C)]
struct Allocation {
    structure: u32,
    next: usize,
    kind: u32,
    id: u64,
    page_size: u64,
}

struct LevelZero {
    drivers: unsafe extern "C" fn(count: &mut u32, drivers: *mut Handle) -> u32,
    create_context: unsafe extern "C" fn(Handle, &ContextDescription, &mut Handle) -> u32,
    destroy_context: unsafe extern "C" fn(Handle) -> u32,
    allocation: unsafe extern "C" fn(Handle, *const u8, &mut Allocation, *mut Handle) -> u32,
}

pub fn open(library: &Library) -> Option<Box<dyn Runtime>> {
    // SAFETY: the fields have the functions' types.
    unsafe {
        Some(Box::new(LevelZero {
            drivers: library.function(c"zeDriverGet")?,
            create_context: library.function(c"zeContextCreate")?,
            destroy_context: library.function(c"zeContextDestroy")?,
            allocation: library.function(c"zeMemGetAllocProperties")?,
        }))
    }
}

impl LevelZero {
    /// The kind of memory at `address`, if a driver knows it.
    fn kind(&self, address: *const u8) -> Option<u32> {
        let (mut count, mut drivers) = (MOST_DRIVERS as u32, [null_mut(); MOST_DRIVERS]);
        // SAFETY: there is room for `count` handles. Before `zeInit` the call only fails.
        if unsafe { (self.drivers)(&mut count, drivers.as_mut_ptr()) } != SUCCESS {
            return None;
        }
        drivers.into_iter().take(count as usize).find_map(|driver| self.ask(driver, address))
    }

    fn ask(&self, driver: Handle, address: *const u8) -> Option<u32> {
        let description = ContextDescription { structure: STRUCTURE_CONTEXT, ..Default::default() };
        let mut allocation = Allocation { structure: STRUCTURE_ALLOCATION, ..Default::default() };
        let mut context = null_mut();
        // SAFETY: the driver is the runtime's, the context is ours, and any address may be asked about.
        unsafe {
            if (self.create_context)(driver, &description, &mut context) != SUCCESS {
                return None;
            }
            let status = (self.allocation)(context, address, &mut allocation, null_mut());
            (self.destroy_context)(context);
            (status == SUCCESS && allocation.kind != MEMORY_UNKNOWN).then_some(allocation.kind)
        }
    }
}

impl Runtime for LevelZero {
    fn is_device_memory(&self, address: *const u8) -> bool {
        let kind = (!is_readable(address)).then(|| self.kind(address)).flatten();
        if kind == Some(MEMORY_SHARED) {
            // It is on the GPU, and the driver's fault handler brings it back. That would not run for a
            // copy by the kernel, or on a thread that blocks signals.
            // SAFETY: the processor may read shared memory.
            unsafe { address.read_volatile() };
        }
        kind == Some(MEMORY_DEVICE)
    }
}
