//! The one record of a pending operation: the C request, the Rust request and the matcher's node.
//!
//! A record never moves. It lies in its worker's pool, or in memory that a C caller supplies, and all of it is
//! guarded by the worker's lock. The worker holds it in at most one queue at a time, and does not touch it
//! again once it has [notified](Record::notify) whoever asked.

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};

use ucs::slab::Key;
use ucs::{Error, Result};

use crate::data::Run;
use crate::stamp::Stamp;

/// How an operation ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Success, or the cause. After `Truncated` the other fields still describe what was delivered.
    pub result: Result<()>,
    /// The tag of a tagged receive's message.
    pub tag: u64,
    /// The bytes that a receive delivered.
    pub len: usize,
    /// The [name](crate::raw::Entered::name) of a tagged receive's sender.
    pub source: u64,
}

impl From<Result<()>> for Outcome {
    #[inline(always)]
    fn from(result: Result<()>) -> Self {
        Self { result, tag: 0, len: 0, source: 0 }
    }
}

/// Names a request on its worker. Once the request is over its id names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId {
    record: Record,
    pub(super) serial: u64,
}

impl RequestId {
    /// No pool has a place with this number.
    pub(crate) const NONE: Self = Self { record: Record(NonNull::dangling()), serial: u64::MAX };

    /// The record that the request has, or had.
    #[inline(always)]
    pub fn record(self) -> Record {
        self.record
    }
}

/// The serial number of a supplied record. A pooled one's has its place, and above that a count of its uses.
pub(super) const SUPPLIED: u64 = 0;
pub(super) const NEXT_USE: u64 = 1 << 32;

/// Which messages a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    pub tag: u64,
    /// The bits of the tag that count.
    pub mask: u64,
    /// The wanted sender, or any.
    pub source: Option<NonZeroU64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Stage {
    /// It has its outcome: as a receive that needed no transfer, or in any other way.
    Filled,
    Over,
    /// Its transfer is over, but for the unpacking that only the owner may do.
    Unpack,
    /// It keeps a place among the completions, for an active message or for a listener's client.
    Arrival,
    Knock,
    /// It is one of a batch, which its transfer is.
    Carried,
    /// A tagged receive in the matcher.
    Posted,
    Working,
}

#[repr(C)]
struct Fields {
    next: Cell<Option<Record>>,
    tag: Cell<u64>,
    mask: Cell<u64>,
    source: Cell<u64>,
    /// A posted receive's buffer, unless it has a transfer.
    room: Cell<Run>,
    /// The length of its outcome. While it is posted, the stamp of that.
    len: Cell<usize>,
    notify: Cell<unsafe fn(Record)>,
    transfer: Cell<Option<Key>>,
    error: Cell<Option<Error>>,
    stage: Cell<Stage>,
    /// For a posted receive, its slot among the filed ones, and the endpoint that names its sender.
    slot: Cell<Option<u32>>,
    endpoint: Cell<u32>,
    id: Cell<u64>,
    /// The free list of its pool, if it has one.
    home: *const Cell<Option<Record>>,
    area: UnsafeCell<MaybeUninit<[usize; 10]>>,
}

/// The place of a pending operation, with an area for whoever waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Record(NonNull<Fields>);

// SAFETY: every access is under the worker's lock.
unsafe impl Send for Record {}
// SAFETY: as for `Send`.
unsafe impl Sync for Record {}

impl Record {
    /// The bytes that a record takes.
    pub const SIZE: usize = size_of::<Fields>().next_multiple_of(16);

    /// The record that ends at `end`, as [`Record::end`] gave it or where one may be [made](Record::supply).
    ///
    /// # Safety
    /// [`Record::SIZE`] bytes of one allocation lie before `end`.
    #[inline(always)]
    pub unsafe fn before(end: *mut u8) -> Self {
        // SAFETY: passed on to the caller.
        Self(unsafe { NonNull::new_unchecked(end.sub(Self::SIZE)) }.cast())
    }

    /// The first byte behind it. A pool may keep [more room](crate::raw::Entered::shape_records) there.
    #[inline(always)]
    pub fn end(self) -> *mut u8 {
        self.0.as_ptr().wrapping_byte_add(Self::SIZE).cast()
    }

