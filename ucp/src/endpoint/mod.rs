//! An endpoint's own identity and stream, over a connection that it shares with the others to the same worker.
//!
//! As in UCX, a worker numbers its endpoints to each peer in the order of their making, and the two with one
//! number are counterparts: what one writes, the other reads, and each is the other's sender. A frame may name an
//! endpoint that has not been made yet, or has been closed.

mod stream;

use rustc_hash::FxHashMap;
use ucs::slab::Key;

pub use self::stream::{Feed, Stream};

/// In an endpoint's number: it leads to its own worker, and its counterpart is its neighbour and not itself.
const CROSSED: u32 = 1;
const STEP: u32 = 2;

/// Names an endpoint on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId {
    connection: Key,
    number: u32,
}

impl EndpointId {
    /// The endpoint that is made after `made` others.
    pub(crate) fn new(connection: Key, made: u32, is_crossed: bool) -> Self {
        Self { connection, number: made.wrapping_mul(STEP) | u32::from(is_crossed) }
    }

    #[inline(always)]
    pub(crate) fn numbered(connection: Key, number: u32) -> Self {
        Self { connection, number }
    }

    /// The endpoint that the high half of a frame's `word` names.
    #[inline(always)]
    pub(crate) fn addressed(connection: Key, word: u64) -> Self {
        Self { connection, number: (word >> 32) as u32 }
    }

    /// What names its counterpart there.
    #[inline(always)]
    pub(crate) fn address(self) -> u64 {
        u64::from(self.number ^ ((self.number & CROSSED) * STEP)) << 32
    }

    #[inline(always)]
    pub(crate) fn connection(self) -> Key {
        self.connection
    }

    #[inline(always)]
    pub(crate) fn number(self) -> u32 {
        self.number
    }

    /// Whether the two lead to one worker over one connection. Such endpoints are neighbours in their order.
    pub fn shares_connection(self, other: Self) -> bool {
        self.connection == other.connection
    }
}

#[derive(Default)]
struct EndpointState {
    handles: usize,
    stream: Option<Box<Stream>>,
    /// Whether a request has waited for its peer to connect or to fail.
    was_watched: bool,
}

/// The endpoints of one connection that have a handle or a stream.
#[derive(Default)]
pub struct Endpoints {
    all: FxHashMap<u32, EndpointState>,
    handles: usize,
    /// How many the application has made to this peer, over any connection.
    made: u32,
}

impl Endpoints {
    /// The application's handles on all of them.
    pub fn handles(&self) -> usize {
        self.handles
    }

    pub fn set_made(&mut self, made: u32) {
        self.made = made;
    }

    pub fn retain(&mut self, number: u32) {
        self.all.entry(number).or_default().handles += 1;
        self.handles += 1;
    }

    /// Gives up a handle, and returns whether that was its endpoint's last.
    pub fn release(&mut self, number: u32) -> bool {
        let Some(endpoint) = self.all.get_mut(&number).filter(|it| it.handles > 0) else {
            return false;
        };
        endpoint.handles -= 1;
        self.handles -= 1;
        endpoint.handles == 0
    }

    /// Forgets an endpoint that has no handle, and returns its stream.
    pub fn remove(&mut self, number: u32) -> Option<Box<Stream>> {
        let stream = self.all.remove(&number)?.stream?;
        if let Some(hung_up) = stream.hang_up().filter(|_| !self.was_made(number)) {
            *self.stream(number) = hung_up;
        }
        Some(stream)
    }

    fn was_made(&self, number: u32) -> bool {
        number.wrapping_sub(self.made.wrapping_mul(STEP)).cast_signed() < 0
    }

    pub fn note_watch(&mut self, number: u32) {
        self.all.entry(number).or_default().was_watched = true;
    }

    /// Whether it may have transfers that only wait, and so end with it.
    pub fn may_wait(&self, number: u32) -> bool {
        self.all.get(&number).is_some_and(|it| it.was_watched || it.stream.is_some())
    }

    pub fn is_held(&self, number: u32) -> bool {
        self.all.get(&number).is_some_and(|endpoint| endpoint.handles > 0)
    }

    /// Whether somebody reads what comes for this endpoint, or may yet.
    pub fn may_read(&self, number: u32) -> bool {
        self.is_held(number) || !self.was_made(number)
    }

    pub fn stream(&mut self, number: u32) -> &mut Stream {
        self.all.entry(number).or_default().stream.get_or_insert_default()
    }

    pub fn find_stream(&mut self, number: u32) -> Option<&mut Stream> {
        self.all.get_mut(&number)?.stream.as_deref_mut()
    }

    /// The numbers of those whose streams pass `test`.
    pub fn with_streams(&self, test: impl Fn(&Stream) -> bool) -> Vec<u32> {
        let passed = self.all.iter().filter(|(_, it)| it.stream.as_deref().is_some_and(&test));
        passed.map(|(&number, _)| number).collect()
    }

    /// The same handles with no streams, for a forked child.
    pub fn inherit(&self) -> Self {
        let bare = |(&number, it): (_, &EndpointState)| {
            (number, EndpointState { handles: it.handles, ..EndpointState::default() })
        };
        Self { all: self.all.iter().map(bare).collect(), ..*self }
    }
}
