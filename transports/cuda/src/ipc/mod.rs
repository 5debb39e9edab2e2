//! The `cuda_ipc` transport: messages between GPU buffers on one host.

mod batch;
mod board;
mod bounce;
mod connection;
pub mod export;
mod import;
mod in_process;
mod receiver;
mod wire;

use std::sync::{Arc, Mutex};

use ucs::{MemoryKind, Result, Settings};
use uct::{Attributes, Capabilities, Cost, Mover, Peer, Reach, Report, TransferId, Transport};

use self::connection::Connection;
use self::import::{Cache, Imports};
use self::in_process::InProcess;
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
pub struct CudaIpc {
    cache: Arc<Mutex<Cache>>,
}

impl CudaIpc {
    /// Loads the driver without starting it. The error says why there is none to use.
    pub fn new(settings: &Settings) -> Result<Self> {
        driver::load()?;
        Ok(Self { cache: Arc::new(Mutex::new(Cache::new(settings.cuda_mapping_cache.0 as u64))) })
    }
}

impl Transport for CudaIpc {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn mover(&self, peer: &Peer) -> Result<Box<dyn Mover>> {
        Ok(match peer.same_process {
            true => Box::new(InProcess::new()),
            false => Box::new(Connection::new(*peer, Imports::new(self.cache.clone()))),
        })
    }
}

/// The end of a fetch. A copy that failed here may still work through the host; if the cause is the
/// buffer itself, that path reports it.
fn report(id: TransferId, outcome: Result<()>) -> Report {
    match outcome {
        Ok(()) => Report::Fetched(id, Ok(())),
        Err(error) => Report::Declined(id, error),
    }
}
