//! Non-blocking stream sockets that never raise SIGPIPE and that a forked child does not keep open.
//!
//! A hang-up is how a peer learns of this process's death, and a child's copy of the descriptor
//! would hide it. So every socket is listed, and in the child each is replaced by a dead end.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use socket2::{Domain, SockAddr, Type};

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FORKING: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { RefCell::new(None) };
}

/// A number that is higher in a forked child than it was in the parent.
pub fn fork_generation() -> u32 {
    drop(open_sockets());
    FORKS.load(Relaxed)
}

fn open_sockets() -> MutexGuard<'static, BTreeSet<RawFd>> {
    static HOOKED: Once = Once::new();
    // SAFETY: the handlers are functions that live as long as the library.
    HOOKED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(open_sockets()));
}

extern "C" fn in_parent() {
    FORKING.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Some(open) = FORKING.take() else { return };
    // SAFETY: the listed numbers are ours. Each stays taken, so its owner can still close it.
    unsafe {
        let dead_end = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        for &socket in open.iter() {
            libc::dup3(dead_end, socket, libc::O_CLOEXEC);
        }
        libc::close(dead_end);
    }
}

/// A Unix or TCP stream socket. Options and addresses are reached through [`socket2::Socket`].
#[derive(Debug)]
pub struct Socket(socket2::Socket);

impl Socket {
    /// An unconnected socket.
    pub fn new(domain: Domain) -> io::Result<Self> {
        let mut open = open_sockets();
        let socket = socket2::Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        open.insert(socket.as_raw_fd());
        Ok(Self(socket))
    }

    /// The next connection waiting on a listening socket.
    pub fn accept(&self) -> io::Result<(Self, SockAddr)> {
        let mut open = open_sockets();
        let (socket, address) = self.0.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
        open.insert(socket.as_raw_fd());
        Ok((Self(socket), address))
    }

    /// Starts to connect to `address`. The socket becomes writable, or fails, later.
    pub fn dial(address: &SockAddr) -> io::Result<Self> {
        let socket = Self::new(address.domain())?;
        match socket.0.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    /// Writes what fits. On a Unix socket, `attached` travels with the first byte.
    pub fn write(&self, bytes: &[u8], attached: Option<BorrowedFd<'_>>) -> io::Result<usize> {
        let attached = attached.map(|fd| [fd.as_raw_fd()]);
        let rights = attached.as_ref().map(|fds| ControlMessage::ScmRights(fds));
        let (bytes, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
        Ok(sendmsg::<()>(self.0.as_raw_fd(), &bytes, rights.as_slice(), flags, None)?)
    }

    /// Reads what has arrived, and adds any attached descriptor to `attached`. Zero is the end.
    pub fn read(&self, bytes: &mut [u8], attached: &mut impl Extend<OwnedFd>) -> io::Result<usize> {
        let mut control = nix::cmsg_space!([RawFd; 1]);
        let (mut bytes, flags) = ([IoSliceMut::new(bytes)], MsgFlags::MSG_CMSG_CLOEXEC);
        let message = recvmsg::<()>(self.0.as_raw_fd(), &mut bytes, Some(&mut control), flags)?;
        // The kernel cuts the control data short when it has no number left for the descriptor.
        for part in message.cmsgs().map_err(|_| nix::Error::EMFILE)? {
            if let ControlMessageOwned::ScmRights(fds) = part {
                // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
                attached.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        Ok(message.bytes)
    }

    /// The process at the other end of a Unix socket, if it has a number in this PID namespace.
    pub fn peer_process(&self) -> Option<u32> {
        let peer = nix::sys::socket::getsockopt(self, nix::sys::socket::sockopt::PeerCredentials);
        peer.ok().map(|peer| peer.pid() as u32).filter(|&pid| pid != 0)
    }
}

impl Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &socket2::Socket {
        &self.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        open_sockets().remove(&self.0.as_raw_fd());
    }
}
