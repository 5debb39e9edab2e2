//! How connections end: by agreement, for good, or by failure.
//!
//! Closing an endpoint never stops a worker receiving. A side with no use left for a connection says
//! `Bye`, and the connection goes only if the other side has none either; a later send dials again.
//! `Gone` is final, and ends a listener's connection or all of a worker's.

use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, ErrorKind, Result, error, log};
use uct::Channel;

use super::credit::OVERHEAD;
use super::inbox::{Inflow, Labelled, Message};
use super::peer::{Link, Peer};
use super::request::{Flags, Request, State};
use super::{Engine, PeerId, Timer};
use crate::proto::rendezvous::Offer;
use crate::rma::Ledger;
use crate::wire::{Class, Kind, Parts, header};

/// A plain acknowledgement is no news on a descriptor, so a draining channel is asked this often.
const DRAIN_POLL: Duration = Duration::from_millis(1);

/// A closed channel whose last frames the peer has not yet acknowledged.
pub struct Draining {
    channel: Box<dyn Channel>,
    deadline: Instant,
    label: String,
}

impl Engine {
    /// Gives up one handle on a peer. Its transfers go on, unless `force` ends the last handle's.
    pub fn release(&mut self, id: PeerId, force: bool) {
        let Some(peer) = self.peers.get_mut(id.0) else { return };
        peer.handles -= 1;
        if peer.handles > 0 {
            return;
        }
        if peer.uses > 0 {
            let passive = self.requests.keys_where(|request| {
                request.peer == Some(id) && request.flags.contains(Flags::PASSIVE)
            });
            passive.into_iter().for_each(|request| self.cancel(request));
        }
        let breaks = force && self.peers[id.0].uses > 0 && self.peers[id.0].failure.is_none();
        // What has left was reported as sent, and here there is nobody else to read it later.
        while breaks && self.link(id).is_some_and(Link::has_own_frames) {
            self.take_frames(id);
        }
        self.discard_stream(id);
        if let Some(link) = self.link(id) {
            link.wants_to_part = true;
            if force && !breaks {
                // It does not wait to hear of its writes.
                link.remote_memory.confirm(link.remote_memory.written);
            }
        }
        if breaks {
            self.fail_peer(id, &error!(Cancelled, "its endpoint was closed by force"));
        }
        self.review(id);
    }

    /// Fails a close that has missed its deadline, and with it the connection.
    pub fn close_overdue(&mut self, close: Key) {
        let Some(peer) = self.requests.get(close).and_then(|request| request.peer) else { return };
        self.fail_peer(peer, &self.overdue());
    }

    fn overdue(&self) -> Error {
        let limit = self.settings().close_timeout;
        error!(TimedOut, "it did not take the data sent to it within {limit:?} (UCR_CLOSE_TIMEOUT)")
    }

    /// Finishes a failure that waited for movers, and lets go of a peer that nothing refers to.
    pub fn review(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get_mut(id.0) else { return false };
        let was_closing = !peer.closing.is_empty();
        peer.closing.retain_mut(|mover| mover.close().is_pending());
        if !peer.closing.is_empty() {
            self.in_review.push(id);
            return false;
        }
        if was_closing {
            self.fail_requests(id);
        }
        let peer = &self.peers[id.0];
        if peer.handles > 0 || peer.uses > 0 {
            return was_closing;
        }
        if peer.link.is_some() {
            self.touch(id);
        } else if peer.dial.is_none()
            && peer.stream.as_ref().is_none_or(|stream| !stream.is_unclaimed())
        {
            // A dial runs to its end, as the other side may have accepted it and be sending.
            self.unflushed.remove(&id);
            let name = self.peers.remove(id.0).map_or(0, |peer| peer.name);
            if self.by_name.get(&name) == Some(&id) {
                self.by_name.remove(&name);
            }
        }
        was_closing
    }

    fn is_idle(&self, id: PeerId) -> bool {
        let peer = &self.peers[id.0];
        peer.handles == 0 && peer.uses == 0 && peer.queue.is_empty()
    }

