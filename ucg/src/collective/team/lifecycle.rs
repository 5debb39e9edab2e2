//! A team's phases: its set-up, its collectives, and the failure that ends it.
//!
//! After a failure the ranks are out of step, so every later call gets the same error. The rank
//! that finds the cause tells all the others.

use std::sync::Arc;
use std::task::Poll;

use ucs::{Error, Result};

use super::counters::Counters;
use super::mismatch::MismatchCheck;
use super::resources::Resources;
use super::setup::Setup;
use super::waiting::{BriefWait, Caller, Stall};
use super::wire::{Wire, differs, lost, mismatch_tag};
use crate::collective::algorithm::{Medium, Topology};
use crate::collective::call::Call;
use crate::collective::engine::{Halt, Plans, Runner};
use crate::collective::schedule::Peer;
use crate::collective::shared::{Lease, Obstacle};

enum Phase {
    SettingUp(Box<Setup>),
    Ready,
    /// Something may still touch the call's memory.
    Failing {
        cause: Error,
        _setup: Option<Box<Setup>>,
    },
    Failed(Error),
}

pub struct Lifecycle {
    job: Arc<Resources>,
    wire: Wire,
    runner: Runner,
    lease: Option<Lease>,
    phase: Phase,
    /// Whether the runner is in the middle of a call.
    is_running: bool,
    stall: Stall,
    mismatch: MismatchCheck,
    counters: Counters,
    gauge: ucp::snapshot::Gauge,
}

impl Lifecycle {
    pub fn new(
        job: &Arc<Resources>,
        key: u64,
        peers: Vec<Peer>,
        rank: usize,
        is_founding: bool,
    ) -> Self {
        let gauge = super::gauge::new(&job.roster, key, &peers, is_founding);
        let topology = Topology::new(peers, rank, |peer| job.roster.host_of(peer));
        let mut wire = Wire::new(job.roster.clone(), key);
        let phase = Setup::new(job, &topology, is_founding, &mut wire)
            .map_or_else(Phase::Failed, |it| Phase::SettingUp(it.into()));
        let runner = Runner::new(Plans::new(topology));
        let (stall, counters) = Default::default();
        Self {
            job: job.clone(),
            wire,
            runner,
            lease: None,
            phase,
            is_running: false,
            stall,
            mismatch: MismatchCheck::new(mismatch_tag(key)),
            counters,
            gauge,
        }
    }

    /// Starts `call`, or goes on with it if it was pending.
    ///
    /// # Safety
    /// Its memory stays valid until this is ready.
    #[inline(always)]
    pub unsafe fn advance(&mut self, call: &Call, caller: Caller) -> Poll<Result<()>> {
        // SAFETY: passed on to the caller.
        let polled = match unsafe { self.attempt(call, caller) } {
            Ok(()) => Poll::Ready(Ok(())),
            Err(halt) => self.halted(call, halt),
        };
        if polled.is_ready() {
            self.gauge.end();
        }
        polled
    }