    /// The area that belongs to whoever asked for the record. The worker never touches it.
    #[inline(always)]
    pub fn area<T>(self) -> *mut T {
        const { assert!(size_of::<T>() <= size_of::<[usize; 10]>() && align_of::<T>() <= 8) };
        self.0.as_ptr().wrapping_byte_add(std::mem::offset_of!(Fields, area)).cast()
    }

    /// Makes a record here, in the caller's own memory.
    ///
    /// # Safety
    /// The memory is [`Record::SIZE`] bytes, aligned to 8, and stays until the record is notified. Its id is
    /// used only until then, and only on its worker.
    #[inline(always)]
    pub unsafe fn supply(self) {
        // SAFETY: passed on to the caller.
        unsafe { self.initialise(SUPPLIED, ptr::null()) }
    }

    #[inline(always)]
    pub(super) unsafe fn initialise(self, id: u64, home: *const Cell<Option<Self>>) {
        let (next, tag, mask, source, len, transfer, error, slot, endpoint) = Default::default();
        let (room, stage, id) = (Cell::new(Run::EMPTY), Cell::new(Stage::Over), Cell::new(id));
        let (notify, area) = (Cell::new(Self::discard as _), MaybeUninit::uninit().into());
        #[rustfmt::skip]
        let fields = Fields {
            next, tag, mask, source, room, len, notify, transfer, error, stage, slot, endpoint, id, home, area,
        };
        // SAFETY: the callers have room for it.
        unsafe { self.0.write(fields) };
    }

    /// Its request's id, which changes when it is recycled.
    ///
    /// # Safety
    /// The record is pooled or pending, and its worker's lock is held.
    #[inline(always)]
    pub unsafe fn request(self) -> RequestId {
        self.id()
    }

    /// The tag and the length of its outcome.
    ///
    /// # Safety
    /// It has been notified, and not recycled.
    #[inline(always)]
    pub unsafe fn envelope(self) -> (u64, usize) {
        // SAFETY: passed on to the caller. These two may be all that has been written.
        unsafe { ((*self.0.as_ptr()).tag.get(), (*self.0.as_ptr()).len.get()) }
    }