    /// Says `Bye` or `Gone` on a link that is no longer wanted.
    pub fn part_if_idle(&mut self, id: PeerId) {
        let (idle, paired) = (self.is_idle(id), self.peers[id.0].paired);
        let Some(link) = self.link(id).filter(|link| link.wants_to_part && idle) else { return };
        link.left = link.left.max(link.channel.flush());
        if link.parting || !link.is_drained() {
            return;
        }
        if link.has_own_frames() {
            link.dirty = true;
        } else if !link.remote_memory.is_confirmed() {
            // A flush of the worker could not wait for these writes once the link had gone.
            self.confirm_writes(id);
        } else if link.myself || (paired && link.say_gone()) {
            self.parted(id);
        } else if !paired && link.send_copy(header(Kind::Bye, 0, 0, 0), &[]) {
            (link.parting, link.wants_to_part) = (true, false);
        }
    }

    pub fn on_parting(&mut self, id: PeerId, parts: Parts) -> Result<()> {
        let (idle, paired) = (self.is_idle(id), self.peers[id.0].paired);
        let Some(link) = self.link(id) else { return Ok(()) };
        let is_settled = idle && link.is_drained() && link.remote_memory.is_confirmed();
        match parts.kind {
            Kind::Stay => link.parting = false,
            Kind::Bye if link.parting || is_settled => self.parted(id),
            Kind::Bye => {
                link.wants_to_part = true;
                self.control(id, header(Kind::Stay, 0, 0, 0), &[]);
            }
            _ => {
                link.remote_memory.confirm(parts.word);
                self.note_signal_given(id, parts.word);
                let what = if paired { "endpoint" } else { "worker" };
                self.fail_peer(id, &error!(Closed, "it closed its {what}"));
            }
        }
        self.touch(id);
        Ok(())
    }

    fn take_link(&mut self, id: PeerId) -> Option<Link> {
        let mut link = self.peers[id.0].link.take()?;
        link.channel.descriptor().into_iter().for_each(|descriptor| self.poller.forget(descriptor));
        self.active.retain(|&peer| peer != id);
        self.kernel_links -= usize::from(link.kernel);
        self.pool.reclaim(&link.window);
        self.counters.absorb(&link.tally);
        if let Some(Inflow::Kept(cut_off)) = &mut link.inflow {
            self.keep_cut_off(cut_off);
        }
        // Taking a peer out of `active` may have made the current round skip another.
        self.pace.look = true;
        Some(*link)
    }

    /// Leaves the envelope of a message that arrived only in part, to fail the receive that it matches.
    fn keep_cut_off(&mut self, Labelled { class, word, prefix, message }: &mut Labelled) {
        let cost = std::mem::take(&mut message.cost) as usize;
        self.pool.release(cost);
        if *class == Class::Tag {
            let cause = error!(PeerLost, "the message was cut off");
            let body = Offer::lost(cost - OVERHEAD - prefix.len(), cause);
            self.arrivals += 1;
            self.tag_arrived(*word, Message { body, ..*message });
        }
    }

    /// A hang-up agrees to our `Bye`, unless the peer had started a transfer before it read that.
    #[cold]
    pub fn link_ended(&mut self, id: PeerId, error: &Error) {
        let is_cut_off = |request: &Request| request.peer == Some(id) && request.needs_link();
        if error.kind() == ErrorKind::PeerLost
            && self.link(id).is_some_and(|link| link.parting)
            && (self.peers[id.0].uses == 0 || self.requests.keys_where(is_cut_off).is_empty())
        {
            self.parted(id);
        } else {
            self.fail_peer(id, error);
        }
    }

    /// Takes down a link on which nothing is under way.
    pub fn parted(&mut self, id: PeerId) {
        let Some(link) = self.take_link(id) else { return };
        log!(Debug, "disconnected from {}", self.peers[id.0].label());
        if link.left >= link.held {
            self.drain_channel(id, link.channel.into_inner());
        }
        let peer = &self.peers[id.0];
        let waits = |request: &Request| request.peer == Some(id) && !request.is_over();
        if !peer.queue.is_empty() || (peer.uses > 0 && !self.requests.keys_where(waits).is_empty())
        {
            self.connect(id);
        }
        self.in_review.push(id);
    }

