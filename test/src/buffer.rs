//! Buffers of every kind and layout. Their data starts poisoned, and lies between guard bytes that
//! every read checks.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use ucp::raw::{Data, Pack};
use ucp::{Context, MemoryKind, Result, Span};
use uct::{Allocation, Device, Piece};

use crate::assert_same;

/// What a buffer holds where nothing was written.
pub const POISON: u8 = 0xa5;
const GUARD: u8 = 0x5a;
/// The guard bytes at each end. It is odd, so that data is not aligned.
const MARGIN: usize = 67;
/// The guard bytes after each run.
const GAP: usize = 3;
pub(crate) const PAGE: usize = 4096;

pub(crate) fn is_poison(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE).all(|page| page == &[POISON; PAGE][..page.len()])
}

thread_local! {
    /// Whether a test has called the library from this thread, which is then not the library's own.
    pub static IS_APPLICATION: Cell<bool> = const { Cell::new(false) };
}

/// How a buffer's data lies in its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// In one run.
    Contiguous,
    /// In empty, short and long runs, at falling addresses.
    List,
    /// In as many equal blocks, up to 300, as divide its length.
    Strided,
    /// In runs of this length.
    Segments(usize),
    /// Behind callbacks, which pack less than they are asked to. It is always host memory.
    Packed,
    /// As `Packed`, with callbacks that fail when they reach this offset.
    Failing(usize),
    /// As `Packed`, with callbacks that take only whole eight-byte words.
    Words,
}

impl Layout {
    /// The layouts that any data can have.
    pub const ALL: [Self; 4] = [Self::Contiguous, Self::List, Self::Strided, Self::Packed];

    fn lengths(self, len: usize) -> Vec<usize> {
        let pattern = match self {
            Self::List => vec![1, 0, 30, 700, 9001, 0, 5, 70_000],
            Self::Strided => vec![len / (1..=300).rfind(|&n| len.is_multiple_of(n)).unwrap_or(1)],
            Self::Segments(segment) => vec![segment],
            _ => vec![len],
        };
        let (mut lengths, mut rest) = (Vec::new(), len);
        while rest > 0 || lengths.is_empty() {
            lengths.push(pattern[lengths.len() % pattern.len()].min(rest));
            rest -= lengths[lengths.len() - 1];
        }
        lengths
    }
}

/// Memory of any kind, which the holder keeps valid.
pub struct Memory {
    pub span: Span,
    device: Option<Arc<dyn Device>>,
}

impl Memory {
    pub fn new(context: &Context, kind: MemoryKind, span: Span) -> Self {
        Self { span, device: (kind != MemoryKind::Host).then(|| context.device().unwrap().clone()) }
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.copy(self.span.take(range.end).skip(range.start), bytes.as_mut_slice().into());
        bytes
    }

    /// All its bytes, in place if they are the host's.
    ///
    /// # Safety
    /// Nothing writes them meanwhile.
    pub unsafe fn view(&self) -> Cow<'_, [u8]> {
        match self.device {
            // SAFETY: the holder keeps the memory valid, and the caller keeps it still.
            None => unsafe { std::slice::from_raw_parts(self.span.address, self.span.len) }.into(),
            Some(_) => self.read(0..self.span.len).into(),
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.copy(bytes.into(), self.span.skip(offset).take(bytes.len()));
    }

    fn copy(&self, from: Span, to: Span) {
        assert_eq!(from.len, to.len);
        let Some(device) = self.device.as_ref().filter(|_| from.len > 0) else {
            // SAFETY: one side is this memory, and the other a slice that the caller borrows.
            unsafe { from.copy_to(to) };
            return;
        };
        // SAFETY: as above, and the copy is waited for.
        unsafe { device.copy(&[Piece { from, to }]) }.unwrap().wait().unwrap();
    }
}

