//! The dialler's side: trying each route to a peer until one completes the handshake.
//!
//! A Unix socket is tried alone, since it is the best and fails at once if it fails. Network
//! addresses are tried in order, overlapping, so that a dead one costs little.
//!
//! A host that is silent is given up by the kernel, after the network's time limit. One that takes the
//! call may hold a peer that is only stopped, and gets the much longer limit for connecting.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::{SockAddr, TcpKeepalive};
use ucs::os::{self, Socket};
use ucs::slab::Key;
use ucs::{Error, ErrorKind, OsContext, Result, error, log};
use uct::{Control, Reach};
use zerocopy::IntoBytes;

use super::handshake::{Admission, Challenge, GREETING, Hello, Profile, Verdict};
use super::{Stage, check_room, local};
use crate::address::Address;
use crate::engine::{Engine, PeerId, Timer};

/// How long one network address has to itself.
const STAGGER: Duration = Duration::from_millis(100);
/// The first pause before all routes are tried again. It doubles up to the second.
const PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A crowded acceptor hangs up on some. One that does so this often is taken to mean it.
const HANG_UPS: u32 = 8;

/// A connection that is being made, by us or, with no routes, by an admitted client.
pub struct Dial {
    deadline: Instant,
    /// The time that it was given, and the setting that says so.
    limit: (Duration, &'static str),
    /// When the user is told that it is still waiting.
    warn_at: Option<Instant>,
    routes: Vec<SockAddr>,
    next: usize,
    next_at: Instant,
    pause: Duration,
    hang_ups: u32,
    /// Whether a route failed in a way that another round might not.
    again: bool,
    /// The handshakes under way, each with the name of its route.
    pub(super) attempts: Vec<(Key, String)>,
    /// Why each route last failed.
    reasons: BTreeMap<String, Error>,
    /// How to call a listener; and, once admitted, our ticket and the socket that it came on.
    knock: Option<Knocking>,
    ticket: u64,
    spare: Option<Socket>,
}

/// What to say to a listener, and the local address to call it from, if the application chose one.
pub(super) struct Knocking {
    pub message: Vec<u8>,
    pub from: Option<SocketAddr>,
}

const UNIX: &str = "its Unix socket";

fn describe(route: &SockAddr) -> String {
    route.as_socket().map_or(UNIX.into(), |address| address.to_string())
}

/// Starts to connect, and has the kernel give up on a host that is `silent` for so long.
fn call(route: &SockAddr, from: Option<SocketAddr>, silent: Duration) -> std::io::Result<Socket> {
    const SECOND: Duration = Duration::from_secs(1);
    let silent = silent.clamp(SECOND, 3600 * SECOND);
    let socket = match from {
        Some(from) => Socket::bound(&from.into())?.call(route)?,
        None => Socket::dial(route)?,
    };
    if !route.is_unix() {
        let pause = (silent / 4).max(SECOND);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        socket.set_tcp_user_timeout(Some(silent))?;
    }
    Ok(socket)
}

impl Engine {
    fn routes(&self, address: &Address) -> Vec<SockAddr> {
        let me = &self.wiring.address;
        let (same_host, same_network) = (
            me.kernel == address.kernel,
            (me.kernel, me.network) == (address.kernel, address.network),
        );
        let directories =
            [None].into_iter().chain(self.settings().socket_directory.as_deref().map(Some));
        let local = directories.filter(|_| same_host && me.local && address.local);
        let mut routes: Vec<_> =
            local.filter_map(|directory| local::socket(address, directory).ok()).collect();
        let has_loopback = address.sockets.iter().any(|socket| socket.ip().is_loopback());
        let reachable =
            |socket: &&SocketAddr| socket.ip().is_loopback() == (same_network && has_loopback);
        if self.context.has_channel(Reach::Network) {
            // An address that both hosts have, as a container bridge's often is, leads back here.
            let mut sockets: Vec<_> = address.sockets.iter().filter(reachable).collect();
            sockets.sort_by_key(|it| me.sockets.iter().any(|mine| mine.ip() == it.ip()));
            routes.extend(sockets.into_iter().map(|&socket| SockAddr::from(socket)));
        }
        routes
    }

    /// Fails if it is plain without dialling that no transport leads to `address`.
    pub fn check_routes(&self, address: &Address) -> Result<()> {
        if address.id == self.wiring.address.id || !self.routes(address).is_empty() {
            return Ok(());
        }
        let place =
            if address.kernel == self.wiring.address.kernel { "this host" } else { "another host" };
        let offers = match (
            address.local,
            address.sockets.iter().any(|socket| !socket.ip().is_loopback()),
            address.sockets.len(),
        ) {
            (true, true, _) => "its own host and the network",
            (false, true, _) => "the network only",
            (true, false, _) => "its own host only",
            (false, false, 1..) => "loopback only",
            (false, false, 0) => "nothing",
        };
        Err(error!(
            Unreachable,
            "no transport leads to worker {:016x}: it is on {place} and listens to {offers}, and here UCX_TLS={}; check UCX_TLS and UCX_NET_DEVICES on both",
            address.id,
            self.settings().transports
        ))
    }

