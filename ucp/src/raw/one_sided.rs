//! Put, get, atomics, fence and flush.
//!
//! An access outside the key's range or rights fails in the call. A stale or forged key fails a get or
//! a fetching atomic itself; for a put or a plain atomic, which may have completed by then, it fails
//! the next flush.

use std::sync::atomic::{Ordering::SeqCst, fence};

use ucs::slab::Key;
use ucs::{MemoryKind, Span, error};
use uct::Sent;
use zerocopy::IntoBytes;

use super::messages::{await_leaving, send_at_once};
use super::{Atomic, Completion, Data, EndpointId, Entered, Remote, RemoteKey, Started};
use crate::connection::batch::{self, Candidate};
use crate::data::Buffer;
use crate::rma::{Access, Action, by_processor};
use crate::select::INLINE;
use crate::wire::Class;
use crate::worker::Engine;

/// Does an operation by load and store, if its memory is mapped and it would overtake nothing.
#[inline(always)]
fn access_at_once(
    engine: &mut Engine,
    (peer, key, remote): (EndpointId, &RemoteKey, &Remote),
    action: Action,
    buffer: &Buffer,
) -> Option<ucs::Result<()>> {
    let (&Remote::At(address), Some(run), Some(_)) = (remote, buffer.plain(), key.mapping()) else {
        return None;
    };
    engine.connections.get(peer.connection())?.is_clear_for(action).then_some(())?;
    // A caller that polls memory between its accesses is not idle, though progress finds nothing.
    engine.parts.reactor.note_work();
    Some(by_processor(key, &Remote::At(address), action, &mut run.into()))
}

/// Starts an operation that the processor cannot simply do now.
#[inline(never)]
fn access_slowly(
    engine: &mut Engine,
    (peer, key, remote): (EndpointId, &RemoteKey, Remote),
    (action, candidate): (Action, Option<Candidate>),
    mut buffer: Buffer,
    completion: impl FnOnce() -> Option<Completion>,
) -> Started {
    if let (Action::Put, &Remote::At(address), Some(run)) = (action, &remote, buffer.plain())
        && let Some(connection) = engine.connections.get(peer.connection())
        && let Some(prefix) = connection.put_prefix(key, address, run.len())
        && let sent @ (Sent::Left | Sent::Held(_)) = send_at_once(
            (Some(connection), &mut engine.parts.reactor),
            (Class::Put, 0, prefix.as_bytes()),
            run,
        )
    {
        connection.note_put(&mut engine.parts);
        return if sent == Sent::Left {
            Ok(()).into()
        } else {
            await_leaving(engine, peer, buffer, completion)
        };
    }
    if let Some(first) = candidate
        && engine.live(peer).is_ok_and(|connection| first.may_begin(connection, &mut buffer))
    {
        let begun = engine
            .on(peer.connection(), |it, parts| first.begin((it, parts), buffer, completion()));
        return Started::Pending(begun.expect("the connection is live"));
    }
    let access = Access::new(key, remote, action);
    engine.start_on(peer, buffer, completion, |connection, parts, id| {
        connection.access(id, access, parts)
    })
}

/// Adds an operation with this `data` to the batch before it, and returns that, if it can.
///
/// # Safety
/// See the [module](super#safety).
#[inline(never)]
unsafe fn join(engine: &mut Engine, candidate: &Candidate, data: &Data) -> Option<Key> {
    let key = candidate.peer.connection();
    let connection = engine.connections.get(key).filter(|it| it.has_queued())?;
    // SAFETY: passed on to the caller.
    let append = |buffer: &mut Buffer, devices: &_| unsafe { buffer.append(data, devices) };
    let batch = candidate.join((connection, &mut engine.parts), append);
    if batch.is_none() {
        engine.on(key, batch::close);
    }
    batch
}

