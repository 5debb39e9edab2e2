//! The request machine's own interface, on which the safe API and the C bindings are thin layers.
//!
//! [`Worker::enter`](crate::Worker::enter) takes the worker's lock, and every operation is a method of
//! the [`Entered`] that it returns. An operation either is [done](Started::Done) when it returns, or is
//! [pending](Started::Pending) and has its [`Completion`] run exactly once, later.
//!
//! Completions and handlers run inside [`Entered::progress`] (and [`Entered::cancel`] and
//! [`Entered::shut_down`]), never on UCR's own thread. They run with the lock held, and may enter again.
//!
//! # Safety
//!
//! The memory that an operation's [`Data`] describes must stay valid until the operation is done or its
//! completion runs; with no completion, until a flush that follows it is over. Meanwhile nothing else
//! may write it, nor read it if the operation writes it. Ids belong to one worker.

mod at_once;
mod connections;
mod core;
mod messages;
mod one_sided;
mod short;

use ucs::Result;

pub use self::connections::{ListenerId, Path};
pub use self::core::Entered;
pub(crate) use self::core::{Core, Visit};
pub use self::messages::{Match, Probed};
pub use crate::active::{ActiveFlags, ActiveMessage, Handle, Handler, MAX_HEADER, Payload};
pub use crate::data::{Data, Gate, Pack, kind_of};
pub use crate::engine::inbox::Claimed as Message;
pub use crate::engine::{Completion, Outcome, PeerId, RequestId};
pub use crate::rma::{Atomic, AtomicOp, Registration, Remote, RemoteKey, Rights, Width};
pub use crate::wireup::handshake::MAX_PRIVATE_DATA;
pub use crate::wireup::{ConnectionHandler, ConnectionRequest};

/// What starting an operation came to.
#[must_use]
pub enum Started {
    /// It is over, and no completion was made.
    Done(Outcome),
    /// Its completion will run, and has not yet.
    Pending(RequestId),
}

impl From<Result<()>> for Started {
    #[inline(always)]
    fn from(result: Result<()>) -> Self {
        Self::Done(result.into())
    }
}