    /// As [`Lifecycle::advance`], for a call that has had to wait.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn resume(&mut self, call: &Call) -> Poll<Result<()>> {
        // SAFETY: passed on to the caller.
        let result = std::task::ready!(unsafe { self.advance(call, Caller::GoesOn) });
        self.mismatch.withdraw();
        Poll::Ready(result)
    }

    #[inline(always)]
    unsafe fn attempt(&mut self, call: &Call, caller: Caller) -> Result<(), Halt> {
        if !matches!(self.phase, Phase::Ready) {
            self.set_up(caller)?;
        }
        if !self.is_running {
            self.runner.begin(call, self.job.device.as_ref(), &mut self.wire)?;
            self.is_running = true;
        }
        let mut policy = BriefWait::new(caller, &self.job.roster);
        // SAFETY: passed on to the caller.
        let path = unsafe { self.runner.advance(call, &mut self.wire, &mut policy) }?;
        self.counters.add(call.kind, self.lease.is_some(), path);
        self.is_running = false;
        Ok(())
    }

    #[cold]
    fn set_up(&mut self, caller: Caller) -> Result<(), Halt> {
        let Phase::SettingUp(setup) = &mut self.phase else { return Err(Halt::Busy) };
        let mut policy = BriefWait::new(caller, &self.job.roster);
        if let Some((lease, board)) = setup.advance(&mut self.wire, &mut policy)? {
            self.runner.use_board(board, Medium::SharedMemory { cores: self.job.roster.cores() });
            self.lease = Some(lease);
        }
        self.phase = Phase::Ready;
        Ok(())
    }

    #[inline(never)]
    fn halted(&mut self, call: &Call, halt: Halt) -> Poll<Result<()>> {
        if matches!(self.phase, Phase::Failing { .. } | Phase::Failed(_)) {
            return self.wind_up();
        }
        let neighbour = |member: usize| self.runner.topology().neighbours()[member];
        match halt {
            Halt::Failed(error) => self.fail(error),
            Halt::Board(Obstacle::Differs(member)) => self.fail(differs(neighbour(member))),
            Halt::Board(Obstacle::Behind(member)) => self.wait(call, Some(neighbour(member))),
            Halt::Busy => self.wait(call, None),
        }
        self.wind_up()
    }

    fn wait(&mut self, call: &Call, awaited: Option<Peer>) {
        self.gauge.wait(call.kind.name(), awaited);
        self.look_for_failure(awaited);
    }

    /// A message fails by itself when its peer dies, but nothing shows that on the board.
    fn look_for_failure(&mut self, awaited: Option<Peer>) {
        // It may have done its part just before it left, so it counts only if the call has been
        // tried since.
        if let Some((peer, cause)) = self
            .stall
            .take_loss()
            .filter(|it| Some(it.0) == awaited && self.stall.is_at(self.runner.checkpoint()))
        {
            return self.fail(lost(peer, &cause));
        }
        let length = self.stall.length(self.runner.checkpoint());
        if length < Stall::BRIEF {
            return;
        }
        if let Some(notice) = self.wire.notice() {
            return self.stop(notice);
        }
        let (roster, history) = (&self.job.roster, self.runner.history());
        if let Some((peer, _)) = self.mismatch.hear(roster).filter(|it| history.contradicts(it.1)) {
            return self.fail(differs(peer));
        }
        if let Some(peer) = awaited.filter(|_| length >= Stall::LONG) {
            self.stall.set_loss(roster.failure(peer).map(|cause| (peer, cause)));
        }
        if let Some(peer) = awaited.or(self.wire.awaited())
            && self.stall.has_doubled(length, MismatchCheck::FIRST)
        {
            self.mismatch.ask(roster, peer, history.mark());
        }
    }

    /// Fails the team, with a cause that this rank has found.
    pub fn fail(&mut self, cause: Error) {
        if matches!(self.phase, Phase::Failing { .. } | Phase::Failed(_)) {
            return;
        }
        // A rank that has left may have told us why.
        self.job.roster.worker().progress();
        let notice = self.wire.notice();
        if notice.is_none() {
            let own = cause.context(format_args!("rank {} gave up", self.job.roster.me()));
            self.wire.announce(self.runner.topology().peers(), &own);
        }
        self.stop(notice.unwrap_or(cause));
    }

    /// Fails the team, with a cause that the others know.
    pub fn stop(&mut self, cause: Error) {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Ready) {
            Phase::SettingUp(setup) => Phase::Failing { cause, _setup: Some(setup) },
            Phase::Ready => Phase::Failing { cause, _setup: None },
            earlier => earlier,
        };
    }

    /// Gives the team's error once the call's memory is free.
    fn wind_up(&mut self) -> Poll<Result<()>> {
        if let Phase::Failing { cause, .. } = &self.phase {
            let is_lost = |peer| self.job.roster.failure(peer).is_some();
            std::task::ready!(self.runner.abandon(&mut self.wire, is_lost));
            self.phase = Phase::Failed(cause.clone());
        }
        match &self.phase {
            Phase::Failed(cause) => Poll::Ready(Err(cause.clone())),
            _ => Poll::Pending,
        }
    }

    /// Whether the call has gone on since the poll before the last.
    pub fn has_moved(&self) -> bool {
        self.stall.is_new()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }
}

impl Drop for Lifecycle {
    fn drop(&mut self) {
        self.job.count(&self.counters);
        if let (Some(lease), Some(segment), Phase::Ready) =
            (self.lease, self.job.segment.get(), &self.phase)
        {
            segment.retire(lease, self.runner.take_board());
        }
    }
}