    /// Sets those, for an operation that was over at once. No record need have been made here.
    ///
    /// # Safety
    /// The memory is writable, and serves no operation.
    #[inline(always)]
    pub unsafe fn set_envelope(self, tag: u64, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            (&raw mut (*self.0.as_ptr()).tag).write(Cell::new(tag));
            (&raw mut (*self.0.as_ptr()).len).write(Cell::new(len));
        }
    }

    /// Takes its outcome out, as must be done before it is recycled or its memory is used again.
    ///
    /// # Safety
    /// It has been notified and not recycled, and its worker's lock is held.
    #[inline(always)]
    pub unsafe fn take_outcome(self) -> Outcome {
        let Fields { error, tag, len, source, .. } = self.get();
        // SAFETY: nothing else refers to the cell's contents.
        let has_failed = unsafe { (*error.as_ptr()).is_some() };
        let result = if has_failed { error.take().map_or(Ok(()), Err) } else { Ok(()) };
        Outcome { result, tag: tag.get(), len: len.get(), source: source.get() }
    }

    /// Gives it back to its pool.
    ///
    /// # Safety
    /// It is pooled, its operation is over or never began, and its worker's lock is held.
    #[inline(always)]
    pub unsafe fn recycle(self) {
        let Fields { next, id, home, .. } = self.get();
        id.set(id.get().wrapping_add(NEXT_USE));
        // SAFETY: a pool outlives its records.
        next.set(unsafe { &**home }.replace(Some(self)));
    }

    /// What notifies a record whose outcome nobody wants.
    pub(super) unsafe fn discard(self) {
        // SAFETY: it is pooled, and being notified.
        unsafe { (self.take_outcome(), self.recycle()) };
    }

    #[inline(always)]
    fn get(&self) -> &Fields {
        // SAFETY: the worker holds a record only until it is notified, and public callers vouch for theirs.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub(super) fn next(self) -> Option<Self> {
        self.get().next.get()
    }

    #[inline(always)]
    pub(super) fn set_notify(self, notify: unsafe fn(Self)) {
        self.get().notify.set(notify);
    }

    #[inline(always)]
    pub(crate) fn id(self) -> RequestId {
        RequestId { record: self, serial: self.get().id.get() }
    }

    #[inline(always)]
    pub(crate) fn stage(self) -> Stage {
        self.get().stage.get()
    }

    #[inline(always)]
    pub(super) fn set_stage(self, stage: Stage) {
        self.get().stage.set(stage);
    }

    #[inline(always)]
    pub(crate) fn transfer(self) -> Option<Key> {
        self.get().transfer.get()
    }

    pub(super) fn set_transfer(self, transfer: Option<Key>) {
        self.get().transfer.set(transfer);
    }

    /// Makes it a receive that waits for a message, through `endpoint` if it names its sender.
    #[inline(always)]
    pub(crate) fn post(self, wanted: Selector, endpoint: Option<u32>, room: Run) {
        let fields = self.get();
        fields.tag.set(wanted.tag);
        fields.mask.set(wanted.mask);
        fields.source.set(wanted.source.map_or(0, NonZeroU64::get));
        endpoint.into_iter().for_each(|endpoint| fields.endpoint.set(endpoint));
        fields.room.set(room);
        fields.len.set(Stamp::now().to_bits() as usize);
        fields.stage.set(Stage::Posted);
    }

    pub(crate) fn posted_at(self) -> Stamp {
        Stamp::from_bits(self.get().len.get() as u32)
    }

    #[inline(always)]
    pub(crate) fn selector(self) -> Selector {
        let Fields { tag, mask, source, .. } = self.get();
        Selector { tag: tag.get(), mask: mask.get(), source: NonZeroU64::new(source.get()) }
    }

    pub(crate) fn endpoint(self) -> u32 {
        self.get().endpoint.get()
    }

    pub(crate) fn room(self) -> Run {
        self.get().room.get()
    }

    pub(crate) fn slot(self) -> Option<u32> {
        self.get().slot.get()
    }

    pub(crate) fn set_slot(self, slot: Option<u32>) {
        self.get().slot.set(slot);
    }

    /// The buffer of a matched receive, unless a message of `len` bytes needs a transfer.
    #[inline(always)]
    pub(crate) fn room_for(self, len: usize) -> Option<Run> {
        let Fields { transfer, room, .. } = self.get();
        (transfer.get().is_none() && len <= room.get().len()).then(|| room.get().take(len))
    }

    /// Ends a matched receive whose buffer has been given the whole message.
    #[inline(always)]
    pub(crate) fn set_filled(self, tag: u64, source: u64, len: usize) {
        let fields = self.get();
        fields.tag.set(tag);
        fields.source.set(source);
        fields.len.set(len);
        fields.stage.set(Stage::Filled);
    }

    pub(super) fn set_outcome(self, Outcome { result, tag, len, source }: Outcome) {
        let fields = self.get();
        fields.error.set(result.err());
        fields.tag.set(tag);
        fields.len.set(len);
        fields.source.set(source);
        fields.transfer.set(None);
        fields.stage.set(Stage::Over);
    }

    /// Hands a record that has its outcome to whoever asked for it. The engine is not borrowed.
    #[inline(always)]
    pub(crate) fn notify(self) {
        // SAFETY: whoever made its completion vouched for this call, which is made once.
        unsafe { self.get().notify.get()(self) }
    }
}

/// Records in order, linked through themselves.
#[derive(Default)]
pub struct Queue {
    first: Option<Record>,
    /// It means nothing while the queue is empty.
    last: Option<Record>,
}

impl Queue {
    #[inline(always)]
    pub fn first(&self) -> Option<Record> {
        self.first
    }

    #[inline(always)]
    pub fn last(&self) -> Option<Record> {
        // SAFETY: it is set along with the first.
        self.first.map(|_| unsafe { self.last.unwrap_unchecked() })
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record) {
        record.get().next.set(None);
        match self.last() {
            Some(last) => last.get().next.set(Some(record)),
            None => self.first = Some(record),
        }
        self.last = Some(record);
    }

    pub fn push_front(&mut self, record: Record) {
        self.last = self.last().or(Some(record));
        record.get().next.set(self.first.replace(record));
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Record> {
        self.first.inspect(|first| self.first = first.next())
    }

    pub fn iter(&self) -> impl Iterator<Item = Record> {
        std::iter::successors(self.first, |record| record.next())
    }
}
