//! Waiting for the copies and fills that the application takes to be finished.
//!
//! `cudaMemset`, and `cudaMemcpy` from pageable or device memory, return while their work is still on
//! the default stream. A flag makes them wait. It is set on a context [at start-up](crate::prepare_current_context)
//! or at its first idle moment after UCR meets it, and on each allocation at its first use, for calls made under
//! other contexts. Only while both are missing does a transfer follow the default stream.

use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use rustc_hash::FxHashSet;
use ucs::{Result, Span, lock};
use uct::Pending;

use super::copier::Copier;
use crate::deferred;
use crate::driver::binding;
use crate::driver::pointer::{self, Allocator, Place};
use crate::stream_order::default_stream::{PATIENCE, Progress};
use crate::stream_order::retained::place_of;
use crate::stream_order::signal::Signal;
use crate::stream_order::word::Word;

/// Freed allocations leave their ids behind, so the set starts afresh at this size.
const MOST_SETTLED: usize = 1 << 16;

/// The ids of the allocations that have the flag, and no work left from before they had it.
static SETTLED: LazyLock<Mutex<FxHashSet<u64>>> = LazyLock::new(Mutex::default);

struct Settling {
    signal: Signal,
    followed: Vec<(Arc<Copier>, Arc<Word>)>,
    /// The id that is settled for good once the wait is over.
    lasting: Option<u64>,
}

/// The longest that starting a transfer is put off for the blocking calls that can be made at once.
const LONGEST_DELAY: Duration = Duration::from_millis(20);

/// The wait that `span` needs, if any. The application's thread calls this for each transfer.
pub fn settle(span: Span) -> Result<Option<Box<dyn Pending>>> {
    if deferred::any_jobs() {
        Copier::all().iter().for_each(|copier| copier.deferred.attend(LONGEST_DELAY));
    }
    if lock(&SETTLED).contains(&pointer::id_at(span.address)) {
        return Ok(None);
    }
    let place = place_of(span)?;
    let owner = Copier::of(&place)?;
    // The work is on the default stream of the context under which it was asked for.
    let other = binding::current().filter(|current| !owner.context.is(*current));
    // SAFETY: the context is live.
    let other = other.map(|other| unsafe { Copier::find(other) }).transpose()?;
    let mut followed = Vec::new();
    // Virtual memory cannot have the flag.
    let is_flagged = place.allocator != Allocator::Virtual
        && owner.context.bind().and_then(|_bound| pointer::make_synchronous(place.base)).is_ok();
    let mut lasting = is_flagged.then_some(place.id);
    for copier in [owner].into_iter().chain(other) {
        let bound = copier.context.bind()?;
        // This answer stands if the calls that follow keep the driver from giving another.
        copier.check_synchronous(&bound);
        copier.prepare();
        copier.deferred.attend(LONGEST_DELAY);
        if copier.check_synchronous(&bound) {
            continue;
        }
        match copier.default_stream.follow(&copier.words, &bound)? {
            Progress::Idle => {}
            Progress::Busy(word) => followed.push((copier.clone(), word)),
            Progress::Unknown => lasting = None,
        }
    }
    let signal = Signal::new(followed.iter().map(|(_, word)| word.clone()).collect());
    let mut settling = Settling { signal, followed, lasting };
    match settling.poll() {
        Poll::Ready(outcome) => outcome.map(|()| None),
        Poll::Pending => Ok(Some(Box::new(settling))),
    }
}

/// The allocation that `span` starts in, if it never needs a wait again.
pub fn settled_around(span: Span) -> Option<Span> {
    let place = Place::at(span.address as u64).filter(|it| lock(&SETTLED).contains(&it.id))?;
    Some(place.span())
}

impl Pending for Settling {
    fn poll(&mut self) -> Poll<Result<()>> {
        let polled = self.signal.poll();
        let mut awaited = self.followed.iter().filter(|(_, word)| !word.is_reached()).peekable();
        if awaited.peek().is_some() && awaited.all(|(it, _)| it.default_stream.stands_still()) {
            ucs::log!(
                Warn,
                "a transfer goes ahead of CUDA's default stream, which has stood still for {PATIENCE:?}: \
                 it misses any cudaMemcpy or cudaMemset that is still queued there"
            );
            return Poll::Ready(Ok(()));
        }
        ready!(polled)?;
        let mut settled = lock(&SETTLED);
        if settled.len() >= MOST_SETTLED {
            settled.clear();
        }
        settled.extend(self.lasting);
        Poll::Ready(Ok(()))
    }

    fn wake(&mut self, waker: &Waker) -> bool {
        self.signal.wake(waker)
    }
}
