//! Whether a peer is busy enough for connected queue pairs, and when it has been idle long enough to give them back.

use std::time::{Duration, Instant};

use ucs::Settings;

use crate::backoff::Backoff;

/// What is sent is counted over this time, and a packet as at least this many bytes.
const PERIOD: Duration = Duration::from_secs(1);
const LEAST: usize = 1024;
/// So many frames within the idle time keep them, whatever makes a peer busy.
const ENOUGH: usize = 64;

#[derive(Default)]
pub struct Demand {
    /// The bytes that have been sent without them in the period, and when that ends.
    bytes: usize,
    period_end: Option<Instant>,
    /// After a refusal, when they may be asked for again.
    backoff: Backoff,
    next_try: Option<Instant>,
    /// The count of frames both ways when the idle time began, and when that was.
    quiet: Option<(u64, Instant)>,
}

impl Demand {
    /// Counts a packet of `len` bytes that goes without them, and returns whether the peer is busy.
    pub fn count(&mut self, len: usize, now: Instant, settings: &Settings) -> bool {
        if self.period_end.is_none_or(|end| end <= now) {
            (self.bytes, self.period_end) = (0, Some(now + PERIOD));
        }
        self.bytes += len.max(LEAST);
        self.bytes >= settings.ib_busy.0 && self.next_try.is_none_or(|time| time <= now)
    }

    pub fn on_granted(&mut self) {
        self.backoff = Backoff::default();
    }

    pub fn on_refused(&mut self) {
        self.next_try = Some(self.backoff.on_failure());
    }

    pub fn on_given_back(&mut self) {
        (self.period_end, self.quiet) = (None, None);
    }

    /// When a connection that has passed so many `frames` by `now` is idle, if it passes no more. Fewer than
    /// would make it busy in one burst do not put that off.
    pub fn idle_from(&mut self, frames: u64, now: Instant, settings: &Settings) -> Instant {
        let enough = (settings.ib_busy.0 / LEAST).clamp(1, ENOUGH) as u64;
        self.quiet.take_if(|(known, _)| frames - *known >= enough);
        self.quiet.get_or_insert((frames, now)).1 + settings.ib_idle
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_busy_and_a_trickle_never_is() {
        let (mut demand, start, settings) =
            (Demand::default(), Instant::now(), Settings::default());
        let mut send =
            |time, len| demand.count(len, start + Duration::from_millis(time), &settings);
        assert!((0..1000).all(|number| !send(20 * number, 8)));
        assert_eq!((1..100).find(|_| send(30_000, 8)), Some(64));
        assert_eq!((1..100).find(|_| send(40_000, 16 << 10)), Some(4));
    }

    #[test]
    fn a_trickle_does_not_put_off_the_idle_time() {
        let (mut demand, start, settings) =
            (Demand::default(), Instant::now(), Settings::default());
        let at = |second| start + Duration::from_secs(second);
        assert!((0..10).all(|second| demand.idle_from(second, at(second), &settings) == at(10)));
        assert_eq!(demand.idle_from(64, at(9), &settings), at(19));
    }
}
