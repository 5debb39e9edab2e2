//! The devices. An ordinal is a process's name for one; its physical index is everyone's.

use crate::driver::{driver, setting};
use crate::status::{Error, Out, Outcome, require};
use std::ffi::c_char;

pub const COUNT: usize = 8;
pub const MULTIPROCESSORS: u32 = 10;
pub const THREADS_EACH: u32 = 1024;

#[derive(Default)]
pub struct Devices {
    /// The physical device behind each ordinal.
    visible: Vec<usize>,
}

impl Devices {
    pub fn discover() -> Outcome<Self> {
        let visible = visible();
        require(!visible.is_empty(), Error::NoDevice)?;
        Ok(Self { visible })
    }

    pub fn physical(&self, ordinal: i32) -> Outcome<usize> {
        self.visible.get(ordinal as usize).copied().ok_or(Error::InvalidDevice)
    }

    pub fn ordinal(&self, physical: usize) -> Outcome<i32> {
        let ordinal = self.visible.iter().position(|&visible| visible == physical);
        Ok(ordinal.ok_or(Error::InvalidDevice)? as i32)
    }
}

/// `CUDA_VISIBLE_DEVICES` is read up to the first entry that names no device.
fn visible() -> Vec<usize> {
    let count = setting("FAKE_CUDA_DEVICES", 2).min(COUNT);
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return (0..count).collect() };
    let named = |entry: &str| {
        (0..count).find(|&physical| {
            let digits: String = uuid(physical).iter().map(|byte| format!("{byte:02x}")).collect();
            let prefix = entry.strip_prefix("GPU-").map(|rest| rest.replace('-', ""));
            entry.parse() == Ok(physical) || prefix.is_some_and(|text| digits.starts_with(&text))
        })
    };
    list.split(',').map_while(|entry| named(entry.trim())).take(count).collect()
}

fn uuid(physical: usize) -> [u8; 16] {
    [0xf0 + physical as u8; 16]
}

pub fn capacity() -> usize {
    setting("FAKE_CUDA_MEMORY_MIB", 2048) << 20
}

/// Whether one physical device can map the other's memory.
pub fn reaches(from: usize, to: usize) -> bool {
    from == to || setting("FAKE_CUDA_PEER_ACCESS", 1) != 0
}

fn write_text(text: &str, buffer: *mut c_char, length: i32) -> Outcome {
    require(!buffer.is_null() && length > 0, Error::InvalidValue)?;
    let count = text.len().min(length as usize - 1);
    // SAFETY: the caller's buffer holds `length` bytes.
    unsafe {
        buffer.copy_from(text.as_ptr().cast(), count);
        buffer.add(count).write(0);
    }
    Ok(())
}

export! {
    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(driver()?.devices.visible.len() as i32)
    }
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        driver()?.devices.physical(ordinal)?;
        device.set(ordinal)
    }
    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(result: Out<[u8; 16]>, ordinal: i32) {
        result.set(uuid(driver()?.devices.physical(ordinal)?))
    }
    fn cuDeviceGetName(name: *mut c_char, length: i32, ordinal: i32) {
        driver()?.devices.physical(ordinal)?;
        write_text("Stand-in GPU", name, length)
    }
    fn cuDeviceGetPCIBusId(id: *mut c_char, length: i32, ordinal: i32) {
        write_text(&format!("0000:f{}:00.0", driver()?.devices.physical(ordinal)?), id, length)
    }
    fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: i32) {
        driver()?.devices.physical(ordinal)?;
        bytes.set(capacity())
    }
    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, ordinal: i32) {
        let physical = driver()?.devices.physical(ordinal)?;
        value.set(match attribute {
            16 => MULTIPROCESSORS as i32,
            39 => THREADS_EACH as i32,
            // PCI bus, then compute capability.
            33 => 0xf0 + physical as i32,
            75 => 9,
            // Mapped host memory, unified addressing, managed memory and concurrent access to it,
            // host pointers to registered memory, host registration, virtual memory and its
            // descriptors, pools, 64-bit stream operations, and fabric handles, which the real
            // driver also claims and then refuses.
            19 | 41 | 83 | 89 | 91 | 99 | 102 | 103 | 115 | 122 | 128 => 1,
            _ => 0,
        })
    }
    fn cuDeviceGetP2PAttribute(value: Out<i32>, _attribute: u32, ordinal: i32, peer: i32) {
        let devices = &driver()?.devices;
        let (from, to) = (devices.physical(ordinal)?, devices.physical(peer)?);
        require(from != to, Error::InvalidDevice)?;
        value.set(reaches(from, to).into())
    }
    fn cuDeviceCanAccessPeer(result: Out<i32>, ordinal: i32, peer: i32) {
        let devices = &driver()?.devices;
        let (from, to) = (devices.physical(ordinal)?, devices.physical(peer)?);
        result.set((from != to && reaches(from, to)).into())
    }
}
