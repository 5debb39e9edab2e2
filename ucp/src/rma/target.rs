//! Carrying out a peer's one-sided operations. Everything in them is checked again here, whatever the
//! initiator checked, and a refusal leaves the memory untouched.

use std::os::fd::AsFd;
use std::sync::atomic::{Ordering::Release, fence};
use std::time::Instant;

use ucs::{Error, MemoryKind, Result, error};

use super::device_atomic::DeviceAtomic;
use super::region::{Backing, Region};
use super::remote::Pass;
use super::{Atomic, Remote, Rights};
use crate::data::Data;
use crate::engine::inbox::Inflow;
use crate::engine::request::{Flags, Request, State, Then};
use crate::engine::{Engine, PeerId};
use crate::proto::rendezvous::Offer;
use crate::wire::{Kind, Parts, header, malformed};

impl Engine {
    pub(super) fn registered(
        &self,
        pass: Pass,
        remote: &Remote,
        len: usize,
        rights: Rights,
    ) -> Result<Data> {
        let region = self.context.regions.find(pass)?;
        let data = remote.data(len, |address, len| region.locate(address, len, rights))?;
        Ok(data.registered(region.grant.kind(), self.device.as_ref(), region))
    }

    /// Counts a write that has no answer of its own, and tells the peer if it failed.
    fn applied(&mut self, peer: PeerId, failure: Option<Error>) {
        let Some(link) = self.link(peer) else { return };
        link.remote_memory.applied += 1;
        // The peer keeps only the first refusal, so a flood of them needs no flood of answers.
        if failure.is_some() && !std::mem::replace(&mut link.remote_memory.refused, true) {
            self.send_end(peer, 0, failure.as_ref());
        }
    }

    /// Starts on an eager put, and says where its data goes. It is done before the next frame is read.
    pub fn put_arrived(&mut self, peer: PeerId, parts: Parts) -> Result<Inflow> {
        let ((pass, remote), bytes) = (Remote::decode(parts.prefix)?, parts.body.span());
        // A program may spin on this put and then read an earlier one.
        fence(Release);
        let inflow = self.context.regions.find(pass).and_then(|region| {
            match (&remote, region.grant.kind(), parts.more) {
                (&Remote::At(address), MemoryKind::Host, 0) => {
                    // SAFETY: the payload is readable, and the region is writable while it is held.
                    unsafe { bytes.store_to(region.locate(address, bytes.len, Rights::WRITE)?) };
                    Ok(Inflow::Nowhere)
                }
                (_, MemoryKind::Host, _) => {
                    let data =
                        self.registered(pass, &remote, bytes.len + parts.more, Rights::WRITE)?;
                    let id = self.request_for(peer, data);
                    self.expect(peer, id, bytes.len + parts.more);
                    self.link(peer).ok_or_else(malformed)?.remote_memory.last_in_pieces = Some(id);
                    Ok(Inflow::Into(id))
                }
                _ => Err(not_on_host()),
            }
        });
        self.applied(peer, inflow.as_ref().err().cloned());
        Ok(inflow.unwrap_or(Inflow::Nowhere))
    }

    pub fn put_offered(&mut self, peer: PeerId, parts: Parts, offer: Offer) -> Result<()> {
        let (pass, remote) = Remote::decode(parts.prefix)?;
        match self.registered(pass, &remote, offer.len, Rights::WRITE) {
            Ok(data) => {
                let id = self.request_for(peer, data);
                self.requests[id].flags |= Flags::CONFIRM;
                self.take_offer(peer, id, offer);
            }
            Err(error) => self.send_end(peer, offer.id, Some(&error)),
        }
        Ok(())
    }

    pub fn on_get(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        let ((pass, remote), len) =
            (Remote::decode(parts.prefix)?, parts.body.read::<u64>()? as usize);
        match self.registered(pass, &remote, len, Rights::READ) {
            Ok(data) => {
                let id = self.request_for(peer, data);
                match parts.detail {
                    0 => self.push(peer, id, (parts.word, MemoryKind::Host), len, false),
                    _ => self.reply_with_offer(id, parts.word),
                }
            }
            Err(error) => self.send_end(peer, parts.word, Some(&error)),
        }
        Ok(())
    }

