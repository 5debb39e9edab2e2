//! Which transports really work here. A context opens them without starting a driver or meeting a
//! peer, so the survey does both.

use ucp::Context;
use ucs::{Error, MemoryKind, Result};
use uct::{Attributes, Capabilities};

/// The transports, the nearest reach first.
pub struct Survey {
    /// Those that work, each with a line for each of its devices.
    pub usable: Vec<(Attributes, Vec<String>)>,
    /// The others, each with the reason.
    pub unusable: Vec<(&'static str, Error)>,
}

impl Survey {
    pub fn take(context: &Context) -> Self {
        let mut survey =
            Self { usable: Vec::new(), unusable: context.unusable_transports().to_vec() };
        for transport in context.transports() {
            let attributes = *transport.attributes();
            match try_out(context, &attributes).and_then(|()| transport.describe()) {
                Ok(devices) => survey.usable.push((attributes, devices)),
                Err(reason) => survey.unusable.push((attributes.name, reason)),
            }
        }
        survey.usable.sort_by_key(|(it, _)| {
            let is_channel = it.capabilities.contains(Capabilities::CHANNEL);
            (!it.memory.contains(&MemoryKind::Host), it.reach, !is_channel, it.name)
        });
        survey
    }

    /// Whether memory of this kind can be used, or why not.
    pub fn memory(&self, kind: MemoryKind) -> Result<()> {
        let is_device = |(it, _): &(Attributes, _)| {
            it.capabilities.contains(Capabilities::DEVICE) && it.memory.contains(&kind)
        };
        if kind == MemoryKind::Host || self.usable.iter().any(is_device) {
            return Ok(());
        }
        let reason = self.unusable.iter().find(|(name, _)| name.starts_with("cuda"));
        Err(reason
            .map_or_else(|| ucs::error!(Unsupported, "no transport has it"), |it| it.1.clone()))
    }
}

/// Only a real peer shows whether the kernel lets a mover read another process.
fn try_out(context: &Context, attributes: &Attributes) -> Result<()> {
    let parts = attributes.capabilities & (Capabilities::MOVER | Capabilities::CHANNEL);
    if parts != Capabilities::MOVER {
        Ok(())
    } else if attributes.memory.contains(&MemoryKind::Host) {
        // What stops every worker is not the mover's fault, and is reported where a worker is made.
        context.worker().map_or(Ok(()), |_| crate::perf::try_mover(context, attributes))
    } else {
        context.device()?.allocate(attributes.memory[0], 1).map(drop)
    }
}
