//! A time that costs one load to take, for saying how long something has waited.
//!
//! It is the time at which any thread of the process last looked at the clock for another reason: a worker at its
//! poller, the service thread at an owner, or an owner that has been away. So it is at most about 0.2 s early.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

const PER_SECOND: u32 = 100;

static NOW: AtomicU32 = AtomicU32::new(0);

/// Hundredths of a second. Ages are right up to 248 days.
#[derive(Clone, Copy)]
pub struct Stamp(u32);

impl Stamp {
    #[inline(always)]
    pub fn now() -> Self {
        Self(NOW.load(Relaxed))
    }

    /// Hears what the time is.
    pub fn advance(now: Instant) {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let since = now.saturating_duration_since(*START);
        let ticks = (since.as_millis() / u128::from(1000 / PER_SECOND)) as u32;
        // Every thread that posts reads the line, so it is written only for a change.
        if Self(ticks).since(Self::now()) > 0 {
            NOW.store(ticks, Relaxed);
        }
    }

    fn since(self, earlier: Self) -> i32 {
        self.0.wrapping_sub(earlier.0) as i32
    }

    /// In seconds.
    pub fn age(self) -> f64 {
        f64::from(Self::now().since(self).max(0)) / f64::from(PER_SECOND)
    }

    #[inline(always)]
    pub fn to_bits(self) -> u32 {
        self.0
    }

    pub fn from_bits(bits: u32) -> Self {
        Self(bits)
    }
}

impl Default for Stamp {
    fn default() -> Self {
        Self::now()
    }
}
