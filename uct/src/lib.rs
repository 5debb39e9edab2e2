//! The contract between UCR and its transports. No transport lives here.
//!
//! A [`Transport`] states what it can do and at what cost, and offers some of:
//!
//! - a [`Channel`]: ordered, reliable frames to one peer. Each connection has exactly one;
//! - a [`Mover`]: moves whole messages between two workers' buffers, beside the channel;
//! - a [`Device`]: tells its memory from the host's, and copies between the two.
//!
//! Each worker opens its channels and movers from its own [`Interface`], which owns what they share.
//!
//! Nothing here blocks, and nothing depends on which thread calls it.

mod channel;
mod device;
mod interface;
mod mover;
mod ports;
mod transport;
mod watch;

pub use channel::{Channel, Contention, Frame, Header, Sent, WHOLE_FRAME};
pub use device::{Allocation, Device, Pending, Piece, Stream};
pub use interface::{Interface, Token};
pub use mover::{
    Action, Buffer, Exposure, Fetch, MAX_KEY, Mover, OneSided, OneSidedList, Report, Signal, Sleep,
    TransferId,
};
pub use ports::Port;
pub use transport::{Attributes, Capabilities, Control, Cost, Peer, Reach, Transport};
pub use watch::Watch;