    /// Starts to connect, unless the peer is connected, connecting or failed.
    pub fn connect(&mut self, id: PeerId) {
        let peer = &self.peers[id.0];
        if peer.link.is_some() || peer.dial.is_some() || peer.failure.is_some() {
            return;
        }
        match peer.address.as_deref().filter(|_| !peer.paired) {
            Some(address) if address.id == self.wiring.address.id => {
                self.establish(id, Control::Myself, &self.profile());
                self.serve(id);
            }
            Some(address) => self.begin_dial(id, self.routes(address), None),
            None => self.fail_peer(id, &error!(Closed, "it closed its endpoint")),
        }
    }

    pub(super) fn begin_dial(
        &mut self,
        id: PeerId,
        routes: Vec<SockAddr>,
        knock: Option<Knocking>,
    ) {
        let (now, has_routes, settings) = (Instant::now(), !routes.is_empty(), self.settings());
        let limit = match has_routes {
            true => (settings.connect_timeout, "UCR_CONNECT_TIMEOUT"),
            false => (settings.network_timeout, "UCR_NETWORK_TIMEOUT"),
        };
        let (deadline, warn_at) = (now + limit.0, now + 2 * settings.network_timeout);
        self.timers.extend([deadline, warn_at].map(|time| (time, Timer::Dial(id.0.to_bits()))));
        let (attempts, reasons) = Default::default();
        let dial = Dial {
            deadline,
            limit,
            warn_at: Some(warn_at),
            routes,
            next: 0,
            next_at: now,
            pause: PAUSE,
            hang_ups: 0,
            again: false,
            attempts,
            reasons,
            knock,
            ticket: 0,
            spare: None,
        };
        self.peers[id.0].dial = Some(Box::new(dial));
        if has_routes {
            self.dial(id, now);
        }
    }

    /// Starts the next attempt if one is due, or gives up.
    pub fn dial(&mut self, id: PeerId, now: Instant) {
        let (silent, timer) = (self.settings().network_timeout, Timer::Dial(id.0.to_bits()));
        let Some(peer) = self.peers.get_mut(id.0) else { return };
        let label = peer.label();
        let Some(dial) = peer.dial.as_deref_mut() else { return };
        let is_open = |route| dial.attempts.iter().any(|(_, name)| *name == describe(route));
        while dial.routes.get(dial.next).is_some_and(is_open) {
            dial.next += 1;
        }
        let exhausted = dial.next == dial.routes.len() && (dial.spare.is_none() || dial.again);
        let (limit, setting) = dial.limit;
        if now >= dial.deadline || (exhausted && dial.attempts.is_empty() && !dial.again) {
            let failed = dial.reasons.iter().map(|(route, error)| format!("{route}: {error}"));
            let silent = dial.attempts.iter().map(|(_, route)| format!("{route}: no answer"));
            let late =
                (now >= dial.deadline).then(|| format!("gave up after {limit:?} ({setting})"));
            let reasons: Vec<_> = failed.chain(silent).chain(late).collect();
            return self.fail_peer(id, &error!(Unreachable, "unreachable: {}", reasons.join("; ")));
        }
        if dial.warn_at.take_if(|time| now >= *time).is_some() {
            log!(Warn, "{label} does not answer, and may be stopped; it has {limit:?} ({setting})");
        }
        if exhausted && dial.again {
            (dial.next, dial.next_at, dial.again) = (0, now + dial.pause, false);
            dial.pause = (dial.pause * 2).min(LONGEST_PAUSE);
            self.timers.insert((dial.next_at, timer));
        } else if !exhausted && now >= dial.next_at {
            let route = dial.routes.get(dial.next).cloned();
            let socket = match &route {
                Some(route) => call(route, dial.knock.as_ref().and_then(|it| it.from), silent),
                None => dial.spare.take().ok_or(std::io::ErrorKind::NotConnected.into()),
            };
            dial.next = dial.routes.len().min(dial.next + 1);
            dial.next_at = if route.as_ref().is_some_and(SockAddr::is_unix) {
                dial.deadline
            } else {
                now + STAGGER
            };
            self.timers.insert((dial.next_at, timer));
            // A Unix listener with a full backlog refuses in this way.
            let crowded =
                socket.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock);
            let name = route.as_ref().map_or("its listener".into(), describe);
            match socket.os("connect").and_then(|socket| self.greet(id, socket)) {
                Ok(key) => self.peers[id.0]
                    .dial
                    .iter_mut()
                    .for_each(|dial| dial.attempts.push((key, name.clone()))),
                Err(error) => self.route_failed(id, name, error, crowded),
            }
        }
    }

