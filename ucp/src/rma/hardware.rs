//! Puts, gets and atomics that a mover does with no work by the target's processor: a network adapter,
//! or the initiator's GPU.
//!
//! The first operation with a key asks its owner to expose the memory, so only memory that is reached
//! this way is pinned. An operation that the mover declines goes again as a message, and the target
//! then does it or says why it must not.
//!
//! A signal that the target's processor gives rides on its put, which saves the round trip of the fence
//! between them, unless it must follow other operations that are still under way.

use std::sync::Arc;
use std::task::{Poll, ready};

use ucs::slab::Key;
use ucs::{MemoryKind, Result, Span, lock, log};
use uct::{Capabilities, Frame, OneSided, Reach, Signal};

use super::initiator::{ATOMIC_PREFIX, encode_atomic};
use super::key::{Exposed, Grant, stale};
use super::{Access, Action, Atomic, AtomicOp, Remote, RemoteKey, Rights, Width};
use crate::data::Data;
use crate::engine::outbox::{Job, Step};
use crate::engine::peer::Link;
use crate::engine::request::{Flags, State};
use crate::engine::{Engine, PeerId};
use crate::proto::eager::INLINE;
use crate::wire::{Kind, Parts, header, malformed};

/// The most that are under way to one peer, which bounds the copies of short puts.
pub(super) const UNDER_WAY: usize = 512;

impl Link {
    /// The place of the mover that would reach the key's memory, if it were exposed.
    #[inline]
    fn one_sided_mover(&self, key: &RemoteKey) -> Option<u8> {
        let index = self.paths.mover_for(key.kind())?;
        let (mover, _) = &self.paths.movers[usize::from(index)];
        mover.capabilities.contains(Capabilities::ONE_SIDED).then_some(index)
    }

    fn is_near(&self, mover: u8) -> bool {
        self.paths.movers[usize::from(mover)].0.reach == Reach::Host
    }

    /// The one-sided mover, if it can map that memory. A mapping cannot hold its holder to fewer rights.
    fn mapping_mover(&self, key: &RemoteKey) -> Option<u8> {
        let is_open = key.grant().mappable == 0 && key.grant().rights == Rights::all().bits();
        self.one_sided_mover(key)
            .filter(|&it| self.is_near(it) && is_open && key.kind() != MemoryKind::Host)
    }
}

impl Action {
    /// The mover's name for it, if hardware has one.
    fn in_hardware(self) -> Option<uct::Action> {
        let (Self::Atomic(atomic) | Self::Signal(atomic)) = self else {
            return Some(if let Self::Put = self { uct::Action::Put } else { uct::Action::Get });
        };
        match atomic {
            Atomic { width: Width::U32, .. } => None,
            Atomic { op: AtomicOp::Add, operand, .. } => Some(uct::Action::Add(operand)),
            Atomic { op: AtomicOp::CompareSwap, operand: new, compare: expected, .. } => {
                Some(uct::Action::CompareSwap { expected, new })
            }
            _ => None,
        }
    }
}

impl Engine {
    /// Whether operations with `key` are known to travel as messages.
    #[inline]
    pub(super) fn is_emulated(&self, peer: PeerId, key: &RemoteKey) -> bool {
        let link = self.peers.get(peer.0).and_then(|peer| peer.link.as_ref());
        link.is_none_or(|link| {
            link.one_sided_mover(key).is_none()
                || matches!(key.exposure(&link.remote_memory), Some(None))
        })
    }

    /// Has the key's device memory exposed, if it is on this host, so that it can be mapped.
    pub(super) fn expose_for_mapping(&mut self, peer: PeerId, key: &RemoteKey) -> Step {
        match self.link(peer).and_then(|link| link.mapping_mover(key)) {
            Some(index) if self.exposure(peer, key, index).is_pending() => Step::Wait,
            _ => Step::Done,
        }
    }

    /// That memory as the calling thread's kernels see it.
    pub fn map_on_device(&mut self, peer: PeerId, key: &RemoteKey) -> Option<Span> {
        key.on_device(|| {
            let link = self.link(peer)?;
            let (index, exposed) = (link.mapping_mover(key)?, key.exposure(&link.remote_memory)??);
            let mapped = link.movers[usize::from(index)].as_mut()?.map(&exposed.key);
            mapped.inspect_err(|cause| log!(Info, "cannot map {key:?}: {cause}")).ok()
        })
    }

