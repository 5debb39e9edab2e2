//! The acceptor's side. Until it has proven itself a caller is a stranger, which holds one descriptor
//! and a few hundred bytes for a few seconds, and only so many are let in at once.

use std::io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, OsContext, Result, error, log, os};
use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{
    Admission, Challenge, GREETING, Hello, Knock, Proof, REFUSAL, Verdict, secret_for,
};
use super::{ConnectionRequest, Directory, Exchange, News, Stage, Wiring, check_room};
use crate::address::Address;
use crate::reactor::{Reactor, Timer};
use crate::wire::malformed;

/// The most callers in mid-handshake, and the most clients that wait for a listener's owner to return.
const STRANGERS: usize = 128;
/// How long a stranger has; and how long when others wait for its place.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(250);
/// How soon accepting is tried again when there was no place or no descriptor.
const RETRY: Duration = Duration::from_millis(10);

impl Wiring {
    /// Accepts callers. Those that there is no place for yet wait in the kernel's queue.
    pub fn on_listener(&mut self, listener: Key, directory: Directory, reactor: &mut Reactor) {
        let now = reactor.now();
        for _ in self.knocks.iter().filter(|(it, _)| *it == listener).count()..STRANGERS {
            let shortage = check_room().err();
            let places = if shortage.is_some() { 1 } else { STRANGERS };
            if self.strangers.len() >= places {
                // Handshakes that are over make no crowd.
                self.strangers.retain(|&(key, _)| self.exchanges.get(key).is_some());
            }
            if self.strangers.len() >= places {
                self.drop_strangers(now, PATIENCE_IN_A_CROWD, reactor);
                if self.strangers.len() >= places {
                    break;
                }
                continue;
            }
            match self.take_caller(listener, shortage, now, reactor) {
                Err(WouldBlock) => return,
                Ok(Some(key)) => self.on_handshake(key, directory, reactor),
                Ok(None) | Err(Interrupted | ConnectionAborted) => {}
                Err(_) => break,
            }
        }
        if let Some(listening) = self.listeners.get_mut(listener) {
            let retry = listening.retry.filter(|&time| time > now).unwrap_or(now + RETRY);
            reactor.set_timer(*listening.retry.insert(retry), Timer::Accept(listener));
        }
    }

    /// Begins the handshake with the next caller, or refuses it for a `shortage`.
    fn take_caller(
        &mut self,
        listener: Key,
        shortage: Option<Error>,
        now: Instant,
        reactor: &mut Reactor,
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
            Some(_) => Stage::Knock { listener, from: from.as_socket() },
            None => Stage::Hello,
        };
        // If it cannot be watched it is dropped, and its caller tries again.
        let key = self.begin_exchange(Exchange::new(socket, stage, Vec::new(), None), reactor).ok();
        if self.strangers.is_empty() {
            reactor.set_timer(now + PATIENCE, Timer::Strangers);
        }
        self.strangers.extend(key.map(|key| (key, now)));
        Ok(key)
    }

    fn drop_strangers(&mut self, now: Instant, patience: Duration, reactor: &mut Reactor) {
        let mut strangers = std::mem::take(&mut self.strangers);
        strangers.retain(|&(key, since)| {
            if now - since >= patience {
                let late = error!(TimedOut, "it did not finish the handshake within {patience:?}");
                self.exchange_failed(key, &late, reactor);
            }
            self.exchanges.get(key).is_some()
        });
        self.strangers = strangers;
    }

    pub fn strangers_overdue(&mut self, now: Instant, reactor: &mut Reactor) {
        self.drop_strangers(now, PATIENCE, reactor);
        if let Some(&(_, since)) = self.strangers.front() {
            reactor.set_timer(since + PATIENCE, Timer::Strangers);
        }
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
        let exchange =
            Exchange::new(socket, Stage::Hello, admission.as_bytes().to_vec(), Some(connection));
        match self.begin_exchange(exchange, reactor) {
            Ok(key) => self.await_client((connection, ticket), (key, from), reactor),
            Err(error) => self.give_up(connection, error, reactor),
        }
    }

    pub(super) fn on_hello(&mut self, key: Key, hello: Hello) -> Result<()> {
        let secret = secret_for(&self.address.secret, hello.ticket);
        let challenge = Challenge::new(&secret, &hello, os::random()?, self.profile());
        self.exchanges[key].answer(challenge.as_bytes(), Stage::Proof(hello, challenge));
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
        let is_paired = hello.ticket != 0;
        let name = if is_paired { hello.ticket } else { hello.profile.id };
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
        let verdict =
            if is_busy { Verdict::Busy } else { check_room().map(|()| Verdict::Accepted)? };
        self.exchanges[key].socket().write(&[verdict as u8], None).os("answer a handshake")?;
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
