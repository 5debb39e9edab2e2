//! When a rail's path is made, and made anew, so that messages return to a rail that has recovered.
//!
//! While a connection has traffic, either end tries now and then. Each making has a generation, and the ends speak
//! of it only over the socket.

use std::time::Instant;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::backoff::Backoff;
use crate::verbs::Endpoint;

/// The sender has made this generation's queue pair, has connected it, or has given it up.
pub const OPENED: u8 = 0;
pub const READY: u8 = 1;
pub const CLOSED: u8 = 2;
/// It has no more use for it, or has let it go for that reason or for its limit.
pub const LEAVING: u8 = 3;
pub const RETURNED: u8 = 4;

/// In place of a rail, the path of datagrams.
pub const DATAGRAMS: u8 = u8::MAX;

/// What a `RECOVERY` packet says.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Step {
    pub what: u8,
    /// The place of the two ends' rails among the channel's pairs.
    pub rail: u8,
    pub generation: u32,
    pub endpoint: Endpoint,
    /// The id of a link of datagrams.
    pub link: u64,
    /// Whether datagrams have failed, so that no limit holds for this queue pair.
    pub is_needed: u8,
}

/// One rail of a channel, across the makings of its path.
#[derive(Default)]
pub struct Recovery {
    generation: u32,
    backoff: Backoff,
    due: Option<Instant>,
    /// The generation that is to be made next, with the peer's step if that has begun it.
    wanted: Option<(u32, Option<Step>)>,
}

impl Recovery {
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn on_lost(&mut self) {
        self.due = Some(self.backoff.on_failure());
    }

    pub fn on_proven(&mut self) {
        self.backoff = Backoff::default();
    }

    /// Has a lost path made anew, if its next try is due by `now`.
    pub fn review(&mut self, now: Instant) {
        if self.due.take_if(|due| *due <= now).is_some() {
            self.want();
        }
    }

    /// Has the path made, unless it waits for its next try.
    pub fn want(&mut self) {
        if self.due.is_none() {
            self.wanted.get_or_insert((self.generation.wrapping_add(1), None));
        }
    }

    /// The peer has begun a later generation.
    pub fn follow(&mut self, peer: Step) {
        self.wanted = Some((peer.generation, Some(peer)));
    }

    /// The peer has given a generation up that has not begun here.
    pub fn skip_generation(&mut self, generation: u32) {
        (self.generation, self.wanted) = (generation, None);
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.is_some()
    }

    /// Begins the generation that is wanted, and returns the peer's step if that has begun it.
    pub fn begin(&mut self) -> Option<Option<Step>> {
        let peer;
        ((self.generation, peer), self.due) = (self.wanted.take()?, None);
        Some(peer)
    }
}
