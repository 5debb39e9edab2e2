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
use ucs::{MemoryKind, Span, log};
use uct::{Capabilities, OneSided, OneSidedList, Reach, Signal};

use super::emulated::encode_atomic;
use super::order::Newest;
use super::{Access, Action, Initiator};
use crate::data::Buffer;
use crate::link::Link;
use crate::memory::{Atomic, AtomicOp, Exposed, Remote, RemoteKey, Rights, Width};
use crate::proto::Step;
use crate::request::{Flags, Receiving, Requests};
use crate::select::INLINE;

/// The most that are under way to one peer, which bounds the copies of short puts.
pub(super) const UNDER_WAY: usize = 512;
/// The longest list for a mover, whose pieces are written out.
const MOST_PIECES: usize = 1 << 20;
/// An adapter takes a work request for each piece of a list, which beats one message from this length on.
const ADAPTER_PIECE: usize = 4096;

/// The place of the mover that would reach the key's memory if it were exposed, and whether it is on this host.
#[inline]
fn one_sided_mover(link: &Link, key: &RemoteKey) -> Option<(u8, bool)> {
    let index = link.paths().mover_for(key.kind())?;
    let (mover, _) = &link.paths().movers[usize::from(index)];
    mover
        .capabilities
        .contains(Capabilities::ONE_SIDED)
        .then_some((index, mover.reach == Reach::Host))
}

/// That mover, if it can map the memory. A mapping cannot hold its holder to fewer rights.
fn mapping_mover(link: &Link, key: &RemoteKey) -> Option<u8> {
    let is_open = key.grant().mappable == 0 && key.grant().rights == Rights::all().bits();
    let (index, is_near) = one_sided_mover(link, key)?;
    (is_near && is_open && key.kind() != MemoryKind::Host).then_some(index)
}

/// The mover's name for `action`, if hardware has one.
fn in_hardware(action: Action) -> Option<uct::Action> {
    match action.atomic() {
        None if matches!(action, Action::Put) => Some(uct::Action::Put),
        None => Some(uct::Action::Get),
        Some(Atomic { width: Width::U32, .. }) => None,
        Some(Atomic { op: AtomicOp::Add, operand, .. }) => Some(uct::Action::Add(operand)),
        Some(Atomic { op: AtomicOp::CompareSwap, operand: new, compare: expected, .. }) => {
            Some(uct::Action::CompareSwap { expected, new })
        }
        Some(_) => None,
    }
}

impl Initiator {
    /// Whether operations with `key` are known to keep off the movers.
    #[inline]
    pub(super) fn is_emulated(&self, link: &Link, key: &RemoteKey) -> bool {
        one_sided_mover(link, key).is_none() || matches!(key.exposure(&self.identity), Some(None))
    }

    /// Whether an operation with `key` that starts now has company, and gains by waiting for more. An adapter starts
    /// each without a progress call.
    pub fn has_company(&self, link: &Link, key: &RemoteKey) -> bool {
        self.order.open() > 0
            && (one_sided_mover(link, key).is_none_or(|(_, is_near)| is_near)
                || self.is_emulated(link, key))
    }

    /// Whether a write that has completed may still be with a mover.
    pub fn needs_mover(&self) -> bool {
        !self.in_hardware.is_empty()
    }

    /// Has the key's device memory exposed, if it is on this host, so that it can be mapped.
    pub(super) fn expose_for_mapping(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        key: &RemoteKey,
    ) -> Step {
        match mapping_mover(link, key) {
            Some(index) if self.exposure(link, requests, key, index).is_pending() => Step::Wait,
            _ => Step::Done,
        }
    }

    /// That memory as the calling thread's kernels see it.
    pub fn map_on_device(&self, link: &mut Link, key: &RemoteKey) -> Option<Span> {
        key.on_device(|| {
            let (index, exposed) = (mapping_mover(link, key)?, key.exposure(&self.identity)??);
            let mapped = link.with_mover(index, |mover, _| mover.map(&exposed.key))?;
            mapped
                .inspect_err(|cause| {
                    log!(Info, "cannot map {key:?} of {}: {cause}", link.peer().label)
                })
                .ok()
        })
    }

