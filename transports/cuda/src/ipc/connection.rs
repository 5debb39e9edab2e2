//! The mover between two processes: the half that owns buffers, and handing each call to its half.
//!
//! The [receiver](super::receiver) decides which process makes a fetch's copy. The initiator makes that of a
//! put or a get.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::task::{Poll, Waker};
use std::time::Instant;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use ucs::{Result, error};
use uct::{
    Allocation, Buffer, Exposure, Fetch, Mover, OneSided, OneSidedList, Peer, Report, Sleep,
    TransferId,
};

use super::board::Board;
use super::export::Local;
use super::exposure::Exposed;
use super::import::View;
use super::link::{Link, Pieces, Purpose};
use super::process::Process;
use super::receiver::Receiver;
use super::wire::{Notice, Region, malformed, read, write};
use crate::driver::pointer::Place;
use crate::stream_order::retained::place_of;

/// An exposure's: the name of its owner's board, its serial number there, and its memory.
type Key = (u64, u64, Region);

pub struct Connection {
    /// It comes before the receiver's bounce buffer, so that it is dropped first.
    link: Link,
    receiver: Receiver,
    offers: FxHashMap<TransferId, Local>,
    /// That of the latest exposure on this end's board.
    serial: u64,
}

impl Connection {
    pub fn new(peer: Peer) -> Self {
        Self {
            link: Link::new(peer),
            receiver: Receiver::default(),
            offers: FxHashMap::default(),
            serial: 0,
        }
    }

    fn push(&mut self, token: u64, offer: TransferId, offset: u64, to: Region) -> Result<()> {
        let (len, offer) = (to.len(), self.offers.get(&offer));
        let (to, mut from) = (to.part(0, len)?, offer.ok_or_else(malformed)?.clone());
        from.span = from.span.skip(offset as usize).take(to.len() as usize);
        if !to.is_mappable() || from.span.len as u64 != to.len() {
            return Err(malformed());
        }
        // An application that frees a buffer in flight gets an error, where a kernel would fault.
        match place_of(from.span) {
            Ok(_) => self.link.start(Purpose::Push(token), from, to),
            Err(error) => self.ended(Purpose::Push(token), Err(error)),
        }
        Ok(())
    }

    fn start_access(&mut self, list: OneSidedList<'_>) -> Result<()> {
        let OneSidedList { id, mut key, is_put, pieces, .. } = list;
        let (name, serial, region): Key = read(&mut key)?;
        if self.link.peer_board().is_none_or(|board| board.name() != name) {
            return Err(error!(Unsupported, "the memory's owner shares no page with this process"));
        }
        let start = pieces.iter().map(|&(offset, _)| offset).min().ok_or_else(malformed)?;
        let end =
            pieces.iter().fold(start, |end, &(at, span)| end.max(at.saturating_add(span.len)));
        let remote = region.part(start as u64, (end - start) as u64)?;
        let remote = Some(remote).filter(Region::is_mappable).ok_or_else(malformed)?;
        // A list is one job, unless its memory here belongs to several contexts.
        let (mut jobs, mut last) = (SmallVec::<[(Local, Pieces); 1]>::new(), None::<Place>);
        for &(offset, span) in pieces {
            if !last.is_some_and(|place| place.holds(span)) {
                let (local, place) = Local::new(span)?;
                if !jobs.last().is_some_and(|(other, _)| other.is_like(&local)) {
                    jobs.push((local, Pieces::new()));
                }
                last = Some(place);
            }
            let (_, pieces) = jobs.last_mut().expect("the first piece began one");
            pieces.push((remote.start + (offset - start) as u64, span));
        }
        self.link.outbox.divide(id, jobs.len());
        for (local, pieces) in jobs {
            self.link.start_pieces(
                Purpose::Access { id, serial, is_put },
                local,
                remote.clone(),
                pieces,
            );
        }
        Ok(())
    }

    fn ended(&mut self, purpose: Purpose, outcome: Result<()>) {
        let Self { link, receiver, .. } = self;
        match purpose {
            Purpose::Pull(id) => receiver.pulled(link, id, outcome),
            Purpose::Drain(id, part) => receiver.drained(link, id, part, outcome),
            Purpose::Access { id, .. } => link.outbox.end(id, outcome),
            Purpose::Push(token) => {
                let failure = outcome.err().map(|error| error.to_string());
                link.outbox.post(&Notice::Pushed { token, failure });
            }
        }
    }

