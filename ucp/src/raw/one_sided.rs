//! Put, get, atomics, fence and flush.
//!
//! An access outside the key's range or rights fails in the call. A stale or forged key fails a get or
//! a fetching atomic itself; for a put or a plain atomic, which may have completed by then, it fails
//! the next flush.

use std::sync::atomic::{Ordering::Release, fence};

use ucs::{MemoryKind, Span, error};
use uct::Sent;

use super::{Atomic, Completion, Data, Entered, PeerId, Remote, RemoteKey, Started};
use crate::engine::Engine;
use crate::proto::eager::INLINE;
use crate::rma::{Access, Action};

impl Engine {
    #[inline(never)]
    unsafe fn start_access(
        &mut self,
        peer: PeerId,
        key: &RemoteKey,
        remote: Remote,
        action: Action,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let access = Access { key: key.clone(), remote, action, by_message: false, signal: None };
        // SAFETY: the callers pass on the module's contract.
        self.start_on(peer, data, completion, |engine, id| unsafe {
            engine.access(peer, id, access)
        })
    }
}

impl Entered<'_> {
    /// Writes `data` into a peer's memory. It completes when the buffer may be reused; a flush tells
    /// that it has arrived.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn put(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        remote: Remote,
        mut data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        data.resolve(engine.device.as_ref());
        // SAFETY: passed on to the caller; the key keeps its mapping.
        unsafe {
            if let (&Remote::At(address), Some(span)) = (&remote, data.plain()) {
                if let Some(mapped) = engine.mapped_now(peer, key, address, span.len, Action::Put) {
                    fence(Release);
                    return mapped.map(|mapped| _ = span.store_to(mapped)).into();
                }
                match engine.put_inline(peer, key, address, span) {
                    Sent::Full => {}
                    sent => return engine.after_inline(peer, sent, completion),
                }
            }
            engine.start_access(peer, key, remote, Action::Put, data, completion)
        }
    }

    /// Reads a peer's memory into `data`.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn get(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        remote: Remote,
        mut data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        data.resolve(engine.device.as_ref());
        // SAFETY: passed on to the caller; the key keeps its mapping.
        unsafe {
            if let (&Remote::At(address), Some(span)) = (&remote, data.plain())
                && let Some(mapped) = engine.mapped_now(peer, key, address, span.len, Action::Get)
            {
                return mapped.map(|mapped| _ = mapped.copy_to(span)).into();
            }
            engine.start_access(peer, key, remote, Action::Get, data, completion)
        }
    }

    /// Changes the word at `address`. Unless `old` is empty it has the word's length, and takes the
    /// value that the word had.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn atomic(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        mut old: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        if !old.is_empty() && old.len() != atomic.width as usize {
            return Err(error!(
                InvalidInput,
                "an atomic's result needs {} bytes, not {}",
                atomic.width as usize,
                old.len()
            ))
            .into();
        }
        let engine = &mut *self.engine();
        old.resolve(engine.device.as_ref());
        // SAFETY: passed on to the caller.
        unsafe {
            if let Some(span) = old.plain()
                && let Some(value) = engine.atomic_now(peer, key, address, &atomic)
            {
                return value
                    .map(|value| _ = Span::from(&value.to_le_bytes()[..]).copy_to(span))
                    .into();
            }
            engine.start_access(
                peer,
                key,
                Remote::At(address),
                Action::Atomic(atomic),
                old,
                completion,
            )
        }
    }

    /// A put, and then an atomic on a signal word: a target that sees the signal sees all the data.
    /// After any write to this peer has failed, signals are withheld until a flush has reported it.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn put_with_signal(
        &self,
        peer: PeerId,
        (key, remote, data): (&RemoteKey, Remote, Data),
        (signal_key, address, signal): (&RemoteKey, u64, Atomic),
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: passed on to the caller.
        self.engine().start_on(peer, Data::empty(), completion, |engine, group| unsafe {
            engine.open_group(group);
            let signal = Access {
                key: signal_key.clone(),
                remote: Remote::At(address),
                action: Action::Signal(signal),
                by_message: false,
                signal: None,
            };
            // As a message, short data is in order with its signal without a round trip.
            let by_message = data.len() <= INLINE;
            let follows_by_itself = by_message && key.kind() == MemoryKind::Host;
            let carried = (!follows_by_itself).then(|| Box::new(signal.clone()));
            let put = Access {
                key: key.clone(),
                remote,
                action: Action::Put,
                by_message,
                signal: carried,
            };
            engine.access_in_group(peer, group, data, put);
            if engine.requests[group].error.is_none() {
                engine.fence(peer);
                engine.access_in_group(peer, group, Data::empty(), signal);
            }
            engine.leave(group, None);
        })
    }

    /// Finds out whether the key's memory can be mapped. Afterwards [`RemoteKey::mapping`] says.
    pub fn map(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        if key.is_settled() && key.kind() == MemoryKind::Host {
            return Ok(()).into();
        }
        // SAFETY: there is no buffer.
        unsafe {
            self.engine().start_access(
                peer,
                key,
                Remote::At(key.address()),
                Action::Map,
                Data::empty(),
                completion,
            )
        }
    }

    /// After [`Entered::map`], a peer's GPU memory as the calling thread's kernels see it, if it can be
    /// mapped. It stays mapped while the key lives.
    pub fn map_on_device(&self, peer: PeerId, key: &RemoteKey) -> Option<Span> {
        self.engine().map_on_device(peer, key)
    }

    /// Orders the puts and atomics started so far before those that follow, for `peer` or for each peer.
    pub fn fence(&self, peer: Option<PeerId>) {
        match peer {
            Some(peer) => self.engine().fence(peer),
            None => self.engine().fence_all(),
        }
    }

    /// Completes when everything started so far, for `peer` or for all peers, has left, and every
    /// one-sided operation is done at its target. It does not wait for receives to be posted.
    pub fn flush(
        &self,
        peer: Option<PeerId>,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let mut engine = self.engine();
        let Some(peer) = peer else {
            return engine.start(Data::empty(), completion, Engine::flush_all);
        };
        match engine.flush_at_once(peer) {
            Some(result) => result.into(),
            None => engine
                .start_on(peer, Data::empty(), completion, |engine, id| engine.flush(peer, id)),
        }
    }
}
