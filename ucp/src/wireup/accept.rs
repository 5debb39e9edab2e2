//! The acceptor's side. A caller in mid-handshake holds one descriptor and a few hundred bytes, for as long as
//! [`callers`](super::callers) allows. One that is dropped for its slowness is told so, and a peer then calls again.

use std::io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, OsContext, Result, error, log, os};
use zerocopy::{FromZeros, IntoBytes};

use super::callers::{Callers, PATIENCE_IN_A_CROWD, STRANGERS};
use super::dial::limit_silence;
use super::handshake::{
    Admission, Challenge, GREETING, Hello, Knock, Proof, REFUSAL, Verdict, secret_for,
};
use super::{ConnectionRequest, Directory, Exchange, Expecting, Listening, News, Wiring};
use crate::address::Address;
use crate::reactor::{Reactor, Timer};
use crate::wire::malformed;

/// The most clients that wait for a listener's owner to return.
const KNOCKS: usize = 128;
/// How soon accepting is tried again when there was no place or no descriptor.
const RETRY: Duration = Duration::from_millis(10);

/// Why no more callers are taken for now.
enum AcceptEnd {
    NoneLeft,
    /// The worker is to open the last one's link first, so that it is known what room is left.
    Proven,
    NoPlace,
}

impl Wiring {
    /// Accepts callers. Those that there is no place for yet wait in the kernel's queue.
    pub fn on_listener(&mut self, listener: Key, directory: Directory, reactor: &mut Reactor) {
        let (now, stop) = (reactor.now(), self.take_callers(listener, directory, reactor));
        self.callers.keep_time(reactor);
        let Some(listening) = self.listeners.get_mut(listener) else { return };
        let again = match stop {
            AcceptEnd::NoneLeft => return,
            // A time so long past comes in this round, and before any call that was put off.
            AcceptEnd::Proven => listening.opened_at,
            AcceptEnd::NoPlace => *listening
                .retry
                .insert(listening.retry.filter(|&time| time > now).unwrap_or(now + RETRY)),
        };
        reactor.set_timer(again, Timer::Accept(listener));
    }

    fn take_callers(
        &mut self,
        listener: Key,
        directory: Directory,
        reactor: &mut Reactor,
    ) -> AcceptEnd {
        let mut knocks = self.knocks.iter().filter(|(it, _)| *it == listener).count();
        // However many call, a round ends. Those that become connections are as many as there are peers.
        let mut fruitless = 0;
        while self.has_callers(|key, _| key == listener) {
            let sample = self.spare.as_ref().filter(|_| self.listeners[listener].is_local);
            let is_held_up = sample.is_some_and(|it| !self.room.can_pass(it.as_fd()));
            if knocks >= KNOCKS || fruitless >= STRANGERS || is_held_up {
                return AcceptEnd::NoPlace;
            }
            let shortage = self.room.check_for_caller().err();
            let must_wait = |callers: &Callers| match shortage {
                Some(_) => !callers.is_empty(),
                None => callers.is_crowded(),
            };
            if must_wait(&self.callers) {
                let late = self.callers.late_strangers(reactor.now(), PATIENCE_IN_A_CROWD);
                self.drop_callers(late, reactor);
                if must_wait(&self.callers) {
                    return AcceptEnd::NoPlace;
                }
                continue;
            }
            let knocked = self.knocks.len();
            match self.take_caller(listener, shortage, reactor.now()) {
                Err(WouldBlock) => break,
                Ok(Some(key)) => {
                    let news = self.news.len();
                    self.on_handshake(key, directory, reactor);
                    if self.news.range(news..).any(|it| matches!(it, News::Proven { .. })) {
                        return AcceptEnd::Proven;
                    }
                    fruitless += 1;
                }
                Ok(None) | Err(Interrupted | ConnectionAborted) => fruitless += 1,
                Err(_) => return AcceptEnd::NoPlace,
            }
            knocks += self.knocks.len() - knocked;
        }
        AcceptEnd::NoneLeft
    }

    /// Whether anyone waits at one of the `chosen` listeners. Asking costs a fraction of an `accept` that fails.
    pub(super) fn has_callers(&self, chosen: impl Fn(Key, &Listening) -> bool) -> bool {
        let listeners = self.listeners.iter().filter(|&(key, listening)| chosen(key, listening));
        let sockets = Vec::from_iter(listeners.map(|(_, listening)| listening.socket.as_fd()));
        os::sleep_on(&sockets, Some(Instant::now())).contains(&true)
    }

