//! The zero-copy rendezvous: a transport's mover takes the data from buffer to buffer, and the
//! receiver then ends the send. A mover that declines leaves the message to the pipelined protocol.

use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, MemoryKind, Result, log};
use uct::{Attributes, Buffer, Fetch, Reach, Report, Sleep};

use super::rendezvous::Offered;
use super::select::{Case, Lanes, Line};
use super::trial::{self, Way};
use crate::engine::peer::Link;
use crate::engine::request::{Flags, State};
use crate::engine::{Engine, PeerId, Timer};
use crate::wire::{Kind, Parts, header, malformed};

/// A sender that has pushed nothing for this long is taken to be outside the library.
const SILENCE: Duration = Duration::from_micros(30);
/// How much of a message is taken over at a time, so that a sender that returns has some left.
const TAKE_OVER: usize = 256 * 1024;
/// Nanoseconds that a sender on this host loses in taking back the lines of its private cache that a
/// mover has read, when it next writes its buffer. Ranks that exchange data soon do.
const TAKING_BACK: f64 = 12_000.0;

pub(super) fn line(lanes: &Lanes<'_>, case: Case) -> Result<Line, String> {
    let (mover, channel) = (lanes.mover.clone()?, lanes.channel.cost);
    if !mover.memory.contains(&case.to) {
        return Err(format!("{} does not write {} memory", mover.name, case.to));
    }
    let shares_lines = case.loaded
        && case.from == MemoryKind::Host
        && lanes.channel.reach == Reach::Host
        && mover.reach == Reach::Host;
    let taking_back = if shares_lines { TAKING_BACK } else { 0.0 };
    Ok(Line {
        transport: mover.name,
        fixed: taking_back
            + 2.0 * (channel.latency + channel.overhead)
            + mover.cost.latency
            + mover.cost.overhead,
        per_byte: 1.0 / mover.cost.bandwidth,
        below: usize::MAX,
        // Staging would take device memory through the host, and hold up both devices' streams.
        by_rule: case.from != MemoryKind::Host,
    })
}

impl Link {
    /// The mover that a peer named, if it works at this end and writes `kind`.
    pub fn usable_mover(&self, index: u8, kind: MemoryKind) -> Option<Attributes> {
        let (attributes, _) = self.paths.movers.get(usize::from(index))?;
        (self.movers[usize::from(index)].is_some() && attributes.memory.contains(&kind))
            .then_some(*attributes)
    }

    fn fall_back(&mut self, mover: u8, reason: Error) {
        let counter = self.tally.mover(mover);
        counter.fallbacks += 1;
        let reason = reason.context(counter.transport);
        if self.fallback.is_none() {
            log!(Info, "a message goes over {} instead of {reason}", self.paths.channel.name);
        }
        self.fallback = Some(reason);
    }
}

impl Engine {
    /// Has a mover make the data of the send `id` fetchable, if one can.
    pub fn offer_key(&mut self, peer: PeerId, id: Key) -> Option<(u8, Vec<u8>)> {
        let request = &mut self.requests[id];
        let link = self.peers[peer.0].link.as_deref_mut()?;
        let from = request.data.whole().filter(|from| from.span.len > 0)?;
        let index = link.paths.mover_for(from.kind)?;
        let (mover, mut key) = (link.movers[usize::from(index)].as_mut()?, Vec::new());
        // SAFETY: the request releases the offer before it completes, or fails after `close`.
        match unsafe { mover.offer(id.to_bits(), from, &mut key, &mut self.reports) } {
            Ok(()) => request.mover = Some(index),
            Err(reason) => link.fall_back(index, reason),
        }
        let offered = request.mover;
        self.offers += usize::from(offered.is_some());
        self.take_reports(peer, index);
        Some((offered?, key))
    }

    /// The receiver has fetched the offer of the send `id`, or wanted none of it.
    pub fn offer_fetched(&mut self, peer: PeerId, id: Key) {
        let (mover, len) = (self.requests[id].mover, self.requests[id].len);
        if let (Some(mover), Some(link)) = (mover, self.link(peer)) {
            link.tally.mover(mover).add(len);
        }
        self.finish(id);
    }

    pub fn let_go_of_offer(&mut self, id: Key) {
        let request = &mut self.requests[id];
        let (Some(index), Some(peer)) = (request.mover.take(), request.peer) else { return };
        self.offers -= 1;
        if let Some(mover) =
            self.link(peer).and_then(|link| link.movers[usize::from(index)].as_mut())
        {
            mover.release(id.to_bits());
            self.stir_movers(peer);
        }
    }

    /// Has the offer's mover fill the receive `id`.
    pub fn fetch(&mut self, peer: PeerId, id: Key) {
        let request = &mut self.requests[id];
        (request.state, request.end) = (State::Fetching, request.len);
        request.flags |= Flags::CONFIRM;
        if let Some(index) = self.start_fetch(peer, id, 0) {
            self.take_reports(peer, index);
        }
    }

    /// Fetches or pulls, where the mover was chosen only because this processor is busy.
    pub fn fetch_on_trial(&mut self, peer: PeerId, id: Key) {
        let request = &mut self.requests[id];
        request.flags |= Flags::ON_TRIAL;
        match self.trial.begin(request.len, trial::now()) {
            Way::OneCopy => self.fetch(peer, id),
            Way::TwoCopies => self.pull(peer, id, true),
        }
    }

