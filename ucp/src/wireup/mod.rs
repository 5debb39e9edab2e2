//! Opening connections: listening, dialling, and stepping each socket through its handshake.
//!
//! Whoever progresses the worker does this, so a first send does not wait for the peer's application.

mod accept;
mod dial;
pub mod handshake;
mod listener;
mod local;
mod ports;

use std::collections::VecDeque;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use socket2::SockAddr;
use ucs::os::{self, Event, Mapping, Poller, Socket, host};
use ucs::slab::{Key, Slab};
use ucs::{Error, OsContext, Result, error, log};
use uct::{Control, Reach};
use zerocopy::FromBytes;

pub use self::dial::Dial;
use self::handshake::{Admission, Challenge, Hello, Knock, Profile, Proof, check_greeting};
pub use self::listener::{ConnectionHandler, ConnectionRequest};
use crate::address::{Address, MAX_SOCKETS};
use crate::context::Shared;
use crate::engine::{Engine, PeerId, Source};

/// A worker's listening sockets and the handshakes under way.
pub struct Wiring {
    pub address: Address,
    pub listeners: Slab<Listening>,
    handshakes: Slab<Handshake>,
    /// The handshakes that others began, oldest first. Some may be over.
    strangers: VecDeque<(Key, Instant)>,
    /// Given up for a moment, to tell a caller that there is no descriptor for it.
    spare: Option<Event>,
    /// Whether that has been logged.
    starved: bool,
    socket_file: Option<PathBuf>,
}

pub struct Listening {
    pub socket: Socket,
    /// The application's, if this is its listener and not the worker's own.
    pub handler: Option<ConnectionHandler>,
    /// When accepting is next tried, if callers had to be left waiting.
    retry: Option<Instant>,
}

struct Handshake {
    socket: Socket,
    /// What the next message will be.
    stage: Stage,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The peer whose connection it is meant to be, where that is known from the start.
    peer: Option<PeerId>,
}

#[derive(Clone, Copy)]
enum Stage {
    Knock { listener: Key, from: Option<SocketAddr> },
    Admission,
    Hello,
    Challenge(Hello),
    Proof(Hello, Challenge),
    Verdict(Profile),
}

impl Stage {
    fn len(&self) -> usize {
        match self {
            Self::Knock { .. } => size_of::<Knock>(),
            Self::Admission => size_of::<Admission>(),
            Self::Hello => size_of::<Hello>(),
            Self::Challenge(_) => size_of::<Challenge>(),
            Self::Proof(..) => size_of::<Proof>(),
            Self::Verdict(_) => 1,
        }
    }

    fn is_dialling(&self) -> bool {
        matches!(self, Self::Admission | Self::Challenge(_) | Self::Verdict(_))
    }
}

impl Handshake {
    /// Writes what is waiting, and returns the next message once it is whole. It reads no further,
    /// as what follows a verdict is the channel's.
    fn step(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let has_greeting = !matches!(self.stage, Stage::Proof(..) | Stage::Verdict(_));
            self.input.first_chunk().filter(|_| has_greeting).map_or(Ok(()), check_greeting)?;
            let mut missing = vec![0; self.stage.len() - self.input.len()];
            let step = if !self.output.is_empty() {
                self.socket.write(&self.output, None).map(|len| _ = self.output.drain(..len))
            } else if missing.is_empty() {
                return Ok(Some(std::mem::take(&mut self.input)));
            } else {
                match self.socket.read_bytes(&mut missing) {
                    Ok(0) => return Err(error!(PeerLost, "it hung up during the handshake")),
                    read => read.map(|len| self.input.extend(&missing[..len])),
                }
            };
            match step {
                Err(error) if error.kind() == WouldBlock => return Ok(None),
                // The other end may have said why it hung up.
                Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                    self.output.clear()
                }
                Err(error) if error.kind() != Interrupted => return Err(error).os("connect"),
                _ => {}
            }
        }
    }
}

fn parse<T: FromBytes>(message: &[u8]) -> T {
    T::read_from_bytes(message).expect("the stage gave the message's length")
}

/// Fails unless there are descriptors and memory for one more connection. It is asked before the
/// handshake ends, since from then on the other side may report sends as complete.
fn check_room() -> Result<()> {
    const DESCRIPTORS: usize = 4;
    let taken: Result<Vec<_>> = (0..DESCRIPTORS).map(|_| Event::new()).collect();
    taken.and(Mapping::private(4 << 20)).map(drop).map_err(|it| it.context("no room to connect"))
}

impl Wiring {
    pub fn new(context: &Shared, poller: &Poller) -> Result<Self> {
        let (id, secret) = (os::random_id()?, os::random()?);
        let (kernel, network, local) =
            (context.kernel, host::network_id()?, context.has_channel(Reach::Host));
        let address = Address { id, secret, kernel, network, local, sockets: Vec::new() };
        let mut wiring = Self { spare: Some(Event::new()?), ..Self::closed(address) };
        if local {
            wiring.listen(&local::socket(&wiring.address, None)?, None, poller)?;
        }
        if let Some(directory) = context.settings.socket_directory.as_deref().filter(|_| local) {
            local::remove_stale(directory, kernel);
            let file = local::socket(&wiring.address, Some(directory))?;
            wiring.listen(&file, None, poller).map_err(|error| {
                error.context(format_args!("UCR_SOCKET_DIR={}", directory.display()))
            })?;
            wiring.socket_file = file.as_pathname().map(Path::to_owned);
        }
        for interface in context.interfaces.iter().take(MAX_SOCKETS) {
            // An address that is still being configured cannot be bound, and the others may do.
            let socket = ports::listen_within(interface.address, context.settings.port_range);
            match socket.and_then(|socket| wiring.add_listener(socket, None, poller)) {
                Ok(key) => wiring.address.sockets.extend(
                    wiring.listeners[key].socket.local_addr().ok().and_then(|at| at.as_socket()),
                ),
                Err(error) if error.kind() == ucs::ErrorKind::OutOfResources => return Err(error),
                Err(error) => log!(Info, "{} is not used: {error}", interface.name),
            }
        }
        Ok(wiring)
    }

