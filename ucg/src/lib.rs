//! Groups of ranks, their [collectives](Collective), symmetric windows, and communication from inside GPU kernels.
//!
//! ```
//! # fn main() -> ucg::Result<()> {
//! use ucg::{Group, MemoryKind, Requirements};
//!
//! fn rank(group: Group) -> ucg::Result<()> {
//!     let window = group.window(64, MemoryKind::Host)?;
//!     let communicator = group.communicator(&Requirements::default())?;
//!     let channel = communicator.channel(1 - group.rank(), 0)?;
//!
//!     window.memory().write(0, &[group.rank() as u8; 8])?;
//!     channel.put_with_signal((&window, 8), (&window, 0), 8)?;
//!     channel.wait()?;
//!     let mut theirs = [9u8; 8];
//!     window.memory().read(8, &mut theirs)?;
//!     assert_eq!(theirs, [1 - group.rank() as u8; 8]);
//!     channel.flush()
//! }
//!
//! let groups = Group::threads(&ucp::Context::new()?, 2)?;
//! let threads: Vec<_> = groups.into_iter().map(|it| std::thread::spawn(|| rank(it))).collect();
//! threads.into_iter().try_for_each(|thread| thread.join().unwrap())
//! # }
//! ```
//!
//! A [`Group`] makes [`Window`]s and [`Communicator`]s. Making one is *collective*: every rank calls, in
//! the same order and with the same arguments, and all get the same outcome. Dropping one is not, and
//! any order will do. A [device communicator](Group::device_communicator) gives kernels the same
//! operations, through [`DEVICE_HEADER`].

mod agreement;
mod api;
mod channel;
pub mod collective;
mod communicator;
mod directory;
mod endpoint;
mod executor;
mod group;
mod layout;
mod meeting;
mod packing;
mod polling;
mod proxy;
mod reach;
mod roll_call;
mod window;

pub use api::{Collective, InPlace, Input, Output, Request};
pub use channel::Channel;
pub use collective::{Complex, Element, Op};
pub use communicator::{Communicator, Requirements};
pub use endpoint::{Endpoint, EndpointMode, Number};
pub use group::Group;
pub use half;
pub use layout::{DeviceCommunicator, DeviceWindow, result_code};
pub use ucs::{Error, ErrorKind, MemoryKind, Result};
pub use window::Window;

#[cfg(doctest)]
#[doc = include_str!("../../docs/collectives.md")]
struct Guide;

/// The text of `ucr_device.h`, to put in front of a kernel's source for NVRTC.
pub const DEVICE_HEADER: &str = include_str!("../include/ucr_device.h");
