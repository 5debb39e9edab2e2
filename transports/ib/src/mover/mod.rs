//! The mover: RDMA reads and writes between the application's own buffers, and atomics.
//!
//! A rendezvous is a read by the receiver. If the settings prefer writes, the receiver opens its
//! buffer to the sender instead, and an immediate on each lane tells it that the data is there.

mod grant;
mod key;
mod landing;
mod lanes;
mod lists;
mod notice;
mod offers;
mod signal;
mod transfer;

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ucs::slab::{self, Slab};
use ucs::{Error, MemoryKind, Result, Span, error};
use uct::{
    Action, Buffer, Cost, Exposure, Fetch, Mover, OneSided, OneSidedList, Report, Signal, Sleep,
    Token, TransferId,
};
use zerocopy::IntoBytes;

pub use self::grant::Grant;
use self::key::{GrantKey, Route};
use self::lanes::Lane;
use self::lists::Lists;
use self::notice::{Immediate, Notice, Order, TICKETS};
use self::offers::Offers;
use self::signal::Signals;
use self::transfer::{Purpose, STRIPED, Transfer};
use crate::cache::Registered;
use crate::fabric::Fabric;
use crate::nearness::{Rails, Ranking};
use crate::network::{MAX_RAILS, Network};
use crate::queues::Queues;
use crate::verbs::{Access, Completion};

/// Up to this many bytes are quicker to copy than to find a registration for.
const COPIED: usize = 8 << 10;
/// What UCX assumes of pinning memory and unpinning it.
const REGISTRATION: Cost = Cost { latency: 0.0, overhead: 16_000.0, bandwidth: 1.0 / 0.06 };
/// Work that has made no completion for this long is left for the interface to report.
const SPIN: Duration = Duration::from_millis(1);

/// A fetch that the sender was asked to write.
struct Awaited {
    id: TransferId,
    grant: Grant,
    /// Where to read it from if the writes fail.
    from: GrantKey,
    immediates: u8,
}

pub struct RdmaMover {
    /// Declared first, so that the device lets go of memory before its registrations end.
    lanes: Vec<Lane>,
    transfers: Slab<Transfer>,
    /// Parts of transfers that are on no lane.
    waiting: Vec<(slab::Key, Range<usize>)>,
    lists: Lists,
    offers: Offers,
    awaited: HashMap<u32, Awaited>,
    ticket: u32,
    signals: Signals,
    turn: usize,
    /// Why the last lane was lost.
    cause: Option<Error>,
    completions: Vec<Completion>,
    /// Since when work has been in flight with no completion.
    quiet_since: Option<Instant>,
    /// When the lanes count as idle. It is `None` from each use until the clock is next read.
    idle_from: Option<Instant>,
    /// Where the lanes report, and what they report under.
    queues: Arc<Queues>,
    token: Token,
    peer: ucs::Identity,
    fabric: Arc<Fabric>,
}

impl RdmaMover {
    pub fn new(
        fabric: Arc<Fabric>,
        queues: Arc<Queues>,
        (token, peer): (Token, ucs::Identity),
    ) -> Self {
        let (lanes, transfers, waiting, offers, awaited, completions) = Default::default();
        let (ticket, signals, turn, cause, quiet_since, idle_from) = Default::default();
        Self {
            lanes,
            transfers,
            waiting,
            lists: Lists::default(),
            offers,
            awaited,
            ticket,
            signals,
            turn,
            cause,
            completions,
            quiet_since,
            idle_from,
            queues,
            token,
            peer,
            fabric,
        }
    }

    fn start(
        &mut self,
        purpose: Purpose,
        local: Buffer,
        registered: Option<Arc<Registered>>,
        (remote, route): (GrantKey, Route),
    ) {
        let transfer =
            Transfer { purpose, local, registered, remote, route, open: 1, failure: None };
        self.idle_from = None;
        self.waiting.push((self.transfers.insert(transfer), 0..local.span.len));
    }

    /// Starts a transfer between `remote` and `local`, which is part of `grant`.
    fn start_granted(
        &mut self,
        purpose: Purpose,
        (grant, local): (&Grant, Buffer),
        remote: GrantKey,
    ) -> Result<()> {
        let route = self.route(&remote, local, false)?;
        self.fabric.cache.extend(&grant.registered, local.kind, &route.rails())?;
        self.start(purpose, local, Some(grant.registered.clone()), (remote, route));
        Ok(())
    }

