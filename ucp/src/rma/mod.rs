//! One-sided operations on memory that a peer has registered.
//!
//! Memory that UCR allocated on the same host is mapped, and reached by load and store. An RDMA adapter does what
//! it can, and so does the initiator's GPU for GPU memory on its host. Everything else is emulated: the operation
//! travels as a message, and the target's worker, or its service thread, carries it out. All three ways can share a
//! word, as an adapter does atomics only if they are atomic with the processor's.

mod access;
mod emulated;
mod hardware;
mod initiator;
mod order;
mod target;

pub use access::{Access, Action, SEGMENTS, by_processor};
pub use initiator::Initiator;
pub use target::Target;
