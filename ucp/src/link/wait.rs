//! Waiting for a peer's answer. One that is slow in coming may be from a worker whose owner is computing, so the
//! link rings for that worker's service thread, a few times and at growing intervals.

use std::time::{Duration, Instant};

use ucs::slab::Key;

use crate::reactor::{DOZE, Reactor, Timer};
use crate::wire::Kind;

/// What has been sent that wants something of the peer's worker, from the least urgent on.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Asked {
    #[default]
    Nothing,
    /// Its receive may well not have been posted.
    Offer,
    Answer,
    /// Its sender may leave while the peer's application waits for it, in memory and not in a call.
    Access,
    /// As that, and nothing here tells when it has been done.
    Signal,
}

impl Asked {
    pub(super) fn by(kind: u8) -> Self {
        const QUESTIONS: [Kind; 6] =
            [Kind::Await, Kind::Pull, Kind::Cancel, Kind::Want, Kind::Notice, Kind::Bye];
        match QUESTIONS.iter().any(|&question| question as u8 == kind) {
            true => Self::Answer,
            false if kind == Kind::Offer as u8 => Self::Offer,
            false => Self::Nothing,
        }
    }

    fn patience(self) -> Duration {
        Duration::from_millis(if self == Self::Offer { 4 } else { 1 })
    }
}

/// A stretch of waiting, which a timer ends.
#[derive(Clone, Copy)]
struct Interval {
    length: Duration,
    end: Instant,
    /// The link's count of frames as it began.
    received: u32,
    /// Whether it has been stretched for a peer that may be waiting for a processor.
    is_stretched: bool,
}

pub struct Wait {
    timer: Timer,
    /// What has been asked since the timer last fired.
    asked: Asked,
    interval: Option<Interval>,
}

impl Wait {
    pub(super) fn new(connection: Key) -> Self {
        Self { timer: Timer::Wait(connection), asked: Asked::Nothing, interval: None }
    }

    #[inline]
    pub fn note(&mut self, asked: Asked) {
        self.asked = self.asked.max(asked);
    }

    /// Whether the timer has to fire though the owner is away, given whether any transfer `is_open` and whether
    /// every access `is_done`.
    #[inline]
    pub fn must_ring(&self, is_open: bool, is_done: impl FnOnce() -> bool) -> bool {
        match self.asked {
            Asked::Nothing => false,
            Asked::Offer | Asked::Answer => is_open,
            Asked::Access => is_open || !is_done(),
            Asked::Signal => true,
        }
    }

    /// Sets the timer for what has been asked, on a link that has `received` so many frames.
    #[inline]
    pub(super) fn time(&mut self, received: u32, reactor: &mut Reactor) {
        let length = self.asked.patience();
        if self.asked != Asked::Nothing && self.interval.is_none_or(|it| it.length > length) {
            let end = reactor.now() + length;
            self.set(Interval { length, end, received, is_stretched: false }, reactor);
        }
    }

    fn set(&mut self, interval: Interval, reactor: &mut Reactor) {
        if let Some(old) = self.interval.replace(interval) {
            reactor.cancel_timer(old.end, self.timer);
        }
        reactor.set_timer(interval.end, self.timer);
    }

    /// The timer has fired, and the connection may be `waiting` still. Returns whether to ring.
    pub(super) fn on_timer(
        &mut self,
        (is_waiting, is_owner, received): (bool, bool, u32),
        now: Instant,
        reactor: &mut Reactor,
    ) -> bool {
        let Some(last) = self.interval.take() else { return false };
        if is_waiting && !last.is_stretched && !reactor.lag().is_zero() {
            let end = now + 2 * reactor.lag();
            self.set(Interval { end, is_stretched: true, ..last }, reactor);
            return false;
        }
        let asked = std::mem::take(&mut self.asked);
        let length = 2 * if asked == Asked::Nothing { last.length } else { asked.patience() };
        // After a longer one the peer's service thread has looked by itself.
        if is_waiting && length <= DOZE {
            self.set(
                Interval { length, end: now + length, received, is_stretched: false },
                reactor,
            );
        }
        // A peer that has sent something was there a moment ago, but may have left before an access came.
        // What only a service thread has read may have been sent long ago.
        let was_there = is_owner && received != last.received && asked != Asked::Access;
        asked == Asked::Signal || (is_waiting && !was_there)
    }
}
