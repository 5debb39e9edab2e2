//! Starting puts, gets and atomics: by load and store where the memory is mapped, else on an adapter
//! or as messages.

use std::mem::take;
use std::sync::atomic::{Ordering::Release, fence};
use std::task::Poll;

use ucs::slab::Key;
use ucs::{MemoryKind, Result, Span, error};
use uct::{Capabilities, Sent};
use zerocopy::IntoBytes;

use super::key::Exposed;
use super::{Atomic, Newest, Remote, RemoteKey, Rights};
use crate::data::Data;
use crate::engine::outbox::{Heading, Job, Step};
use crate::engine::peer::Link;
use crate::engine::request::{Flags, State, Then};
use crate::engine::{Engine, PeerId};
use crate::wire::{Class, Kind, Parts, header, malformed};

/// The most segments in one frame. A longer list becomes a group of requests.
const SEGMENTS: usize = 448;

#[derive(Clone, Copy)]
pub enum Action {
    Put,
    Get,
    /// The request's buffer, unless it is empty, takes the old value.
    Atomic(Atomic),
    /// An atomic that is withheld if a write before it has failed.
    Signal(Atomic),
    /// Only finds out whether the memory can be mapped.
    Map,
}

#[derive(Clone)]
pub struct Access {
    pub key: RemoteKey,
    pub remote: Remote,
    pub action: Action,
    /// Whether it keeps off the adapter.
    pub by_message: bool,
    /// For a put, the signal that is queued behind it, in case an adapter can carry that too.
    pub signal: Option<Box<Access>>,
}

impl Action {
    #[inline(always)]
    fn rights(self) -> Rights {
        match self {
            Self::Put => Rights::WRITE,
            Self::Get => Rights::READ,
            Self::Atomic(_) | Self::Signal(_) => Rights::all(),
            Self::Map => Rights::empty(),
        }
    }

    fn len(self, data: &Data) -> usize {
        match self {
            Self::Atomic(atomic) | Self::Signal(atomic) => atomic.len(),
            _ => data.len(),
        }
    }
}

/// The length of an atomic's prefix, and its frame's payload.
pub(super) const ATOMIC_PREFIX: usize = size_of::<[u64; 3]>();
pub(super) fn encode_atomic(
    key: &RemoteKey,
    address: u64,
    atomic: &Atomic,
) -> [u8; ATOMIC_PREFIX + size_of::<super::atomic::AtomicFields>()] {
    let mut bytes = [0; _];
    let (front, back) = bytes.split_at_mut(ATOMIC_PREFIX);
    front.copy_from_slice(Remote::encode_at(key.grant().pass, address).as_bytes());
    back.copy_from_slice(atomic.encode().as_bytes());
    bytes
}

impl Link {
    fn send_atomic(
        &mut self,
        key: &RemoteKey,
        address: u64,
        atomic: &Atomic,
        is_signal: bool,
        reply: u64,
    ) -> Sent {
        let frame = header(Kind::Atomic, is_signal.into(), ATOMIC_PREFIX, reply);
        // SAFETY: there is no payload to outlive the call.
        let sent = unsafe { self.send(frame, &encode_atomic(key, address, atomic), Span::EMPTY) };
        self.remote_memory.written += u64::from(sent != Sent::Full && reply == 0);
        sent
    }
}

impl Engine {
    /// The mapped bytes, if `action` on them need not wait for anything before it.
    #[inline(always)]
    pub fn mapped_now(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        address: u64,
        len: usize,
        action: Action,
    ) -> Option<Result<Span>> {
        self.peers.get(peer.0).filter(|peer| peer.is_clear_for(action))?;
        key.mapped(address, len, action.rights())
    }

    /// An atomic on mapped memory with no request. It returns the old value.
    #[inline(always)]
    pub fn atomic_now(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        address: u64,
        atomic: &Atomic,
    ) -> Option<Result<u64>> {
        let word = self.mapped_now(peer, key, address, atomic.len(), Action::Atomic(*atomic))?;
        // SAFETY: the word is mapped and aligned, as mappings are at the same offset in a page.
        Some(
            atomic
                .check_alignment(word.as_ref().map_or(0, |word| word.address as u64))
                .and(word)
                .map(|word| unsafe { atomic.apply(word.address) }),
        )
    }