    /// One that listens nowhere.
    pub fn closed(address: Address) -> Self {
        let (listeners, handshakes, strangers) = Default::default();
        let (spare, starved, socket_file) = Default::default();
        Self { address, listeners, handshakes, strangers, spare, starved, socket_file }
    }

    pub fn listen(
        &mut self,
        address: &SockAddr,
        handler: Option<ConnectionHandler>,
        poller: &Poller,
    ) -> Result<Key> {
        self.add_listener(ports::listen_at(address)?, handler, poller)
    }

    fn add_listener(
        &mut self,
        socket: Socket,
        handler: Option<ConnectionHandler>,
        poller: &Poller,
    ) -> Result<Key> {
        let key = self.listeners.insert(Listening { socket, handler, retry: None });
        let watched = poller.watch(&self.listeners[key].socket, Source::Listener.token(key), false);
        watched.map(|()| key).inspect_err(|_| _ = self.listeners.remove(key))
    }

    /// Stops listening, and drops every handshake.
    pub fn stop(&mut self) {
        (self.listeners, self.handshakes, self.strangers) = Default::default();
        if let Some(file) = self.socket_file.take() {
            // Someone else may have cleaned the directory.
            let _ = std::fs::remove_file(file);
        }
    }
}

impl Engine {
    fn begin_handshake(
        &mut self,
        socket: Socket,
        stage: Stage,
        output: Vec<u8>,
        peer: Option<PeerId>,
    ) -> Result<Key> {
        let key = self.wiring.handshakes.insert(Handshake {
            socket,
            stage,
            input: Vec::new(),
            output,
            peer,
        });
        // A socket that is ready when it is added is reported, which gives the handshake its first step.
        self.pace.look = true;
        let watched = self.poller.watch(
            &self.wiring.handshakes[key].socket,
            Source::Handshake.token(key),
            true,
        );
        watched.map(|()| key).inspect_err(|_| _ = self.wiring.handshakes.remove(key))
    }

    fn end_handshake(&mut self, key: Key) -> Option<Handshake> {
        self.wiring
            .handshakes
            .remove(key)
            .inspect(|handshake| self.poller.forget(&handshake.socket))
    }

    pub fn on_handshake(&mut self, key: Key) {
        while let Some(handshake) = self.wiring.handshakes.get_mut(key) {
            let (stage, peer) = (handshake.stage, handshake.peer);
            let stepped = match (handshake.step(), stage, peer) {
                (Ok(None), ..) => return,
                (Ok(Some(message)), Stage::Knock { listener, from }, _) => {
                    self.on_knock(key, listener, from, &parse(&message))
                }
                (Ok(Some(message)), Stage::Hello, _) => self.on_hello(key, parse(&message)),
                (Ok(Some(message)), Stage::Proof(hello, challenge), _) => {
                    self.on_proof(key, &hello, &challenge, &parse(&message))
                }
                (Ok(Some(message)), Stage::Admission, Some(peer)) => {
                    self.on_admission(key, peer, &parse(&message))
                }
                (Ok(Some(message)), Stage::Challenge(hello), Some(peer)) => {
                    self.on_challenge(key, peer, &hello, &parse(&message))
                }
                (Ok(Some(message)), Stage::Verdict(profile), Some(peer)) => {
                    self.on_verdict(key, peer, &profile, message[0])
                }
                (stepped, ..) => stepped.map(drop),
            };
            if let Err(error) = stepped {
                self.handshake_failed(key, &error);
            }
        }
    }

    fn handshake_failed(&mut self, key: Key, error: &Error) {
        let Some(handshake) = self.end_handshake(key) else { return };
        match handshake.peer {
            Some(peer) if handshake.stage.is_dialling() => self.attempt_failed(peer, key, error),
            // An admitted client keeps this socket until it has a better one.
            Some(peer) => self.fail_peer(peer, error),
            None => {
                log!(Debug, "a stranger's connection was dropped: {error}");
                if error.kind() == ucs::ErrorKind::InvalidAddress {
                    // It learns our version, so that it can say what is wrong.
                    let _ = handshake.socket.write(&handshake::GREETING, None);
                }
            }
        }
    }

    fn profile(&self) -> Profile {
        self.context.profile(self.wiring.address.id)
    }

    /// Opens the link to `peer` over a control link whose other end is `theirs`.
    fn establish(&mut self, peer: PeerId, control: Control, theirs: &Profile) {
        self.abandon_dial(peer);
        if let Control::Socket(socket) = &control {
            // It would end the connection to a peer that is only stopped. A Unix socket has none.
            let _ = socket.set_tcp_user_timeout(None);
        }
        let (token, id) = (peer.0.to_bits(), self.wiring.address.id);
        let opened = self.context.open(&mut self.interfaces, token, id, control, theirs);
        if let Err(error) =
            opened.and_then(|(channel, paths, movers)| self.open_link(peer, channel, paths, movers))
        {
            self.fail_peer(peer, &error);
        }
    }
}