    fn greet(&mut self, id: PeerId, socket: Socket) -> Result<Key> {
        let dial = self.peers[id.0].dial.as_deref();
        if let Some(knock) = dial.and_then(|dial| Some(dial.knock.as_ref()?.message.clone())) {
            self.note_local_address(id, &socket);
            return self.begin_handshake(socket, Stage::Admission, knock, Some(id));
        }
        let ticket = dial.map_or(0, |dial| dial.ticket);
        let hello =
            Hello { greeting: GREETING, ticket, nonce: os::random()?, profile: self.profile() };
        self.begin_handshake(socket, Stage::Challenge(hello), hello.as_bytes().to_vec(), Some(id))
    }

    pub(super) fn attempt_failed(&mut self, id: PeerId, key: Key, error: &Error) {
        let Some(dial) = self.peers[id.0].dial.as_deref_mut() else { return };
        let Some(index) = dial.attempts.iter().position(|&(attempt, _)| attempt == key) else {
            return;
        };
        let (_, route) = dial.attempts.remove(index);
        dial.hang_ups += u32::from(error.kind() == ErrorKind::PeerLost);
        let again = error.kind() == ErrorKind::InUse
            || (error.kind() == ErrorKind::PeerLost && dial.hang_ups < HANG_UPS);
        let error = match error.kind() {
            ErrorKind::TimedOut => error!(TimedOut, "its host is silent (UCR_NETWORK_TIMEOUT)"),
            _ => error.clone(),
        };
        self.route_failed(id, route, error, again);
    }

    /// Goes on to the next route, and if this one may work `again`, comes back to it. A Unix socket
    /// that may is not given up for the network.
    fn route_failed(&mut self, id: PeerId, route: String, error: Error, again: bool) {
        use ErrorKind::{InvalidAddress, OutOfResources, Rejected};
        if matches!(error.kind(), Rejected | InvalidAddress | OutOfResources) {
            return self.fail_peer(id, &error.context(route));
        }
        let (Some(dial), now) = (self.peers[id.0].dial.as_deref_mut(), Instant::now()) else {
            return;
        };
        if again && route == UNIX {
            dial.next = dial.routes.len();
        }
        dial.again |= again && !dial.routes.is_empty();
        dial.next_at = now;
        dial.reasons.insert(route, error);
        self.dial(id, now);
    }

    /// Drops the attempts to reach a peer.
    pub fn abandon_dial(&mut self, id: PeerId) {
        let Some(dial) = self.peers[id.0].dial.take() else { return };
        for time in [dial.deadline, dial.next_at].into_iter().chain(dial.warn_at) {
            self.timers.remove(&(time, Timer::Dial(id.0.to_bits())));
        }
        dial.attempts.into_iter().for_each(|(key, _)| _ = self.end_handshake(key));
    }

    pub(super) fn on_admission(
        &mut self,
        key: Key,
        id: PeerId,
        admission: &Admission,
    ) -> Result<()> {
        if admission.ticket == 0 {
            return Err(error!(Rejected, "the server rejected the connection"));
        }
        let address = Address::from_bytes(&admission.address)?;
        // The listener's address is known to work, which the worker's own may not behind a NAT.
        let routes = self.routes(&address).into_iter().filter(SockAddr::is_unix).collect();
        let spare = self.end_handshake(key).map(|handshake| handshake.socket);
        let peer = &mut self.peers[id.0];
        peer.address = Some(Box::new(address));
        if let Some(dial) = peer.dial.as_deref_mut() {
            (dial.routes, dial.next, dial.next_at, dial.spare) = (routes, 0, Instant::now(), spare);
            (dial.knock, dial.ticket, dial.attempts) = (None, admission.ticket, Vec::new());
            dial.again = false;
        }
        self.dial(id, Instant::now());
        Ok(())
    }

    pub(super) fn on_challenge(
        &mut self,
        key: Key,
        id: PeerId,
        hello: &Hello,
        challenge: &Challenge,
    ) -> Result<()> {
        let address = self.peers[id.0].address.as_deref().ok_or_else(crate::wire::malformed)?;
        let handshake = &mut self.wiring.handshakes[key];
        handshake.output = challenge.answer(address, hello)?.to_vec();
        handshake.stage = Stage::Verdict(challenge.profile);
        check_room()
    }

    pub(super) fn on_verdict(
        &mut self,
        key: Key,
        id: PeerId,
        theirs: &Profile,
        verdict: u8,
    ) -> Result<()> {
        if verdict != Verdict::Accepted as u8 {
            return Err(error!(InUse, "it has another connection to this worker"));
        }
        if let Some(handshake) = self.end_handshake(key) {
            self.establish(id, Control::Socket(handshake.socket), theirs);
        }
        Ok(())
    }
}
