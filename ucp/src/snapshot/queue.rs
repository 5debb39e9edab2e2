//! What waits in a worker, summarised: like operations are one entry, and the entries are bounded.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::stamp::Stamp;

/// The most entries of a queue, and the most operations that are looked at for them.
const ENTRIES: usize = 1024;
const EXAMINED: u64 = 1 << 16;

/// Operations or messages that wait.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Queue {
    /// How many there are. In a very long queue that is more than the entries hold.
    pub count: u64,
    /// The oldest first.
    pub entries: Vec<Entry>,
}

/// All that wait for the same thing, with one tag and one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// What they wait for.
    pub awaits: Awaited,
    /// Their tag, if they have one.
    pub tag: Option<Tag>,
    /// The [id](super::Peer::id) of their peer. A receive may have none.
    pub peer: Option<u64>,
    /// How many they are.
    pub count: u64,
    /// The length of their data, or of their buffers.
    pub bytes: u64,
    /// How long the oldest has waited.
    pub longest: f64,
    /// How long the youngest has.
    pub shortest: f64,
}

/// What something waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Awaited {
    /// A message that matches it.
    Message,
    /// The same, for the last probe that found nothing, within a second or while a thread sleeps on the worker.
    Probe,
    /// More of its byte stream.
    Stream,
    /// The rest of its message's data, or the result of a one-sided operation.
    Data,
    /// A receive that matches it.
    Receive,
    /// The connection to its peer.
    Connection,
    /// Its peer to receive the messages that it holds already.
    Credit,
    /// Room in the channel, or the operations ahead of it.
    Room,
    /// A GPU.
    Device,
    /// Its peer's word that it is done.
    Answer,
}

/// A message's tag, or the tags that a receive accepts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tag {
    /// The tag.
    pub bits: u64,
    /// Its bits that count.
    pub mask: u64,
    /// What the program wrote, if it is an MPI's.
    pub mpi: Option<MpiTag>,
}

/// A tag as an MPI program knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MpiTag {
    /// The MPI's number for the communicator. `MPI_COMM_WORLD` is 0.
    pub communicator: u32,
    /// The sender's rank in that, or none for `MPI_ANY_SOURCE`.
    pub source: Option<u32>,
    /// The tag, or none for `MPI_ANY_TAG`.
    pub tag: Option<i32>,
    /// The collective, if the message is the MPI's own.
    pub collective: Option<String>,
}

/// How an MPI packs its envelope into a tag.
#[derive(Clone, Copy, Debug)]
pub struct TagLayout {
    /// The MPI's name.
    pub mpi: &'static str,
    /// Takes a tag and its mask apart.
    pub read: fn(u64, u64) -> MpiTag,
}

impl Tag {
    pub(crate) fn new((bits, mask): (u64, u64), layout: Option<TagLayout>) -> Self {
        Self { bits, mask, mpi: layout.map(|it| (it.read)(bits, mask)) }
    }
}

type Likeness = (Awaited, Option<(u64, u64)>, Option<u64>);

/// Builds a [`Queue`].
pub struct Summary {
    queue: Queue,
    places: FxHashMap<Likeness, usize>,
    layout: Option<TagLayout>,
}

impl Summary {
    pub fn new(layout: Option<TagLayout>) -> Self {
        Self { queue: Queue::default(), places: FxHashMap::default(), layout }
    }

    /// Adds one that has waited `since` then, with its tag and mask and its peer.
    pub fn add(&mut self, likeness @ (awaits, tag, peer): Likeness, bytes: usize, since: Stamp) {
        let Queue { count, entries, .. } = &mut self.queue;
        *count += 1;
        if *count > EXAMINED || (entries.len() == ENTRIES && !self.places.contains_key(&likeness)) {
            return;
        }
        let age = since.age();
        let place = *self.places.entry(likeness).or_insert_with(|| {
            let tag = tag.map(|tag| Tag::new(tag, self.layout));
            entries.push(Entry {
                awaits,
                tag,
                peer,
                count: 0,
                bytes: 0,
                longest: age,
                shortest: age,
            });
            entries.len() - 1
        });
        let entry = &mut entries[place];
        (entry.count, entry.bytes) = (entry.count + 1, entry.bytes.saturating_add(bytes as u64));
        (entry.longest, entry.shortest) = (entry.longest.max(age), entry.shortest.min(age));
    }

    pub fn finish(mut self) -> Queue {
        self.queue.entries.sort_by(|a, b| b.longest.total_cmp(&a.longest));
        self.queue
    }
}