    /// Starts the operation at the head of the queue on a mover. `None` if none can do it.
    pub(super) fn run_in_hardware(
        &mut self,
        peer: PeerId,
        id: Key,
        access @ Access { key, remote, .. }: &Access,
    ) -> Option<Step> {
        let data = &mut self.requests[id].data;
        let link = self.peers[peer.0].link.as_deref_mut().filter(|_| !access.by_message)?;
        let (index, action) = (link.one_sided_mover(key)?, access.action.in_hardware()?);
        let local = data.whole().filter(|_| data.ready() == std::task::Poll::Ready(Ok(())))?;
        let (&Remote::At(address), Some(_)) = (remote, link.usable_mover(index, local.kind)) else {
            return None;
        };
        let Poll::Ready(exposed) = self.exposure(peer, key, index) else {
            return Some(Step::Wait);
        };
        let is_atomic = !matches!(action, uct::Action::Put | uct::Action::Get);
        let exposed = exposed.filter(|exposed| exposed.has_atomics || !is_atomic)?;
        if self.peers[peer.0].one_sided >= UNDER_WAY
            || self.await_messages(peer, access.action) == Step::Wait
        {
            return Some(Step::Wait);
        }
        // On one host the fence costs no round trip.
        let is_far = self.link(peer).is_some_and(|link| !link.is_near(index));
        let signal = if is_far { self.signal_to_carry(peer, access) } else { Poll::Ready(None) };
        let Poll::Ready(signal) = signal else {
            return Some(Step::Wait);
        };
        let is_short_put = action == uct::Action::Put
            && local.span.len <= INLINE
            && local.kind == MemoryKind::Host;
        let id = match (is_short_put, is_atomic && local.span.len == 0) {
            (true, _) => self.detach(peer, id, local.span),
            (_, true) => self.detach(peer, id, [0; 8][..].into()),
            _ => id,
        };
        self.requests[id].state = State::Fetching;
        self.count_one_sided(peer, id, access.action);
        let request = &mut self.requests[id];
        let (local, link) = (request.data.whole()?, self.peers[peer.0].link.as_deref_mut()?);
        link.remote_memory
            .in_hardware
            .insert(id, Access { signal: signal.and(access.signal.clone()), ..access.clone() });
        link.tally.mover(index).add(local.span.len);
        let offset = (address - key.address()) as usize;
        let one_sided =
            OneSided { id: id.to_bits(), key: &exposed.key, offset, action, local, signal };
        // SAFETY: the request stays open until the mover has reported or closed.
        unsafe { link.movers[usize::from(index)].as_mut()?.access(one_sided, &mut self.reports) };
        self.take_reports(peer, index);
        Some(Step::Done)
    }

    /// The signal behind `put`, if it may go along. It is pending while its word's owner is asked.
    pub(super) fn signal_to_carry(&mut self, peer: PeerId, put: &Access) -> Poll<Option<Signal>> {
        let Some(Access {
            key,
            remote: Remote::At(address),
            action: action @ Action::Signal(atomic),
            ..
        }) = put.signal.as_deref()
        else {
            return Poll::Ready(None);
        };
        let is_valid = key.kind() == MemoryKind::Host
            && key.grant().check(*address, atomic.len(), Rights::all()).is_ok()
            && atomic.check_alignment(*address).is_ok();
        if !is_valid || self.peers[peer.0].one_sided > 0 || self.peers[peer.0].refusal.is_some() {
            return Poll::Ready(None);
        }
        // A word that takes the adapter's atomics may not be atomic with the processor's.
        let mover = self.link(peer).and_then(|link| link.one_sided_mover(key));
        if let Some(index) = mover.filter(|_| action.in_hardware().is_some())
            && ready!(self.exposure(peer, key, index)).is_some_and(|it| it.has_atomics)
        {
            return Poll::Ready(None);
        }
        let (mut signal, bytes) = ([0; _], encode_atomic(key, *address, atomic));
        signal[..bytes.len()].copy_from_slice(&bytes);
        Poll::Ready(Some(signal))
    }

    /// Gives the signal that came with a peer's put.
    pub fn on_signal(&mut self, peer: PeerId, signal: &Signal) {
        let header = header(Kind::Atomic, true.into(), ATOMIC_PREFIX, 0);
        // SAFETY: the signal outlives the parts.
        let parts = unsafe { Parts::new(Frame { header, payload: signal[..].into(), more: 0 }) };
        if let Err(error) = parts.and_then(|parts| self.on_atomic(peer, parts)) {
            self.link(peer).into_iter().for_each(|link| link.broken = Some(error.clone()));
        }
    }

