//! A worker's records, and how an operation that turns out to be pending comes by one.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use ucs::{Result, error};

use super::record::{NEXT_USE, Outcome, Record, RequestId, SUPPLIED};

/// How many records are made at a time. Each starts on a cache line.
const CHUNK: usize = 64;
const ALIGNMENT: usize = 64;

/// Whom to tell when a pending operation ends.
///
/// Operations take a closure that makes one, and call it only if they turn out to be pending. That closure
/// must not enter the worker's methods, but for [`records`](crate::raw::Entered::records). It gives `None` if
/// nobody wants the outcome.
#[derive(Clone, Copy)]
pub struct Completion(Told);

type Callback = (unsafe fn(*mut (), Outcome), *mut ());

#[derive(Clone, Copy)]
enum Told {
    Callback(Callback),
    Record(Record),
}

// SAFETY: whoever makes a completion accepts that any thread which progresses the worker runs it.
unsafe impl Send for Completion {}

impl Completion {
    /// Has `notify` called with `data` and the outcome.
    ///
    /// # Safety
    /// That call is sound, on any thread, once for each operation that the completion is given to.
    #[inline(always)]
    pub unsafe fn new(notify: unsafe fn(*mut (), Outcome), data: *mut ()) -> Self {
        Self(Told::Callback((notify, data)))
    }

    /// Has the outcome left in `record`, and `notify` called with that. From then on it is the caller's again.
    ///
    /// # Safety
    /// The record is this worker's or was [supplied](Record::supply), and serves no other operation. The call
    /// is sound on any thread.
    #[inline(always)]
    pub unsafe fn in_record(record: Record, notify: unsafe fn(Record)) -> Self {
        record.set_notify(notify);
        Self(Told::Record(record))
    }

    /// Makes the call now.
    ///
    /// # Safety
    /// This stands for one operation that the completion was given to.
    #[inline(always)]
    pub unsafe fn run(self, outcome: Outcome) {
        match self.0 {
            // SAFETY: whoever made the completion vouched for the call.
            Told::Callback((notify, data)) => unsafe { notify(data, outcome) },
            Told::Record(record) => {
                record.set_outcome(outcome);
                record.notify();
            }
        }
    }
}

/// # Safety
/// The record is pooled, and its area holds a [`Callback`].
unsafe fn call(record: Record) {
    // SAFETY: passed on to the caller.
    unsafe {
        let ((notify, data), outcome) = (record.area::<Callback>().read(), record.take_outcome());
        record.recycle();
        notify(data, outcome);
    }
}

/// Is called with the room behind a record.
pub type RoomHook = unsafe extern "C" fn(*mut c_void);

/// The room that a C caller wants behind each record, which is set up once and then left alone.
#[derive(Clone, Copy)]
pub struct Room {
    stride: usize,
    init: Option<RoomHook>,
    cleanup: Option<RoomHook>,
}

impl Room {
    const NONE: Self =
        Self { stride: Record::SIZE.next_multiple_of(ALIGNMENT), init: None, cleanup: None };

    /// `len` bytes, with what sets them up and what ends them.
    ///
    /// # Safety
    /// The hooks may be called with such room, on any thread.
    pub unsafe fn new(
        len: usize,
        init: Option<RoomHook>,
        cleanup: Option<RoomHook>,
    ) -> Result<Self> {
        const LARGEST: usize = 1 << 20;
        if len > LARGEST {
            return Err(error!(InvalidInput, "request_size is {len}; the most is {LARGEST}"));
        }
        Ok(Self { stride: (Record::SIZE + len).next_multiple_of(ALIGNMENT), init, cleanup })
    }

    fn layout(self) -> Layout {
        Layout::from_size_align(self.stride * CHUNK, ALIGNMENT).expect("the size is bounded")
    }

    fn record(self, chunk: NonNull<u8>, index: usize) -> Record {
        // SAFETY: the chunk has room for so many.
        unsafe { Record::before(chunk.as_ptr().add(index * self.stride + Record::SIZE)) }
    }