    /// Fetches from `offset` to the request's `end`, and returns the mover's place.
    fn start_fetch(&mut self, peer: PeerId, id: Key, offset: usize) -> Option<u8> {
        let request = &self.requests[id];
        let offer = request.rare.as_ref()?.offer.as_ref()?;
        let Offered::Ready(Some((index, key))) = &offer.data else { return None };
        let whole = request.data.whole()?;
        let to = Buffer { span: whole.span.take(request.end).skip(offset), ..whole };
        let mover = self.peers[peer.0].link.as_mut()?.movers[usize::from(*index)].as_mut()?;
        // SAFETY: the request stays open until the mover has reported or closed.
        unsafe {
            mover.fetch(
                Fetch { id: id.to_bits(), offer: offer.id, key, offset, to },
                &mut self.reports,
            )
        };
        Some(*index)
    }

    /// Reads the tail of the oldest pipelined receive whose sender has stopped pushing.
    pub fn take_over_from_silent_senders(&mut self, now: Instant) -> bool {
        let mut worked = false;
        for index in 0..self.active.len() {
            let peer = self.active[index];
            let Some(link) = self.peers[peer.0].link.as_deref_mut() else { continue };
            link.forget_finished_pulls(&self.requests);
            let Some(&id) = link.pulls.front() else { continue };
            if now - *link.silent_since.get_or_insert(now) < SILENCE {
                continue;
            }
            let request = &self.requests[id];
            let start = request.end.saturating_sub(TAKE_OVER).max(request.done);
            self.start_fetch(peer, id, start);
            match (self.reports.pop(), self.peers[peer.0].link.as_deref_mut()) {
                (Some(Report::Fetched(_, Ok(()))), _) => {
                    self.requests[id].end = start;
                    self.fill(peer, id, ucs::Span::EMPTY, 0);
                }
                // The sender's own pushes, or its failure, will end it.
                (_, Some(link)) => _ = link.pulls.pop_front(),
                _ => {}
            }
            (worked, self.pace.look) = (true, true);
        }
        worked
    }

    pub fn on_notice(&mut self, peer: PeerId, parts: Parts) -> Result<()> {
        let link = self.peers[peer.0].link.as_deref_mut().ok_or_else(malformed)?;
        let descriptor = (parts.detail != 0).then(|| link.take_descriptor()).transpose()?.flatten();
        // A mover that did not open here leaves every offer to the channel.
        if let Some(mover) = link.movers.get_mut(parts.word as usize).ok_or_else(malformed)? {
            let taken = mover.notice(&parts.body.to_vec(), descriptor, &mut self.reports);
            self.take_reports(peer, parts.word as u8);
            taken?;
        }
        Ok(())
    }

    /// Has the next round call the link's movers.
    pub fn stir_movers(&mut self, peer: PeerId) {
        if let Some(link) = self.link(peer) {
            (link.moving, link.has_moved) = (true, true);
            self.touch(peer);
        }
    }

    pub fn run_movers(&mut self, peer: PeerId) -> bool {
        let Some(link) = self.link(peer) else { return false };
        link.moving = false;
        let mut worked = false;
        for index in 0..link.movers.len() {
            let Some(link) = self.peers[peer.0].link.as_deref_mut() else { break };
            let Some(mover) = &mut link.movers[index] else { continue };
            match mover.progress(&self.waker, &mut self.reports) {
                Sleep::No => link.moving = true,
                Sleep::Until(time) if link.move_at.is_none_or(|set| time < set) => {
                    let timer = Timer::Mover(peer.0.to_bits());
                    link.move_at
                        .replace(time)
                        .into_iter()
                        .for_each(|set| _ = self.timers.remove(&(set, timer)));
                    self.timers.insert((time, timer));
                }
                Sleep::Until(_) | Sleep::Yes => {}
            }
            if !self.reports.is_empty() {
                self.take_reports(peer, index as u8);
                worked = true;
            }
        }
        worked
    }

    pub fn take_reports(&mut self, peer: PeerId, mover: u8) {
        self.stir_movers(peer);
        let mut reports = std::mem::take(&mut self.reports);
        for report in reports.drain(..) {
            match report {
                Report::Fetched(id, result) => {
                    self.hardware_reported(peer, Key::from_bits(id), false);
                    self.finish_with(Key::from_bits(id), result);
                }
                Report::Declined(id, reason) => {
                    self.link(peer)
                        .into_iter()
                        .for_each(|link| link.fall_back(mover, reason.clone()));
                    if !self.hardware_reported(peer, Key::from_bits(id), true) {
                        self.pull(peer, Key::from_bits(id), false);
                    }
                }
                Report::Signal(signal) => self.on_signal(peer, &signal),
                Report::Notice(bytes, descriptor) => {
                    let Some(link) = self.link(peer) else { continue };
                    let passed = descriptor
                        .as_ref()
                        .map(|fd| link.channel.send_descriptor(std::os::fd::AsFd::as_fd(fd)));
                    match passed {
                        Some(Err(error)) => link.broken = Some(error),
                        _ => self.control(
                            peer,
                            header(Kind::Notice, passed.is_some().into(), 0, mover.into()),
                            &bytes,
                        ),
                    }
                }
            }
        }
        self.reports = reports;
    }
}
