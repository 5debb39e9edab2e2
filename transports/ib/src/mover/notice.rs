//! What the two ends of a mover tell each other through the connection's channel.

use ucs::{Result, error};
use uct::{Report, Signal};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::key::GrantKey;
use crate::verbs::Endpoint;

/// One making of one lane, as one of its ends knows it.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct LaneName {
    pub rail: u8,
    pub far_rail: u8,
    pub number: u8,
    pub generation: u32,
}

impl LaneName {
    /// As the other end knows it.
    pub fn mirrored(self) -> Self {
        Self { rail: self.far_rail, far_rail: self.rail, ..self }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Opening {
    pub name: LaneName,
    pub endpoint: Endpoint,
    /// The address and the key of the rail's byte for [reading back](super::landing).
    pub read_back: u64,
    pub read_back_key: u32,
    /// Whether its sender has no service thread, and so might leave an [`Notice::Idle`] unanswered.
    pub is_permanent: u8,
}

/// A receiver's request to have part of an offer written to it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Order {
    pub offer: u64,
    pub offset: u64,
    /// What the writes' immediates name it by.
    pub ticket: u32,
    pub to: GrantKey,
}

/// A signal that is to be given when the immediates with this ticket have come.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Announcement {
    pub ticket: u32,
    pub signal: Signal,
}

/// Tickets are below this.
pub const TICKETS: u32 = 1 << 23;

/// What the last write of a transfer on each lane tells its target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Immediate {
    /// Whether the ticket is an [`Announcement`]'s, and not an [`Order`]'s.
    pub is_signal: bool,
    pub ticket: u32,
    /// How many lanes bring one.
    pub lanes: u8,
}

impl Immediate {
    pub fn to_bits(self) -> u32 {
        u32::from(self.is_signal) << 31 | (self.ticket % TICKETS) << 8 | u32::from(self.lanes)
    }

    pub fn from_bits(bits: u32) -> Self {
        Self { is_signal: bits >> 31 != 0, ticket: (bits >> 8) % TICKETS, lanes: bits as u8 }
    }
}

macro_rules! notices {
    ($($(#[$doc:meta])* $name:ident($body:ty) = $code:literal,)+) => {
        pub enum Notice {
            $($(#[$doc])* $name($body),)+
        }

        impl Notice {
            pub fn report(&self) -> Report {
                let bytes = match self {
                    $(Self::$name(body) => [&[$code], body.as_bytes()].concat(),)+
                };
                Report::Notice(bytes, None)
            }

            pub fn read(bytes: &[u8]) -> Result<Self> {
                let notice = match bytes {
                    $([$code, body @ ..] => <$body>::read_from_bytes(body).ok().map(Self::$name),)+
                    _ => None,
                };
                notice.ok_or_else(|| error!(Protocol, "the peer sent a notice that rc_verbs does not know"))
            }
        }
    };
}

notices! {
    /// The sender has made this lane's queue pair.
    Opened(Opening) = 1,
    /// It has connected that to the receiver's.
    Ready(LaneName) = 2,
    /// It has given the lane up, or cannot make it.
    Closed(LaneName) = 3,
    Write(Order) = 4,
    /// The order with this ticket has failed, and none of its writes is in flight.
    Unwritten(u32) = 5,
    Announcement(Announcement) = 6,
    /// All the data of the announced put has landed.
    Landed(()) = 7,
    /// That put has failed, and none of its writes is in flight.
    Recall(()) = 8,
    /// The answer: whether its signal was still due.
    Recalled(u8) = 9,
    /// The sender has no use for this lane, and posts nothing until it has the answer.
    Idle(LaneName) = 10,
    /// The answers: its receiver still uses the lane, or has let it go.
    Kept(LaneName) = 11,
    Returned(LaneName) = 12,
}
