//! Unified Communication in Rust: messages and remote memory for host and GPU buffers.
//!
//! ```
//! # fn main() -> ucp::Result<()> {
//! let context = ucp::Context::new()?;
//! let (alice, bob) = (context.worker()?, context.worker()?);
//!
//! // Between processes, an address travels as bytes, by any means.
//! let to_bob = alice.endpoint(bob.address())?;
//!
//! // A started operation owns its buffer and hands it back. One that is waited for can borrow it.
//! let receive = bob.receive(7, vec![0.0f32; 3]).start();
//! to_bob.send(7, &[1.0f32, 2.0, 3.0]).wait()?;
//!
//! let (numbers, envelope) = receive.wait()?;
//! assert_eq!((numbers, envelope.len), (vec![1.0, 2.0, 3.0], 12));
//! # Ok(())
//! # }
//! ```
//!
//! A [`Context`] holds the settings and the registered [`Memory`]. A [`Worker`] has an [`Address`] and
//! receives. An [`Endpoint`] is a worker's handle on a peer, which it reaches by whichever transport suits
//! the peer, the size and the kind of memory. All can be used from any thread.
//!
//! Every transfer is an [`Operation`] on a [`Source`] or a [`Sink`]. [Wait](Operation::wait) for it,
//! [start](Operation::start) it to get a [`Request`], or, with the `tokio` feature, `.await` it.
//!
//! | To | Use |
//! |---|---|
//! | exchange tagged messages | [`Endpoint::send`], [`Worker::receive`], [`Worker::claim`] |
//! | reach a peer's memory | [`Context::allocate`], [`Endpoint::put`], [`Endpoint::get`], [`Endpoint::fetch`] |
//! | serve calls | [`Endpoint::send_active`], [`Worker::inbox`], [`Worker::on_active`] |
//! | move a stream of bytes | [`Endpoint::write`], [`Endpoint::read`], [`ByteStream`] |
//! | meet at a socket address | [`Worker::listen`], [`Worker::connect`] |
//! | order transfers with GPU work | `StreamGroup`, with the feature `cuda` |
//! | see what a process waits for, and has sent | [`Snapshot::take`] |
//! | pass raw pointers, or bind another language | [`raw`] |

mod active;
mod address;
mod api;
mod connection;
mod context;
mod data;
mod endpoint;
mod link;
mod memory;
mod proto;
pub mod raw;
mod reactor;
mod request;
mod resources;
mod rma;
mod select;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation;
pub mod snapshot;
mod stamp;
mod tag;
mod wire;
mod wireup;
mod worker;

pub use address::Address;
pub use api::*;
pub use context::Context;
#[cfg(feature = "any-cuda")]
pub use cudarc;
pub use raw::{ConnectionRequest, Path, RemoteKey, Rights};
pub use select::{Case, Counter, Paths, Protocol, Range, Table};
pub use snapshot::Snapshot;
pub use ucs::{Error, ErrorKind, Identity, MemoryKind, Result, Settings, Span};
pub use uct::Reach;

#[cfg(all(doctest, feature = "any-cuda", feature = "tokio"))]
#[doc = include_str!("../../docs/rust.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
