//! What `cuda_ipc` says about itself, and how its parts are opened.

use std::time::Duration;

use ucs::{MemoryKind, Result, Settings};
use uct::{
    Attributes, Buffer, Capabilities, Cost, Exposure, Interface, Mover, Peer, Reach, Token,
    Transport,
};

use super::connection::Connection;
use super::exposure::Exposed;
use super::in_process::InProcess;
use crate::copy::copier::Copier;
use crate::driver::call::load;

const ATTRIBUTES: Attributes = Attributes {
    name: "cuda_ipc",
    aliases: &["cuda"],
    capabilities: Capabilities::MOVER.union(Capabilities::ONE_SIDED),
    reach: Reach::Host,
    memory: &[MemoryKind::Cuda, MemoryKind::CudaManaged],
    cost: Cost { latency: 6000.0, overhead: 1000.0, bandwidth: 400.0 },
    max_frame: 0,
    fragment: 0,
};

/// Moves data between GPU buffers on one host, without passing through the host's memory.
pub struct CudaIpc {
    close_timeout: Duration,
}

impl CudaIpc {
    /// Loads the driver without starting it. The error says why there is none to use.
    pub fn new(settings: &Settings) -> Result<Self> {
        load().map(|_| Self { close_timeout: settings.close_timeout })
    }
}

impl Transport for CudaIpc {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn interface(&self) -> Result<Box<dyn Interface>> {
        Ok(Box::new(Connections))
    }

    unsafe fn expose(&self, buffer: Buffer, _: bool, _: bool) -> Result<Box<dyn Exposure>> {
        Ok(Box::new(Exposed::new(buffer.span, self.close_timeout)?))
    }
}

/// What a worker's movers share belongs to the process, so this holds nothing.
struct Connections;

impl Interface for Connections {
    fn mover(&mut self, peer: &Peer, _: Token) -> Result<Box<dyn Mover>> {
        Ok(match peer.same_process {
            true => Box::new(InProcess::new()),
            false => Box::new(Connection::new(*peer)),
        })
    }
}

/// A program often resets its GPU or exits next, which should not meet a mapping that is being closed.
impl Drop for CudaIpc {
    fn drop(&mut self) {
        Copier::all().iter().for_each(|copier| copier.deferred.attend(Duration::from_secs(1)));
    }
}