    /// An emulated put with no request, as [`Engine::send_inline`].
    ///
    /// # Safety
    /// `data` is readable host memory until the frame has left.
    pub unsafe fn put_inline(
        &mut self,
        peer: PeerId,
        key: &RemoteKey,
        address: u64,
        data: Span,
    ) -> Sent {
        if !key.is_settled()
            || key.mapping().is_some()
            || key.kind() != MemoryKind::Host
            || !self.is_emulated(peer, key)
            || self.peers.get(peer.0).is_none_or(|peer| peer.one_sided > 0)
            || key.grant().check(address, data.len, Rights::WRITE).is_err()
        {
            return Sent::Full;
        }
        // SAFETY: passed on to the caller.
        let sent = unsafe {
            self.send_inline(
                peer,
                Class::Put,
                0,
                Remote::encode_at(key.grant().pass, address).as_bytes(),
                data,
            )
        };
        if sent != Sent::Full {
            self.mark_unflushed(peer);
        }
        sent
    }

    /// Checks and queues the operation of the request `id`, in parts if its list is long.
    ///
    /// # Safety
    /// The request's buffer is valid until it completes.
    pub unsafe fn access(&mut self, peer: PeerId, id: Key, access: Access) {
        let (request, Access { key, remote, action, .. }) = (&mut self.requests[id], &access);
        let check = |address, len| {
            key.grant()
                .check(address, len, action.rights())
                .map(|_| Span::new(address as *const u8, len))
        };
        let checked =
            remote.data(action.len(&request.data), check).and_then(|_| match (action, remote) {
                (Action::Atomic(atomic) | Action::Signal(atomic), &Remote::At(address)) => {
                    atomic.check_alignment(address)
                }
                _ => Ok(()),
            });
        if let Poll::Ready(Err(error)) =
            checked.map_or_else(|error| Poll::Ready(Err(error)), |()| request.data.ready())
        {
            return self.fail(id, error);
        }
        request.flags |=
            if action.rights().contains(Rights::WRITE) { Flags::WRITES } else { Flags::READS };
        match (action, remote) {
            (Action::Put | Action::Get, _) if request.len == 0 => self.skip(id),
            (_, Remote::List(list)) if list.len() > SEGMENTS && request.data.is_packed() => {
                self.fail(
                    id,
                    error!(
                        Unsupported,
                        "packed data goes to at most {SEGMENTS} remote segments, not {}",
                        list.len()
                    ),
                );
            }
            (_, Remote::List(list)) if list.len() > SEGMENTS => {
                self.open_group(id);
                let mut offset = 0;
                for segments in list.chunks(SEGMENTS) {
                    let len = segments.iter().map(|(_, len)| len).sum();
                    let data = self.requests[id].data.slice(offset, len);
                    let (key, remote) = (key.clone(), Remote::List(segments.to_vec()));
                    let access = Access { key, remote, signal: None, ..access };
                    // SAFETY: the group stays open until its parts are over.
                    unsafe { self.access_in_group(peer, id, data, access) };
                    offset += len;
                }
                self.leave(id, None);
            }
            _ => {
                if matches!(action, Action::Put) && key.mapping().is_none() {
                    // SAFETY: passed on to the caller.
                    unsafe { request.data.flatten() };
                }
                self.submit(peer, Job::Access(id, Box::new(access)));
            }
        }
    }

    /// Starts an operation as one part of `group`.
    ///
    /// # Safety
    /// `data` is valid until the group completes.
    pub unsafe fn access_in_group(
        &mut self,
        peer: PeerId,
        group: Key,
        mut data: Data,
        access: Access,
    ) {
        if let Err(error) = self.live(peer) {
            return self.requests[group].fail(error);
        }
        data.resolve(self.device.as_ref());
        let part = self.request_for(peer, data);
        self.join(group, part);
        // SAFETY: passed on to the caller.
        unsafe { self.access(peer, part, access) };
    }

