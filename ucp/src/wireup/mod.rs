//! Opening connections: listening, dialling, and stepping each socket through its handshake.
//!
//! Whoever progresses the worker does this, so a first send does not wait for the peer's application. It knows
//! connections only by their keys, and tells the worker what comes of them as [`News`].

mod accept;
mod callers;
mod dial;
mod exchange;
mod handshake;
mod listener;
mod local;
mod ports;
mod room;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use ucs::os::{self, Event, Socket, host};
use ucs::slab::{Key, Slab};
use ucs::{Error, ErrorKind, OsContext, Result, log};
use uct::Reach;
use zerocopy::FromBytes;

use self::callers::Callers;
use self::dial::Dial;
use self::exchange::{Exchange, Expecting};
pub use self::handshake::MAX_PRIVATE_DATA;
pub use self::listener::{ConnectionHandler, ConnectionRequest};
use self::room::Headroom;
use crate::address::{Address, MAX_SOCKETS};
use crate::reactor::{Reactor, Source};
use crate::resources::Resources;
use crate::wire::Profile;

pub enum News {
    /// Both ends have proven themselves on this socket. A caller that was not expected has no connection yet.
    Proven {
        connection: Option<Key>,
        socket: Socket,
        theirs: Profile,
    },
    Failed(Key, Error),
    /// Its peer has called again, so the link that it has may be one that the peer has just closed.
    CalledAgain(Key),
    /// This end of the call through a listener that introduces its peer.
    CalledFrom(Key, SocketAddr),
    /// A listener has admitted us to the worker with this address.
    Admitted(Key, Address),
    /// A client waits to be [taken](Wiring::take_knock).
    Knock,
}

/// What an acceptor needs to know of the live connection that has a caller's name.
#[derive(Clone, Copy)]
pub struct Known {
    pub connection: Key,
    pub is_paired: bool,
    pub is_open: bool,
}

pub type Directory<'a> = &'a dyn Fn(u64) -> Option<Known>;

/// A worker's listening sockets and the handshakes under way.
pub struct Wiring {
    address: Address,
    resources: Arc<Resources>,
    listeners: Slab<Listening>,
    exchanges: Slab<Exchange>,
    dials: FxHashMap<Key, Dial>,
    callers: Callers,
    /// The clients that wait for their listener's handler.
    knocks: VecDeque<(Key, ConnectionRequest)>,
    news: VecDeque<News>,
    room: Headroom,
    /// Given up for a moment, to tell a caller that there is no descriptor for it.
    spare: Option<Event>,
    /// Whether that has been logged.
    starved: bool,
    /// When the user was last told that a peer does not answer.
    warned_at: Option<Instant>,
    socket_file: Option<PathBuf>,
}

struct Listening {
    socket: Socket,
    /// The application's, if this is its listener and not the worker's own.
    handler: Option<ConnectionHandler>,
    is_local: bool,
    opened_at: Instant,
    /// When accepting is next tried, if callers had to be left waiting.
    retry: Option<Instant>,
}

fn parse<T: FromBytes>(message: &[u8]) -> T {
    T::read_from_bytes(message).expect("the stage gave the message's length")
}

