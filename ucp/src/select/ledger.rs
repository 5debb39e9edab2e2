//! Sums of tallies: of a worker's links that have ended, and of a process's workers that have.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use ucs::{Identity, MemoryKind};

use super::Protocol;
use super::counters::{Counter, SIZES, Tally};
use crate::snapshot::{Fallback, Name, PathVolume, PeerVolume, SizeCount, Traffic, Volume};

#[derive(Clone)]
pub struct Ledger {
    paths: BTreeMap<(&'static str, Protocol), Counter>,
    sizes: [u64; SIZES],
    memory: [Volume; MemoryKind::ALL.len()],
    /// All of it, and the part that was fetched.
    peers: FxHashMap<Identity, [Volume; 2]>,
    /// By the path that was meant and the one that was taken, with the last cause.
    fallbacks: BTreeMap<(&'static str, &'static str), (u64, String)>,
}

impl Default for Ledger {
    fn default() -> Self {
        let (paths, memory, peers, fallbacks) = Default::default();
        Self { paths, sizes: [0; SIZES], memory, peers, fallbacks }
    }
}

impl Ledger {
    /// Adds what was sent to `peer`.
    pub fn absorb(&mut self, peer: Identity, tally: &Tally) {
        tally
            .counters()
            .filter(|it| it.messages + it.fallbacks > 0)
            .for_each(|it| self.add_path(it));
        self.add_spread(tally.sizes(), &tally.by_memory());
        if tally.sent().messages > 0 {
            self.add_peer(peer, [tally.sent(), tally.fetched()]);
        }
        tally.fallbacks().for_each(|(paths, count, cause)| self.add_fallbacks(paths, count, cause));
    }

    pub fn merge(&mut self, other: &Self) {
        other.paths.values().for_each(|counter| self.add_path(counter));
        self.add_spread(&other.sizes, &other.memory);
        other.peers.iter().for_each(|(&peer, &volumes)| self.add_peer(peer, volumes));
        for (&paths, (count, cause)) in &other.fallbacks {
            self.add_fallbacks(paths, *count, cause.clone());
        }
    }

    fn add_path(&mut self, counter: &Counter) {
        let add = |sum: &mut Counter| {
            sum.messages += counter.messages;
            sum.bytes += counter.bytes;
            sum.fallbacks += counter.fallbacks;
        };
        self.paths.entry((counter.transport, counter.protocol)).and_modify(add).or_insert(*counter);
    }

    fn add_peer(&mut self, peer: Identity, volumes: [Volume; 2]) {
        let sums = self.peers.entry(peer).or_default();
        sums.iter_mut().zip(volumes).for_each(|(sum, volume)| *sum += volume);
    }

    fn add_spread(&mut self, sizes: &[u64], memory: &[Volume]) {
        self.sizes.iter_mut().zip(sizes).for_each(|(sum, count)| *sum += count);
        self.memory.iter_mut().zip(memory).for_each(|(sum, &sent)| *sum += sent);
    }

    fn add_fallbacks(&mut self, paths: (&'static str, &'static str), count: u64, cause: String) {
        let sum = self.fallbacks.entry(paths).or_default();
        *sum = (sum.0 + count, cause);
    }

    pub fn into_counters(self) -> Vec<Counter> {
        self.paths.into_values().collect()
    }

    pub fn into_traffic(self, collectives: u64) -> Traffic {
        let paths = self.paths.into_values().filter(|it| it.messages > 0).map(|it| PathVolume {
            transport: it.transport.into(),
            protocol: it.protocol.to_string(),
            sent: it.sent(),
        });
        let sizes = (0..).zip(self.sizes).filter(|&(_, messages)| messages > 0);
        let sizes = sizes.map(|(log, messages)| SizeCount { from: (1 << log) & !1, messages });
        let memory = MemoryKind::ALL.iter().zip(self.memory).filter(|it| it.1.messages > 0);
        let peers = self.peers.into_iter().map(|(it, [sent, fetched])| PeerVolume {
            to: Name::of(it),
            sent,
            fetched,
        });
        let mut peers = Vec::from_iter(peers);
        peers.sort_by(|a, b| a.to.cmp(&b.to));
        let fallbacks = self.fallbacks.into_iter().map(|((from, to), (count, cause))| Fallback {
            from: from.into(),
            to: to.into(),
            count,
            cause,
        });
        Traffic {
            paths: paths.collect(),
            sizes: sizes.collect(),
            memory: memory.map(|(kind, sent)| (kind.to_string(), sent)).collect(),
            peers,
            fallbacks: fallbacks.collect(),
            collectives,
        }
    }
}
