//! The buffer of one request: its shape, its kind of memory, and what must happen before it may be
//! touched.
//!
//! Contiguous host memory needs nothing but its span. Everything else lives in a boxed [`Extra`].

mod gate;
mod ready;
mod shape;
mod sink;
mod source;
mod staged;

use std::any::Any;
use std::sync::{Arc, Weak};

pub use gate::Gate;
pub use ready::kind_of;
pub use shape::Pack;
pub(crate) use shape::Shape;
pub(crate) use source::Source;
use staged::Stage;
use ucs::{Error, MemoryKind, Result, Span, make_room};
use uct::{Device, Pending};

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
    /// The first failure. From then on writes are dropped.
    fault: Option<Error>,
    settling: Vec<Box<dyn Pending>>,
    /// It comes before the gate, so that it is dropped while that is still shut.
    retained: Vec<Box<dyn Send>>,
    gate: Option<Gate>,
    stage: Option<Stage>,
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

    /// The number of bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.span.len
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

    /// Room for `len` bytes on the heap, to be filled and then [taken](Data::take_bytes).
    pub(crate) fn heap(len: usize) -> Self {
        let mut bytes = Vec::new();
        let room = make_room(&mut bytes, len);
        let span = Span::new(bytes.as_mut_ptr(), len);
        Self::shaped(span, room.map(|()| Shape::Heap(bytes))).with_kind(MemoryKind::Host)
    }

    /// # Safety
    /// The data came from [`Data::heap`], and all of it has been written.
    pub(crate) unsafe fn take_bytes(&mut self) -> Vec<u8> {
        let Shape::Heap(mut bytes) = std::mem::take(&mut self.extra().shape) else {
            return Vec::new();
        };
        // SAFETY: the caller says that the reserved room is filled.
        unsafe { bytes.set_len(self.span.len) };
        *self = Self::empty();
        bytes
    }

    fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// Declares registered memory, which `anchor` keeps alive and whose kind is known.
    pub(crate) fn registered(
        mut self,
        kind: MemoryKind,
        device: Option<&Arc<dyn Device>>,
        anchor: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        self.extra().anchor = Some(anchor);
        self.known_as(kind, device)
    }

    /// As [`Data::registered`], for data that the application holds. Until it is [resolved](Data::resolve)
    /// it keeps nothing alive, so the end of the registration need not wait for it.
    pub(crate) fn registered_later(
        mut self,
        kind: MemoryKind,
        device: Option<&Arc<dyn Device>>,
        anchor: Weak<impl Any + Send + Sync>,
    ) -> Self {
        self.extra().later_anchor = Some(anchor);
        self.known_as(kind, device)
    }

    fn known_as(mut self, kind: MemoryKind, device: Option<&Arc<dyn Device>>) -> Self {
        self.kind = Some(kind);
        self.extra().stage = device.filter(|_| kind != MemoryKind::Host).cloned().map(Stage::new);
        self
    }

    /// Has `work` end before the data has [drained](Data::drain).
    pub(crate) fn filled_by(mut self, work: Box<dyn Pending>) -> Self {
        self.extra().filling = Some(work);
        self
    }

    pub(crate) fn kind(&self) -> MemoryKind {
        self.kind.unwrap_or_default()
    }

    /// The span of contiguous host memory that needs no care at all.
    #[inline(always)]
    pub(crate) fn plain(&self) -> Option<Span> {
        self.extra.is_none().then_some(self.span)
    }

    /// The span, if the data is contiguous, in whatever memory.
    pub(crate) fn whole(&self) -> Option<uct::Buffer> {
        let contiguous = self.extra.as_ref().is_none_or(|extra| extra.shape.is_contiguous());
        contiguous.then(|| uct::Buffer { span: self.span, kind: self.kind() })
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| matches!(extra.shape, Shape::Packed(_)))
    }

    /// Whether it has an unpacker that minds where its bytes are cut.
    pub(crate) fn has_elements(&self) -> bool {
        let shape = self.extra.as_ref().map(|extra| &extra.shape);
        matches!(shape, Some(Shape::Packed(packer)) if packer.has_elements())
    }

    /// What keeps it [registered](Data::registered).
    pub(crate) fn anchor<T: Any>(&self) -> Option<&T> {
        self.extra.as_ref()?.anchor.as_ref()?.downcast_ref()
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

    /// Those bytes as a buffer of its own, which is not yet resolved.
    pub(crate) fn slice(&self, offset: usize, len: usize) -> Self {
        let kind = self.kind.filter(|&kind| kind == MemoryKind::Host);
        let part = Self { kind, ..Self::list(self.runs(offset, len)) };
        self.extra.iter().flat_map(|extra| extra.gate.clone()).fold(part, Self::behind)
    }

    /// Lets go of the stream, the staging memory and the registration of a drained buffer.
    #[inline]
    pub(crate) fn release(&mut self) {
        if let Some(extra) = &mut self.extra {
            extra.retained.clear();
            (extra.gate, extra.stage, extra.anchor) = (None, None, None);
            extra.settling.clear();
        }
    }
}
