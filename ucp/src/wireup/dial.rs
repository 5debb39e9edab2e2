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
use uct::Reach;
use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{Admission, Challenge, GREETING, Hello, Knock, MAX_PRIVATE_DATA, Verdict};
use super::{Exchange, Expecting, News, Wiring, local};
use crate::address::Address;
use crate::reactor::{Reactor, Timer};
use crate::wire::{Profile, malformed};

/// How long one network address has to itself.
const STAGGER: Duration = Duration::from_millis(100);
/// The first pause before all routes are tried again. It doubles up to the second.
const PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// An acceptor that hangs up this often, and does not ask to be called again, is taken to mean it.
const HANG_UPS: u32 = 8;

/// How often a call to this host is put off for callers that wait here. A flood of strangers delays it no further.
const DEFERRALS: u32 = 4;

/// A connection that is being made, by us or, with no routes, by an admitted client.
pub struct Dial {
    /// How messages refer to the peer, and its address once that is known.
    label: String,
    address: Option<Address>,
    deadline: Instant,
    /// When the user is told that it is still waiting.
    warn_at: Option<Instant>,
    routes: Vec<SockAddr>,
    next: usize,
    next_at: Instant,
    pause: Duration,
    hang_ups: u32,
    deferrals: u32,
    /// Whether a route failed in a way that another round might not.
    again: bool,
    /// The handshakes under way, each with the name of its route.
    attempts: Vec<(Key, String)>,
    /// Why each route last failed.
    reasons: BTreeMap<String, Error>,
    /// How to call a listener; and, once admitted, our ticket and the socket that it came on.
    knock: Option<Knocking>,
    ticket: u64,
    spare: Option<Socket>,
}

/// What to say to a listener, and the local address to call it from, if the application chose one.
pub struct Knocking {
    message: Vec<u8>,
    from: Option<SocketAddr>,
    to: SocketAddr,
}

const UNIX: &str = "its Unix socket";

fn describe(route: &SockAddr) -> String {
    route.as_socket().map_or(UNIX.into(), |address| address.to_string())
}

/// Has the kernel give up on a host that is `silent` for so long.
pub fn limit_silence(socket: &Socket, silent: Duration) -> std::io::Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    let silent = silent.clamp(SECOND, 3600 * SECOND);
    let pause = (silent / 4).max(SECOND);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
    socket.set_tcp_user_timeout(Some(silent))
}

fn call(route: &SockAddr, from: Option<SocketAddr>, silent: Duration) -> std::io::Result<Socket> {
    let socket = match from {
        Some(from) => Socket::bound(&from.into())?.call(route)?,
        None => Socket::dial(route)?,
    };
    if !route.is_unix() {
        limit_silence(&socket, silent)?;
    }
    Ok(socket)
}

/// Fails unless `server` can be called from `local`. A dial would only report that as unreachable.
fn check_local_address(local: SocketAddr, server: SocketAddr) -> Result<()> {
    if local.is_ipv4() != server.is_ipv4() {
        return Err(error!(
            InvalidInput,
            "{server} cannot be called from {local}, of another family"
        ));
    }
    match Socket::bound(&local.into()) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            Err(error!(InUse, "{local} is in use"))
        }
        bound => bound.map(drop).os(format_args!("call from {local}")),
    }
}

impl Wiring {
    fn routes(&self, address: &Address) -> Vec<SockAddr> {
        let me = &self.address;
        let (same_host, same_network) = (
            me.kernel == address.kernel,
            (me.kernel, me.network) == (address.kernel, address.network),
        );
        let directories = [None]
            .into_iter()
            .chain(self.resources.settings().socket_directory.as_deref().map(Some));
        let local = directories.filter(|_| same_host && me.local && address.local);
        let mut routes: Vec<_> =
            local.filter_map(|directory| local::socket(address, directory).ok()).collect();
        let has_loopback = address.sockets.iter().any(|socket| socket.ip().is_loopback());
        let reachable =
            |socket: &&SocketAddr| socket.ip().is_loopback() == (same_network && has_loopback);
        if self.resources.has_channel(Reach::Network) {
            // An address that both hosts have, as a container bridge's often is, leads back here.
            let mut sockets: Vec<_> = address.sockets.iter().filter(reachable).collect();
            sockets.sort_by_key(|it| me.sockets.iter().any(|mine| mine.ip() == it.ip()));
            routes.extend(sockets.into_iter().map(|&socket| SockAddr::from(socket)));
        }
        routes
    }

