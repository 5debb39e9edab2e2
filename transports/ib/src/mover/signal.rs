//! Puts that carry a signal, which their target hears of as the data lands.
//!
//! The signal goes ahead through the channel, and waits there for an immediate on each lane that has
//! part of the data. `Landed` follows the read back, so that later frames cannot overtake the
//! signal. Data that its target may have seen must not be written again, so a put that loses a lane is
//! not repeated here: the target is asked whether it has given the signal, and else never will.

use ucs::{Error, Result, error};
use uct::{Report, Signal, TransferId};

use super::notice::{Announcement, Immediate, Notice, TICKETS};

#[derive(Default)]
pub struct Signals {
    /// The ticket of this end's latest put, and that put while it waits for the answer to `Recall`.
    ticket: u32,
    recalled: Option<(TransferId, Error)>,
    /// The peer's signal that waits for its data.
    due: Option<Announcement>,
    /// The peer's latest immediate, and how many like it have come. They may overtake their announcement.
    counted: Option<(Immediate, u8)>,
}

impl Signals {
    /// Announces a put, and returns the ticket for its immediates.
    pub fn announce(&mut self, signal: Signal, reports: &mut Vec<Report>) -> u32 {
        self.ticket = (self.ticket + 1) % TICKETS;
        reports.push(Notice::Announcement(Announcement { ticket: self.ticket, signal }).report());
        self.ticket
    }

    /// Ends the put `id`, none of whose writes is in flight.
    pub fn end(&mut self, id: TransferId, failure: Option<Error>, reports: &mut Vec<Report>) {
        self.recalled = failure.map(|cause| (id, cause));
        match self.recalled {
            Some(_) => reports.push(Notice::Recall(()).report()),
            None => reports.extend([Notice::Landed(()).report(), Report::Fetched(id, Ok(()))]),
        }
    }

    pub fn on_recalled(&mut self, was_due: bool) -> Result<Report> {
        let unasked = || error!(Protocol, "the peer gave back a signal that was not recalled");
        let (id, cause) = self.recalled.take().ok_or_else(unasked)?;
        Ok(if was_due { Report::Declined(id, cause) } else { Report::Fetched(id, Ok(())) })
    }

    pub fn is_due(&self) -> bool {
        self.due.is_some()
    }

    pub fn on_announcement(&mut self, announcement: Announcement) -> Option<Report> {
        self.counted.take_if(|(immediate, _)| immediate.ticket != announcement.ticket);
        self.due = Some(announcement);
        self.give_if_complete()
    }

    pub fn on_immediate(&mut self, immediate: Immediate) -> Option<Report> {
        let before = self.counted.filter(|(it, _)| *it == immediate).map_or(0, |(_, count)| count);
        self.counted = Some((immediate, before.saturating_add(1)));
        self.give_if_complete()
    }

    pub fn on_landed(&mut self) -> Option<Report> {
        self.due.take().map(|announcement| Report::Signal(announcement.signal))
    }

    pub fn on_recall(&mut self) -> Report {
        Notice::Recalled(self.due.take().is_some().into()).report()
    }

    fn give_if_complete(&mut self) -> Option<Report> {
        let (immediate, count) = self.counted?;
        (immediate.ticket == self.due?.ticket && count == immediate.lanes)
            .then(|| self.on_landed())?
    }
}
