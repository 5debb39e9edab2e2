//! A handle on a peer: making one, ending it, and asking about it.

use std::borrow::Cow;
use std::fmt;
use std::net::SocketAddr;

use ucs::{Error, MemoryKind, Result};

use super::buffer::{Sink, Source};
use super::operation::{Operation, RawCall, Report};
use crate::raw::{EndpointId, Path};
use crate::{Address, Counter, Worker};

/// A handle on another worker, or on this one.
///
/// All endpoints to one worker share one connection and one order of messages. Each has a byte stream of its own
/// with its counterpart: the endpoint that the peer made to this worker after as many others. Clones are one
/// endpoint. Dropping the last cancels its receives, discards its stream's unread bytes, and lets its sends go on.
pub struct Endpoint {
    worker: Worker,
    pub(super) peer: EndpointId,
}

impl Worker {
    /// A new endpoint to the worker at `address`. It connects when it is first used, and the peer need do
    /// nothing for that.
    pub fn endpoint(&self, address: &Address) -> Result<Endpoint> {
        self.enter().endpoint(address).map(|peer| Endpoint::new(self, peer))
    }

    /// As [`Endpoint::flush`], for every peer.
    pub fn flush(&self) -> Operation<'_> {
        Operation::bare(self, RawCall::Flush(None))
    }

    /// As [`Endpoint::fence`], for each peer.
    pub fn fence(&self) {
        self.enter().fence(None);
    }

    /// What this worker has sent, for each transport and protocol that it has used.
    pub fn counters(&self) -> Vec<Counter> {
        self.enter().counters()
    }
}

impl Endpoint {
    /// Takes over one of the request machine's handles.
    pub(super) fn new(worker: &Worker, peer: EndpointId) -> Self {
        Self { worker: worker.clone(), peer }
    }

    /// Gives the handle to the request machine.
    pub(super) fn into_raw(self) -> EndpointId {
        self.another_handle()
    }

    fn another_handle(&self) -> EndpointId {
        // It cannot fail while we hold a handle.
        let _ = self.worker.enter().retain(self.peer);
        self.peer
    }

    #[inline(always)]
    pub(super) fn reading<'a, B: Source>(
        &'a self,
        action: RawCall<'a>,
        data: B,
    ) -> Operation<'a, B> {
        Operation::new(Cow::Borrowed(&self.worker), action, data, B::data)
    }

    #[inline(always)]
    pub(super) fn filling<'a, B: Sink, T: Report>(
        &'a self,
        action: RawCall<'a>,
        buffer: B,
    ) -> Operation<'a, B, T> {
        Operation::new(Cow::Borrowed(&self.worker), action, buffer, B::room)
    }

    /// The worker that it belongs to.
    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    /// The [`source`](crate::Envelope::source) of this peer's messages.
    pub fn id(&self) -> u64 {
        self.worker.enter().name(self.peer)
    }

    /// The socket address of the listener that it was connected to, or of the client that it was accepted from.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.worker.enter().peer_address(self.peer)
    }

    /// Connects, and ends once that has succeeded or failed.
    pub fn connected(&self) -> Operation<'_> {
        Operation::bare(&self.worker, RawCall::Connected(self.peer))
    }

    /// Ends when all that was started before has left, and every put and atomic is done at the peer.
    /// It reports their failures. It does not wait for receives to be posted.
    pub fn flush(&self) -> Operation<'_> {
        Operation::bare(&self.worker, RawCall::Flush(Some(self.peer)))
    }

    /// Orders the puts and atomics started so far before those that follow.
    pub fn fence(&self) {
        self.worker.enter().fence(Some(self.peer));
    }

    /// Flushes and gives up the handle. It fails if that takes longer than `UCR_CLOSE_TIMEOUT`.
    pub fn close(self) -> Operation<'static> {
        Operation::new(Cow::Owned(self.worker.clone()), RawCall::Close(self), (), Source::data)
    }

    /// Gives up the handle. If it has no clone, what is under way on it is cancelled. If no other endpoint leads
    /// to that worker, the connection is broken.
    pub fn abort(self) {
        self.worker.clone().enter().release(self.into_raw(), true);
    }

    /// Why the peer is lost, if it is.
    pub fn failure(&self) -> Option<Error> {
        self.worker.enter().failure(self.peer)
    }

    /// Fails, with the cause, when the peer dies, closes or cannot be reached. It never succeeds.
    pub fn watch(&self) -> Operation<'_> {
        Operation::bare(&self.worker, RawCall::Watch(self.peer))
    }

    /// The way that `size` bytes take from memory of one kind here to memory of another at the peer,
    /// and why they take no other.
    pub fn path(&self, size: usize, from: MemoryKind, to: MemoryKind) -> Result<Path> {
        self.worker.enter().path(self.peer, size, from, to)
    }
}

impl Clone for Endpoint {
    fn clone(&self) -> Self {
        Self::new(&self.worker, self.another_handle())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.worker.enter().release(self.peer, false);
    }
}

/// It names the peer as logs and errors do: by its host, its process and its rank.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = self.worker.enter().label(self.peer);
        f.write_str(&label)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({:016x})", self.id())
    }
}
