//! The one executor, which takes a schedule's steps until it must wait.

use std::task::Poll;

use ucs::{Result, Span};

use crate::collective::arithmetic::Reduction;
use crate::collective::call::Blocks;
use crate::collective::schedule::{Area, Peer, Region, Slot, Step};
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

/// Says, each time that a call must wait, whether to try again at once.
pub trait WaitPolicy {
    /// `is_near` says that the wait is for ranks that are running.
    fn again(&mut self, is_near: bool) -> bool;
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
    /// It never reaches beyond the area: a plain schedule was made for just these lengths, and the
    /// others' regions are cut to fit.
    #[inline(always)]
    fn span<const IS_PLAIN: bool>(&self, board: &Board, region: &Region) -> Span {
        let &Region { area, offset, len } = region;
        let get = |blocks: &Blocks, block: u32| match blocks {
            _ if !IS_PLAIN => blocks.get(block as usize),
            Blocks::Even(first, _) => {
                Span::new(first.address.wrapping_add(block as usize * first.len), first.len)
            }
            Blocks::Listed(_) => unreachable!("a plain plan has even blocks"),
        };
        let (whole, skip) = match area {
            Area::Input(block) => (get(self.input.0, block), self.input.1),
            Area::Output(block) => (get(self.output.0, block), self.output.1),
            Area::Scratch => (self.scratch, 0),
            Area::Slot(member, slot) => (board.data(member as usize, slot), 0),
        };
        let span = whole.skip(skip + offset).take(len);
        debug_assert_eq!(span.len, len);
        if IS_PLAIN { Span::new(whole.address.wrapping_add(offset), len) } else { span }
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
    /// `policy` says so.
    ///
    /// It is compiled twice. Leaving out all that a [plain](super::plans::Plan::is_plain) plan lacks
    /// halves the instructions of a short call.
    ///
    /// # Safety
    /// The operands have the schedule's shape, and stay valid until it ends or the messages have
    /// been abandoned. They are host memory, unless there is a `copier` and the schedule only
    /// sends, receives and copies.
    #[inline(always)]
    pub unsafe fn run<const IS_PLAIN: bool>(
        &mut self,
        steps: &[Step],
        operands: &Operands,
        (board, messages): (&mut Board, &mut impl Messages),
        policy: &mut impl WaitPolicy,
    ) -> Result<(), Halt> {
        macro_rules! span {
            ($region:expr) => {
                operands.span::<IS_PLAIN>(board, $region)
            };
        }
        macro_rules! wait {
            ($attempt:expr, $is_near:expr) => {
                while let Err(obstacle) = $attempt {
                    if !(matches!(obstacle, Obstacle::Behind(_)) && policy.again($is_near)) {
                        return Err(obstacle.into());
                    }
                }
            };
        }
        macro_rules! await_all {
            ($slot:expr) => {
                wait!(board.await_all($slot), board.awaits_other_cores($slot))
            };
        }
        for step in &steps[self.next..] {
            // SAFETY: the caller vouches for the blocks, and a schedule touches a slot only after
            // claiming or awaiting it.
            unsafe {
                match step {
                    Step::Send(..) | Step::Receive(..) | Step::Wait if IS_PLAIN => {
                        unreachable!("a plain plan has no messages")
                    }
                    Step::Send(peer, from) => messages.send(*peer, span!(from)),
                    Step::Receive(peer, into) => messages.receive(*peer, span!(into)),
                    Step::Wait => {
                        while let Err(halt) = Halt::unless_ready(messages.poll()) {
                            if !(matches!(halt, Halt::Busy) && policy.again(false)) {
                                return Err(halt);
                            }
                        }
                    }
                    Step::Copy { from, to } => match (span!(from), span!(to), operands.copier) {
                        (from, to, _) if from.address == to.address => {}
                        (from, to, None) => _ = from.copy_to(to),
                        (from, to, Some(me)) => self.copy_by_message(from, to, me, messages)?,
                    },
                    Step::Reduce { first, second, to } => {
                        let (first, second) = (span!(first).address, span!(second).address);
                        operands.reduction().combine(span!(to), first, second);
                    }
                    Step::Divide(sums, ranks) => {
                        operands.reduction().divide(span!(sums), *ranks as usize)
                    }
                    Step::Claim(slot) => wait!(board.claim(*slot), false),
                    Step::Publish(slot) => board.publish(*slot),
                    Step::Give(slot, from) => {
                        wait!(board.claim(*slot), false);
                        span!(from).copy_to(board.own_data(*slot));
                        board.publish(*slot);
                    }
                    Step::Await(member, slot) => {
                        wait!(board.await_one(*member as usize, *slot), false)
                    }
                    Step::AwaitAll(slot) => await_all!(*slot),
                    Step::Fold { slot, offset, own, to } => {
                        await_all!(*slot);
                        let (own, to) = (span!(own).address, span!(to));
                        fold(board, operands.reduction(), (*slot, *offset as usize), own, to);
                    }
                    Step::Collect(slot, to) => {
                        await_all!(*slot);
                        collect(board, *slot, span!(to));
                    }
                    Step::LookAhead { slot, is_writer } => board.look_ahead(*slot, *is_writer),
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

/// # Safety
/// The slot has been awaited, and has as many bytes as `to` from the offset on. So has `own`.
#[inline(always)]
unsafe fn fold(
    board: &Board,
    reduction: &Reduction,
    (slot, offset): (Slot, usize),
    own: *mut u8,
    to: Span,
) {
    let me = board.me();
    let operand = move |member| match member == me {
        true => own.cast_const(),
        false => board.data(member, slot).address.wrapping_add(offset).cast_const(),
    };
    // SAFETY: passed on to the caller.
    unsafe {
        if board.size() == 2 {
            let other = board.data(1 - me, slot).address.wrapping_add(offset);
            let (first, second) = if me == 0 { (own, other) } else { (other, own) };
            return reduction.combine(to, first, second);
        }
        reduction.fold(to, board.size(), operand)
    }
}

/// # Safety
/// The slot has been awaited, and `to` is writable host memory.
#[inline(never)]
unsafe fn collect(board: &Board, slot: Slot, to: Span) {
    for member in (board.me() + 1..board.size()).chain(0..board.me()) {
        // SAFETY: passed on to the caller.
        unsafe { board.data(member, slot).copy_to(to.skip(member * slot.len as usize)) };
    }
}
