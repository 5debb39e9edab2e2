//! The byte stream that each endpoint has in each direction, and an adapter for `std::io`.

use std::io;
use std::task::{Context, Poll, ready};

use ucs::{ErrorKind, Result};

use super::operation::{Action, Operation, Report};
use super::{Endpoint, Request, Sink, Source};

/// The longest write that travels without waiting for the reader, as a socket's does.
const WRITE: usize = 8 * 1024;
const READ: usize = 64 * 1024;

impl Endpoint {
    /// Appends all of `data` to the stream. A long write ends only once the peer reads it.
    pub fn write<B: Source>(&self, data: B) -> Operation<'_, B> {
        self.reading(Action::Write(self.peer), data)
    }

    /// Ends the stream to the peer, whose reads then report zero bytes. Messages still travel, and a later
    /// write takes the stream up again.
    pub fn end_stream(&self) -> Operation<'_> {
        Operation::bare(self.worker(), Action::EndStream(self.peer))
    }

    /// Reads whatever bytes there are, once there is one, and reports how many.
    pub fn read<B: Sink>(&self, buffer: B) -> Operation<'_, B, usize> {
        self.filling(Action::Read { peer: self.peer, least: 1 }, buffer)
    }

    /// Reads until `buffer` is full, the stream ends or the read is cancelled, and reports how much.
    pub fn read_full<B: Sink>(&self, buffer: B) -> Operation<'_, B, usize> {
        self.filling(Action::Read { peer: self.peer, least: usize::MAX }, buffer)
    }
}

/// An endpoint's byte stream as `Read` and `Write`, and with the `tokio` feature as `AsyncRead` and
/// `AsyncWrite`. It copies through small buffers; [`Endpoint::write`] and [`Endpoint::read`] do not.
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
        let (reading, incoming, unread, writing, outgoing, ending, has_ended) = Default::default();
        Self { endpoint, reading, incoming, unread, writing, outgoing, ending, has_ended }
    }

    /// Its endpoint.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Takes up to `len` bytes.
    pub(crate) fn take(&mut self, len: usize, mut waiting: Waiting) -> Poll<io::Result<&[u8]>> {
        if self.unread.is_empty() && len > 0 {
            self.reading.get_or_insert_with(|| {
                self.unread = 0..0;
                self.incoming.resize(READ, 0);
                self.endpoint.read(std::mem::take(&mut self.incoming)).start()
            });
            (self.incoming, self.unread) = match ready!(waiting.finish(&mut self.reading)) {
                Ok(read) => read.map(|(bytes, len)| (bytes, 0..len)).unwrap_or_default(),
                Err(error) if error.kind() == ErrorKind::Closed => Default::default(),
                Err(error) => return Poll::Ready(Err(error.into())),
            };
        }
        let taken = &self.incoming[self.unread.clone()][..len.min(self.unread.len())];
        self.unread.start += taken.len();
        Poll::Ready(Ok(taken))
    }

    /// Starts to write some of `bytes`, once the write before has ended.
    pub(crate) fn give(&mut self, bytes: &[u8], waiting: Waiting) -> Poll<io::Result<usize>> {
        ready!(self.drain(waiting))?;
        if self.has_ended {
            return Poll::Ready(Err(io::Error::new(
                io::ErrorKind::BrokenPipe,
                "the stream has ended",
            )));
        }
        let len = bytes.len().min(WRITE);
        bytes[..len].clone_into(&mut self.outgoing);
        self.writing = Some(self.endpoint.write(std::mem::take(&mut self.outgoing)).start());
        Poll::Ready(Ok(len))
    }

    /// Waits for what was written, which then needs no further call to arrive.
    pub(crate) fn drain(&mut self, mut waiting: Waiting) -> Poll<io::Result<()>> {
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

fn blocked<T>(poll: Poll<T>) -> T {
    let Poll::Ready(result) = poll else { unreachable!("a thread waits until it is ready") };
    result
}

impl io::Read for ByteStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        blocked(self.take(buffer.len(), Waiting::Thread))?.read(buffer)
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
