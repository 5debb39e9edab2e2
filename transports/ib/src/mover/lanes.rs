//! A mover's queue pairs: making each on first use, proving it, giving it up and making it again.
//!
//! Either end opens a lane, and the other answers in kind. A lane carries data once a probe has
//! crossed it. Its generation tells a new queue pair from the one that it replaces. One that both ends
//! have left idle is given back, and none is made beyond the worker's limit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Span, error, log, slab};
use uct::Report;

use super::RdmaMover;
use super::key::RailPair;
use super::landing::Landing;
use super::notice::{Immediate, LaneName, Notice, Opening};
use super::transfer::Piece;
use crate::backoff::Backoff;
use crate::fabric::{MAX_PAIRS, MAX_PORTS};
use crate::verbs::{Completion, Operation, PairOptions, QueuePair, Receiving, Remote, Work};

const DEPTH: usize = 64;
/// Receives for immediates. They have no buffer.
const RECEIVES: usize = 64;
/// The least time until a lane that the peer has kept is offered back again.
const ASK_AGAIN: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Opened,
    Connected,
    Probing,
    Proven,
    /// It has been offered back, and the answer has not come.
    Idle,
    Dead(Instant),
}

pub struct Lane {
    pub name: LaneName,
    pub state: State,
    /// `None` while it is dead.
    pub pair: Option<QueuePair>,
    /// Oldest first. The first `posted` are in flight.
    pub pieces: VecDeque<Piece>,
    pub posted: usize,
    pub landing: Landing<Piece>,
    /// Where it reads back.
    pub peer: Remote,
    backoff: Backoff,
    /// Whether it has not failed since it was first wanted, or last given back.
    is_fresh: bool,
    /// Whether it is never given back.
    is_permanent: bool,
}

impl Lane {
    /// Notes that a piece of `len` bytes has crossed it. A switch may drop only full-sized packets.
    pub fn has_carried(&mut self, len: usize) {
        if self.pair.as_ref().is_some_and(|pair| len >= pair.port.mtu()) {
            self.backoff = Backoff::default();
        }
    }

    /// Whether a completion of its own work is to come.
    pub fn is_busy(&self) -> bool {
        self.posted > 0 || self.landing.is_busy() || self.state == State::Probing
    }

    /// Whether it is about to be there, so that transfers should wait for it.
    pub fn is_awaited(&self) -> bool {
        self.state == State::Idle
            || (self.is_fresh && !matches!(self.state, State::Proven | State::Dead(_)))
    }
}

impl RdmaMover {
    fn lane_for(&mut self, name: LaneName) -> usize {
        let name = LaneName { generation: 0, ..name };
        let is_it = |lane: &Lane| LaneName { generation: 0, ..lane.name } == name;
        self.lanes.iter().position(is_it).unwrap_or_else(|| {
            let state = State::Dead(Instant::now());
            let (pieces, landing, peer, backoff) = Default::default();
            self.lanes.push(Lane {
                name,
                state,
                pair: None,
                pieces,
                posted: 0,
                landing,
                peer,
                backoff,
                is_fresh: true,
                is_permanent: false,
            });
            self.lanes.len() - 1
        })
    }

    /// Opens the lanes of a transfer's route whose next try is due. An atomic that no message can stand in for
    /// may exceed the limit.
    pub(super) fn open_lanes(&mut self, transfer: slab::Key, reports: &mut Vec<Report>) {
        for RailPair { rail, far_rail, .. } in self.transfers[transfer].route.0.clone() {
            for number in 0..self.fabric.settings.ib_queue_pairs.0 as u8 {
                let index = self.lane_for(LaneName { rail, far_rail, number, generation: 0 });
                let Lane { name, state, .. } = self.lanes[index];
                if matches!(state, State::Dead(until) if until <= Instant::now())
                    && (self.queues.may_connect() || self.transfers[transfer].is_confined())
                {
                    self.open(index, name.generation.wrapping_add(1), reports);
                }
            }
        }
    }

