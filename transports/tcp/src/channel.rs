//! The channel: when to write and read, and how a connection ends.
//!
//! A failure that is not met by reading is noted and the socket shut down. Reading then goes on to
//! the end of what has arrived, where the noted cause is reported.

use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{io, mem};

use ucs::os::Socket;
use ucs::{Error, OsContext, Result, Span, error};
use uct::{Channel, Frame, Header, Sent};

use crate::input::{Found, Input};
use crate::liveness::Liveness;
use crate::output::Output;
use crate::system;

/// How long the buffers outlast the traffic.
const IDLE: Duration = Duration::from_secs(1);

/// The first thing that went wrong.
struct Failure {
    error: Error,
    /// Whether the network only went silent, so that the peer may live.
    is_silence: bool,
    /// Once it is reported, nothing more is read.
    is_reported: bool,
}

pub struct TcpChannel {
    socket: Socket,
    output: Output,
    /// Whether a frame was sent since the last flush.
    in_burst: bool,
    /// The number of the last frame that was held.
    held: u64,
    /// A frame that waits to share the next one's write.
    deferred: Option<Header>,
    input: Input,
    /// Whether the last read emptied the socket, so that another at once would be in vain.
    drained: bool,
    /// Whether the caller may still be reading a frame in the input's buffer.
    lent: bool,
    /// Whether there was traffic since the last trim.
    active: bool,
    liveness: Liveness,
    failure: Option<Failure>,
    closing: bool,
}

impl TcpChannel {
    pub fn new(socket: Socket, liveness: Liveness) -> Self {
        Self {
            socket,
            output: Output::default(),
            in_burst: false,
            held: 0,
            deferred: None,
            input: Input::new(),
            drained: false,
            lent: false,
            active: false,
            liveness,
            failure: None,
            closing: false,
        }
    }

    /// Returns whether the output takes a frame, and if so puts the deferred one ahead of it.
    #[inline]
    fn make_ready(&mut self) -> bool {
        if self.output.is_stalled() {
            return false;
        }
        if let Some(header) = self.deferred.take() {
            // SAFETY: the output is not stalled, and there is no payload.
            unsafe { self.output.gather(header, &[], Span::EMPTY) };
        }
        true
    }

    /// Decides the fate of the frame just gathered.
    #[inline]
    fn dispatch(&mut self) -> Sent {
        if !mem::replace(&mut self.in_burst, true) || self.output.has_enough() {
            self.write();
        }
        if self.failure.is_some() {
            self.output.discard();
        }
        if self.output.is_empty() {
            return Sent::Left;
        }
        self.held = self.output.gathered();
        Sent::Held(self.held)
    }

    fn write(&mut self) {
        if self.output.is_empty() || self.failure.is_some() {
            return;
        }
        self.active = true;
        if let Err(cause) = self.output.write(&self.socket) {
            self.fail_on(cause);
        }
    }

