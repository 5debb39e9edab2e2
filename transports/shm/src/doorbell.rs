//! The Unix socket beside a pair of rings. Its bytes mean only "look again", or say what the descriptor is
//! that comes with one. Its hang-up is the peer's death notice.

use std::collections::VecDeque;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ucs::os::Socket;
use ucs::{Error, OsContext, Result, error, log};

use crate::ring::Wake;

/// The most descriptors that may wait to be taken: more than a socket of the usual size holds.
const MAX_DESCRIPTORS: usize = 512;
/// The most that may wait to be passed: more than a sound peer asks for, and fewer than a socket holds.
const MAX_UNPASSED: usize = 128;
/// How long the kernel refuses a descriptor before the user is told.
const WARNING: Duration = Duration::from_secs(60);

/// What a descriptor is for.
#[derive(Clone, Copy)]
pub(crate) enum Passed {
    ForCaller,
    Rings,
}

pub(crate) struct Doorbell {
    socket: Socket,
    /// Those that have come. One for which the process had no number is `None`.
    rings: Option<Option<OwnedFd>>,
    descriptors: VecDeque<Option<OwnedFd>>,
    /// The kernel refuses descriptors while more than `ulimit -n` are on their way between all of a
    /// user's processes, as when a large job connects, or while the socket is full. These wait for that to pass.
    unpassed: VecDeque<(OwnedFd, Passed)>,
    refused_since: Option<Instant>,
    at_each_step: bool,
}

fn too_many_in_flight() -> Error {
    error!(
        OutOfResources,
        "too many descriptors are on their way between processes; raise `ulimit -n`"
    )
}

fn or_out_of_descriptors(descriptor: Option<OwnedFd>) -> Result<OwnedFd> {
    let lost = || std::io::Error::from_raw_os_error(libc::EMFILE);
    descriptor.ok_or_else(lost).os("take a peer's descriptor")
}

impl Doorbell {
    pub(crate) fn new(socket: Socket, at_each_step: bool) -> Self {
        Self {
            socket,
            rings: None,
            descriptors: VecDeque::new(),
            unpassed: VecDeque::new(),
            refused_since: None,
            at_each_step,
        }
    }

    /// Passes a descriptor, or keeps it for [`Doorbell::catch_up`].
    pub(crate) fn pass(&mut self, descriptor: BorrowedFd<'_>, what: Passed) -> Result<()> {
        if self.unpassed.len() == MAX_UNPASSED {
            return Err(too_many_in_flight());
        }
        if self.is_behind() || !self.try_to_pass(descriptor, what)? {
            self.unpassed
                .push_back((descriptor.try_clone_to_owned().os("keep a descriptor")?, what));
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn is_behind(&self) -> bool {
        !self.unpassed.is_empty()
    }

    /// Passes the descriptors that were kept, and returns whether all have gone.
    #[cold]
    pub(crate) fn catch_up(&mut self) -> Result<bool> {
        while let Some((oldest, what)) = self.unpassed.front() {
            if !self.try_to_pass(oldest.as_fd(), *what)? {
                if self.refused_since.get_or_insert_with(Instant::now).elapsed() > WARNING {
                    self.refused_since = None;
                    log!(Warn, "sends wait, as {}", too_many_in_flight());
                }
                // The processes that must take theirs may be waiting for this processor.
                std::thread::yield_now();
                return Ok(false);
            }
            (_, self.refused_since) = (self.unpassed.pop_front(), None);
        }
        Ok(true)
    }

    /// A peer that has gone is no error here: its frames may still be unread.
    fn try_to_pass(&self, descriptor: BorrowedFd<'_>, what: Passed) -> Result<bool> {
        let Err(cause) = self.socket.write(&[what as u8], Some(descriptor)) else {
            return Ok(true);
        };
        match cause.kind() {
            BrokenPipe | ConnectionReset => Ok(true),
            WouldBlock => Ok(false),
            _ if cause.raw_os_error() == Some(libc::ETOOMANYREFS) => Ok(false),
            _ => Err(cause).os("pass a descriptor"),
        }
    }

    /// The oldest descriptor that [`Doorbell::drain`] has found, or why it was lost.
    pub(crate) fn take(&mut self) -> Option<Result<OwnedFd>> {
        self.descriptors.pop_front().map(or_out_of_descriptors)
    }

    /// As [`Doorbell::take`], for a file of rings.
    pub(crate) fn take_rings(&mut self) -> Option<Result<OwnedFd>> {
        self.rings.take().map(or_out_of_descriptors)
    }

    /// Reads all that has arrived. A hang-up is `PeerLost`.
    pub(crate) fn drain(&mut self) -> Result<()> {
        // A read ends at each descriptor, and a sound peer rings only when it was asked to.
        for _ in 0..2 * MAX_DESCRIPTORS {
            let mut bytes = [0; 256];
            match self.socket.read(&mut bytes, &mut self.descriptors) {
                Ok(0) => return Err(error!(PeerLost, "the peer closed its end, or died")),
                Ok(_) if self.descriptors.len() > MAX_DESCRIPTORS => break,
                Ok(len) if bytes[len - 1] == Passed::Rings as u8 => {
                    self.rings = self.descriptors.pop_back();
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == WouldBlock => return Ok(()),
                // A reset only says that the peer left input unread. The end of its output follows.
                Err(cause) if matches!(cause.kind(), ConnectionReset | Interrupted) => {}
                Err(cause) => return Err(cause).os("read from the peer's socket"),
            }
        }
        Err(error!(
            Protocol,
            "the peer floods its socket, on which at most {MAX_DESCRIPTORS} descriptors may wait"
        ))
    }

    /// Tells the peer that this end has given up.
    pub(crate) fn hang_up(&self) {
        // It fails only if the peer has hung up first.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Wake for Doorbell {
    #[cold]
    #[inline(never)]
    fn wake(&self) {
        // A full socket has news already, and `drain` reports a broken one.
        let _ = self.socket.write(&[0], None);
    }

    #[inline(always)]
    fn at_each_step(&self) -> bool {
        self.at_each_step
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
