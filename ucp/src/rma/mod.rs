//! One-sided operations on memory that a peer has registered.
//!
//! Memory that UCR allocated on the same host is mapped, and reached by load and store. An RDMA adapter
//! does what it can, and so does the initiator's GPU for GPU memory on its host. Everything else is emulated: the operation travels as a message,
//! and the target's worker, or its service thread, carries it out. All three ways can share a word,
//! as an adapter does atomics only if they are atomic with the processor's.

mod atomic;
mod device_atomic;
mod flush;
mod hardware;
mod initiator;
mod key;
mod order;
mod region;
mod remote;
mod short_put;
mod target;

pub use atomic::{Atomic, AtomicOp, Width};
pub use initiator::{Access, Action};
pub use key::RemoteKey;
pub use order::Newest;
pub use region::{Regions, Registration, Rights};
pub use remote::Remote;

/// One link's account of writes that have no answer of their own.
#[derive(Default)]
pub struct Ledger {
    /// How many were sent, how many of them a flush has asked about, and how many are known done.
    pub written: u64,
    asked: u64,
    confirmed: u64,
    /// How many had been sent at the last fence. A mapped write must not overtake them.
    fenced: u64,
    /// The operations that a mover is doing, in case it declines them.
    in_hardware: rustc_hash::FxHashMap<ucs::slab::Key, Access>,
    /// Whether the next signal in the queue has gone with its put.
    signal_carried: bool,
    /// Stands for the link in the keys that have asked it for an exposure.
    identity: std::sync::Arc<()>,
    /// Whether a request for a mapping or an exposure is out.
    mapping: bool,
    /// How many of the peer's have been handled, and whether one was refused since its last flush.
    pub applied: u64,
    refused: bool,
    /// The request of the last one that came in pieces. It is counted from its first.
    pub last_in_pieces: Option<ucs::slab::Key>,
}

impl Ledger {
    pub fn confirm(&mut self, count: u64) {
        self.confirmed = self.confirmed.max(count);
    }

    /// Whether a write that has completed may still be with a mover.
    pub fn needs_mover(&self) -> bool {
        !self.in_hardware.is_empty()
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed >= self.written
    }
}
