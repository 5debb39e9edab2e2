//! The sender's side of a connection's [credit](super::credit).

use super::credit::{CreditReason, GUARANTEED, Need};

pub struct Allowance {
    credit: usize,
    /// What has been asked for, and what has been refused since credit last came.
    asked: Option<Need>,
    refused: Option<Need>,
    /// Whether the receiver has asked for the envelopes of all that it refuses.
    are_envelopes_wanted: bool,
    is_unheard: bool,
}

impl Default for Allowance {
    fn default() -> Self {
        let (asked, refused, are_envelopes_wanted, is_unheard) = Default::default();
        Self { credit: GUARANTEED, asked, refused, are_envelopes_wanted, is_unheard }
    }
}

impl Allowance {
    #[inline(always)]
    pub fn covers(&self, cost: usize) -> bool {
        self.credit >= cost
    }

    pub fn credit(&self) -> usize {
        self.credit
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: usize) {
        self.credit -= cost;
    }

    pub fn is_refused(&self) -> bool {
        self.refused.is_some()
    }

    /// Whether it has been refused, and no credit has been repaid since.
    pub fn is_unheard(&self) -> bool {
        self.is_unheard
    }

    /// A refusal says nothing of cheaper or stronger needs, which may not have had their turn to ask.
    pub fn is_refused_for(&self, need: Need) -> bool {
        self.refused.is_some_and(|refused| need.and(Some(refused)) == refused)
    }

    pub fn are_envelopes_wanted(&self) -> bool {
        self.are_envelopes_wanted
    }

    /// Notes that credit is being asked for, and returns `false` if it has been already.
    pub fn ask(&mut self, need: Need) -> bool {
        let is_first = self.asked.is_none();
        self.asked.get_or_insert(need);
        is_first
    }

    pub fn grant(&mut self, credit: usize, reason: CreditReason) {
        self.credit = self.credit.saturating_add(credit);
        let asked = self
            .asked
            .take_if(|_| matches!(reason, CreditReason::Answered | CreditReason::Refused));
        self.is_unheard =
            reason == CreditReason::Refused || (self.is_unheard && reason != CreditReason::Repaid);
        match reason {
            CreditReason::Refused => self.refused = asked.map(|need| need.and(self.refused)),
            CreditReason::SendEnvelopes => self.are_envelopes_wanted = true,
            CreditReason::Recalled => {}
            CreditReason::Repaid
            | CreditReason::Answered
            | CreditReason::Widened
            | CreditReason::Exhausted => (self.refused, self.are_envelopes_wanted) = (None, false),
        }
    }

    /// Gives up the credit that it has beyond what is guaranteed.
    pub fn take_spare(&mut self) -> usize {
        let spare = self.credit.saturating_sub(GUARANTEED);
        self.credit -= spare;
        spare
    }
}
