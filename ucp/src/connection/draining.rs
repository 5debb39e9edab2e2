//! Closed channels whose last frames their peers have not yet acknowledged.

use std::time::{Duration, Instant};

use ucs::{Error, error, log};

use crate::link::AnyChannel;
use crate::reactor::{Reactor, Timer};

/// A plain acknowledgement is no news on a descriptor, so a draining channel is asked this often.
pub const DRAIN_POLL: Duration = Duration::from_millis(1);

pub fn overdue(limit: Duration) -> Error {
    error!(TimedOut, "it did not take the data sent to it within {limit:?} (UCR_CLOSE_TIMEOUT)")
}

/// Each with its peer's label, its deadline, and the time that it was given.
#[derive(Default)]
pub struct Draining(Vec<(AnyChannel, String, Instant, Duration)>);

impl Draining {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(
        &mut self,
        channel: AnyChannel,
        label: String,
        limit: Duration,
        reactor: &mut Reactor,
    ) {
        let now = reactor.now();
        self.0.push((channel, label, now + limit, limit));
        if self.0.len() == 1 {
            self.poll(now, reactor);
        }
    }

    pub fn poll(&mut self, now: Instant, reactor: &mut Reactor) {
        self.0.retain_mut(|(channel, label, deadline, limit)| {
            let is_pending = channel.close().is_pending();
            if is_pending && now >= *deadline {
                log!(Error, "{label}: {}", overdue(*limit));
            }
            is_pending && now < *deadline
        });
        if !self.is_empty() {
            reactor.set_timer(now + DRAIN_POLL, Timer::Drain);
        }
    }
}
