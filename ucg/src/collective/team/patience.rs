//! How a rank waits for the others.

use std::time::{Duration, Instant};

use ucs::Error;

use crate::collective::engine::Mileage;
use crate::collective::schedule::Peer;

/// Whether the caller has nothing else to do until the call is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// It is given the processor back as soon as the call must wait.
    GoesOn,
    /// The call waits for about 100 µs first, which is enough for most.
    Waits,
}

/// Says, each time that a call must wait, whether to try again. Meanwhile the caller's own traffic
/// stands still.
#[inline(always)]
pub fn linger(caller: Caller, is_crowded: bool) -> impl FnMut() -> bool {
    const LONGEST: Duration = Duration::from_micros(100);
    // Most waits are over before the clock is first read.
    let (period, mut tries, mut start) = (if is_crowded { 4 } else { 32 }, 0u32, None);
    move || {
        tries += 1;
        if caller == Caller::GoesOn
            || (tries & (period - 1) == 0
                && start.get_or_insert_with(Instant::now).elapsed() > LONGEST)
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
    mileage: Mileage,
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

    pub fn is_at(&self, mileage: Mileage) -> bool {
        self.mileage == mileage
    }

    /// Whether the last poll was the first at its place.
    pub fn is_new(&self) -> bool {
        self.polls == 1
    }

    /// Counts a poll that has ended at `mileage`. Now and then it gives how long the call has been
    /// there, else zero.
    pub fn length(&mut self, mileage: Mileage) -> Duration {
        if !self.is_at(mileage) {
            *self = Self { mileage, ..Self::default() };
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