    /// The registration for this end's side of an `action`, unless that is copied.
    fn register(
        &self,
        local: Buffer,
        action: Action,
        route: &Route,
    ) -> Result<Option<Arc<Registered>>> {
        let (cache, rails) = (&self.fabric.cache, route.rails());
        let is_copied = local.span.len <= COPIED && local.kind == MemoryKind::Host;
        let registered = (!is_copied).then(|| match cache.get(local, &rails) {
            Err(_) if action == Action::Put => {
                // SAFETY: no remote access is given. The source of a put may be read-only.
                unsafe { cache.register(local, Access::NONE, &rails) }.map(Arc::new)
            }
            registered => registered,
        });
        registered.transpose()
    }

    /// Starts every piece of a list or none. All take the first one's rails, and a long list is shared among those.
    fn start_list(
        &mut self,
        OneSidedList { id, key, is_put, kind, pieces }: OneSidedList<'_>,
    ) -> Result<()> {
        let (action, first) = (if is_put { Action::Put } else { Action::Get }, pieces[0].1);
        let route = self.route(&GrantKey::part(key, 0, 0)?, Buffer { span: first, kind }, false)?;
        let prepare = |&(offset, span): &(usize, Span)| {
            let (local, remote) = (Buffer { span, kind }, GrantKey::part(key, offset, span.len)?);
            Ok((local, self.register(local, action, &route)?, remote))
        };
        let prepared = pieces.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let is_long = pieces.iter().map(|(_, span)| span.len).sum::<usize>() >= STRIPED;
        let rail_pairs = if is_long { route.0.len() } else { 1 };
        self.lists.begin(id, pieces.len());
        for (place, (local, registered, remote)) in prepared.into_iter().enumerate() {
            let mut rotated = route.0.clone();
            rotated.rotate_left(place % rail_pairs);
            self.start(Purpose::Own(id, action), local, registered, (remote, Route(rotated)));
        }
        Ok(())
    }

    /// Starts a transfer of this end's own.
    fn start_own(
        &mut self,
        id: TransferId,
        (action, signal): (Action, Option<Signal>),
        local: Buffer,
        remote: GrantKey,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        let is_confined = remote.confines(action);
        let route = match self.route(&remote, local, is_confined) {
            // As a message it would not be atomic with the adapter's.
            Err(cause) if is_confined => {
                reports.push(Report::Fetched(id, Err(cause)));
                return Ok(());
            }
            route => route?,
        };
        let registered = self.register(local, action, &route)?;
        let purpose = signal.map_or(Purpose::Own(id, action), |signal| {
            Purpose::Signalled(id, self.signals.announce(signal, reports))
        });
        self.start(purpose, local, registered, (remote, route));
        Ok(())
    }

    fn route(&self, remote: &GrantKey, local: Buffer, is_confined: bool) -> Result<Route> {
        let reaches_peer =
            |ours: Network| self.queues.networks().any(self.token, |it| ours.reaches(it));
        remote.route(&self.fabric, (local, is_confined), reaches_peer)
    }

    /// A rail that reaches the peer, if none of the `best` does. Beside best ones that need a router, it is a fast one
    /// on one of the peer's subnets.
    fn extra_rail(&self, ranking: &Ranking, best: &[u8]) -> Option<u8> {
        let joins = |rail, how: fn(Network, Network) -> bool| {
            let ours = self.fabric.rail(rail).port.network;
            self.fabric.is_up(rail) && self.queues.networks().any(self.token, |it| how(ours, it))
        };
        let shares_subnet = |rail| joins(rail, Network::shares_subnet);
        if best.iter().any(|&rail| shares_subnet(rail)) {
            None
        } else if best.iter().any(|&rail| joins(rail, Network::is_routed_to)) {
            ranking.first_fast(shares_subnet)
        } else {
            ranking.all(|rail| joins(rail, Network::reaches)).first().copied()
        }
    }

