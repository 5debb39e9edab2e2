//! One worker's use of the rails: the queues that all its channels and movers share.
//!
//! Its descriptor is a set of the completion channels and of the channels' control sockets. So a channel
//! needs no descriptor of its own, and learns of its socket's news with no system call.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use ucs::os::Poller;
use ucs::{Result, error};
use uct::{Channel, Control, Interface, Mover, Peer, Reach, Token};

use crate::channel::{RcChannel, SocketPath};
use crate::datagram::{Datagrams, Timers};
use crate::fabric::Fabric;
use crate::mover::RdmaMover;
use crate::queues::Queues;

/// The poller's keys for a failure, and for the first rail. A socket's is its descriptor.
const FAILURE: u64 = 1 << 32;
const RAILS: u64 = FAILURE + 1;

/// A socket with news is usually wiring up, or standing in for the rails, so more is about to come.
/// This many polls then look at the sockets too.
const SOCKET_POLLS: u32 = 1024;

pub struct RcInterface {
    queues: Arc<Queues>,
    poller: Arc<Poller>,
    /// By key, each socket's connection and the flag that tells its channel of news. The entry of one
    /// that has closed lasts until its descriptor's number is used for another.
    watched: FxHashMap<u64, (Token, Arc<AtomicBool>)>,
    /// The connections whose sockets have news that is not yet reported.
    rung: Vec<Token>,
    socket_polls: u32,
    sockets: Box<dyn Interface>,
    /// Whether the control socket may carry a connection's data once its rails have failed.
    falls_back: bool,
    fabric: Arc<Fabric>,
}

impl RcInterface {
    pub fn new(
        (fabric, timers): (Arc<Fabric>, &Arc<Timers<Datagrams>>),
        sockets: Box<dyn Interface>,
        falls_back: bool,
    ) -> Result<Self> {
        let poller = Arc::new(Poller::new()?);
        poller.watch(&fabric.failure, FAILURE, false)?;
        let ports = fabric.rails.iter().map(|rail| &rail.port);
        let queues = Arc::new(Queues::new(ports, (&poller, RAILS), timers, &fabric.settings));
        let (watched, rung, socket_polls) = Default::default();
        Ok(Self { queues, poller, watched, rung, socket_polls, sockets, falls_back, fabric })
    }
}

impl Interface for RcInterface {
    fn channel(&mut self, control: Control, token: Token) -> Result<Box<dyn Channel>> {
        let (socket, has_rung) =
            (self.sockets.channel(control, token)?, Arc::<AtomicBool>::default());
        if let Some(descriptor) = socket.descriptor() {
            let key = descriptor.as_raw_fd() as u64;
            self.poller.watch(descriptor, key, true)?;
            self.watched.insert(key, (token, has_rung.clone()));
        }
        let (fabric, socket) = (self.fabric.clone(), SocketPath::new(socket, has_rung));
        Ok(Box::new(RcChannel::new(fabric, &self.queues, token, socket, self.falls_back)?))
    }

    fn mover(&mut self, peer: &Peer, token: Token) -> Result<Box<dyn Mover>> {
        if peer.reach == Reach::Worker || peer.descriptors {
            return Err(error!(Unsupported, "the peer is reached through memory"));
        }
        Ok(Box::new(RdmaMover::new(
            self.fabric.clone(),
            self.queues.clone(),
            (token, peer.identity),
        )))
    }

    fn poll(&mut self, ready: &mut Vec<Token>) {
        if self.socket_polls > 0 {
            self.socket_polls -= 1;
            self.notified();
        }
        ready.append(&mut self.rung);
        self.queues.poll(ready);
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn notified(&mut self) {
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            for key in self.poller.ready() {
                has_more = true;
                if let Some(rail) = key.checked_sub(RAILS) {
                    self.queues.completions(rail as u8).take_events();
                } else if let Some((token, has_rung)) = self.watched.get(&key) {
                    has_rung.store(true, Relaxed);
                    self.rung.push(*token);
                    self.socket_polls = SOCKET_POLLS;
                }
            }
        }
    }

    fn arm(&mut self) -> bool {
        self.notified();
        self.rung.is_empty() && self.queues.arm()
    }
}