impl Wiring {
    pub fn new(resources: Arc<Resources>, reactor: &Reactor) -> Result<Self> {
        let (id, secret, kernel) = (os::random_id()?, os::random()?, resources.profile(0).kernel);
        let (network, local) = (host::network_id()?, resources.has_channel(Reach::Host));
        let identity = resources.profile(0).identity;
        let address = Address { id, secret, kernel, network, local, identity, sockets: Vec::new() };
        let mut wiring =
            Self { spare: Some(Event::new()?), ..Self::closed(address, resources.clone()) };
        if local {
            wiring.room = Headroom::with_probe()?;
            wiring.add_listener(
                ports::listen_at(&local::socket(&wiring.address, None)?)?,
                None,
                reactor,
            )?;
        }
        if let Some(directory) = resources.settings().socket_directory.as_deref().filter(|_| local)
        {
            local::remove_stale(directory, kernel);
            let file = local::socket(&wiring.address, Some(directory))?;
            let added = ports::listen_at(&file)
                .and_then(|socket| wiring.add_listener(socket, None, reactor));
            added.map_err(|error| {
                error.context(format_args!("UCR_SOCKET_DIR={}", directory.display()))
            })?;
            wiring.socket_file = file.as_pathname().map(Path::to_owned);
        }
        for interface in resources.interfaces().iter().take(MAX_SOCKETS) {
            // An address that is still being configured cannot be bound, and the others may do.
            let socket = ports::listen_within(interface.address, resources.settings().port_range);
            match socket.and_then(|socket| wiring.add_listener(socket, None, reactor)) {
                Ok((_, bound)) => wiring.address.sockets.extend(bound),
                Err(error) if error.kind() == ErrorKind::OutOfResources => return Err(error),
                Err(error) => log!(Info, "{} is not used: {error}", interface.name),
            }
        }
        Ok(wiring)
    }

