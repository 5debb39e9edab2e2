//! Ending what is under way: for a worker that shuts down, for memory that is deregistered, and in a forked child.

use std::sync::Arc;
use std::time::Instant;

use ucs::error;

use super::Engine;
use crate::address::Address;
use crate::connection::{Connections, DRAIN_POLL, Parts};
use crate::memory::Region;
use crate::reactor::{Descriptors, Reactor};
use crate::request::{Flags, Pool, Requests, State, Transfer};
use crate::resources::Resources;
use crate::wireup::Wiring;

impl Engine {
    /// Ends every connection for good, once what was queued has left or the deadline has passed.
    pub(super) fn shut_down(&mut self) {
        self.end_loan();
        let deadline = self.parts.reactor.now() + self.parts.resources.settings().close_timeout;
        self.run_until(Some(deadline), |Self { connections, parts }| {
            !connections.iter().any(|it| it.has_unsent(&parts.requests))
        });
        let mut open = self.connections.keys();
        open.iter().for_each(|&key| self.parts.wiring.abandon(key, &mut self.parts.reactor));
        self.parts.wiring.stop();
        loop {
            let is_late = self.parts.reactor.now() >= deadline;
            open.retain(|&key| {
                self.on(key, |connection, parts| connection.leave(is_late, parts)) == Some(false)
            });
            if open.is_empty() {
                break;
            }
            self.parts.reactor.look_soon();
            if !self.progress() {
                std::thread::sleep(DRAIN_POLL);
            }
        }
        self.end_posted(|| error!(Cancelled, "the request was cancelled"));
        self.run_until(None, |Self { parts, .. }| {
            parts.draining.is_empty()
                && parts.requests.waiting() == 0
                && !parts.reactor.has_reviews()
        });
    }

    /// Lets the connection whose frame was lent be read again.
    #[inline(always)]
    pub(super) fn end_loan(&mut self) {
        if let Some(connection) =
            self.parts.loan.take().and_then(|it| self.connections.get(it.connection()))
        {
            connection.end_loan(&mut self.parts);
        }
    }

    /// Progresses, sleeping when it can, and leaves what is due to the application for later.
    fn run_until(&mut self, deadline: Option<Instant>, done: impl Fn(&mut Self) -> bool) {
        while !done(self) && deadline.is_none_or(|deadline| self.parts.reactor.now() < deadline) {
            if self.arm() && !done(self) {
                self.parts.reactor.sleep(deadline);
            }
        }
    }

    /// Fails every posted receive.
    pub(super) fn end_posted(&mut self, cause: impl Fn() -> ucs::Error) {
        for receive in self.parts.tags.take_posted() {
            let id = self.parts.requests.unpost(receive);
            self.parts.requests.end(id, Err(cause()));
        }
        self.settle();
    }

    /// Works on the operations that hold a region whose registration has been dropped. It tries to cancel
    /// all on memory that is only the application's own, and elsewhere the receives, whose message may
    /// never come. It ends the connections of those that are overdue.
    pub(super) fn vacate(&mut self) {
        let deadline = |transfer: &Transfer| transfer.anchor::<Region>()?.deadline();
        let holders = self.parts.requests.all_where(|transfer| deadline(transfer).is_some());
        for &id in &holders {
            let Some(transfer) = self.parts.requests.get_mut(id) else { continue };
            let is_unwanted = transfer.anchor().is_some_and(Region::is_own)
                || matches!(transfer.state(), State::Posted | State::Reading { .. });
            if is_unwanted && !transfer.has(Flags::EVICTED) {
                transfer.mark(Flags::EVICTED);
                self.cancel(self.parts.requests.outermost(id));
            }
        }
        self.parts.tags.hold();
        self.progress();
        self.parts.release_tags();
        let now = self.parts.reactor.now();
        for id in holders {
            let overdue =
                self.parts.requests.get(id).filter(|it| deadline(it).is_some_and(|it| it <= now));
            if let Some(key) = overdue.and_then(Transfer::connection) {
                let cause =
                    "it did not finish with memory that is being deregistered (UCR_CLOSE_TIMEOUT)";
                self.on(key, |connection, parts| {
                    connection.fail(&error!(TimedOut, "{cause}"), parts)
                });
            }
        }
    }

    /// What is left of a worker in a forked child: an engine with no connections, on which all fails. It takes over
    /// the handles and the requests of the `old` one, unless another thread was changing that. The old one is then
    /// forgotten and not dropped, as its rings, devices and files are still in use.
    pub(super) fn inherit(
        old: Option<&mut Self>,
        (resources, descriptors, pool): (Arc<Resources>, Arc<Descriptors>, Arc<Pool>),
        address: Address,
    ) -> Self {
        let (connections, requests) = match (old, resources.check_fork()) {
            (Some(Self { connections, parts }), Err(error)) => (
                connections.inherit(&error),
                parts.requests.inherit(parts.tags.take_posted(), &error),
            ),
            _ => (Connections::default(), Requests::new(pool)),
        };
        let (reactor, wiring) =
            (Reactor::new(descriptors), Wiring::closed(address, resources.clone()));
        Self { connections, parts: Parts::new(resources, requests, reactor, wiring) }
    }
}
