//! The acceptor's side. Until it has proven itself a caller is a stranger, which holds one descriptor
//! and a few hundred bytes for a few seconds, and only so many are let in at once.

use std::io::ErrorKind::{ConnectionAborted, Interrupted, WouldBlock};
use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{OsContext, Result, error, log, os};
use uct::Control;
use zerocopy::IntoBytes;

use super::Stage;
use super::handshake::{Challenge, Hello, Proof, Verdict, secret_for};
use crate::engine::{Engine, PeerId, Timer};

const STRANGERS: usize = 128;
/// How long a stranger has; and how long when others wait for its place.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(250);
/// How soon accepting is tried again when there was no place or no descriptor.
const RETRY: Duration = Duration::from_millis(10);

impl Engine {
    pub fn on_listener(&mut self, listener: Key) {
        let now = Instant::now();
        let retry = (now + RETRY, Timer::Accept(listener.to_bits()));
        while self.wiring.listeners.get(listener).is_some() {
            if !self.make_room(now) {
                self.timers.insert(retry);
                return;
            }
            let listening = &self.wiring.listeners[listener];
            let (socket, from) = match listening.socket.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == WouldBlock => return,
                Err(error) if matches!(error.kind(), Interrupted | ConnectionAborted) => continue,
                Err(error) => {
                    if let (Err(error), false) =
                        (Err::<(), _>(error).os("accept a connection"), self.wiring.starved)
                    {
                        log!(Warn, "{error}");
                    }
                    self.wiring.starved = true;
                    self.timers.insert(retry);
                    return;
                }
            };
            let stage = if listening.handler.is_some() {
                Stage::Knock { listener, from: from.as_socket() }
            } else {
                Stage::Hello
            };
            // If it cannot be watched it is dropped, and its caller tries again.
            if let Ok(key) = self.begin_handshake(socket, stage, Vec::new(), None) {
                if self.wiring.strangers.is_empty() {
                    self.timers.insert((now + PATIENCE, Timer::Strangers));
                }
                self.wiring.strangers.push_back((key, now));
                self.on_handshake(key);
            }
        }
    }

    fn make_room(&mut self, now: Instant) -> bool {
        if self.wiring.strangers.len() >= STRANGERS {
            self.drop_strangers(now, PATIENCE_IN_A_CROWD);
        }
        self.wiring.strangers.len() < STRANGERS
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
            || name == 0
            || name == self.wiring.address.id
        {
            return Err(error!(Protocol, "it is not expected"));
        }
        let busy =
            known.is_some_and(|id| self.peers[id.0].link.is_some() || self.wins_crossing(id));
        let verdict = if busy { Verdict::Busy } else { Verdict::Accepted };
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
