//! A collective of one host's GPU buffers, done by kernels that read and write the ranks' own
//! memory.
//!
//! The ranks agree through three notes on the board:
//!
//! 1. Each *offers* its buffers. One that cannot, or has host memory, enters without an offer, and
//!    then all go the host's way.
//! 2. The first rank on each GPU maps the buffers, and each rank gives its *verdict*. One refusal
//!    sends all the host's way.
//! 3. Each of those ranks has a kernel do its share, and says that it has *finished*. A GPU takes
//!    150 µs to switch between processes, which is why one rank launches for all that share it.
//!
//! A rank whose team fails takes its verdict back, and waits for any launcher that may have missed
//! that.
//!
//! No rank leaves before all verdicts are in, nor gives one before all have offered. So no note is
//! replaced while it is read.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::task::Poll;
use std::time::{Duration, Instant};

use ucr_cuda::{Formula, Reducer, SharedBuffer};
use ucs::{Result, error, log};
use uct::{Device, Pending};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::executor::Halt;
use super::kernel_work::{add_share, formula};
use super::mappable::MappableBuffers;
use super::staging::poll_all;
use crate::collective::call::Call;
use crate::collective::shared::{Board, Obstacle};

const OFFER: usize = 0;
const VERDICT: usize = 1;
const LAUNCH: usize = 2;

/// What a verdict says.
const REFUSED: u8 = 0;
const ACCEPTED: u8 = 1;
const WITHDRAWN: u8 = 2;
/// What a launcher's last note says.
const RUNNING: u8 = 0;
const FINISHED: u8 = 1;
const STOPPED: u8 = 2;
/// How long a launcher's kernels may outlive it. Its sockets close before the driver stops them.
const TEARDOWN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Offer {
    gpu: [u8; 16],
    /// The input and the output, each with its blocks one after another.
    buffers: [SharedBuffer; 2],
}

enum Stage {
    New,
    /// The input is on its way to where it can be mapped.
    Exposing,
    Offered,
    /// With the kernels to launch, if this rank has any.
    Judged(Option<Reducer>),
    Launched,
    Finished,
    /// The output is on its way back.
    Returning,
    /// With the last time at which a running launcher was alive.
    GivenUp(Instant),
}

pub struct Mapped {
    formula: Formula,
    buffers: MappableBuffers,
    stage: Stage,
    /// The first member on each GPU.
    launchers: Vec<usize>,
    running: Vec<Box<dyn Pending>>,
}

impl Mapped {
    /// One for a call that kernels can do. Its buffers that have any bytes must be `on_device`.
    pub fn new(call: &Call, on_device: [bool; 2], ranks: usize) -> Option<Self> {
        let (formula, spans) = (formula(call)?, [call.input.joined()?, call.output.joined()?]);
        let is_fit = |index: usize| {
            spans[index].len == 0
                || (on_device[index] && spans[index].address.addr().is_multiple_of(formula.size()))
        };
        (is_fit(0) && is_fit(1) && ranks <= Reducer::MOST_BUFFERS).then_some(())?;
        let buffers = MappableBuffers::new(spans).inspect_err(explain).ok()?;
        Some(Self {
            formula,
            buffers,
            stage: Stage::New,
            launchers: Vec::new(),
            running: Vec::new(),
        })
    }

