//! Memory that an operation may use, and handing it to transports.
//!
//! A transport may go on using what it is given here. That is sound because a request completes only when
//! its frames have left and its mover has let go: see [`crate::request`].

use std::any::Any;
use std::sync::Arc;
use std::task::{Poll, Waker};

use ucs::{Error, MemoryKind, Result, Span, make_room};
use uct::{Channel, Fetch, Header, Mover, OneSided, OneSidedList, Pending, Report, Sent};

use super::{Bytes, Data, Devices, Residence, Shape};

/// [`Data`] whose memory stays valid until its operation is over, and whose kind is known.
pub struct Buffer(pub(super) Data);

/// Contiguous host memory of a [`Buffer`], which needs no care.
#[derive(Clone, Copy)]
pub struct Run(pub(super) Span);

impl Run {
    pub const EMPTY: Self = Self(Span::EMPTY);

    #[inline(always)]
    pub fn span(self) -> Span {
        self.0
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    pub fn take(self, len: usize) -> Self {
        Self(self.0.take(len))
    }

    pub fn skip(self, len: usize) -> Self {
        Self(self.0.skip(len))
    }

    pub fn bytes(&self) -> Bytes<'_> {
        // SAFETY: it is host memory of an open operation.
        unsafe { Bytes::new(self.0) }
    }

    /// Copies as much of `from` as fits, and returns how much.
    #[inline(always)]
    pub fn fill(self, from: Bytes) -> usize {
        // SAFETY: it is host memory of an open operation.
        unsafe { from.span().relay_to(self.0) }
    }

    /// Lets `channel` put the next bytes of its frame here.
    pub fn land(self, channel: &mut dyn Channel) {
        // SAFETY: its request stays open until it has all that it expects, or the channel has let go.
        unsafe { channel.land(self.0) }
    }

    /// Sends it as a frame's payload. If that is held, the operation stays open until it has left.
    #[inline(always)]
    pub fn send(
        self,
        channel: &mut (impl Channel + ?Sized),
        header: Header,
        prefix: &[u8],
    ) -> Sent {
        // SAFETY: it is host memory of an open operation.
        unsafe { channel.send(header, prefix, self.0) }
    }
}

impl From<Run> for Buffer {
    #[inline(always)]
    fn from(run: Run) -> Self {
        Self(Data::host(run.0))
    }
}

impl Buffer {
    /// A bad buffer shows when it is asked whether it is [ready](Buffer::ready).
    ///
    /// # Safety
    /// The memory stays valid until the operation that gets the buffer is over.
    #[inline(always)]
    pub unsafe fn new(mut data: Data, devices: &Devices) -> Self {
        data.resolve(devices);
        Self(data)
    }

