//! A worker's connections with the parts that they share, and how an operation starts on them.
//!
//! The engine is only ever touched under the worker's lock, by its owner or by the service thread. It runs no
//! application code but `Pack`, and that only for the owner: whatever else the application must hear of waits
//! among the completions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, Result, error};
use uct::Control;

use crate::connection::{self, Connection, Connections, Parts};
use crate::data::Buffer;
use crate::endpoint::EndpointId;
use crate::proto::Origin;
use crate::reactor::{Descriptors, Reactor, Timer};
use crate::request::{
    Completion, Flags, Pool, RequestId, Requests, Stage, Started, State, Transfer,
};
use crate::resources::Resources;
use crate::select::INLINE;
use crate::wireup::{News, Wiring};

/// How long a request that has begun may outlast its deadline. It is counted in steps, so that the time for which this
/// process did not run is not held against the peer.
const OVERTIME_STEP: Duration = Duration::from_millis(10);
const OVERTIME_STEPS: u32 = 10;

pub struct Engine {
    pub connections: Connections,
    pub parts: Parts,
}

impl Engine {
    pub(super) fn new(
        resources: Arc<Resources>,
        descriptors: Arc<Descriptors>,
        pool: Arc<Pool>,
    ) -> Result<Self> {
        let reactor = Reactor::new(descriptors);
        let wiring = Wiring::new(resources.clone(), &reactor)?;
        Ok(Self {
            connections: Connections::default(),
            parts: Parts::new(resources, Requests::new(pool), reactor, wiring),
        })
    }

    /// Works on a connection, unless it has gone.
    #[inline]
    pub fn on<T>(
        &mut self,
        key: Key,
        work: impl FnOnce(&mut Connection, &mut Parts) -> T,
    ) -> Option<T> {
        let connection = self.connections.get(key)?;
        let result = work(connection, &mut self.parts);
        connection.settle(&mut self.parts);
        self.settle();
        Some(result)
    }

    /// Works on messages that came on a connection, which may have gone.
    #[inline(always)]
    pub fn with_origin<T>(
        &mut self,
        key: Key,
        work: impl FnOnce(&mut Origin, &mut Requests) -> T,
    ) -> T {
        let Parts { budget, requests, .. } = &mut self.parts;
        let link = self.connections.get(key).and_then(Connection::link);
        let result = work(&mut Origin { link, budget }, requests);
        let has_work =
            self.connections.get(key).and_then(Connection::link).is_some_and(|it| it.has_work());
        if has_work {
            _ = self.on(key, |_, _| {})
        } else {
            self.settle()
        }
        result
    }

    /// Takes on the transfers that are ready, and the news of handshakes.
    #[inline]
    pub fn settle(&mut self) {
        if self.parts.requests.has_unfinished_steps() || self.parts.wiring.has_news() {
            self.settle_all();
        }
        let Parts { reactor, requests, awaits_device, .. } = &mut self.parts;
        reactor.note_need(awaits_device, requests.awaits_device());
    }

    fn settle_all(&mut self) {
        let Self { connections, parts } = self;
        loop {
            if let Some(key) = parts.requests.next_ready_on() {
                match key.and_then(|key| connections.get(key)) {
                    Some(connection) => connection.settle(parts),
                    None => parts
                        .requests
                        .take_ready(key)
                        .into_iter()
                        .for_each(|id| connection::resume(None, id, parts)),
                }
            } else if let Some(news) = parts.wiring.take_news() {
                on_news(connections, parts, news);
            } else {
                break;
            }
        }
        if parts.requests.has_unfinished_steps() {
            parts.reactor.attend_soon();
        }
    }

    /// The connection of an endpoint, or why nothing can be started on it.
    #[inline(always)]
    pub fn live(&mut self, endpoint: EndpointId) -> Result<&mut Connection> {
        let connection = self.connections.get(endpoint.connection());
        let connection = connection.ok_or_else(|| closed(&self.parts.resources))?;
        connection.failure().cloned().map_or(Ok(connection), Err)
    }

    /// Why an endpoint has no connection.
    pub fn closed(&self) -> Error {
        closed(&self.parts.resources)
    }

    /// Runs `start` on a new transfer, and returns its outcome if that ended it.
    #[inline(always)]
    pub fn start(
        &mut self,
        buffer: Buffer,
        completion: impl FnOnce() -> Option<Completion>,
        start: impl FnOnce(&mut Self, Key),
    ) -> Started {
        let id = self.parts.requests.open(buffer);
        self.parts.requests.begin_call(id);
        start(self, id);
        self.settle();
        match self.parts.requests.end_call(id) {
            Some(transfer) => Started::Done(transfer.into_outcome()),
            None => Started::Pending(self.parts.requests.attach(id, completion()).id()),
        }
    }

