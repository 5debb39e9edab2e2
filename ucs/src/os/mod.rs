//! Thin, owning wrappers over Linux. Every descriptor they make is close-on-exec.

mod fork;
pub mod host;
mod poller;
pub(crate) mod sanitizer;
mod shared_memory;
mod socket;
pub mod thread;

pub use fork::{Heir, add_heir, between_forks, fork_generation, process_id};
pub use poller::{Alarm, Event, Poller, sleep_on};
pub use shared_memory::{Mapping, Place, create_shared, page_size};
pub use socket::Socket;

use crate::{OsContext, Result};

/// `N` bytes from the kernel's random source.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).os("read random bytes")?;
    Ok(bytes)
}

/// A random number that is not zero.
pub fn random_id() -> Result<u64> {
    Ok(u64::from_le_bytes(random()?).max(1))
}
