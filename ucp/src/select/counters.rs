//! What was sent, by transport and protocol.

use std::collections::BTreeMap;

use super::{Paths, Protocol};

/// What one worker has sent with one protocol over one transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter {
    /// The transport that carried the data.
    pub transport: &'static str,
    /// The protocol.
    pub protocol: Protocol,
    /// Messages, puts, and answers to gets.
    pub messages: u64,
    /// Their data.
    pub bytes: u64,
    /// Messages, sent or received, that were meant for this path and had to take another.
    pub fallbacks: u64,
}

impl Counter {
    #[inline(always)]
    pub(crate) fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }
}

/// One link's counters.
pub struct Tally {
    channel: [Counter; Protocol::ALL.len()],
    movers: Vec<Counter>,
    inline_below: usize,
}

impl Tally {
    pub fn new(paths: &Paths) -> Self {
        let zero = |transport, protocol| Counter {
            transport,
            protocol,
            messages: 0,
            bytes: 0,
            fallbacks: 0,
        };
        Self {
            channel: Protocol::ALL.map(|protocol| zero(paths.channel.name, protocol)),
            movers: paths
                .movers
                .iter()
                .map(|(mover, _)| zero(mover.name, Protocol::Rendezvous))
                .collect(),
            inline_below: paths.inline_below,
        }
    }

    #[inline(always)]
    pub fn channel(&mut self, protocol: Protocol) -> &mut Counter {
        &mut self.channel[protocol as usize]
    }

    /// Counts a message whose data went with its envelope.
    #[inline(always)]
    pub fn eager(&mut self, len: usize) {
        match len < self.inline_below {
            true => self.channel(Protocol::Inline).add(len),
            false => {
                std::hint::cold_path();
                self.channel(Protocol::Eager).add(len);
            }
        }
    }

    /// A number that changes with each such message.
    pub fn eager_messages(&self) -> u64 {
        self.channel[..=Protocol::Eager as usize].iter().map(|counter| counter.messages).sum()
    }

    pub fn mover(&mut self, index: u8) -> &mut Counter {
        &mut self.movers[usize::from(index)]
    }
}

/// Sums over links.
#[derive(Clone, Default)]
pub struct Counters(BTreeMap<(&'static str, Protocol), Counter>);

impl Counters {
    pub fn absorb(&mut self, tally: &Tally) {
        let all = tally.channel.iter().chain(&tally.movers);
        for &counter in all.filter(|counter| counter.messages + counter.fallbacks > 0) {
            let sum = self.0.entry((counter.transport, counter.protocol)).and_modify(|sum| {
                sum.messages += counter.messages;
                sum.bytes += counter.bytes;
                sum.fallbacks += counter.fallbacks;
            });
            sum.or_insert(counter);
        }
    }

    pub fn into_vec(self) -> Vec<Counter> {
        self.0.into_values().collect()
    }
}
