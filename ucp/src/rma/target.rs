//! Carrying out a peer's one-sided operations. Everything in them is checked again here, whatever the
//! initiator checked, and a refusal leaves the memory untouched.

use std::os::fd::AsFd;
use std::sync::atomic::{Ordering::Release, fence};

use ucs::slab::Key;
use ucs::{Error, MemoryKind, Result, error, log};
use uct::Signal;

use super::emulated::ATOMIC_PREFIX;
use crate::data::Bytes;
use crate::link::Link;
use crate::memory::{Atomic, Grant, Regions, Remote, Rights, stale};
use crate::proto::pipelined::Pipelined;
use crate::request::{Flags, Requests, Then};
use crate::resources::Resources;
use crate::wire::{Frame, Kind, Offer, header, malformed};

/// The serving side of one link.
#[derive(Default)]
pub struct Target {
    /// How many of the peer's writes without an answer have been handled, and whether one was refused since its
    /// last flush.
    applied: u64,
    refused: bool,
    /// The transfer of the last one that came in pieces. It is counted from its first.
    last_in_pieces: Option<Key>,
}

/// A transfer on the `len` bytes that `prefix` names. If they are refused, the peer's transfer `remote` is told.
fn open(
    (link, requests, regions): (&mut Link, &mut Requests, &Regions),
    (prefix, len, rights): (Bytes, usize, Rights),
    remote: u64,
) -> Result<Option<Key>> {
    let (pass, place) = Remote::decode(prefix)?;
    let buffer = regions.find(pass).and_then(|region| region.buffer(&place, len, rights));
    let buffer = buffer.inspect_err(|error| link.send_end(remote, Some(error))).ok();
    Ok(buffer.map(|buffer| requests.open_on(link.connection(), buffer)))
}

impl Target {
    /// How many writes are done, if the frame of the transfer `unfinished` is not.
    pub fn done(&self, unfinished: Option<Key>) -> u64 {
        self.applied - u64::from(unfinished.is_some() && unfinished == self.last_in_pieces)
    }

    /// Counts a write that has no answer of its own, and tells the peer if it failed.
    fn note_write(&mut self, link: &mut Link, failure: Option<&Error>) {
        self.applied += 1;
        // The peer keeps only the first refusal, so a flood of them needs no flood of answers.
        if failure.is_some() && !std::mem::replace(&mut self.refused, true) {
            link.send_end(0, failure);
        }
    }

    /// Starts on an eager put, and returns the transfer for its data, if it needs one. It is done before the next
    /// frame is read.
    pub fn on_eager_put(
        &mut self,
        (link, requests, regions): (&mut Link, &mut Requests, &Regions),
        Frame { prefix, body, more, .. }: Frame,
    ) -> Result<Option<Key>> {
        let ((pass, remote), len) = (Remote::decode(prefix)?, body.len() + more);
        // A program may spin on this put and then read an earlier one.
        fence(Release);
        let into = regions.find(pass).and_then(|region| {
            if let (&Remote::At(address), 0) = (&remote, more) {
                region.mapped(address, len, Rights::WRITE)?.store(body);
                return Ok(None);
            }
            region.check_on_host()?;
            let id = requests.open(region.buffer(&remote, len, Rights::WRITE)?);
            requests.expect(id, link.connection(), len);
            self.last_in_pieces = Some(id);
            Ok(Some(id))
        });
        self.note_write(link, into.as_ref().err());
        Ok(into.unwrap_or(None))
    }

    pub fn on_offered_put(
        (link, requests, regions): (&mut Link, &mut Requests, &Regions),
        prefix: Bytes,
        offer: Offer,
    ) -> Result<()> {
        // A fence does not wait for eager puts, and a mover on this thread may store this one with no barrier.
        fence(Release);
        if let Some(id) =
            open((link, requests, regions), (prefix, offer.len, Rights::WRITE), offer.id)?
        {
            requests[id].mark(Flags::CONFIRM);
            requests.match_offer(id, link.connection(), offer);
        }
        Ok(())
    }

    /// Takes a short put to a device's memory, which is answered when the device has the data.
    pub fn on_short_put(
        (link, requests, regions): (&mut Link, &mut Requests, &Regions),
        mut frame: Frame,
    ) -> Result<()> {
        let signal = (frame.detail != 0).then(|| frame.body.read::<Signal>()).transpose()?;
        let place = (frame.prefix, frame.body.len(), Rights::WRITE);
        if let Some(id) = open((link, requests, regions), place, frame.word)? {
            requests.expect(id, link.connection(), frame.body.len());
            requests[id].set_remote(frame.word);
            requests[id].mark(Flags::CONFIRM);
            signal.into_iter().for_each(|signal| requests[id].then(Then::Signal(Box::new(signal))));
            link.fill(requests, id, frame.body, 0);
        }
        Ok(())
    }

