//! How the two ends of a link ask for [credit](super::credit), grant it and give it back.
//!
//! A call leaves at most one frame, which its link [takes](Flow::take_frame) and sends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{Result, error, log};
use uct::Header;

use super::allowance::Allowance;
use super::credit::{CreditReason, Need, WantReason, Window};
use super::{Budget, LinkPeer};
use crate::reactor::{Reactor, Timer};
use crate::wire::{self, Frame, Kind, header};

/// A sender that has been refused for this long warns.
const LONG_REFUSAL: Duration = Duration::from_secs(1);

/// Whether a message has its credit.
#[derive(PartialEq, Eq)]
pub enum Credit {
    Enough,
    Asked,
    Refused,
}

/// The credit in both directions.
pub struct Flow {
    allowance: Allowance,
    window: Window,
    budget: Arc<Budget>,
    /// When to warn, while the peer refuses it credit.
    warning_at: Option<Instant>,
    frame: Option<Header>,
}

fn granting(credit: usize, reason: CreditReason) -> Header {
    header(Kind::Credit, reason as u8, 0, credit as u64)
}

impl Flow {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        let (allowance, window, warning_at, frame) = Default::default();
        Self { allowance, window, budget, warning_at, frame }
    }

    #[inline(always)]
    pub(super) fn take_frame(&mut self) -> Option<Header> {
        self.frame.take()
    }

    /// Its link has ended, and only the messages that are kept still count.
    pub(super) fn close(&self) {
        self.window.close(&self.budget);
    }
}

/// The sender's side.
impl Flow {
    #[inline(always)]
    pub fn allowance(&self) -> &Allowance {
        &self.allowance
    }

    #[inline(always)]
    pub(super) fn spend(&mut self, cost: usize) {
        self.allowance.spend(cost);
    }

    /// Whether there is credit for a message. If not it is asked for, unless that has been refused.
    pub fn credit_for(&mut self, need: Need) -> Credit {
        if self.allowance.covers(need.cost) {
            return Credit::Enough;
        } else if self.allowance.is_refused_for(need) {
            return Credit::Refused;
        }
        if self.allowance.ask(need) {
            let reason = if need.may_grow { WantReason::Growth } else { WantReason::Room };
            self.frame = Some(header(Kind::Want, reason as u8, 0, need.cost as u64));
        }
        Credit::Asked
    }

    /// Takes a `Credit` frame. It is an error if the peer has given up on sends that `are_stuck`.
    pub fn on_credit(
        &mut self,
        (frame, peer): (Frame, &LinkPeer),
        are_stuck: impl FnOnce() -> bool,
        reactor: &mut Reactor,
    ) -> Result<()> {
        let (reason, was_refused) = (wire::decode(frame.detail)?, self.allowance.is_refused());
        let timer = Timer::Refusal(peer.connection);
        self.allowance.grant(frame.word as usize, reason);
        match reason {
            CreditReason::Repaid | CreditReason::SendEnvelopes if was_refused => {
                self.warn_of_waiting(peer)
            }
            CreditReason::Refused if !was_refused => {
                reactor.set_timer(*self.warning_at.insert(reactor.now() + LONG_REFUSAL), timer)
            }
            CreditReason::Recalled => {
                let spare = self.allowance.take_spare();
                self.frame = Some(header(Kind::Want, WantReason::Return as u8, 0, spare as u64));
            }
            CreditReason::Exhausted if are_stuck() => {
                return Err(error!(
                    OutOfResources,
                    "it waits for something else while unreceived messages fill half of its available memory; \
                     receive them sooner, or set UCR_UNEXPECTED_MEMORY"
                ));
            }
            _ => {}
        }
        if let Some(time) = self.warning_at.take_if(|_| !self.allowance.is_refused()) {
            reactor.cancel_timer(time, timer);
        }
        Ok(())
    }

    /// A refusal has lasted until `now`.
    pub fn on_long_refusal(&mut self, peer: &LinkPeer, now: Instant) {
        if self.warning_at.take_if(|time| *time <= now).is_some() {
            self.warn_of_waiting(peer);
        }
    }

    fn warn_of_waiting(&self, peer: &LinkPeer) {
        if self.budget.take_warning() {
            log!(
                Warn,
                "{} holds all the unreceived messages that its UCR_UNEXPECTED_MEMORY allows, so sends now wait for their receives",
                peer.label
            );
        }
    }
}

/// The receiver's side.
impl Flow {
    #[inline(always)]
    pub fn window(&self) -> &Window {
        &self.window
    }

    /// Takes the credit for an eager message that has come, and returns whether some may be due to go back.
    #[inline(always)]
    pub(super) fn admit(&mut self, cost: usize) -> Result<bool> {
        #[cold]
        fn check(window: &mut Window) -> Result<bool> {
            match window.is_overdrawn() {
                true => Err(error!(Protocol, "it sent more than its credit allows")),
                false => Ok(true),
            }
        }
        if self.window.admit(cost) { Ok(false) } else { check(&mut self.window) }
    }

    /// An admitted message has to be kept.
    #[inline]
    pub(super) fn hold(&mut self, cost: usize) {
        self.window.hold(cost);
    }

    #[inline]
    pub(super) fn release(&mut self, cost: usize) {
        self.window.release(cost, &self.budget);
    }

    /// The frame that returns the credit which is due, and whether it may wait for the next one. A sender that runs
    /// out asks, and the answer then brings this along. One that was refused has asked.
    pub(super) fn repay(&mut self) -> (Header, bool) {
        let may_wait = self.window.refusing().is_none();
        (granting(self.window.repay(&self.budget), CreditReason::Repaid), may_wait)
    }

    /// Takes a `Want` frame.
    pub fn on_want(&mut self, frame: Frame) -> Result<()> {
        let (reason, bytes) =
            (wire::decode::<WantReason>(frame.detail)?, frame.word.min(1 << 56) as usize);
        if reason == WantReason::Return {
            self.admit(bytes)?;
            self.window.take_back(&self.budget);
        } else {
            let need = Need { cost: bytes, may_grow: reason == WantReason::Growth };
            let (credit, reason) = self.window.answer(need, &self.budget);
            self.frame = Some(granting(credit, reason));
        }
        Ok(())
    }

    /// Grants what was refused, if the budget now has it. The sender is told if it has `waited_for_receives`.
    pub fn answer_again(&mut self, waited_for_receives: bool) {
        let reason = if waited_for_receives { CreditReason::Repaid } else { CreditReason::Widened };
        self.frame = self.window.answer_again(&self.budget).map(|credit| granting(credit, reason));
    }

    /// Asks the peer for the credit that it does not use.
    pub fn recall(&mut self) {
        self.frame = self.window.recall().then(|| granting(0, CreditReason::Recalled));
    }

    /// Asks the peer for the envelopes of the messages that are refused.
    pub fn ask_for_envelopes(&mut self) {
        self.frame =
            self.window.ask_for_envelopes().then(|| granting(0, CreditReason::SendEnvelopes));
    }

    /// Tells the peer that no credit will come for what was refused.
    pub fn give_up(&mut self) {
        self.window.end_refusal();
        self.frame = Some(granting(0, CreditReason::Exhausted));
    }
}
