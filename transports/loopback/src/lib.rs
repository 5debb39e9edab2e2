//! UCR's transport from a worker to itself. One end is both the sender and the receiver.

mod copier;
mod queue;

use ucs::{MemoryKind, Result, error};
use uct::{
    Attributes, Capabilities, Channel, Control, Cost, Interface, Mover, Peer, Reach, Token,
    Transport,
};

const ATTRIBUTES: Attributes = Attributes {
    name: "self",
    aliases: &[],
    capabilities: Capabilities::CHANNEL.union(Capabilities::MOVER).union(Capabilities::IMMEDIATE),
    reach: Reach::Worker,
    memory: &[MemoryKind::Host],
    cost: Cost { latency: 0.0, overhead: 10.0, bandwidth: 20.0 },
    max_frame: queue::MAX_FRAME,
    fragment: queue::MAX_FRAME / 2,
};

/// Frames through a queue, and whole messages in one copy, within one worker.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Loopback;

impl Loopback {
    /// The transport. It holds nothing until a channel is opened.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for Loopback {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn interface(&self) -> Result<Box<dyn Interface>> {
        Ok(Box::new(Self))
    }
}

impl Interface for Loopback {
    fn channel(&mut self, control: Control, _: Token) -> Result<Box<dyn Channel>> {
        match control {
            Control::Myself => Ok(Box::new(queue::Queue::new()?)),
            Control::Socket(_) => Err(error!(Unreachable, "the peer is another worker")),
        }
    }

    fn mover(&mut self, peer: &Peer, _: Token) -> Result<Box<dyn Mover>> {
        match peer.reach {
            Reach::Worker => Ok(Box::<copier::Copier>::default()),
            _ => Err(error!(Unreachable, "the peer is another worker")),
        }
    }
}
