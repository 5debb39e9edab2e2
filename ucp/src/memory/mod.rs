//! Registered memory: this context's regions, the keys to a peer's, and loads and stores on either.

mod atomic;
mod device_atomic;
mod key;
mod mapped;
mod region;
mod remote;

pub use atomic::{Atomic, AtomicOp, Width};
pub use key::{Exposed, Grant, RemoteKey, Rights, stale};
pub use mapped::Mapped;
pub use region::{Backing, Region, Regions};
pub use remote::{Pass, Remote};
