//! What a worker keeps for another worker, for as long as anything refers to it. All endpoints to that worker
//! share it, and it has a [link](crate::link) while they are connected.
//!
//! This is the only layer that knows every protocol. It decodes frames for them (`open.rs`), keeps the order of what
//! is sent, and takes on each transfer that they have left ready (`traffic.rs`), until it ends (`close.rs`).
//! Every call that changes a connection is followed by [`Connection::settle`].

mod abandon;
pub mod batch;
mod close;
mod draining;
mod open;
mod parts;
mod relief;
mod table;
mod traffic;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::num::NonZeroU64;

use ucs::slab::Key;
use ucs::{Error, Identity, Result, Span, error, log};
use uct::{Control, Mover};

pub use self::abandon::abandon;
pub use self::draining::{DRAIN_POLL, overdue};
use self::open::{Open, Parting};
pub use self::parts::Parts;
pub use self::relief::relieve;
pub use self::table::Connections;
pub use self::traffic::{BATCH, Turn, cancel, resume};
use crate::address::Address;
use crate::endpoint::{EndpointId, Endpoints, Feed, Stream};
use crate::link::{AnyChannel, Asked, Budget, Lanes, Link, LinkPeer};
use crate::memory::RemoteKey;
use crate::proto::{Heading, Origin, Step};
use crate::request::{Flags, Requests, State};
use crate::rma::{Access, Action};
use crate::wire::{Class, Profile};

/// With this much waiting, a caller that never progresses does some of that work as it submits.
const BACKLOG: usize = 256;

enum Phase {
    Idle,
    Dialling,
    Open(Box<Open>),
    Failed(Box<Failure>),
}

struct Failure {
    error: Error,
    /// Whether it took data or unconfirmed writes with it.
    lost_data: bool,
    /// Movers that a device may still be working for.
    movers: Vec<Box<dyn Mover>>,
    /// The channel while a handler has one of its frames, and whether what it has sent must still arrive.
    channel: Option<(AnyChannel, bool)>,
    /// Whether the transfers wait for those two.
    is_closing: bool,
}

/// What waits to be sent, with its transfer.
pub enum Job {
    Send(Key, Heading),
    Access(Key, Box<Access>),
    /// An access that others may join.
    Batch {
        id: Key,
        access: Box<Access>,
        growth: batch::Growth,
    },
    Flush(Key),
    Fence,
    /// It sends nothing, and so ends once the link is open.
    Connected(Key),
}

impl Job {
    fn transfer(&self) -> Option<Key> {
        match *self {
            Self::Send(id, _)
            | Self::Access(id, _)
            | Self::Batch { id, .. }
            | Self::Flush(id)
            | Self::Connected(id) => Some(id),
            Self::Fence => None,
        }
    }

    fn is_cancelled(&self, requests: &Requests) -> bool {
        self.transfer().is_some_and(|id| requests.state(id) != Some(State::Queued))
    }

    /// Its class, if it is a message whose receiver can tell when it needs to see it.
    fn piling_class(&self) -> Option<Class> {
        let Self::Send(_, heading) = self else { return None };
        Some(heading.class).filter(|class| matches!(class, Class::Tag | Class::Active))
    }
}

pub struct Connection {
    phase: Phase,
    key: Key,
    /// The peer's incarnation id, or the ticket of a connection made through a listener.
    name: NonZeroU64,
    /// Whether it belongs to one pair of endpoints, and ends with either.
    is_paired: bool,
    /// Unknown for a peer that dialled us.
    address: Option<Box<Address>>,
    /// Who its peer has said that it is, in a handshake.
    identity: Option<Box<Identity>>,
    /// The socket addresses of this end and of the other, for a connection made through a listener.
    local_address: Option<Box<SocketAddr>>,
    peer_address: Option<Box<SocketAddr>>,
    outbox: VecDeque<Job>,
    /// The one class of messages that is all the outbox has had since it was empty. Those may wait for credit.
    pile: Option<Class>,
    endpoints: Endpoints,
    /// The active messages that refer to it.
    pins: usize,
    /// Whether a posted receive may name its peer.
    is_awaited: bool,
    /// A failed one-sided operation, for the next flush to report.
    refusal: Option<Error>,
    /// Whether it is among the worker's unflushed ones.
    is_unflushed: bool,
    /// Whether its peer has said that it closes for good.
    has_heard_gone: bool,
}

