//! Flush and fence.
//!
//! A flush is over when everything queued before it has left and every one-sided operation before it
//! is done at its target. It does not wait for a message to be received, which may never happen.

use std::sync::atomic::{Ordering::SeqCst, fence};

use ucs::Result;
use ucs::slab::Key;

use crate::data::Data;
use crate::engine::outbox::{Job, Step};
use crate::engine::peer::{Link, Peer};
use crate::engine::request::{Flags, State};
use crate::engine::{Engine, EndpointId};
use crate::wire::{Kind, header};

impl Peer {
    /// Whether a flush would have to wait.
    fn is_busy(&self) -> bool {
        let is_busy = |link: &Link| {
            link.left < link.held || !link.control.is_empty() || !link.remote_memory.is_confirmed()
        };
        self.link.as_deref().is_some_and(is_busy) || !self.queue.is_empty() || self.one_sided > 0
    }
}

impl Engine {
    /// The result of a flush that has nothing to wait for. A peer that nothing kept has taken the record
    /// of its losses with it, and so has none.
    pub fn flush_at_once(&mut self, id: EndpointId) -> Option<Result<()>> {
        // Stores into mapped memory are done once they have left this processor.
        fence(SeqCst);
        let peer = self.peers.get_mut(id.0)?;
        if peer.failure.is_none() && peer.is_busy() {
            return None;
        }
        let lost = peer.failure.clone().filter(|_| peer.lost_data || !peer.closing.is_empty());
        Some(peer.refusal.take().or(lost).map_or(Ok(()), Err))
    }

    /// Whether a flush of the peer has nothing to wait for. Writes that it would wait for are asked about.
    pub fn is_flushed(&mut self, id: EndpointId) -> bool {
        if self.link(id).is_some_and(|link| link.remote_memory.asked < link.remote_memory.written) {
            self.confirm_writes(id);
        }
        self.peers.get(id.0).is_none_or(|peer| peer.failure.is_some() || !peer.is_busy())
    }

    /// Makes the request `id` a flush of its peer.
    pub fn flush(&mut self, peer: EndpointId, id: Key) {
        self.requests[id].flags |= Flags::FLUSH;
        self.submit(peer, Job::Flush(id));
    }

    /// Makes the request `group` a flush of every peer.
    pub fn flush_all(&mut self, group: Key) {
        fence(SeqCst);
        self.open_group(group);
        for peer in self.unflushed.iter().copied().collect::<Vec<_>>() {
            if let Some(result) = self.flush_at_once(peer) {
                self.unflushed.remove(&peer);
                self.peers[peer.0].unflushed = false;
                result.unwrap_or_else(|error| self.requests[group].fail(error));
            } else {
                let part = self.request_for(peer, Data::empty());
                self.join(group, part);
                self.flush(peer, part);
            }
        }
        self.leave(group, None);
    }

    pub fn run_flush(&mut self, peer: EndpointId, id: Key) -> Step {
        if self.peers[peer.0].one_sided > 0 {
            return Step::Wait;
        }
        if self.link(peer).is_some_and(|link| link.remote_memory.is_confirmed()) {
            self.requests[id].flags |= Flags::LENT;
            self.flush_confirmed(peer, id);
        } else {
            self.ask_to_confirm(peer, id);
        }
        Step::Done
    }

    /// Has the writes to `peer` so far confirmed, and leaves a refusal to the application's next flush.
    pub fn confirm_writes(&mut self, peer: EndpointId) {
        let id = self.request_for(peer, Data::empty());
        self.requests[id].flags |= Flags::FLUSH | Flags::PASSIVE;
        self.ask_to_confirm(peer, id);
    }

    fn ask_to_confirm(&mut self, peer: EndpointId, id: Key) {
        let Some(link) = self.peers[peer.0].link.as_deref_mut() else { return };
        link.remote_memory.asked = link.remote_memory.written;
        let request = &mut self.requests[id];
        (request.state, request.end) = (State::Asked, link.remote_memory.asked as usize);
        self.control(peer, header(Kind::Flush, 0, 0, id.to_bits()), &[]);
    }

    /// The peer has done the writes that the flush `id` asked about.
    pub fn flush_confirmed(&mut self, peer: EndpointId, id: Key) {
        let (count, reports) =
            (self.requests[id].end as u64, !self.requests[id].flags.contains(Flags::PASSIVE));
        self.link(peer).into_iter().for_each(|link| link.remote_memory.confirm(count));
        self.touch(peer);
        let refusal = self.peers[peer.0].refusal.take_if(|_| reports);
        self.finish_with(id, refusal.map_or(Ok(()), Err));
    }

    /// Orders the puts and atomics to `peer` so far before those that follow.
    pub fn fence(&mut self, id: EndpointId) {
        fence(SeqCst);
        let Ok(peer) = self.live(id) else { return };
        if !peer.queue.is_empty() || self.run_fence(id) == Step::Wait {
            self.submit(id, Job::Fence);
        }
    }

    pub fn fence_all(&mut self) {
        fence(SeqCst);
        // A program that flushes its endpoints one by one must not pay here for each that it ever used.
        self.unflushed.retain(|id| {
            let peer = &mut self.peers[id.0];
            peer.unflushed = peer.is_busy() || peer.refusal.is_some() || peer.failure.is_some();
            peer.unflushed
        });
        self.unflushed
            .iter()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|peer| self.fence(peer));
    }

    /// Frames keep their order, so only a transfer beside them or a mapped write could overtake.
    pub fn run_fence(&mut self, peer: EndpointId) -> Step {
        if self.peers[peer.0].one_sided > 0 {
            return Step::Wait;
        }
        // The fence of a signal that has gone with its put has nothing left to hold back.
        if let Some(link) = self.link(peer).filter(|link| !link.remote_memory.signal_carried) {
            link.remote_memory.fenced = link.remote_memory.written;
        }
        Step::Done
    }
}