    /// Returns `true` when the call is done, and `false` if all ranks go the host's way.
    ///
    /// # Safety
    /// The call's memory stays valid until it has [drained](Mapped::drain).
    pub unsafe fn advance(
        &mut self,
        call: &Call,
        device: &dyn Device,
        board: &mut Board,
    ) -> Result<bool, Halt> {
        let members = 0..board.size();
        loop {
            self.stage = match &mut self.stage {
                Stage::New => {
                    // SAFETY: passed on to the caller.
                    unsafe { self.buffers.copy(device, false) }?;
                    Stage::Exposing
                }
                Stage::Exposing => {
                    Halt::unless_ready(self.drain())?;
                    board.leave_note(
                        OFFER,
                        &Offer { gpu: self.buffers.place().1, buffers: self.buffers.described() },
                    );
                    board.enter();
                    Stage::Offered
                }
                Stage::Offered => {
                    for member in members.clone() {
                        let has_entered = board.has_entered(member);
                        match board.await_note(member, OFFER) {
                            Err(Obstacle::Behind(_)) if has_entered => return Ok(false),
                            // It may be leaving its next offer. If the calls do differ, the host's
                            // way shows that.
                            Err(Obstacle::Differs(_)) => return Ok(false),
                            result => result?,
                        }
                    }
                    let offers: Vec<Offer> =
                        members.clone().map(|it| board.read_note(it, OFFER)).collect();
                    let is_first = |&member: &usize| {
                        offers[..member].iter().all(|it| it.gpu != offers[member].gpu)
                    };
                    self.launchers = members.clone().filter(is_first).collect();
                    let share = self.launchers.iter().position(|&it| it == board.me());
                    let work = share
                        .map(|share| self.work(call, &offers, share))
                        .transpose()
                        .inspect_err(explain);
                    board.leave_note(VERDICT, if work.is_ok() { &ACCEPTED } else { &REFUSED });
                    Stage::Judged(work.unwrap_or(None))
                }
                Stage::Judged(work) => {
                    if !Self::all_agree(board)? {
                        return Ok(false);
                    }
                    if let Some(reducer) = work.take() {
                        board.leave_note(LAUNCH, &RUNNING);
                        fence(SeqCst);
                        if Self::all_agree(board) != Ok(true) {
                            return Err(
                                error!(PeerLost, "another rank has given up a collective").into()
                            );
                        }
                        // SAFETY: each rank keeps its buffers while a launcher is running.
                        self.running.push(unsafe { reducer.launch() });
                    }
                    Stage::Launched
                }
                Stage::Launched => {
                    Halt::unless_ready(self.drain())?;
                    board.leave_note(LAUNCH, &FINISHED);
                    Stage::Finished
                }
                Stage::GivenUp(_) => unreachable!("a call that has been given up is not resumed"),
                Stage::Finished => {
                    if let Some(&member) = self
                        .launchers
                        .iter()
                        .find(|&&it| Self::launch_of(board, it) != Some(FINISHED))
                    {
                        return Err(Obstacle::Behind(member).into());
                    }
                    board.advance(1);
                    // SAFETY: passed on to the caller.
                    unsafe { self.buffers.copy(device, true) }?;
                    Stage::Returning
                }
                Stage::Returning => {
                    Halt::unless_ready(self.drain())?;
                    return Ok(true);
                }
            };
        }
    }

    /// A verdict that was withdrawn is no refusal, as a launcher may have acted on it. This rank stays
    /// where it is until it is told of the failure.
    fn all_agree(board: &Board) -> Result<bool, Obstacle> {
        (0..board.size()).try_fold(true, |all, member| {
            board.await_note(member, VERDICT)?;
            match board.read_note(member, VERDICT) {
                WITHDRAWN => Err(Obstacle::Behind(member)),
                verdict => Ok(all && verdict == ACCEPTED),
            }
        })
    }

    fn launch_of(board: &Board, member: usize) -> Option<u8> {
        board.await_note(member, LAUNCH).ok().map(|()| board.read_note(member, LAUNCH))
    }

    /// Gives the call up, once it has [drained](Mapped::drain). Says whether no kernel can touch
    /// its buffers any more. `is_lost` tells a member that has died from one that is slow.
    pub fn withdraw(&mut self, board: &Board, is_lost: impl Fn(usize) -> bool) -> Poll<()> {
        if matches!(self.stage, Stage::Judged(_) | Stage::Launched | Stage::Finished) {
            board.leave_note(VERDICT, &WITHDRAWN);
            (Self::launch_of(board, board.me()) == Some(RUNNING))
                .then(|| board.leave_note(LAUNCH, &STOPPED));
            fence(SeqCst);
            self.stage = Stage::GivenUp(Instant::now());
        }
        let Stage::GivenUp(seen_alive) = &mut self.stage else { return Poll::Ready(()) };
        let is_running = |&&member: &&usize| Self::launch_of(board, member) == Some(RUNNING);
        let running = || self.launchers.iter().filter(is_running);
        if running().any(|&member| !is_lost(member)) {
            *seen_alive = Instant::now();
        }
        match running().next() {
            Some(_) if seen_alive.elapsed() < TEARDOWN => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    /// The kernels that do one launcher's `share`.
    fn work(&self, call: &Call, offers: &[Offer], share: usize) -> Result<Reducer> {
        let mut reducer = Reducer::new(self.buffers.place().0, self.formula)?;
        let mut map = |side: usize| {
            offers.iter().map(|it| reducer.map(&it.buffers[side])).collect::<Result<Vec<_>>>()
        };
        let (inputs, outputs) = (map(0)?, map(1)?);
        add_share(&mut reducer, call, [&inputs, &outputs], (share, self.launchers.len()))
            .map(|()| reducer)
    }

    /// Whether this rank's kernels and copies have ended.
    pub fn drain(&mut self) -> Poll<Result<()>> {
        std::task::ready!(poll_all(&mut self.running))?;
        self.buffers.drain()
    }
}

/// Says once why GPU data takes the slower way.
pub fn explain(reason: &ucs::Error) {
    static SAID: std::sync::Once = std::sync::Once::new();
    SAID.call_once(|| {
        log!(Info, "a collective's GPU buffers are copied through the host: {reason}")
    });
}
