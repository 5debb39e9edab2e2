//! The handshakes that others began, and how long each may take.
//!
//! A caller is a *stranger* until its hello shows that it has the worker's secret. Strangers have few places and little
//! time. A caller that has shown it needs no place, and has as long as a dialler would wait. Whoever listens in on the
//! network can repeat a hello, so that is granted to one caller for each peer's name.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucs::slab::Key;

use crate::reactor::{Reactor, Timer};

/// The most strangers at once.
pub const STRANGERS: usize = 128;
/// How long a stranger has; and how long when others wait for its place.
pub const PATIENCE: Duration = Duration::from_secs(5);
pub const PATIENCE_IN_A_CROWD: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Callers {
    /// When each was accepted, oldest first.
    strangers: VecDeque<(Key, Instant)>,
    /// The others with their deadlines, and the names that they hold.
    peers: FxHashMap<Key, (Instant, u64)>,
    names: FxHashMap<u64, Key>,
    is_timed: bool,
}

impl Callers {
    pub fn is_empty(&self) -> bool {
        self.strangers.is_empty() && self.peers.is_empty()
    }

    pub fn is_crowded(&self) -> bool {
        self.strangers.len() >= STRANGERS
    }

    pub fn add(&mut self, handshake: Key, now: Instant) {
        self.strangers.push_back((handshake, now));
    }

    /// Gives a stranger until `deadline`, unless another caller has that under this `name`.
    pub fn recognise(&mut self, handshake: Key, name: u64, deadline: Instant) {
        if !self.names.contains_key(&name) && self.remove_stranger(handshake) {
            self.names.insert(name, handshake);
            self.peers.insert(handshake, (deadline, name));
        }
    }

    fn remove_stranger(&mut self, handshake: Key) -> bool {
        let index = self.strangers.iter().rposition(|&(key, _)| key == handshake);
        index.and_then(|index| self.strangers.remove(index)).is_some()
    }

    pub fn remove(&mut self, handshake: Key) {
        match self.peers.remove(&handshake) {
            Some((_, name)) => _ = self.names.remove(&name),
            None => _ = self.remove_stranger(handshake),
        }
    }

    /// The strangers that have been here for `patience`.
    pub fn late_strangers(&self, now: Instant, patience: Duration) -> Vec<Key> {
        let late = self.strangers.iter().take_while(|&&(_, since)| now >= since + patience);
        late.map(|&(key, _)| key).collect()
    }

    /// Hears that its timer has fired, and returns the callers whose time is up.
    pub fn overdue(&mut self, now: Instant) -> Vec<Key> {
        self.is_timed = false;
        let peers = self.peers.iter().filter(|(_, (deadline, _))| now >= *deadline);
        peers.map(|(&key, _)| key).chain(self.late_strangers(now, PATIENCE)).collect()
    }

    /// Keeps a timer running for as long as there are callers.
    pub fn keep_time(&mut self, reactor: &mut Reactor) {
        if !self.is_empty() && !std::mem::replace(&mut self.is_timed, true) {
            let since = self.strangers.front().map_or(reactor.now(), |&(_, since)| since);
            reactor.set_timer(since + PATIENCE, Timer::Strangers);
        }
    }
}
