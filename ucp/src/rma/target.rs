//! Carrying out a peer's one-sided operations. Everything in them is checked again here, whatever the
//! initiator checked, and a refusal leaves the memory untouched.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering::Release, fence};
use std::time::Instant;

use ucs::{Error, MemoryKind, Result, Span, error, lock};
use uct::{Frame, Piece};

use super::region::{Backing, Region};
use super::remote::Pass;
use super::{Atomic, Remote, Rights};
use crate::data::Data;
use crate::engine::inbox::{Body, Inflow, Labelled, Message};
use crate::engine::request::{Flags, Request};
use crate::engine::{Engine, PeerId};
use crate::proto::eager::INLINE;
use crate::proto::rendezvous::Offer;
use crate::wire::{Class, Kind, Parts, header, malformed};

impl Engine {
    fn registered(&self, pass: Pass, remote: &Remote, len: usize, rights: Rights) -> Result<Data> {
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
        let is_on_device = |region: Arc<Region>| region.grant.kind() != MemoryKind::Host;
        if parts.more > 0 && self.context.regions.find(pass).is_ok_and(is_on_device) {
            return self.gather_put(peer, parts);
        }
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
                _ => {
                    let mut data = self.registered(pass, &remote, bytes.len, Rights::WRITE)?;
                    // SAFETY: the payload is readable, and the data holds its region until it has drained.
                    unsafe {
                        data.write(0, bytes, self.is_owner);
                        loop {
                            if let std::task::Poll::Ready(written) =
                                data.drain(false, self.is_owner)
                            {
                                return written.map(|()| Inflow::Nowhere);
                            }
                        }
                    }
                }
            }
        });
        self.applied(peer, inflow.as_ref().err().cloned());
        Ok(inflow.unwrap_or(Inflow::Nowhere))
    }

    /// A device is waited for over an eager put, so the pieces of one are gathered first, behind its prefix.
    fn gather_put(&mut self, peer: PeerId, parts: Parts) -> Result<Inflow> {
        let (mut frame, len) = (parts.prefix.to_vec(), parts.body.span().len + parts.more);
        if len > INLINE {
            return Err(malformed());
        }
        let word = frame.len() as u64;
        frame.reserve_exact(len);
        let message = Message { peer, epoch: 0, cost: 0, body: Body::Here(frame) };
        Ok(Inflow::Kept(Box::new(Labelled {
            class: Class::Put,
            word,
            prefix: Vec::new(),
            message,
        })))
    }

    /// Carries out the put that was gathered in `frame`, which starts with a prefix of that length.
    pub fn put_gathered(&mut self, prefix: usize, frame: Message) -> Result<()> {
        let Body::Here(bytes) = &frame.body else { return Err(malformed()) };
        let header = header(Kind::Eager, Class::Put as u8, prefix, 0);
        // SAFETY: the bytes outlive the parts.
        let parts = unsafe { Parts::new(Frame { header, payload: bytes[..].into(), more: 0 }) }?;
        self.put_arrived(frame.peer, parts).map(drop)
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
        let old = match self.link(peer).is_some_and(|link| is_signal && link.remote_memory.refused)
        {
            true => {
                Err(error!(AccessDenied, "a signal was withheld, as a write before it was refused"))
            }
            false => self
                .context
                .regions
                .find(pass)
                .and_then(|region| self.apply(&region, address, &atomic)),
        };
        match (parts.word, old) {
            (0, old) => self.applied(peer, old.err()),
            (id, Ok(old)) => {
                self.control(peer, header(Kind::Data, 0, 0, id), &old.to_le_bytes()[..atomic.len()])
            }
            (id, Err(error)) => self.send_end(peer, id, Some(&error)),
        }
        Ok(())
    }

    fn apply(&self, region: &Region, address: u64, atomic: &Atomic) -> Result<u64> {
        let word = region.locate(address, atomic.len(), Rights::all())?;
        atomic.check_alignment(address)?;
        let Some(device) = self.device.as_ref().filter(|_| region.grant.kind() != MemoryKind::Host)
        else {
            // SAFETY: the word is aligned, and writable while the region is held.
            return Ok(unsafe { atomic.apply(word.address) });
        };
        let _alone = lock(&self.context.regions.device_atomics);
        let staging = device.staging(word)?;
        let copy: Span = staging.span().take(word.len);
        // SAFETY: the region and the staging memory, which is page-aligned, outlive both copies.
        unsafe {
            device.copy(&[Piece { from: word, to: copy }])?.wait()?;
            let old = atomic.apply(copy.address);
            device.copy(&[Piece { from: copy, to: word }])?.wait().map(|()| old)
        }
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
    /// the application's own, and ends the connections of those that are overdue.
    pub fn vacate(&mut self) {
        let holders = self.requests.keys_where(|request| deadline(request).is_some());
        for &id in &holders {
            let Some(request) = self.requests.get_mut(id) else { continue };
            let is_own = |region: &Region| matches!(region.backing, Backing::Own { .. });
            if request.data.anchor().is_some_and(is_own) && !request.flags.contains(Flags::EVICTED)
            {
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

/// When `request` must have let go of its region.
fn deadline(request: &Request) -> Option<Instant> {
    request.data.anchor::<Region>()?.deadline.get().copied()
}
