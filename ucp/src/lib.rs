//! Unified Communication in Rust: messages and remote memory for host and GPU buffers.

mod active;
mod address;
mod context;
mod data;
mod engine;
mod lanes;
mod proto;
pub mod raw;
mod registry;
mod rma;
mod service;
mod stream;
mod tag;
mod wire;
mod wireup;
mod worker;

pub use address::Address;
pub use context::Context;
pub use proto::counters::Counter;
pub use proto::select::{Case, Paths, Protocol, Range, Table};
pub use ucs::{Error, ErrorKind, MemoryKind, Result, Settings, Span};
pub use uct::Reach;
pub use worker::Worker;