    /// Reads until there is a frame or piece, or the socket is empty.
    fn read(&mut self) -> Result<Option<Frame>> {
        while !mem::take(&mut self.drained) {
            match self.input.fill(&self.socket).map_err(|cause| self.fail_on(cause))? {
                Found::End => return Err(error!(PeerLost, "the peer closed the TCP connection")),
                Found::Nothing => break,
                found => (self.drained, self.active) = (found == Found::Rest, true),
            }
            if let Some(frame) = self.input.next()? {
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    #[cold]
    fn fail_on(&mut self, cause: io::Error) -> Error {
        let is_silence = system::is_silence(&cause);
        let error = if is_silence {
            error!(
                PeerLost,
                "the peer's host stopped answering over TCP: {cause}; UCR_NETWORK_TIMEOUT sets how long it \
                 may be silent"
            )
        } else if system::is_bad_buffer(&cause) {
            error!(
                Io,
                "the TCP connection broke on a buffer of which a part is not mapped; has it been freed?"
            )
        } else {
            Err::<(), _>(cause).os("use the TCP connection").unwrap_err()
        };
        self.fail(error, is_silence).error.clone()
    }

    /// Breaks the channel, and returns the first cause. Shutting down tells the peer, and is news
    /// on the descriptor.
    #[cold]
    fn fail(&mut self, error: Error, is_silence: bool) -> &mut Failure {
        self.output.discard();
        self.drained = false;
        // It fails only if the connection is gone already.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.failure.get_or_insert(Failure { error, is_silence, is_reported: false })
    }

    fn is_delivered(&mut self) -> io::Result<bool> {
        if self.input.drain(&self.socket)? {
            // The peer is gone, or is closing too and discards its input.
            return Ok(true);
        }
        if system::unacknowledged(&self.socket)? <= usize::from(self.closing) {
            return Ok(true);
        }
        if !mem::replace(&mut self.closing, true) {
            // An acknowledgement is no news on the descriptor, but that of the stream's end is.
            self.socket.shutdown(Shutdown::Write)?;
        }
        Ok(false)
    }
}

impl Channel for TcpChannel {
    unsafe fn send(&mut self, header: Header, prefix: &[u8], payload: Span) -> Sent {
        if !self.make_ready() {
            return Sent::Full;
        }
        // SAFETY: the output is not stalled, and the frame has not left before it is written.
        unsafe { self.output.gather(header, prefix, payload) };
        self.dispatch()
    }

    fn reserve(&mut self, len: usize) -> Option<Span> {
        self.make_ready().then(|| self.output.reserve(len))
    }

    unsafe fn commit(&mut self, header: Header, len: usize) -> Sent {
        // SAFETY: passed on to the caller.
        unsafe { self.output.commit(header, len) };
        self.dispatch()
    }

    /// A write of its own would double a reply's time. Only one frame waits, so that a peer that gets no
    /// replies still hears often enough.
    fn defer(&mut self, header: Header) -> bool {
        let is_free = self.deferred.is_none();
        self.deferred.get_or_insert(header);
        is_free
    }

    fn flush(&mut self) -> u64 {
        self.in_burst = false;
        self.write();
        self.output.written().min(self.held)
    }

    fn reclaim(&mut self) -> bool {
        if self.output.borrows() && !self.output.is_short() {
            self.write();
        }
        self.output.reclaim();
        true
    }

    fn receive(&mut self) -> Result<Option<Frame>> {
        if let Some(failure) = self.failure.as_ref().filter(|it| it.is_reported) {
            return Err(failure.error.clone());
        }
        let received = match self.input.next() {
            Ok(None) => self.read(),
            buffered => buffered,
        };
        self.lent = matches!(received, Ok(Some(_)));
        received.map_err(|error| {
            let failure = self.fail(error, false);
            failure.is_reported = true;
            failure.error.clone()
        })
    }

    unsafe fn land(&mut self, place: Span) {
        // SAFETY: passed on to the caller.
        unsafe { self.input.land(place) }
    }

    fn went_silent(&self) -> bool {
        self.failure.as_ref().is_some_and(|it| it.is_silence)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn notified(&mut self) {
        self.drained = false;
    }

    /// Edges may have been consumed since the last read or write, so both are tried afresh.
    fn arm(&mut self, blocked: bool) -> bool {
        (self.drained, self.lent) = (false, false);
        if blocked {
            let before = self.output.written();
            self.write();
            if self.output.is_empty() || self.output.written() != before {
                return false;
            }
        }
        if self.failure.is_some() || self.input.is_ready() {
            return false;
        }
        // SAFETY: the byte is ours.
        let peeked =
            unsafe { system::read(&self.socket, &[(&mut [0][..]).into()], libc::MSG_PEEK) };
        // The kernel reports an error only once.
        matches!(peeked.map_err(|cause| self.fail_on(cause)), Ok(None))
    }

    fn trim(&mut self, now: Instant) -> Option<Instant> {
        let release = mem::take(&mut self.active).then_some(now + IDLE);
        if release.is_none() {
            self.output.release();
            if !self.lent {
                self.input.release();
            }
        }
        if self.failure.is_some() {
            return release;
        }
        let check = self.liveness.check(&self.socket, now).unwrap_or_else(|cause| {
            self.fail_on(cause);
            None
        });
        release.into_iter().chain(check).min()
    }

    fn close(&mut self) -> Poll<()> {
        // After an error there is nobody to deliver to.
        if self.failure.is_some() || self.is_delivered().unwrap_or(true) {
            return Poll::Ready(());
        }
        Poll::Pending
    }
}
