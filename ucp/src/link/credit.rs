//! Flow control for eager messages, which bounds what a receiver may have to keep.
//!
//! Each connection starts with [`GUARANTEED`] bytes of credit. A sender that runs out asks once, and
//! the receiver widens the window from the worker's [`Pool`] while that lasts. A sender that is
//! refused sends envelopes until credit comes back.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

/// What every connection may always have outstanding.
const GUARANTEED: usize = 64 * 1024;
/// What keeping a message costs beside its bytes.
pub const OVERHEAD: usize = 192;
/// A window that keeps any link busy. One that grew beyond it shrinks back as messages are received.
const COMFORTABLE: usize = 4 << 20;

/// The memory that a worker may still grant. Messages that outlive their connection count against it.
/// Its links share it, under the worker's lock.
pub struct Pool {
    free: AtomicIsize,
    size: isize,
    throttled: AtomicBool,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        let size = size.min(isize::MAX as usize / 2) as isize;
        Self { free: size.into(), size, throttled: false.into() }
    }

    fn free(&self) -> isize {
        self.free.load(Relaxed)
    }

    /// Whether this is the first time that one of the worker's sends was refused credit.
    pub fn is_first_refusal(&self) -> bool {
        !self.throttled.swap(true, Relaxed)
    }

    /// Takes back a closed connection's window, less what its messages still hold.
    pub fn reclaim(&self, window: &Window) {
        self.free.fetch_add((window.size - GUARANTEED) as isize - window.held as isize, Relaxed);
    }

    /// How much of `wanted` can be granted. Running out of memory for a message would end the process,
    /// so nothing is unless the system would provide all that is granted, twice over.
    fn can_grant(&self, wanted: usize) -> isize {
        let growth = self.free().clamp(0, wanted as isize);
        let granted = (self.size - self.free() + growth) as usize;
        if growth > 0 && ucs::os::Mapping::private(2 * granted).is_ok() { growth } else { 0 }
    }

    /// A message of a closed connection has been received.
    pub fn release(&self, cost: usize) {
        self.free.fetch_add(cost as isize, Relaxed);
    }
}

/// The sender's side of one connection.
pub struct Allowance {
    credit: usize,
    /// The cost for which credit has been asked, and the last for which it was refused.
    asked: Option<usize>,
    refused: Option<usize>,
}

/// What a sender without enough credit does.
#[derive(Debug, PartialEq, Eq)]
pub enum Shortage {
    Ask,
    Wait,
    SendEnvelope,
}

/// Why credit was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum Grant {
    /// Messages have been received.
    Repaid,
    /// It was asked for.
    Answered,
    /// It was asked for, and even with this there is no room for the message.
    Refused,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { credit: GUARANTEED, asked: None, refused: None }
    }
}

impl Allowance {
    #[inline(always)]
    pub fn covers(&self, cost: usize) -> bool {
        self.credit >= cost
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: usize) {
        self.credit -= cost;
    }

    /// A refusal says nothing of cheaper messages, which may not have had their turn to ask.
    pub fn shortage(&mut self, cost: usize) -> Shortage {
        if self.refused.is_some_and(|refused| cost >= refused) {
            Shortage::SendEnvelope
        } else if self.ask(cost) {
            Shortage::Ask
        } else {
            Shortage::Wait
        }
    }

    /// Notes that credit is being asked for, and returns `false` if it has been already.
    pub fn ask(&mut self, cost: usize) -> bool {
        let is_first = self.asked.is_none();
        self.asked.get_or_insert(cost);
        is_first
    }

    pub fn grant(&mut self, credit: usize, grant: Grant) {
        self.credit = self.credit.saturating_add(credit);
        let asked = self.asked.take_if(|_| grant != Grant::Repaid);
        self.refused = asked.filter(|_| grant == Grant::Refused);
    }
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
}

impl Default for Window {
    fn default() -> Self {
        Self { size: GUARANTEED, spent: 0, held: 0, batch: GUARANTEED / 4, alert: 0 }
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
    pub fn release(&mut self, cost: usize) {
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

    /// The credit to send back unasked.
    pub fn repay(&mut self, pool: &Pool) -> usize {
        let owed = self.spent - self.held;
        let keep = if pool.free() < pool.size / 4 { GUARANTEED } else { COMFORTABLE };
        let withheld = owed.min(self.size.saturating_sub(keep));
        self.resize(-(withheld as isize), pool);
        owed - withheld
    }

    /// The credit for a sender that lacks it for a message of `cost`.
    pub fn answer(&mut self, cost: usize, pool: &Pool) -> (usize, Grant) {
        let owed = self.spent - self.held;
        let cramped = self.size - self.held < cost.max(self.size / 4);
        let to_spare = self.size < COMFORTABLE && pool.free() > pool.size / 2;
        let wanted = if cramped || to_spare { self.size.max(cost).min(COMFORTABLE) } else { 0 };
        let growth = pool.can_grant(wanted);
        self.resize(growth, pool);
        (
            owed + growth as usize,
            if self.size - self.held < cost { Grant::Refused } else { Grant::Answered },
        )
    }

    fn resize(&mut self, change: isize, pool: &Pool) {
        self.size = self.size.saturating_add_signed(change);
        self.spent = self.held;
        self.batch = self.size.min(COMFORTABLE) / 4;
        pool.free.fetch_sub(change, Relaxed);
        self.set_alert();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends messages that nobody receives until only envelopes go, and returns what is held.
    fn flood(allowance: &mut Allowance, window: &mut Window, pool: &Pool, cost: usize) -> usize {
        loop {
            if allowance.covers(cost) {
                allowance.spend(cost);
                assert!(window.admit(cost) || !window.is_overdrawn());
                window.hold(cost);
            } else if allowance.shortage(cost) == Shortage::Ask {
                let (credit, grant) = window.answer(cost, pool);
                allowance.grant(credit, grant);
            } else {
                return window.held;
            }
        }
    }

    #[test]
    fn a_flood_fills_the_pool_and_no_more_and_receiving_gives_it_back() {
        let (pool, size, cost) = (Pool::new(32 << 20), 32 << 20, 1000);
        let (mut allowance, mut window) = Default::default();
        let held = flood(&mut allowance, &mut window, &pool, cost);
        assert_eq!(held, (size + GUARANTEED) / cost * cost);
        let second = flood(&mut Allowance::default(), &mut Window::default(), &pool, cost);
        assert_eq!(second, GUARANTEED / cost * cost);

        for _ in 0..held / cost {
            window.release(cost);
            if window.is_due() {
                allowance.grant(window.repay(&pool), Grant::Repaid);
            }
        }
        assert!(allowance.covers(cost));
        assert!(pool.free() as usize >= size - COMFORTABLE - COMFORTABLE / 4);
        pool.reclaim(&window);
        assert_eq!(pool.free() as usize, size);
    }

    #[test]
    fn a_long_message_that_was_refused_does_not_stop_short_ones_asking() {
        let (mut allowance, mut window) = Default::default();
        assert_eq!(flood(&mut allowance, &mut window, &Pool::new(0), 2 * GUARANTEED), 0);
        let held = flood(&mut allowance, &mut window, &Pool::new(1 << 20), 1024);
        assert_eq!(held, GUARANTEED + (1 << 20));
    }

    #[test]
    fn a_sender_that_ignores_its_credit_is_caught() {
        let mut window = Window::default();
        assert!(window.admit(GUARANTEED) || !window.is_overdrawn());
        assert!(!window.admit(1) && window.is_overdrawn());
    }
}
