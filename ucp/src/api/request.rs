//! An operation that is under way and owns its buffer.
//!
//! The handle holds the buffer, and the completion writes to a [`Slot`]. A handle that is dropped early
//! leaves the buffer in the slot, and the completion frees both. One that is forgotten leaks both.

use std::cell::Cell;
use std::fmt;
use std::ptr::{self, NonNull};
use std::task::Waker;
use std::time::Instant;

use maybe_dangling::MaybeDangling;
use ucs::{Error, Result};

use super::operation::{Action, Report};
use crate::Worker;
use crate::raw::{Completion, Data, Entered, Outcome, RequestId, Started};

/// Where an outcome is left. It is touched only under its worker's lock while the operation lasts.
#[derive(Default)]
pub struct Slot {
    outcome: Cell<Option<Outcome>>,
    waker: Cell<Option<Waker>>,
    /// What an atomic fetched, with its low byte first.
    pub word: Cell<u64>,
    orphan: Cell<Option<Orphan>>,
}

/// What a dropped handle leaves behind: its buffer, and the allocation of the slot itself.
struct Orphan {
    _buffer: Box<dyn Send>,
    _slot: HeapSlot,
}

impl Slot {
    #[inline(always)]
    pub fn completion(&self) -> Completion {
        // SAFETY: only `Action::start` asks for it, whose caller keeps the slot until it has run.
        unsafe { Completion::new(Self::notify, ptr::from_ref(self).cast_mut().cast()) }
    }

    unsafe fn notify(slot: *mut (), outcome: Outcome) {
        // SAFETY: a slot lives until its completion has run, which is under the lock.
        let slot = unsafe { &*slot.cast::<Self>() };
        slot.outcome.set(Some(outcome));
        // Either of these may free the slot.
        let (waker, orphan) = (slot.waker.take(), slot.orphan.take());
        if let Some(orphan) = orphan {
            // This may be any thread, and dropping a GPU buffer binds it to that buffer's context.
            #[cfg(feature = "any-cuda")]
            let _context = super::gpu::KeepContext::if_needed();
            drop(orphan);
        }
        waker.into_iter().for_each(Waker::wake);
    }

    /// Takes the outcome, or else leaves `waker` to be used when there is one.
    #[inline]
    pub fn poll(&self, _: &Entered, waker: Option<&Waker>) -> Option<Outcome> {
        let outcome = self.outcome.take();
        if let (None, Some(waker)) = (&outcome, waker) {
            let kept = self.waker.take().filter(|kept| kept.will_wake(waker));
            self.waker.set(Some(kept.unwrap_or_else(|| waker.clone())));
        }
        outcome
    }

    #[inline(always)]
    pub fn report<T: Report>(&self, outcome: Outcome) -> Result<T> {
        let report = T::new(&outcome, u64::from_le(self.word.get()));
        outcome.result.map(|()| report)
    }
}

/// A boxed slot. It is no `Box`, as that would claim to be the only pointer to it.
pub struct HeapSlot(NonNull<Slot>);

// SAFETY: what a slot holds is `Send`, and the worker's lock orders its uses.
unsafe impl Send for HeapSlot {}
// SAFETY: as above.
unsafe impl Sync for HeapSlot {}

impl Default for HeapSlot {
    fn default() -> Self {
        Self(Box::leak(Box::<Slot>::default()).into())
    }
}

impl HeapSlot {
    #[inline(always)]
    fn get(&self) -> &Slot {
        // SAFETY: it is freed only when `self` is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for HeapSlot {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and no completion is left that points to it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A started operation, which hands its buffer back with the result: see [`Report::With`]. With the
/// `tokio` feature it is a future.
///
/// Dropping it cancels a receive or a read, and lets any other operation go on unobserved. Either way
/// the buffer is freed once nothing uses it. A receive that has already met its message loses that
/// message, so in `select!` await it by `&mut`, or use [`Worker::claim`].
#[must_use = "only the request tells whether the operation succeeded"]
pub struct Request<B: Send + 'static = (), T = ()> {
    /// `None` once it has been handed back. Moving a bare `Box` would claim that nothing else points
    /// into it.
    buffer: Option<MaybeDangling<B>>,
    pending: Option<Pending>,
    result: Option<Result<T>>,
}

struct Pending {
    worker: Worker,
    id: RequestId,
    slot: HeapSlot,
    cancel_on_drop: bool,
}

impl<B: Send + 'static, T: Report> Request<B, T> {
    #[inline(always)]
    pub(super) fn over(buffer: MaybeDangling<B>, result: Result<T>) -> Self {
        Self { buffer: Some(buffer), pending: None, result: Some(result) }
    }

