//! Flow control for eager messages, which bounds what a receiver may have to keep.
//!
//! Each connection starts with [`GUARANTEED`] bytes of credit. A sender that runs out asks once, and
//! the receiver widens the window from the worker's [`Budget`] while that lasts. A sender that is
//! refused does not ask again until credit has come, so the receiver remembers the refusal.

use super::budget::Budget;
use crate::wire::Class;

/// What every connection may always have outstanding.
pub const GUARANTEED: usize = 64 * 1024;
/// A window that keeps any link busy. One that grew beyond it shrinks back as messages are received.
const COMFORTABLE: usize = 4 << 20;
/// With this much kept, a peer's messages are a backlog.
const BACKLOG: usize = GUARANTEED / 4;

/// The credit that an eager message of `len` bytes takes, prefix included: the memory in which it would be kept.
#[inline(always)]
pub fn cost(class: Class, len: usize) -> usize {
    match class {
        Class::Tag | Class::Late => len + 96,
        Class::Active | Class::Stream => len + 192,
        Class::Put | Class::Reply => 0,
    }
}

/// What a sender lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    pub cost: usize,
    /// Whether the budget may grow for it. A stream or an inbox that nobody reads is meant to stop its sender.
    pub may_grow: bool,
}

impl Need {
    pub fn of(class: Class, len: usize) -> Self {
        Self { cost: cost(class, len), may_grow: matches!(class, Class::Tag | Class::Late) }
    }

    /// The least that would help it or `other`.
    pub fn and(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or(self);
        Self { cost: self.cost.min(other.cost), may_grow: self.may_grow || other.may_grow }
    }
}

/// Why a `Want` frame was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum WantReason {
    /// For a [`Need`], which the budget may not grow for, or may.
    Room,
    Growth,
    /// It gives back credit that was recalled.
    Return,
}

/// Why a `Credit` frame was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum CreditReason {
    /// Messages have been received.
    Repaid,
    /// It was asked for.
    Answered,
    /// It was asked for, and even with this there is no room for the message.
    Refused,
    /// Room has been found for what was refused.
    Widened,
    /// The receiver wants the credit back that is not in use.
    Recalled,
    /// The receiver looks for a message, which may be among those that it refuses.
    SendEnvelopes,
    /// The receiver waits for something else, and has no memory left for what it refuses.
    Exhausted,
}

/// The receiver's side of one connection.
pub struct Window {
    size: usize,
    /// Spent by the sender and not yet given back, and the part of that which messages hold.
    spent: usize,
    held: usize,
    /// Credit goes back in batches of this much.
    batch: usize,
    /// Up to this much spent, the sender has credit and none is due.
    alert: usize,
    /// What was refused since credit last went, and whether its envelopes have been asked for.
    refusal: Option<(Need, bool)>,
    is_recalling: bool,
}

impl Default for Window {
    fn default() -> Self {
        let (spent, held, alert, refusal, is_recalling) = Default::default();
        Self { size: GUARANTEED, spent, held, batch: GUARANTEED / 4, alert, refusal, is_recalling }
    }
}

impl Window {
    /// Counts an arriving message. On `false` credit may be due, or [overdrawn](Window::is_overdrawn).
    #[inline(always)]
    pub fn admit(&mut self, cost: usize) -> bool {
        let is_quiet = self.is_quiet_after(cost);
        self.spent += cost;
        is_quiet
    }

    #[inline(always)]
    pub fn is_quiet_after(&self, cost: usize) -> bool {
        self.spent + cost <= self.alert
    }

    pub fn is_overdrawn(&mut self) -> bool {
        self.set_alert();
        self.spent > self.size
    }

    /// An admitted message has to be kept.
    #[inline]
    pub fn hold(&mut self, cost: usize) {
        self.held += cost;
        self.set_alert();
    }

    #[inline]
    pub fn release(&mut self, cost: usize, budget: &Budget) {
        if self.held >= BACKLOG {
            budget.set_draining(self.held - cost >= BACKLOG);
        }
        self.held -= cost;
        self.set_alert();
    }

    #[inline]
    fn set_alert(&mut self) {
        self.alert = self.size.min(self.held + self.batch - 1);
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.spent - self.held >= self.batch
    }

    pub fn is_widened(&self) -> bool {
        self.size > GUARANTEED
    }

    pub fn refusing(&self) -> Option<Need> {
        self.refusal.map(|(need, _)| need)
    }

    pub fn end_refusal(&mut self) {
        self.refusal = None;
    }

    /// The credit to send back unasked.
    pub fn repay(&mut self, budget: &Budget) -> usize {
        self.end_refusal();
        self.narrow(if budget.has_quarters_left(1) { COMFORTABLE } else { GUARANTEED }, budget);
        self.take_owed()
    }

    /// The credit for a sender that lacks it.
    pub fn answer(&mut self, need: Need, budget: &Budget) -> (usize, CreditReason) {
        let has_room = self.widen(need.cost, budget);
        let are_asked_for = self.refusal.is_some_and(|(_, envelopes)| envelopes);
        self.refusal = (!has_room).then(|| (need.and(self.refusing()), are_asked_for));
        (self.take_owed(), if has_room { CreditReason::Answered } else { CreditReason::Refused })
    }

    /// The credit for a sender that was refused, if there is room for its message now.
    pub fn answer_again(&mut self, budget: &Budget) -> Option<usize> {
        self.widen(self.refusing()?.cost, budget).then(|| {
            self.end_refusal();
            self.take_owed()
        })
    }