    /// Starts an operation on a mover, with its signal if it `may_carry` that. `None` if no mover can do it.
    pub(super) fn run_in_hardware(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        (mut id, access): (Key, &Access),
        may_carry: bool,
    ) -> Option<Step> {
        let Access { key, remote, by_message: false, .. } = access else { return None };
        let ((index, is_near), action) = (one_sided_mover(link, key)?, in_hardware(access.action)?);
        let is_batch = !requests[id].members().is_empty();
        let buffer = requests[id].buffer();
        (buffer.ready() == Poll::Ready(Ok(()))).then_some(())?;
        link.usable_mover(index, buffer.kind())?;
        let (len, is_put) = (buffer.len(), action == uct::Action::Put);
        let whole =
            if let &Remote::At(address) = remote { buffer.whole().map(|_| address) } else { None };
        // A batch's operations would each have gone to the adapter.
        let most = if is_near || is_batch { MOST_PIECES } else { len / ADAPTER_PIECE };
        let pieces = if whole.is_some() { Vec::new() } else { access.pieces(buffer, most)? };
        let short_put = buffer.run().filter(|_| whole.is_some() && is_put && len <= INLINE);
        let Poll::Ready(exposed) = self.exposure(link, requests, key, index) else {
            return Some(Step::Wait);
        };
        let is_atomic = access.action.atomic().is_some();
        let exposed = exposed.filter(|exposed| exposed.has_atomics || !is_atomic)?;
        if self.order.open() >= UNDER_WAY
            || self.order.awaits_messages(link, requests, access.action)
        {
            return Some(Step::Wait);
        }
        // On one host the fence costs no round trip.
        let Poll::Ready(signal) =
            self.signal_to_carry(link, requests, access, may_carry && !is_near && whole.is_some())
        else {
            return Some(Step::Wait);
        };
        // A write that needs nothing of its caller completes now, and another transfer does its work.
        let unread = (is_atomic && len == 0).then(|| Buffer::copy_of([0; 8][..].into()));
        if let Some(copy) = short_put.map(|run| Buffer::copy_of(run.bytes())).or(unread) {
            requests.end(id, Ok(()));
            id = requests.open_on(link.connection(), copy);
            requests[id].mark(Flags::FOR_FLUSH);
        }
        let transfer = &mut requests[id];
        transfer.receive(Receiving::ByMover, 0);
        transfer.mark(if signal.is_some() { Flags::SIGNALS } else { Flags::empty() });
        let newest = match action {
            uct::Action::Put => Newest::Put { len: Some(len) },
            uct::Action::Get => Newest::Get,
            _ => Newest::AdapterAtomic,
        };
        self.order.note_open(transfer, newest);
        self.turns += 1;
        let carried = signal.and(access.signal.clone());
        self.in_hardware.insert(id, Access { signal: carried, turn: self.turns, ..access.clone() });
        link.tally().one_sided(index, action, transfer.len(), transfer.buffer().kind());
        let offset = whole.map(|address| (address - key.address()) as usize);
        let (id, key, buffer) = (id.to_bits(), &exposed.key[..], transfer.buffer());
        link.with_mover(index, |mover, reports| match offset {
            Some(offset) => buffer.access(
                |local| OneSided { id, key, offset, action, local, signal },
                mover,
                reports,
            ),
            None => buffer.access_list(
                OneSidedList { id, key, is_put, kind: buffer.kind(), pieces: &pieces },
                mover,
                reports,
            ),
        });
        Some(Step::Done)
    }

    /// The signal behind `put`, if it may go along. It is pending while its word's owner is asked.
    pub(super) fn signal_to_carry(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        put: &Access,
        may_carry: bool,
    ) -> Poll<Option<Signal>> {
        let behind = put.signal.as_deref().filter(|_| may_carry && self.order.open() == 0);
        let Some(
            signal @ &Access {
                ref key,
                remote: Remote::At(address),
                action: Action::Signal(atomic),
                ..
            },
        ) = behind
        else {
            return Poll::Ready(None);
        };
        if key.kind() != MemoryKind::Host || signal.check(atomic.len()).is_err() {
            return Poll::Ready(None);
        }
        // A word that takes the adapter's atomics may not be atomic with the processor's.
        if let Some((index, _)) =
            one_sided_mover(link, key).filter(|_| in_hardware(signal.action).is_some())
            && ready!(self.exposure(link, requests, key, index)).is_some_and(|it| it.has_atomics)
        {
            return Poll::Ready(None);
        }
        Poll::Ready(Some(encode_atomic(key, address, &atomic).0))
    }

    /// How the mover at `index` reaches the key's memory, if it does. The first call asks the owner.
    fn exposure(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        key: &RemoteKey,
        index: u8,
    ) -> Poll<Option<Arc<Exposed>>> {
        let known = key.exposure(&self.identity);
        if known.is_none() {
            self.ask_about(link, requests, key, index + 1);
        }
        known.map_or(Poll::Pending, Poll::Ready)
    }

    /// A mover has done the transfer `id`, which may be one of these.
    pub fn on_done(&mut self, id: Key) {
        self.in_hardware.remove(&id);
    }

    /// A mover has declined it. If it is one of these, this is what must go back to the outbox, in its turn.
    pub fn on_declined(&mut self, requests: &mut Requests, id: Key) -> Option<Access> {
        let access = self.in_hardware.remove(&id)?;
        requests[id].requeue();
        self.order.note_over(false);
        Some(Access { by_message: true, ..access })
    }
}