    /// Fails if it is plain without dialling that no transport leads to `address`.
    pub fn check_routes(&self, address: &Address) -> Result<()> {
        if address.id == self.address.id || !self.routes(address).is_empty() {
            return Ok(());
        }
        let place =
            if address.kernel == self.address.kernel { "this host" } else { "another host" };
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
            "no transport leads to {}: it is on {place} and listens to {offers}, and here UCX_TLS={}; check UCX_TLS and UCX_NET_DEVICES on both",
            address.identity,
            self.resources.settings().transports
        ))
    }

    /// Starts to make `connection`, to the peer with this `label` at `address`.
    pub fn dial(
        &mut self,
        (connection, label): (Key, String),
        address: &Address,
        reactor: &mut Reactor,
    ) {
        let routes = self.routes(address);
        self.begin_dial((connection, label), routes, reactor).address = Some(address.clone());
        self.on_dial_timer(connection, reactor);
    }

    /// Checks a call to the listener at `address`, and returns what to say.
    pub fn prepare_knock(
        from: Option<SocketAddr>,
        address: SocketAddr,
        data: &[u8],
    ) -> Result<Knocking> {
        from.map_or(Ok(()), |from| check_local_address(from, address))?;
        let len = data.len();
        let too_long =
            || error!(InvalidInput, "{len} bytes of private data are more than {MAX_PRIVATE_DATA}");
        let mut knock = Knock { greeting: GREETING, len: len as u16, ..Knock::new_zeroed() };
        knock.data.get_mut(..len).ok_or_else(too_long)?.copy_from_slice(data);
        Ok(Knocking { message: knock.as_bytes().to_vec(), from, to: address })
    }

    /// Starts to make `connection` through a listener.
    pub fn knock(
        &mut self,
        (connection, label): (Key, String),
        knock: Knocking,
        reactor: &mut Reactor,
    ) {
        let routes = vec![knock.to.into()];
        self.begin_dial((connection, label), routes, reactor).knock = Some(knock);
        self.on_dial_timer(connection, reactor);
    }

    /// Waits for a client that has been admitted in the handshake `key`.
    pub(super) fn await_client(
        &mut self,
        id: Key,
        (key, from): (Key, SocketAddr),
        reactor: &mut Reactor,
    ) {
        let dial = self.begin_dial((id, format!("the client at {from}")), Vec::new(), reactor);
        dial.attempts.push((key, from.to_string()));
    }

    fn begin_dial(
        &mut self,
        (id, label): (Key, String),
        routes: Vec<SockAddr>,
        reactor: &mut Reactor,
    ) -> &mut Dial {
        let (now, settings) = (reactor.now(), self.resources.settings());
        let (deadline, warn_at) =
            (now + settings.connect_timeout, now + 2 * settings.network_timeout);
        [deadline, warn_at].into_iter().for_each(|time| reactor.set_timer(time, Timer::Dial(id)));
        let dial = Dial {
            label,
            address: None,
            deadline,
            warn_at: Some(warn_at),
            routes,
            next: 0,
            next_at: now,
            pause: PAUSE,
            hang_ups: 0,
            deferrals: 0,
            again: false,
            attempts: Vec::new(),
            reasons: BTreeMap::new(),
            knock: None,
            ticket: 0,
            spare: None,
        };
        self.dials.entry(id).insert_entry(dial).into_mut()
    }

    /// Whether we have sent our proof for `connection`.
    pub(super) fn has_proved(&self, connection: Key) -> bool {
        let mut attempts = self.dials.get(&connection).into_iter().flat_map(|dial| &dial.attempts);
        attempts.any(|&(key, _)| self.exchanges[key].stage().has_proved())
    }

    /// Ranks mostly call each other at about the same time, so a call that waits here may be this peer's. Returns
    /// whether the first attempt is put off until those have been heard.
    fn defer(&mut self, id: Key, reactor: &mut Reactor) -> bool {
        let may_wait = |dial: &Dial| {
            (dial.next, dial.ticket) == (0, 0)
                && dial.deferrals < DEFERRALS
                && dial.reasons.is_empty()
                && dial.routes.first().is_some_and(SockAddr::is_unix)
        };
        let defers =
            self.dials.get(&id).is_some_and(may_wait) && self.has_callers(|_, it| it.is_local);
        if let Some(dial) = self.dials.get_mut(&id).filter(|_| defers) {
            (dial.next_at, dial.deferrals) = (reactor.now(), dial.deferrals + 1);
            reactor.set_timer(dial.next_at, Timer::Dial(id));
            reactor.look_soon();
        }
        defers
    }

    /// Starts the next attempt if one is due, or gives up.
    pub fn on_dial_timer(&mut self, id: Key, reactor: &mut Reactor) {
        if self.defer(id, reactor) {
            return;
        }
        let (silent, timer, now) =
            (self.resources.settings().network_timeout, Timer::Dial(id), reactor.now());
        let Some(dial) = self.dials.get_mut(&id) else { return };
        let is_open = |route| dial.attempts.iter().any(|(_, name)| *name == describe(route));
        while dial.routes.get(dial.next).is_some_and(is_open) {
            dial.next += 1;
        }
        let exhausted = dial.next == dial.routes.len() && (dial.spare.is_none() || dial.again);
        let (limit, setting) = (self.resources.settings().connect_timeout, "UCR_CONNECT_TIMEOUT");
        if now >= dial.deadline || (exhausted && dial.attempts.is_empty() && !dial.again) {
            let failed = dial.reasons.iter().map(|(route, error)| format!("{route}: {error}"));
            let silent = dial.attempts.iter().map(|(_, route)| format!("{route}: no answer"));
            let late =
                (now >= dial.deadline).then(|| format!("gave up after {limit:?} ({setting})"));
            let reasons: Vec<_> = failed.chain(silent).chain(late).collect();
            let cause = error!(Unreachable, "unreachable: {}", reasons.join("; "));
            return self.give_up(id, cause, reactor);
        }
        // On a host that is only slow, each peer would get a line.
        let is_new = self.warned_at.is_none_or(|time| now >= time + silent);
        if dial.warn_at.take_if(|time| now >= *time).is_some() && is_new {
            self.warned_at = Some(now);
            let label = &dial.label;
            log!(Warn, "{label} does not answer, and may be stopped; it has {limit:?} ({setting})");
        }
        if exhausted && dial.again {
            (dial.next, dial.next_at, dial.again) = (0, now + dial.pause, false);
            dial.pause = (dial.pause * 2).min(LONGEST_PAUSE);
            reactor.set_timer(dial.next_at, timer);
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
            reactor.set_timer(dial.next_at, timer);
            // A Unix listener with a full backlog refuses in this way.
            let crowded =
                socket.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock);
            let name = route.as_ref().map_or("its listener".into(), describe);
            match socket.os("connect").and_then(|socket| self.greet(id, socket, reactor)) {
                Ok(key) => self
                    .dials
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|it| it.attempts.push((key, name.clone()))),
                Err(error) => self.route_failed(id, (name, error), crowded, reactor),
            }
        }
    }

    fn greet(&mut self, id: Key, socket: Socket, reactor: &mut Reactor) -> Result<Key> {
        let Dial { knock, ticket, address, .. } = &self.dials[&id];
        let (stage, message) =
            if let Some(message) = knock.as_ref().map(|knock| knock.message.clone()) {
                self.note_local_address(id, &socket);
                (Expecting::Admission, message)
            } else {
                let secret = &address.as_ref().ok_or_else(malformed)?.secret;
                let callee = socket.peer_process().unwrap_or(0);
                if callee != 0 {
                    self.room.check_for_link()?;
                }
                let hello = Hello::new(secret, (*ticket, callee), os::random()?, self.profile());
                (Expecting::Challenge(hello), hello.as_bytes().to_vec())
            };
        self.begin_exchange(Exchange::new(socket, stage, message, Some(id)), reactor)
    }

    pub(super) fn attempt_failed(
        &mut self,
        id: Key,
        key: Key,
        error: &Error,
        reactor: &mut Reactor,
    ) {
        let Some(dial) = self.dials.get_mut(&id) else { return };
        let Some(index) = dial.attempts.iter().position(|&(attempt, _)| attempt == key) else {
            return;
        };
        let (_, route) = dial.attempts.remove(index);
        dial.hang_ups += u32::from(error.kind() == ErrorKind::PeerLost);
        // This host is not silent. Its kernel ignores calls while the peer's queue of them is full.
        let is_here = route.parse().is_ok_and(|it: SocketAddr| it.ip().is_loopback());
        let again = error.kind() == ErrorKind::InUse
            || (error.kind() == ErrorKind::TimedOut && is_here)
            || (error.kind() == ErrorKind::PeerLost && dial.hang_ups < HANG_UPS);
        let error = match error.kind() {
            ErrorKind::TimedOut if !is_here => {
                error!(TimedOut, "its host is silent (UCR_NETWORK_TIMEOUT)")
            }
            _ => error.clone(),
        };
        self.route_failed(id, (route, error), again, reactor);
    }

    /// Goes on to the next route, and if this one may work `again`, comes back to it. A Unix socket
    /// that may is not given up for the network.
    fn route_failed(
        &mut self,
        id: Key,
        (route, error): (String, Error),
        again: bool,
        reactor: &mut Reactor,
    ) {
        use ErrorKind::{InvalidAddress, OutOfResources, Rejected};
        if matches!(error.kind(), Rejected | InvalidAddress | OutOfResources) {
            return self.give_up(id, error.context(route), reactor);
        }
        let Some(dial) = self.dials.get_mut(&id) else { return };
        if again && route == UNIX {
            dial.next = dial.routes.len();
        }
        dial.again |= again && !dial.routes.is_empty();
        dial.next_at = reactor.now();
        dial.reasons.insert(route, error);
        self.on_dial_timer(id, reactor);
    }

    /// Drops the attempts to make a connection.
    pub fn abandon(&mut self, id: Key, reactor: &mut Reactor) {
        let Some(dial) = self.dials.remove(&id) else { return };
        for time in [dial.deadline, dial.next_at].into_iter().chain(dial.warn_at) {
            reactor.cancel_timer(time, Timer::Dial(id));
        }
        dial.attempts.into_iter().for_each(|(key, _)| _ = self.end_exchange(key, reactor));
    }

    pub(super) fn on_admission(
        &mut self,
        key: Key,
        id: Key,
        admission: &Admission,
        reactor: &mut Reactor,
    ) -> Result<()> {
        if admission.ticket == 0 {
            return Err(error!(Rejected, "the server rejected the connection"));
        }
        let address = Address::from_bytes(&admission.address)?;
        // The listener's address is known to work, which the worker's own may not behind a NAT.
        let routes = self.routes(&address).into_iter().filter(SockAddr::is_unix).collect();
        let spare = self.end_exchange(key, reactor).map(Exchange::into_socket);
        self.news.push_back(News::Admitted(id, address.clone()));
        if let Some(dial) = self.dials.get_mut(&id) {
            (dial.routes, dial.next, dial.next_at, dial.spare) = (routes, 0, reactor.now(), spare);
            (dial.knock, dial.ticket, dial.attempts) = (None, admission.ticket, Vec::new());
            (dial.address, dial.again) = (Some(address), false);
        }
        self.on_dial_timer(id, reactor);
        Ok(())
    }

    pub(super) fn on_challenge(
        &mut self,
        (key, id): (Key, Key),
        hello: &Hello,
        challenge: &Challenge,
        reactor: &mut Reactor,
    ) -> Result<()> {
        let address =
            self.dials.get(&id).and_then(|dial| dial.address.as_ref()).ok_or_else(malformed)?;
        let proof = challenge.answer(address, hello)?;
        if challenge.verdict != 0 {
            return self.on_verdict((key, id), challenge.profile, challenge.verdict, reactor);
        }
        self.exchanges[key].answer(&proof, Expecting::Verdict(challenge.profile));
        self.room.check_for_link()
    }

    pub(super) fn on_verdict(
        &mut self,
        (key, id): (Key, Key),
        theirs: Profile,
        verdict: u8,
        reactor: &mut Reactor,
    ) -> Result<()> {
        if verdict != Verdict::Accepted as u8 {
            return Err(error!(InUse, "it has another connection to this worker"));
        }
        self.establish(key, Some(id), theirs, reactor);
        Ok(())
    }
}
