//! One round of work, and preparing to sleep.

use std::time::Instant;

use ucs::slab::Key;

use super::Engine;
use crate::connection::{Connection, Parts, Turn, overdue, relieve};
use crate::link::Link;
use crate::proto::{Message, Origin};
use crate::reactor::{Source, Timer};
use crate::stamp::Stamp;
use crate::tag::Envelope;

/// A handler that has polled for so many seconds with a lent message may be waiting for that message's sender.
const LONG_LOAN: f64 = 1.0;

/// What a round came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Worked,
    Idle,
    /// It is one of many that found nothing, so the processor should be offered to others.
    Yield,
    /// Another thread is posting, and polls would only get in its way.
    GiveWay,
    /// It has stopped at the polled connection with this index, for a message that is to be lent.
    Lent(usize),
}

impl Engine {
    /// Does what can be done now, and returns whether that was anything.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.round(false) == Round::Worked
    }

    #[inline(always)]
    pub(super) fn round(&mut self, may_lend: bool) -> Round {
        debug_assert!(self.is_watching_only_idle_links());
        let (mut worked, mut index) = (self.parts.reactor.begin_round() && self.attend(), 0);
        while let Some(key) = self.parts.reactor.polled().take_turn(&mut index) {
            if let Some(connection) = self.connections.get(key).filter(|it| it.is_open()) {
                match connection.serve(&mut self.parts, may_lend) {
                    Turn::Lent => return Round::Lent(index),
                    Turn::Worked => worked = true,
                    Turn::Idle => connection.await_news(&mut self.parts.reactor),
                }
            }
            index += 1;
        }
        if worked {
            self.parts.reactor.note_work();
            Round::Worked
        } else if self.parts.reactor.note_idle() {
            self.pause()
        } else {
            Round::Idle
        }
    }

    /// Goes on with the turn of a connection whose message was lent, up to the next that is to be.
    #[inline(always)]
    pub(super) fn lend_next(&mut self, key: Key) {
        self.parts.reactor.polled().activate(key);
        if let Some(connection) = self.connections.get(key) {
            connection.serve(&mut self.parts, true);
        }
    }

    /// Counts a round as over if there is nothing to do in it, which can be told with no call.
    #[inline(always)]
    pub(super) fn pass_idle_round(&mut self, is_idle: impl FnOnce() -> bool) -> bool {
        debug_assert!(self.is_watching_only_idle_links());
        let Parts { reactor, requests, .. } = &mut self.parts;
        reactor.pass_idle_round(|| requests.due().is_empty() && is_idle())
    }

    fn is_watching_only_idle_links(&mut self) -> bool {
        let mut quiet = self.parts.reactor.polled().quiet();
        quiet.all(|key| {
            self.connections.get(key).and_then(Connection::link).is_some_and(|it| !it.has_work())
        })
    }

    fn for_each_polled_link(&mut self, mut visit: impl FnMut(&mut Link)) {
        for key in self.parts.reactor.polled().iter() {
            self.connections.get(key).and_then(Connection::link).into_iter().for_each(&mut visit);
        }
    }

    fn flush_late(&mut self) {
        if self.parts.reactor.take_sent() {
            self.for_each_polled_link(Link::flush_late);
        }
    }

    #[cold]
    fn pause(&mut self) -> Round {
        let is_long = self.parts.reactor.pause();
        if self.parts.reactor.take_gives_way() {
            return Round::GiveWay;
        } else if !is_long {
            self.flush_late();
            return Round::Idle;
        }
        if let Some(loan) = self.parts.loan
            && let Some(link) = self.connections.get(loan.connection()).and_then(Connection::link)
            && link.last_traffic().age() > LONG_LOAN
        {
            self.parts.actives.warn_of_waiting_handler(&link.peer().label);
        }
        match self.look() {
            (true, _) => Round::Worked,
            (false, true) => Round::Idle,
            (false, false) => Round::Yield,
        }
    }

    /// Does all that a round does beside polling channels, and returns whether there was any of it.
    #[cold]
    #[inline(never)]
    fn attend(&mut self) -> bool {
        // This comes first, as all that follows may ask for attention again.
        let (looks, is_crowded) = (self.parts.reactor.attend(), self.parts.reactor.is_crowded());
        let mut worked = false;
        while let Some(arrived) = self.parts.tags.take_postponed() {
            self.deliver_postponed(arrived);
            worked = true;
        }
        let Self { connections, parts } = self;
        if is_crowded || parts.interfaces.are_polled() {
            let rests = |it: &mut Connection| {
                it.link().is_some_and(|link| link.is_reported(is_crowded)) && it.rest()
            };
            parts.reactor.keep_polling(|key| !connections.get(key).is_some_and(rests));
        }
        worked |= looks && self.look().0;
        while let Some(token) = self.parts.interfaces.next_ready() {
            self.on_link(Key::from_bits(token), |link| {
                link.notified();
                link.wake_movers(false);
            });
        }
        let waiting = self.parts.requests.resume_waiting();
        self.settle();
        worked |= self.parts.requests.waiting() < waiting;
        for key in self.parts.reactor.take_reviews() {
            worked |= self.connections.review(key, &mut self.parts);
        }
        relieve(&mut self.connections, &mut self.parts);
        self.settle();
        if self.parts.interfaces.are_polled() {
            self.parts.reactor.attend_soon();
        }
        worked
    }

    fn deliver_postponed(&mut self, (envelope, message): (Envelope, Message)) {
        let (key, Parts { tags, requests, budget, .. }) = (message.connection(), &mut self.parts);
        let link = self.connections.get(key).and_then(Connection::link);
        tags.on_message(&mut Origin { link, budget }, requests, envelope, message);
        self.on(key, |_, _| {});
    }

    fn on_link(&mut self, key: Key, work: impl FnOnce(&mut Link)) {
        self.on(key, |connection, _| connection.link().map(work));
    }

    /// Looks at the poller and the clock: for new connections, for quiet peers that have rung, and for timers.
    /// Returns whether it did any work, and whether a descriptor had news.
    fn look(&mut self) -> (bool, bool) {
        self.flush_late();
        if self.parts.reactor.take_armed() {
            self.for_each_polled_link(Link::disarm);
        }
        let (mut worked, mut has_news) = (false, false);
        for (source, key) in self.parts.reactor.ready() {
            worked |= self.on_ready(source, key);
            has_news = true;
        }
        let now = self.parts.reactor.now();
        Stamp::advance(now);
        while let Some(timer) = self.parts.reactor.take_timer(now) {
            self.on_timer(timer, now);
            self.settle();
        }
        let mut index = 0;
        while let Some(key) = self.parts.reactor.polled().take_turn(&mut index) {
            if self
                .connections
                .get(key)
                .is_some_and(|connection| connection.take_over(now, &mut self.parts))
            {
                self.on(key, |_, parts| parts.reactor.look_soon());
                worked = true;
            }
            index += 1;
        }
        (worked, has_news)
    }

    fn on_ready(&mut self, source: Source, key: Key) -> bool {
        let Self { connections, parts } = self;
        let directory = |name| connections.known(name);
        match source {
            Source::Link => self.on_link(key, Link::notified),
            Source::Interface => {
                parts.interfaces.notified(key);
                parts.reactor.attend_soon();
                parts.reactor.sweep_later();
            }
            Source::Alarm => {}
            Source::Handshake => parts.wiring.on_handshake(key, &directory, &mut parts.reactor),
            Source::Listener => parts.wiring.on_listener(key, &directory, &mut parts.reactor),
            Source::Waker => connections
                .keys()
                .into_iter()
                .for_each(|key| self.on_link(key, Link::poll_movers_soon)),
        }
        self.settle();
        // The next step of a handshake is usually not far behind.
        let worked = matches!(source, Source::Handshake | Source::Listener | Source::Waker);
        if worked {
            self.parts.reactor.look_soon();
        }
        worked
    }

    fn on_timer(&mut self, timer: Timer, now: Instant) {
        let Self { connections, parts } = self;
        match timer {
            Timer::Request(id) => self.on_deadline(id, now),
            Timer::Close(id) => {
                let Some(key) = parts.requests.get(id).and_then(|it| it.connection()) else {
                    return;
                };
                self.on(key, |it, parts| {
                    it.fail(&overdue(parts.resources.settings().close_timeout), parts)
                });
            }
            Timer::Dial(key) => parts.wiring.on_dial_timer(key, &mut parts.reactor),
            Timer::Strangers => parts.wiring.strangers_overdue(now, &mut parts.reactor),
            Timer::Accept(key) => {
                parts.wiring.on_listener(key, &|name| connections.known(name), &mut parts.reactor)
            }
            Timer::Mover(key) => self.on_link(key, |link| link.wake_movers(true)),
            Timer::Refusal(key) => self
                .on_link(key, |link| link.with_flow(|flow, peer| flow.on_long_refusal(peer, now))),
            // It has woken the worker for this round.
            Timer::Relief => parts.reactor.attend_soon(),
            Timer::Wait(key) => _ = self.on(key, |it, parts| it.on_wait_timer(now, parts)),
            Timer::Trim(key) => {
                _ = self
                    .on(key, |it, parts| it.link().map(|link| link.trim(now, &mut parts.reactor)))
            }
            Timer::Sweep => {
                if parts.reactor.begin_sweep() {
                    parts
                        .reactor
                        .keep_polling(|key| connections.get(key).is_some_and(|it| !it.rest()));
                    parts.interfaces.sweep();
                }
                parts.reactor.swept(parts.interfaces.are_polled());
            }
            Timer::Drain => parts.draining.poll(now, &mut parts.reactor),
        }
    }

    /// Whether a send has stopped because only the owner may pack its data, or a peer's for want of its credit.
    pub(super) fn needs_owner(&mut self) -> bool {
        self.parts.relief.needs_owner()
            || self
                .parts
                .reactor
                .polled()
                .iter()
                .any(|key| self.connections.get(key).is_some_and(Connection::needs_owner))
    }

    /// Prepares for the poller to be slept on. On `false` there is more to do first.
    pub fn arm(&mut self) -> bool {
        self.parts.reactor.look_soon();
        let worked = self.progress();
        let Self { connections, parts } = self;
        if worked
            || parts.reactor.will_look()
            || parts.reactor.has_reviews()
            || parts.wiring.has_news()
            || !parts.requests.wake_waiting(parts.reactor.waker())
        {
            return false;
        }
        parts.reactor.begin_arming();
        if !(parts
            .reactor
            .polled()
            .iter()
            .all(|key| connections.get(key).is_none_or(Connection::arm))
            && parts.interfaces.arm())
        {
            return false;
        }
        parts.reactor.set_alarm();
        true
    }
}