    /// Starts the operation at the head of the queue.
    pub fn run_access(&mut self, peer: PeerId, id: Key, access: &Access) -> Step {
        if self.find_mapping(peer, &access.key) == Step::Wait
            || self.peers[peer.0].holds_back(access.action)
        {
            return Step::Wait;
        }
        if let (Action::Signal(_), Some(link)) = (access.action, self.link(peer))
            && take(&mut link.remote_memory.signal_carried)
        {
            link.remote_memory.written += 1;
            self.finish(id);
            return Step::Done;
        }
        if let (Action::Signal(_), Some(refusal)) = (access.action, &self.peers[peer.0].refusal) {
            self.fail(id, refusal.context("a signal was withheld, as a write before it failed"));
            return Step::Done;
        }
        let data = &mut self.requests[id].data;
        let ready = data.ready();
        let by_processor = data.kind() == MemoryKind::Host && !data.is_packed() && ready.is_ready();
        if let Poll::Ready(Err(error)) = ready {
            // A packer or a device has failed since the operation was queued.
            self.fail(id, error);
        } else if matches!(access.action, Action::Map) {
            if self.expose_for_mapping(peer, &access.key) == Step::Wait {
                return Step::Wait;
            }
            self.finish(id);
        } else if access.key.mapping().is_none() || !by_processor {
            let step = self.run_in_hardware(peer, id, access);
            return step.unwrap_or_else(|| self.emulate(peer, id, access));
        } else if self.await_messages(peer, access.action) == Step::Wait {
            return Step::Wait;
        } else {
            let result = self.load_or_store(id, access);
            self.finish_with(id, result);
        }
        Step::Done
    }

    fn load_or_store(
        &mut self,
        id: Key,
        Access { key, remote, action, .. }: &Access,
    ) -> Result<()> {
        let local = &mut self.requests[id].data;
        let locate =
            |address, len| key.mapped(address, len, action.rights()).ok_or_else(malformed)?;
        let (remote, mut offset) = (remote.data(action.len(local), locate)?, 0);
        fence(Release);
        // The runs are listed a window at a time, as there may be one for each byte.
        let window = if remote.whole().is_some() { remote.len().max(1) } else { 64 << 10 };
        for run in (0..remote.len()).step_by(window).flat_map(|start| remote.runs(start, window)) {
            // SAFETY: the runs are mapped, an atomic's is aligned, and the buffer is the request's.
            unsafe {
                match action {
                    Action::Put => _ = local.gather(offset, run)?,
                    Action::Atomic(atomic) | Action::Signal(atomic) => {
                        local.write(
                            0,
                            Span::from(&atomic.apply(run.address).to_le_bytes()[..local.len()]),
                            true,
                        );
                    }
                    _ => local.write(offset, run, true),
                }
            }
            offset += run.len;
        }
        Ok(())
    }

    fn emulate(
        &mut self,
        peer: PeerId,
        id: Key,
        access @ Access { key, remote, action, .. }: &Access,
    ) -> Step {
        let request = &mut self.requests[id];
        if self.peers[peer.0].holds_back_message(access, request.len) {
            return Step::Wait;
        }
        let Some(link) = self.peers[peer.0].link.as_deref_mut() else { return Step::Wait };
        let (len, pass) = (request.len, key.grant().pass);
        // The target does not wait for its device, so it says when that has done an operation.
        let on_device = key.kind() != MemoryKind::Host;
        match (action, remote) {
            (Action::Atomic(atomic) | Action::Signal(atomic), &Remote::At(address))
                if on_device =>
            {
                return self.send_device_atomic(peer, id, access, address, atomic);
            }
            (Action::Atomic(atomic) | Action::Signal(atomic), &Remote::At(address)) => {
                let reply = if len == 0 { 0 } else { id.to_bits() };
                if link.send_atomic(
                    key,
                    address,
                    atomic,
                    matches!(action, Action::Signal(_)),
                    reply,
                ) == Sent::Full
                {
                    return Step::Wait;
                }
                if reply == 0 {
                    request.flags |= Flags::LENT;
                    self.finish(id);
                    return Step::Done;
                }
                (request.state, request.end) = (State::Receiving, len);
            }
            (Action::Get, _) => {
                // An offer costs a round trip, which pays only if a mover may take the data.
                let movable = link.paths.mover_for(key.kind()).is_some();
                let offer = movable && (len >= link.eager_below || on_device);
                let prefix = remote.encode(pass);
                let frame = header(Kind::Get, offer.into(), prefix.len(), id.to_bits());
                if !link.send_copy(frame, &[&prefix, (len as u64).as_bytes()].concat()) {
                    return Step::Wait;
                }
                (request.state, request.end) =
                    (if offer { State::Awaiting } else { State::Receiving }, len);
            }
            _ => {
                if let Some(step) = self.send_short_put(peer, id, access) {
                    return step;
                }
                let (class, prefix) = (Class::Put, remote.encode(pass));
                return self.run_send(
                    peer,
                    id,
                    &Heading { class, word: 0, prefix, eager: !on_device },
                );
            }
        }
        self.count_one_sided(peer, id, *action);
        Step::Done
    }

