//! For a caller that wants an operation to be over when its call returns, or not to happen.
//!
//! It asks here first, starts the operation as usual with no completion, and
//! [withdraws](Entered::withdraw) one that is pending all the same. A question that is answered with no
//! sets going what was missing, such as a connection, credit or a mapping, so a caller may progress the
//! worker and ask again.

use ucs::Result;

use super::streams::with_stream;
use super::{Data, EndpointId, Entered, Match, RemoteKey, RequestId};
use crate::data::Buffer;
use crate::link::Need;
use crate::request::State;
use crate::select::INLINE;
use crate::wire::Class;

impl Entered<'_> {
    /// Whether `data` can be read or written without waiting for a device.
    pub fn is_at_hand(&self, data: &mut Data) -> Result<bool> {
        data.is_at_hand(self.inspect().parts.resources.devices())
    }

    /// The channel may keep a frame's payload for a while, so it gets a copy.
    ///
    /// # Safety
    /// `data` is readable.
    unsafe fn copy_for_eager(
        &self,
        peer: EndpointId,
        (class, prefix): (Class, &[u8]),
        mut data: Data,
    ) -> Result<Option<Data>> {
        self.inspect().live(peer)?;
        if !self.is_at_hand(&mut data)? || data.len() > INLINE {
            return Ok(None);
        }
        let (mut engine, len) = (self.engine(), data.len());
        engine.on(peer.connection(), |connection, parts| {
            connection.connect(parts);
            if let Some(link) = connection.link().filter(|link| link.is_eager(prefix, len)) {
                link.wake();
                let need = Need { may_grow: true, ..Need::of(class, prefix.len() + len) };
                link.with_flow(|flow, _| flow.credit_for(need));
            }
        });
        let is_ready =
            engine.live(peer).is_ok_and(|connection| connection.is_ready_for(class, prefix, len));
        Ok(is_ready.then(|| {
            // SAFETY: the caller says that the data is readable, and it is copied here.
            unsafe { Buffer::new(data, engine.parts.resources.devices()) }.copy().into_data()
        }))
    }

    /// What to send in place of `data`, if a message with this `header` need not wait for its receiver.
    ///
    /// # Safety
    /// `data` is readable.
    pub unsafe fn ready_to_send(
        &self,
        peer: EndpointId,
        header: &[u8],
        data: Data,
    ) -> Result<Option<Data>> {
        // No class of message takes more credit than an active one.
        // SAFETY: passed on to the caller.
        unsafe { self.copy_for_eager(peer, (Class::Active, header), data) }
    }

    /// What to put in place of `data`, if the put need not wait for its target.
    ///
    /// # Safety
    /// `data` is readable.
    pub unsafe fn ready_to_put(
        &self,
        peer: EndpointId,
        key: &RemoteKey,
        mut data: Data,
    ) -> Result<Option<Data>> {
        if self.is_mapped(peer, key, &mut data)? {
            return Ok(Some(data));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.copy_for_eager(peer, (Class::Put, &[]), data) }
    }

    /// Whether loads and stores can move bytes between `data` and the key's memory.
    pub fn is_mapped(&self, peer: EndpointId, key: &RemoteKey, data: &mut Data) -> Result<bool> {
        if self.inspect().live(peer)?.has_queued() {
            return Ok(false);
        }
        _ = self.map(peer, key, || None);
        Ok(key.mapping().is_some() && self.is_at_hand(data)? && !data.is_packed())
    }

    /// Whether a tagged receive would match a message whose data has arrived.
    pub fn has_arrived(&self, wanted: Match) -> bool {
        let engine = &mut *self.inspect();
        let selector = wanted.selector(engine);
        engine.parts.tags.peek(selector).is_some_and(|(_, message)| message.bytes().is_some())
    }

    /// Whether a read of `least` bytes from the stream need not wait.
    pub fn stream_holds(&self, peer: EndpointId, least: usize) -> bool {
        with_stream(&mut self.engine(), peer, |stream, feed| stream.holds(feed, least))
            .unwrap_or(true)
    }

    /// Whether a flush of `peer`, or of all peers, need not wait.
    pub fn is_flushed(&self, peer: Option<EndpointId>) -> bool {
        let mut engine = self.engine();
        let mut keys = peer.map_or_else(
            || engine.parts.unflushed.iter().copied().collect(),
            |it| vec![it.connection()],
        );
        keys.retain(|&key| {
            engine.on(key, |connection, parts| connection.is_flushed(parts)) == Some(false)
        });
        keys.is_empty()
    }

    /// Cancels a request to `peer` if it has not begun, and returns whether it did. One that has is only leaving,
    /// and is hastened.
    pub fn withdraw(&self, peer: EndpointId, id: RequestId) -> bool {
        let mut engine = self.engine();
        let requests = &mut engine.parts.requests;
        let is_queued = requests.find(id).is_some_and(|id| requests[id].state() == State::Queued);
        if !is_queued {
            engine.on(peer.connection(), |connection, parts| connection.pump(parts));
        }
        // A batch waits for that pump, and may then still wait for the operations before it.
        let waits = is_queued || engine.parts.requests.queued_batch(id).is_some();
        drop(engine);
        if waits {
            self.cancel(id);
        }
        waits
    }
}
