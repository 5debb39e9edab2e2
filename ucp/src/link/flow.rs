//! The frames by which the two ends of a link ask for [credit](super::credit), grant it and give it back.

use std::time::{Duration, Instant};

use ucs::{Result, error, log};
use uct::Header;

use super::Link;
use super::credit::{Grant, Need, Plea};
use crate::reactor::{Reactor, Timer};
use crate::select::Protocol;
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

fn granting(credit: usize, grant: Grant) -> Header {
    header(Kind::Credit, grant as u8, 0, credit as u64)
}

/// The sender's side.
impl Link {
    /// Whether there is credit for a message. If not it is asked for, unless that has been refused.
    pub fn credit_for(&mut self, need: Need) -> Credit {
        if self.allowance.covers(need.cost) {
            return Credit::Enough;
        } else if self.allowance.is_refused_for(need) {
            return Credit::Refused;
        }
        if self.allowance.ask(need) {
            let plea = if need.may_grow { Plea::Growth } else { Plea::Room };
            self.control(header(Kind::Want, plea as u8, 0, need.cost as u64), &[]);
        }
        Credit::Asked
    }

    /// Whether the peer has refused it credit, and has repaid none since.
    pub fn is_unheard(&self) -> bool {
        self.allowance.is_unheard()
    }

    /// Whether the peer looks for a message that may be among those for which it has no room.
    pub fn are_envelopes_wanted(&self) -> bool {
        self.allowance.are_envelopes_wanted()
    }

    /// Counts a message that goes as an envelope for want of credit.
    pub fn note_envelope(&mut self) {
        self.tally.channel(Protocol::Eager).fallbacks += 1;
    }

    /// Takes a `Credit` frame. It is an error if the peer has given up on sends that `are_stuck`.
    pub fn on_credit(
        &mut self,
        frame: Frame,
        are_stuck: impl FnOnce() -> bool,
        reactor: &mut Reactor,
    ) -> Result<()> {
        let (grant, was_refused) = (wire::decode(frame.detail)?, self.allowance.is_refused());
        self.allowance.grant(frame.word as usize, grant);
        self.touch();
        match grant {
            Grant::Repaid | Grant::SendEnvelopes if was_refused => self.warn_of_waiting(),
            Grant::Refused if !was_refused => {
                let (time, timer) =
                    (reactor.now() + LONG_REFUSAL, Timer::Refusal(self.connection()));
                self.warning_at = Some(time);
                reactor.set_timer(time, timer);
            }
            Grant::Recalled => {
                let spare = self.allowance.take_spare();
                self.control(header(Kind::Want, Plea::Return as u8, 0, spare as u64), &[]);
            }
            Grant::Exhausted if are_stuck() => {
                return Err(error!(
                    OutOfResources,
                    "it waits for something else while unreceived messages fill half of its available memory; \
                     receive them sooner, or set UCR_UNEXPECTED_MEMORY"
                ));
            }
            _ => {}
        }
        if let Some(time) = self.warning_at.take_if(|_| !self.allowance.is_refused()) {
            reactor.cancel_timer(time, Timer::Refusal(self.connection()));
        }
        Ok(())
    }

    /// A refusal has lasted until `now`.
    pub fn on_long_refusal(&mut self, now: Instant) {
        if self.warning_at.take_if(|time| *time <= now).is_some() {
            self.warn_of_waiting();
        }
    }

    fn warn_of_waiting(&self) {
        if self.budget.take_warning() {
            log!(
                Warn,
                "{} holds all the unreceived messages that its UCR_UNEXPECTED_MEMORY allows, so sends now wait for their receives",
                self.peer.label
            );
        }
    }
}

/// The receiver's side.
impl Link {
    /// An admitted message has to be kept.
    #[inline]
    pub fn hold_credit(&mut self, cost: usize) {
        self.window.hold(cost);
    }

    #[inline]
    pub fn release_credit(&mut self, cost: usize) {
        self.window.release(cost, &self.budget);
        self.repay();
    }

    /// Returns credit to the peer, if a batch of it is due.
    #[inline]
    pub(super) fn repay(&mut self) {
        if self.window.is_due() {
            self.repay_now();
        }
    }

    #[cold]
    fn repay_now(&mut self) {
        // A sender that runs out asks, and the answer then brings this along. One that was refused has asked.
        let may_wait = self.refusing().is_none() && self.control.is_empty();
        let frame = granting(self.window.repay(&self.budget), Grant::Repaid);
        if !(may_wait && self.channel.defer(frame)) {
            self.control(frame, &[]);
        }
    }

    /// Takes a `Want` frame.
    pub fn on_want(&mut self, frame: Frame) -> Result<()> {
        let (plea, bytes) = (wire::decode::<Plea>(frame.detail)?, frame.word.min(1 << 56) as usize);
        if plea == Plea::Return {
            self.admit(bytes)?;
            self.window.take_back(&self.budget);
        } else {
            let need = Need { cost: bytes, may_grow: plea == Plea::Growth };
            let (credit, grant) = self.window.answer(need, &self.budget);
            self.control(granting(credit, grant), &[]);
        }
        Ok(())
    }

    /// What the peer has been refused, if it has had no credit since.
    pub fn refusing(&self) -> Option<Need> {
        self.window.refusing()
    }

    /// Whether the peer has any of the worker's budget.
    pub fn is_widened(&self) -> bool {
        self.window.is_widened()
    }

    /// Grants what was refused, if the budget now has it. The sender is told if it has `waited_for_receives`.
    pub fn answer_again(&mut self, waited_for_receives: bool) {
        if let Some(credit) = self.window.answer_again(&self.budget) {
            let grant = if waited_for_receives { Grant::Repaid } else { Grant::Widened };
            self.control(granting(credit, grant), &[]);
        }
    }

    /// Asks the peer for the credit that it does not use.
    pub fn recall(&mut self) {
        if self.window.recall() {
            self.control(granting(0, Grant::Recalled), &[]);
        }
    }

    /// Asks the peer for the envelopes of the messages that are refused.
    pub fn ask_for_envelopes(&mut self) {
        if self.window.ask_for_envelopes() {
            self.control(granting(0, Grant::SendEnvelopes), &[]);
        }
    }

    /// Tells the peer that no credit will come for what was refused.
    pub fn give_up(&mut self) {
        self.window.end_refusal();
        self.control(granting(0, Grant::Exhausted), &[]);
    }
}
