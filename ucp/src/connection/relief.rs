//! What a worker does for the senders that it has refused credit.
//!
//! It takes unused credit back from other peers, and passes on whatever comes free. The rest depends on the
//! application. One that is away, that waits for nothing or that is working through a backlog holds its senders
//! back. One that goes on polling for something else may be waiting for those very senders, so the budget grows.
//! Where that cannot be, it asks for their envelopes, as the message that it looks for may be among them.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use ucs::log;
use ucs::slab::Key;

use super::{Connections, Parts};
use crate::link::Link;
use crate::reactor::{Reactor, Timer};

/// How long the application must wait before the budget grows, and how long if it has been receiving from a backlog.
const MOMENT: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_millis(100);
/// How long it may wait with no memory to grow into before the sends fail.
const DEADLOCK: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Relief {
    /// The connections that have been refused, and those that have some of the budget. Either may be out of date.
    refused: FxHashSet<Key>,
    widened: FxHashSet<Key>,
    must_recall: bool,
    /// When the budget may grow, and the timer that wakes a sleeper for that.
    due: Option<Instant>,
    alarm: Option<Instant>,
    /// Since when it has been unable to.
    exhausted: Option<Instant>,
    needs_owner: bool,
}

impl Relief {
    /// Notes what came of a link's request for credit.
    pub fn note(&mut self, link: &Link, reactor: &mut Reactor) {
        if link.flow().window().is_widened() {
            self.widened.insert(link.connection());
        }
        if link.flow().window().refusing().is_some() {
            if self.refused.is_empty() {
                self.start_afresh(reactor.now());
            }
            self.refused.insert(link.connection());
            self.must_recall = true;
            reactor.attend_soon();
        }
    }

    /// Forgets how long the application has waited, but not that it has lately been receiving.
    fn start_afresh(&mut self, now: Instant) {
        (self.due, self.exhausted) = (self.due.filter(|&due| due > now), None);
    }

    /// Whether the budget may be due to grow, which only a round of the owner's can tell.
    pub fn needs_owner(&self) -> bool {
        self.needs_owner
    }

    /// Whether the budget may grow now, for an owner that `is_waiting` or `is_draining` a backlog.
    fn is_due(&mut self, (is_waiting, is_draining): (bool, bool), reactor: &mut Reactor) -> bool {
        let now = reactor.now();
        if is_draining {
            (self.due, self.exhausted) = (Some(now + PAUSE), None);
        }
        if !is_waiting {
            self.start_afresh(now);
            return false;
        }
        let due = *self.due.get_or_insert(now + MOMENT);
        if now < due && self.alarm.is_none_or(|alarm| alarm <= now || alarm > due) {
            self.alarm = Some(due);
            reactor.set_timer(due, Timer::Relief);
        }
        self.due.take_if(|due| *due <= now).is_some()
    }
}

/// Does what can be done for the refused senders. While there are any, every round does.
pub fn relieve(connections: &mut Connections, parts: &mut Parts) {
    parts.relief.needs_owner = false;
    if parts.relief.refused.is_empty() {
        return;
    }
    parts.reactor.attend_soon();
    if std::mem::take(&mut parts.relief.must_recall) {
        let widened = std::mem::take(&mut parts.relief.widened);
        parts.relief.widened = retain(widened, connections, parts, |link| {
            link.with_flow(|flow, _| flow.recall());
            link.flow().window().is_widened()
        });
    }
    let (is_owner, is_firm) = (parts.requests.is_owner(), parts.budget.is_firm());
    let is_draining = is_owner && parts.budget.take_draining();
    // Handlers may be about to free credit, if anything is due.
    let is_idle = is_owner && parts.requests.due().is_empty();
    let is_looking = parts.tags.is_looking() || (is_idle && parts.actives.has_handlers());
    let is_waiting = is_owner && (is_looking || parts.requests.has_open());
    let (is_replenished, mut may_grow) = (parts.budget.take_replenished(), false);
    for_each_refused(connections, parts, |link| {
        if is_replenished {
            link.with_flow(|flow, _| flow.answer_again(!is_waiting));
        }
        match link.flow().window().refusing() {
            Some(need) if need.may_grow && !is_firm => may_grow = true,
            Some(_) if is_looking && !is_draining => {
                link.with_flow(|flow, _| flow.ask_for_envelopes())
            }
            _ => {}
        }
    });
    let Parts { relief, reactor, .. } = parts;
    if is_draining {
        // The next round shows whether that has stopped, so nobody may sleep before it.
        reactor.look_soon();
    }
    if !is_owner {
        relief.needs_owner = may_grow && relief.due.is_some_and(|due| due <= reactor.now());
    } else if relief.is_due((is_waiting && may_grow, is_draining), reactor) {
        grow(connections, parts);
    }
}

fn grow(connections: &mut Connections, parts: &mut Parts) {
    let (now, granted) = (parts.reactor.now(), parts.budget.granted());
    parts.budget.grow();
    parts.reactor.look_soon();
    for_each_refused(connections, parts, |link| link.with_flow(|flow, _| flow.answer_again(false)));
    if parts.budget.granted() > granted || parts.relief.refused.is_empty() {
        parts.relief.exhausted = None;
        return parts.tags.forget_probe();
    }
    parts.relief.due = Some(now + PAUSE);
    let is_deadlock = now >= *parts.relief.exhausted.get_or_insert(now) + DEADLOCK;
    if is_deadlock {
        log!(
            Error,
            "unreceived messages hold {} MiB, which is half of the available memory, so sends to this worker fail",
            granted >> 20
        );
    }
    for_each_refused(connections, parts, |link| match link.flow().window().refusing() {
        Some(need) if need.may_grow && is_deadlock => link.with_flow(|flow, _| flow.give_up()),
        _ => link.with_flow(|flow, _| flow.ask_for_envelopes()),
    });
}

fn for_each_refused(
    connections: &mut Connections,
    parts: &mut Parts,
    mut work: impl FnMut(&mut Link),
) {
    let (refused, mut widened) =
        (std::mem::take(&mut parts.relief.refused), std::mem::take(&mut parts.relief.widened));
    parts.relief.refused = retain(refused, connections, parts, |link| {
        if link.flow().window().refusing().is_some() {
            work(link);
            widened.extend(link.flow().window().is_widened().then(|| link.connection()));
        }
        link.flow().window().refusing().is_some()
    });
    parts.relief.widened = widened;
}

/// Those of `keys` that have a link for which `work` returns `true`.
fn retain(
    mut keys: FxHashSet<Key>,
    connections: &mut Connections,
    parts: &mut Parts,
    mut work: impl FnMut(&mut Link) -> bool,
) -> FxHashSet<Key> {
    keys.retain(|&key| {
        connections.get(key).is_some_and(|connection| {
            let stays = connection.link().is_some_and(&mut work);
            connection.settle(parts);
            stays
        })
    });
    keys
}

/// Two ends that refuse each other while both pile up sends wait for each other, though neither polls.
pub(super) fn relieve_if_mutual(
    link: &mut Link,
    Parts { relief, budget, reactor, .. }: &mut Parts,
) {
    if link.flow().allowance().is_unheard()
        && !budget.is_firm()
        && link.flow().window().refusing().is_some_and(|need| need.may_grow)
        && relief.is_due((true, budget.take_draining()), reactor)
    {
        budget.grow();
        link.with_flow(|flow, _| flow.answer_again(false));
        relief.note(link, reactor);
    }
}
