//! The byte stream between an endpoint and its counterpart.

use ucs::Result;

use super::{Completion, Data, EndpointId, Entered, Started};
use crate::data::Buffer;
use crate::endpoint::{Feed, Stream};
use crate::wire::Class;
use crate::worker::Engine;

/// Works on the stream from `peer`, and connects. It fails only if the connection has gone.
pub(super) fn with_stream<T>(
    engine: &mut Engine,
    peer: EndpointId,
    work: impl FnOnce(&mut Stream, &mut Feed) -> T,
) -> Result<T> {
    let result = engine.on(peer.connection(), |connection, parts| {
        connection.connect(parts);
        connection.with_stream(peer, parts, work)
    });
    result.ok_or_else(|| engine.closed())
}

impl Entered<'_> {
    /// Appends to the byte stream to `peer`. A long send completes once the peer reads it.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn write_stream(
        &self,
        peer: EndpointId,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: passed on to the caller.
        unsafe {
            self.send_message(peer, (Class::Stream, peer.address(), &[], true), data, completion)
        }
    }

    /// Ends the byte stream to `peer`. Once it has read what came before, its reads succeed with no bytes.
    pub fn end_stream(
        &self,
        peer: EndpointId,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        _ = self.engine().live(peer).map(|it| it.endpoints().stream(peer.number()).note_own_end());
        // SAFETY: there is no buffer.
        unsafe {
            self.send_message(
                peer,
                (Class::Stream, peer.address() | 1, &[], true),
                Data::empty(),
                completion,
            )
        }
    }

    /// Reads at least `least` bytes from the stream, and at least one, in multiples of `unit`. What
    /// arrived before the peer was lost can still be read. A read that is cancelled, or meets the end,
    /// after taking some bytes succeeds with those.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn read_stream(
        &self,
        peer: EndpointId,
        data: Data,
        least: usize,
        unit: usize,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        // SAFETY: passed on to the caller.
        let buffer = unsafe { Buffer::new(data, engine.parts.resources.devices()) };
        engine.start(buffer, completion, |engine, id| {
            let read = with_stream(engine, peer, |stream, feed| {
                feed.requests.bind(id, peer.connection(), Some(peer.number()));
                stream.read(feed, id, least, unit.max(1));
            });
            read.unwrap_or_else(|closed| engine.parts.requests.end(id, Err(closed)));
        })
    }

    /// The next bytes of the stream, if some have arrived and no read waits for them. After `None`, more
    /// can only come once [`Entered::arrivals`] has changed or the peer has failed.
    pub fn take_from_stream(&self, peer: EndpointId) -> Result<Option<Vec<u8>>> {
        with_stream(&mut self.engine(), peer, Stream::take)?
    }

    /// Whether the stream from `peer` has bytes that no read waits for, or has ended.
    pub fn is_readable(&self, peer: EndpointId) -> bool {
        let mut engine = self.inspect();
        let stream = engine
            .connections
            .get(peer.connection())
            .and_then(|it| it.endpoints().find_stream(peer.number()));
        stream.is_some_and(|stream| stream.is_unclaimed())
    }
}
