//! The mover: RDMA reads and writes between the application's own buffers, and atomics.
//!
//! A rendezvous is a read by the receiver. If the settings prefer writes, the receiver opens its
//! buffer to the sender instead, and an immediate on each lane tells it that the data is there.

mod grant;
mod lanes;
mod notice;
mod offers;
mod transfer;

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ucs::slab::{self, Slab};
use ucs::{Error, MemoryKind, Result, error};
use uct::{Action, Buffer, Fetch, Mover, OneSided, Report, Sleep, TransferId};
use zerocopy::IntoBytes;

use self::grant::Key;
pub use self::grant::{Binder, Grant};
use self::lanes::{Lane, State};
use self::notice::{Notice, Order};
use self::offers::Offers;
use self::transfer::{Purpose, Transfer};
use crate::cache::Registered;
use crate::fabric::Fabric;
use crate::verbs::{Access, Completion};

/// Up to this many bytes are quicker to copy than to find a registration for.
const COPIED: usize = 8 << 10;
/// Work that has made no completion for this long is looked at only now and then.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(200);
/// An immediate holds a ticket, and in its low byte the number of lanes that bring one.
const TICKETS: u32 = 1 << 24;

/// A fetch that the sender was asked to write.
struct Awaited {
    id: TransferId,
    grant: Grant,
    /// Where to read it from if the writes fail.
    from: Key,
    immediates: u32,
}

pub struct RdmaMover {
    /// Declared first, so that the device lets go of memory before its registrations end.
    lanes: Vec<Lane>,
    transfers: Slab<Transfer>,
    /// Parts of transfers that are on no lane.
    waiting: Vec<(slab::Key, Range<usize>)>,
    offers: Offers,
    awaited: HashMap<u32, Awaited>,
    ticket: u32,
    turn: usize,
    /// Why the last lane was lost.
    cause: Option<Error>,
    completions: Vec<Completion>,
    stirred: Instant,
    fabric: Arc<Fabric>,
}

impl RdmaMover {
    pub fn new(fabric: Arc<Fabric>) -> Self {
        let (lanes, transfers, waiting, offers, awaited, completions) = Default::default();
        let (ticket, turn, cause, stirred) = (0, 0, None, Instant::now());
        Self {
            lanes,
            transfers,
            waiting,
            offers,
            awaited,
            ticket,
            turn,
            cause,
            completions,
            stirred,
            fabric,
        }
    }

    fn start(
        &mut self,
        purpose: Purpose,
        local: Buffer,
        registered: Option<Arc<Registered>>,
        remote: Key,
    ) {
        let transfer = Transfer { purpose, local, registered, remote, open: 1, failure: None };
        self.waiting.push((self.transfers.insert(transfer), 0..local.span.len));
    }

    /// Starts a transfer of this end's own.
    fn start_own(
        &mut self,
        id: TransferId,
        action: Action,
        local: Buffer,
        remote: Key,
    ) -> Result<()> {
        let cache = &self.fabric.cache;
        let is_copied = local.span.len <= COPIED && local.kind == MemoryKind::Host;
        let registered = (!is_copied).then(|| match cache.get(local) {
            Err(_) if action == Action::Put => {
                // SAFETY: no remote access is given. The source of a put may be read-only.
                unsafe { cache.register(local, Access::NONE) }.map(Arc::new)
            }
            registered => registered,
        });
        self.start(Purpose::Own(id, action), local, registered.transpose()?, remote);
        Ok(())
    }

    /// # Safety
    /// As for [`Mover::fetch`].
    unsafe fn order(
        &mut self,
        fetch: Fetch<'_>,
        from: Key,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        let registered = Some(self.fabric.cache.get(fetch.to)?);
        // SAFETY: the grant ends before the fetch is reported.
        let grant =
            unsafe { Grant::new(&self.fabric, fetch.to, Access::REMOTE_WRITE, registered) }?;
        self.ticket = (self.ticket + 1) % TICKETS;
        while self.awaited.contains_key(&self.ticket) {
            self.ticket = (self.ticket + 1) % TICKETS;
        }
        let (offer, offset, ticket) = (fetch.offer, fetch.offset as u64, self.ticket);
        reports.push(Notice::Write(Order { offer, offset, ticket, to: grant.key }).report());
        self.awaited.insert(ticket, Awaited { id: fetch.id, grant, from, immediates: 0 });
        Ok(())
    }

    fn can_deal(&self) -> bool {
        !self.waiting.is_empty() && !self.lanes.iter().any(Lane::is_awaited)
    }

