//! Thin, owning wrappers over Linux. Every descriptor they make is close-on-exec.

mod available_memory;
mod descriptor_store;
mod fork;
pub mod host;
mod libraries;
mod limits;
mod poller;
pub(crate) mod sanitizer;
mod shared_memory;
mod socket;
pub mod thread;
mod walks;

use nix::errno::Errno;

pub use available_memory::available_memory;
pub use descriptor_store::{DescriptorStore, StoredDescriptor};
pub use fork::{ForkHandler, add_fork_handler, between_forks, fork_generation, process_id};
pub use libraries::{Library, each_library, libraries_loaded};
pub use limits::{allow_descriptors, check_descriptors, is_memory_limited};
pub use poller::{Alarm, Event, Poller, sleep_on};
pub use shared_memory::{Mapping, Place, create_shared, page_size};
pub use socket::{PassingProbe, Socket};

use crate::{ErrorKind, OsContext, Result, error};

/// `N` bytes from the kernel's random source.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).os("read random bytes")?;
    Ok(bytes)
}

/// Whether the processor can read `address` without a fault.
pub fn is_readable(address: *const u8) -> bool {
    // An invalid `how` fails with EINVAL once the kernel has read the set, and changes nothing. Unlike
    // `process_vm_readv` this works in every sandbox, and on device files' mappings.
    let word = (address.addr() & !7).max(8);
    // SAFETY: the kernel checks the pointer. The aligned word lies in the page of `address`.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, word, 0usize, 8usize) };
    Errno::last() != Errno::EFAULT
}

/// Fails if this process is not allowed to [create shared memory](create_shared), as in some sandboxes.
pub fn check_shared_memory() -> Result<()> {
    match create_shared("ucr-trial", 0) {
        Err(cause) if cause.kind() != ErrorKind::OutOfResources => {
            Err(error!(Unsupported, "{cause}; a seccomp profile must allow memfd_create"))
        }
        _ => Ok(()),
    }
}

/// Has `hook` run when the process exits in order, or this library is unloaded.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the C library runs it before it unmaps the code that registered it.
    unsafe { libc::atexit(hook) };
}

/// The user as whom this process acts.
pub fn user() -> u32 {
    nix::unistd::geteuid().as_raw()
}

/// A random number that is not zero.
pub fn random_id() -> Result<u64> {
    Ok(u64::from_le_bytes(random()?).max(1))
}