    pub fn on_get(
        (link, requests, regions): (&mut Link, &mut Requests, &Regions),
        pipelined: &mut Pipelined,
        mut frame: Frame,
    ) -> Result<()> {
        let len = frame.body.read::<u64>()? as usize;
        match open((link, requests, regions), (frame.prefix, len, Rights::READ), frame.word)? {
            Some(id) if frame.detail == 0 => {
                requests[id].push(frame.word, len, false);
                pipelined.push(link, &mut requests[id], id, MemoryKind::Host);
            }
            Some(id) => {
                requests[id].wanted(frame.word);
                requests.resume(id);
            }
            None => {}
        }
        Ok(())
    }

    pub fn on_atomic(
        &mut self,
        (link, requests, regions): (&mut Link, &mut Requests, &Regions),
        Frame { detail, word: reply, prefix, mut body, .. }: Frame,
    ) -> Result<()> {
        let (pass, Remote::At(address)) = Remote::decode(prefix)? else { return Err(malformed()) };
        let atomic = Atomic::decode(body.read()?)?;
        let region = match detail != 0 && self.refused {
            true => {
                Err(error!(AccessDenied, "a signal was withheld, as a write before it was refused"))
            }
            false => regions.find(pass),
        };
        let old = region.and_then(|region| {
            if reply == 0 || region.check_on_host().is_ok() {
                return region
                    .mapped(address, atomic.len(), Rights::all())?
                    .apply(&atomic)
                    .map(Some);
            }
            let id = requests.open_on(link.connection(), region.atomic_on_device(address, atomic)?);
            requests[id].set_remote(reply);
            requests[id].then(Then::Answer);
            requests.end(id, Ok(()));
            Ok(None)
        });
        match (reply, old) {
            (0, old) => self.note_write(link, old.as_ref().err()),
            (_, Ok(Some(old))) => Self::answer(link, reply, &old.to_le_bytes()[..atomic.len()]),
            (_, Ok(None)) => {}
            (_, Err(error)) => link.send_end(reply, Some(&error)),
        }
        Ok(())
    }

    /// Gives the peer's atomic `reply` the word's `old` value.
    pub fn answer(link: &mut Link, reply: u64, old: &[u8]) {
        link.control(header(Kind::Data, 0, 0, reply), old);
    }

    /// Gives the signal that came with a peer's put.
    pub fn on_signal(
        &mut self,
        (link, requests, regions): (&mut Link, &mut Requests, &Regions),
        signal: &Signal,
    ) {
        let (prefix, body) = (signal[..ATOMIC_PREFIX].into(), signal[ATOMIC_PREFIX..].into());
        let frame =
            Frame { kind: Kind::Atomic, detail: true.into(), word: 0, prefix, body, more: 0 };
        self.on_atomic((link, requests, regions), frame)
            .unwrap_or_else(|error| link.set_broken(error));
    }

    pub fn on_flush(&mut self, link: &mut Link, flush: u64) {
        self.refused = false;
        link.send_end(flush, None);
    }

    /// Answers with the descriptor behind a key, or has its memory exposed to the mover that the frame names.
    pub fn on_map(link: &mut Link, resources: &Resources, mut frame: Frame) -> Result<()> {
        let region = resources.regions().find_exactly(frame.body.read::<Grant>()?);
        let answer = match frame.detail.checked_sub(1) {
            None => region
                .and_then(|region| link.send_descriptor(region.descriptor()?.as_fd()))
                .map(|()| (0, Vec::new())),
            Some(index) => region.and_then(|region| {
                let name = link.paths().movers.get(usize::from(index)).ok_or_else(stale)?.0.name;
                let transport =
                    resources.transports().iter().find(|it| it.attributes().name == name);
                let transport = transport.filter(|_| region.span().len > 0).ok_or_else(stale)?;
                let admitted = region.exposed(&**transport, |exposure| {
                    let mut key = Vec::new();
                    let admitted =
                        link.with_mover(index, |it, reports| it.admit(exposure, &mut key, reports));
                    admitted
                        .ok_or_else(stale)?
                        .map(|()| (1 + u8::from(exposure.has_atomics()), key))
                });
                admitted.inspect_err(|cause| {
                    log!(
                        Info,
                        "the one-sided operations of {} travel as messages: {cause}",
                        link.peer().label
                    )
                })
            }),
        };
        match answer {
            Ok((detail, key)) => link.control(header(Kind::Mapped, detail, 0, frame.word), &key),
            Err(cause) => link.send_end(frame.word, Some(&cause)),
        }
        Ok(())
    }
}
