//! Taking one rank through a team's collectives, one after another and window by window.

use std::sync::Arc;
use std::task::Poll;

use ucs::{Result, Span, other_gpus};
use uct::Device;

use super::executor::{Cursor, Halt, Messages, Operands, WaitPolicy};
use super::history::History;
use super::on_gpu::{DataPath, OnGpu};
use super::plans::Plans;
use super::scratch::Scratch;
use crate::collective::algorithm::{Medium, Topology};
use crate::collective::call::Call;
use crate::collective::schedule::Peer;
use crate::collective::shape::Window;
use crate::collective::shared::Board;

/// How far a rank has come: a collective's number, a window's offset, and a step.
pub type Checkpoint = (u64, usize, usize);

pub struct Runner {
    plans: Plans,
    board: Board,
    scratch: Scratch,
    history: History,
    window: Window,
    cursor: Cursor,
    on_gpu: Option<Box<OnGpu>>,
    /// Whether the call has a plain plan and host memory.
    is_plain: bool,
}

impl Runner {
    pub fn new(plans: Plans) -> Self {
        let (board, scratch, history, window, cursor) = Default::default();
        Self { plans, board, scratch, history, window, cursor, on_gpu: None, is_plain: false }
    }

    #[inline(always)]
    pub fn topology(&self) -> &Topology {
        self.plans.topology()
    }

    /// Has the ranks of this host use `board` from the first collective on.
    pub fn use_board(&mut self, board: Board, medium: Medium) {
        self.board = board;
        if matches!(medium, Medium::SharedMemory { cores } if cores < self.board.size()) {
            self.board.set_crowded();
        }
        self.plans.set_local(medium);
    }

    pub fn take_board(&mut self) -> Board {
        std::mem::take(&mut self.board)
    }

    /// It changes whenever a step has been taken.
    pub fn checkpoint(&self) -> Checkpoint {
        (self.history.mark().0, self.window.skip, self.cursor.steps_taken())
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// Starts the next collective, unless the call is not valid. `device` tells GPU memory from the
    /// host's.
    #[inline(always)]
    pub fn begin(
        &mut self,
        call: &Call,
        device: Option<&Arc<dyn Device>>,
        messages: &mut impl Messages,
    ) -> Result<()> {
        if !self.plans.is_repeated(call) {
            self.plans.select(call)?;
        }
        let plan = self.plans.current();
        let signature = self.history.add(plan.signature());
        self.board.begin(signature);
        if device.is_some() || other_gpus::is_checked(plan.longest()) {
            self.on_gpu = OnGpu::find(device, call)?;
        }
        self.is_plain = plan.is_plain() && self.on_gpu.is_none();
        if self.is_plain {
            self.board.enter();
            self.cursor = Cursor::default();
            return Ok(());
        }
        messages.begin(signature, self.on_gpu.is_none() || call.kind.has_windows());
        if self.on_gpu.is_none() && plan.schedule().units() > 0 {
            self.board.enter();
        }
        self.open(plan.first_window())
    }

    #[inline(never)]
    fn open(&mut self, window: Window) -> Result<()> {
        (self.window, self.cursor) = (window, Cursor::default());
        self.scratch.reserve(self.plans.current().schedule().scratch_len())
    }

    /// Goes on with the `call` that has begun, until it is over or must wait for longer than
    /// `policy` allows.
    ///
    /// # Safety
    /// Its memory stays valid until it is over, or has been [abandoned](Runner::abandon).
    #[inline(always)]
    pub unsafe fn advance(
        &mut self,
        call: &Call,
        messages: &mut impl Messages,
        policy: &mut impl WaitPolicy,
    ) -> Result<DataPath, Halt> {
        if !self.is_plain {
            // SAFETY: passed on to the caller.
            return unsafe { self.advance_by_windows(call, messages, policy) };
        }
        let schedule = self.plans.current().schedule();
        let operands = Operands {
            input: (&call.input, 0),
            output: (&call.output, 0),
            scratch: Span::EMPTY,
            reduction: call.reduction.as_ref(),
            copier: None,
        };
        let media = (&mut self.board, messages);
        // SAFETY: passed on to the caller.
        unsafe { self.cursor.run::<true>(schedule.steps(), &operands, media, policy) }?;
        self.board.advance(schedule.units());
        Ok(DataPath::OnHost)
    }

    #[inline(never)]
    unsafe fn advance_by_windows(
        &mut self,
        call: &Call,
        messages: &mut impl Messages,
        policy: &mut impl WaitPolicy,
    ) -> Result<DataPath, Halt> {
        while self.window.len > 0 {
            let skip = self.window.skip;
            let (mut views, mut copier) = ([(&call.input, skip), (&call.output, skip)], None);
            if let Some(on_gpu) = &mut self.on_gpu {
                let (plans, board) = (&mut self.plans, &mut self.board);
                // SAFETY: passed on to the caller.
                if unsafe { on_gpu.prepare(call, self.window, plans, board, policy) }? {
                    break;
                }
                self.scratch.reserve(plans.current().schedule().scratch_len())?;
                let topology = plans.topology();
                match on_gpu.views(call, self.window) {
                    Some(mirrored) => views = mirrored,
                    None => copier = Some(topology.peers()[topology.rank()]),
                }
            }
            let (schedule, [input, output]) = (self.plans.current().schedule(), views);
            let operands = Operands {
                input,
                output,
                scratch: self.scratch.span(),
                reduction: call.reduction.as_ref(),
                copier,
            };
            let media = (&mut self.board, &mut *messages);
            // SAFETY: passed on to the caller. The schedule was made for this window.
            unsafe { self.cursor.run::<false>(schedule.steps(), &operands, media, policy) }?;
            self.board.advance(schedule.units());
            if let Some(on_gpu) = &mut self.on_gpu {
                // SAFETY: as above.
                unsafe { on_gpu.deliver(call, self.window) }?;
            }
            match self.plans.current().after(self.window) {
                Some(next) => {
                    self.plans.move_to(call, next);
                    self.open(next)?;
                }
                None => self.window.len = 0,
            }
        }
        let mut path = DataPath::OnHost;
        if let Some(on_gpu) = &mut self.on_gpu {
            (path, self.on_gpu) = (on_gpu.finish()?, None);
            self.plans.set_summed(false);
        }
        self.scratch.trim();
        Ok(path)
    }

    /// Gives the call up, and says whether nothing here touches its memory any more.
    pub fn abandon(
        &mut self,
        messages: &mut impl Messages,
        is_lost: impl Fn(Peer) -> bool,
    ) -> Poll<()> {
        std::task::ready!(messages.abandon());
        if let Some(on_gpu) = &mut self.on_gpu {
            let neighbours = self.plans.topology().neighbours();
            std::task::ready!(on_gpu.abandon(&self.board, |member| is_lost(neighbours[member])));
        }
        self.on_gpu = None;
        self.scratch.trim();
        Poll::Ready(())
    }
}