    /// As [`Engine::start`], for a transfer that needs the peer of `endpoint` to be alive.
    #[inline(always)]
    pub fn start_on(
        &mut self,
        endpoint: EndpointId,
        buffer: Buffer,
        completion: impl FnOnce() -> Option<Completion>,
        start: impl FnOnce(&mut Connection, &mut Parts, Key),
    ) -> Started {
        if let Err(error) = self.live(endpoint) {
            return Err(error).into();
        }
        self.start(buffer, completion, |engine, id| {
            engine.parts.requests.bind(id, endpoint.connection(), Some(endpoint.number()));
            engine.on(endpoint.connection(), |connection, parts| start(connection, parts, id));
        })
    }

    /// Ends the transfer `id` with `Cancelled` if nothing has come of it, or asks its receiver to.
    pub fn cancel(&mut self, id: Key) {
        match self.parts.requests.get(id).and_then(|transfer| transfer.connection()) {
            Some(key) => {
                _ = self
                    .on(key, |connection, parts| connection::cancel(Some(connection), id, parts))
            }
            None => connection::cancel(None, id, &mut self.parts),
        }
        self.settle();
    }

    /// Stops the transfer `id` if it is a long put or get, of which some may have been done.
    pub fn interrupt(&mut self, id: Key) {
        let is_long = |it: &Transfer| {
            (it.len() > INLINE && !it.is_over()) || matches!(it.state(), State::Group { .. })
        };
        let access =
            self.parts.requests.get(id).filter(|it| it.has(Flags::FOR_FLUSH) && is_long(it));
        if let Some(key) = access.and_then(Transfer::connection) {
            let cause =
                error!(Cancelled, "the request was cancelled, and may have been done in part");
            self.on(key, |connection, parts| connection::abandon(connection, id, &cause, parts));
        }
    }

    /// The deadline of the transfer `id` has passed. A peer that is there gets a moment to hand it back or to finish it.
    pub(super) fn on_deadline(&mut self, id: Key, now: Instant) {
        let lateness = self.parts.requests[id].note_late();
        if lateness < OVERTIME_STEPS {
            self.parts.requests[id].set_deadline(now + OVERTIME_STEP);
            self.parts.reactor.set_timer(now + OVERTIME_STEP, Timer::Request(id));
            return if lateness == 0 {
                self.cancel(id)
            };
        }
        let cause =
            error!(TimedOut, "the request timed out while its peer had it, and may have been done");
        for key in self.parts.requests.connections_of(id) {
            self.on(key, |connection, parts| {
                if parts.requests.get(id).is_some()
                    && !connection::abandon(connection, id, &cause, parts)
                {
                    let cause = "a request timed out whose buffer an adapter or a GPU still had";
                    connection.fail(&error!(TimedOut, "{cause}"), parts);
                }
            });
        }
    }

    /// Cancels a request of a batch that is still queued, and returns whether it was one. Its record is then to be
    /// notified.
    pub fn cancel_member(&mut self, member: RequestId) -> bool {
        let Parts { requests, resources, .. } = &mut self.parts;
        let Some(batch) = requests.queued_batch(member) else { return false };
        requests.cancel_member((batch, member), resources.devices());
        self.settle();
        true
    }

    /// Gives up a handle on an endpoint.
    pub fn release(&mut self, endpoint: EndpointId, force: bool) {
        self.on(endpoint.connection(), |connection, parts| {
            connection.release(endpoint.number(), force, parts)
        });
        self.connections.review(endpoint.connection(), &mut self.parts);
        self.settle();
    }

    /// How many messages have been kept for the application so far.
    pub fn arrivals(&self) -> u64 {
        self.parts.tags.kept() + self.parts.actives.count() + self.parts.stream_arrivals
    }
}

#[cold]
fn closed(resources: &Resources) -> Error {
    resources.check_fork().err().unwrap_or(error!(PeerLost, "the endpoint is closed"))
}

fn on_news(connections: &mut Connections, parts: &mut Parts, news: News) {
    let key = match &news {
        News::Knock => return parts.requests.reserve_turn(Stage::Knock, false),
        News::Proven { connection: None, theirs, .. } => connections.add(theirs.id, parts),
        News::Proven { connection: Some(key), .. }
        | News::Failed(key, _)
        | News::CalledAgain(key)
        | News::CalledFrom(key, _)
        | News::Admitted(key, _) => *key,
    };
    let Some(connection) = connections.get(key) else { return };
    match news {
        News::Proven { socket, theirs, .. } => {
            connection.establish(Control::Socket(socket), &theirs, parts)
        }
        News::Failed(_, error) => connection.fail(&error, parts),
        News::CalledFrom(_, address) => connection.set_local_address(address),
        News::Admitted(_, address) => connection.set_address(address),
        News::CalledAgain(_) | News::Knock => {
            connection.link().into_iter().for_each(|link| link.touch())
        }
    }
    connection.settle(parts);
}