    pub fn on_atomic(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        let (pass, Remote::At(address)) = Remote::decode(parts.prefix)? else {
            return Err(malformed());
        };
        let atomic = Atomic::decode(parts.body.read()?)?;
        let is_signal = parts.detail != 0;
        let region = match self.link(peer).is_some_and(|it| is_signal && it.remote_memory.refused) {
            true => {
                Err(error!(AccessDenied, "a signal was withheld, as a write before it was refused"))
            }
            false => self.context.regions.find(pass),
        };
        let found = region.and_then(|region| {
            let word = region.locate(address, atomic.len(), Rights::all())?;
            atomic.check_alignment(address).map(|()| (region, word))
        });
        let old = match (found, self.device.clone()) {
            (Err(error), _) => Err(error),
            (Ok((region, word)), _) if region.grant.kind() == MemoryKind::Host => {
                // SAFETY: the word is aligned, and writable while the region is held.
                Ok(unsafe { atomic.apply(word.address) })
            }
            (Ok((region, word)), Some(device)) if parts.word != 0 => {
                let old = Data::heap(atomic.len()).registered(MemoryKind::Host, None, region);
                let to = old.whole().ok_or_else(malformed)?.span;
                // SAFETY: the request holds the region and the heap until the work has ended.
                let work = unsafe { DeviceAtomic::new(device, word, atomic, to) };
                let id = self.request_for(peer, old.filled_by(Box::new(work)));
                (self.requests[id].remote, self.requests[id].rare().then) =
                    (parts.word, Then::Answer);
                self.finish(id);
                return Ok(());
            }
            _ => Err(not_on_host()),
        };
        match (parts.word, old) {
            (0, old) => self.applied(peer, old.err()),
            (id, Ok(old)) => self.answer(peer, id, &old.to_le_bytes()[..atomic.len()]),
            (id, Err(error)) => self.send_end(peer, id, Some(&error)),
        }
        Ok(())
    }

    /// Gives the peer's atomic `id` the word's `old` value.
    pub fn answer(&mut self, peer: PeerId, id: u64, old: &[u8]) {
        self.control(peer, header(Kind::Data, 0, 0, id), old);
    }

    pub fn on_flush(&mut self, peer: PeerId, id: u64) -> Result<()> {
        self.link(peer).ok_or_else(malformed)?.remote_memory.refused = false;
        self.send_end(peer, id, None);
        Ok(())
    }

    pub fn on_map(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        if parts.detail != 0 {
            return self.expose(peer, parts);
        }
        let region = self.context.regions.find_exactly(parts.body.read()?);
        let link = self.link(peer).ok_or_else(malformed)?;
        let passed = region.and_then(|region| match region.descriptor() {
            Some(file) => link.channel.send_descriptor(file.as_fd()),
            None => Err(error!(Unsupported, "the memory cannot be mapped")),
        });
        match passed {
            Ok(()) => self.control(peer, header(Kind::Mapped, 0, 0, parts.word), &[]),
            Err(error) => self.send_end(peer, parts.word, Some(&error)),
        }
        Ok(())
    }

    /// Works on the operations that hold a region whose registration has been dropped. It tries to cancel
    /// all on memory that is only the application's own, and elsewhere the receives, whose message may
    /// never come. It ends the connections of those that are overdue.
    pub fn vacate(&mut self) {
        let holders = self.requests.keys_where(|request| deadline(request).is_some());
        for &id in &holders {
            let Some(request) = self.requests.get_mut(id) else { continue };
            let is_own = |region: &Region| matches!(region.backing, Backing::Own { .. });
            let is_unwanted = request.data.anchor().is_some_and(is_own)
                || matches!(request.state, State::Posted(_) | State::Reading { .. });
            if is_unwanted && !request.flags.contains(Flags::EVICTED) {
                request.flags |= Flags::EVICTED;
                self.cancel(self.outermost(id));
            }
        }
        self.progress();
        let now = Instant::now();
        let overdue = holders
            .into_iter()
            .filter_map(|id| self.requests.get(id))
            .filter(|request| deadline(request).is_some_and(|it| it <= now));
        for peer in overdue.filter_map(|request| request.peer).collect::<Vec<_>>() {
            let cause =
                "it did not finish with memory that is being deregistered (UCR_CLOSE_TIMEOUT)";
            self.fail_peer(peer, &error!(TimedOut, "{cause}"));
        }
    }
}

/// An operation that expects no answer is done before the next frame is read, which a device cannot promise.
fn not_on_host() -> Error {
    error!(AccessDenied, "the remote key is garbled: it names host memory, and this is a device's")
}

/// When `request` must have let go of its region.
fn deadline(request: &Request) -> Option<Instant> {
    request.data.anchor::<Region>()?.deadline.get().copied()
}
