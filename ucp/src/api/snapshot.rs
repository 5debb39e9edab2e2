//! The calls that take a snapshot, and that tell it what only the layers above know.

use crate::Worker;
use crate::snapshot::{Gauge, Snapshot, TagLayout, Team};
use crate::worker::Census;

impl Snapshot {
    /// This process now, with the workers of all its contexts.
    ///
    /// It holds each worker for a moment. One that a thread stays inside for 0.4 s, as a handler that calls this
    /// does, is shown as [locked](crate::snapshot::Worker::is_locked).
    pub fn take() -> Self {
        Census::get().snapshot()
    }
}

impl Gauge {
    /// Puts `team` in snapshots. The gauge supplies its count, its time and its call.
    pub fn new(team: Team) -> Self {
        let (gauge, readings) = Self::with_readings(team);
        Census::get().add_team(readings);
        gauge
    }
}

impl Worker {
    /// Has snapshots show this worker's tags as an MPI's.
    pub fn set_tag_layout(&self, layout: TagLayout) {
        self.enter().inspect().parts.tags.set_layout(layout);
    }
}
