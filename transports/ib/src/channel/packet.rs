//! What travels on a channel's paths, and putting it back in order.
//!
//! Frames are numbered, so any path may carry any of them, and carry it again. Every packet also
//! repeats its sender's state, so losing one that holds no frame costs nothing.

use std::collections::{BTreeMap, VecDeque};

use ucs::{Result, Span, error};
use uct::Header;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::retransmission::widen;

/// The frames that may be sent before the peer has stated its window, and the smallest window.
pub const FIRST_WINDOW: u8 = 16;
pub const MAX_WINDOW: u8 = 128;

pub const FRAME: u8 = 0;
/// A frame whose payload is followed by a [`Piggyback`].
pub const PIGGYBACKED: u8 = 1;
/// Only the head counts.
pub const STATE: u8 = 2;
/// A [`Hello`] follows, and the network of each of its sender's rails, the best first. It is the first packet on the socket.
pub const HELLO: u8 = 3;
/// A [step](super::recovery::Step) follows. It too goes over the socket.
pub const RECOVERY: u8 = 4;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    pub word: u64,
    pub code: u32,
    /// The low bits of the frame's number, which counts from 0.
    pub sequence: u32,
    /// The low bits of how many frames the sender has handed up, and how many more it has room for.
    pub consumed: u32,
    pub window: u8,
    pub kind: u8,
    pub unused: u16,
}

pub const HEAD: usize = size_of::<Head>();
pub const LONGEST: usize = HEAD + uct::WHOLE_FRAME + size_of::<Piggyback>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Hello {
    /// A random number. The end with the greater comes first wherever the two must agree on an order.
    pub nonce: u64,
    /// The most rails that its sender takes.
    pub rails: u8,
}

/// The header of a deferred frame, which is handed up before the frame that carried it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Piggyback {
    pub word: u64,
    pub code: u32,
}

/// What holds a packet that has arrived.
pub enum Storage {
    Buffer { rail: u8, number: u32 },
    Heap { _bytes: Vec<u8> },
}

pub struct Arrival {
    pub header: Header,
    pub payload: Span,
    pub piggyback: Option<Piggyback>,
    pub storage: Storage,
}

/// The frames that have arrived and are not yet handed up: at most a window of them.
#[derive(Default)]
pub struct Inbox {
    pub consumed: u64,
    ready: VecDeque<Arrival>,
    /// Those that overtook another on a different path.
    early: BTreeMap<u64, Arrival>,
}

impl Inbox {
    /// Keeps the frame, or hands it back if it has come before.
    #[inline]
    pub fn accept(&mut self, sequence: u32, window: u8, frame: Arrival) -> Result<Option<Arrival>> {
        let next = self.consumed + self.ready.len() as u64;
        let sequence = widen(sequence, next);
        if sequence >= self.consumed + u64::from(window) {
            return Err(error!(Protocol, "the peer sent frame {sequence} with no credit for it"));
        } else if sequence < next {
            return Ok(Some(frame));
        } else if sequence > next {
            return Ok(self.early.insert(sequence, frame));
        }
        self.ready.push_back(frame);
        while let Some(frame) = self.early.remove(&(self.consumed + self.ready.len() as u64)) {
            self.ready.push_back(frame);
        }
        Ok(None)
    }

    /// Takes the piggyback off the next frame.
    #[inline]
    pub fn next_piggyback(&mut self) -> Option<Piggyback> {
        self.ready.front_mut()?.piggyback.take()
    }

    #[inline]
    pub fn next(&mut self) -> Option<Arrival> {
        self.ready.pop_front().inspect(|_| self.consumed += 1)
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Whether a frame waits for one that is on a slower path.
    #[inline]
    pub fn has_gap(&self) -> bool {
        !self.early.is_empty()
    }

    pub fn into_frames(self) -> impl Iterator<Item = Arrival> {
        self.ready.into_iter().chain(self.early.into_values())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deliver(inbox: &mut Inbox, sequence: u64) -> Result<bool> {
        let (header, storage) =
            (Header { code: 0, word: sequence }, Storage::Heap { _bytes: vec![] });
        let frame = Arrival { header, payload: Span::EMPTY, piggyback: None, storage };
        inbox.accept(sequence as u32, FIRST_WINDOW, frame).map(|repeat| repeat.is_none())
    }

    #[test]
    fn frames_come_out_once_and_in_order_even_where_their_numbers_wrap() {
        for first in [0, u64::from(u32::MAX) - 2] {
            let mut inbox = Inbox { consumed: first, ..Inbox::default() };
            let kept = [2, 0, 2, 4, 0, 1, 3, 1].map(|n| deliver(&mut inbox, first + n).unwrap());
            assert_eq!(kept, [true, true, false, true, false, true, true, false]);
            let order: Vec<_> = std::iter::from_fn(|| Some(inbox.next()?.header.word)).collect();
            assert_eq!(order, Vec::from_iter(first..first + 5));
            assert!(!deliver(&mut inbox, first + 4).unwrap() && !inbox.has_gap());
        }
    }

    #[test]
    fn a_frame_beyond_the_window_is_an_error() {
        let mut inbox = Inbox::default();
        assert!(deliver(&mut inbox, u64::from(FIRST_WINDOW) - 1).is_ok());
        assert!(deliver(&mut inbox, FIRST_WINDOW.into()).is_err());
        assert!(deliver(&mut inbox, u32::MAX.into()).is_err());
    }
}