    /// # Safety
    /// `data` stays valid until the operation is over or `buffer` is dropped.
    #[inline(always)]
    pub(super) unsafe fn start(
        worker: &Worker,
        action: Action,
        data: Data,
        buffer: MaybeDangling<B>,
        cancel_on_drop: bool,
        deadline: Option<Instant>,
    ) -> Self {
        let entered = worker.enter();
        // A slot is kept ready, so that only an operation which turns out to be pending allocates.
        let spare = &worker.waiters(&entered).spare;
        let slot = spare.take().unwrap_or_default();
        // SAFETY: from here on the buffer and the slot are kept until the operation is over.
        match unsafe { action.start(&entered, data, slot.get()) } {
            Started::Done(outcome) => {
                let result = slot.get().report(outcome);
                spare.set(Some(slot));
                Self::over(buffer, result)
            }
            Started::Pending(id) => {
                spare.set(Some(HeapSlot::default()));
                deadline.into_iter().for_each(|deadline| entered.set_deadline(id, deadline));
                let pending = Pending { worker: worker.clone(), id, slot, cancel_on_drop };
                Self { buffer: Some(buffer), pending: Some(pending), result: None }
            }
        }
    }

    /// Takes in the outcome, if `wait` finds that there is one, and returns whether it is over.
    pub(crate) fn settle(&mut self, wait: impl FnOnce(&Worker, &Slot) -> Option<Outcome>) -> bool {
        if let Some(Pending { worker, slot, .. }) = &self.pending {
            let Some(outcome) = wait(worker, slot.get()) else { return false };
            self.result = Some(slot.get().report(outcome));
            self.pending = None;
        }
        true
    }

    /// Hands back the result and the buffer of a request that has settled.
    #[inline(always)]
    pub(crate) fn finish(&mut self) -> Result<T::With<B>, Failed<B>> {
        let buffer = self.buffer.take().map(MaybeDangling::into_inner);
        match self.result.take().zip(buffer).expect("a request has only one result") {
            (Ok(report), buffer) => Ok(report.with(buffer)),
            (Err(error), buffer) => Err(Failed { error, buffer }),
        }
    }

    /// Makes some progress, and returns whether the operation is over.
    pub fn is_done(&mut self) -> bool {
        self.settle(|worker, slot| {
            worker.progress();
            slot.poll(&worker.enter(), None)
        })
    }

    /// Blocks the thread until the operation is over.
    #[inline]
    pub fn wait(mut self) -> Result<T::With<B>, Failed<B>> {
        self.settle(|worker, slot| Some(worker.block(|entered, waker| slot.poll(entered, waker))));
        self.finish()
    }

    /// Tries to call the operation off. The result tells whether that won: if it is
    /// [`Cancelled`](crate::ErrorKind::Cancelled), no data has moved and none will.
    ///
    /// It wins against a receive or a tagged send that has not been matched, a read that has no bytes
    /// yet, and anything that has not begun to leave.
    pub fn cancel(&self) {
        if let Some(Pending { worker, id, .. }) = &self.pending {
            worker.enter().cancel(*id);
        }
    }
}

impl<B: Send + 'static, T> Drop for Request<B, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(pending) = self.pending.take() {
            pending.abandon(Box::new(self.buffer.take()));
        }
    }
}

impl Pending {
    fn abandon(self, buffer: Box<dyn Send>) {
        let entered = self.worker.enter();
        if self.slot.get().poll(&entered, None).is_none() {
            // SAFETY: the orphan keeps the slot until the completion takes it out.
            let slot = unsafe { self.slot.0.as_ref() };
            slot.orphan.set(Some(Orphan { _buffer: buffer, _slot: self.slot }));
            // This comes last, as inside a packer it panics, and the buffer must be safe by then.
            if self.cancel_on_drop {
                entered.cancel(self.id);
            }
        }
    }
}

impl<B: Send + 'static, T> Unpin for Request<B, T> {}

impl<B: Send + 'static, T> fmt::Debug for Request<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("pending", &self.pending.is_some()).finish_non_exhaustive()
    }
}

/// An error, with the buffer that the failed call was given. `?` turns it into an [`Error`].
pub struct Failed<B> {
    /// The cause.
    pub error: Error,
    /// The buffer, which nothing uses any more.
    pub buffer: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> From<Failed<B>> for std::io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}
