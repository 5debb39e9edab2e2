//! How a team shows in snapshots, from which `ucr inspect` tells who has not come to a collective.

use ucp::snapshot::{Gauge, Team};

use super::roster::Roster;
use crate::collective::schedule::Peer;

pub fn new(roster: &Roster, key: u64, peers: &[Peer], is_founding: bool) -> Gauge {
    let runs = peers.chunk_by(|&earlier, &next| earlier + 1 == next);
    Gauge::new(Team {
        job: roster.job_id(),
        key,
        // A key ends in the team's id.
        id: (!is_founding).then_some(key as u32),
        worker: roster.worker().address().id(),
        rank: roster.me(),
        members: runs.map(|run| [run[0], run[run.len() - 1]]).collect(),
        ..Team::default()
    })
}
