//! Reading a buffer that is sent.

use std::task::Poll;

use ucs::{MemoryKind, Result, Span};

use super::{Data, LONG_RUN, Shape, Stage};

/// The longest data that is [flattened](Data::flatten).
const FLATTEN: usize = 16 * 1024;

/// Where the next bytes of a send come from.
pub(crate) enum Source {
    /// They can be sent from here.
    Run(Span),
    /// They must be [gathered](Data::gather).
    Gather,
    /// A device is still copying them.
    Busy,
    /// Only the worker's owner may ask for them.
    Owner,
}

impl Data {
    /// The first byte, and the length of all the data, gaps left out.
    #[inline(always)]
    pub fn extent(&self) -> Span {
        self.span
    }

    /// Replaces short, scattered host data by a contiguous copy, if it is ready, so that it can be sent
    /// as one frame by whoever progresses the worker. Only the owner calls this.
    ///
    /// # Safety
    /// The memory is readable.
    pub(crate) unsafe fn flatten(&mut self) {
        let scattered = self.whole().is_none() && self.kind() == MemoryKind::Host;
        if scattered && self.len() <= FLATTEN && matches!(self.ready(), Poll::Ready(Ok(()))) {
            // SAFETY: passed on to the caller.
            *self = unsafe { self.copy() };
        }
    }

    /// A contiguous copy on the heap. Only the owner calls this.
    ///
    /// # Safety
    /// The data is ready, and is readable host memory.
    pub(crate) unsafe fn copy(&mut self) -> Self {
        let (mut flat, mut done) = (Self::heap(self.len()), 0);
        while done < self.len() && flat.extra().fault.is_none() {
            // SAFETY: the caller vouches for the source, and the heap has room for it all.
            match unsafe { self.gather(done, flat.span.skip(done)) } {
                Ok(len) => done += len,
                Err(error) => flat.extra().fault = Some(error),
            }
        }
        flat
    }

    /// Where the bytes in `offset..end` can be had. Channel frames up to number `left` have left.
    ///
    /// # Safety
    /// The data is ready, and its memory stays readable until it has [drained](Data::drain).
    pub(crate) unsafe fn source(
        &mut self,
        offset: usize,
        end: usize,
        left: u64,
        owner: bool,
    ) -> Result<Source> {
        let Some(extra) = self.extra.as_deref_mut() else {
            return Ok(Source::Run(self.span.take(end).skip(offset)));
        };
        if let Some(stage) = &mut extra.stage {
            // SAFETY: passed on to the caller.
            let run = unsafe { stage.read(&extra.shape, self.span, offset, end, left) }?;
            return Ok(run.map_or(Source::Busy, Source::Run));
        }
        if let Shape::Packed(_) = extra.shape {
            return Ok(if owner { Source::Gather } else { Source::Owner });
        }
        let run = extra.shape.run(self.span, offset).take(end - offset);
        Ok(if run.len >= LONG_RUN.min(end - offset) { Source::Run(run) } else { Source::Gather })
    }

    fn stage(&mut self) -> Option<&mut Stage> {
        self.extra.as_mut()?.stage.as_mut()
    }

    /// Notes that the channel reads the last [run](Source::Run) until frame `held` has left.
    pub(crate) fn lend(&mut self, held: u64) {
        if let Some(stage) = self.stage() {
            stage.lend(held);
        }
    }

    /// Gives back the staging memory of the bytes before `offset`, as far as frame `left` has freed it.
    pub(crate) fn shed(&mut self, offset: usize, left: u64) {
        if let Some(stage) = self.stage() {
            stage.shed(offset, left);
        }
    }

    /// Copies some of the host data from `offset` on into `to`, and returns how much.
    ///
    /// # Safety
    /// The data is readable and `to` is writable.
    pub(crate) unsafe fn gather(&mut self, offset: usize, to: Span) -> Result<usize> {
        let span = self.span;
        // SAFETY: passed on to the caller.
        unsafe { self.extra().shape.gather(span, offset, to) }
    }
}
