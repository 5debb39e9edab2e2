//! The acceptor's side. Until it has proven itself a caller is a stranger, which holds one descriptor
//! and a few hundred bytes for a few seconds, and only so many are let in at once.

use std::io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, OsContext, Result, error, log, os};
use uct::Control;
use zerocopy::IntoBytes;

use super::handshake::{Challenge, Hello, Proof, REFUSAL, Verdict, secret_for};
use super::{Stage, Wiring, check_room};
use crate::engine::{Engine, Event, PeerId, Timer};

/// The most callers in mid-handshake, and the most clients that wait for a listener's owner to return.
const STRANGERS: usize = 128;
/// How long a stranger has; and how long when others wait for its place.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(250);
/// How soon accepting is tried again when there was no place or no descriptor.
const RETRY: Duration = Duration::from_millis(10);

impl Engine {
    /// Accepts callers. Those that there is no place for yet wait in the kernel's queue.
    pub fn on_listener(&mut self, listener: Key) {
        let now = Instant::now();
        let is_knock = |event: &&Event| matches!(event, Event::Knock(it, _) if *it == listener);
        let knocks = self.due.iter().filter(is_knock).count();
        for _ in knocks..STRANGERS {
            let shortage = check_room().err();
            let places = if shortage.is_some() { 1 } else { STRANGERS };
            let Wiring { strangers, handshakes, .. } = &mut self.wiring;
            if strangers.len() >= places {
                // Handshakes that are over make no crowd.
                strangers.retain(|&(key, _)| handshakes.get(key).is_some());
            }
            if strangers.len() >= places {
                self.drop_strangers(now, PATIENCE_IN_A_CROWD);
                if self.wiring.strangers.len() >= places {
                    break;
                }
                continue;
            }
            match self.take_caller(listener, shortage, now) {
                Err(WouldBlock) => return,
                Ok(()) | Err(Interrupted | ConnectionAborted) => {}
                Err(_) => break,
            }
        }
        if let Some(listening) = self.wiring.listeners.get_mut(listener) {
            let retry = listening.retry.filter(|&time| time > now).unwrap_or(now + RETRY);
            self.timers.insert((*listening.retry.insert(retry), Timer::Accept(listener.to_bits())));
        }
    }

    /// Begins the handshake with the next caller, or refuses it for a `shortage`.
    fn take_caller(
        &mut self,
        listener: Key,
        shortage: Option<Error>,
        now: Instant,
    ) -> Result<(), std::io::ErrorKind> {
        let wiring = &mut self.wiring;
        let listening = wiring.listeners.get(listener).ok_or(WouldBlock)?;
        if let Some(shortage) = shortage {
            wiring.spare = None;
            let refused = listening.socket.accept().map(|(socket, _)| socket.write(&REFUSAL, None));
            wiring.spare = os::Event::new().ok();
            if refused.is_ok() && !std::mem::replace(&mut wiring.starved, true) {
                log!(Warn, "callers are being refused: {shortage}");
            }
            return refused.map(drop).map_err(|error| error.kind());
        }
        let (socket, from) = listening.socket.accept().map_err(|error| error.kind())?;
        let stage = match listening.handler {
            Some(_) => Stage::Knock { listener, from: from.as_socket() },
            None => Stage::Hello,
        };
        // If it cannot be watched it is dropped, and its caller tries again.
        if let Ok(key) = self.begin_handshake(socket, stage, Vec::new(), None) {
            if self.wiring.strangers.is_empty() {
                self.timers.insert((now + PATIENCE, Timer::Strangers));
            }
            self.wiring.strangers.push_back((key, now));
            self.on_handshake(key);
        }
        Ok(())
    }

    fn drop_strangers(&mut self, now: Instant, patience: Duration) {
        let mut strangers = std::mem::take(&mut self.wiring.strangers);
        strangers.retain(|&(key, since)| {
            if now - since >= patience {
                self.handshake_failed(
                    key,
                    &error!(TimedOut, "it did not finish the handshake within {patience:?}"),
                );
            }
            self.wiring.handshakes.get(key).is_some()
        });
        self.wiring.strangers = strangers;
    }

    pub fn strangers_overdue(&mut self, now: Instant) {
        self.drop_strangers(now, PATIENCE);
        self.timers.extend(
            self.wiring.strangers.front().map(|&(_, since)| (since + PATIENCE, Timer::Strangers)),
        );
    }

    pub(super) fn on_hello(&mut self, key: Key, hello: Hello) -> Result<()> {
        let secret = secret_for(&self.wiring.address.secret, hello.ticket);
        let challenge = Challenge::new(&secret, &hello, os::random()?, self.profile());
        let handshake = &mut self.wiring.handshakes[key];
        (handshake.stage, handshake.output) =
            (Stage::Proof(hello, challenge), challenge.as_bytes().to_vec());
        Ok(())
    }

    pub(super) fn on_proof(
        &mut self,
        key: Key,
        hello: &Hello,
        challenge: &Challenge,
        proof: &Proof,
    ) -> Result<()> {
        if !challenge.is_answered_by(
            proof,
            &secret_for(&self.wiring.address.secret, hello.ticket),
            hello,
        ) {
            return Err(error!(Protocol, "it does not know the worker's secret"));
        }
        let (paired, name) =
            (hello.ticket != 0, if hello.ticket != 0 { hello.ticket } else { hello.profile.id });
        let known =
            self.by_name.get(&name).copied().filter(|id| self.peers[id.0].failure.is_none());
        if known.map_or(paired, |id| self.peers[id.0].paired != paired)
            || self.wiring.handshakes[key].peer.is_some_and(|admitted| Some(admitted) != known)
            || name == 0
            || name == self.wiring.address.id
        {
            return Err(error!(Protocol, "it is not expected"));
        }
        let busy =
            known.is_some_and(|id| self.peers[id.0].link.is_some() || self.wins_crossing(id));
        let verdict =
            if busy { Verdict::Busy } else { check_room().map(|()| Verdict::Accepted)? };
        self.wiring.handshakes[key]
            .socket
            .write(&[verdict as u8], None)
            .os("answer a handshake")?;
        match (self.end_handshake(key), known) {
            // The link that we have may be one that the peer has just closed.
            (_, Some(id)) if busy => self.touch(id),
            (Some(handshake), _) => {
                let id = known.unwrap_or_else(|| self.add_peer(name));
                self.establish(id, Control::Socket(handshake.socket), &hello.profile);
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// When both ends have sent their proofs, the connection that the lower id dialled is kept.
    fn wins_crossing(&self, id: PeerId) -> bool {
        let peer = &self.peers[id.0];
        let mut attempts = peer.dial.iter().flat_map(|dial| &dial.attempts);
        let has_proved = attempts
            .any(|&(key, _)| matches!(self.wiring.handshakes[key].stage, Stage::Verdict(_)));
        has_proved && self.wiring.address.id < peer.name
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use zerocopy::{FromBytes, FromZeros};

    use super::super::handshake::{Admission, GREETING, Knock};
    use super::*;
    use crate::{Address, Context, Settings};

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
