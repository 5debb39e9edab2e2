//! UCR's same-host transports.
//!
//! [`SharedMemory`] carries frames through one ring for each direction. [`CrossMemory`] lets a
//! receiver read a message straight out of the sender's process.

mod channel;
mod cross_memory;
mod doorbell;
mod ring;
mod store_policy;

pub use channel::{Rings, SharedMemory};
pub use cross_memory::CrossMemory;