    /// The rails on which to open `buffer` to the peer.
    fn rails_to_open(&self, buffer: Buffer) -> Rails {
        let ranking = self.fabric.ranking(buffer);
        let mut rails = self.fabric.best(&ranking);
        if let Some(rail) = self.extra_rail(&ranking, &rails) {
            rails.truncate(MAX_RAILS - 1);
            rails.push(rail);
        }
        rails
    }

    /// # Safety
    /// As for [`Mover::fetch`].
    unsafe fn order(
        &mut self,
        fetch: Fetch<'_>,
        from: GrantKey,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        let rails = self.rails_to_open(fetch.to);
        let (registered, access) =
            (self.fabric.cache.get(fetch.to, &rails)?, (Access::REMOTE_WRITE, &rails[..]));
        // SAFETY: the grant ends before the fetch is reported.
        let grant = unsafe { Grant::new(&self.fabric, fetch.to, access, Some(registered)) }?;
        self.ticket = (self.ticket + 1) % TICKETS;
        while self.awaited.contains_key(&self.ticket) {
            self.ticket = (self.ticket + 1) % TICKETS;
        }
        let (offer, offset, ticket) = (fetch.offer, fetch.offset as u64, self.ticket);
        reports.push(Notice::Write(Order { offer, offset, ticket, to: grant.key }).report());
        self.awaited.insert(ticket, Awaited { id: fetch.id, grant, from, immediates: 0 });
        Ok(())
    }

    fn can_assign(&self) -> bool {
        !self.waiting.is_empty() && !self.lanes.iter().any(Lane::is_awaited)
    }

    /// Puts what waits on the lanes and posts it, and returns whether there was any.
    fn dispatch(&mut self, reports: &mut Vec<Report>) -> bool {
        // Every operation comes here, so what waits for a lane is not gone through until that is there.
        if self.can_assign() {
            for index in 0..self.waiting.len() {
                self.open_lanes(self.waiting[index].0, reports);
            }
        }
        let assigns = self.can_assign();
        if assigns {
            for (transfer, range) in std::mem::take(&mut self.waiting) {
                self.assign(transfer, range, reports);
            }
        }
        (0..self.lanes.len()).for_each(|index| self.post(index, reports));
        assigns
    }

    fn on_order(
        &mut self,
        Order { offer, offset, ticket, to }: Order,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        let unknown = || error!(Protocol, "the peer ordered bytes that were not offered");
        let grant = self.offers.order(offer).filter(|_| to.len > 0).ok_or_else(unknown)?;
        let (offset, len) = (offset as usize, to.len as usize);
        GrantKey::part(grant.key.as_bytes(), offset, len)?;
        let local = Buffer { span: grant.buffer.span.skip(offset).take(len), ..grant.buffer };
        let started = self.start_granted(Purpose::Ordered(ticket), (&grant, local), to);
        reports.extend(started.err().map(|_| Notice::Unwritten(ticket).report()));
        Ok(())
    }

    fn on_immediate(&mut self, immediate: Immediate, reports: &mut Vec<Report>) {
        if immediate.is_signal {
            return reports.extend(self.signals.on_immediate(immediate));
        }
        let Some(awaited) = self.awaited.get_mut(&immediate.ticket) else { return };
        awaited.immediates = awaited.immediates.saturating_add(1);
        if awaited.immediates == immediate.lanes {
            reports.push(Report::Fetched(
                awaited.id,
                self.fabric.cache.registrar.flush(awaited.grant.buffer),
            ));
            self.awaited.remove(&immediate.ticket);
        }
    }

    fn awaits_immediates(&self) -> bool {
        !self.awaited.is_empty() || self.signals.is_due()
    }

    fn has_work(&self) -> bool {
        !self.transfers.is_empty() || self.awaits_immediates()
    }

    /// Takes in completions and starts what waits, and returns whether there was either.
    fn step(&mut self, reports: &mut Vec<Report>) -> bool {
        let (mut worked, listens) = (false, self.awaits_immediates());
        for index in 0..self.lanes.len() {
            if listens || self.lanes[index].is_busy() {
                worked |= self.poll(index, reports);
            }
        }
        worked | self.dispatch(reports)
    }

