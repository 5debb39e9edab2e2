//! The buffer of one request: its shape, its kind of memory, and what must happen before it may be
//! touched.
//!
//! Contiguous host memory needs nothing but its span. Everything else lives in a boxed [`Extra`]. The
//! protocols see only a [`Buffer`], a [`Run`] of one, or [`Bytes`], and so need no raw pointer.

mod buffer;
mod bytes;
mod devices;
mod gate;
mod lines;
mod ready;
mod shape;
mod sink;
mod source;
mod staged;

use std::any::Any;
use std::sync::{Arc, Weak};

pub(crate) use buffer::{Buffer, Run};
pub(crate) use bytes::{Bytes, malformed};
pub(crate) use devices::{Devices, Residence};
pub use gate::Gate;
pub use shape::Pack;
pub(crate) use shape::Shape;
pub(crate) use source::Source;
use staged::Staging;
use ucs::{Error, MemoryKind, Result, Span};
use uct::Pending;

/// A run of a scattered buffer shorter than this is gathered with its neighbours.
const LONG_RUN: usize = 8 * 1024;

/// Describes the memory that an operation reads or writes. It owns none of it.
pub struct Data {
    /// The first byte, and the length of all the data, gaps left out.
    span: Span,
    kind: Option<MemoryKind>,
    extra: Option<Box<Extra>>,
}

#[derive(Default)]
struct Extra {
    shape: Shape,
    is_alone: bool,
    /// The first failure. From then on writes are dropped.
    fault: Option<Error>,
    settling: Vec<Box<dyn Pending>>,
    /// The device's allocation that the latest span of a list is in, if the others in it need no look.
    settled: Option<Span>,
    /// It comes before the gate, so that it is dropped while that is still shut.
    retained: Vec<Box<dyn Send>>,
    gate: Option<Gate>,
    stage: Option<Staging>,
    /// A device's work that writes it, and cannot be abandoned.
    filling: Option<Box<dyn Pending>>,
    /// Bytes that have arrived, to be written at `written`. Those before `stored` have been.
    backlog: Vec<u8>,
    stored: usize,
    written: usize,
    /// Keeps the memory registered.
    anchor: Option<Arc<dyn Any + Send + Sync>>,
    /// Becomes the anchor when an operation starts.
    later_anchor: Option<Weak<dyn Any + Send + Sync>>,
}

impl Data {
    /// No bytes.
    #[inline(always)]
    pub fn empty() -> Self {
        Self::host(Span::EMPTY)
    }

    /// Contiguous memory of any kind.
    #[inline(always)]
    pub fn contiguous(span: Span) -> Self {
        Self { span, kind: None, extra: None }
    }

    /// Contiguous memory that is known to be the host's.
    #[inline(always)]
    pub fn host(span: Span) -> Self {
        Self::contiguous(span).with_kind(MemoryKind::Host)
    }

    /// The spans one after another. They must all be one kind of memory.
    pub fn list(spans: impl IntoIterator<Item = Span>) -> Self {
        let (span, shape) = Shape::list(spans);
        Self::shaped(span, shape)
    }

    /// `count` blocks, the first of which is `block`, with `stride` bytes from each start to the next.
    pub fn strided(block: Span, stride: usize, count: usize) -> Self {
        let (span, shape) = Shape::strided(block, stride, count);
        Self::shaped(span, shape)
    }

    /// Data that the application packs and unpacks itself.
    pub fn packed(packer: Box<dyn Pack>) -> Self {
        let span = Span { len: packer.size(), ..Span::EMPTY };
        Self::shaped(span, Ok(Shape::Packed(packer))).with_kind(MemoryKind::Host)
    }

    /// States the kind of memory, which saves finding it out.
    #[inline(always)]
    #[must_use]
    pub fn with_kind(mut self, kind: MemoryKind) -> Self {
        // A claim of device memory is still checked, as it may have been freed.
        self.kind = (kind == MemoryKind::Host).then_some(kind);
        self
    }

    /// Orders a tagged send or receive on a device's stream.
    #[must_use]
    pub fn behind(mut self, gate: Gate) -> Self {
        self.extra().gate = Some(gate);
        self
    }

    /// Readies a put or a get for a deadline: it joins no batch, and its target does not read the buffer itself.
    #[must_use]
    pub fn alone(mut self) -> Self {
        self.extra().is_alone = true;
        self
    }

    /// Declares a contiguous receive buffer that is read [line by line](ucs::lines) as it fills. Channels and
    /// adapters then keep each line whole. The movers within a host do not.
    #[must_use]
    pub fn in_lines(mut self) -> Self {
        if self.whole().is_some() {
            self.extra().shape = Shape::Lines;
        }
        self
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.span.len
    }

    /// The first byte, and the length of all the data, gaps left out.
    #[inline(always)]
    pub fn extent(&self) -> Span {
        self.span
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn shaped(span: Span, shape: Result<Shape, Error>) -> Self {
        let mut data = Self::contiguous(span);
        match shape {
            Ok(Shape::Contiguous) => {}
            Ok(shape) => data.extra().shape = shape,
            Err(error) => data.extra().fault = Some(error),
        }
        data
    }

    fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// Declares registered memory that the application holds. Until an operation starts it keeps nothing
    /// alive, so the end of the registration need not wait for it.
    pub(crate) fn registered(
        mut self,
        residence: &Residence,
        anchor: Weak<impl Any + Send + Sync>,
    ) -> Self {
        self.extra().later_anchor = Some(anchor);
        self.known_as(residence)
    }

    fn known_as(mut self, Residence { kind, device }: &Residence) -> Self {
        self.kind = Some(*kind);
        self.extra().stage = device.clone().map(Staging::new);
        self
    }

    /// Its span, if that is all that has been said of it.
    #[inline]
    pub(crate) fn bare(&self) -> Option<Span> {
        self.extra.is_none().then_some(self.span)
    }

    /// All of it, if it is contiguous, in whatever memory.
    pub(crate) fn whole(&self) -> Option<uct::Buffer> {
        let contiguous = self.extra.as_ref().is_none_or(|extra| extra.shape.is_contiguous());
        contiguous.then(|| uct::Buffer { span: self.span, kind: self.kind.unwrap_or_default() })
    }

    /// The contiguous runs that make up `len` bytes from `offset` on. The data is not packed.
    pub(crate) fn runs(&self, offset: usize, len: usize) -> Vec<Span> {
        let mut spans = Vec::new();
        match &self.extra {
            Some(extra) => extra.shape.runs(self.span, offset, len, |run| spans.push(run)),
            None => spans.push(self.span.skip(offset).take(len)),
        }
        spans
    }
}
