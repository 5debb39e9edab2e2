//! An operation that is under way and owns its buffer.
//!
//! The handle holds the buffer, and waits at a [`Slot`] in its record. A handle that is dropped early leaves the
//! buffer in the slot, and the completion frees both. One that is forgotten leaks both.

use std::cell::Cell;
use std::fmt;
use std::task::Waker;
use std::time::Instant;

use maybe_dangling::MaybeDangling;
use ucs::{Error, Result, Span};

use super::Unowned;
use super::operation::{RawCall, Report};
use crate::Worker;
use crate::raw::{Completion, Data, Entered, Outcome, Record, RequestId};

#[derive(Default)]
struct Area {
    is_over: Cell<bool>,
    waker: Cell<Option<Waker>>,
    /// What an atomic fetched, with its low byte first.
    word: Cell<u64>,
    /// The buffer of a handle that was dropped.
    orphan: Cell<Option<Box<dyn Send>>>,
}

/// An outcome, with the word that an atomic fetched.
pub struct Over(pub Outcome, pub u64);

impl Over {
    #[inline(always)]
    pub fn report<T: Report>(self) -> Result<T> {
        let report = T::new(&self.0, self.1);
        self.0.result.map(|()| report)
    }
}

/// The record of an operation of this interface. It is used only under its worker's lock, and not after it has
/// given its outcome.
pub struct Slot(Record);

impl Slot {
    #[inline(always)]
    pub fn new(entered: &Entered) -> Self {
        let record = entered.records().take();
        // SAFETY: the area is ours.
        unsafe { record.area::<Area>().write(Area::default()) };
        Self(record)
    }

    /// That of a request which was given its [completion](Slot::completion).
    #[inline(always)]
    pub fn of(id: RequestId) -> Self {
        Self(id.record())
    }

    #[inline(always)]
    fn area(&self) -> &Area {
        // SAFETY: `new` has set it up, and the record has not been recycled.
        unsafe { &*self.0.area() }
    }

    /// Where an atomic leaves the old value.
    pub fn word(&self) -> Span {
        Span::new(self.area().word.as_ptr(), size_of::<u64>())
    }

    #[inline(always)]
    pub fn completion(&self) -> Option<Completion> {
        // SAFETY: the record is this worker's, and serves the one operation that asks for this.
        Some(unsafe { Completion::in_record(self.0, |record| Self(record).notify()) })
    }

    fn notify(self) {
        let Area { is_over, waker, orphan, .. } = self.area();
        is_over.set(true);
        let (waker, orphan) = (waker.take(), orphan.take());
        if let Some(orphan) = orphan {
            self.end();
            Unowned::release(orphan);
        }
        waker.into_iter().for_each(Waker::wake);
    }

    /// Gives the record back, when its operation is over or has not needed it.
    #[inline(always)]
    pub fn end(&self) -> Over {
        // SAFETY: nothing else has the record, and its area holds nothing that needs dropping.
        unsafe {
            let over = Over(self.0.take_outcome(), u64::from_le(self.area().word.get()));
            self.0.recycle();
            over
        }
    }

    /// Takes the outcome, or else leaves `waker` to be used when there is one.
    #[inline]
    pub fn poll(&self, _: &Entered, waker: Option<&Waker>) -> Option<Over> {
        if self.area().is_over.get() {
            return Some(self.end());
        }
        if let Some(waker) = waker {
            let kept = self.area().waker.take().filter(|kept| kept.will_wake(waker));
            self.area().waker.set(Some(kept.unwrap_or_else(|| waker.clone())));
        }
        None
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
        action: RawCall,
        data: Data,
        buffer: MaybeDangling<B>,
        cancel_on_drop: bool,
        deadline: Option<Instant>,
    ) -> Self {
        let entered = worker.enter();
        // SAFETY: from here on the buffer is kept until the operation is over.
        match unsafe { action.start(&entered, data) } {
            Ok(over) => Self::over(buffer, over.report()),
            Err(id) => {
                deadline.into_iter().for_each(|deadline| entered.set_deadline(id, deadline));
                let pending = Pending { worker: worker.clone(), id, cancel_on_drop };
                Self { buffer: Some(buffer), pending: Some(pending), result: None }
            }
        }
    }

    /// Takes in the outcome, if `wait` finds that there is one, and returns whether it is over.
    pub(crate) fn settle(&mut self, wait: impl FnOnce(&Worker, &Slot) -> Option<Over>) -> bool {
        if let Some(Pending { worker, id, .. }) = &self.pending {
            let slot = Slot::of(*id);
            let over = match worker.context().resources().check_fork() {
                Ok(()) => wait(worker, &slot),
                // If another thread was inside the worker at the fork, nothing will complete the record.
                Err(error) => slot.poll(&worker.enter(), None).or(Some(Over(Err(error).into(), 0))),
            };
            let Some(over) = over else { return false };
            (self.result, self.pending) = (Some(over.report()), None);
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

    /// Takes the request out of `place` if it is over, for its result. Else `waker` is used when it is.
    pub(super) fn take_result(
        place: &mut Option<Self>,
        entered: &Entered,
        waker: Option<&Waker>,
    ) -> Option<Result<()>> {
        let mut request = place.take_if(|it| it.settle(|_, slot| slot.poll(entered, waker)))?;
        Some(request.finish().map(drop).map_err(Into::into))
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
    /// [`Cancelled`](crate::ErrorKind::Cancelled), its buffer is used no more.
    ///
    /// It wins against a receive or a tagged send that has not been matched, a read that has no bytes
    /// yet, and anything that has not begun to leave. A put or a get of over 8 KiB that has begun is stopped where it
    /// is, unless it travels with others. So some of it may be done, a put's by the next flush.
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
        let slot = Slot::of(self.id);
        if slot.poll(&entered, None).is_none() {
            slot.area().orphan.set(Some(buffer));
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
