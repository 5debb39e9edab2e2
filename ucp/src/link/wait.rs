//! Waiting for a peer's answer. One that is slow in coming may be from a worker whose owner is computing, so the
//! link rings for that worker's service thread, a few times and at growing intervals.

use std::time::{Duration, Instant};

use uct::Capabilities;

use super::Link;
use crate::reactor::{Reactor, Timer};
use crate::wire::{Kind, header};

/// After an interval this long the peer's service thread has looked by itself.
const LONGEST: Duration = Duration::from_millis(64);

/// What has been sent that wants something of the peer's worker, from the least urgent on.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Asked {
    #[default]
    Nothing,
    /// Its receive may well not have been posted.
    Offer,
    Answer,
    /// Its sender may leave while the peer's application waits for it, in memory and not in a call.
    Access,
    /// As that, and nothing here tells when it has been done.
    Signal,
}

impl Asked {
    pub(super) fn by(kind: u8) -> Self {
        const QUESTIONS: [Kind; 6] =
            [Kind::Await, Kind::Pull, Kind::Cancel, Kind::Want, Kind::Notice, Kind::Bye];
        match QUESTIONS.iter().any(|&question| question as u8 == kind) {
            true => Self::Answer,
            false if kind == Kind::Offer as u8 => Self::Offer,
            false => Self::Nothing,
        }
    }

    fn patience(self) -> Duration {
        Duration::from_millis(if self == Self::Offer { 4 } else { 1 })
    }
}

#[derive(Default)]
pub struct Wait {
    /// What has been asked since the timer last fired.
    asked: Asked,
    /// When it next fires, after what interval, and the link's count of frames as that began.
    timer: Option<(Instant, Duration, u32)>,
}

impl Link {
    #[inline]
    pub fn note_asked(&mut self, asked: Asked) {
        self.wait.asked = self.wait.asked.max(asked);
    }

    /// Whether the timer has to fire though the owner is away, given whether every access `is_done`.
    #[inline]
    pub fn must_ring(&self, is_done: impl FnOnce() -> bool) -> bool {
        self.wait.asked == Asked::Signal || (self.wait.asked == Asked::Access && !is_done())
    }

    /// Sets the timer for what has been asked.
    #[inline]
    pub(super) fn time_wait(&mut self, reactor: &mut Reactor) {
        let Wait { asked, timer } = self.wait;
        if asked != Asked::Nothing
            && timer.is_none_or(|(_, interval, _)| interval > asked.patience())
        {
            self.set_wait(reactor.now(), asked.patience(), reactor);
        }
    }

    fn set_wait(&mut self, now: Instant, interval: Duration, reactor: &mut Reactor) {
        let timer = Timer::Wait(self.connection());
        if let Some((old, ..)) = self.wait.timer.replace((now + interval, interval, self.received))
        {
            reactor.cancel_timer(old, timer);
        }
        reactor.set_timer(now + interval, timer);
    }

    /// The timer has fired, and the connection may be `waiting` still.
    pub fn on_wait_timer(&mut self, is_waiting: bool, now: Instant, reactor: &mut Reactor) {
        let Wait { asked, timer: Some((_, interval, received)) } = std::mem::take(&mut self.wait)
        else {
            return;
        };
        // A peer that has sent something was there a moment ago, but may have left before an access came.
        if asked == Asked::Signal
            || (is_waiting && (asked == Asked::Access || received == self.received))
        {
            self.ring();
        }
        let next = if asked == Asked::Nothing { 2 * interval } else { 2 * asked.patience() };
        if is_waiting && next <= LONGEST {
            self.set_wait(now, next, reactor);
        }
    }

    fn ring(&mut self) {
        self.channel.ring();
        // What came earlier may have left the kernel for the peer's own buffer, and is no news there any more.
        if self.has(Capabilities::KERNEL) && self.is_drained() {
            self.send_copy(header(Kind::Ring, 0, 0, 0), &[]);
            self.flush();
        }
    }
}