    /// Puts what waits on the lanes and posts it, and returns whether there was any.
    fn dispatch(&mut self, reports: &mut Vec<Report>) -> bool {
        if !self.waiting.is_empty() {
            self.open_lanes(reports);
        }
        let deals = self.can_deal();
        if deals {
            for (transfer, range) in std::mem::take(&mut self.waiting) {
                self.deal(transfer, range, reports);
            }
        }
        (0..self.lanes.len()).for_each(|index| self.post(index, reports));
        deals
    }

    fn on_order(&mut self, Order { offer, offset, ticket, to }: Order) -> Result<()> {
        let unknown = || error!(Protocol, "the peer ordered bytes that were not offered");
        let grant = self.offers.open.get(&offer).filter(|_| to.len > 0).ok_or_else(unknown)?;
        let (offset, len) = (offset as usize, to.len as usize);
        Key::part(grant.key.as_bytes(), offset, len)?;
        let local = Buffer { span: grant.buffer.span.skip(offset).take(len), ..grant.buffer };
        self.start(Purpose::Ordered(ticket % TICKETS), local, Some(grant.registered.clone()), to);
        Ok(())
    }

    fn on_immediate(&mut self, immediate: u32, reports: &mut Vec<Report>) {
        let Some(awaited) = self.awaited.get_mut(&(immediate >> 8)) else { return };
        awaited.immediates += 1;
        if awaited.immediates == immediate & 0xff {
            reports
                .push(Report::Fetched(awaited.id, self.fabric.cache.flush(awaited.grant.buffer)));
            self.awaited.remove(&(immediate >> 8));
        }
    }

    fn on_unwritten(&mut self, ticket: u32) {
        if let Some(Awaited { id, grant, from, .. }) = self.awaited.remove(&ticket) {
            let registered = Some(grant.registered.clone());
            self.start(Purpose::Own(id, Action::Get), grant.buffer, registered, from);
        }
    }
}

impl Mover for RdmaMover {
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        key: &mut Vec<u8>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller. A grant that lingers reaches only the pages that it pins.
        key.extend(unsafe { self.offers.add(&self.fabric, id, from) }?.key.as_bytes());
        Ok(())
    }

    fn release(&mut self, id: TransferId) {
        self.offers.release(&self.fabric, id);
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>) {
        let started = Key::part(fetch.key, fetch.offset, fetch.to.span.len).and_then(|from| {
            match self.fabric.settings.ib_rendezvous_writes {
                // SAFETY: passed on to the caller.
                true => unsafe { self.order(fetch, from, reports) },
                false => self.start_own(fetch.id, Action::Get, fetch.to, from),
            }
        });
        reports.extend(started.err().map(|reason| Report::Declined(fetch.id, reason)));
    }

    unsafe fn access(&mut self, access: OneSided<'_>, reports: &mut Vec<Report>) {
        let OneSided { id, key, offset, action, local } = access;
        let remote = Key::part(key, offset, local.span.len);
        match remote.and_then(|remote| self.start_own(id, action, local, remote)) {
            // Its caller may not call again for a while.
            Ok(()) => _ = self.dispatch(reports),
            Err(reason) => reports.push(Report::Declined(id, reason)),
        }
    }

    fn notice(
        &mut self,
        bytes: &[u8],
        _: Option<OwnedFd>,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        match Notice::read(bytes)? {
            Notice::Opened(opening) => self.on_opened(opening, reports),
            Notice::Ready(name) => self.on_ready(name, reports),
            Notice::Closed(name) => self.on_closed(name, reports),
            Notice::Write(order) => self.on_order(order)?,
            Notice::Unwritten(ticket) => self.on_unwritten(ticket),
        }
        Ok(())
    }

    fn progress(&mut self, _waker: &Waker, reports: &mut Vec<Report>) -> Sleep {
        let mut worked = false;
        for index in 0..self.lanes.len() {
            let lane = &self.lanes[index];
            if lane.posted > 0 || lane.state == State::Probing || !self.awaited.is_empty() {
                worked |= self.poll(index, reports);
            }
        }
        worked |= self.dispatch(reports);
        let now = Instant::now();
        if worked {
            self.stirred = now;
        }
        let next_end = self.offers.expire(now);
        let in_flight = |lane: &Lane| lane.posted > 0 || lane.state == State::Probing;
        if !(self.can_deal() || !self.awaited.is_empty() || self.lanes.iter().any(in_flight)) {
            self.stirred = now;
            next_end.map_or(Sleep::Yes, Sleep::Until)
        } else if now - self.stirred < SPIN {
            Sleep::No
        } else {
            Sleep::Until(now + NAP)
        }
    }

    fn close(&mut self) -> Poll<()> {
        for mut lane in std::mem::take(&mut self.lanes) {
            lane.pair = None;
            lane.pieces.iter().for_each(|piece| self.give_back(piece, lane.name.rail.into()));
        }
        Poll::Ready(())
    }
}

impl Drop for RdmaMover {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