    /// The peer is leaving after it has `applied` so many writes. One more than were sent as frames is the
    /// signal that a put carried, so that put and its signal succeed, acknowledged or not.
    pub fn note_signal_given(&mut self, peer: PeerId, applied: u64) {
        let peer = &self.peers[peer.0];
        let ledger = peer.link.as_ref().map(|link| &link.remote_memory);
        let Some(ledger) = ledger.filter(|ledger| applied > ledger.written) else { return };
        let put = ledger.in_hardware.iter().find(|(_, access)| access.signal.is_some());
        let signal = peer.queue.iter().find_map(|job| match job {
            Job::Access(id, access) if matches!(access.action, Action::Signal(_)) => Some(id),
            _ => None,
        });
        for &id in put.map(|(id, _)| id).into_iter().chain(signal) {
            self.requests.get_mut(id).into_iter().for_each(|it| it.flags |= Flags::DELIVERED);
        }
    }

    /// How the mover at `index` reaches the key's memory, if it does. The first call asks the owner.
    fn exposure(&mut self, peer: PeerId, key: &RemoteKey, index: u8) -> Poll<Option<Arc<Exposed>>> {
        let known = self.link(peer).and_then(|link| key.exposure(&link.remote_memory));
        if known.is_none() {
            self.ask_about(peer, key, index + 1);
        }
        known.map_or(Poll::Pending, Poll::Ready)
    }

    /// Completes the write `id` now, and returns a request that does its work on a copy of `bytes`.
    fn detach(&mut self, peer: PeerId, id: Key, bytes: Span) -> Key {
        let mut copy = Data::heap(bytes.len);
        // SAFETY: the caller holds the bytes, and the heap has room for them.
        unsafe { copy.write(0, bytes, true) };
        let detached = self.request_for(peer, copy);
        self.requests[detached].flags |= Flags::WRITES;
        self.finish(id);
        detached
    }

    /// A mover has reported on the request `id`. If that is one of these operations and was `declined`,
    /// it goes back to the head of the queue, and the answer is `true`.
    pub fn hardware_reported(&mut self, peer: PeerId, id: Key, declined: bool) -> bool {
        let Some(Link { remote_memory: ledger, .. }) = self.link(peer) else { return false };
        let Some(access) = ledger.in_hardware.remove(&id) else { return false };
        if !declined {
            ledger.signal_carried |= access.signal.is_some();
            return false;
        }
        let (request, peer) = (&mut self.requests[id], &mut self.peers[peer.0]);
        request.state = State::Queued;
        request.flags.remove(Flags::ONE_SIDED);
        peer.one_sided -= 1;
        peer.queue.push_front(Job::Access(id, Box::new(Access { by_message: true, ..access })));
        true
    }

    /// Answers a peer's request to have memory exposed to the mover that the frame's detail names.
    pub(super) fn expose(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        let (grant, index) = (parts.body.read::<Grant>()?, usize::from(parts.detail - 1));
        let link = self.peers[peer.0].link.as_deref_mut().ok_or_else(malformed)?;
        let mover = link.paths.movers.get(index).ok_or_else(malformed)?.0;
        let mut transports = self.context.transports.iter();
        let transport = transports.find(|it| it.attributes().name == mover.name);
        let answer = self.context.regions.find(grant.pass).and_then(|region| {
            let transport = transport.filter(|_| region.grant == grant && grant.len > 0);
            let (transport, rights) =
                (transport.ok_or_else(stale)?, Rights::from_bits_retain(grant.rights));
            let mut exposures = lock(&region.exposures);
            let exposure = exposures.entry(mover.name).or_insert_with(|| {
                let span = Span::new(grant.address as *const u8, grant.len as usize);
                let [read, write] = [Rights::READ, Rights::WRITE].map(|it| rights.contains(it));
                // SAFETY: the region ends the exposure before its owner gets the memory back.
                unsafe { transport.expose(uct::Buffer { span, kind: grant.kind() }, read, write) }
            });
            let (end, mut key) = (link.movers[index].as_mut().ok_or_else(stale)?, Vec::new());
            let admitted = exposure.as_deref().map_err(Clone::clone).and_then(|exposure| {
                end.admit(exposure, &mut key, &mut self.reports)
                    .map(|()| (exposure.has_atomics(), key))
            });
            admitted
                .inspect_err(|cause| log!(Info, "one-sided operations travel as messages: {cause}"))
        });
        self.take_reports(peer, index as u8);
        match answer {
            Ok((has_atomics, key)) => self.control(
                peer,
                header(Kind::Mapped, 1 + u8::from(has_atomics), 0, parts.word),
                &key,
            ),
            Err(cause) => self.send_end(peer, parts.word, Some(&cause)),
        }
        Ok(())
    }
}

impl Exposed {
    pub(super) fn read(parts: Parts) -> Self {
        Self { has_atomics: parts.detail > 1, key: parts.body.to_vec() }
    }
}
