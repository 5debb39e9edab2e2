//! The protocols that move a message's data. [`crate::select`] chooses among them.
//!
//! | Protocol | How the data moves |
//! |---|---|
//! | inline, eager | as one frame, ahead of the receive, under credit |
//! | rendezvous | after the match, by a mover, straight from buffer to buffer |
//! | pipelined | after the match, as frames, which one side writes while the other reads |
//! | staged | as pipelined, through pinned host memory at each device buffer |
//!
//! A handler returns an error only for a frame that breaks the protocol, which ends the connection.

pub mod direct;
pub mod eager;
mod message;
pub mod pipelined;
pub mod rendezvous;
pub mod trial;

pub use self::message::{Body, Heading, Message, Origin, Step};
