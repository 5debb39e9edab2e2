//! When something that has failed may be tried again. The wait doubles with each failure in a row.

use std::time::{Duration, Instant};

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST)
    }
}

impl Backoff {
    /// Counts a failure, and returns when the next try is due.
    pub fn on_failure(&mut self) -> Instant {
        let next = (2 * self.0).min(LONGEST);
        Instant::now() + std::mem::replace(&mut self.0, next)
    }
}
