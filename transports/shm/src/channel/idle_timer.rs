//! Telling that something has gone unused for a while, from a count that is looked at now and then.

use std::time::{Duration, Instant};

const IDLE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct IdleTimer {
    seen: u32,
    deadline: Option<Instant>,
}

impl IdleTimer {
    /// Whether `count` has now stood still for long enough. It says so once.
    pub(super) fn has_expired(&mut self, count: u32, now: Instant) -> bool {
        if std::mem::replace(&mut self.seen, count) != count {
            self.restart(now);
        }
        self.deadline.take_if(|deadline| *deadline <= now).is_some()
    }

    pub(super) fn restart(&mut self, now: Instant) {
        self.deadline = Some(now + IDLE);
    }

    /// When to look again.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}
