//! What has been sent: messages, and the one-sided operations that a transport carried.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Sub};

use serde::{Deserialize, Serialize};

use super::Name;

/// One total, divided in four ways. Each list is sorted, and has an item for each key that has occurred.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// By transport and protocol.
    pub paths: Vec<PathVolume>,
    /// By length.
    pub sizes: Vec<SizeCount>,
    /// By the kind of the sender's memory.
    pub memory: BTreeMap<String, Volume>,
    /// By receiver.
    pub peers: Vec<PeerVolume>,
    /// The messages that had to leave their path.
    pub fallbacks: Vec<Fallback>,
    /// How many collectives of UCR's own have ended. What they move through shared memory is not counted above.
    pub collectives: u64,
}

/// Some messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// How many they are.
    pub messages: u64,
    /// Their data.
    pub bytes: u64,
}

impl AddAssign for Volume {
    fn add_assign(&mut self, other: Self) {
        self.messages = self.messages.saturating_add(other.messages);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

impl Sub for Volume {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            messages: self.messages.saturating_sub(other.messages),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }
}

impl std::iter::Sum for Volume {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|it| sum += it);
        sum
    }
}

/// What went one way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathVolume {
    /// The transport that carried the data.
    pub transport: String,
    /// The protocol.
    pub protocol: String,
    /// How much it was.
    pub sent: Volume,
}

/// The messages from a length up to twice that.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SizeCount {
    /// A power of two, or zero for those of no byte or one.
    pub from: u64,
    /// How many they are.
    pub messages: u64,
}

/// What went to one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerVolume {
    /// The process. So that a server's memory is bounded, those that have left and had no rank are one item with
    /// no name, unless `UCR_REPORT_DIR` is set.
    pub to: Option<Name>,
    /// How much it was.
    pub sent: Volume,
    /// The part of that which was gets that an adapter or a GPU carried. Their data came from that process, which
    /// cannot count them.
    #[serde(default)]
    pub fetched: Volume,
}

/// Messages, sent or received, that were meant for one path and had to take another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fallback {
    /// The transport that they were meant for, or `eager` for that protocol.
    pub from: String,
    /// The transport or protocol that they took.
    pub to: String,
    /// How many they were.
    pub count: u64,
    /// Why the last one did. A remedy follows a semicolon.
    pub cause: String,
}

impl Traffic {
    /// All of it.
    pub fn total(&self) -> Volume {
        self.paths.iter().map(|it| it.sent).sum()
    }
}