    /// Later operations wait for its answer. If the caller does not, another request takes that.
    fn send_device_atomic(
        &mut self,
        peer: PeerId,
        id: Key,
        access: &Access,
        address: u64,
        atomic: &Atomic,
    ) -> Step {
        let fetches = self.requests[id].len > 0;
        let reply = if fetches { id } else { self.request_for(peer, Data::heap(atomic.len())) };
        let is_signal = matches!(access.action, Action::Signal(_));
        let send = |link: &mut Link| {
            link.send_atomic(&access.key, address, atomic, is_signal, reply.to_bits())
        };
        if self.link(peer).map_or(Sent::Full, send) == Sent::Full {
            if !fetches {
                self.finish(reply);
            }
            return Step::Wait;
        }
        let request = &mut self.requests[reply];
        (request.state, request.end) = (State::Receiving, atomic.len());
        request.flags |= Flags::WRITES;
        self.count_one_sided(peer, reply, access.action);
        self.peers[peer.0].newest = Newest::DeviceAtomic;
        if !fetches {
            self.requests[id].flags |= Flags::LENT;
            self.finish(id);
        }
        Step::Done
    }

    /// Settles whether the key's memory is mapped, which may take a question to its owner.
    fn find_mapping(&mut self, peer: PeerId, key: &RemoteKey) -> Step {
        let Some(link) = self.peers[peer.0].link.as_deref_mut().filter(|_| !key.is_settled())
        else {
            return Step::Done;
        };
        let own = self.context.regions.find_exactly(*key.grant()).ok();
        if link.myself || !link.paths.channel.capabilities.contains(Capabilities::DESCRIPTORS) {
            key.settle(own.as_ref().filter(|_| link.myself).and_then(|region| region.descriptor()));
            return Step::Done;
        }
        self.ask_about(peer, key, 0);
        Step::Wait
    }

    /// Sends a `Map` with this `detail`, unless one is out.
    pub(super) fn ask_about(&mut self, peer: PeerId, key: &RemoteKey, detail: u8) {
        if self
            .link(peer)
            .is_some_and(|link| !std::mem::replace(&mut link.remote_memory.mapping, true))
        {
            let id = self.request_for(peer, Data::empty());
            let request = &mut self.requests[id];
            (request.state, request.rare().then) = (State::Asked, Then::Map(key.clone()));
            self.control(peer, header(Kind::Map, detail, 0, id.to_bits()), key.grant().as_bytes());
        }
    }

    pub fn on_mapped(&mut self, peer: PeerId, parts: Parts) -> Result<()> {
        let link = self.link(peer).ok_or_else(malformed)?;
        let file = (parts.detail == 0).then(|| link.take_descriptor()).transpose()?;
        let (id, request) = self.named_by(peer, parts.word).ok_or_else(malformed)?;
        let Then::Map(key) = &request.rare().then else { return Err(malformed()) };
        let (key, link) = (key.clone(), self.link(peer).ok_or_else(malformed)?);
        match file {
            Some(file) => key.settle(file),
            None => key.settle_exposure(&link.remote_memory, Some(Exposed::read(parts))),
        }
        self.finish(id);
        Ok(())
    }

    pub fn mapping_settled(&mut self, peer: PeerId, key: &RemoteKey) {
        if let Some(link) = self.link(peer) {
            link.remote_memory.mapping = false;
            key.settle(None::<std::os::fd::OwnedFd>);
            key.settle_exposure(&link.remote_memory, None);
            self.touch(peer);
        }
    }
}