impl Entered<'_> {
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    unsafe fn access(
        &self,
        (peer, key, remote): (EndpointId, &RemoteKey, Remote),
        action: Action,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        let candidate = match (action, &remote, data.bare()) {
            (Action::Put | Action::Get, &Remote::At(address), Some(local)) if !self.is_hasty() => {
                Some(Candidate { peer, key, action, local, address })
            }
            _ => None,
        };
        if let Some(it) = &candidate
            // SAFETY: passed on to the caller.
            && let Some(batch) = unsafe { join(engine, it, &data) }
        {
            let requests = &mut engine.parts.requests;
            return Started::Pending(requests.add_member(
                batch,
                (it.local, it.address),
                completion(),
            ));
        }
        // SAFETY: passed on to the caller.
        let Some(buffer) = (unsafe { self.buffer(engine, data) }) else { return self.put_off() };
        if let Some(result) = access_at_once(engine, (peer, key, &remote), action, &buffer) {
            return result.into();
        }
        if self.is_hasty() {
            return self.put_off();
        }
        access_slowly(engine, (peer, key, remote), (action, candidate), buffer, completion)
    }

    /// Writes `data` into a peer's memory. It completes when the buffer may be reused; a flush tells
    /// that it has arrived.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn put(
        &self,
        peer: EndpointId,
        key: &RemoteKey,
        remote: Remote,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: passed on to the caller.
        unsafe { self.access((peer, key, remote), Action::Put, data, completion) }
    }

    /// Reads a peer's memory into `data`.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn get(
        &self,
        peer: EndpointId,
        key: &RemoteKey,
        remote: Remote,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: passed on to the caller.
        unsafe { self.access((peer, key, remote), Action::Get, data, completion) }
    }

    /// As [`Entered::put`] or [`Entered::get`], for several keys' memory, with one completion.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn access_each(
        &self,
        peer: EndpointId,
        is_put: bool,
        each: Vec<(&RemoteKey, Remote, Data)>,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let action = if is_put { Action::Put } else { Action::Get };
        self.engine().start_on(peer, Buffer::empty(), completion, |connection, parts, group| {
            let mut queued = Vec::new();
            parts.requests.open_group(group);
            parts.requests[group].mark(action.flags());
            for (key, remote, data) in each {
                let (requests, devices) = (&mut parts.requests, parts.resources.devices());
                // SAFETY: passed on to the caller.
                let part = requests
                    .open_part(group, peer.connection(), unsafe { Buffer::new(data, devices) });
                Access::new(key, remote, action).prepare(part, (requests, devices), &mut queued);
            }
            parts.requests.leave(group, None);
            connection.submit_accesses(queued, parts);
        })
    }

    /// Changes the word at `address`. Unless `old` is empty it has the word's length, and takes the
    /// value that the word had.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn atomic(
        &self,
        peer: EndpointId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        old: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        #[cold]
        fn misfit(width: usize, len: usize) -> ucs::Error {
            error!(InvalidInput, "an atomic's result needs {width} bytes, not {len}")
        }
        if !old.is_empty() && old.len() != atomic.len() {
            return Err(misfit(atomic.len(), old.len())).into();
        }
        // SAFETY: passed on to the caller.
        unsafe {
            self.access((peer, key, Remote::At(address)), Action::Atomic(atomic), old, completion)
        }
    }

    /// A put, and then an atomic on a signal word: a target that sees the signal sees all the data.
    /// After any write to this peer has failed, signals are withheld until a flush has reported it.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn put_with_signal(
        &self,
        peer: EndpointId,
        (key, remote, data): (&RemoteKey, Remote, Data),
        (signal_key, address, signal): (&RemoteKey, u64, Atomic),
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        // SAFETY: passed on to the caller.
        let buffer = unsafe { Buffer::new(data, engine.parts.resources.devices()) };
        let (word, signal) = (Remote::At(address), Action::Signal(signal));
        if signal_key.mapping().is_some()
            && engine.connections.get(peer.connection()).is_some_and(|it| it.may_signal())
            && let Some(put) = access_at_once(engine, (peer, key, &remote), Action::Put, &buffer)
        {
            let signal = |()| by_processor(signal_key, &word, signal, &mut Buffer::empty());
            return put.and_then(signal).into();
        }
        let signal = Access::new(signal_key, word, signal);
        // As a message, short data is in order with its signal without a round trip.
        let by_message = buffer.len() <= INLINE;
        let follows_by_itself = by_message && key.kind() == MemoryKind::Host;
        let carried = (!follows_by_itself).then(|| Box::new(signal.clone()));
        let put = Access { by_message, signal: carried, ..Access::new(key, remote, Action::Put) };
        engine.start_on(peer, Buffer::empty(), completion, |connection, parts, group| {
            parts.requests.open_group(group);
            connection.access(
                parts.requests.open_part(group, peer.connection(), buffer),
                put,
                parts,
            );
            connection.settle(parts);
            if parts.requests[group].error().is_none() && connection.failure().is_none() {
                connection.fence(parts);
                connection.access(
                    parts.requests.open_part(group, peer.connection(), Buffer::empty()),
                    signal,
                    parts,
                );
            }
            parts.requests.leave(group, connection.failure().cloned());
        })
    }

    /// Finds out whether the key's memory can be mapped. Afterwards [`RemoteKey::mapping`] says.
    pub fn map(
        &self,
        peer: EndpointId,
        key: &RemoteKey,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        if key.is_settled() && key.kind() == MemoryKind::Host {
            return Ok(()).into();
        }
        access_slowly(
            &mut self.engine(),
            (peer, key, Remote::At(key.address())),
            (Action::Map, None),
            Buffer::empty(),
            completion,
        )
    }

    /// After [`Entered::map`], a peer's GPU memory as the calling thread's kernels see it, if it can be
    /// mapped. It stays mapped while the key lives.
    pub fn map_on_device(&self, peer: EndpointId, key: &RemoteKey) -> Option<Span> {
        self.engine().on(peer.connection(), |connection, _| connection.map_on_device(key))?
    }

    /// Orders the puts and atomics started so far before those that follow, for `peer` or for each peer.
    pub fn fence(&self, peer: Option<EndpointId>) {
        let mut engine = self.engine();
        fence(SeqCst);
        let all = if peer.is_none() {
            engine.parts.unflushed.iter().copied().collect()
        } else {
            Vec::new()
        };
        for key in all.into_iter().chain(peer.map(EndpointId::connection)) {
            engine.on(key, |connection, parts| {
                // A program that flushes its endpoints one by one must not pay here for each that it ever used.
                if peer.is_some() || !connection.leave_unflushed(false, parts) {
                    connection.fence(parts);
                }
            });
        }
    }

    /// Completes when everything started so far, for `peer` or for all peers, has left, and every
    /// one-sided operation is done at its target. It does not wait for receives to be posted.
    pub fn flush(
        &self,
        peer: Option<EndpointId>,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        self.flush_in_turn(completion, |engine, done| {
            let Some(peer) = peer else { return engine.start(Buffer::empty(), done, flush_all) };
            match engine.connections.get(peer.connection()).and_then(|it| it.flush_at_once()) {
                Some(result) => result.into(),
                None => engine
                    .start_on(peer, Buffer::empty(), done, |it, parts, id| it.flush(id, parts)),
            }
        })
    }
}

/// Makes the transfer `group` a flush of every connection.
fn flush_all(engine: &mut Engine, group: Key) {
    engine.parts.requests.open_group(group);
    for key in Vec::from_iter(engine.parts.unflushed.iter().copied()) {
        engine.on(key, |connection, parts| match connection.flush_at_once() {
            Some(result) => {
                connection.leave_unflushed(true, parts);
                result.unwrap_or_else(|error| parts.requests[group].set_failure(error));
            }
            None => connection.flush(parts.requests.open_part(group, key, Buffer::empty()), parts),
        });
    }
    engine.parts.requests.leave(group, engine.parts.refusal.take());
}