    fn drain_channel(&mut self, id: PeerId, channel: Box<dyn Channel>) {
        let now = Instant::now();
        let deadline = now + self.settings().close_timeout;
        self.draining.push(Draining { channel, deadline, label: self.peers[id.0].label() });
        if self.draining.len() == 1 {
            self.drain_channels(now);
        }
    }

    pub fn drain_channels(&mut self, now: Instant) {
        let mut draining = std::mem::take(&mut self.draining);
        draining.retain_mut(|closed| {
            let pending = closed.channel.close().is_pending();
            if pending && now >= closed.deadline {
                log!(Error, "{}: {}", closed.label, self.overdue());
            }
            pending && now < closed.deadline
        });
        self.timers.extend(draining.first().map(|_| (now + DRAIN_POLL, Timer::Drain)));
        self.draining = draining;
    }

    /// Ends the connection, and fails every request that depends on it once no device can write it.
    #[cold]
    pub fn fail_peer(&mut self, id: PeerId, cause: &Error) {
        let link = self.take_link(id);
        // What has left was reported as sent, so a close by force still delivers it.
        if let Some(channel) =
            self.abandon(id, link, cause).filter(|_| cause.kind() == ErrorKind::Cancelled)
        {
            self.drain_channel(id, channel);
        }
    }

    /// Fails the peer, and returns its channel if that reads no request's buffer.
    fn abandon(
        &mut self,
        id: PeerId,
        link: Option<Link>,
        cause: &Error,
    ) -> Option<Box<dyn Channel>> {
        self.abandon_dial(id);
        let peer = &mut self.peers[id.0];
        if peer.failure.is_some() {
            return None;
        }
        let failure = cause.context(peer.label());
        let is_watch = |request: &Request| {
            request.peer == Some(id) && matches!(request.state, State::Watching)
        };
        let expected = matches!(cause.kind(), ErrorKind::Closed | ErrorKind::Cancelled)
            || (peer.uses > 0 && self.requests.iter().any(|(_, request)| is_watch(request)));
        // Unwinding from here could leave a request with a buffer that was only lent.
        ucs::contain_panic(|| (self.on_failure)(&failure, expected));
        peer.failure = Some(failure);
        peer.queue.clear();
        let channel = link.and_then(|link| {
            peer.lost_data = !link.remote_memory.is_confirmed();
            peer.closing = link.movers.into_iter().flatten().collect();
            peer.closing.retain_mut(|mover| mover.close().is_pending());
            (link.left >= link.held).then(|| link.channel.into_inner())
        });
        if peer.closing.is_empty() {
            self.fail_requests(id);
        }
        self.in_review.push(id);
        channel
    }

    fn fail_requests(&mut self, id: PeerId) {
        let Some(failure) = self.peers[id.0].failure.clone().filter(|_| self.peers[id.0].uses > 0)
        else {
            return;
        };
        self.feed_stream(id);
        let mut open = self.requests.keys_where(|request| request.peer == Some(id));
        // Whether a flush fails depends on the others, and so does whether a stream has a gap.
        open.sort_by_key(|&key| {
            let Request { flags, state, .. } = &self.requests[key];
            (flags.contains(Flags::FLUSH), matches!(state, State::Reading { .. }))
        });
        for key in open {
            let Some(request) = self.requests.get_mut(key) else { continue };
            match request.state {
                // A group ends with its parts, which may have to wait for a device.
                State::Draining | State::Finished | State::Group { .. } => continue,
                State::Posted(ticket) => _ = self.posted.cancel(ticket),
                _ => {}
            }
            if request.flags.contains(Flags::DELIVERED) {
                self.finish(key);
                continue;
            }
            let peer = &mut self.peers[id.0];
            // What a flush waits for: data that had not left, and one-sided operations.
            let unsent = matches!(request.state, State::Queued | State::Leaving)
                && !request.flags.contains(Flags::FLUSH);
            peer.lost_data |= unsent || request.flags.contains(Flags::ONE_SIDED);
            let unharmed = request.flags.contains(Flags::FLUSH) && !peer.lost_data;
            let kept_bytes = matches!(request.state, State::Reading { .. }) && request.done > 0;
            request.len = request.done;
            let cut_off =
                failure.kind() == ErrorKind::Closed && !request.flags.contains(Flags::PASSIVE);
            let failure = if cut_off {
                error!(PeerLost, "{failure} before the transfer was over")
            } else {
                failure.clone()
            };
            let reports = unharmed && !request.flags.contains(Flags::PASSIVE);
            let refused = peer.refusal.take_if(|_| reports).map_or(Ok(()), Err);
            self.finish_with(key, if unharmed || kept_bytes { refused } else { Err(failure) });
        }
    }