    /// Begins the handshake with the next caller, or refuses it for a `shortage`.
    fn take_caller(
        &mut self,
        listener: Key,
        shortage: Option<Error>,
        now: Instant,
    ) -> Result<Option<Key>, std::io::ErrorKind> {
        let listening = self.listeners.get(listener).ok_or(WouldBlock)?;
        if let Some(shortage) = shortage {
            self.spare = None;
            let refused = listening.socket.accept().map(|(socket, _)| socket.write(&REFUSAL, None));
            self.spare = os::Event::new().ok();
            if refused.is_ok() && !std::mem::replace(&mut self.starved, true) {
                log!(Warn, "callers are being refused: {shortage}");
            }
            return refused.map(|_| None).map_err(|error| error.kind());
        }
        let (socket, from) = listening.socket.accept().map_err(|error| error.kind())?;
        let stage = match listening.handler {
            Some(_) => Expecting::Knock { listener, from: from.as_socket() },
            None => Expecting::Hello,
        };
        let key = self.exchanges.insert(Exchange::new(socket, stage, Vec::new(), None));
        self.callers.add(key, now);
        Ok(Some(key))
    }

    fn drop_callers(&mut self, late: Vec<Key>, reactor: &mut Reactor) {
        let error = error!(TimedOut, "it did not finish the handshake in time");
        late.into_iter().for_each(|key| self.exchange_failed(key, &error, reactor));
    }

    pub fn strangers_overdue(&mut self, now: Instant, reactor: &mut Reactor) {
        let late = self.callers.overdue(now);
        self.drop_callers(late, reactor);
        self.callers.keep_time(reactor);
    }

    pub(super) fn on_knock(
        &mut self,
        key: Key,
        (listener, from): (Key, Option<SocketAddr>),
        knock: &Knock,
        reactor: &Reactor,
    ) -> Result<()> {
        let (data, from) = knock.data.get(..knock.len.into()).zip(from).ok_or_else(malformed)?;
        let socket = self.end_exchange(key, reactor).ok_or_else(malformed)?.into_socket();
        self.knocks.push_back((listener, ConnectionRequest::new(socket, from, data.to_vec())));
        self.news.push_back(News::Knock);
        Ok(())
    }

    /// Admits a client, as the new `connection` whose name is its `ticket`.
    pub fn admit(
        &mut self,
        (connection, ticket): (Key, u64),
        request: ConnectionRequest,
        reactor: &mut Reactor,
    ) {
        let me = &self.address;
        let address = Address { secret: secret_for(&me.secret, ticket), ..me.clone() }.to_bytes();
        let mut admission = Admission { greeting: GREETING, ticket, ..Admission::new_zeroed() };
        admission.address[..address.len()].copy_from_slice(&address);
        let (from, socket) = (request.client_address(), request.into_socket());
        self.note_local_address(connection, &socket);
        let limited = limit_silence(&socket, self.resources.settings().network_timeout);
        let exchange = Exchange::new(
            socket,
            Expecting::Hello,
            admission.as_bytes().to_vec(),
            Some(connection),
        );
        match limited.os("admit a client").and_then(|()| self.begin_exchange(exchange, reactor)) {
            Ok(key) => self.await_client(connection, (key, from), reactor),
            Err(error) => self.give_up(connection, error, reactor),
        }
    }

    pub(super) fn on_hello(
        &mut self,
        key: Key,
        hello: Hello,
        directory: Directory,
        reactor: &mut Reactor,
    ) -> Result<()> {
        let (secret, nonce) = (secret_for(&self.address.secret, hello.ticket), os::random()?);
        let profile = self.profile();
        let challenge = |verdict| Challenge::new((&secret, &hello), nonce, profile, verdict);
        if hello.is_sealed_by(&secret) {
            if hello.callee == std::process::id() {
                let answer = |verdict| challenge(Some(verdict)).as_bytes().to_vec();
                return self.judge((key, &hello), answer, directory, reactor);
            }
            let deadline = reactor.now() + self.resources.settings().connect_timeout;
            self.callers.recognise(key, hello.name(), deadline);
        }
        // A dialler with a wrong address learns from the challenge what is wrong with it.
        let challenge = challenge(None);
        self.exchanges[key].answer(challenge.as_bytes(), Expecting::Proof(hello, challenge));
        Ok(())
    }

