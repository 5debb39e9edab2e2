//! What a team does before its first collective: the ranks of each host agree on a board, by
//! messages.
//!
//! The job's founding team has all the ranks of the host, and first has them map the host's
//! segment.

use std::sync::Arc;

use ucp::{Endpoint, MemoryKind, RemoteKey, Request, Rights};
use ucs::{Result, Span, log};

use super::resources::Resources;
use super::wire::Wire;
use crate::collective::algorithm::{Algorithm, Topology};
use crate::collective::call::{Blocks, Call, Kind};
use crate::collective::engine::{Halt, Plans, Runner, WaitPolicy};
use crate::collective::shared::{Board, Lease, Segment};

enum Stage {
    /// The host's first rank tells the others the segment's key.
    Key(Call),
    Mapping {
        key: RemoteKey,
        request: Request,
        _endpoint: Endpoint,
    },
    /// Each tells the others its lane.
    Leases(Call),
    Done,
}

pub struct Setup {
    job: Arc<Resources>,
    /// It has only the ranks of this host.
    runner: Runner,
    stage: Stage,
    /// A block for each rank, of which only the first counts.
    key: Vec<u8>,
    leases: Vec<Lease>,
}

impl Setup {
    pub fn new(
        job: &Arc<Resources>,
        team: &Topology,
        is_founding: bool,
        wire: &mut Wire,
    ) -> Result<Self> {
        let (me, size) = (team.own_member(), team.neighbours().len());
        let host = Topology::new(team.neighbours().to_vec(), me, |_| 0);
        // A ring leaves each rank with two connections, however many the host has.
        let runner = Runner::new(Plans::new(host).always(Algorithm::Ring));
        let (key, leases) = (vec![0; size * RemoteKey::LEN], vec![Lease::NONE; size]);
        let mut this = Self { job: job.clone(), runner, stage: Stage::Done, key, leases };
        if size > 1 {
            this.stage =
                if is_founding { this.share_key(me == 0, wire) } else { this.share_leases(wire) }?;
        }
        Ok(this)
    }

    fn share_key(&mut self, is_owner: bool, wire: &mut Wire) -> Result<Stage> {
        if is_owner {
            let (context, len) =
                (self.job.roster.worker().context(), Segment::len_for(self.leases.len()));
            // If this fails, the key stays zeros, which the others refuse.
            set_segment(
                &self.job,
                context.allocate(len, MemoryKind::Host, Rights::all()).map(|memory| {
                    self.key[..RemoteKey::LEN].copy_from_slice(&memory.key().to_bytes());
                    (memory.span(), Box::new(memory) as _)
                }),
            );
        }
        let keys = Span::new(self.key.as_mut_ptr(), RemoteKey::LEN);
        self.gather(keys, wire).map(Stage::Key)
    }

    fn share_leases(&mut self, wire: &mut Wire) -> Result<Stage> {
        let me = self.runner.topology().rank();
        self.leases[me] = self.job.segment.get().map_or(Lease::NONE, Segment::lease);
        let leases = Span::new(self.leases.as_mut_ptr(), size_of::<Lease>());
        self.gather(leases, wire).map(Stage::Leases)
    }

    /// Begins an all-gather in place, of the blocks from the `first` on.
    fn gather(&mut self, first: Span, wire: &mut Wire) -> Result<Call> {
        let all = Blocks::Even(first, self.leases.len());
        let call =
            Call::new(Kind::AllGather, Blocks::one(all.get(self.runner.topology().rank())), all);
        self.runner.begin(&call, None, wire).map(|()| call)
    }

    /// Gives this rank's lane and the board, unless some rank of the host has no lane.
    pub fn advance(
        &mut self,
        wire: &mut Wire,
        policy: &mut impl WaitPolicy,
    ) -> Result<Option<(Lease, Board)>, Halt> {
        let (me, owner) = (self.runner.topology().rank(), self.runner.topology().peers()[0]);
        loop {
            if let Stage::Key(call) | Stage::Leases(call) = &self.stage {
                // SAFETY: the buffers are this object's, and the team abandons the runner before it
                // drops them.
                unsafe { self.runner.advance(call, wire, policy) }?;
            }
            self.stage = match &mut self.stage {
                Stage::Key(_) => match RemoteKey::from_bytes(&self.key) {
                    Ok(key) if me != 0 => {
                        // The owner would otherwise keep a connection to every rank of the host.
                        let endpoint = self.job.roster.temporary_endpoint(owner)?;
                        let request = endpoint.map(&key).start();
                        Stage::Mapping { key, request, _endpoint: endpoint }
                    }
                    _ => self.share_leases(wire)?,
                },
                Stage::Mapping { key, request, .. } => {
                    if !request.is_done() {
                        return Err(Halt::Busy);
                    }
                    let refused =
                        || ucs::error!(Unsupported, "rank {owner}'s segment could not be mapped");
                    let mapped = key
                        .mapping()
                        .ok_or_else(refused)
                        .map(|span| (span, Box::new(key.clone()) as _));
                    set_segment(&self.job, mapped);
                    self.share_leases(wire)?
                }
                Stage::Leases(_) => {
                    let neighbours = self.job.roster.neighbours();
                    let local_ranks: Vec<_> = (self.runner.topology().peers().iter())
                        .map(|peer| neighbours.binary_search(peer).expect("it is on this host"))
                        .collect();
                    let board = self
                        .job
                        .segment
                        .get()
                        .and_then(|it| it.board(&local_ranks, &self.leases, me));
                    return Ok(board.map(|board| (self.leases[me], board)));
                }
                Stage::Done => return Ok(None),
            };
        }
    }
}

/// Gives the job its segment, which is in `memory` with what keeps it mapped.
fn set_segment(job: &Resources, memory: Result<(Span, Box<dyn Send + Sync>)>) {
    let (me, neighbours) = (job.roster.me(), job.roster.neighbours());
    let local_rank = neighbours.binary_search(&me).expect("a rank is on its own host");
    // SAFETY: the memory is new, and only this host's ranks have its key.
    let make = |(span, owner)| unsafe { Segment::new(span, owner, local_rank, neighbours.len()) };
    match memory.and_then(make) {
        Ok(segment) => _ = job.segment.set(segment),
        Err(error) => {
            log!(Warn, "the collectives of rank {me} use messages, not shared memory: {error}")
        }
    }
}