    /// Ends every connection for good, once what was queued has left or the deadline has passed.
    pub fn shut_down(&mut self) {
        let deadline = Instant::now() + self.settings().close_timeout;
        self.run_until(Some(deadline), |engine| {
            !engine.peers.iter().any(|(_, it)| it.has_unsent())
        });
        self.wiring.stop();
        let mut open = self.peers.keys_where(|_| true);
        loop {
            let is_late = Instant::now() >= deadline;
            open.retain(|&key| {
                self.peers.get(key).is_some() && !self.leave_peer(PeerId(key), is_late)
            });
            if open.is_empty() {
                break;
            }
            self.pace.look = true;
            if !self.progress() {
                std::thread::sleep(DRAIN_POLL);
            }
        }
        for request in self.posted_requests() {
            self.cancel(request);
        }
        self.run_until(None, |engine| {
            engine.draining.is_empty() && engine.waiting.is_empty() && engine.in_review.is_empty()
        });
    }

    /// Ends a connection for good, unless `Gone` has yet to find room and there is still time.
    fn leave_peer(&mut self, id: PeerId, is_late: bool) -> bool {
        if self.link(id).is_some_and(|link| !link.say_gone()) && !is_late {
            return false;
        }
        if is_late && self.peers[id.0].has_unsent() {
            log!(Error, "{}: {}", self.peers[id.0].label(), self.overdue());
        }
        let link = self.take_link(id);
        if let Some(channel) = self.abandon(id, link, &error!(Cancelled, "the worker was closed")) {
            self.drain_channel(id, channel);
        }
        true
    }

    /// Progresses, sleeping when it can, and leaves what is due to the application for later.
    fn run_until(&mut self, deadline: Option<Instant>, done: impl Fn(&Self) -> bool) {
        while !done(self) && deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if self.arm() && !done(self) {
                ucs::os::sleep_on(&[std::os::fd::AsFd::as_fd(&*self.poller)], deadline);
            }
        }
    }
}

impl Peer {
    fn has_unsent(&self) -> bool {
        !self.queue.is_empty()
            || self
                .link
                .as_ref()
                .is_some_and(|link| !link.is_drained() || link.remote_memory.needs_mover())
    }
}

impl Link {
    /// Whether it leads to its own worker, and holds frames that have not been read.
    fn has_own_frames(&mut self) -> bool {
        self.myself && !self.channel.arm(false)
    }

    /// Whether `Gone` has left. It tells the peer how many of its writes were done.
    fn say_gone(&mut self) -> bool {
        let Ledger { applied, last_in_pieces, .. } = self.remote_memory;
        let is_cut = matches!(self.inflow, Some(Inflow::Into(id)) if Some(id) == last_in_pieces);
        let gone = header(Kind::Gone, 0, 0, applied - u64::from(is_cut));
        self.gone = self.gone || self.send_copy(gone, &[]);
        self.left = self.left.max(self.channel.flush());
        self.gone && self.left >= self.held
    }
}
