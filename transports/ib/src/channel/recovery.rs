//! When a rail's path is made, and made anew, so that messages return to a rail that has recovered.
//!
//! While a connection has traffic, either end tries now and then. Each making has a generation, and the ends speak
//! of it only over the socket.

use std::time::{Duration, Instant};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::verbs::Endpoint;

/// How long a rail that has failed is left alone. It doubles with each failure in a row.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(600);

/// When something that has failed may be tried again.
#[derive(Clone, Copy)]
pub struct Rest(Duration);

impl Default for Rest {
    fn default() -> Self {
        Self(FIRST_REST)
    }
}

impl Rest {
    /// Counts a failure, and returns when the next try is due.
    pub fn begin(&mut self) -> Instant {
        let next = (2 * self.0).min(LONGEST_REST);
        Instant::now() + std::mem::replace(&mut self.0, next)
    }
}

/// The sender has made this generation's queue pair, has connected it, or has given it up.
pub const OPENED: u8 = 0;
pub const READY: u8 = 1;
pub const CLOSED: u8 = 2;

/// What a `RECOVERY` packet says.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Step {
    pub what: u8,
    /// The place of the two ends' rails among the channel's pairs.
    pub rail: u8,
    pub generation: u32,
    pub endpoint: Endpoint,
}

/// One rail of a channel, across the makings of its path.
#[derive(Default)]
pub struct Recovery {
    generation: u32,
    rest: Rest,
    due: Option<Instant>,
    /// The generation that is to be made next, with the peer's end if that has begun it.
    wanted: Option<(u32, Option<Endpoint>)>,
}

impl Recovery {
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn on_lost(&mut self) {
        self.due = Some(self.rest.begin());
    }

    pub fn on_proven(&mut self) {
        self.rest = Rest::default();
    }

    /// Has a lost path made anew, if it has rested until `now`.
    pub fn review(&mut self, now: Instant) {
        if self.due.take_if(|due| *due <= now).is_some() {
            self.want();
        }
    }

    pub fn want(&mut self) {
        self.wanted.get_or_insert((self.generation.wrapping_add(1), None));
    }

    /// The peer has begun a later generation.
    pub fn follow(&mut self, generation: u32, peer: Endpoint) {
        self.wanted = Some((generation, Some(peer)));
    }

    /// The peer has given a generation up that has not begun here.
    pub fn pass_over(&mut self, generation: u32) {
        (self.generation, self.wanted) = (generation, None);
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.is_some()
    }

    /// Begins the generation that is wanted, and returns the peer's end if that is known.
    pub fn begin(&mut self) -> Option<Option<Endpoint>> {
        let peer;
        ((self.generation, peer), self.due) = (self.wanted.take()?, None);
        Some(peer)
    }
}