    pub(super) fn on_proof(
        &mut self,
        key: Key,
        (hello, challenge, proof): (&Hello, &Challenge, &Proof),
        directory: Directory,
        reactor: &mut Reactor,
    ) -> Result<()> {
        if !challenge.is_answered_by(proof, &secret_for(&self.address.secret, hello.ticket), hello)
        {
            return Err(error!(Protocol, "it does not know the worker's secret"));
        }
        self.judge((key, hello), |verdict| vec![verdict as u8], directory, reactor)
    }

    /// Ends the handshake of a caller that has proven itself, with the `answer` that tells it the verdict.
    fn judge(
        &mut self,
        (key, hello): (Key, &Hello),
        answer: impl FnOnce(Verdict) -> Vec<u8>,
        directory: Directory,
        reactor: &mut Reactor,
    ) -> Result<()> {
        let (is_paired, name) = (hello.ticket != 0, hello.name());
        let known = directory(name);
        let connection = known.map(|known| known.connection);
        if known.map_or(is_paired, |known| known.is_paired != is_paired)
            || self.exchanges[key].connection().is_some_and(|admitted| Some(admitted) != connection)
            || [0, self.address.id].contains(&name)
        {
            return Err(error!(Protocol, "it is not expected"));
        }
        // The directory has not heard the news yet.
        let is_decided = |news: &News| match news {
            News::Proven { connection: None, theirs, .. } => name == { theirs.id },
            &News::Proven { connection: Some(id), .. } | &News::Failed(id, _) => {
                Some(id) == connection
            }
            _ => false,
        };
        // When both ends have sent their proofs, the connection that the lower id dialled is kept.
        let is_busy = self.news.iter().any(is_decided)
            || known.is_some_and(|it| {
                it.is_open || (self.has_proved(it.connection) && self.address.id < name)
            });
        let verdict = match is_busy {
            true => Verdict::Busy,
            false => self.room.check_for_link().map(|()| Verdict::Accepted)?,
        };
        // On a Unix socket this fails for a dialler that has given the call up since it sent its hello.
        self.exchanges[key].socket().write(&answer(verdict), None).os("answer a handshake")?;
        if is_busy {
            self.end_exchange(key, reactor);
            self.news.extend(connection.map(News::CalledAgain));
        } else {
            self.establish(key, connection, hello.profile, reactor);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use zerocopy::FromBytes;

    use super::*;
    use crate::{Context, Settings};

    fn hear<T: FromBytes + IntoBytes>(mut socket: &TcpStream) -> Option<T> {
        let mut message = T::new_zeroed();
        socket.read_exact(message.as_mut_bytes()).ok().map(|()| message)
    }

    #[test]
    fn an_admitted_client_connects_with_its_own_ticket_alone() -> Result<()> {
        let mut settings = Settings::default();
        settings.set("UCX_NET_DEVICES", "lo")?;
        let server = Context::with_settings(settings)?.worker()?;
        let listener = server.listen("127.0.0.1:0")?;
        let [first, second] = [(); 2].map(|()| {
            let mut socket = TcpStream::connect(listener.address()).unwrap();
            socket
                .write_all(Knock { greeting: GREETING, ..Knock::new_zeroed() }.as_bytes())
                .unwrap();
            let endpoint = server.accept(listener.next().wait().unwrap()).unwrap();
            (hear::<Admission>(&socket).unwrap(), socket, endpoint)
        });
        let verdict = |mut socket: &TcpStream, admission: &Admission| {
            let hello =
                Hello { greeting: GREETING, ticket: admission.ticket, ..Hello::new_zeroed() };
            socket.write_all(hello.as_bytes()).unwrap();
            let address = Address::from_bytes(&admission.address).unwrap();
            let proof = hear::<Challenge>(socket).unwrap().answer(&address, &hello).unwrap();
            socket.write_all(&proof).unwrap();
            hear::<u8>(socket)
        };
        assert_eq!(verdict(&first.1, &second.0), None);
        assert_eq!(verdict(&second.1, &second.0), Some(Verdict::Accepted as u8));
        Ok(())
    }
}
