//! What a process is doing, as plain data: who it waits for, and what it has sent.
//!
//! [`Snapshot::take`] gives what `ucr inspect` gets from a process. Every type is `serde`'s to write and read. Times
//! are seconds, exact to about 0.2 s. Nothing here holds a message's data, an address's secret or a key.

mod gauge;
mod queue;
mod traffic;

use serde::{Deserialize, Serialize};
use ucs::Identity;

pub(crate) use self::gauge::Readings;
pub use self::gauge::{Call, Gauge, Team};
pub(crate) use self::queue::Summary;
pub use self::queue::{Awaited, Entry, MpiTag, Queue, Tag, TagLayout};
pub use self::traffic::{Fallback, PathVolume, PeerVolume, SizeCount, Traffic, Volume};

/// One process at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// [`Snapshot::VERSION`].
    pub version: u32,
    /// Who it is.
    pub name: Name,
    /// The name of its program.
    pub program: String,
    /// The launcher's name for its job.
    pub job: Option<String>,
    /// How many ranks that has.
    pub ranks: Option<u32>,
    /// When it was taken, in seconds since 1970.
    pub time: f64,
    /// The time since the process made its first context.
    pub age: f64,
    /// Whether it is the last of a process that keeps them for a report, taken as that exits with a worker open.
    pub has_exited: bool,
    /// Its workers that are open.
    pub workers: Vec<Worker>,
    /// Its teams that have begun a collective.
    pub teams: Vec<Team>,
    /// All that it has sent, by workers that have closed too.
    pub traffic: Traffic,
}

impl Snapshot {
    /// The version of this format. Fields may be added without a new one.
    pub const VERSION: u32 = 1;
    /// A process answers on an abstract Unix socket. Its name is this, and then its user, its process id and a random
    /// number, each after a hyphen.
    pub const SOCKET: &str = "ucr-inspect";
}

/// A process.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    /// The rank that a launcher gave it.
    pub rank: Option<u32>,
    /// Its host, without the domain.
    pub host: String,
    /// Its process id there.
    pub process: u32,
}

impl Name {
    /// The name of a process that is known.
    pub fn of(identity: Identity) -> Option<Self> {
        Some(Self { rank: identity.rank(), host: identity.host(), process: identity.process()? })
    }
}

/// One worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Worker {
    /// The [id](crate::Address::id) in its address.
    pub id: u64,
    /// The MPI whose messages it carries.
    pub mpi: Option<String>,
    /// Whether a thread stayed inside it, so that nothing below could be seen.
    pub is_locked: bool,
    /// Whether more than one of the application's threads has used it.
    #[serde(default)]
    pub is_shared: bool,
    /// Whether the application sleeps outside the library between its progress calls, as with `MPI_Test` in a loop.
    #[serde(default)]
    pub sleeps_between_polls: bool,
    /// The time since the application last progressed it. It is zero while a thread sleeps on it.
    pub away: f64,
    /// The time since the application was last seen computing between its progress calls.
    pub polling: f64,
    /// The time since it sent or received anything.
    pub quiet: f64,
    /// The peers that it has called or been called by.
    pub peers: Vec<Peer>,
    /// Its receives that wait.
    pub receives: Queue,
    /// The tagged messages that have come, and that no receive has taken.
    pub messages: Queue,
    /// Its sends, one-sided operations and flushes that wait.
    pub sends: Queue,
}

/// One connection of a worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peer {
    /// The [source](crate::Envelope::source) of its messages.
    pub id: u64,
    /// Its process, once that is known.
    pub name: Option<Name>,
    /// The transports that lead to it, the channel first. There are none unless it is connected.
    pub transports: Vec<String>,
    /// Why it is lost, if it is.
    pub failure: Option<String>,
    /// What it has been sent since it was connected.
    pub sent: Volume,
    /// The tag of the last tagged message among that.
    pub last_tag: Option<Tag>,
}
