//! Non-blocking stream sockets that never raise SIGPIPE and that a forked child does not keep open.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, recvmsg, sendmsg};
use socket2::{Domain, SockAddr, Type};

use super::fork::Unshared;

/// A Unix or TCP stream socket. Options and addresses are reached through [`socket2::Socket`].
#[derive(Debug)]
pub struct Socket(Unshared<socket2::Socket>);

impl Socket {
    /// An unconnected socket.
    pub fn new(domain: Domain) -> io::Result<Self> {
        Unshared::new(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None)).map(Self)
    }

    /// The next connection waiting on a listening socket.
    pub fn accept(&self) -> io::Result<(Self, SockAddr)> {
        let mut from = None;
        let socket = Unshared::new(|| {
            let accepted = self.0.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
            accepted.map(|(socket, address)| (socket, from = Some(address)).0)
        })?;
        Ok((Self(socket), from.expect("it was accepted")))
    }

    /// Starts to connect to `address`. The socket becomes writable, or fails, later.
    pub fn dial(address: &SockAddr) -> io::Result<Self> {
        Self::new(address.domain())?.call(address)
    }

    /// A socket with the local `address`, which one that was closed just now may have had.
    pub fn bound(address: &SockAddr) -> io::Result<Self> {
        let socket = Self::new(address.domain())?;
        socket.set_reuse_address(true)?;
        socket.bind(address).map(|()| socket)
    }

    /// As [`Socket::dial`], for a socket that is made already.
    pub fn call(self, address: &SockAddr) -> io::Result<Self> {
        match self.0.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(self),
        }
    }

    /// Writes what fits. On a Unix socket, `attached` travels with the first byte.
    pub fn write(&self, bytes: &[u8], attached: Option<BorrowedFd<'_>>) -> io::Result<usize> {
        let attached = attached.map(|fd| [fd.as_raw_fd()]);
        let rights = attached.as_ref().map(|fds| ControlMessage::ScmRights(fds));
        let (bytes, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
        Ok(sendmsg::<()>(self.0.as_raw_fd(), &bytes, rights.as_slice(), flags, None)?)
    }

    /// Reads what has arrived. The kernel drops any descriptor that is attached. Zero is the end.
    pub fn read_bytes(&self, bytes: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut &*self.0, bytes)
    }

    /// Reads what has arrived, and adds any attached descriptor to `attached`, or `None` if this process
    /// had no number left for it. Zero is the end.
    pub fn read(
        &self,
        bytes: &mut [u8],
        attached: &mut impl Extend<Option<OwnedFd>>,
    ) -> io::Result<usize> {
        // With room for the most that a message can carry, only a want of numbers cuts it short.
        let mut control = nix::cmsg_space!([RawFd; 253]);
        let (mut bytes, flags) = ([IoSliceMut::new(bytes)], MsgFlags::MSG_CMSG_CLOEXEC);
        let message = recvmsg::<()>(self.0.as_raw_fd(), &mut bytes, Some(&mut control), flags)?;
        attached.extend(message.flags.contains(MsgFlags::MSG_CTRUNC).then_some(None));
        for part in message.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(fds) = part {
                // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
                attached
                    .extend(fds.into_iter().map(|fd| Some(unsafe { OwnedFd::from_raw_fd(fd) })));
            }
        }
        Ok(message.bytes)
    }

    /// The process at the other end of a Unix socket, if it has a number in this PID namespace.
    pub fn peer_process(&self) -> Option<u32> {
        let peer = nix::sys::socket::getsockopt(self, nix::sys::socket::sockopt::PeerCredentials);
        peer.ok().map(|peer| peer.pid() as u32).filter(|&pid| pid != 0)
    }

    /// The user at the other end of a Unix socket, as the kernel knows it.
    pub fn peer_user(&self) -> Option<u32> {
        let peer = nix::sys::socket::getsockopt(self, nix::sys::socket::sockopt::PeerCredentials);
        // All the users that a user namespace does not map are shown there as one.
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let stand_in = read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534);
        let maps_all =
            || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
        peer.ok().map(|peer| peer.uid()).filter(|&user| user != stand_in || maps_all())
    }
}

/// Finds out whether the kernel passes descriptors now. It refuses while more than `ulimit -n` are on their way between
/// all of a user's processes.
pub struct PassingProbe(std::os::unix::net::UnixDatagram);

impl PassingProbe {
    /// It holds one descriptor.
    pub fn new() -> io::Result<Self> {
        std::os::unix::net::UnixDatagram::unbound().map(Self)
    }

    /// Whether `descriptor` would be refused. It goes nowhere: the kernel counts before it finds that `/` is no socket.
    pub fn would_refuse(&self, descriptor: BorrowedFd<'_>) -> bool {
        let (descriptors, nowhere) = ([descriptor.as_raw_fd()], UnixAddr::new("/").ok());
        let rights = [ControlMessage::ScmRights(&descriptors)];
        let sent =
            sendmsg(self.0.as_raw_fd(), &[], &rights, MsgFlags::MSG_DONTWAIT, nowhere.as_ref());
        sent == Err(nix::Error::ETOOMANYREFS)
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
