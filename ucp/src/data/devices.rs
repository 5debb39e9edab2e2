//! A context's devices, and which of them a piece of memory belongs to.

use std::sync::Arc;

use ucs::{MemoryKind, Result, Span, error, other_gpus};
use uct::{Device, Transport};

/// The kind of a piece of memory, and unless that is the host's, its device.
#[derive(Clone, Default)]
pub struct Residence {
    pub kind: MemoryKind,
    pub device: Option<Arc<dyn Device>>,
}

/// Each device with the kinds of memory that it has.
#[derive(Clone, Default)]
pub struct Devices(Vec<(Arc<dyn Device>, &'static [MemoryKind])>);

impl Devices {
    pub fn of(transports: &[Arc<dyn Transport>]) -> Self {
        let with_kinds = |it: &Arc<dyn Transport>| Some((it.device()?, it.attributes().memory));
        Self(transports.iter().filter_map(with_kinds).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first device that has `kind` of memory.
    pub fn with(&self, kind: MemoryKind) -> Result<&Arc<dyn Device>> {
        let found = self.0.iter().find(|(_, kinds)| kinds.contains(&kind));
        let none = || error!(Unsupported, "no GPU transport is in use; `ucr info` says why");
        found.map(|(device, _)| device).ok_or_else(none)
    }

    /// Whether `len` bytes could be anything but host memory, as far as it pays to ask.
    #[inline(always)]
    pub fn may_hold(&self, len: usize) -> bool {
        !self.0.is_empty() || other_gpus::is_checked(len)
    }

    /// Where `span` is. The memory of a GPU that UCR cannot use is an error.
    #[inline(always)]
    pub fn locate(&self, span: Span) -> Result<Residence> {
        match self.may_hold(span.len) && span.len > 0 {
            true => self.ask(span),
            false => Ok(Residence::default()),
        }
    }

    /// One device's memory is unreadable to another, so a claim outweighs an error.
    fn ask(&self, span: Span) -> Result<Residence> {
        let mut unclaimed = Ok(Residence::default());
        for (device, _) in &self.0 {
            match device.locate(span) {
                Ok(MemoryKind::Host) => {}
                Ok(kind) => return Ok(Residence { kind, device: Some(device.clone()) }),
                Err(error) => unclaimed = unclaimed.and(Err(error)),
            }
        }
        other_gpus::check(span).and(unclaimed)
    }
}