impl Connection {
    fn new(key: Key, name: NonZeroU64, is_paired: bool) -> Self {
        let (address, local_address, outbox, endpoints, pins, is_awaited, refusal, is_unflushed) =
            Default::default();
        #[rustfmt::skip]
        return Self {
            phase: Phase::Idle,
            has_heard_gone: false,
            pile: None,
            peer_address: None,
            identity: None,
            key, name, is_paired, address, local_address, outbox, endpoints, pins, is_awaited, refusal, is_unflushed,
        };
    }

    #[inline(always)]
    pub fn name(&self) -> NonZeroU64 {
        self.name
    }

    /// Its peer's process, if that is known.
    pub fn identity(&self) -> Identity {
        let said = self.identity.as_deref().copied();
        said.or_else(|| self.address().map(Address::identity)).unwrap_or_default()
    }

    /// How messages refer to its peer.
    pub fn label(&self) -> String {
        let identity = self.identity();
        let socket = self.peer_address().or_else(|| self.address()?.sockets.last().copied());
        match (identity.process(), socket) {
            (Some(_), _) => identity.to_string(),
            (None, Some(socket)) => format!("the peer at {socket}"),
            (None, None) => format!("peer {:016x}", self.name),
        }
    }

    pub fn key(&self) -> Key {
        self.key
    }

    /// Whether it is connecting, connected or failed.
    pub fn has_begun(&self) -> bool {
        !matches!(self.phase, Phase::Idle)
    }

    /// The transfers in its outbox, each with its tag if it is a tagged send.
    pub fn queued(&self) -> impl Iterator<Item = (Key, Option<u64>)> {
        self.outbox.iter().filter_map(|job| match *job {
            Job::Send(id, Heading { class, word, .. }) => {
                Some((id, (class == Class::Tag).then_some(word)))
            }
            _ => Some((job.transfer()?, None)),
        })
    }

    pub fn is_paired(&self) -> bool {
        self.is_paired
    }

    pub fn address(&self) -> Option<&Address> {
        self.address.as_deref()
    }

    pub fn set_address(&mut self, address: Address) {
        self.address = Some(address.into());
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.local_address.as_deref().copied()
    }

    pub fn set_local_address(&mut self, address: SocketAddr) {
        self.local_address = Some(address.into());
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.peer_address.as_deref().copied()
    }

    pub fn set_peer_address(&mut self, address: SocketAddr) {
        self.peer_address = Some(address.into());
    }

    pub fn endpoints(&mut self) -> &mut Endpoints {
        &mut self.endpoints
    }

    #[inline(always)]
    pub fn failure(&self) -> Option<&Error> {
        if let Phase::Failed(failure) = &self.phase { Some(&failure.error) } else { None }
    }

    #[inline(always)]
    fn open(&mut self) -> Option<&mut Open> {
        self.phase.open()
    }

