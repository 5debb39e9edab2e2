//! Endpoints, listeners, and questions about paths.
//!
//! An [`EndpointId`] is valid while the application holds a handle on it. All endpoints to one worker share one
//! connection and one order of messages. Each has its own counterpart there, its own stream and its own requests.

use std::net::SocketAddr;

use ucs::slab::Key;
use ucs::{Error, MemoryKind, Result, error, os};
use uct::{Attributes, Channel, Reach};

use super::{Completion, ConnectionHandler, ConnectionRequest, EndpointId, Entered, Started};
use crate::address::Address;
use crate::connection::{Connection, Job};
use crate::data::Buffer;
use crate::link::Lanes;
use crate::reactor::Timer;
use crate::request::Flags;
use crate::select::{Case, Counter, Ledger, Protocol};
use crate::wireup::Wiring;
use crate::worker::{Engine, account};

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
    /// A handle on a new endpoint to the worker at `address`. Nothing is opened until it is used.
    ///
    /// Its counterpart is the endpoint that the peer makes to this worker after as many others. One that leads to its
    /// own worker is its own counterpart.
    pub fn endpoint(&self, address: &Address) -> Result<EndpointId> {
        self.new_endpoint(address, false)
    }

    /// As [`Entered::endpoint`], but an endpoint to its own worker pairs up with a neighbour: the first of all those with the
    /// second, and so on.
    pub fn endpoint_without_loopback(&self, address: &Address) -> Result<EndpointId> {
        self.new_endpoint(address, address.id == self.worker_id())
    }

    fn new_endpoint(&self, address: &Address, is_crossed: bool) -> Result<EndpointId> {
        let Engine { connections, parts } = &mut *self.inspect();
        parts.resources.check_fork()?;
        parts.wiring.check_routes(address)?;
        Ok(connections.add_endpoint(address, is_crossed, parts))
    }

    /// A handle on a new connection's one endpoint, once `begin` has set about making that.
    fn new_pair(
        &self,
        name: u64,
        begin: impl FnOnce(&mut Connection, &mut crate::connection::Parts, Key) -> Result<()>,
    ) -> Result<EndpointId> {
        let engine = &mut *self.engine();
        engine.parts.resources.check_fork()?;
        let peer = engine.connections.add_paired(name, &mut engine.parts);
        let begun = engine.on(peer.connection(), |connection, parts| {
            begin(connection, parts, peer.connection())
                .inspect_err(|error| connection.fail(error, parts))
        });
        begun.unwrap_or(Ok(())).map(|()| peer).inspect_err(|_| engine.release(peer, false))
    }

    /// A handle on whichever worker accepts us through the listener at `address`. Operations wait for
    /// that, and fail if the server rejects us.
    pub fn connect(&self, address: SocketAddr, private_data: &[u8]) -> Result<EndpointId> {
        self.connect_from(None, address, private_data)
    }

    /// As [`Entered::connect`], from the `local` address if there is one. Its port may be zero.
    pub fn connect_from(
        &self,
        local: Option<SocketAddr>,
        address: SocketAddr,
        private_data: &[u8],
    ) -> Result<EndpointId> {
        let knock = Wiring::prepare_knock(local, address, private_data)?;
        self.new_pair(os::random_id()?, |connection, parts, key| {
            connection.set_peer_address(address);
            parts.wiring.knock((key, connection.label()), knock, &mut parts.reactor);
            Ok(())
        })
    }

    /// Admits a client, and returns a handle on it. When either side closes, the other sees `Closed`.
    pub fn accept(&self, request: ConnectionRequest) -> Result<EndpointId> {
        self.new_pair(os::random_id()?, |connection, parts, key| {
            connection.set_peer_address(request.client_address());
            parts.wiring.admit((key, connection.name().get()), request, &mut parts.reactor);
            Ok(())
        })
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
    ) -> Result<EndpointId> {
        self.new_pair(name, |connection, parts, _| {
            let paths = parts.resources.paths(attributes, Vec::new());
            connection.open_link(Lanes { channel, paths, movers: Vec::new() }, parts)
        })
    }

    fn ask<T>(&self, peer: EndpointId, question: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        self.inspect().connections.get(peer.connection()).map(question)
    }

    /// This end's socket address, if the connection was made through a listener.
    pub fn local_address(&self, peer: EndpointId) -> Option<SocketAddr> {
        self.ask(peer, |connection| connection.local_address())?
    }

    /// The other end's: the listener's, or where the client called from.
    pub fn peer_address(&self, peer: EndpointId) -> Option<SocketAddr> {
        self.ask(peer, |connection| connection.peer_address())?
    }

    /// Connects, and completes once that has succeeded or failed.
    pub fn await_connection(
        &self,
        peer: EndpointId,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        if self.is_connected(peer) {
            return Ok(()).into();
        }
        self.engine().start_on(peer, Buffer::empty(), completion, |connection, parts, id| {
            parts.requests[id].mark(Flags::PASSIVE);
            connection.endpoints().note_watch(peer.number());
            connection.submit(Job::Connected(id), parts);
        })
    }

    /// Adds a handle on an endpoint, such as the one that an active message came to.
    pub fn retain(&self, peer: EndpointId) -> Result<()> {
        self.ask(peer, |connection| connection.endpoints().retain(peer.number()))
            .ok_or_else(|| self.inspect().closed())
    }

    /// Gives up a handle. With an endpoint's last, its receives and its watches are cancelled, and its unread bytes are
    /// dropped. Its sends go on, unless `force` cancels them. If no other endpoint leads to that worker, that breaks
    /// the connection.
    pub fn release(&self, peer: EndpointId, force: bool) {
        self.engine().release(peer, force);
    }

    /// Flushes `peer` and gives up a handle. It fails if that takes longer than `UCR_CLOSE_TIMEOUT`, and
    /// succeeds if the peer had failed before the call.
    pub fn close(
        &self,
        peer: EndpointId,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        self.flush_in_turn(completion, |engine, completion| {
            let at_once = engine.live(peer).map_or(Some(Ok(())), Connection::flush_at_once);
            let started = at_once.map(Started::from).unwrap_or_else(|| {
                engine.start_on(peer, Buffer::empty(), completion, |connection, parts, id| {
                    let deadline = parts.reactor.now() + parts.resources.settings().close_timeout;
                    parts.reactor.set_timer(deadline, Timer::Close(id));
                    connection.flush(id, parts);
                })
            });
            engine.release(peer, false);
            started
        })
    }

    /// Connects, and completes with the cause when the peer fails or closes its worker. It ends with
    /// `Cancelled` if it is cancelled, or the last handle is given up.
    pub fn watch(
        &self,
        peer: EndpointId,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        self.engine().start_on(peer, Buffer::empty(), completion, |connection, parts, id| {
            parts.requests[id].watch();
            connection.endpoints().note_watch(peer.number());
            connection.connect(parts);
        })
    }

    /// Sets what logs each peer's failure, on any thread. It must not enter the worker. Its flag says that
    /// the connection was closed on purpose, or is [watched](Entered::watch).
    pub fn on_peer_failure(&self, hook: fn(&Error, bool)) {
        self.inspect().parts.on_failure = hook;
    }

    /// Why the peer has failed, if it has.
    pub fn failure(&self, peer: EndpointId) -> Option<Error> {
        self.inspect().live(peer).err()
    }

    /// Whether the connection to the peer is open.
    pub fn is_connected(&self, peer: EndpointId) -> bool {
        self.ask(peer, |connection| connection.is_open()) == Some(true)
    }

    /// The number that stands for the peer as a message's source: the [id](Address::id) in its address,
    /// or a random one for a connection made through a listener.
    pub fn name(&self, peer: EndpointId) -> u64 {
        self.ask(peer, |connection| connection.name().get()).unwrap_or(0)
    }

    /// The peer as logs and errors name it: by its host, its process and its rank.
    pub fn label(&self, peer: EndpointId) -> String {
        self.ask(peer, |connection| connection.label()).unwrap_or("a closed endpoint's peer".into())
    }

    /// Listens for clients on `address`, and returns the address that was bound.
    pub fn listen(
        &self,
        address: SocketAddr,
        handler: ConnectionHandler,
    ) -> Result<(ListenerId, SocketAddr)> {
        let parts = &mut self.engine().parts;
        parts.resources.check_fork()?;
        parts
            .wiring
            .listen(address, handler, &parts.reactor)
            .map(|(key, bound)| (ListenerId(key), bound))
    }

    /// Stops listening. Clients that the handler has not been given yet are rejected.
    pub fn stop_listening(&self, ListenerId(key): ListenerId) {
        let handler = self.engine().parts.wiring.stop_listening(Some(key));
        // The handler may hold things that enter the worker as they go.
        drop(handler);
    }

    /// The way that `size` bytes take from memory of one kind here to memory of another at `peer`.
    pub fn path(
        &self,
        peer: EndpointId,
        size: usize,
        from: MemoryKind,
        to: MemoryKind,
    ) -> Result<Path> {
        let engine = &mut *self.inspect();
        let (me, resources) =
            (engine.parts.wiring.address().clone(), engine.parts.resources.clone());
        let connection = engine.live(peer)?;
        let reach = match connection.address() {
            Some(address) if address.id == me.id => Reach::Worker,
            Some(address) if address.kernel == me.kernel && address.local => Reach::Host,
            _ => Reach::Network,
        };
        let (label, link) = (connection.label(), connection.link());
        let paths = link
            .as_ref()
            .map(|link| link.paths().clone())
            .or_else(|| resources.likely_paths(reach));
        let paths = paths.ok_or_else(|| error!(Unreachable, "{label} is not connected yet"))?;
        let table = paths.table(Case::new(from, to));
        let range = table.at(size);
        Ok(Path {
            protocol: range.protocol,
            transport: range.transport,
            estimate: range.estimate(size),
            rejected: table.rejected.clone(),
            connected: link.is_some(),
            fallback: link.and_then(|link| link.fallback().cloned()),
        })
    }

    /// How many of this worker's connections are open, and how many it has opened in all.
    pub fn connections(&self) -> (usize, u32) {
        let engine = &mut *self.inspect();
        (
            engine.connections.iter().filter(|connection| connection.is_open()).count(),
            engine.parts.links_opened,
        )
    }

    /// What this worker has sent, for each transport and protocol that it has used.
    pub fn counters(&self) -> Vec<Counter> {
        let mut ledger = Ledger::default();
        account(&mut self.inspect(), &mut ledger);
        ledger.into_counters()
    }
}
