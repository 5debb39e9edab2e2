//! Asking AMD's HSA runtime, on which HIP and the rest of ROCm stand. The numbers are from `hsa.h` and
//! `hsa_ext_amd.h`.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::Runtime;
use crate::os::{Library, is_readable};

const SUCCESS: u32 = 0;
const POINTER_TYPE_UNKNOWN: u32 = 0;
const POINTER_TYPE_LOCKED: u32 = 2;
const AGENT_INFO_DEVICE: u32 = 17;
const AGENT_INFO_MEMORY_PROPERTIES: u32 = 0xa114;
const DEVICE_TYPE_CPU: u64 = 0;
const DEVICE_TYPE_GPU: u64 = 1;
/// The header's value, 1, is the number of the bit.
const AGENT_IS_APU: u64 = 1 << 1;

/// The start of `hsa_amd_pointer_info_t`. The runtime fills no more than `size` bytes.
#[derive(Default)]
#[repr(C)]
struct PointerInfo {
    size: u32,
    kind: u32,
    /// Two base addresses, the length and the user's data.
    _unused: [usize; 4],
    owner: u64,
}

type Unused = *mut c_void;

struct Rocm {
    pointer_info: unsafe extern "C" fn(*const u8, &mut PointerInfo, Unused, Unused, Unused) -> u32,
    agent_info: unsafe extern "C" fn(agent: u64, attribute: u32, value: &mut u64) -> u32,
}

pub fn open(library: &Library) -> Option<Box<dyn Runtime>> {
    // SAFETY: the fields have the functions' types.
    unsafe {
        Some(Box::new(Rocm {
            pointer_info: library.function(c"hsa_amd_pointer_info")?,
            agent_info: library.function(c"hsa_agent_get_info")?,
        }))
    }
}

impl Rocm {
    fn attribute(&self, agent: u64, attribute: u32) -> Option<u64> {
        let mut value = 0;
        // SAFETY: the agent is the runtime's, and neither attribute is longer than the value.
        (agent != 0 && unsafe { (self.agent_info)(agent, attribute, &mut value) } == SUCCESS)
            .then_some(value)
    }

    fn is_apu(&self, agent: u64) -> bool {
        self.attribute(agent, AGENT_INFO_MEMORY_PROPERTIES).is_some_and(|it| it & AGENT_IS_APU != 0)
    }
}

impl Runtime for Rocm {
    fn is_device_memory(&self, address: *const u8) -> bool {
        let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() };
        // SAFETY: any address may be asked about. Before `hsa_init` the call only fails.
        let status =
            unsafe { (self.pointer_info)(address, &mut info, null_mut(), null_mut(), null_mut()) };
        if status != SUCCESS || matches!(info.kind, POINTER_TYPE_UNKNOWN | POINTER_TYPE_LOCKED) {
            return false;
        }
        match self.attribute(info.owner, AGENT_INFO_DEVICE) {
            Some(DEVICE_TYPE_CPU) => false,
            // The processor may reach it across the bus, but nothing would order that with the GPU.
            Some(DEVICE_TYPE_GPU) if !self.is_apu(info.owner) => true,
            _ => !is_readable(address),
        }
    }
}
