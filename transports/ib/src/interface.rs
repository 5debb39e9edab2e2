//! One worker's use of the rails.

use std::sync::Arc;

use ucs::{Result, error};
use uct::{Channel, Control, Interface, Mover, Peer, Reach, Token};

use crate::channel::RcChannel;
use crate::fabric::Fabric;
use crate::mover::RdmaMover;

pub struct RcInterface {
    fabric: Arc<Fabric>,
    sockets: Box<dyn Interface>,
    /// Whether the control socket may carry a connection's data once its rails have failed.
    falls_back: bool,
}

impl RcInterface {
    pub fn new(fabric: Arc<Fabric>, sockets: Box<dyn Interface>, falls_back: bool) -> Self {
        Self { fabric, sockets, falls_back }
    }
}

impl Interface for RcInterface {
    fn channel(&mut self, control: Control, token: Token) -> Result<Box<dyn Channel>> {
        let socket = self.sockets.channel(control, token)?;
        Ok(Box::new(RcChannel::new(self.fabric.clone(), socket, self.falls_back)?))
    }

    fn mover(&mut self, peer: &Peer, _: Token) -> Result<Box<dyn Mover>> {
        if peer.reach == Reach::Worker || peer.descriptors {
            return Err(error!(Unsupported, "the peer is reached through memory"));
        }
        Ok(Box::new(RdmaMover::new(self.fabric.clone())))
    }
}
