//! Running a host's schedule on GPU memory, a window at a time.
//!
//! Each GPU buffer has two copies of a window on the host. While the schedule works on one, the
//! next window comes down and the last one's result goes up.

use std::sync::Arc;
use std::task::{Poll, ready};

use ucs::{Result, Span};
use uct::{Device, Pending, Piece};

use super::executor::View;
use super::scratch::Scratch;
use crate::collective::call::{Blocks, Call};
use crate::collective::shape::Window;

/// Polls each piece of `work`, and drops those that have ended.
pub fn poll_all(work: &mut Vec<Box<dyn Pending>>) -> Poll<Result<()>> {
    while let Some(last) = work.last_mut() {
        let result = ready!(last.poll());
        work.pop();
        result?;
    }
    Poll::Ready(Ok(()))
}

/// One window of a buffer, on the host.
struct Mirror {
    _memory: Scratch,
    blocks: Blocks,
    copying: Vec<Box<dyn Pending>>,
}

pub struct Staging {
    device: Arc<dyn Device>,
    /// None for a buffer on the host.
    input: Vec<Mirror>,
    output: Vec<Mirror>,
    step: usize,
    windows: usize,
    /// How many windows have been sent for.
    fetched: usize,
}

impl Staging {
    /// The windows have `step` bytes of blocks of at most `longest`. `on_device` is for the input and
    /// the output.
    pub fn new(
        device: Arc<dyn Device>,
        call: &Call,
        on_device: [bool; 2],
        [longest, step]: [usize; 2],
    ) -> Result<Self> {
        let windows = longest.div_ceil(step);
        let mirrors = |blocks: &Blocks, is_needed: bool| {
            let mirror = |_| {
                let (mut memory, len) = (Scratch::default(), blocks.longest().min(step));
                memory.reserve(len * blocks.count())?;
                let blocks = Blocks::Even(memory.span().take(len), blocks.count());
                Ok(Mirror { _memory: memory, blocks, copying: Vec::new() })
            };
            (0..windows.min(2) * usize::from(is_needed)).map(mirror).collect::<Result<_>>()
        };
        let (input, output) =
            (mirrors(&call.input, on_device[0])?, mirrors(&call.output, on_device[1])?);
        Ok(Self { device, input, output, step, windows, fetched: 0 })
    }

    fn turn(&self, window: Window) -> usize {
        window.skip / self.step % 2
    }

    /// # Safety
    /// The blocks stay valid until it has [drained](Staging::drain).
    unsafe fn copy(&mut self, call: &Call, window: Window, is_up: bool) -> Result<()> {
        let turn = self.turn(window);
        let (mirrors, blocks) =
            if is_up { (&mut self.output, &call.output) } else { (&mut self.input, &call.input) };
        let Some(mirror) = mirrors.get_mut(turn) else { return Ok(()) };
        let piece = |(block, host): (Span, Span)| {
            let block = window.of(block);
            let (from, to) =
                if is_up { (host.take(block.len), block) } else { (block, host.take(block.len)) };
            (block.len > 0).then_some(Piece { from, to })
        };
        let pieces: Vec<_> = blocks.iter().zip(mirror.blocks.iter()).filter_map(piece).collect();
        if !pieces.is_empty() {
            // SAFETY: passed on to the caller. The mirror is not used until the copy has ended.
            mirror.copying.push(unsafe { self.device.copy(&pieces) }?);
        }
        Ok(())
    }

    /// Gets the mirrors ready for `window`.
    ///
    /// # Safety
    /// The call's blocks stay valid until it has [drained](Staging::drain).
    pub unsafe fn prepare(&mut self, call: &Call, window: Window) -> Poll<Result<()>> {
        while self.fetched < self.windows.min(window.skip / self.step + 2) {
            // SAFETY: passed on to the caller.
            unsafe { self.copy(call, Window { skip: self.fetched * self.step, ..window }, false) }?;
            self.fetched += 1;
        }
        let (turn, mut is_ready) = (self.turn(window), true);
        // The other copies move only while they are polled.
        for mirrors in [&mut self.input, &mut self.output] {
            for (index, mirror) in mirrors.iter_mut().enumerate() {
                is_ready &= poll_all(&mut mirror.copying)?.is_ready() || index != turn;
            }
        }
        if is_ready { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// What the schedule takes as its input and its output.
    pub fn views<'a>(&'a self, call: &'a Call, window: Window) -> [View<'a>; 2] {
        [(&self.input, &call.input), (&self.output, &call.output)].map(|(mirrors, blocks)| {
            mirrors.get(self.turn(window)).map_or((blocks, window.skip), |it| (&it.blocks, 0))
        })
    }

    /// Starts to copy a window's result to its place.
    ///
    /// # Safety
    /// As for [`Staging::prepare`].
    pub unsafe fn deliver(&mut self, call: &Call, window: Window) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.copy(call, window, true) }
    }

    /// Whether all copies have ended. After an error there may be more.
    pub fn drain(&mut self) -> Poll<Result<()>> {
        for mirror in self.input.iter_mut().chain(&mut self.output) {
            ready!(poll_all(&mut mirror.copying))?;
        }
        Poll::Ready(Ok(()))
    }
}
