//! What was sent, by transport and protocol.

use ucs::{Error, MemoryKind};
use uct::Action;

use super::{Paths, Protocol};
use crate::snapshot::Volume;
use crate::stamp::Stamp;

/// Lengths are counted by their highest bit.
pub(super) const SIZES: usize = usize::BITS as usize;
/// Stands for no tag. A message that has it is only not shown as the last.
const NO_TAG: u64 = u64::MAX;
const NO_CREDIT: &str = "the receiver held all the unreceived messages that it may; \
                         post receives sooner, or raise UCR_UNEXPECTED_MEMORY";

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
    fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }

    pub(super) fn sent(&self) -> Volume {
        Volume { messages: self.messages, bytes: self.bytes }
    }
}

/// One link's counters.
pub struct Tally {
    channel: [Counter; Protocol::ALL.len()],
    /// Each with the cause of its last fallback.
    movers: Vec<(Counter, Option<Error>)>,
    inline_below: usize,
    last_tag: u64,
    sizes: [u64; SIZES],
    /// What did not go with its envelope, by the kind of its memory.
    memory: [Volume; MemoryKind::ALL.len()],
    /// The part of the movers' counts that was gets, whose data came the other way.
    fetched: Volume,
    /// How many of the frames that have come were only a peer ringing.
    rings: u32,
    /// The counts of other frames and of messages sent, and when they were first seen so.
    seen: ((u32, u64), Stamp),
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
                .map(|(mover, _)| (zero(mover.name, Protocol::Rendezvous), None))
                .collect(),
            inline_below: paths.inline_below,
            last_tag: NO_TAG,
            sizes: [0; SIZES],
            memory: Default::default(),
            fetched: Volume::default(),
            rings: 0,
            seen: Default::default(),
        }
    }

    #[inline(always)]
    fn channel(&mut self, protocol: Protocol) -> &mut Counter {
        &mut self.channel[protocol as usize]
    }

    #[inline(always)]
    fn count_size(&mut self, len: usize) {
        self.sizes[(len | 1).ilog2() as usize] += 1;
    }

    /// Counts a message whose data went with its envelope.
    #[inline(always)]
    pub fn eager(&mut self, len: usize) {
        self.count_size(len);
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

    /// Counts a message whose data followed its envelope through the channel, from this `kind` of memory.
    pub fn by_channel(&mut self, protocol: Protocol, len: usize, kind: MemoryKind) {
        self.channel(protocol).add(len);
        self.count_later(len, kind);
    }

    /// Counts one that the mover at `index` took.
    pub fn by_mover(&mut self, index: u8, len: usize, kind: MemoryKind) {
        self.movers[usize::from(index)].0.add(len);
        self.count_later(len, kind);
    }

    /// Counts a one-sided operation that the mover at `index` took.
    pub fn one_sided(&mut self, index: u8, action: Action, len: usize, kind: MemoryKind) {
        self.by_mover(index, len, kind);
        if action == Action::Get {
            self.fetched += Volume { messages: 1, bytes: len as u64 };
        }
    }

    fn count_later(&mut self, len: usize, kind: MemoryKind) {
        self.count_size(len);
        self.memory[kind as usize] += Volume { messages: 1, bytes: len as u64 };
    }

    /// Counts a message that the mover at `index` passed up, and returns that mover's name.
    pub fn note_fallback(&mut self, index: u8, cause: &Error) -> &'static str {
        let (counter, last) = &mut self.movers[usize::from(index)];
        (counter.fallbacks, *last) = (counter.fallbacks + 1, Some(cause.clone()));
        counter.transport
    }

    /// Counts a message that was refused credit.
    pub fn note_refusal(&mut self) {
        self.channel(Protocol::Eager).fallbacks += 1;
    }

    #[inline(always)]
    pub fn note_tag(&mut self, tag: u64) {
        self.last_tag = tag;
    }

    pub fn last_tag(&self) -> Option<u64> {
        Some(self.last_tag).filter(|&tag| tag != NO_TAG)
    }

    pub fn note_ring(&mut self) {
        self.rings = self.rings.wrapping_add(1);
    }

    /// The first call since anything was last sent, or the count of frames `received` moved.
    pub fn last_traffic(&mut self, received: u32) -> Stamp {
        let counts = (received.wrapping_sub(self.rings), self.sent().messages);
        if counts != self.seen.0 {
            self.seen = (counts, Stamp::now());
        }
        self.seen.1
    }

    pub fn sent(&self) -> Volume {
        self.counters().map(Counter::sent).sum()
    }

    pub(super) fn fetched(&self) -> Volume {
        self.fetched
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = &Counter> {
        self.channel.iter().chain(self.movers.iter().map(|(counter, _)| counter))
    }

    pub(super) fn sizes(&self) -> &[u64] {
        &self.sizes
    }

    pub(super) fn by_memory(&self) -> [Volume; MemoryKind::ALL.len()] {
        let (mut all, eager) = (self.memory, &self.channel[..=Protocol::Eager as usize]);
        all[MemoryKind::Host as usize] += eager.iter().map(Counter::sent).sum();
        all
    }

    /// For each path that was left, its name and that of the one taken, how often, and the last cause.
    pub(super) fn fallbacks(
        &self,
    ) -> impl Iterator<Item = ((&'static str, &'static str), u64, String)> {
        let eager = &self.channel[Protocol::Eager as usize];
        let protocols = (Protocol::Eager.name(), Protocol::Rendezvous.name());
        let refused = (eager.fallbacks > 0).then(|| (protocols, eager.fallbacks, NO_CREDIT.into()));
        let declined = self.movers.iter().filter_map(|(mover, cause)| {
            Some(((mover.transport, eager.transport), mover.fallbacks, cause.as_ref()?.to_string()))
        });
        declined.chain(refused)
    }
}