    fn open(&mut self, index: usize, generation: u32, reports: &mut Vec<Report>) {
        let (lane, inline) = (&mut self.lanes[index], self.fabric.settings.ib_inline.0);
        (lane.name.generation, lane.state) = (generation, State::Opened);
        let receiving = Receiving::Own(RECEIVES);
        let (completions, token) = (self.queues.completions(lane.name.rail), self.token);
        let is_permanent = (!self.fabric.settings.service_thread).into();
        self.idle_from = None;
        let options =
            PairOptions { sends: DEPTH, receiving, inline, one_sided: true, completions, token };
        let rail = &self.fabric.rails[usize::from(lane.name.rail)];
        let Remote { address: read_back, key: read_back_key } = rail.read_back.place();
        let made =
            rail.live_port().and_then(|port| QueuePair::new(port, options)).and_then(|pair| {
                let opening = Opening {
                    name: lane.name,
                    endpoint: pair.endpoint,
                    read_back,
                    read_back_key,
                    is_permanent,
                };
                await_immediates(lane.pair.insert(pair), RECEIVES)?;
                reports.push(Notice::Opened(opening).report());
                Ok(())
            });
        made.unwrap_or_else(|cause| self.lose(index, cause, true, reports));
    }

    pub(super) fn on_opened(
        &mut self,
        Opening { name, endpoint, read_back, read_back_key, is_permanent }: Opening,
        reports: &mut Vec<Report>,
    ) {
        let name = name.mirrored();
        if usize::from(name.rail) >= self.fabric.rails.len()
            || usize::from(name.far_rail) >= MAX_PORTS
            || usize::from(name.number) >= MAX_PAIRS
        {
            return reports.push(Notice::Closed(name).report());
        }
        let index = self.lane_for(name);
        if name.generation > self.lanes[index].name.generation {
            self.lose(index, error!(Unreachable, "the peer has replaced it"), false, reports);
            // The adapter's atomics may have no other way to come.
            match self.queues.may_connect() || self.fabric.settings.ib_adapter_atomics {
                true => self.open(index, name.generation, reports),
                false => self.lanes[index].name = name,
            }
        }
        let lane = &mut self.lanes[index];
        lane.is_permanent = is_permanent != 0 || !self.fabric.settings.service_thread;
        if let (Some(pair), State::Opened, true) =
            (&lane.pair, lane.state, name.generation == lane.name.generation)
        {
            (lane.state, lane.peer) =
                (State::Connected, Remote { address: read_back, key: read_back_key });
            match pair.connect(endpoint, &self.fabric.settings) {
                Ok(()) => reports.push(Notice::Ready(name).report()),
                Err(cause) => self.lose(index, cause, true, reports),
            }
        } else if lane.pair.is_none() {
            // The peer may have had no such lane when it first heard this.
            reports.push(Notice::Closed(name).report());
        }
    }

