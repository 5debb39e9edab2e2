//! What the two ends of a connection tell each other, as the headers of active messages.
//!
//! A notice is a run of 32-bit words: the number that the sending end gave the connection, a kind, and
//! that kind's fields. Notices keep their order with each other and with the data.

use smallvec::SmallVec;
use ucp::raw::{ActiveFlags, Data, EndpointId, Entered, Started};
use ucs::{Result, error};
use zerocopy::IntoBytes;

use crate::abi::MAX_GROUP;

/// The id of the active messages.
pub const ID: u16 = 0;

/// One buffer of a receive, as its sender knows it.
#[derive(Clone, Copy)]
pub struct Room {
    pub tag: i32,
    pub len: u32,
}

pub enum Notice {
    /// The sending end connects to the listener with this number.
    Connect(u32),
    /// The receiving end has posted a receive.
    Posted(SmallVec<[Room; MAX_GROUP]>),
    SenderClosed,
    /// The receiving end is closed, or was never accepted.
    ReceiverClosed,
}

/// The bytes of the longest notice.
pub const LONGEST: usize = size_of::<[u32; 2 + 2 * MAX_GROUP]>();

impl Notice {
    /// A failure that comes later is the peer's, and every request hears of that.
    pub fn send(&self, entered: &Entered, peer: EndpointId, connection: u32) -> Result<()> {
        let mut words = SmallVec::<[u32; 2 + 2 * MAX_GROUP]>::from_slice(&[connection]);
        match self {
            Self::Connect(listener) => words.extend([0, *listener]),
            Self::Posted(rooms) => {
                words.push(1);
                words.extend(rooms.iter().flat_map(|room| [room.tag as u32, room.len]));
            }
            Self::SenderClosed => words.push(2),
            Self::ReceiverClosed => words.push(3),
        }
        let (flags, header) = (ActiveFlags::empty(), words.as_bytes());
        // SAFETY: the header is copied, and there is no buffer.
        match unsafe { entered.send_active(peer, ID, flags, header, Data::empty(), || None) } {
            Started::Done(outcome) => outcome.result,
            Started::Pending(_) => Ok(()),
        }
    }

    /// The connection's number, and the notice.
    pub fn read(header: &[u8]) -> Result<(u32, Self)> {
        let words: SmallVec<[u32; 2 + 2 * MAX_GROUP]> =
            header.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect();
        let notice = match &words[..] {
            &[_, 0, listener] => Self::Connect(listener),
            [_, 1, rooms @ ..] if (2..=2 * MAX_GROUP).contains(&rooms.len()) => {
                let room = |&[tag, len]: &[u32; 2]| Room { tag: tag as i32, len };
                Self::Posted(rooms.as_chunks().0.iter().map(room).collect())
            }
            [_, 2] => Self::SenderClosed,
            [_, 3] => Self::ReceiverClosed,
            _ => return Err(error!(Protocol, "a peer sent a notice that makes no sense")),
        };
        Ok((words[0], notice))
    }
}