struct Heap(Span, #[expect(dead_code, reason = "it owns the span")] Vec<u8>);

impl Allocation for Heap {
    fn span(&self) -> Span {
        self.0
    }
}

/// The memory of one operation.
pub struct Buffer {
    pub(crate) memory: Arc<Memory>,
    layout: Layout,
    runs: Vec<Range<usize>>,
    packing: Arc<Packing>,
    is_alone: bool,
    _allocation: Box<dyn Allocation>,
}

/// What a buffer's callbacks have seen.
#[derive(Default)]
struct Packing {
    alive: AtomicIsize,
    misuse: OnceLock<String>,
}

impl Buffer {
    /// A buffer that holds `bytes`.
    pub fn new(context: &Context, kind: MemoryKind, layout: Layout, bytes: &[u8]) -> Self {
        Self::starting_with(context, kind, layout, bytes, bytes.len())
    }

    /// A buffer that holds `len` bytes of [`POISON`].
    pub fn room(context: &Context, kind: MemoryKind, layout: Layout, len: usize) -> Self {
        Self::starting_with(context, kind, layout, &[], len)
    }

    fn starting_with(
        context: &Context,
        kind: MemoryKind,
        layout: Layout,
        mut bytes: &[u8],
        len: usize,
    ) -> Self {
        let is_packed = matches!(layout, Layout::Packed | Layout::Failing(_) | Layout::Words);
        let kind = if is_packed { MemoryKind::Host } else { kind };
        let lengths = layout.lengths(len);
        let size = len + (lengths.len() - 1) * GAP + 2 * MARGIN;
        let mut start = MARGIN;
        let place = |len| {
            let run = start..start + len;
            start = run.end + GAP;
            if layout == Layout::List { size - run.end..size - run.start } else { run }
        };
        let runs: Vec<_> = lengths.into_iter().map(place).collect();
        let mut image = vec![POISON; size];
        guards(&runs, size).for_each(|guard| image[guard].fill(GUARD));
        for run in &runs {
            let part = bytes.split_off(..run.len().min(bytes.len())).unwrap();
            image[run.start..][..part.len()].copy_from_slice(part);
        }
        let allocation: Box<dyn Allocation> = if kind == MemoryKind::Host {
            Box::new(Heap(Span::new(image.as_mut_ptr(), size), image))
        } else {
            let allocation = context.device().unwrap().allocate(kind, size).unwrap();
            Memory::new(context, kind, allocation.span()).write(0, &image);
            allocation
        };
        let memory = Arc::new(Memory::new(context, kind, allocation.span().take(size)));
        Self {
            memory,
            layout,
            runs,
            packing: Arc::default(),
            is_alone: false,
            _allocation: allocation,
        }
    }

    /// Readies a contiguous one for a put or a get with a deadline.
    #[must_use]
    pub fn alone(self) -> Self {
        Self { is_alone: true, ..self }
    }

    /// Its data, after a check of its guard bytes.
    #[track_caller]
    pub fn read(&self) -> Vec<u8> {
        self.runs_in(&self.memory.read(0..self.memory.span.len)).concat()
    }

    /// Its data in an `image` of its memory, after a check of the guard bytes there.
    #[track_caller]
    pub(crate) fn runs_in<'a>(&self, image: &'a [u8]) -> Vec<&'a [u8]> {
        for guard in guards(&self.runs, image.len()) {
            let wanted = &[GUARD; MARGIN][..guard.len()];
            assert_same(
                &image[guard.clone()],
                wanted,
                format_args!("the guard bytes at {guard:?}"),
            );
        }
        self.runs.iter().map(|run| &image[run.clone()]).collect()
    }

    fn span(&self, run: &Range<usize>) -> Span {
        self.memory.span.take(run.end).skip(run.start)
    }

    pub(crate) fn first_run(&self) -> Span {
        self.span(&self.runs[0])
    }

    pub(crate) fn data(&self) -> Data {
        let first = self.first_run();
        match self.layout {
            Layout::Contiguous if self.is_alone => Data::contiguous(first).alone(),
            Layout::Contiguous => Data::contiguous(first),
            Layout::List | Layout::Segments(_) => {
                Data::list(self.runs.iter().map(|run| self.span(run)))
            }
            Layout::Strided => {
                let stride = self.runs.get(1).map_or(0, |second| second.start - MARGIN);
                Data::strided(first, stride, self.runs.len())
            }
            Layout::Packed | Layout::Failing(_) | Layout::Words => {
                self.packing.alive.fetch_add(1, SeqCst);
                let limit = if let Layout::Failing(at) = self.layout { at } else { usize::MAX };
                let unit = if let Layout::Words = self.layout { 8 } else { 1 };
                Data::packed(Box::new(Packer {
                    span: first,
                    next: 0,
                    limit,
                    unit,
                    packing: self.packing.clone(),
                }))
            }
        }
    }

    /// How the library has broken the rules for callbacks, given that the operation is over.
    pub(crate) fn misuse(&self) -> Option<String> {
        let alive = self.packing.alive.load(SeqCst);
        let undropped = (alive != 0).then(|| format!("{alive} packers outlive their operation"));
        self.packing.misuse.get().cloned().or(undropped)
    }
}

/// All that lies between and around `runs`, in memory of `size` bytes.
fn guards(runs: &[Range<usize>], size: usize) -> impl Iterator<Item = Range<usize>> {
    runs.iter().map(|run| run.end..run.end + GAP).chain([0..MARGIN, size - MARGIN..size])
}

struct Packer {
    span: Span,
    next: usize,
    limit: usize,
    unit: usize,
    packing: Arc<Packing>,
}

impl Packer {
    fn require(&self, rule: bool, otherwise: impl FnOnce() -> String) {
        if !rule {
            self.packing.misuse.get_or_init(otherwise);
        }
    }

    fn advance(&mut self, offset: usize, len: usize) -> Result<Span> {
        self.require(IS_APPLICATION.get(), || "a callback ran on the library's thread".into());
        self.require(offset == self.next && offset + len <= self.span.len, || {
            format!("{len} bytes at {offset} follow {} of {}", self.next, self.span.len)
        });
        self.require(len.is_multiple_of(self.unit), || format!("{len} bytes split a word"));
        self.next = offset + len;
        match self.next > self.limit {
            true => Err(ucs::error!(InvalidInput, "the datatype gave up")),
            false => Ok(self.span.skip(offset).take(len)),
        }
    }
}

impl Pack for Packer {
    fn size(&self) -> usize {
        self.span.len
    }

    unsafe fn pack(&mut self, offset: usize, to: Span) -> Result<usize> {
        let from = self.advance(offset, to.len.min(5000))?;
        // SAFETY: the buffer outlives its operation, and the caller vouches for `to`.
        Ok(unsafe { from.copy_to(to) })
    }

    unsafe fn unpack(&mut self, offset: usize, from: Span) -> Result<()> {
        let to = self.advance(offset, from.len)?;
        // SAFETY: the buffer outlives its operation, and the caller vouches for `from`.
        unsafe { from.copy_to(to) };
        Ok(())
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        self.require(IS_APPLICATION.get(), || "it was dropped on the library's thread".into());
        self.packing.alive.fetch_sub(1, SeqCst);
    }
}
