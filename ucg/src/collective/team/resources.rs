//! What all the teams of one rank share.

use std::sync::{Arc, Mutex, OnceLock};

use ucr_cuda::CudaCopy;
use ucs::lock;
use uct::{Device, Transport};

use super::counters::Counters;
use super::roster::Roster;
use crate::collective::shared::Segment;

pub struct Resources {
    pub roster: Arc<Roster>,
    /// Set by the founding team, if the host's ranks can share memory.
    pub segment: OnceLock<Segment>,
    /// It is there even if the transports leave the GPU out, as a reduction must know its buffers.
    pub device: Option<Arc<dyn Device>>,
    /// Those of the teams that have gone.
    counters: Mutex<Counters>,
}

impl Resources {
    pub fn new(roster: Roster) -> Self {
        let device =
            CudaCopy::new(roster.worker().context().settings()).ok().and_then(|it| it.device());
        Self { roster: roster.into(), segment: OnceLock::new(), device, counters: Mutex::default() }
    }

    pub fn count(&self, more: &Counters) {
        lock(&self.counters).merge(more);
    }

    pub fn counters(&self) -> Counters {
        lock(&self.counters).clone()
    }
}
