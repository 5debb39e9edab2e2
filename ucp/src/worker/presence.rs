//! Whether a worker's owner is in the library, as seen by whoever looks at its count of progress calls.

use std::time::{Duration, Instant};

/// An owner that spends longer than this on the processor for each progress call is computing, not waiting.
const ROUND: Duration = Duration::from_micros(200);
/// That is judged over at least this long, and from at least this much use of the processor.
const WINDOW: Duration = Duration::from_millis(50);
const LEAST_USE: Duration = Duration::from_millis(2);
/// An owner that sleeps after so few progress calls is in a loop of its own. The library's naps are further apart.
const FEW_POLLS: u64 = 4;

pub struct Presence {
    polls: u32,
    called: Instant,
    computed: Instant,
    sleeps_between_polls: bool,
    /// When the current window began, with the count, the processor time and the number of sleeps then.
    window: (Instant, u32, Duration, u64),
}

impl Presence {
    pub fn new() -> Self {
        let now = Instant::now();
        let window = (now, 0, Duration::ZERO, 0);
        Self { polls: 0, called: now, computed: now, sleeps_between_polls: false, window }
    }

    /// Notes the count. The owner may have made another call, if it `has_entered`.
    pub fn note_calls(&mut self, now: Instant, polls: u32, has_entered: bool) {
        if std::mem::replace(&mut self.polls, polls) != polls || has_entered {
            self.called = now;
        }
    }

    /// Notes the processor time that the application has `used`, and the count of its `sleeps`.
    pub fn note_use(&mut self, now: Instant, used: Duration, sleeps: impl FnOnce() -> u64) {
        let (start, polls_before, used_before, sleeps_before) = self.window;
        if now < start + WINDOW {
            return;
        }
        let (polls, sleeps) = (self.polls.wrapping_sub(polls_before), sleeps());
        // However often one thread polls, it cannot account for much more than one processor.
        let for_polling = (ROUND * polls).min((now - start) * 3 / 2);
        if used.saturating_sub(used_before) > LEAST_USE.max(for_polling) {
            self.computed = now;
        }
        if polls > 0 {
            self.sleeps_between_polls =
                u64::from(polls) <= FEW_POLLS * sleeps.saturating_sub(sleeps_before);
        }
        self.window = (now, self.polls, used, sleeps);
    }

    /// Whether it did so in the last window in which it polled.
    pub fn sleeps_between_polls(&self) -> bool {
        self.sleeps_between_polls
    }

    /// The seconds since its last call, and since it was seen computing.
    pub fn ages(&self, now: Instant) -> [f64; 2] {
        [self.called, self.computed].map(|time| (now - time).as_millis() as f64 / 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_between_or_beside_computations_is_not_waiting() {
        for (calls, processors, is_waiting) in
            [(10, 1, false), (100_000, 1, true), (100_000, 2, false)]
        {
            let (mut presence, start) = (Presence::new(), Instant::now());
            let after = |ticks| Duration::from_millis(100) * ticks;
            for tick in 1..=30 {
                presence.note_calls(start + after(tick), tick * calls, false);
                presence.note_use(start + after(tick), after(tick) * processors, || 0);
            }
            let [away, polling] = presence.ages(start + after(30));
            assert_eq!((away, polling >= 3.0), (0.0, is_waiting));
        }
    }

    #[test]
    fn a_sleep_after_each_poll_is_told_from_yields_and_from_naps() {
        let (mut presence, mut now) = (Presence::new(), Instant::now());
        let (mut polls, mut sleeps) = (0, 0);
        for (more_polls, more_sleeps, expected) in
            [(100, 100, true), (0, 0, true), (10, 1, false), (2, 1, true), (16_000, 1000, false)]
        {
            (now, polls, sleeps) = (now + WINDOW, polls + more_polls, sleeps + more_sleeps);
            presence.note_calls(now, polls, false);
            presence.note_use(now, Duration::ZERO, || sleeps);
            assert_eq!(presence.sleeps_between_polls(), expected);
        }
    }
}
