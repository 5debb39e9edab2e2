//! Inline and eager: the data travels with its envelope, as one frame, and the send is complete as
//! soon as that has left. The receiver may have to keep it, so it takes credit.

use ucs::settings::Thresholds;
use ucs::slab::Key;
use ucs::{MemoryKind, Result, Settings, Span, error, log, make_room};
use uct::{Reach, Sent, Shortcuts};

use super::rendezvous::Offer;
use super::select::{Case, Lanes, Line, Protocol};
use crate::engine::credit::{OVERHEAD, Shortage};
use crate::engine::inbox::{Body, Inflow, Labelled, Message};
use crate::engine::outbox::{Heading, Job, Step};
use crate::engine::peer::Link;
use crate::engine::request::{Flags, State};
use crate::engine::{Engine, PeerId};
use crate::wire::{self, Class, Kind, Parts, header, malformed};

/// MPI programs count on sends of up to this size completing before their receive is posted.
pub const INLINE: usize = 8 * 1024;
/// Nanoseconds for each byte of the extra copy that a message costs if it beats its receive, taking
/// that to be one message in 25.
const KEEPING: f64 = 0.004;
/// Unless a threshold is set, no longer message is eager: a few would use up a connection's credit.
const LONGEST: usize = 256 * 1024;

pub(super) fn line(
    protocol: Protocol,
    lanes: &Lanes<'_>,
    case: Case,
    settings: &Settings,
) -> Result<Line, String> {
    if case.offered || case.from != MemoryKind::Host {
        return Err("it needs data that is in host memory before the envelope leaves".into());
    }
    let (channel, Thresholds { intra, inter }) = (lanes.channel, settings.rendezvous_threshold);
    let threshold = if channel.reach == Reach::Network { inter } else { intra }.map(|size| size.0);
    let longest = if protocol == Protocol::Inline { INLINE } else { channel.max_frame };
    let below = threshold.unwrap_or(LONGEST + 1).min(longest + 1);
    // Where the choice is a rule and not an estimate, keeping the message is not held against it.
    let by_rule = protocol == Protocol::Inline || threshold.is_some();
    let per_byte = 1.0 / channel.cost.bandwidth + if by_rule { 0.0 } else { KEEPING };
    Ok(Line {
        transport: channel.name,
        fixed: channel.cost.latency + channel.cost.overhead,
        per_byte,
        below,
        by_rule,
    })
}

#[inline(always)]
fn cost(class: Class, len: usize) -> usize {
    if class.needs_credit() { len + OVERHEAD } else { 0 }
}

impl Body {
    /// Room to keep an eager message in, or if there is none, what fails its receive.
    fn with_room(len: usize) -> Self {
        let mut bytes = Vec::new();
        match make_room(&mut bytes, len) {
            Ok(()) => Self::Here(bytes),
            Err(error) => Offer::lost(len, error),
        }
    }

    /// # Safety
    /// `data` is readable.
    #[inline(always)]
    pub(crate) unsafe fn copy_of(data: Span) -> Self {
        let mut body = match data.len {
            ..=INLINE => Self::Here(Vec::with_capacity(data.len)),
            len => Self::with_room(len),
        };
        if let Self::Here(bytes) = &mut body {
            // SAFETY: passed on to the caller.
            unsafe { data.append_to(bytes) };
        }
        body
    }
}

impl Link {
    /// # Safety
    /// `data` is readable until the frame has left.
    #[inline(always)]
    unsafe fn send_eager(&mut self, class: Class, word: u64, prefix: &[u8], data: Span) -> Sent {
        // SAFETY: passed on to the caller.
        let sent = unsafe {
            self.send(header(Kind::Eager, class as u8, prefix.len(), word), prefix, data)
        };
        if sent != Sent::Full {
            self.allowance.spend(cost(class, prefix.len() + data.len));
            self.tally.eager(data.len);
            self.remote_memory.written += u64::from(class == Class::Put);
        }
        sent
    }

    #[inline(always)]
    fn is_eager(&self, prefix: &[u8], data: Span) -> bool {
        data.len < self.eager_below
            && (prefix.is_empty() || prefix.len() + data.len <= self.paths.channel.max_frame)
    }
}

