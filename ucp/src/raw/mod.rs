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
//! may write it, nor read it if the operation writes it. Ids and [`Message`]s belong to one worker.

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
pub use crate::data::{Data, Gate, Pack};
pub use crate::engine::inbox::Message;
pub use crate::engine::{PeerId, RequestId};
pub use crate::rma::{Atomic, AtomicOp, Registration, Remote, RemoteKey, Rights, Width};
pub use crate::wireup::handshake::MAX_PRIVATE_DATA;
pub use crate::wireup::{ConnectionHandler, ConnectionRequest};

/// How an operation ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Success, or the cause. After `Truncated` the other fields still describe what was delivered.
    pub result: Result<()>,
    /// The tag of a tagged receive's message.
    pub tag: u64,
    /// The bytes that a receive delivered.
    pub len: usize,
    /// The [name](Entered::name) of a tagged receive's sender.
    pub source: u64,
}

impl From<Result<()>> for Outcome {
    #[inline(always)]
    fn from(result: Result<()>) -> Self {
        Self { result, tag: 0, len: 0, source: 0 }
    }
}

/// What to call when a pending operation ends.
///
/// Operations take a closure that makes one, and call it only if they turn out to be pending. That
/// closure must not enter the worker's methods. It gives `None` if nobody wants the outcome.
#[derive(Clone, Copy)]
pub struct Completion {
    notify: unsafe fn(*mut (), Outcome),
    data: *mut (),
}

impl Completion {
    /// Has `notify` called with `data` and the outcome.
    ///
    /// # Safety
    /// That call is sound, on any thread, once for each operation that the completion is given to.
    #[inline(always)]
    pub unsafe fn new(notify: unsafe fn(*mut (), Outcome), data: *mut ()) -> Self {
        Self { notify, data }
    }

    /// Makes the call now.
    ///
    /// # Safety
    /// This stands for one operation that the completion was given to.
    #[inline(always)]
    pub unsafe fn run(self, outcome: Outcome) {
        // SAFETY: whoever made the completion vouched for the call.
        unsafe { (self.notify)(self.data, outcome) }
    }
}

// SAFETY: whoever makes a completion accepts that any thread which progresses the worker runs it.
unsafe impl Send for Completion {}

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
