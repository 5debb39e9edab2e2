//! The one executor, which takes a schedule's steps until it must wait.

use std::task::Poll;

use ucs::{Result, Span};

use crate::collective::arithmetic::Reduction;
use crate::collective::call::Blocks;
use crate::collective::schedule::{Area, Peer, Region, Step};
use crate::collective::shared::{Board, Obstacle};

/// A team's messages. Those between two ranks match in order.
pub trait Messages {
    /// Starts a collective. A message from one with another signature, or of another length, is an
    /// error.
    fn begin(&mut self, signature: u64, is_host: bool);

    /// # Safety
    /// `from` stays valid until [`Messages::poll`] or [`Messages::abandon`] is ready.
    unsafe fn send(&mut self, peer: Peer, from: Span);

    /// # Safety
    /// As for [`Messages::send`].
    unsafe fn receive(&mut self, peer: Peer, into: Span);

    /// Whether all that were started have ended, or one has failed.
    fn poll(&mut self) -> Poll<Result<()>>;

    /// Calls off what can be, and says whether none is left.
    fn abandon(&mut self) -> Poll<()>;
}

/// Why the executor has stopped short.
#[derive(Debug)]
pub enum Halt {
    /// Messages or a device have work to end.
    Busy,
    Board(Obstacle),
    Failed(ucs::Error),
}

impl From<Obstacle> for Halt {
    #[inline(always)]
    fn from(obstacle: Obstacle) -> Self {
        Self::Board(obstacle)
    }
}

impl From<ucs::Error> for Halt {
    fn from(error: ucs::Error) -> Self {
        Self::Failed(error)
    }
}

impl Halt {
    #[inline(always)]
    pub fn unless_ready(polled: Poll<Result<()>>) -> Result<(), Self> {
        match polled {
            Poll::Ready(result) => Ok(result?),
            Poll::Pending => Err(Self::Busy),
        }
    }
}

/// Blocks, and the bytes of each that come before the schedule's window.
pub type View<'a> = (&'a Blocks, usize);

/// What a schedule's regions stand for.
pub struct Operands<'a> {
    pub input: View<'a>,
    pub output: View<'a>,
    pub scratch: Span,
    pub reduction: Option<&'a Reduction>,
    /// This rank, if blocks may be a device's. It then copies by sending to itself.
    pub copier: Option<Peer>,
}

impl Operands<'_> {
    /// It never reaches beyond the area.
    #[inline(always)]
    fn span(&self, board: &Board, &Region { area, offset, len }: &Region) -> Span {
        let (whole, skip) = match area {
            Area::Input(block) => (self.input.0.get(block as usize), self.input.1),
            Area::Output(block) => (self.output.0.get(block as usize), self.output.1),
            Area::Scratch => (self.scratch, 0),
            Area::Slot(member, slot) => (board.data(member as usize, slot), 0),
        };
        let span = whole.skip(skip + offset).take(len);
        debug_assert_eq!(span.len, len);
        span
    }

    #[inline(always)]
    fn reduction(&self) -> &Reduction {
        self.reduction.expect("only a reduction's schedule combines")
    }
}

/// A place in a schedule.
#[derive(Default)]
pub struct Cursor {
    next: usize,
    /// Whether the next step is a copy that has been started.
    is_copying: bool,
}

impl Cursor {
    pub fn steps_taken(&self) -> usize {
        self.next
    }

    /// Takes the `steps` that are left. While the board holds it up, it tries again as long as
    /// `linger` says so.
    ///
    /// # Safety
    /// The operands have the schedule's shape, and stay valid until it ends or the messages have
    /// been abandoned. They are host memory, unless there is a `copier` and the schedule only
    /// sends, receives and copies.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        steps: &[Step],
        operands: &Operands,
        (board, messages): (&mut Board, &mut impl Messages),
        linger: &mut impl FnMut() -> bool,
    ) -> Result<(), Halt> {
        macro_rules! wait {
            ($attempt:expr) => {
                while let Err(obstacle) = $attempt {
                    if !(matches!(obstacle, Obstacle::Behind(_)) && linger()) {
                        return Err(obstacle.into());
                    }
                }
            };
        }
        while let Some(step) = steps.get(self.next) {
            let span = |region| operands.span(board, region);
            // SAFETY: the caller vouches for the blocks, and a schedule touches a slot only after
            // claiming or awaiting it.
            unsafe {
                match step {
                    Step::Send(peer, from) => messages.send(*peer, span(from)),
                    Step::Receive(peer, into) => messages.receive(*peer, span(into)),
                    Step::Wait => {
                        while let Err(halt) = Halt::unless_ready(messages.poll()) {
                            if !(matches!(halt, Halt::Busy) && linger()) {
                                return Err(halt);
                            }
                        }
                    }
                    Step::Copy { from, to } => match (span(from), span(to), operands.copier) {
                        (from, to, _) if from.address == to.address => {}
                        (from, to, None) => _ = from.copy_to(to),
                        (from, to, Some(me)) => self.copy_by_message(from, to, me, messages)?,
                    },
                    Step::Reduce { first, second, to } => {
                        let pair = [span(first).address, span(second).address];
                        operands.reduction().fold(span(to), 2, |index| pair[index]);
                    }
                    Step::Divide(sums, ranks) => {
                        operands.reduction().divide(span(sums), *ranks as usize)
                    }
                    Step::Claim(slot) => wait!(board.claim(*slot)),
                    Step::Publish(slot) => board.publish(*slot),
                    Step::Await(member, slot) => wait!(board.await_one(*member as usize, *slot)),
                    Step::AwaitAll(slot) => wait!(board.await_all(*slot)),
                    Step::Fold { slot, offset, own, to } => {
                        let own = span(own).address;
                        operands.reduction().fold(span(to), board.size(), |member| {
                            match member == board.me() {
                                true => own,
                                false => {
                                    board.data(member, *slot).address.wrapping_add(*offset as usize)
                                }
                            }
                        });
                    }
                    Step::LookAhead(slot) => board.look_ahead(*slot),
                    Step::Release(units) => board.release(*units),
                }
            }
            self.next += 1;
        }
        Ok(())
    }

    #[cold]
    unsafe fn copy_by_message(
        &mut self,
        from: Span,
        to: Span,
        me: Peer,
        messages: &mut impl Messages,
    ) -> Result<(), Halt> {
        if !std::mem::replace(&mut self.is_copying, true) {
            // SAFETY: as for `run`.
            unsafe {
                messages.receive(me, to);
                messages.send(me, from);
            }
        }
        Halt::unless_ready(messages.poll()).map(|()| self.is_copying = false)
    }
}
