//! What a worker's reactor shares with threads that do not hold its lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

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
    alarm: Alarm,
    #[cfg(feature = "simulation")]
    alarm_at: std::sync::Mutex<Option<Instant>>,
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
            #[cfg(feature = "simulation")]
            alarm_at: None.into(),
            beacon: Beacon::default(),
            service,
            lag: Lag::default(),
        };
        new.poller.watch(&*new.wake, (Source::Waker as u64) << Source::SHIFT, false)?;
        new.poller.watch(&new.alarm, (Source::Alarm as u64) << Source::SHIFT, false)?;
        Ok(new.into())
    }

    pub(super) fn set_alarm(&self, time: Instant) {
        #[cfg(feature = "simulation")]
        ucs::lock(&self.alarm_at).replace(time);
        self.alarm.set(time);
    }

    /// Sounds the alarm if its time has come on the simulated clock.
    #[cfg(feature = "simulation")]
    pub fn simulate_alarm(&self, now: Instant) {
        use std::os::fd::AsFd;
        if ucs::lock(&self.alarm_at).take_if(|time| *time <= now).is_some() {
            self.alarm.set(Instant::now());
            ucs::os::sleep_on(&[self.alarm.as_fd()], None);
        }
    }
}