    /// As [`Buffer::new`], unless that would take more than a glance.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn if_plain(data: Data, devices: &Devices) -> Option<Self> {
        data.is_plain(devices).then(|| Run(data.span).into())
    }

    /// Memory that `anchor` keeps valid, and whose kind is known.
    ///
    /// # Safety
    /// It does, and `residence` is the memory's.
    pub unsafe fn anchored(
        data: Data,
        residence: &Residence,
        anchor: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        let mut data = data.known_as(residence);
        data.extra().anchor = Some(anchor);
        Self(data)
    }

    #[inline(always)]
    pub fn empty() -> Self {
        Run::EMPTY.into()
    }

    /// Room for `len` bytes on the heap, to be filled and then [taken](Buffer::take_bytes).
    pub fn heap(len: usize) -> Self {
        let mut bytes = Vec::new();
        let room = make_room(&mut bytes, len);
        let span = Span::new(bytes.as_mut_ptr(), len);
        Self(Data::shaped(span, room.map(|()| Shape::Heap(bytes))).with_kind(MemoryKind::Host))
    }

    /// Stands in for `len` bytes that the application has taken back. It drops what is written, and cannot be read.
    pub fn gone(len: usize, cause: Error) -> Self {
        let mut data = Data::shaped(Span { len, ..Span::EMPTY }, Err(cause));
        data.extra().shape = Shape::Gone;
        Self(data)
    }

    pub fn copy_of(bytes: Bytes) -> Self {
        let mut copy = Self::heap(bytes.len());
        copy.write(0, bytes, true);
        copy
    }

    /// # Safety
    /// The buffer came from [`Buffer::heap`], and all of it has been written.
    pub unsafe fn take_bytes(&mut self) -> Vec<u8> {
        let Shape::Heap(mut bytes) = std::mem::take(&mut self.0.extra().shape) else {
            return Vec::new();
        };
        // SAFETY: the caller says that the reserved room is filled.
        unsafe { bytes.set_len(self.len()) };
        *self = Self::empty();
        bytes
    }

    pub fn into_data(self) -> Data {
        self.0
    }

    /// Has `work` end before the buffer has [drained](Buffer::drain).
    pub fn filled_by(mut self, work: Box<dyn Pending>) -> Self {
        self.0.extra().filling = Some(work);
        self
    }

    /// `len` bytes from `offset` on, for a part of this buffer's operation. It is not packed.
    pub fn slice(&self, offset: usize, len: usize, devices: &Devices) -> Self {
        let kind = self.0.kind.filter(|&kind| kind == MemoryKind::Host);
        let part = Data { kind, ..Data::list(self.0.runs(offset, len)) };
        let part = if self.is_alone() { part.alone() } else { part };
        let gate = self.0.extra.iter().flat_map(|extra| extra.gate.clone());
        // SAFETY: an operation is over only when its parts are.
        unsafe { Self::new(gate.fold(part, Data::behind), devices) }
    }

    /// Adds the [bare](Data::bare) data `more` at its end, if that can be done. None of it has been used.
    ///
    /// # Safety
    /// As for [`Buffer::new`].
    pub unsafe fn append(&mut self, more: &Data, devices: &Devices) -> bool {
        self.0.append(more, devices)
    }

    /// Its contiguous runs in `len` bytes from `offset` on. It is not packed.
    pub fn runs(&self, offset: usize, len: usize) -> Vec<Span> {
        self.0.runs(offset, len)
    }

    pub fn is_alone(&self) -> bool {
        self.0.extra.as_ref().is_some_and(|extra| extra.is_alone)
    }

    /// How many runs it has, unless it is packed.
    pub fn count_runs(&self) -> Option<usize> {
        match self.0.extra.as_ref().map(|extra| &extra.shape) {
            Some(Shape::Packed(_)) => None,
            Some(Shape::List(list)) => Some(list.len()),
            Some(Shape::Strided { block, .. }) => Some(self.len() / block),
            _ => Some(1),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn kind(&self) -> MemoryKind {
        self.0.kind.unwrap_or_default()
    }

    /// Whether the memory may be touched yet.
    #[inline(always)]
    pub fn ready(&mut self) -> Poll<Result<()>> {
        self.0.ready()
    }

    /// Asks for `waker` to be used when the wait is over. On `false` it must be polled.
    pub fn wake(&mut self, waker: &Waker) -> bool {
        self.0.extra.as_mut().is_some_and(|extra| extra.wake(waker))
    }

    /// All of it, if nothing has to be waited for or kept with it.
    #[inline(always)]
    pub fn plain(&self) -> Option<Run> {
        self.0.extra.is_none().then_some(Run(self.0.span))
    }

    /// All of it, if it is contiguous, in whatever memory.
    pub fn whole(&self) -> Option<uct::Buffer> {
        self.0.whole()
    }

    /// All of it, if it is contiguous host memory that may be touched.
    pub fn run(&mut self) -> Option<Run> {
        let whole = self.whole().filter(|whole| whole.kind == MemoryKind::Host)?;
        matches!(self.ready(), Poll::Ready(Ok(()))).then_some(Run(whole.span))
    }

    #[inline(always)]
    pub fn is_packed(&self) -> bool {
        self.0.is_packed()
    }

    /// Whether it has an unpacker that minds where its bytes are cut.
    pub fn has_elements(&self) -> bool {
        let shape = self.0.extra.as_ref().map(|extra| &extra.shape);
        matches!(shape, Some(Shape::Packed(packer)) if packer.has_elements())
    }

    /// Keeps a clone of `token` for as long as it holds a device's stream.
    #[inline]
    pub fn keep_if_gated(&mut self, token: &Arc<()>) {
        if let Some(extra) = self.0.extra.as_mut().filter(|extra| extra.gate.is_some()) {
            extra.retained.push(Box::new(token.clone()));
        }
    }

    /// What keeps it registered.
    pub fn anchor<T: Any>(&self) -> Option<&T> {
        self.0.extra.as_ref()?.anchor.as_ref()?.downcast_ref()
    }

    /// Lets go of the stream, the staging memory and the registration of a drained buffer.
    #[inline]
    pub fn release(&mut self) {
        if let Some(extra) = &mut self.0.extra {
            extra.retained.clear();
            (extra.gate, extra.stage, extra.anchor) = (None, None, None);
            extra.settling.clear();
        }
    }

    /// Has `mover` make it fetchable, and returns the key. It is ready and contiguous.
    pub fn offer(&self, id: u64, mover: &mut dyn Mover, to: &mut Vec<Report>) -> Result<Vec<u8>> {
        let (from, mut key) = (self.whole().expect("it is contiguous"), Vec::new());
        // SAFETY: its request releases the offer before it completes, or fails after `close`.
        unsafe { mover.offer(id, from, &mut key, to) }.map(|()| key)
    }

    /// Has `mover` fill `range` of it from the peer's `offer`. It is ready and contiguous.
    pub fn fetch(
        &self,
        (id, range): (u64, std::ops::Range<usize>),
        (offer, key): (u64, &[u8]),
        mover: &mut dyn Mover,
        reports: &mut Vec<Report>,
    ) {
        let whole = self.whole().expect("it is contiguous");
        let to = uct::Buffer { span: whole.span.take(range.end).skip(range.start), ..whole };
        // SAFETY: its request stays open until the mover has reported or closed.
        unsafe { mover.fetch(Fetch { id, offer, key, offset: range.start, to }, reports) }
    }

    /// Has `mover` do the puts or gets of `list`, whose pieces are its own. It is ready.
    pub fn access_list(&self, list: OneSidedList, mover: &mut dyn Mover, to: &mut Vec<Report>) {
        // SAFETY: its request stays open until the mover has reported or closed.
        unsafe { mover.access_list(list, to) }
    }

    /// Has `mover` do the one-sided operation that `describe` gives for it. It is ready and contiguous.
    pub fn access<'a>(
        &self,
        describe: impl FnOnce(uct::Buffer) -> OneSided<'a>,
        mover: &mut dyn Mover,
        reports: &mut Vec<Report>,
    ) {
        // SAFETY: its request stays open until the mover has reported or closed.
        unsafe { mover.access(describe(self.whole().expect("it is contiguous")), reports) }
    }
}
