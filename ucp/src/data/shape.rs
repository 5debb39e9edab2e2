//! How a buffer's bytes lie in memory.
//!
//! Methods take the buffer's `span`, which holds its first address and its length without gaps.

use ucs::{ErrorKind, Result, Span, error};

/// Data that the application converts to and from bytes itself.
///
/// The methods run on a thread that has called into the worker, never on UCR's own, and must not
/// call into that worker. Offsets rise without gaps. The value is dropped once, when the operation
/// is over, however it ended.
pub trait Pack: Send {
    /// The number of packed bytes: all that a send has, or the most that a receive takes.
    fn size(&self) -> usize;

    /// Writes the packed bytes from `offset` on into `to`, and returns how many: at least one.
    ///
    /// # Safety
    /// `to` is writable host memory, and may be uninitialised.
    unsafe fn pack(&mut self, offset: usize, to: Span) -> Result<usize>;

    /// Takes the packed bytes from `offset` on. They are cut only where the sender's packer or one of its
    /// runs ended, or after a multiple of 4 KiB.
    ///
    /// # Safety
    /// `from` is readable host memory. A faulty peer may change it meanwhile.
    unsafe fn unpack(&mut self, offset: usize, from: Span) -> Result<()>;

    /// If not, `unpack` takes bytes that are cut anywhere, and none are kept back for it.
    fn has_elements(&self) -> bool {
        true
    }
}

#[derive(Default)]
pub enum Shape {
    #[default]
    Contiguous,
    /// Contiguous, in this vector's spare room.
    Heap(Vec<u8>),
    /// Contiguous, and read [line by line](ucs::lines) as it fills.
    Lines,
    /// Spans that are not empty, each with its offset in the data.
    List(Vec<(usize, Span)>),
    Strided {
        block: usize,
        stride: usize,
    },
    Packed(Box<dyn Pack>),
    /// There is no memory, and the buffer has a fault that says why.
    Gone,
}

fn too_long() -> (Span, Result<Shape>) {
    (Span::EMPTY, Err(error!(InvalidInput, "the buffer is larger than the address space")))
}

impl Shape {
    pub fn list(spans: impl IntoIterator<Item = Span>) -> (Span, Result<Self>) {
        let (mut list, mut len) = (Vec::new(), 0usize);
        for span in spans.into_iter().filter(|span| span.len > 0) {
            list.push((len, span));
            let Some(sum) = len.checked_add(span.len) else { return too_long() };
            len = sum;
        }
        match list[..] {
            [] => (Span::EMPTY, Ok(Self::Contiguous)),
            [(_, only)] => (only, Ok(Self::Contiguous)),
            [(_, first), ..] => (Span { len, ..first }, Ok(Self::List(list))),
        }
    }

    pub fn strided(block: Span, stride: usize, count: usize) -> (Span, Result<Self>) {
        if block.len.max(stride).checked_mul(count).is_none() {
            return too_long();
        }
        let dense = count <= 1 || block.len == 0 || stride == block.len;
        let shape =
            if dense { Self::Contiguous } else { Self::Strided { block: block.len, stride } };
        (Span { len: block.len * count, ..block }, Ok(shape))
    }

    /// Adds `more` at the end, unless this is not the application's own list. It becomes one span with the last if
    /// they are neighbours that `may_merge`.
    pub fn append(
        &mut self,
        span: &mut Span,
        more: Span,
        may_merge: impl Fn(Span) -> bool,
    ) -> bool {
        let merged = |last: Span| {
            let both = Span { len: last.len + more.len, ..last };
            (last.address.wrapping_add(last.len) == more.address && may_merge(both)).then_some(both)
        };
        match self {
            Self::Contiguous if merged(*span).is_some() => {}
            Self::Contiguous => *self = Self::List(vec![(0, *span), (span.len, more)]),
            Self::List(list) => {
                match list.last_mut().and_then(|(_, it)| Some((merged(*it)?, it))) {
                    Some((both, last)) => *last = both,
                    None => list.push((span.len, more)),
                }
            }
            _ => return false,
        }
        span.len += more.len;
        true
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(self, Self::Contiguous | Self::Heap(_) | Self::Lines)
    }

    /// Spans, none empty, that cover all the data.
    pub fn extents(&self, span: Span) -> Vec<Span> {
        match *self {
            Self::List(ref list) => list.iter().map(|&(_, span)| span).collect(),
            Self::Strided { block, stride } => {
                vec![Span { len: (span.len / block - 1) * stride + block, ..span }]
            }
            _ => Some(span).filter(|span| span.len > 0).into_iter().collect(),
        }
    }

    /// The contiguous bytes that start at `offset`, which is inside data that is not packed.
    pub fn run(&self, span: Span, offset: usize) -> Span {
        match *self {
            Self::List(ref list) => {
                let (start, span) = list[list.partition_point(|&(start, _)| start <= offset) - 1];
                span.skip(offset - start)
            }
            Self::Strided { block, stride } => {
                let start = span.address.wrapping_add(offset / block * stride);
                Span::new(start, block).skip(offset % block)
            }
            _ => span.skip(offset),
        }
    }

    /// Visits the runs that make up `len` bytes from `offset` on.
    pub fn runs(&self, span: Span, mut offset: usize, len: usize, mut visit: impl FnMut(Span)) {
        let end = (offset + len).min(span.len);
        if let Self::List(list) = self {
            let first = list.partition_point(|&(start, _)| start <= offset) - 1;
            for &(start, span) in list[first..].iter().take_while(|&&(start, _)| start < end) {
                visit(span.take(end - start).skip(offset.saturating_sub(start)));
            }
            return;
        }
        while offset < end {
            let run = self.run(span, offset).take(end - offset);
            offset += run.len;
            visit(run);
        }
    }

    /// # Safety
    /// The data is readable host memory, and `to` is writable.
    pub unsafe fn gather(&mut self, span: Span, offset: usize, to: Span) -> Result<usize> {
        if let Self::Packed(packer) = self {
            // SAFETY: passed on to the caller.
            return match unsafe { packer.pack(offset, to) } {
                Ok(len) if (1..=to.len).contains(&len) => Ok(len),
                Ok(len) => Err(error!(
                    InvalidInput,
                    "a datatype packed {len} bytes into room for {}", to.len
                )),
                // That kind would say that data was delivered.
                Err(error) if error.kind() == ErrorKind::Truncated => {
                    Err(error!(InvalidInput, "{error}"))
                }
                failed => failed,
            };
        }
        let mut done = 0;
        // SAFETY: passed on to the caller.
        self.runs(span, offset, to.len, |run| done += unsafe { run.store_to(to.skip(done)) });
        Ok(done)
    }

    /// # Safety
    /// The data is writable host memory, and `from` is readable.
    pub unsafe fn scatter(&mut self, span: Span, offset: usize, mut from: Span) -> Result<()> {
        if let Self::Packed(packer) = self {
            // SAFETY: passed on to the caller.
            return unsafe { packer.unpack(offset, from) };
        } else if let Self::Lines = self {
            // SAFETY: passed on to the caller.
            unsafe { ucs::lines::copy(from, span.skip(offset)) };
            return Ok(());
        }
        self.runs(span, offset, from.len, |run| {
            // SAFETY: passed on to the caller.
            unsafe { super::sink::place(from, run, 0) };
            from = from.skip(run.len);
        });
        Ok(())
    }
}