    /// Whether the envelopes of what is refused have yet to be asked for. They are taken to be now.
    pub fn ask_for_envelopes(&mut self) -> bool {
        self.refusal.as_mut().is_some_and(|(_, are_asked)| !std::mem::replace(are_asked, true))
    }

    /// Whether the sender has credit to spare, and has yet to be asked for it. It is taken to be now.
    pub fn recall(&mut self) -> bool {
        let has_spare = self.refusal.is_none() && self.size - self.held > GUARANTEED;
        has_spare && !std::mem::replace(&mut self.is_recalling, true)
    }

    /// The sender has given up its spare credit, which has been admitted like a message.
    pub fn take_back(&mut self, budget: &Budget) {
        self.is_recalling = false;
        self.narrow(GUARANTEED, budget);
    }

    /// Its connection has ended, and only its messages still count.
    pub fn close(&self, budget: &Budget) {
        budget.charge(self.held);
        budget.take_back(self.size - GUARANTEED);
    }

    /// Grows if it should and can, and returns whether it then has room for `cost`.
    fn widen(&mut self, cost: usize, budget: &Budget) -> bool {
        let cramped = self.size - self.held < cost.max(self.size / 4);
        if cramped || (self.size < COMFORTABLE && budget.has_quarters_left(2)) {
            // The sender has yet to hear of it, as if it had spent it.
            let more = budget.grant(self.size.max(cost).min(COMFORTABLE));
            self.resize(self.size + more, self.spent + more);
        }
        self.size - self.held >= cost
    }

    /// Shrinks towards `size`, by the credit that it owes.
    fn narrow(&mut self, size: usize, budget: &Budget) {
        let withheld = (self.spent - self.held).min(self.size.saturating_sub(size));
        self.resize(self.size - withheld, self.spent - withheld);
        budget.take_back(withheld);
    }

    fn take_owed(&mut self) -> usize {
        std::mem::replace(&mut self.spent, self.held) - self.held
    }

    fn resize(&mut self, size: usize, spent: usize) {
        (self.size, self.spent, self.batch) = (size, spent, size.min(COMFORTABLE) / 4);
        self.set_alert();
    }
}

#[cfg(test)]
mod tests {
    use super::super::allowance::Allowance;
    use super::*;

    /// Sends messages that nobody receives until one is refused, and returns what is held.
    fn flood(
        allowance: &mut Allowance,
        window: &mut Window,
        budget: &Budget,
        cost: usize,
    ) -> usize {
        let need = Need { cost, may_grow: true };
        loop {
            if allowance.covers(cost) {
                allowance.spend(cost);
                assert!(window.admit(cost) || !window.is_overdrawn());
                window.hold(cost);
            } else if !allowance.is_refused_for(need) && allowance.ask(need) {
                let (credit, reason) = window.answer(need, budget);
                allowance.grant(credit, reason);
            } else {
                return window.held;
            }
        }
    }

    fn drain(allowance: &mut Allowance, window: &mut Window, budget: &Budget, cost: usize) {
        while window.held > 0 {
            window.release(cost, budget);
            if window.is_due() {
                allowance.grant(window.repay(budget), CreditReason::Repaid);
            }
        }
    }

    #[test]
    fn a_flood_fills_the_budget_and_no_more_and_receiving_gives_it_back() {
        let (budget, size, cost) = (Budget::new(Some(32 << 20)), 32 << 20, 1000);
        let (mut allowance, mut window) = Default::default();
        let held = flood(&mut allowance, &mut window, &budget, cost);
        assert_eq!(held, (size + GUARANTEED) / cost * cost);
        budget.grow();
        let second = flood(&mut Allowance::default(), &mut Window::default(), &budget, cost);
        assert_eq!(second, GUARANTEED / cost * cost);

        drain(&mut allowance, &mut window, &budget, cost);
        assert!(allowance.covers(cost));
        assert!(budget.granted() <= COMFORTABLE + COMFORTABLE / 4);
        window.close(&budget);
        assert_eq!(budget.granted(), 0);
    }

    #[test]
    fn a_budget_that_has_grown_shrinks_as_its_messages_are_received() {
        let (budget, cost) = (Budget::new(None), 1024);
        let (mut allowance, mut window) = Default::default();
        for _twice in 0..2 {
            assert_eq!(flood(&mut allowance, &mut window, &budget, cost), GUARANTEED + (64 << 20));
            assert_eq!(window.answer_again(&budget), None);
            budget.grow();
            allowance.grant(window.answer_again(&budget).unwrap(), CreditReason::Widened);
            assert_eq!(flood(&mut allowance, &mut window, &budget, cost), GUARANTEED + (128 << 20));
            drain(&mut allowance, &mut window, &budget, cost);
        }
    }

    #[test]
    fn a_long_message_that_was_refused_does_not_stop_short_ones_asking() {
        let (mut allowance, mut window) = Default::default();
        assert_eq!(flood(&mut allowance, &mut window, &Budget::new(Some(0)), 2 * GUARANTEED), 0);
        let held = flood(&mut allowance, &mut window, &Budget::new(Some(1 << 20)), 1024);
        assert_eq!(held, GUARANTEED + (1 << 20));
    }

    #[test]
    fn a_sender_that_ignores_its_credit_is_caught() {
        let mut window = Window::default();
        assert!(window.admit(GUARANTEED) || !window.is_overdrawn());
        assert!(!window.admit(1) && window.is_overdrawn());
    }
}