impl Engine {
    /// Sends a message with no request, if nothing is in its way. `Full` means that nothing happened.
    ///
    /// # Safety
    /// `data` is readable host memory until the frame has left.
    #[inline(always)]
    pub unsafe fn send_inline(
        &mut self,
        id: PeerId,
        class: Class,
        word: u64,
        prefix: &[u8],
        data: Span,
    ) -> Sent {
        let Some(link) = self.open_link_to(id, class, prefix.len() + data.len) else {
            return Sent::Full;
        };
        if !link.is_eager(prefix, data) {
            return Sent::Full;
        }
        // SAFETY: passed on to the caller.
        let sent = unsafe { link.send_eager(class, word, prefix, data) };
        if link.active && !link.myself {
            (link.dirty, link.heard) = (true, true);
        } else {
            self.after_sending(id);
        }
        sent
    }

    /// Sends a tagged or an active message by the channel's shortcut, and returns whether it did.
    ///
    /// # Safety
    /// `data` is readable host memory.
    #[inline(always)]
    pub unsafe fn send_by_shortcut(
        &mut self,
        id: PeerId,
        class: Class,
        word: u64,
        prefix: &[u8],
        data: Span,
    ) -> bool {
        let len = prefix.len() + data.len;
        let Some(link) = self.open_link_to(id, class, len) else { return false };
        let Some(channel) = link.channel.shortcuts() else { return false };
        let frame = header(Kind::Eager, class as u8, prefix.len(), word);
        let is_inline = link.active && link.tally.is_inline(data.len);
        // SAFETY: passed on to the caller.
        if !is_inline || !unsafe { channel.try_send(frame, prefix, data) } {
            return false;
        }
        (link.in_burst, link.heard) = (true, true);
        link.allowance.spend(cost(class, len));
        link.tally.channel(Protocol::Inline).add(data.len);
        true
    }

    /// The link, if a message of `len` bytes has credit and would overtake nothing.
    #[inline(always)]
    fn open_link_to(&mut self, id: PeerId, class: Class, len: usize) -> Option<&mut Link> {
        let peer = self.peers.get_mut(id.0)?;
        let link = peer.link.as_deref_mut()?;
        // An envelope may wait among the control frames.
        let is_open = peer.queue.is_empty()
            && link.control.is_empty()
            && !link.parting
            && link.allowance.covers(cost(class, len));
        if is_open { Some(link) } else { None }
    }

    /// Whether a message would go with its data and wait behind no other. If it lacks only the
    /// connection or credit, those are asked for.
    pub fn is_ready_for_eager(
        &mut self,
        id: PeerId,
        class: Class,
        prefix: &[u8],
        data: Span,
    ) -> bool {
        self.connect(id);
        let cost = cost(class, prefix.len() + data.len);
        let Some(link) = self.link(id).filter(|link| link.is_eager(prefix, data)) else {
            return false;
        };
        if !link.allowance.covers(cost) && link.allowance.ask(cost) {
            self.control(id, header(Kind::Want, 0, 0, cost as u64), &[]);
        }
        self.open_link_to(id, class, prefix.len() + data.len).is_some()
    }

    /// A message to the worker itself is there for a probe that follows at once.
    #[inline(never)]
    fn after_sending(&mut self, id: PeerId) {
        self.touch(id);
        if self.link(id).is_some_and(|link| link.myself) {
            self.serve(id);
        }
    }

    /// Makes `id` the request of an inline send that the channel holds.
    pub fn wait_to_leave(&mut self, peer: PeerId, id: Key) {
        self.mark_unflushed(peer);
        self.requests[id].flags |= Flags::LENT;
        self.finish(id);
    }

    /// Queues the message in the request `id`.
    ///
    /// # Safety
    /// The request's buffer is readable until it completes.
    pub unsafe fn send(&mut self, peer: PeerId, id: Key, heading: Heading) {
        if heading.eager {
            // SAFETY: passed on to the caller.
            unsafe { self.requests[id].data.flatten() };
        }
        self.submit(peer, Job::Send(id, heading));
    }

