//! Lets a test own the clock, and take the service threads' steps itself.

use std::time::{Duration, Instant};

use crate::Context;
use crate::reactor::SIMULATED;

/// Stops this thread's clock, until it is dropped. Contexts that are made meanwhile start no service thread.
pub struct Time(());

impl Time {
    /// The clock is set so far ahead that no timer of the kernel's fires.
    pub fn stop() -> Self {
        SIMULATED.set(Some(Instant::now() + Duration::from_secs(24 * 3600)));
        Self(())
    }

    /// Moves the clock on.
    pub fn pass(&self, time: Duration) {
        SIMULATED.set(SIMULATED.get().map(|now| now + time));
    }

    /// Does what the service thread of `context` would do now, and returns whether that would be awake.
    pub fn serve(&self, context: &Context) -> bool {
        context.service().simulate()
    }
}

impl Drop for Time {
    fn drop(&mut self) {
        SIMULATED.set(None);
    }
}