    fn run(self, hook: Option<RoomHook>, chunk: NonNull<u8>) {
        for (hook, index) in hook.into_iter().cycle().zip(0..CHUNK) {
            // SAFETY: the hook takes the room behind a record.
            unsafe { hook(self.record(chunk, index).end().cast()) };
        }
    }
}

/// The pool of a worker that this thread has entered.
#[derive(Clone, Copy)]
pub struct Records<'a>(&'a Pool, PhantomData<*const ()>);

impl<'a> Records<'a> {
    #[inline(always)]
    pub(crate) fn new(pool: &'a Pool) -> Self {
        Self(pool, PhantomData)
    }

    /// A record, for [`Completion::in_record`].
    #[inline(always)]
    pub fn take(self) -> Record {
        self.0.take()
    }
}

/// It never moves once it has records, and never shrinks: MPICH keeps pointers to requests that it has released.
pub struct Pool {
    free: Cell<Option<Record>>,
    room: Cell<Room>,
    chunks: RefCell<Vec<NonNull<u8>>>,
}

// SAFETY: it is used only under its worker's lock.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pool {}

impl Pool {
    pub fn new() -> std::sync::Arc<Self> {
        Self { free: Cell::new(None), room: Cell::new(Room::NONE), chunks: RefCell::default() }
            .into()
    }

    pub fn shape(&self, room: Room) {
        assert!(self.chunks.borrow().is_empty(), "records are shaped before the first is made");
        self.room.set(room);
    }

    #[inline(always)]
    pub fn take(&self) -> Record {
        let record = self.free.get().unwrap_or_else(|| self.grow());
        self.free.set(record.next());
        record
    }

    /// The record through which `completion` is told.
    #[inline(always)]
    pub fn record_for(&self, completion: Option<Completion>) -> Record {
        let told = match completion {
            Some(Completion(Told::Record(record))) => return record,
            Some(Completion(Told::Callback(told))) => Some(told),
            None => None,
        };
        let record = self.take();
        // SAFETY: the area is ours, as nobody else has asked for the record.
        told.into_iter().for_each(|told| unsafe { record.area::<Callback>().write(told) });
        record.set_notify(if told.is_some() { call } else { Record::discard });
        record
    }

    /// The record that `id` names, unless that has been recycled.
    pub fn find(&self, id: RequestId) -> Option<Record> {
        if id.serial == SUPPLIED {
            return Some(id.record());
        }
        let place = id.serial as u32 as usize - 1;
        let chunk = *self.chunks.borrow().get(place / CHUNK)?;
        Some(self.room.get().record(chunk, place % CHUNK)).filter(|record| record.id() == id)
    }

    #[cold]
    fn grow(&self) -> Record {
        let (room, first) = (self.room.get(), self.chunks.borrow().len() * CHUNK);
        assert!(first + CHUNK < NEXT_USE as usize, "too many requests are open");
        // SAFETY: the layout is not empty.
        let chunk = NonNull::new(unsafe { alloc_zeroed(room.layout()) });
        let chunk = chunk.unwrap_or_else(|| handle_alloc_error(room.layout()));
        self.chunks.borrow_mut().push(chunk);
        room.run(room.init, chunk);
        for index in (0..CHUNK).rev() {
            let record = room.record(chunk, index);
            // SAFETY: the chunk has room for it, and lives as long as the pool.
            unsafe {
                record.initialise((first + index + 1) as u64, &self.free);
                record.recycle();
            }
        }
        room.record(chunk, 0)
    }

    /// Forgets its records, in a forked child in whose parent another thread may have been changing them.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn start_afresh(&self) {
        self.free.set(None);
        // SAFETY: nothing borrows the list, which is overwritten and so not dropped.
        unsafe { ptr::from_ref(&self.chunks).cast_mut().write(RefCell::default()) };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let room = self.room.get();
        for chunk in self.chunks.take() {
            room.run(room.cleanup, chunk);
            // SAFETY: the chunk was allocated with this layout.
            unsafe { dealloc(chunk.as_ptr(), room.layout()) };
        }
    }
}
