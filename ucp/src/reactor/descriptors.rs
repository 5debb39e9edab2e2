//! What a worker's reactor shares with threads that do not hold its lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use ucs::Result;
use ucs::beacon::Beacon;
use ucs::os::{Alarm, Event, Poller};

use super::{DOZE, Source};

/// How long the service thread has lately waited for a processor.
#[derive(Default)]
pub struct Lag(AtomicU32);

impl Lag {
    pub fn get(&self) -> Duration {
        Duration::from_micros(self.0.load(Relaxed).into())
    }

    /// Notes a wait, beside which the earlier ones fade.
    pub fn note(&self, wait: Duration) {
        self.0.store(wait.max(self.get() / 2).min(DOZE).as_micros() as u32, Relaxed);
    }
}

/// The descriptors of a reactor, which never change.
pub struct Descriptors {
    pub poller: Poller,
    pub(super) wake: Arc<Event>,
    pub(super) alarm: Alarm,
    /// Lit while there is work that must go on if the owner leaves, with what wakes the service thread for that.
    pub beacon: Beacon,
    pub service: Arc<Event>,
    pub lag: Lag,
}

impl Descriptors {
    pub fn new(service: Arc<Event>) -> Result<Arc<Self>> {
        let new = Self {
            poller: Poller::new()?,
            wake: Event::new()?.into(),
            alarm: Alarm::new()?,
            beacon: Beacon::default(),
            service,
            lag: Lag::default(),
        };
        new.poller.watch(&*new.wake, (Source::Waker as u64) << Source::SHIFT, false)?;
        new.poller.watch(&new.alarm, (Source::Alarm as u64) << Source::SHIFT, false)?;
        Ok(new.into())
    }
}
