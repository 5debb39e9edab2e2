//! The TCP transport: frames over the connection's own socket.
//!
//! Its speed is a matter of system calls and copies. A lone frame is written at once, a burst is
//! gathered into one write, one read yields many frames, and a long frame is read straight into the
//! receiver's buffer.

mod channel;
mod input;
mod liveness;
mod output;
mod system;
mod wire;

use std::io;
use std::time::Duration;

use ucs::os::Socket;
use ucs::{MemoryKind, OsContext, Result, Settings, error, log};
use uct::{Attributes, Capabilities, Channel, Control, Cost, Interface, Reach, Token, Transport};

use crate::channel::TcpChannel;
use crate::liveness::Liveness;

const ATTRIBUTES: Attributes = Attributes {
    name: "tcp",
    aliases: &[],
    capabilities: Capabilities::CHANNEL.union(Capabilities::KERNEL),
    reach: Reach::Network,
    memory: &[MemoryKind::Host],
    cost: Cost { latency: 3000.0, overhead: 1500.0, bandwidth: 4.0 },
    max_frame: wire::MAX_FRAME,
    fragment: 1 << 20,
};

/// The transport.
#[derive(Clone)]
pub struct Tcp {
    network_timeout: Duration,
}

impl Tcp {
    /// A transport whose channels give up on a network that is silent for
    /// [`Settings::network_timeout`].
    pub fn new(settings: &Settings) -> Self {
        Self { network_timeout: settings.network_timeout }
    }
}

impl Transport for Tcp {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn interface(&self) -> Result<Box<dyn Interface>> {
        Ok(Box::new(self.clone()))
    }
}

impl Interface for Tcp {
    fn channel(&mut self, control: Control, _: Token) -> Result<Box<dyn Channel>> {
        let Control::Socket(socket) = control else {
            return Err(error!(Unsupported, "tcp does not connect a worker to itself"));
        };
        socket.set_tcp_nodelay(true).os("set TCP_NODELAY")?;
        if let Err(cause) = tune_for_one_host(&socket) {
            log!(Debug, "tcp keeps the host's congestion control: {cause}");
        }
        let liveness = Liveness::start(&socket, self.network_timeout).os("set TCP keepalive")?;
        Ok(Box::new(TcpChannel::new(socket, liveness)))
    }
}

/// Within a host nothing congests, and an algorithm that models the path, such as BBR, only holds
/// data back. Reno is always built in and open to every user.
fn tune_for_one_host(socket: &Socket) -> io::Result<()> {
    let ip = |address: socket2::SockAddr| address.as_socket().map(|at| at.ip().to_canonical());
    let (local, peer) = (ip(socket.local_addr()?), ip(socket.peer_addr()?));
    if local == peer || peer.is_some_and(|peer| peer.is_loopback()) {
        socket.set_tcp_congestion(b"reno")?;
    }
    Ok(())
}
