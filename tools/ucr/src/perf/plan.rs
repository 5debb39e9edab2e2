//! What one trial does, and its form on the way to the peer.

use std::fmt;

use clap::ValueEnum;
use serde_json::{Value, json};
use ucs::MemoryKind;
use ucs::settings::Size;

pub const MAX_SIZE: usize = 1 << 30;
/// Also the most operations in a round.
pub const MAX_WINDOW: usize = 4096;
/// The data of one round, unless a single message is longer.
const ROUND_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Test {
    /// Tagged messages
    #[value(alias = "tags")]
    Tag,
    /// Active messages
    #[value(name = "am", alias = "active")]
    Active,
    /// A byte stream
    Stream,
    /// Writes to the peer's memory
    Put,
    /// Reads of the peer's memory
    Get,
    /// Fetch-and-add, always of 8 bytes
    #[value(alias = "atomics")]
    Atomic,
    /// Writes that the peer learns of from a signal word
    #[value(name = "put-signal", aliases = ["put_signal", "signal"])]
    Signal,
}

impl Test {
    /// Whether the peer notices each operation, so that it can answer.
    pub fn is_noticed(self) -> bool {
        !matches!(self, Self::Put | Self::Get | Self::Atomic)
    }

    pub fn is_one_sided(self) -> bool {
        !matches!(self, Self::Tag | Self::Active | Self::Stream)
    }

    /// Whether the data comes from the peer.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Get | Self::Atomic)
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no test is hidden").get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub test: Test,
    pub size: usize,
    /// The leader's, then the follower's.
    pub memory: [MemoryKind; 2],
    pub window: usize,
}

impl Plan {
    /// The plan, with the nearest size that the test allows.
    pub fn new(test: Test, size: usize, memory: [MemoryKind; 2], window: usize) -> Self {
        let size = match test {
            Test::Atomic => size_of::<u64>(),
            Test::Stream => size.max(1),
            _ => size,
        };
        Self { test, size, memory, window }
    }

    /// The most operations in a round. Each has a part of the buffers to itself.
    pub fn slots(&self) -> usize {
        (ROUND_BYTES / self.size.max(1)).clamp(1, MAX_WINDOW)
    }

    pub fn to_json(self) -> Value {
        let memory = self.memory.map(|kind| kind.to_string());
        json!({"test": self.test.to_string(), "size": self.size, "memory": memory, "window": self.window})
    }

    pub fn from_json(plan: &Value) -> Option<Self> {
        let kind = |index: usize| memory_kind(plan["memory"][index].as_str()?);
        let number = |name: &str| usize::try_from(plan[name].as_u64()?).ok();
        Some(Self::new(
            Test::from_str(plan["test"].as_str()?, false).ok()?,
            number("size").filter(|size| *size <= MAX_SIZE)?,
            [kind(0)?, kind(1)?],
            number("window").filter(|window| (1..=MAX_WINDOW).contains(window))?,
        ))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.test, Size(self.size))
    }
}

pub fn memory_kind(name: &str) -> Option<MemoryKind> {
    match name.trim().to_lowercase().replace('_', "-").as_str() {
        "gpu" => Some(MemoryKind::Cuda),
        name => MemoryKind::ALL.into_iter().find(|kind| kind.to_string() == name),
    }
}