    fn on_unwritten(&mut self, ticket: u32, reports: &mut Vec<Report>) {
        if let Some(Awaited { id, grant, from, .. }) = self.awaited.remove(&ticket) {
            let started =
                self.start_granted(Purpose::Own(id, Action::Get), (&grant, grant.buffer), from);
            reports.extend(started.err().map(|reason| Report::Declined(id, reason)));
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
        let rails = self.rails_to_open(from);
        // SAFETY: passed on to the caller. A grant that lingers reaches only the pages that it pins.
        key.extend(unsafe { self.offers.add(&self.fabric, id, from, &rails) }?.key.as_bytes());
        Ok(())
    }

    fn registration(&self, buffer: Buffer) -> Option<Cost> {
        self.fabric.cache.would_forget(buffer).then_some(REGISTRATION)
    }

    fn release(&mut self, id: TransferId) {
        self.offers.release(&self.fabric, id);
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>) {
        let started = GrantKey::part(fetch.key, fetch.offset, fetch.to.span.len).and_then(|from| {
            // GPU memory would need a region of its own for each order.
            match self.fabric.settings.ib_rendezvous_writes && fetch.to.kind == MemoryKind::Host {
                // SAFETY: passed on to the caller.
                true => unsafe { self.order(fetch, from, reports) },
                false => self.start_own(fetch.id, (Action::Get, None), fetch.to, from, reports),
            }
        });
        reports.extend(started.err().map(|reason| Report::Declined(fetch.id, reason)));
    }

    fn admit(
        &mut self,
        exposure: &dyn Exposure,
        key: &mut Vec<u8>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        let foreign = || error!(InvalidInput, "the memory was exposed to another transport");
        let grant: &Grant = (exposure as &dyn Any).downcast_ref().ok_or_else(foreign)?;
        let extra = self.extra_rail(&self.fabric.ranking(grant.buffer), &grant.key.rails());
        key.extend(extra.map_or(Ok(grant.key), |rail| grant.key_with(rail))?.as_bytes());
        Ok(())
    }

    unsafe fn access(&mut self, access: OneSided<'_>, reports: &mut Vec<Report>) {
        let OneSided { id, key, offset, action, local, signal } = access;
        let remote = GrantKey::part(key, offset, local.span.len);
        match remote.and_then(|remote| self.start_own(id, (action, signal), local, remote, reports))
        {
            // Its caller may not call again for a while.
            Ok(()) => _ = self.dispatch(reports),
            Err(reason) => reports.push(Report::Declined(id, reason)),
        }
    }

    unsafe fn access_list(&mut self, list: OneSidedList<'_>, reports: &mut Vec<Report>) {
        match self.start_list(list) {
            Ok(()) => _ = self.dispatch(reports),
            Err(reason) => reports.push(Report::Declined(list.id, reason)),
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
            Notice::Ready(name) => self.on_ready(name.mirrored(), reports),
            Notice::Closed(name) => self.on_closed(name.mirrored(), reports),
            Notice::Idle(name) => self.on_idle(name.mirrored(), reports),
            Notice::Kept(name) => self.on_kept(name.mirrored()),
            Notice::Returned(name) => self.on_returned(name.mirrored(), reports),
            Notice::Write(order) => self.on_order(order, reports)?,
            Notice::Unwritten(ticket) => self.on_unwritten(ticket, reports),
            Notice::Announcement(announcement) => {
                reports.extend(self.signals.on_announcement(announcement))
            }
            Notice::Landed(()) => reports.extend(self.signals.on_landed()),
            Notice::Recall(()) => reports.push(self.signals.on_recall()),
            Notice::Recalled(was_due) => reports.push(self.signals.on_recalled(was_due != 0)?),
        }
        Ok(())
    }

    fn progress(&mut self, _: &Waker, reports: &mut Vec<Report>) -> Sleep {
        // This is called for every message of its connection, so a mover with no lanes reads no clock.
        let worked = self.step(reports);
        let next = self.offers.expire().into_iter().chain(self.offer_back(reports)).min();
        let asleep = next.map_or(Sleep::Yes, Sleep::Until);
        let is_idle = !(self.can_assign()
            || self.awaits_immediates()
            || self.lanes.iter().any(Lane::is_busy));
        self.quiet_since.take_if(|_| worked || is_idle);
        let is_recent =
            !is_idle && self.quiet_since.get_or_insert_with(Instant::now).elapsed() < SPIN;
        if is_recent || self.can_assign() { Sleep::No } else { asleep }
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
