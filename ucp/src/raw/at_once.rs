//! For a caller that wants an operation to be over when its call returns, or not to happen.
//!
//! It asks here first, starts the operation as usual with no completion, and
//! [withdraws](Entered::withdraw) one that is pending all the same. A question that is answered with no
//! sets going what was missing, such as a connection, credit or a mapping, so a caller may progress the
//! worker and ask again.

use std::task::Poll;

use ucs::{MemoryKind, Result};

use super::{Data, Entered, Match, PeerId, RemoteKey, RequestId};
use crate::engine::request::State;
use crate::engine::{Engine, Event};
use crate::proto::eager::INLINE;
use crate::wire::Class;

impl Engine {
    fn is_at_hand(&self, data: &mut Data) -> Result<bool> {
        data.resolve(self.device.as_ref());
        match data.ready() {
            Poll::Ready(ready) => ready.map(|()| data.kind() == MemoryKind::Host),
            Poll::Pending => Ok(false),
        }
    }

    /// The channel may keep a frame's payload for a while, so it gets a copy.
    ///
    /// # Safety
    /// `data` is readable.
    unsafe fn copy_for_eager(
        &mut self,
        peer: PeerId,
        (class, prefix): (Class, &[u8]),
        mut data: Data,
    ) -> Result<Option<Data>> {
        self.live(peer)?;
        let is_ready = self.is_at_hand(&mut data)?
            && data.len() <= INLINE
            && self.is_ready_for_eager(peer, class, prefix, data.extent());
        // SAFETY: the caller says that the data is readable, and it is ready host memory.
        Ok(is_ready.then(|| unsafe { data.copy() }))
    }
}

impl Entered<'_> {
    /// Whether `data` can be read or written without waiting for a device.
    pub fn is_at_hand(&self, data: &mut Data) -> Result<bool> {
        self.inspect().is_at_hand(data)
    }

    /// What to send in place of `data`, if a message with this `header` need not wait for its receiver.
    ///
    /// # Safety
    /// `data` is readable.
    pub unsafe fn ready_to_send(
        &self,
        peer: PeerId,
        header: &[u8],
        data: Data,
    ) -> Result<Option<Data>> {
        // SAFETY: passed on to the caller.
        unsafe { self.engine().copy_for_eager(peer, (Class::Tag, header), data) }
    }

    /// What to put in place of `data`, if the put need not wait for its target.
    ///
    /// # Safety
    /// `data` is readable.
    pub unsafe fn ready_to_put(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        mut data: Data,
    ) -> Result<Option<Data>> {
        if self.is_mapped(peer, key, &mut data)? {
            return Ok(Some(data));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.engine().copy_for_eager(peer, (Class::Put, &[]), data) }
    }

    /// Whether loads and stores can move bytes between `data` and the key's memory.
    pub fn is_mapped(&self, peer: PeerId, key: &RemoteKey, data: &mut Data) -> Result<bool> {
        if !self.engine().live(peer)?.queue.is_empty() {
            return Ok(false);
        }
        _ = self.map(peer, key, || None);
        Ok(key.mapping().is_some() && self.is_at_hand(data)? && !data.is_packed())
    }

    /// Whether a tagged receive would match a message whose data has arrived.
    pub fn has_arrived(&self, wanted: Match) -> bool {
        let mut engine = self.inspect();
        let selector = engine.selector(wanted.tag, wanted.mask, wanted.peer);
        engine.unexpected.peek(selector).is_some_and(|(_, message)| message.is_here())
    }

    /// Whether a read of `least` bytes from the stream need not wait.
    pub fn stream_holds(&self, peer: PeerId, least: usize) -> bool {
        self.engine().stream_holds(peer, least)
    }

    /// Whether a flush of `peer`, or of all peers, need not wait.
    pub fn is_flushed(&self, peer: Option<PeerId>) -> bool {
        let mut engine = self.engine();
        let mut peers =
            peer.map_or_else(|| engine.unflushed.iter().copied().collect(), |it| vec![it]);
        peers.retain(|&peer| !engine.is_flushed(peer));
        peers.is_empty()
    }

    /// Whether an operation is over whose completion has yet to run.
    pub fn has_completions_due(&self) -> bool {
        self.inspect().due.iter().any(|event| matches!(event, Event::Completed(_)))
    }

    /// Cancels a request to `peer` if it has not begun, and returns whether it did. One that has is only leaving,
    /// and is hastened.
    pub fn withdraw(&self, peer: PeerId, id: RequestId) -> bool {
        let mut engine = self.engine();
        let open = engine.open_request(id);
        let queued = open.filter(|&id| matches!(engine.requests[id].state, State::Queued));
        match queued {
            Some(id) => engine.cancel(id),
            None => _ = engine.pump(peer),
        }
        queued.is_some()
    }
}
