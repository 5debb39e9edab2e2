//! A link's movers. Their notices go straight to the peer, and their other reports wait for the connection.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use ucs::{Error, ErrorKind, MemoryKind, Result, log};
use uct::{Attributes, Capabilities, Mover, Report, Sleep};

use super::{Link, PendingWork};
use crate::reactor::{Reactor, Timer};
use crate::wire::{Frame, Kind, header, malformed};

#[derive(Default)]
pub(super) struct Movers {
    /// In the order of the link's paths, which is the peer's order too.
    ends: Vec<Option<Box<dyn Mover>>>,
    /// What the call under way has reported, and what earlier ones did, each with the mover's place.
    fresh: Vec<Report>,
    reports: VecDeque<(u8, Report)>,
    /// Why one last passed a message up.
    fallback: Option<Error>,
    were_used: bool,
    due_at: Option<Instant>,
}

impl Movers {
    pub(super) fn new(ends: Vec<Option<Box<dyn Mover>>>) -> Self {
        Self { ends, ..Self::default() }
    }

    pub(super) fn into_ends(self) -> Vec<Box<dyn Mover>> {
        self.ends.into_iter().flatten().collect()
    }
}

impl Link {
    /// The mover that a peer named, if it works at this end and writes `kind`.
    pub fn usable_mover(&self, index: u8, kind: MemoryKind) -> Option<Attributes> {
        let (attributes, _) = self.paths.movers.get(usize::from(index))?;
        let is_usable = self.movers.ends[usize::from(index)].is_some();
        (is_usable && attributes.memory.contains(&kind)).then_some(*attributes)
    }

    /// Whether copying `buffer` through the channel beats having the mover at `index` register it.
    pub fn is_better_copied(&self, index: u8, buffer: uct::Buffer) -> bool {
        let mover = self.movers.ends.get(usize::from(index)).and_then(Option::as_ref);
        let registration = mover.and_then(|mover| mover.registration(buffer));
        registration.is_some_and(|cost| !self.paths.repays(cost, buffer.span.len))
    }

    /// Makes a call of the mover at `index`, if it opened.
    pub fn with_mover<T>(
        &mut self,
        index: u8,
        call: impl FnOnce(&mut dyn Mover, &mut Vec<Report>) -> T,
    ) -> Option<T> {
        let mover = self.movers.ends.get_mut(usize::from(index))?.as_deref_mut()?;
        let result = call(mover, &mut self.movers.fresh);
        if !self.paths.movers[usize::from(index)].0.capabilities.contains(Capabilities::IMMEDIATE) {
            self.wake_movers(false);
        }
        self.sort_reports(index);
        Some(result)
    }

    fn sort_reports(&mut self, mover: u8) {
        let mut fresh = std::mem::take(&mut self.movers.fresh);
        for report in fresh.drain(..) {
            let Report::Notice(bytes, descriptor) = report else {
                self.movers.reports.push_back((mover, report));
                continue;
            };
            let frame = header(Kind::Notice, descriptor.is_some().into(), 0, mover.into());
            match descriptor.map_or(Ok(()), |descriptor| self.send_descriptor(descriptor.as_fd())) {
                Ok(()) => self.control(frame, &bytes),
                Err(error) => self.set_broken(error),
            }
        }
        self.movers.fresh = fresh;
    }

    /// The oldest report that is no notice, with its mover's place.
    #[inline]
    pub fn take_report(&mut self) -> Option<(u8, Report)> {
        self.movers.reports.pop_front()
    }

    /// Has the link's next turn call its movers, if they have ever had work.
    pub fn poll_movers_soon(&mut self) {
        if self.movers.were_used {
            self.pending |= PendingWork::MOVE;
            self.touch();
        }
    }

    /// Their timer has fired, or their interface has news of them.
    pub fn wake_movers(&mut self, by_timer: bool) {
        self.movers.due_at.take_if(|_| by_timer);
        self.movers.were_used = true;
        self.poll_movers_soon();
    }

    /// Moves their work along if they need that, and returns whether they reported anything.
    #[inline]
    pub fn run_movers(&mut self, reactor: &mut Reactor) -> bool {
        if !self.pending.contains(PendingWork::MOVE) {
            return false;
        }
        self.pending.remove(PendingWork::MOVE);
        let (mut worked, timer) = (false, Timer::Mover(self.connection()));
        for index in 0..self.movers.ends.len() {
            let Movers { ends, fresh, due_at, .. } = &mut self.movers;
            let Some(mover) = &mut ends[index] else { continue };
            match mover.progress(reactor.waker(), fresh) {
                Sleep::No => self.pending |= PendingWork::MOVE,
                Sleep::Until(time) if due_at.is_none_or(|set| time < set) => {
                    due_at
                        .replace(time)
                        .into_iter()
                        .for_each(|set| reactor.cancel_timer(set, timer));
                    reactor.set_timer(time, timer);
                }
                Sleep::Until(_) | Sleep::Yes => {}
            }
            if !fresh.is_empty() {
                self.poll_movers_soon();
                self.sort_reports(index as u8);
                worked = true;
            }
        }
        worked
    }

    pub fn on_notice(&mut self, frame: Frame) -> Result<()> {
        let descriptor = (frame.detail != 0).then(|| self.take_descriptor()).transpose()?.flatten();
        if frame.word >= self.movers.ends.len() as u64 {
            return Err(malformed());
        }
        let take = |mover: &mut dyn Mover, reports: &mut _| {
            mover.notice(&frame.body.to_vec(), descriptor, reports)
        };
        // A mover that did not open here leaves every offer to the channel.
        self.with_mover(frame.word as u8, take).unwrap_or(Ok(()))
    }

    /// The descriptor that a frame announced. Without a number left for it, another path must do.
    pub fn take_descriptor(&mut self) -> Result<Option<OwnedFd>> {
        match self.channel.take_descriptor() {
            Err(error) if error.kind() == ErrorKind::OutOfResources => {
                log!(Warn, "a slower path to {} is taken: {error}", self.peer.label);
                self.movers.fallback = Some(error);
                Ok(None)
            }
            taken => taken.map(Some),
        }
    }

    /// Notes that a message takes the channel, and not `mover`.
    pub fn fall_back(&mut self, mover: u8, reason: Error) {
        let reason = reason.context(self.tally.note_fallback(mover, &reason));
        if self.movers.fallback.is_none() {
            let (peer, channel) = (&self.peer.label, self.paths.channel.name);
            log!(Info, "a message exchanged with {peer} goes over {channel} instead of {reason}");
        }
        self.movers.fallback = Some(reason);
    }

    pub fn fallback(&self) -> Option<&Error> {
        self.movers.fallback.as_ref()
    }
}
