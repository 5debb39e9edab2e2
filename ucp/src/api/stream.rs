//! The byte stream that each endpoint has in each direction.

use super::operation::{Operation, RawCall};
use super::{Endpoint, Sink, Source};

impl Endpoint {
    /// Appends all of `data` to the stream. A long write ends only once the peer reads it.
    pub fn write<B: Source>(&self, data: B) -> Operation<'_, B> {
        self.reading(RawCall::Write(self.peer), data)
    }

    /// Ends the stream to the peer, whose reads then report zero bytes. Messages still travel, and a later
    /// write takes the stream up again.
    pub fn end_stream(&self) -> Operation<'_> {
        Operation::bare(self.worker(), RawCall::EndStream(self.peer))
    }

    /// Reads whatever bytes there are, once there is one, and reports how many.
    pub fn read<B: Sink>(&self, buffer: B) -> Operation<'_, B, usize> {
        self.filling(RawCall::Read { peer: self.peer, least: 1 }, buffer)
    }

    /// Reads until `buffer` is full, the stream ends or the read is cancelled, and reports how much.
    pub fn read_full<B: Sink>(&self, buffer: B) -> Operation<'_, B, usize> {
        self.filling(RawCall::Read { peer: self.peer, least: usize::MAX }, buffer)
    }
}
