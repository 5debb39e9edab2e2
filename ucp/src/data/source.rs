//! Reading a buffer that is sent.

use std::task::Poll;

use ucs::{MemoryKind, Result, Span};
use uct::{Channel, Header, Sent};

use super::{Buffer, Data, LONG_RUN, Pack, Run, Shape, Staging};

/// The longest data that is [flattened](Buffer::flatten).
const FLATTEN: usize = 16 * 1024;
/// How much of [divisible](Buffer::divide) data is packed at a time.
const PIECE: usize = 64 * 1024;

/// Where the next bytes of a send come from.
pub(crate) enum Source {
    /// They can be sent from here.
    Run(Run),
    /// They must be [gathered](Buffer::send_gathered).
    Gather,
    /// A device is still copying them.
    Busy,
    /// Only the worker's owner may ask for them.
    Owner,
}

/// Packed data that may be cut anywhere. Its packer makes whole elements, and makes each only once.
struct Divisible {
    whole: Buffer,
    /// The bytes that were last packed, and their place in the data.
    piece: Vec<u8>,
    start: usize,
}

impl Pack for Divisible {
    fn size(&self) -> usize {
        self.whole.len()
    }

    unsafe fn pack(&mut self, offset: usize, to: Span) -> Result<usize> {
        // SAFETY: the piece is ours, and the caller vouches for `to`.
        unsafe {
            if offset == self.start + self.piece.len() {
                self.piece.resize(PIECE.min(self.size() - offset), 0);
                let len = self.whole.gather(offset, self.piece.as_mut_slice().into())?;
                self.piece.truncate(len);
                self.start = offset;
            }
            Ok(Span::from(&self.piece[offset - self.start..]).copy_to(to))
        }
    }

    unsafe fn unpack(&mut self, _: usize, _: Span) -> Result<()> {
        unreachable!("only a send is divided")
    }
}

impl Buffer {
    /// Replaces short, scattered host data by a contiguous copy, if it is ready, so that it can be sent
    /// as one frame by whoever progresses the worker. If it is packed, only the owner calls this.
    pub fn flatten(&mut self) {
        let scattered = self.whole().is_none() && self.kind() == MemoryKind::Host;
        if scattered && self.len() <= FLATTEN && matches!(self.ready(), Poll::Ready(Ok(()))) {
            *self = self.copy();
        }
    }

    /// A contiguous copy on the heap, of host memory that is ready. Only the owner calls this.
    pub fn copy(&mut self) -> Self {
        let (mut flat, mut done) = (Self::heap(self.len()), 0);
        while done < self.len() && flat.0.extra().fault.is_none() {
            // SAFETY: the heap has room for it all.
            match unsafe { self.gather(done, flat.0.span.skip(done)) } {
                Ok(len) => done += len,
                Err(error) => flat.0.extra().fault = Some(error),
            }
        }
        flat
    }

    /// Readies packed data, of which none has been read, for a receiver that takes it in parts.
    pub fn divide(&mut self) {
        let whole = std::mem::replace(self, Self::empty());
        self.0 = Data::packed(Box::new(Divisible { whole, piece: Vec::new(), start: 0 }));
    }

    /// Where the bytes in `offset..end` can be had. It is ready, and frames up to number `left` have left.
    pub fn source(&mut self, offset: usize, end: usize, left: u64, owner: bool) -> Result<Source> {
        let span = self.0.span;
        let Some(extra) = self.0.extra.as_deref_mut() else {
            return Ok(Source::Run(Run(span.take(end).skip(offset))));
        };
        extra.fault.clone().map_or(Ok(()), Err)?;
        if let Some(stage) = &mut extra.stage {
            // SAFETY: the memory is valid until it has drained.
            let run = unsafe { stage.read(&extra.shape, span, offset, end, left) }?;
            return Ok(run.map_or(Source::Busy, |run| Source::Run(Run(run))));
        }
        if let Shape::Packed(_) = extra.shape {
            return Ok(if owner { Source::Gather } else { Source::Owner });
        }
        let run = Run(extra.shape.run(span, offset).take(end - offset));
        Ok(if run.len() >= LONG_RUN.min(end - offset) { Source::Run(run) } else { Source::Gather })
    }

    /// Gathers from `offset` on into `room` bytes of the channel, and sends at most `most` of them.
    pub fn send_gathered(
        &mut self,
        (offset, room, most): (usize, usize, usize),
        channel: &mut dyn Channel,
        header: Header,
    ) -> Result<(Sent, usize)> {
        let Some(room) = channel.reserve(room) else { return Ok((Sent::Full, 0)) };
        // SAFETY: the room is writable, and is written before it is committed.
        unsafe {
            let len = self.gather(offset, room)?.min(most);
            Ok((channel.commit(header, len), len))
        }
    }

    fn stage(&mut self) -> Option<&mut Staging> {
        self.0.extra.as_mut()?.stage.as_mut()
    }

    /// Notes that the channel reads the last [run](Source::Run) until frame `held` has left.
    pub fn lend(&mut self, held: u64) {
        self.stage().into_iter().for_each(|stage| stage.lend(held));
    }

    /// Gives back the staging memory of the bytes before `offset`, as far as frame `left` has freed it.
    pub fn shed(&mut self, offset: usize, left: u64) {
        self.stage().into_iter().for_each(|stage| stage.shed(offset, left));
    }

    /// Copies some of the host data from `offset` on into `to`, and returns how much.
    ///
    /// # Safety
    /// `to` is writable host memory.
    #[inline(always)]
    pub unsafe fn gather(&mut self, offset: usize, to: Span) -> Result<usize> {
        // SAFETY: passed on to the caller.
        unsafe {
            match &mut self.0.extra {
                None => Ok(self.0.span.skip(offset).store_to(to)),
                Some(extra) => extra.shape.gather(self.0.span, offset, to),
            }
        }
    }
}
