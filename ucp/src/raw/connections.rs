//! Handles on peers, listeners, and questions about paths.
//!
//! A [`PeerId`] is valid while the application holds a handle on it. Each call that returns one adds a
//! handle, and all handles on one worker address share one connection, one order and one byte stream.

use std::net::SocketAddr;
use std::time::Instant;

use ucs::slab::Key;
use ucs::{Error, MemoryKind, OsContext, Result, error};
use uct::{Attributes, Channel, Reach};

use super::{Completion, ConnectionHandler, ConnectionRequest, Data, Entered, PeerId, Started};
use crate::engine::Timer;
use crate::engine::request::{Flags, State};
use crate::proto::select::Case;
use crate::{Address, Counter, Protocol};

/// Names a listener on its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenerId(Key);

/// The way that a message takes.
#[derive(Clone, Debug)]
pub struct Path {
    /// The protocol.
    pub protocol: Protocol,
    /// The transport that carries the data.
    pub transport: &'static str,
    /// The estimated time one way, in nanoseconds.
    pub estimate: f64,
    /// Why each protocol that serves no size is not used.
    pub rejected: Vec<(Protocol, String)>,
    /// Why a message to or from this peer last had to leave its path, if one has.
    pub fallback: Option<Error>,
    /// Whether this is the connection's choice. Until there is one, it is a forecast.
    pub connected: bool,
}

