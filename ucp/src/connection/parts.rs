//! The parts of a worker that its connections share. A connection gives each handler only those that it needs.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use ucs::slab::Key;
use ucs::{Error, log};

use super::draining::Draining;
use super::relief::Relief;
use crate::active::{Actives, Loan};
use crate::link::{Budget, Interfaces};
use crate::proto::trial::Trial;
use crate::reactor::Reactor;
use crate::request::Requests;
use crate::resources::Resources;
use crate::select::Ledger;
use crate::stamp::Stamp;
use crate::tag::Tags;
use crate::wireup::Wiring;

pub struct Parts {
    pub requests: Requests,
    pub tags: Tags,
    pub actives: Actives,
    pub reactor: Reactor,
    pub wiring: Wiring,
    pub interfaces: Interfaces,
    pub trial: Trial,
    pub draining: Draining,
    pub budget: Arc<Budget>,
    pub relief: Relief,
    pub resources: Arc<Resources>,
    /// The active message that a handler has, or is about to have, in place.
    pub loan: Option<Loan>,
    /// Connections that a flush or a fence of the whole worker may have to wait for.
    pub unflushed: FxHashSet<Key>,
    /// A write that was refused on a connection that has gone, for the next flush of the whole worker to report.
    pub refusal: Option<Error>,
    /// How many links have been opened, and how often a stream has grown.
    pub links_opened: u32,
    pub stream_arrivals: u64,
    /// What was sent on the links that have ended, and when the last one did.
    pub ledger: Ledger,
    pub link_ended_at: Stamp,
    /// Whether the reactor has been told that a transfer waits for a device.
    pub awaits_device: bool,
    /// Hears of each peer's failure, and whether the application expects it or will hear of it.
    pub on_failure: fn(&Error, bool),
}

impl Parts {
    pub fn new(
        resources: Arc<Resources>,
        requests: Requests,
        reactor: Reactor,
        wiring: Wiring,
    ) -> Self {
        Self {
            requests,
            tags: Tags::default(),
            actives: Actives::default(),
            reactor,
            wiring,
            interfaces: Interfaces::default(),
            trial: Trial::default(),
            draining: Draining::default(),
            budget: Budget::new(resources.settings().unexpected_memory.map(|it| it.0)).into(),
            relief: Relief::default(),
            resources,
            loan: None,
            unflushed: FxHashSet::default(),
            refusal: None,
            links_opened: 0,
            stream_arrivals: 0,
            ledger: Ledger::default(),
            link_ended_at: Stamp::now(),
            awaits_device: false,
            on_failure: |failure, _| log!(Debug, "{failure}"),
        }
    }

    /// Ends a [`Tags::hold`]. The owner's next round matches what has been postponed.
    pub fn release_tags(&mut self) {
        if self.tags.release() {
            self.reactor.attend_soon();
        }
    }
}
