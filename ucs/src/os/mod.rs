//! Thin, owning wrappers over Linux. Every descriptor they make is close-on-exec.

mod fork;
pub mod host;
mod poller;
pub(crate) mod sanitizer;
mod shared_memory;
mod socket;
pub mod thread;

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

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

/// Raises the soft limit on descriptors to `wanted`, as far as the hard one allows.
pub fn allow_descriptors(wanted: u64) -> Result<()> {
    let (soft, hard) = getrlimit(RLIMIT_NOFILE).os("read the limit on descriptors")?;
    setrlimit(RLIMIT_NOFILE, wanted.clamp(soft, hard), hard).os("raise the limit on descriptors")
}

/// A random number that is not zero.
pub fn random_id() -> Result<u64> {
    Ok(u64::from_le_bytes(random()?).max(1))
}
