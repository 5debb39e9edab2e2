//! Buffers that are a part of one, are scattered, or are converted as they travel.
//!
//! Offsets and lengths count bytes. One that does not fit its buffer fails the operation.

use std::io::{self, Read, Write};
use std::ops::Range;

use ucs::{OsContext, Result, Span, error};

use super::buffer::{Describe, Notes, Sink, Source};
use crate::raw::{Data, Pack};

/// A range of bytes of a contiguous buffer.
#[derive(Debug)]
pub struct Part<B>(pub B, pub Range<usize>);

/// Evenly spaced blocks of a contiguous buffer, from its start: a column of a matrix, for example.
#[derive(Debug)]
pub struct Strided<B> {
    /// The buffer, or the [`Part`] of it that begins with the first block.
    pub buffer: B,
    /// The bytes in each block.
    pub block: usize,
    /// The bytes from the start of each block to the start of the next.
    pub stride: usize,
    /// The number of blocks.
    pub count: usize,
}

/// Contiguous buffers, one after another. They must all be one kind of memory.
#[derive(Debug)]
pub struct List<B>(pub Vec<B>);

fn contiguous(data: Data) -> Result<Span> {
    let whole = data.whole().map(|whole| whole.span);
    whole.ok_or_else(|| error!(InvalidInput, "only a contiguous buffer will do here"))
}

/// The one span of a buffer that must be contiguous.
pub fn span_of<B>(buffer: &mut B, how: Describe<B>, notes: &mut Notes) -> Result<Span> {
    contiguous(how(buffer, notes)?)
}

/// The `len` bytes at `offset` in `span`.
pub fn within(span: Span, offset: usize, len: usize) -> Result<Span> {
    match offset.checked_add(len) {
        Some(end) if end <= span.len => Ok(span.skip(offset).take(len)),
        _ => Err(error!(
            InvalidInput,
            "{len} bytes at offset {offset} are outside a buffer of {}", span.len
        )),
    }
}

impl<B> Part<B> {
    fn describe(&mut self, how: Describe<B>, notes: &mut Notes) -> Result<Data> {
        let Range { start, end } = self.1;
        let backwards = || error!(InvalidInput, "the range {start}..{end} ends before it starts");
        let len = end.checked_sub(start).ok_or_else(backwards)?;
        within(span_of(&mut self.0, how, notes)?, start, len).map(Data::contiguous)
    }
}

impl<B> Strided<B> {
    fn describe(&mut self, how: Describe<B>, notes: &mut Notes) -> Result<Data> {
        let span = span_of(&mut self.buffer, how, notes)?;
        let Some(last) = self.count.checked_sub(1) else { return Ok(Data::empty()) };
        within(span, last.saturating_mul(self.stride), self.block)?;
        let (block, stride, count) = (self.block, self.stride, self.count);
        if block > stride && count > 1 {
            return Err(error!(InvalidInput, "blocks of {block} bytes overlap at stride {stride}"));
        }
        Ok(Data::strided(span.take(block), if last == 0 { block } else { stride }, count))
    }
}

impl<B> List<B> {
    fn describe(&mut self, how: Describe<B>, notes: &mut Notes) -> Result<Data> {
        let spans = self.0.iter_mut().map(|buffer| span_of(buffer, how, notes));
        Ok(Data::list(spans.collect::<Result<Vec<_>>>()?))
    }
}

macro_rules! layouts {
    ($($layout:ident),+) => {$(
        impl<B: Source> Source for $layout<B> {
            fn data(&mut self, notes: &mut Notes) -> Result<Data> {
                self.describe(B::data, notes)
            }
        }

        impl<B: Sink> Sink for $layout<B> {
            fn room(&mut self, notes: &mut Notes) -> Result<Data> {
                self.describe(B::room, notes)
            }
        }
    )+};
}
layouts!(Part, Strided, List);

/// Data that is packed by a reader, or unpacked by a writer, a piece at a time as it travels.
///
/// The reader or writer runs on a thread that has called into the worker, and must not call it again.
/// If it fails or panics, so does the operation, with an error.
#[derive(Debug)]
pub struct Packed<P> {
    packer: Box<P>,
    len: usize,
}

impl<P> Packed<P> {
    /// Sends exactly `len` bytes from a reader, or receives at most `len` into a writer.
    pub fn new(packer: P, len: usize) -> Self {
        Self { packer: Box::new(packer), len }
    }

    /// The reader or writer.
    pub fn into_inner(self) -> P {
        *self.packer
    }

    fn describe(&mut self, step: Convert) -> Result<Data> {
        let packer = (&raw mut *self.packer).cast();
        Ok(Data::packed(Box::new(Pieces { packer, step, len: self.len, piece: Vec::new() })))
    }
}

impl<P: Read + Send> Source for Packed<P> {
    fn data(&mut self, _: &mut Notes) -> Result<Data> {
        // SAFETY: the pointer is to our `P`, which the operation holds until it is over.
        self.describe(|packer, piece| unsafe { &mut *packer.cast::<P>() }.read_exact(piece))
    }
}

impl<P: Write + Send> Sink for Packed<P> {
    fn room(&mut self, _: &mut Notes) -> Result<Data> {
        // SAFETY: as above.
        self.describe(|packer, piece| unsafe { &mut *packer.cast::<P>() }.write_all(piece))
    }
}

type Convert = unsafe fn(*mut (), &mut [u8]) -> io::Result<()>;

/// Passes each piece through private memory, as the channel's is uninitialised or a peer's to write.
struct Pieces {
    packer: *mut (),
    step: Convert,
    len: usize,
    piece: Vec<u8>,
}

// SAFETY: it is made only for a packer that is `Send`.
unsafe impl Send for Pieces {}

impl Pieces {
    fn step(&mut self) -> Result<()> {
        // SAFETY: `step` was made for `packer`.
        let mut step = || unsafe { (self.step)(self.packer, &mut self.piece) };
        // A panic must not unwind through the request machine, which is in the middle of a frame.
        ucs::contain_panic(|| step().os("pack or unpack the data"))
            .unwrap_or_else(|| Err(error!(Io, "cannot pack or unpack the data: it panicked")))
    }
}

impl Pack for Pieces {
    fn size(&self) -> usize {
        self.len
    }

    unsafe fn pack(&mut self, offset: usize, to: Span) -> Result<usize> {
        self.piece.resize(to.len.min(self.len - offset), 0);
        self.step()?;
        // SAFETY: the caller vouches for `to`.
        Ok(unsafe { Span::from(&self.piece[..]).copy_to(to) })
    }

    unsafe fn unpack(&mut self, _: usize, from: Span) -> Result<()> {
        // What arrived while the worker's owner was away comes all at once.
        const LONGEST_PIECE: usize = 1 << 20;
        (0..from.len).step_by(LONGEST_PIECE).try_for_each(|start| {
            let piece = from.skip(start).take(LONGEST_PIECE);
            self.piece.clear();
            ucs::make_room(&mut self.piece, piece.len)?;
            // SAFETY: the caller vouches for `from`.
            unsafe { piece.append_to(&mut self.piece) };
            self.step()
        })
    }

    fn has_elements(&self) -> bool {
        false
    }
}
