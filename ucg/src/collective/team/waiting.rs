//! How a rank waits for the others.

use std::time::{Duration, Instant};

use ucs::Error;

use super::roster::Roster;
use crate::collective::engine::{Checkpoint, WaitPolicy};
use crate::collective::schedule::Peer;

/// Whether the caller has nothing else to do until the call is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// It is given the processor back as soon as the call must wait.
    GoesOn,
    /// The call waits for about 100 µs first, which is enough for most.
    Waits,
}

/// Spins or yields for a while before a call returns. Meanwhile the caller's own traffic stands still.
pub struct BriefWait<'a> {
    caller: Caller,
    roster: &'a Roster,
    tries: u32,
    spins: u32,
    start: Option<Instant>,
}

impl<'a> BriefWait<'a> {
    const LONGEST: Duration = Duration::from_micros(100);
    /// On a crowded host, how often it tries between two yields: for about as long as a few ranks
    /// take on another core.
    const SPINS: u32 = 128;

    #[inline(always)]
    pub fn new(caller: Caller, roster: &'a Roster) -> Self {
        Self { caller, roster, tries: 0, spins: 0, start: None }
    }
}

impl WaitPolicy for BriefWait<'_> {
    #[inline(never)]
    fn again(&mut self, is_near: bool) -> bool {
        if self.caller == Caller::GoesOn {
            return false;
        }
        let is_crowded = self.roster.is_crowded();
        if is_near && self.spins < Self::SPINS {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        (self.tries, self.spins) = (self.tries + 1, 0);
        // Most waits are over before the clock is first read.
        if self.tries.is_multiple_of(if is_crowded { 4 } else { 32 })
            && self.start.get_or_insert_with(Instant::now).elapsed() > Self::LONGEST
        {
            return false;
        }
        match is_crowded {
            true => std::thread::yield_now(),
            // Without a pause the reader keeps taking the line that its writer is about to fill.
            false => std::hint::spin_loop(),
        }
        true
    }
}

/// Notices that a call has stopped moving, which is when it pays to look for a failure.
#[derive(Default)]
pub struct Stall {
    checkpoint: Checkpoint,
    polls: u64,
    loss: Option<(Peer, Error)>,
    since: Option<Instant>,
    /// How long it had lasted when it last [doubled](Stall::has_doubled).
    milestone: Duration,
}

impl Stall {
    /// After this long it looks for another rank's notice.
    pub const BRIEF: Duration = Duration::from_millis(1);
    /// After this long it connects to the rank that it waits for, to see whether that has died.
    pub const LONG: Duration = Duration::from_millis(100);

    pub fn is_at(&self, checkpoint: Checkpoint) -> bool {
        self.checkpoint == checkpoint
    }

    /// Whether the last poll was the first at its place.
    pub fn is_new(&self) -> bool {
        self.polls == 1
    }

    /// Counts a poll that has ended at `checkpoint`. Now and then it gives how long the call has been
    /// there, else zero.
    pub fn length(&mut self, checkpoint: Checkpoint) -> Duration {
        if !self.is_at(checkpoint) {
            *self = Self { checkpoint, ..Self::default() };
        }
        self.polls += 1;
        match self.polls % 32 {
            0 => self.since.get_or_insert_with(Instant::now).elapsed(),
            _ => Duration::ZERO,
        }
    }

    /// Says so when the `length` has reached `first`, and again each time that it has doubled.
    pub fn has_doubled(&mut self, length: Duration, first: Duration) -> bool {
        let has_doubled = length >= first.max(2 * self.milestone);
        has_doubled.then(|| self.milestone = length);
        has_doubled
    }

    pub fn set_loss(&mut self, loss: Option<(Peer, Error)>) {
        self.loss = loss;
    }

    /// The rank that was found to be lost at the last poll.
    pub fn take_loss(&mut self) -> Option<(Peer, Error)> {
        self.loss.take()
    }
}
