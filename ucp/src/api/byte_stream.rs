//! An endpoint's stream as `std::io`'s traits.
//!
//! Those lend their buffers only for a call. So a call first does what it can at once, straight between that buffer
//! and the channel. Only one that has to wait starts a request, with a small buffer of its own.

use std::io;
use std::mem::MaybeUninit;
use std::task::{Context, Poll, ready};

use ucs::{ErrorKind, Result};

use super::operation::Report;
use super::{Endpoint, Request};
use crate::raw::Entered;

/// The buffer of a request. So long a write travels without waiting for the reader, as a socket's does.
const BUFFER: usize = 8 * 1024;

/// An endpoint's byte stream as `Read` and `Write`, and with the `tokio` feature as `AsyncRead` and
/// `AsyncWrite`. A write has left only after a flush, or a moment later.
///
/// Dropping it ends the stream. The peer reads that as the end of a file, and a death as an error.
#[derive(Debug)]
pub struct ByteStream {
    endpoint: Endpoint,
    reading: Option<Request<Vec<u8>, usize>>,
    incoming: Vec<u8>,
    unread: std::ops::Range<usize>,
    writing: Option<Request<Vec<u8>>>,
    outgoing: Vec<u8>,
    /// Whether the channel may hold a write that no request stands for.
    is_unflushed: bool,
    /// An empty write behind those, or the stream's end.
    ending: Option<Request>,
    has_ended: bool,
}

/// How a call waits for a request: by blocking, or as a task.
pub enum Waiting<'a, 'b> {
    Thread,
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Task(&'a mut Context<'b>),
}

impl Waiting<'_, '_> {
    /// Makes a call that may leave work or completions behind, which a task's driver sees to.
    fn at_once<T>(
        &mut self,
        endpoint: &Endpoint,
        call: impl FnOnce(&Entered) -> Option<T>,
    ) -> Poll<Option<T>> {
        #[cfg(feature = "tokio")]
        if let Self::Task(task) = self {
            return endpoint.worker().poll_at_once(task, call);
        }
        Poll::Ready(call(&endpoint.worker().enter()))
    }

    /// The result of the request in `place`, if there is one.
    fn finish<B: Send, T: Report>(
        &mut self,
        place: &mut Option<Request<B, T>>,
    ) -> Poll<Result<Option<T::With<B>>>> {
        #[cfg(feature = "tokio")]
        if let (Self::Task(task), Some(request)) = (self, place.as_mut()) {
            ready!(request.poll_settled(task));
        }
        Poll::Ready(Ok(place.take().map(Request::wait).transpose()?))
    }
}

impl ByteStream {
    /// Reads and writes the stream of `endpoint`.
    pub fn new(endpoint: Endpoint) -> Self {
        let (reading, incoming, unread, writing, outgoing, is_unflushed, ending, has_ended) =
            Default::default();
        Self {
            endpoint,
            reading,
            incoming,
            unread,
            writing,
            outgoing,
            is_unflushed,
            ending,
            has_ended,
        }
    }

    /// Its endpoint.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Fills the front of `room`, with nothing but bytes, and returns how much.
    pub(crate) fn take(
        &mut self,
        room: &mut [MaybeUninit<u8>],
        mut waiting: Waiting,
    ) -> Poll<io::Result<usize>> {
        if self.unread.is_empty() && self.reading.is_none() && !room.is_empty() {
            // Short reads are served from the buffer, as a call of the worker would be most of their cost.
            let (peer, is_short) = (self.endpoint.peer, room.len() < BUFFER);
            self.incoming.resize(if is_short { BUFFER } else { self.incoming.len() }, 0);
            let into = if is_short { writable(&mut self.incoming) } else { &mut *room };
            let read = |entered: &Entered| {
                Some(entered.read_stream_now(peer, into)).filter(|&len| len > 0)
            };
            match ready!(waiting.at_once(&self.endpoint, read)) {
                Some(len) if is_short => self.unread = 0..len,
                Some(len) => return Poll::Ready(Ok(len)),
                None => {
                    self.unread = 0..0;
                    self.incoming.resize(BUFFER, 0);
                    self.reading =
                        Some(self.endpoint.read(std::mem::take(&mut self.incoming)).start());
                }
            }
        }
        if self.reading.is_some() && !room.is_empty() {
            (self.incoming, self.unread) = match ready!(waiting.finish(&mut self.reading)) {
                Ok(read) => read.map(|(bytes, len)| (bytes, 0..len)).unwrap_or_default(),
                Err(error) if error.kind() == ErrorKind::Closed => Default::default(),
                Err(error) => return Poll::Ready(Err(error.into())),
            };
        }
        let len = room.len().min(self.unread.len());
        room[..len].write_copy_of_slice(&self.incoming[self.unread.clone()][..len]);
        self.unread.start += len;
        Poll::Ready(Ok(len))
    }

    /// Starts to write some of `bytes`, once the write before has ended.
    pub(crate) fn give(&mut self, bytes: &[u8], mut waiting: Waiting) -> Poll<io::Result<usize>> {
        ready!(self.await_requests(&mut waiting))?;
        if self.has_ended {
            return Poll::Ready(Err(io::Error::new(
                io::ErrorKind::BrokenPipe,
                "the stream has ended",
            )));
        }
        let write = |entered: &Entered| entered.write_stream_now(self.endpoint.peer, bytes);
        if let Some((len, has_left)) = ready!(waiting.at_once(&self.endpoint, write)) {
            self.is_unflushed = !has_left;
            return Poll::Ready(Ok(len));
        }
        let len = bytes.len().min(BUFFER);
        bytes[..len].clone_into(&mut self.outgoing);
        self.writing = Some(self.endpoint.write(std::mem::take(&mut self.outgoing)).start());
        Poll::Ready(Ok(len))
    }

    /// Waits for what was written, which then needs no further call to arrive.
    pub(crate) fn drain(&mut self, mut waiting: Waiting) -> Poll<io::Result<()>> {
        ready!(self.await_requests(&mut waiting))?;
        if std::mem::take(&mut self.is_unflushed) && !self.has_ended {
            self.ending = Some(self.endpoint.write(()).start());
        }
        self.await_requests(&mut waiting)
    }

    fn await_requests(&mut self, waiting: &mut Waiting) -> Poll<io::Result<()>> {
        if let Some(bytes) = ready!(waiting.finish(&mut self.writing))? {
            self.outgoing = bytes;
        }
        waiting.finish(&mut self.ending).map_ok(drop).map_err(Into::into)
    }

    pub(crate) fn end(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.ending = Some(self.endpoint.end_stream().start());
        }
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        self.end();
    }
}

/// Bytes as room, into which nothing but bytes is written.
fn writable(bytes: &mut [u8]) -> &mut [MaybeUninit<u8>] {
    // SAFETY: the layouts are the same, and this module's reads leave no byte uninitialised.
    unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) }
}

fn blocked<T>(poll: Poll<T>) -> T {
    let Poll::Ready(result) = poll else { unreachable!("a thread waits until it is ready") };
    result
}

impl io::Read for ByteStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        blocked(self.take(writable(buffer), Waiting::Thread))
    }
}

impl io::Write for ByteStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        blocked(self.give(bytes, Waiting::Thread))
    }

    fn flush(&mut self) -> io::Result<()> {
        blocked(self.drain(Waiting::Thread))
    }
}
