//! What the connections of one worker share on one transport.
//!
//! A worker opens a transport's interface when its first connection needs it, and makes all its
//! channels and movers of that transport from it. They may outlive it, and must then stay sound.
//!
//! Most transports have nothing to poll there. One that has [`MULTIPLEXED`] learns from one place
//! which connections have work, so that a worker's round costs the same however many they are:
//!
//! - The worker [polls](Interface::poll) the interface in every round while any of its connections has
//!   had traffic lately, or its descriptor has rung. Otherwise, and before every sleep, it
//!   [arms](Interface::arm) it.
//! - For each token reported, the worker calls [`Channel::notified`], which must be cheap, gives the
//!   connection a turn to receive and to flush, and calls its movers' [`Mover::progress`].
//! - The worker polls a channel by itself only until a turn finds nothing to do and [`Channel::arm`]
//!   returns `true`. That call must be cheap, and make no system call in the usual case. Its `true` means
//!   that the interface's poll, or the channel's own descriptor if it has one, will tell of work.
//!
//! [`MULTIPLEXED`]: crate::Capabilities::MULTIPLEXED

use std::os::fd::BorrowedFd;

use ucs::{Result, error};

use crate::{Channel, Control, Mover, Peer};

/// Names one connection among its worker's.
pub type Token = u64;

/// One worker's use of a transport. It implements the methods that the transport's
/// [`Capabilities`](crate::Capabilities) promise.
pub trait Interface: Send {
    /// Opens one end of a channel. The peer does the same, perhaps later.
    fn channel(&mut self, _control: Control, _token: Token) -> Result<Box<dyn Channel>> {
        Err(error!(Unsupported, "the transport has no channel"))
    }

    /// Opens one end of a mover, or says why it cannot serve this peer. It runs for every
    /// connection, so it must be cheap and start no driver.
    fn mover(&mut self, _peer: &Peer, _token: Token) -> Result<Box<dyn Mover>> {
        Err(error!(Unsupported, "the transport has no mover"))
    }

    /// Appends the tokens of connections whose channel or mover may have work. A token may be stale
    /// or repeated.
    fn poll(&mut self, _ready: &mut Vec<Token>) {}

    /// The descriptor to sleep on, watched for edges. It is there from the start, and for good, if the
    /// transport is [`MULTIPLEXED`](crate::Capabilities::MULTIPLEXED).
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Tells the interface that its descriptor had news, or may have had.
    fn notified(&mut self) {}

    /// Prepares not to be polled. On `true` the descriptor will have news when [`Interface::poll`]
    /// would report something. On `false` it may do so already.
    fn arm(&mut self) -> bool {
        true
    }
}