    fn named(&self, name: LaneName) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.name == name)
    }

    pub(super) fn on_ready(&mut self, name: LaneName, reports: &mut Vec<Report>) {
        let Some(index) = self.named(name) else { return };
        let lane = &mut self.lanes[index];
        let (Some(pair), State::Connected) = (&mut lane.pair, lane.state) else { return };
        lane.state = State::Probing;
        let operation = Operation::Write(Remote::default());
        let probe = Work { operation, local: Span::EMPTY, key: None, signalled: true };
        // SAFETY: a write of no bytes touches no memory, and needs no key.
        if let Err(cause) = unsafe { pair.post([probe].into_iter()) } {
            self.lose(index, cause, true, reports);
        }
    }

    pub(super) fn on_closed(&mut self, name: LaneName, reports: &mut Vec<Report>) {
        if let Some(index) = self.named(name) {
            self.lose(index, error!(Unreachable, "the peer cannot use it"), false, reports);
        }
    }

    /// Offers the lanes back if they are idle, and else returns when they may be.
    pub(super) fn offer_back(&mut self, reports: &mut Vec<Report>) -> Option<Instant> {
        let is_spare = |lane: &Lane| lane.state == State::Proven && !lane.is_permanent;
        if !self.lanes.iter().any(is_spare) || self.has_work() {
            self.idle_from = None;
            return None;
        }
        let now = Instant::now();
        let idle_from = *self.idle_from.get_or_insert(now + self.fabric.settings.ib_idle);
        if now < idle_from {
            return Some(idle_from);
        }
        for lane in self.lanes.iter_mut().filter(|lane| is_spare(lane)) {
            lane.state = State::Idle;
            reports.push(Notice::Idle(lane.name).report());
        }
        None
    }

    /// The peer cannot see this end's reads and writes. The lane goes if there has been none for half of the idle time.
    pub(super) fn on_idle(&mut self, name: LaneName, reports: &mut Vec<Report>) {
        let Some(index) = self.named(name) else { return };
        let soon = Instant::now() + self.fabric.settings.ib_idle / 2;
        let is_unused = !self.has_work() && self.idle_from.is_some_and(|time| time <= soon);
        // Of two ends that offer it at once, both agree.
        if self.lanes[index].state == State::Idle || is_unused {
            self.on_returned(name, reports);
            reports.push(Notice::Returned(name).report());
        } else {
            reports.push(Notice::Kept(name).report());
        }
    }

    pub(super) fn on_kept(&mut self, name: LaneName) {
        let wait = self.fabric.settings.ib_idle.max(ASK_AGAIN);
        if let Some(index) = self.named(name).filter(|&it| self.lanes[it].state == State::Idle) {
            (self.lanes[index].state, self.idle_from) =
                (State::Proven, Some(Instant::now() + wait));
        }
    }

    pub(super) fn on_returned(&mut self, name: LaneName, reports: &mut Vec<Report>) {
        let Some(index) = self.named(name).filter(|&it| self.lanes[it].pair.is_some()) else {
            return;
        };
        self.fabric.counters.returned_paths.add(1);
        self.stop(index, Instant::now(), &error!(Unreachable, "it was given back"), reports);
        self.lanes[index].is_fresh = true;
    }

    /// Takes in a lane's completions, and returns whether there were any.
    pub(super) fn poll(&mut self, index: usize, reports: &mut Vec<Report>) -> bool {
        let mut completions = std::mem::take(&mut self.completions);
        if let Some(pair) = &mut self.lanes[index].pair {
            pair.poll(&mut completions);
        }
        let (worked, mut failure) = (!completions.is_empty(), None);
        for completion in completions.drain(..) {
            let lane = &mut self.lanes[index];
            match completion {
                Completion::Received { immediate, .. } => {
                    failure =
                        failure.or(lane.pair.as_ref().and_then(|it| await_immediates(it, 1).err()));
                    if let Some(bits) = immediate {
                        self.on_immediate(Immediate::from_bits(bits), reports);
                    }
                }
                _ if failure.is_some() => {}
                Completion::Done(_) if lane.state == State::Probing => {
                    lane.state = State::Proven;
                    self.fabric.counters.proven_paths.add(1);
                }
                Completion::Done(count) => self.retire(index, count, reports),
                Completion::Failed { done, refused, cause, .. } => {
                    self.retire(index, done, reports);
                    // The peer would refuse it on any other lane too.
                    let lane = &mut self.lanes[index];
                    if let Some(piece) =
                        lane.pieces.front_mut().filter(|_| !lane.landing.is_read_next())
                    {
                        piece.is_refused |= refused;
                    }
                    failure = Some(cause);
                }
            }
        }
        self.completions = completions;
        failure.into_iter().for_each(|cause| self.lose(index, cause, true, reports));
        worked
    }

    /// Gives up a lane, and finds its pieces another. The peer is told if the cause was found `here`.
    #[cold]
    pub(super) fn lose(
        &mut self,
        index: usize,
        cause: Error,
        here: bool,
        reports: &mut Vec<Report>,
    ) {
        let lane = &mut self.lanes[index];
        if matches!(lane.state, State::Dead(_)) {
            return;
        }
        let rail = &self.fabric.rails[usize::from(lane.name.rail)];
        let cause = self.cause.insert(cause.context(&rail.port.name)).clone();
        if lane.state == State::Proven || (here && lane.is_fresh) {
            log!(Warn, "transfers to {} have lost their path over {cause}", self.peer);
            self.fabric.counters.failed_paths.add(1);
        }
        reports.extend(here.then(|| Notice::Closed(lane.name).report()));
        lane.is_fresh = false;
        let until = lane.backoff.on_failure();
        self.stop(index, until, &cause, reports);
    }

    /// Destroys a lane's queue pair, which is not made again `until` then.
    fn stop(&mut self, index: usize, until: Instant, cause: &Error, reports: &mut Vec<Report>) {
        let lane = &mut self.lanes[index];
        lane.state = State::Dead(until);
        // The peer takes a write that was acknowledged for done, so its immediate must be seen.
        lane.pair.iter().for_each(QueuePair::stop);
        self.poll(index, reports);
        let lane = &mut self.lanes[index];
        lane.pair = None;
        let (rail, posted) = (lane.name.rail.into(), std::mem::take(&mut lane.posted));
        let (acknowledged, pieces) = (lane.landing.abandon(), std::mem::take(&mut lane.pieces));
        acknowledged
            .into_iter()
            .for_each(|piece| self.rescue_acknowledged(piece, rail, cause, reports));
        for (place, piece) in pieces.into_iter().enumerate() {
            self.rescue(piece, rail, place < posted, cause, reports);
        }
    }
}

fn await_immediates(pair: &QueuePair, count: usize) -> Result<()> {
    // SAFETY: the receives have no buffer.
    unsafe { pair.receive(std::iter::repeat_n((0, Span::EMPTY, 0), count)) }
}
