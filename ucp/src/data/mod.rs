//! The buffer of one request: its shape, its kind of memory, and what must happen before it may be
//! touched.
//!
//! Contiguous host memory needs nothing but its span. Everything else lives in a boxed [`Extra`].
//! Writing never has to wait: bytes that cannot go in yet are kept in a backlog.

mod gate;
mod shape;
mod staged;

use std::any::Any;
use std::sync::Arc;
use std::task::{Poll, Waker};

pub use gate::Gate;
pub use shape::Pack;
pub(crate) use shape::Shape;
use staged::Stage;
use ucs::{Error, MemoryKind, Result, Span, error, make_room};
use uct::{Device, Pending};

/// A run of a scattered buffer shorter than this is gathered with its neighbours.
const LONG_RUN: usize = 8 * 1024;
/// The longest data that is [flattened](Data::flatten).
const FLATTEN: usize = 16 * 1024;
/// What a message has beyond this many bytes would only push the rest of it out of a core's caches.
const CACHEABLE: usize = 4 << 20;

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
    /// Bytes that have arrived, to be written at `written`.
    backlog: Vec<u8>,
    written: usize,
    /// Keeps the memory registered.
    anchor: Option<Arc<dyn Any + Send + Sync>>,
}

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
        self.kind = Some(kind);
        self.extra().stage = device.filter(|_| kind != MemoryKind::Host).cloned().map(Stage::new);
        self
    }

    /// Finds out the kind of memory. A bad buffer shows when it is asked whether it is [ready](Data::ready).
    #[inline(always)]
    pub(crate) fn resolve(&mut self, device: Option<&Arc<dyn Device>>) {
        if let (None, Some(device)) = (self.kind, device)
            && let Err(error) = self.locate(device)
        {
            self.extra().fault.get_or_insert(error);
        }
    }

    fn locate(&mut self, device: &Arc<dyn Device>) -> Result<()> {
        match &self.extra {
            None if self.is_empty() => {}
            None => match device.locate(self.span)? {
                MemoryKind::Host => {}
                kind => self.add_extent(device, self.span, kind)?,
            },
            Some(extra) => {
                for extent in extra.shape.extents(self.span) {
                    self.add_extent(device, extent, device.locate(extent)?)?;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn add_extent(&mut self, device: &Arc<dyn Device>, span: Span, kind: MemoryKind) -> Result<()> {
        if self.kind.replace(kind).is_some_and(|first| first != kind) {
            return Err(error!(InvalidInput, "one buffer mixes kinds of memory; send them apart"));
        }
        if kind != MemoryKind::Host {
            let extra = self.extra();
            // A gate orders the buffer by itself, and waiting for another stream could deadlock.
            match extra.gate {
                Some(_) => extra.retained.push(device.retain(span)?),
                None => extra.settling.extend(device.settle(span)?),
            }
            extra.stage.get_or_insert_with(|| Stage::new(device.clone()));
        }
        Ok(())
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

    /// Whether it holds `anchor`.
    pub(crate) fn is_anchored_to(&self, anchor: *const ()) -> bool {
        let held = self.extra.as_ref().and_then(|extra| extra.anchor.as_ref());
        held.is_some_and(|held| Arc::as_ptr(held).cast() == anchor)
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
        Self {
            kind: self.kind.filter(|&kind| kind == MemoryKind::Host),
            ..Self::list(self.runs(offset, len))
        }
    }

    /// Whether the memory may be touched yet.
    #[inline]
    pub(crate) fn ready(&mut self) -> Poll<Result<()>> {
        self.extra.as_mut().map_or(Poll::Ready(Ok(())), |extra| extra.ready())
    }

    /// Asks for `waker` to be used when the wait is over. On `false` it must be polled.
    pub(crate) fn wake(&mut self, waker: &Waker) -> bool {
        let Some(extra) = &mut self.extra else { return false };
        match (extra.settling.last_mut(), &extra.gate) {
            (Some(settling), _) => settling.wake(waker),
            (None, Some(gate)) => gate.wake(waker),
            (None, None) => false,
        }
    }

    /// Replaces short, scattered host data by a contiguous copy, if it is ready, so that it can be sent
    /// as one frame by whoever progresses the worker. Only the owner calls this.
    ///
    /// # Safety
    /// The memory is readable.
    pub(crate) unsafe fn flatten(&mut self) {
        let scattered = self.whole().is_none() && self.kind() == MemoryKind::Host;
        if scattered && self.len() <= FLATTEN && matches!(self.ready(), Poll::Ready(Ok(()))) {
            let mut flat = Self::heap(self.len());
            let mut done = 0;
            while done < self.len() && flat.extra().fault.is_none() {
                // SAFETY: the caller vouches for the source, and the heap has room for it all.
                match unsafe { self.gather(done, flat.span.skip(done)) } {
                    Ok(len) => done += len,
                    Err(error) => flat.extra().fault = Some(error),
                }
            }
            *self = flat;
        }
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

    /// Notes that the channel reads the last [run](Source::Run) until frame `held` has left.
    pub(crate) fn lend(&mut self, held: u64) {
        if let Some(stage) = self.extra.as_mut().and_then(|extra| extra.stage.as_mut()) {
            stage.lend(held);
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

    /// Host memory in which up to `len` bytes for `offset` may be put ahead of [`Data::write`].
    pub(crate) fn landing(&mut self, offset: usize, len: usize) -> Option<Span> {
        let Some(extra) = self.extra.as_deref_mut() else {
            return Some(self.span.skip(offset).take(len));
        };
        if !extra.backlog.is_empty() || !matches!(extra.ready(), Poll::Ready(Ok(()))) {
            return None;
        }
        match (&mut extra.stage, &extra.shape) {
            (Some(stage), _) => stage.room().map(|room| room.take(len)),
            (None, Shape::Packed(_)) => None,
            (None, shape) => {
                Some(shape.run(self.span, offset).take(len)).filter(|run| run.len >= LONG_RUN)
            }
        }
    }

    /// Stores the next bytes, which belong at `offset` and fit. A failure shows when it is drained.
    ///
    /// # Safety
    /// `from` is readable, and the memory stays writable until it has [drained](Data::drain).
    #[inline]
    pub(crate) unsafe fn write(&mut self, offset: usize, from: Span, owner: bool) {
        // SAFETY: passed on to the caller.
        unsafe {
            match &mut self.extra {
                None => place(from, self.span, offset),
                Some(extra) => extra.write(self.span, from, owner),
            }
        }
    }

    /// Finishes every write, or with `abandon` drops those not yet begun. Once this is ready no device
    /// touches the memory. Unpacking may be left for a call by the `owner`.
    ///
    /// # Safety
    /// As for [`Data::write`].
    #[inline]
    pub(crate) unsafe fn drain(&mut self, abandon: bool, owner: bool) -> Poll<Result<()>> {
        match &mut self.extra {
            None => Poll::Ready(Ok(())),
            // SAFETY: passed on to the caller.
            Some(extra) => unsafe { extra.drain(self.span, abandon, owner) },
        }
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

/// Copies `from` into `buffer` at `offset`, unless a channel has landed it there.
#[inline(always)]
unsafe fn place(from: Span, buffer: Span, offset: usize) {
    let to = buffer.skip(offset);
    if from.address != to.address {
        // SAFETY: the callers pass readable and writable host memory.
        unsafe { if offset < CACHEABLE { from.relay_to(to) } else { from.stream_to(to) } };
    }
}

impl Extra {
    fn ready(&mut self) -> Poll<Result<()>> {
        while self.fault.is_none() {
            let waited = match (self.settling.last_mut(), &self.gate) {
                (Some(settling), _) => std::task::ready!(settling.poll()),
                (None, Some(gate)) => std::task::ready!(gate.poll()),
                (None, None) => Ok(()),
            };
            self.fault = waited.err();
            if self.settling.pop().is_none() {
                break;
            }
        }
        Poll::Ready(self.fault.clone().map_or(Ok(()), Err))
    }

    unsafe fn write(&mut self, span: Span, from: Span, owner: bool) {
        let may_unpack = owner || !matches!(self.shape, Shape::Packed(_));
        // SAFETY: the caller vouches for `from` and for the buffer; the backlog is ours.
        unsafe {
            match self.ready() {
                Poll::Ready(Err(_)) => {}
                Poll::Ready(Ok(())) if may_unpack && self.backlog.is_empty() => {
                    self.store(span, from)
                }
                _ if let Err(error) = make_room(&mut self.backlog, from.len) => {
                    (self.backlog, self.fault) = (Vec::new(), Some(error));
                }
                Poll::Ready(Ok(())) if may_unpack => {
                    let mut backlog = std::mem::take(&mut self.backlog);
                    from.append_to(&mut backlog);
                    self.store(span, backlog[..].into());
                }
                _ => from.append_to(&mut self.backlog),
            }
        }
    }

    unsafe fn store(&mut self, span: Span, from: Span) {
        if from.len > 0 && self.fault.is_none() {
            // SAFETY: as for `write`.
            let stored = unsafe {
                match &mut self.stage {
                    Some(stage) => stage.write(&self.shape, span, self.written, from),
                    None => self.shape.scatter(span, self.written, from),
                }
            };
            self.written += from.len;
            self.fault = stored.err();
        }
    }

    unsafe fn drain(&mut self, span: Span, abandon: bool, owner: bool) -> Poll<Result<()>> {
        if abandon {
            self.backlog = Vec::new();
        } else if !self.backlog.is_empty() && std::task::ready!(self.ready()).is_ok() {
            // SAFETY: passed on to the caller.
            unsafe { self.write(span, Span::EMPTY, owner) };
        }
        if let Some(stage) = &mut self.stage {
            let abandon = abandon || self.fault.is_some();
            // SAFETY: passed on to the caller.
            let drained = unsafe { stage.drain(&self.shape, span, abandon) };
            if let Err(error) = std::task::ready!(drained) {
                self.fault.get_or_insert(error);
            }
        }
        Poll::Ready(self.fault.clone().map_or(Ok(()), Err))
    }
}