    #[inline(always)]
    pub fn link(&mut self) -> Option<&mut Link> {
        self.open().map(|open| &mut open.link)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open(_))
    }

    /// Keeps it from being closed as idle, until it is [unpinned](Connection::unpin).
    #[inline(always)]
    pub fn pin(&mut self) {
        self.pins += 1;
    }

    #[inline(always)]
    pub fn unpin(&mut self, parts: &mut Parts) {
        self.pins -= 1;
        self.note_less_use(parts);
    }

    fn is_used(&self, parts: &Parts) -> bool {
        self.pins > 0 || parts.requests.count(self.key) > 0
    }

    #[inline(always)]
    fn note_less_use(&mut self, parts: &mut Parts) {
        let may_go =
            self.endpoints.handles() == 0 && self.open().is_none_or(|it| it.parting != Parting::No);
        if may_go && !self.is_used(parts) {
            parts.reactor.review(self.key);
        }
    }

    /// Starts to connect, unless it is connected, connecting or failed.
    pub fn connect(&mut self, parts: &mut Parts) {
        let Phase::Idle = self.phase else { return };
        match self.address.as_deref().filter(|_| !self.is_paired) {
            Some(address) if address.id == parts.wiring.address().id => {
                self.establish(Control::Myself, &parts.wiring.profile(), parts);
                self.serve_now(parts);
            }
            Some(address) => {
                parts.wiring.dial((self.key, self.label()), address, &mut parts.reactor);
                self.phase = Phase::Dialling;
            }
            None => self.fail(&error!(Closed, "it closed its endpoint"), parts),
        }
    }

    /// Notes that a receive which names its peer is being posted, and connects, so that a failure is noticed.
    #[inline(always)]
    pub fn await_message(&mut self) -> bool {
        self.is_awaited = true;
        self.is_open()
    }

    /// Opens its link over a control link whose other end is `theirs`.
    pub fn establish(&mut self, control: Control, theirs: &Profile, parts: &mut Parts) {
        if self.failure().is_none() {
            self.identity = Some(theirs.identity.into());
            let Parts { interfaces, resources, reactor, wiring, .. } = parts;
            let lanes = interfaces.open(
                (self.key, wiring.address().id),
                (control, theirs),
                resources,
                reactor,
            );
            lanes
                .and_then(|lanes| self.open_link(lanes, parts))
                .unwrap_or_else(|error| self.fail(&error, parts));
        }
    }

    pub fn open_link(&mut self, lanes: Lanes, parts: &mut Parts) -> Result<()> {
        let (label, epoch) = (self.label(), parts.links_opened + 1);
        let peer = LinkPeer { connection: self.key, name: self.name, label, epoch };
        let link = Link::open(peer, lanes, parts.budget.clone(), &mut parts.reactor)?;
        log!(Info, "connected to {} over {}", link.peer().label, link.paths());
        // An endpoint may have been closed while its sends waited for the connection.
        let is_unwanted =
            self.endpoints.handles() == 0 && (self.is_paired || self.address.is_some());
        let parting = if is_unwanted { Parting::Wanted } else { Parting::No };
        (self.phase, parts.links_opened) = (Phase::Open(Open::new(link, parting).into()), epoch);
        Ok(())
    }

    /// Puts a job behind the others, and starts it if it can.
    pub fn submit(&mut self, job: Job, parts: &mut Parts) {
        self.mark_unflushed(parts);
        self.pile = job.piling_class().filter(|&it| !self.has_queued() || self.pile == Some(it));
        let (is_access, may_wait) =
            (matches!(job, Job::Access(..)), matches!(job, Job::Batch { .. }));
        let follows_batch = matches!(self.outbox.back(), Some(Job::Batch { .. }));
        // Towards a peer that is frozen, nothing else takes out those that have timed out.
        if self.outbox.len() == self.outbox.capacity() {
            self.drop_cancelled_jobs(&parts.requests);
            self.outbox.reserve(self.outbox.len());
        }
        self.outbox.push_back(job);
        let queued = self.outbox.len();
        let Some(link) = self.link() else { return self.connect(parts) };
        link.touch();
        let (is_myself, waiting) = (link.is_myself(), queued + link.leaving());
        if (queued == 1 || follows_batch) && !may_wait {
            self.run_outbox(parts);
        }
        // A backlog shrinks only if a channel takes more at a time than is queued in between.
        if waiting >= BACKLOG && waiting.is_multiple_of(BACKLOG / 8) {
            self.catch_up(parts);
        } else if is_myself {
            // A message to the worker itself is there for a probe that follows at once, unless it is postponed.
            self.serve_now(parts);
        }
        // An access to its own memory takes its answer too.
        if is_access && self.link().is_some_and(Link::has_own_frames) {
            self.serve_now(parts);
        }
    }

    /// Takes out what has been cancelled, and each fence that then follows another.
    fn drop_cancelled_jobs(&mut self, requests: &Requests) {
        let mut follows_fence = false;
        self.outbox.retain(|job| {
            let is_fence = matches!(job, Job::Fence);
            let stays = if is_fence { !follows_fence } else { !job.is_cancelled(requests) };
            follows_fence = if stays { is_fence } else { follows_fence };
            stays
        });
    }

    /// Whether its outbox has anything but fences and what has been cancelled.
    fn has_queued_transfers(&self, requests: &Requests) -> bool {
        self.queued().any(|(id, _)| requests.state(id) == Some(State::Queued))
    }

    /// Ends the transfer `id`, whose frame the channel holds, once that has left.
    pub fn await_leaving(&mut self, id: Key, parts: &mut Parts) {
        self.mark_unflushed(parts);
        self.link().into_iter().for_each(|link| link.await_leaving(&mut parts.requests, id));
    }

    #[inline]
    fn mark_unflushed(&mut self, parts: &mut Parts) {
        if !std::mem::replace(&mut self.is_unflushed, true) {
            parts.unflushed.insert(self.key);
        }
    }

    /// Checks and queues the one-sided operation of the transfer `id`.
    pub fn access(&mut self, id: Key, access: Access, parts: &mut Parts) {
        if let Some(error) = self.failure() {
            return parts.requests.end(id, Err(error.clone()));
        }
        let mut queued = Vec::new();
        access.prepare(id, (&mut parts.requests, parts.resources.devices()), &mut queued);
        self.submit_accesses(queued, parts);
    }

    /// Queues operations that have been prepared.
    pub fn submit_accesses(&mut self, prepared: Vec<(Key, Access)>, parts: &mut Parts) {
        for (id, access) in prepared {
            // A failure meanwhile has ended them all.
            if self.failure().is_none() {
                self.submit(Job::Access(id, access.into()), parts);
            }
        }
    }

    /// Whether `action` on mapped memory would overtake nothing.
    #[inline(always)]
    pub fn is_clear_for(&mut self, action: Action) -> bool {
        self.outbox.is_empty()
            && self.open().is_some_and(|open| open.initiator.order().is_clear_for(action))
    }

    /// Whether every write so far is known to have succeeded, so that a signal need not wait.
    pub fn may_signal(&mut self) -> bool {
        self.refusal.is_none() && self.open().is_some_and(|open| open.initiator.order().is_done())
    }

    pub fn has_queued(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether a message of `len` bytes would go with its data, and wait behind no other.
    pub fn is_ready_for(&mut self, class: Class, prefix: &[u8], len: usize) -> bool {
        let is_next = !self.has_queued();
        self.link().is_some_and(|link| {
            link.is_open_for(class, prefix, len)
                || (is_next && link.is_ready_for_own(class, prefix, len))
        })
    }

    /// The prefix with which a put of `len` bytes may go as an eager message at once, if it may.
    pub fn put_prefix(&mut self, key: &RemoteKey, address: u64, len: usize) -> Option<[u64; 3]> {
        self.open().and_then(|open| open.initiator.eager_prefix(&open.link, key, address, len))
    }

    /// Counts a put that has gone so.
    pub fn note_put(&mut self, parts: &mut Parts) {
        self.mark_unflushed(parts);
        if let Some(Open { link, initiator, .. }) = self.open() {
            initiator.order().note_write();
            link.wait().note(Asked::Access);
        }
        self.settle(parts);
    }

    pub fn map_on_device(&mut self, key: &RemoteKey) -> Option<Span> {
        self.open().and_then(|open| open.initiator.map_on_device(&mut open.link, key))
    }

    /// Whether a flush would have to wait.
    fn is_busy(&mut self) -> bool {
        let is_busy =
            |open: &mut Open| !open.link.is_drained() || !open.initiator.order().is_done();
        self.has_queued() || self.open().is_some_and(is_busy)
    }

    /// The result of a flush that has nothing to wait for.
    pub fn flush_at_once(&mut self) -> Option<Result<()>> {
        let lost = match &self.phase {
            Phase::Failed(it) => (it.lost_data || it.is_closing).then(|| it.error.clone()),
            _ => None,
        };
        (!self.is_busy()).then(|| self.refusal.take().or(lost).map_or(Ok(()), Err))
    }

    /// Whether a flush has nothing to wait for. Writes that it would wait for are asked about.
    pub fn is_flushed(&mut self, parts: &mut Parts) -> bool {
        if let Some(Open { link, initiator, .. }) = self.open() {
            initiator.order().confirm_writes(link, &mut parts.requests);
            link.wait().note(Asked::Answer);
        }
        !self.is_busy()
    }

    /// Makes the transfer `id` a flush.
    pub fn flush(&mut self, id: Key, parts: &mut Parts) {
        parts.requests[id].mark(Flags::FLUSH);
        self.submit(Job::Flush(id), parts);
    }

    /// Leaves the unflushed connections if a flush would have nothing to wait for, and none to report unless
    /// that `was_reported`. Returns whether it has.
    pub fn leave_unflushed(&mut self, was_reported: bool, parts: &mut Parts) -> bool {
        let has_news = !was_reported && (self.refusal.is_some() || self.failure().is_some());
        self.is_unflushed = has_news || self.is_busy();
        !self.is_unflushed && parts.unflushed.remove(&self.key)
    }

    /// Orders the puts and atomics so far before those that follow.
    pub fn fence(&mut self, parts: &mut Parts) {
        let waits = self.has_queued()
            || self.open().is_some_and(|it| it.initiator.order().fence() == Step::Wait);
        if waits {
            self.submit(Job::Fence, parts);
        }
    }

    /// Where its kept messages came from.
    #[inline(always)]
    pub fn origin<'a>(&'a mut self, budget: &'a Budget) -> Origin<'a> {
        Origin { link: self.link(), budget }
    }

    /// Works on the stream of `endpoint`.
    pub fn with_stream<T>(
        &mut self,
        endpoint: EndpointId,
        parts: &mut Parts,
        work: impl FnOnce(&mut Stream, &mut Feed) -> T,
    ) -> T {
        let peer = self.identity();
        let (link, failure) = match &mut self.phase {
            Phase::Open(open) => (Some(&mut open.link), None),
            Phase::Failed(failure) => (None, Some(&failure.error)),
            _ => (None, None),
        };
        let (origin, requests) = (Origin { link, budget: &parts.budget }, &mut parts.requests);
        work(
            self.endpoints.stream(endpoint.number()),
            &mut Feed { endpoint, peer, origin, requests, failure },
        )
    }
}

impl Phase {
    #[inline(always)]
    fn open(&mut self) -> Option<&mut Open> {
        if let Self::Open(open) = self { Some(open) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{Context, Rights, Settings, Update};

    #[test]
    fn signals_that_time_out_towards_a_frozen_peer_leave_no_fences_to_pile_up() -> ucs::Result<()> {
        let mut settings = Settings::default();
        settings.set("UCX_TLS", "shm")?;
        settings.service_thread = false;
        let context = Context::with_settings(settings)?;
        let (worker, frozen) = (context.worker()?, context.worker()?);
        let memory = context.register(vec![0u64; 2], Rights::all())?;
        let (peer, key) = (worker.endpoint(frozen.address())?, &memory.key());
        for _ in 0..100 {
            let put = peer.put_with_signal(key, 8, "data", (key, 0, Update::Add(1u64)));
            assert!(put.timeout(Duration::ZERO).wait().is_err());
        }
        let queued: usize =
            worker.enter().inspect().connections.iter().map(|it| it.outbox.len()).sum();
        assert!(queued < 20, "{queued}");
        Ok(())
    }
}