    /// Sends the message at the head of the queue, with its data or without.
    pub fn run_send(&mut self, peer: PeerId, id: Key, heading: &Heading) -> Step {
        let request = &mut self.requests[id];
        let Some(link) = self.peers[peer.0].link.as_deref_mut() else { return Step::Wait };
        let ready = heading.eager && matches!(request.data.ready(), std::task::Poll::Ready(Ok(())));
        let whole = request.data.whole().filter(|whole| ready && whole.kind == MemoryKind::Host);
        let Some(data) =
            whole.map(|whole| whole.span).filter(|&data| link.is_eager(&heading.prefix, data))
        else {
            return self.send_offer(peer, id, heading);
        };
        let cost = cost(heading.class, heading.prefix.len() + data.len);
        if !link.allowance.covers(cost) {
            match link.allowance.shortage(cost) {
                Shortage::Ask => self.control(peer, header(Kind::Want, 0, 0, cost as u64), &[]),
                Shortage::Wait => {}
                Shortage::SendEnvelope => {
                    link.tally.channel(Protocol::Eager).fallbacks += 1;
                    if !std::mem::replace(&mut self.throttled, true) {
                        let label = self.peers[peer.0].label();
                        log!(
                            Warn,
                            "{label} holds all the unreceived messages that its UCR_UNEXPECTED_MEMORY allows, so sends now wait for their receives"
                        );
                    }
                    return self.send_offer(peer, id, heading);
                }
            }
            return Step::Wait;
        }
        // SAFETY: the buffer is the request's, which stays open until the frame has left.
        match unsafe { link.send_eager(heading.class, heading.word, &heading.prefix, data) } {
            Sent::Full => return Step::Wait,
            Sent::Held(_) => request.flags |= Flags::LENT,
            Sent::Left => {}
        }
        self.finish(id);
        Step::Done
    }

    pub fn on_eager(&mut self, peer: PeerId, parts: Parts) -> Result<()> {
        let (class, first) = (wire::decode(parts.detail)?, parts.body.span());
        let (len, link) = (first.len + parts.more, self.link(peer).ok_or_else(malformed)?);
        let (cost, epoch) = (cost(class, parts.prefix.span().len + len), link.epoch);
        if !link.window.admit(cost) {
            return Err(overdrawn());
        }
        let inflow = match class {
            Class::Put => self.put_arrived(peer, parts)?,
            Class::Tag if let Some(id) = self.match_posted(peer, parts.word) => {
                self.expect(peer, id, len);
                Inflow::Into(id)
            }
            Class::Active if parts.more == 0 => {
                self.link(peer).ok_or_else(malformed)?.window.hold(cost);
                // SAFETY: a frame's payload is readable while it is handled.
                let body = unsafe { Body::copy_of(first) };
                let message = Message { peer, epoch, cost: cost as u32, body };
                self.arrivals += 1;
                self.active_arrived(parts.word, parts.prefix.to_vec(), message);
                return Ok(());
            }
            _ => {
                self.link(peer).ok_or_else(malformed)?.window.hold(cost);
                let body = Body::with_room(len);
                let message = Message { peer, epoch, cost: cost as u32, body };
                Inflow::Kept(Box::new(Labelled {
                    class,
                    word: parts.word,
                    prefix: parts.prefix.to_vec(),
                    message,
                }))
            }
        };
        self.on_piece(peer, inflow, first, parts.more)?;
        self.repay(peer);
        Ok(())
    }

    /// Readies the request `id` for `len` bytes that the channel brings, whether they fit or not.
    pub fn expect(&mut self, peer: PeerId, id: Key, len: usize) {
        self.bind(id, peer);
        let request = &mut self.requests[id];
        request.fit(len);
        (request.state, request.end) = (State::Receiving, len);
        request.flags.remove(Flags::PASSIVE);
    }

    /// Takes one piece of an eager frame, of which `more` bytes follow.
    pub fn on_piece(
        &mut self,
        peer: PeerId,
        mut inflow: Inflow,
        piece: Span,
        more: usize,
    ) -> Result<()> {
        let link = self.peers[peer.0].link.as_deref_mut().ok_or_else(malformed)?;
        match &mut inflow {
            Inflow::Into(id) => self.fill(peer, *id, piece, more),
            Inflow::Kept(labelled) => 'kept: {
                // Without a body there was no memory for it.
                let Body::Here(bytes) = &mut labelled.message.body else { break 'kept };
                let room = Span::new(
                    bytes.spare_capacity_mut().as_mut_ptr(),
                    bytes.capacity() - bytes.len(),
                );
                // SAFETY: the piece is readable, or has landed in the vector's room, which was made
                // for the whole frame. The link drops its channel before its inflow.
                unsafe {
                    let len = if piece.address == room.address {
                        piece.len
                    } else {
                        piece.relay_to(room)
                    };
                    bytes.set_len(bytes.len() + len);
                    if more > 0 {
                        link.channel.land(room.skip(len).take(more));
                    }
                }
            }
            Inflow::Nowhere => {}
        }
        match (inflow, self.link(peer)) {
            (inflow, Some(link)) if more > 0 => link.inflow = Some(inflow),
            (Inflow::Kept(labelled), _) => self.keep(*labelled)?,
            _ => {}
        }
        Ok(())
    }
}

#[cold]
pub fn overdrawn() -> ucs::Error {
    error!(Protocol, "it sent more than its credit allows")
}
