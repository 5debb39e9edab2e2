//! Flow control: how many frames each end of a channel may send.
//!
//! Every packet's head says how many frames its sender has handed up, and how many more it has room for.

use ucs::{Result, error};
use uct::Header;
use zerocopy::FromBytes;

use super::packet::{FIRST_WINDOW, Head, STATE};
use crate::retransmission::widen;

pub struct Credit {
    /// How many frames have been accepted, how many the peer has handed up, and how many it has room for.
    sent: u64,
    confirmed: u64,
    limit: u64,
    /// This end's room, and how many frames the peer was last told that it has handed up.
    window: u8,
    announced: u64,
}

impl Credit {
    pub fn new() -> Self {
        Self {
            sent: 0,
            confirmed: 0,
            limit: FIRST_WINDOW.into(),
            window: FIRST_WINDOW,
            announced: 0,
        }
    }

    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub fn window(&self) -> u8 {
        self.window
    }

    /// The window never shrinks, as the peer may have used it.
    pub fn grow_window(&mut self, window: u8) {
        self.window = self.window.max(window);
    }

    #[inline]
    pub fn may_send(&self) -> bool {
        self.sent < self.limit
    }

    #[inline]
    pub fn on_sent(&mut self) {
        self.sent += 1;
    }

    /// The head of the next packet, which tells the peer that so many frames are `consumed`.
    #[inline]
    pub fn head(&mut self, kind: u8, Header { code, word }: Header, consumed: u64) -> Head {
        self.announced = consumed;
        let (sequence, consumed) = (self.sent as u32, consumed as u32);
        Head { word, code, sequence, consumed, window: self.window, kind, unused: 0 }
    }

    /// Whether the peer must be told that so many frames are `consumed`, lest it run out of credit.
    #[inline]
    pub fn is_update_due(&self, consumed: u64) -> bool {
        consumed - self.announced >= u64::from(self.window / 2)
    }

    /// Takes in the head of a peer's packet, and returns how many frames that has handed up.
    #[inline]
    pub fn on_head(&mut self, head: Head) -> Result<u64> {
        let consumed = widen(head.consumed, self.sent);
        if consumed > self.sent {
            return Err(error!(Protocol, "the peer confirmed frames that were never sent"));
        }
        self.confirmed = self.confirmed.max(consumed);
        self.limit = self.limit.max(consumed + u64::from(head.window));
        Ok(consumed)
    }

    /// The number of the frame in one of this end's packets, if that holds one.
    pub fn frame_number(&self, packet: &[u8]) -> Option<u64> {
        let (head, _) = Head::read_from_prefix(packet).expect("it has a head");
        (head.kind < STATE).then(|| widen(head.sequence, self.sent))
    }

    /// Whether such a packet holds a frame that the peer may lack.
    pub fn is_unconfirmed(&self, packet: &[u8]) -> bool {
        self.frame_number(packet).is_some_and(|number| number >= self.confirmed)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::super::packet::FRAME;
    use super::*;

    #[test]
    fn a_sender_stops_at_the_window_and_goes_on_when_half_is_consumed() {
        let (mut sender, mut receiver, mut frames) = (Credit::new(), Credit::new(), Vec::new());
        while sender.may_send() {
            frames.push(sender.head(FRAME, Header::default(), 0));
            sender.on_sent();
        }
        assert_eq!(frames.len(), 16);
        assert_eq!((0..16).find(|&consumed| receiver.is_update_due(consumed)), Some(8));
        let update = receiver.head(STATE, Header::default(), 8);
        assert_eq!(sender.on_head(update).unwrap(), 8);
        assert!(sender.may_send() && !receiver.is_update_due(15));
        assert_eq!(frames.iter().position(|it| sender.is_unconfirmed(it.as_bytes())), Some(8));
        assert!(sender.on_head(receiver.head(STATE, Header::default(), 17)).is_err());
    }
}