    /// One that listens nowhere.
    pub fn closed(address: Address, resources: Arc<Resources>) -> Self {
        let (listeners, exchanges, dials, callers, knocks, news) = Default::default();
        let (room, spare, starved, warned_at, socket_file) = Default::default();
        #[rustfmt::skip]
        return Self {
            address, resources, listeners, exchanges, dials, callers, knocks, news, room, spare, starved, warned_at, socket_file,
        };
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn profile(&self) -> Profile {
        self.resources.profile(self.address.id)
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    #[inline]
    pub fn take_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// Listens for the application's clients, and returns the address that was bound.
    pub fn listen(
        &mut self,
        address: SocketAddr,
        handler: ConnectionHandler,
        reactor: &Reactor,
    ) -> Result<(Key, SocketAddr)> {
        let (key, bound) =
            self.add_listener(ports::listen_at(&address.into())?, Some(handler), reactor)?;
        Ok((key, bound.unwrap_or(address)))
    }

    fn add_listener(
        &mut self,
        socket: Socket,
        handler: Option<ConnectionHandler>,
        reactor: &Reactor,
    ) -> Result<(Key, Option<SocketAddr>)> {
        let bound = socket.local_addr().os("find a listener's address")?.as_socket();
        let key = self.listeners.insert(Listening {
            socket,
            handler,
            is_local: bound.is_none(),
            opened_at: reactor.now(),
            retry: None,
        });
        let watched = reactor.watch(&self.listeners[key].socket, (Source::Listener, key), false);
        watched.map(|()| (key, bound)).inspect_err(|_| _ = self.listeners.remove(key))
    }

    /// Closes one of the application's listeners, or all of them, and returns their handlers.
    pub fn stop_listening(&mut self, which: Option<Key>) -> Vec<ConnectionHandler> {
        let keys = which
            .map_or_else(|| self.listeners.keys_where(|it| it.handler.is_some()), |key| vec![key]);
        keys.into_iter().filter_map(|key| self.listeners.remove(key)?.handler).collect()
    }

    /// The client that has waited longest, with its handler. If its listener has gone, it is rejected.
    pub fn take_knock(&mut self) -> Option<(ConnectionHandler, ConnectionRequest)> {
        let (listener, request) = self.knocks.pop_front()?;
        Some((self.listeners.get(listener)?.handler.clone()?, request))
    }

    /// Stops listening, and drops every handshake.
    pub fn stop(&mut self) {
        (self.listeners, self.exchanges, self.callers, self.knocks) = Default::default();
        if let Some(file) = self.socket_file.take() {
            // Someone else may have cleaned the directory.
            let _ = std::fs::remove_file(file);
        }
    }

    /// Begins a handshake in which this end speaks first. It does so at once, before it can be taken for a stranger.
    fn begin_exchange(&mut self, mut exchange: Exchange, reactor: &mut Reactor) -> Result<Key> {
        exchange.flush()?;
        let key = self.exchanges.insert(exchange);
        reactor.look_soon();
        let watched = self.exchanges[key].watch(key, reactor);
        watched.map(|()| key).inspect_err(|_| _ = self.exchanges.remove(key))
    }

    fn end_exchange(&mut self, key: Key, reactor: &Reactor) -> Option<Exchange> {
        let mut exchange = self.exchanges.remove(key)?;
        exchange.unwatch(reactor);
        if exchange.connection().is_none() {
            self.callers.remove(key);
        }
        Some(exchange)
    }

    /// Takes the handshake `key` as far as it can go.
    pub fn on_handshake(&mut self, key: Key, directory: Directory, reactor: &mut Reactor) {
        while let Some(exchange) = self.exchanges.get_mut(key) {
            let (stage, connection) = (exchange.stage(), exchange.connection());
            let message = match exchange.step() {
                Ok(Some(message)) => message,
                Ok(None) => match exchange.watch(key, reactor) {
                    Ok(()) => return,
                    Err(error) => return self.exchange_failed(key, &error, reactor),
                },
                Err(error) => return self.exchange_failed(key, &error, reactor),
            };
            let stepped = match (stage, connection) {
                (Expecting::Knock { listener, from }, _) => {
                    self.on_knock(key, (listener, from), &parse(&message), reactor)
                }
                (Expecting::Hello, _) => self.on_hello(key, parse(&message), directory, reactor),
                (Expecting::Proof(hello, challenge), _) => {
                    self.on_proof(key, (&hello, &challenge, &parse(&message)), directory, reactor)
                }
                (Expecting::Admission, Some(id)) => {
                    self.on_admission(key, id, &parse(&message), reactor)
                }
                (Expecting::Challenge(hello), Some(id)) => {
                    self.on_challenge((key, id), &hello, &parse(&message), reactor)
                }
                (Expecting::Verdict(theirs), Some(id)) => {
                    self.on_verdict((key, id), theirs, message[0], reactor)
                }
                (_, None) => Ok(()),
            };
            stepped.unwrap_or_else(|error| self.exchange_failed(key, &error, reactor));
        }
    }

    fn exchange_failed(&mut self, key: Key, error: &Error, reactor: &mut Reactor) {
        let Some(exchange) = self.end_exchange(key, reactor) else { return };
        match exchange.connection() {
            Some(id) if exchange.stage().is_dialling() => {
                self.attempt_failed(id, key, error, reactor)
            }
            // An admitted client keeps this socket until it has a better one.
            Some(id) => self.give_up(id, error.clone(), reactor),
            None => {
                log!(Debug, "a stranger's connection was dropped: {error}");
                let farewell = match error.kind() {
                    // It learns our version, so that it can say what is wrong.
                    ErrorKind::InvalidAddress => handshake::GREETING,
                    ErrorKind::TimedOut => handshake::TOO_SLOW,
                    ErrorKind::OutOfResources => handshake::REFUSAL,
                    _ => return,
                };
                let _ = exchange.socket().write(&farewell, None);
            }
        }
    }

    /// Hands on the socket of a handshake that has succeeded.
    fn establish(
        &mut self,
        key: Key,
        connection: Option<Key>,
        theirs: Profile,
        reactor: &mut Reactor,
    ) {
        let Some(socket) = self.end_exchange(key, reactor).map(Exchange::into_socket) else {
            return;
        };
        connection.into_iter().for_each(|id| self.abandon(id, reactor));
        // It would end the connection to a peer that is only stopped. A Unix socket has none.
        let _ = socket.set_tcp_user_timeout(None);
        self.news.push_back(News::Proven { connection, socket, theirs });
    }

    fn give_up(&mut self, connection: Key, error: Error, reactor: &mut Reactor) {
        self.abandon(connection, reactor);
        self.news.push_back(News::Failed(connection, error));
    }

    fn note_local_address(&mut self, connection: Key, socket: &Socket) {
        let address = socket.local_addr().ok().and_then(|address| address.as_socket());
        self.news.extend(address.map(|address| News::CalledFrom(connection, address)));
    }
}
