//! Seeing a peer's exit. Its sockets close earlier, while the driver may still be making its copies.

use std::io::ErrorKind::NotFound;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use ucs::{OsContext, Result};

/// A pidfd, which takes Linux 5.3.
pub struct Process(pub OwnedFd);

impl Process {
    pub fn open(id: u32) -> Result<Self> {
        // SAFETY: the call takes no pointer, and a descriptor that it returns is ours.
        match unsafe { libc::syscall(libc::SYS_pidfd_open, id, 0) } {
            ..0 => Err(std::io::Error::last_os_error()).os("open a pidfd"),
            // SAFETY: as above.
            descriptor => Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })),
        }
    }

    pub fn is_gone(id: u32) -> bool {
        Self::open(id).map_or_else(|_| is_gone_from_proc(id), |process| process.has_exited())
    }

    pub fn has_exited(&self) -> bool {
        ucs::os::sleep_on(&[self.0.as_fd()], Some(std::time::Instant::now()))[0]
    }
}

/// A process that has exited is listed until its parent waits for it, and the parent may be the caller.
fn is_gone_from_proc(id: u32) -> bool {
    match std::fs::read(format!("/proc/{id}/status")) {
        Ok(status) => {
            let status = String::from_utf8_lossy(&status);
            status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
        }
        Err(error) => error.kind() == NotFound,
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_child_is_gone_before_it_is_waited_for() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        assert!(!is_gone_from_proc(child.id()));
        drop(child.stdin.take());
        // SAFETY: the call fills in a plain structure, and leaves the child a zombie.
        let waited = unsafe {
            let mut how = std::mem::zeroed();
            libc::waitid(libc::P_PID, child.id(), &mut how, libc::WEXITED | libc::WNOWAIT)
        };
        assert_eq!(waited, 0);
        assert!(is_gone_from_proc(child.id()));
        child.wait().unwrap();
        assert!(is_gone_from_proc(child.id()));
    }
}