impl Entered<'_> {
    /// A handle on the worker at `address`. Nothing is opened until it is used.
    pub fn endpoint(&self, address: &Address) -> Result<PeerId> {
        self.inspect().endpoint(address)
    }

    /// A handle on whichever worker accepts us through the listener at `address`. Operations wait for
    /// that, and fail if the server rejects us.
    pub fn connect(&self, address: SocketAddr, private_data: &[u8]) -> Result<PeerId> {
        self.connect_from(None, address, private_data)
    }

    /// As [`Entered::connect`], from the `local` address if there is one. Its port may be zero.
    pub fn connect_from(
        &self,
        local: Option<SocketAddr>,
        address: SocketAddr,
        private_data: &[u8],
    ) -> Result<PeerId> {
        self.engine().knock(local, address, private_data)
    }

    /// This end's socket address, if the connection was made through a listener.
    pub fn local_address(&self, peer: PeerId) -> Option<SocketAddr> {
        self.inspect().peers.get(peer.0)?.local_address.as_deref().copied()
    }

    /// Admits a client, and returns a handle on it. When either side closes, the other sees `Closed`.
    pub fn accept(&self, request: ConnectionRequest) -> Result<PeerId> {
        self.engine().admit(request)
    }

    /// A handle on the worker at the other end of a `channel` that the application has set up itself.
    /// `name` is not zero, and differs for each peer.
    ///
    /// # Safety
    /// The channel keeps [its contract](Channel), as the spans that it hands out are read and written.
    pub unsafe fn attach(
        &self,
        name: u64,
        channel: Box<dyn Channel>,
        attributes: Attributes,
    ) -> Result<PeerId> {
        let mut engine = self.engine();
        let (id, paths) =
            (engine.add_paired_peer(name), engine.context.paths(attributes, Vec::new()));
        engine
            .open_link(id, channel, paths, Vec::new())
            .inspect_err(|_| engine.release(id, false))
            .map(|()| id)
    }

    /// Adds a handle on a peer, such as the sender of an active message.
    pub fn retain(&self, peer: PeerId) -> Result<()> {
        let mut engine = self.inspect();
        engine
            .peers
            .get_mut(peer.0)
            .map(|peer| peer.handles += 1)
            .ok_or_else(|| error!(PeerLost, "the endpoint is closed"))
    }

    /// Gives up a handle. With the last, receives that name the peer are cancelled, while sends go on,
    /// unless `force` cancels them and breaks the connection.
    pub fn release(&self, peer: PeerId, force: bool) {
        self.engine().release(peer, force);
    }

    /// Flushes `peer` and gives up a handle. It fails if that takes longer than `UCR_CLOSE_TIMEOUT`, and
    /// succeeds if the peer had failed before the call.
    pub fn close(&self, peer: PeerId, completion: impl FnOnce() -> Option<Completion>) -> Started {
        let mut engine = self.engine();
        let at_once =
            if engine.live(peer).is_err() { Some(Ok(())) } else { engine.flush_at_once(peer) };
        let started = at_once.map(Started::from).unwrap_or_else(|| {
            engine.start_on(peer, Data::empty(), completion, |engine, id| {
                engine.timers.insert((
                    Instant::now() + engine.context.settings.close_timeout,
                    Timer::Close(id.to_bits()),
                ));
                engine.flush(peer, id);
            })
        });
        engine.release(peer, false);
        started
    }

    /// Connects, and completes with the cause when the peer fails or closes its worker. It ends with
    /// `Cancelled` if it is cancelled, or the last handle is given up.
    pub fn watch(&self, peer: PeerId, completion: impl FnOnce() -> Option<Completion>) -> Started {
        self.engine().start_on(peer, Data::empty(), completion, |engine, id| {
            let request = &mut engine.requests[id];
            (request.state, request.flags) = (State::Watching, Flags::PASSIVE);
            engine.connect(peer);
        })
    }

    /// Sets what logs each peer's failure, on any thread. It must not enter the worker. Its flag says that
    /// the connection was closed on purpose, or is [watched](Entered::watch).
    pub fn on_peer_failure(&self, hook: fn(&Error, bool)) {
        self.inspect().on_failure = hook;
    }

    /// Why the peer has failed, if it has.
    pub fn failure(&self, peer: PeerId) -> Option<Error> {
        self.inspect().live(peer).err()
    }

    /// Whether the connection to the peer is open.
    pub fn is_connected(&self, peer: PeerId) -> bool {
        self.inspect().link(peer).is_some()
    }

    /// The number that stands for the peer as a message's source: the [id](Address::id) in its address,
    /// or a random one for a connection made through a listener.
    pub fn name(&self, peer: PeerId) -> u64 {
        self.inspect().peers.get(peer.0).map_or(0, |peer| peer.name)
    }

    /// Listens for clients on `address`, and returns the address that was bound.
    pub fn listen(
        &self,
        address: SocketAddr,
        handler: ConnectionHandler,
    ) -> Result<(ListenerId, SocketAddr)> {
        let engine = &mut *self.engine();
        engine.context.check_fork()?;
        let key = engine.wiring.listen(&address.into(), Some(handler), &engine.poller)?;
        let bound =
            engine.wiring.listeners[key].socket.local_addr().os("find a listener's address")?;
        Ok((ListenerId(key), bound.as_socket().unwrap_or(address)))
    }

    /// Stops listening. Clients that the handler has not been given yet are rejected.
    pub fn stop_listening(&self, ListenerId(key): ListenerId) {
        let listening = self.engine().wiring.listeners.remove(key);
        // The handler may hold things that enter the worker as they go.
        drop(listening);
    }

    /// The way that `size` bytes take from memory of one kind here to memory of another at `peer`.
    pub fn path(
        &self,
        peer: PeerId,
        size: usize,
        from: MemoryKind,
        to: MemoryKind,
    ) -> Result<Path> {
        let engine = &mut *self.inspect();
        let (me, context) = (engine.wiring.address.clone(), engine.context.clone());
        let peer = engine.live(peer)?;
        let reach = match peer.address.as_deref() {
            Some(address) if address.id == me.id => Reach::Worker,
            Some(address) if address.kernel == me.kernel && address.local => Reach::Host,
            _ => Reach::Network,
        };
        let link = peer.link.as_deref();
        let paths = link.map(|link| link.paths.clone()).or_else(|| context.likely_paths(reach));
        let paths =
            paths.ok_or_else(|| error!(Unreachable, "{} is not connected yet", peer.label()))?;
        let table = paths.table(Case::new(from, to));
        let range = table.at(size);
        Ok(Path {
            protocol: range.protocol,
            transport: range.transport,
            estimate: range.estimate(size),
            rejected: table.rejected.clone(),
            fallback: link.and_then(|link| link.fallback.clone()),
            connected: link.is_some(),
        })
    }

    /// How many of this worker's connections are open, and how many it has opened in all.
    pub fn connections(&self) -> (usize, u32) {
        let engine = self.inspect();
        (engine.peers.iter().filter(|(_, peer)| peer.link.is_some()).count(), engine.links_opened)
    }

    /// What this worker has sent, for each transport and protocol that it has used.
    pub fn counters(&self) -> Vec<Counter> {
        let engine = self.inspect();
        let mut counters = engine.counters.clone();
        engine
            .peers
            .iter()
            .filter_map(|(_, peer)| peer.link.as_ref())
            .for_each(|link| counters.absorb(&link.tally));
        counters.into_vec()
    }
}
