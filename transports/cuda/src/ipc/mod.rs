//! The `cuda_ipc` transport: messages between GPU buffers on one host.

use ucs::{MemoryKind, Result, Settings};
use uct::{Attributes, Capabilities, Cost, Reach, Transport};

use crate::driver;

const ATTRIBUTES: Attributes = Attributes {
    name: "cuda_ipc",
    aliases: &["cuda"],
    capabilities: Capabilities::MOVER,
    reach: Reach::Host,
    memory: &[MemoryKind::Cuda, MemoryKind::CudaManaged],
    cost: Cost { latency: 6000.0, overhead: 1000.0, bandwidth: 400.0 },
    max_frame: 0,
    fragment: 0,
};

/// Moves messages between GPU buffers on one host, without passing through the host's memory.
pub struct CudaIpc(());

impl CudaIpc {
    /// Loads the driver without starting it. The error says why there is none to use.
    pub fn new(_settings: &Settings) -> Result<Self> {
        driver::load().map(|_| Self(()))
    }
}

impl Transport for CudaIpc {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }
}