    /// A notice gets no descriptor in a process that has run out of them.
    fn take(&mut self, notice: Notice, file: Option<OwnedFd>) -> Result<()> {
        let Self { link, receiver, .. } = self;
        match notice {
            Notice::Board { .. } if link.peer.descriptors => {
                link.take_board(file.map(Board::open).transpose()?)
            }
            Notice::Board { name, process, descriptor } => {
                link.take_board(Board::find(name, process, descriptor));
                receiver.watch(link.peer_board().and_then(|_| Process::open(process).ok()));
            }
            Notice::Process => receiver.watch(link.peer_board().and(file).map(Process)),
            Notice::Push { token, offer, offset, to } => self.push(token, offer, offset, to)?,
            Notice::Pushed { token, failure } => receiver.pushed(link, token, failure),
            Notice::Want(_) if !link.peer.descriptors => return Err(malformed()),
            Notice::Want(block) => link.send_descriptor(
                block,
                self.offers.values().map(|it| it.span).chain(receiver.invited()),
            ),
            Notice::Block(block) => link.take_descriptor(block, file.as_ref()),
            Notice::Freed(block) => link.forget(block),
            Notice::Confirm(id) => link.outbox.post(&Notice::Confirmed(id)),
            Notice::Confirmed(id) => receiver.confirmed(link, id)?,
        }
        Ok(())
    }
}

impl Mover for Connection {
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        key: &mut Vec<u8>,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        let (local, place) = Local::new(from.span)?;
        self.link.introduce(reports)?;
        write(&self.link.describe(&local, place), key);
        self.receiver.note_offer();
        self.offers.insert(id, local);
        Ok(())
    }

    fn release(&mut self, id: TransferId) {
        self.offers.remove(&id);
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>) {
        if let Err(error) = self.receiver.route(&mut self.link, fetch) {
            reports.push(Report::Fetched(fetch.id, Err(error)));
        }
    }

    fn admit(
        &mut self,
        exposure: &dyn Exposure,
        key: &mut Vec<u8>,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        let exposed: &Exposed = (exposure as &dyn Any).downcast_ref().ok_or_else(malformed)?;
        if self.link.peer.descriptors && self.link.peer.process.is_none() {
            return Err(error!(Unsupported, "the peer's exit could not be seen from here"));
        }
        let (region, board) =
            (self.link.describe_mappable(exposed.span()?)?, self.link.introduce(reports)?);
        let serial = exposed.admit(&board, &mut self.serial, self.link.peer.process)?;
        write(&(board.name(), serial, region), key);
        Ok(())
    }

    unsafe fn access(&mut self, it: OneSided<'_>, reports: &mut Vec<Report>) {
        // SAFETY: passed on to the caller.
        unsafe { self.access_list(it.as_list(&[(it.offset, it.local.span)]), reports) }
    }

    unsafe fn access_list(&mut self, list: OneSidedList<'_>, reports: &mut Vec<Report>) {
        if let Err(error) = self.start_access(list) {
            reports.push(Report::Declined(list.id, error));
        }
    }

    fn map(&mut self, mut key: &[u8]) -> Result<Box<dyn Allocation>> {
        let (.., region): Key = read(&mut key)?;
        let len = region.len();
        Ok(Box::new(View::open(&region.part(0, len)?)?))
    }

    fn notice(
        &mut self,
        mut bytes: &[u8],
        mut file: Option<OwnedFd>,
        _: &mut Vec<Report>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            self.take(read(&mut bytes)?, file.take())?;
        }
        Ok(())
    }

    fn progress(&mut self, _waker: &Waker, reports: &mut Vec<Report>) -> Sleep {
        while let Some((purpose, outcome)) = self.link.next_ended() {
            self.ended(purpose, outcome);
        }
        let now = Instant::now();
        let next = self.receiver.progress(&mut self.link, now);
        let sleep = self.link.progress(now, next);
        self.link.outbox.flush(reports);
        sleep
    }

    fn close(&mut self) -> Poll<()> {
        if self.link.close() & self.receiver.close(&self.link) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}

/// The peer's own copies are not waited for, but it must start no more.
impl Drop for Connection {
    fn drop(&mut self) {
        self.receiver.close(&self.link);
    }
}
