//! The process's limits on descriptors and on addresses.

use nix::errno::Errno;
use nix::sys::resource::Resource::{RLIMIT_AS, RLIMIT_DATA, RLIMIT_NOFILE};
use nix::sys::resource::{RLIM_INFINITY, getrlimit, setrlimit};

use crate::{OsContext, Result};

/// The soft limit on descriptors, and the hard one.
pub(super) fn descriptor_limits() -> Result<(u64, u64)> {
    getrlimit(RLIMIT_NOFILE).os("read the limit on descriptors")
}

/// Raises the soft limit on descriptors to `wanted`, as far as the hard one allows.
pub fn allow_descriptors(wanted: u64) -> Result<()> {
    let (soft, hard) = descriptor_limits()?;
    setrlimit(RLIMIT_NOFILE, wanted.clamp(soft, hard), hard).os("raise the limit on descriptors")
}

/// Fails unless `count` more descriptors can be opened. It opens none, and mostly takes two system calls.
pub fn check_descriptors(count: usize) -> Result<()> {
    let limit = descriptor_limits()?.0.min(i32::MAX as u64) as i32;
    // The kernel hands out the lowest numbers first.
    let (mut numbers, mut free) = ((0..limit).rev(), 0);
    while free < count {
        let ask = |fd| libc::pollfd { fd, events: 0, revents: 0 };
        let mut asked = Vec::from_iter(numbers.by_ref().take(2 * count).map(ask));
        if asked.is_empty() {
            return Err(Errno::EMFILE).os("open another descriptor");
        }
        // SAFETY: the list is that long. Polling a descriptor for no event leaves it as it is, whoever owns it.
        unsafe { libc::poll(asked.as_mut_ptr(), asked.len() as libc::nfds_t, 0) };
        free += asked.iter().filter(|it| it.revents == libc::POLLNVAL).count();
    }
    Ok(())
}

/// Whether `ulimit -v` or `ulimit -d` may refuse a mapping.
pub fn is_memory_limited() -> bool {
    [RLIMIT_AS, RLIMIT_DATA]
        .iter()
        .any(|&it| getrlimit(it).is_ok_and(|(soft, _)| soft != RLIM_INFINITY))
}
