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
mod messages;
mod one_sided;
mod requests;
mod streams;

pub use self::connections::{ListenerId, Path};
pub use self::messages::{Match, Probed};
pub use crate::active::{
    ActiveFlags, ActiveMessage, Claimed as Message, Handle, Handler, MAX_HEADER, Payload,
};
pub use crate::context::Registration;
pub use crate::data::{Data, Gate, Pack};
pub use crate::endpoint::EndpointId;
pub use crate::memory::{Atomic, AtomicOp, Remote, RemoteKey, Rights, Width};
pub use crate::request::{
    Completion, Outcome, Record, Records, RequestId, Room, RoomHook, Started,
};
pub use crate::wireup::{ConnectionHandler, ConnectionRequest, MAX_PRIVATE_DATA};
pub use crate::worker::Entered;
