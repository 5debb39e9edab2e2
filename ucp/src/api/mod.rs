//! The safe interface: a thin layer over [`raw`](crate::raw) that ties each buffer to its operation.
//!
//! Its own shared state lives in cells that the worker's lock guards, so it adds no lock to a transfer.

mod active;
mod buffer;
mod byte_stream;
mod calls;
mod endpoint;
#[cfg(feature = "any-cuda")]
mod gpu;
mod layout;
mod listener;
mod memory;
mod next;
mod one_sided;
mod operation;
#[cfg(test)]
mod races;
mod request;
#[cfg(feature = "tokio")]
mod runtime;
mod snapshot;
mod stream;
mod tagged;
mod unowned;
mod wait;
mod watchers;
mod widths;
mod worker;

pub use active::{ActiveMessage, Handler, Inbox};
pub use buffer::{Sink, Source};
pub use byte_stream::ByteStream;
pub use calls::{Call, Caller, Calls};
pub use endpoint::Endpoint;
#[cfg(feature = "any-cuda")]
pub use gpu::StreamGroup;
pub use layout::{List, Packed, Part, Strided};
pub use listener::Listener;
pub use memory::Memory;
pub use next::Next;
pub use one_sided::{Place, Update, Word};
pub use operation::{Operation, Report};
pub use request::{Failed, Request};
pub use tagged::{Envelope, Message, Tags};
pub use unowned::Unowned;
pub use worker::Worker;
