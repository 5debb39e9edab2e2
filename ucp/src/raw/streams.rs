//! The byte stream between an endpoint and its counterpart.

use std::mem::MaybeUninit;

use ucs::slab::Key;
use ucs::{Result, Span};
use uct::Sent;

use super::messages::send_at_once;
use super::{Completion, Data, EndpointId, Entered, Started};
use crate::data::{Buffer, Devices, Run};
use crate::endpoint::{Feed, Stream};
use crate::request::Flags;
use crate::select::INLINE;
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

fn begin_read(engine: &mut Engine, (peer, id): (EndpointId, Key), least: usize, unit: usize) {
    let read = with_stream(engine, peer, |stream, feed| {
        feed.requests.bind(id, peer.connection(), Some(peer.number()));
        stream.read(feed, id, least, unit);
    });
    read.unwrap_or_else(|closed| engine.parts.requests.end(id, Err(closed)));
}

/// Sends the front of `run` with no request, and returns how much and whether it has left, if it can.
fn write_at_once(engine: &mut Engine, peer: EndpointId, run: Run) -> Option<(usize, bool)> {
    let connection = engine.connections.get(peer.connection())?;
    let link = connection.link()?;
    let len = link.eager_part(run.len());
    (len >= run.len().min(INLINE) && link.reclaim()).then(|| link.wake())?;
    if !link.is_open_for(Class::Stream, &[], len) {
        connection.settle(&mut engine.parts);
    }
    let to = (Some(&mut *connection), &mut engine.parts.reactor);
    let sent = send_at_once(to, (Class::Stream, peer.address(), &[]), run.take(len));
    let link = connection.link().filter(|_| sent != Sent::Full)?;
    if sent == Sent::Left {
        return Some((len, true));
    }
    link.reclaim();
    connection.settle(&mut engine.parts);
    Some((len, false))
}

impl Entered<'_> {
    /// Appends as much of `bytes` to the stream as needs no request, as a socket's write does. Returns how much, and
    /// whether that has left: if not, it has once a later write completes.
    pub(crate) fn write_stream_now(&self, peer: EndpointId, bytes: &[u8]) -> Option<(usize, bool)> {
        let engine = &mut *self.progressing();
        // SAFETY: the channel has let go of the bytes when this returns.
        let run = unsafe { Buffer::new(Data::host(bytes.into()), &Devices::default()) }.plain()?;
        // Credit or room may have come.
        write_at_once(engine, peer, run)
            .or_else(|| engine.progress().then(|| write_at_once(engine, peer, run))?)
    }

    /// Reads what has come from `peer` or comes in one round, as a socket's read does, and returns how much.
    pub(crate) fn read_stream_now(&self, peer: EndpointId, room: &mut [MaybeUninit<u8>]) -> usize {
        let engine = &mut *self.progressing();
        let data = Data::host(Span::new(room.as_mut_ptr(), room.len()));
        // SAFETY: only the processor writes such a receive, and it has ended when this returns.
        let buffer = unsafe { Buffer::new(data, &Devices::default()) };
        let started = engine.start(
            buffer,
            || None,
            |engine, id| {
                engine.parts.requests[id].mark(Flags::BRIEF);
                begin_read(engine, (peer, id), usize::MAX, 1);
                if !engine.parts.requests[id].is_over() {
                    engine.progress();
                    engine.cancel(id);
                }
            },
        );
        let Started::Done(outcome) = started else { unreachable!("a read can be cancelled") };
        outcome.len
    }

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
            begin_read(engine, (peer, id), least, unit.max(1))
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
