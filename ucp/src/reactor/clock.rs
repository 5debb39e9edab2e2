//! The one place where a worker reads the time.

use std::time::{Duration, Instant, SystemTime};

#[cfg(feature = "simulation")]
thread_local!(pub static SIMULATED: std::cell::Cell<Option<Instant>> = const { std::cell::Cell::new(None) });

/// Lets a handler ask for the time, which most never need.
#[derive(Clone, Copy)]
pub struct Clock;

impl Clock {
    /// The time, if a simulation has set it for this thread.
    pub fn simulated(self) -> Option<Instant> {
        #[cfg(feature = "simulation")]
        return SIMULATED.get();
        #[cfg(not(feature = "simulation"))]
        None
    }

    pub fn now(self) -> Instant {
        self.simulated().unwrap_or_else(Instant::now)
    }

    /// The time on a clock that every process of the host shares.
    pub fn on_host(self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}
