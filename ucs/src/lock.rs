//! A re-entrant lock that costs its usual holder no locked instruction.
//!
//! The lock is biased towards one thread, which enters by writing its own *seat* and checking that
//! the bias still points there. Any other thread takes a mutex, removes the bias, has the kernel run
//! a barrier on every thread of the process (`membarrier`), and waits for that seat to empty. A
//! thread earns the bias by taking the mutex many times in a row, so threads that really share the
//! lock just use the mutex. Where the kernel lacks `membarrier` nobody earns it.

use std::marker::PhantomData;
use std::ptr;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

#[cfg(loom)]
use loom::{
    sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize},
    sync::{Mutex, MutexGuard},
    thread::yield_now,
};
#[cfg(loom)]
use model::{barrier_everywhere, barrier_here, has_barrier_everywhere, thread_token};
#[cfg(not(loom))]
use {
    crate::os::thread::{barrier_everywhere, barrier_here, has_barrier_everywhere, thread_token},
    std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize},
    std::sync::{Mutex, MutexGuard},
    std::thread::yield_now,
};

/// Turns in a row that earn the bias: together they cost more than one `membarrier`.
const STREAK: u32 = if cfg!(loom) { 1 } else { 256 };

/// One thread's place. Only that thread writes it, and it lives as long as the lock.
#[repr(align(128))]
struct Seat {
    thread: usize,
    depth: AtomicU32,
}

#[derive(Default)]
struct History {
    #[expect(clippy::vec_box, reason = "the bias points at a seat, so it must not move")]
    seats: Vec<Box<Seat>>,
    last: usize,
    streak: u32,
    visited: bool,
}

/// The lock. It guards no data itself: what it protects sits beside it in a cell.
pub struct BiasedLock {
    bias: AtomicPtr<Seat>,
    /// The seat that last lost the bias, so that its thread can enter again until it has left.
    leaving: AtomicPtr<Seat>,
    /// The thread that holds the mutex, so that it can enter again.
    holder: AtomicUsize,
    /// How many threads wait for the mutex; a visitor gives way to them.
    waiting: AtomicU32,
    history: Mutex<History>,
}

/// Proof that this thread holds the lock. Guards are dropped in the reverse of their order.
pub struct Guard<'a> {
    held: Held<'a>,
    _same_thread: PhantomData<*const ()>,
}

enum Held<'a> {
    Seat(&'a Seat),
    Mutex { lock: &'a BiasedLock, _history: MutexGuard<'a, History> },
    Again,
}

impl Default for BiasedLock {
    fn default() -> Self {
        Self {
            bias: AtomicPtr::new(ptr::null_mut()),
            leaving: AtomicPtr::new(ptr::null_mut()),
            holder: AtomicUsize::new(0),
            waiting: AtomicU32::new(0),
            history: Mutex::default(),
        }
    }
}

impl BiasedLock {
    /// Takes the lock. If it was [visited](Self::visit) since the last time, `returned` runs first.
    #[inline(always)]
    pub fn lock(&self, returned: impl FnOnce()) -> Guard<'_> {
        self.lock_biased().unwrap_or_else(|| {
            let (guard, visited) = self.lock_slowly();
            if visited {
                returned();
            }
            guard
        })
    }

    /// Takes the lock if this thread has the bias.
    #[inline(always)]
    pub fn lock_biased(&self) -> Option<Guard<'_>> {
        let bias = self.bias.load(Acquire);
        // SAFETY: a seat lives as long as the lock.
        let seat = unsafe { bias.as_ref() }.filter(|seat| seat.thread == thread_token())?;
        seat.depth.store(seat.depth.load(Relaxed) + 1, Release);
        let guard = Guard::new(Held::Seat(seat));
        barrier_here();
        (self.bias.load(Acquire) == bias).then_some(guard)
    }

    #[inline(never)]
    fn lock_slowly(&self) -> (Guard<'_>, bool) {
        let me = thread_token();
        if self.holder.load(Relaxed) == me || self.is_leaving_seat(me) {
            return (Guard::new(Held::Again), false);
        }
        let mut history = self.history.try_lock().unwrap_or_else(|_| {
            self.waiting.fetch_add(1, Relaxed);
            let history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
            self.waiting.fetch_sub(1, Relaxed);
            history
        });
        while !self.evict() {
            yield_now();
        }
        history.streak = if history.last == me { history.streak.saturating_add(1) } else { 1 };
        history.last = me;
        let visited = std::mem::take(&mut history.visited);
        if history.streak < STREAK || !has_barrier_everywhere() {
            return (self.hold(history), visited);
        }
        let index = history.seats.iter().position(|seat| seat.thread == me).unwrap_or_else(|| {
            history.seats.push(Box::new(Seat { thread: me, depth: AtomicU32::new(0) }));
            history.seats.len() - 1
        });
        let seat = ptr::from_ref(&*history.seats[index]);
        // SAFETY: a seat is boxed, and lives as long as the lock.
        let seat = unsafe { &*seat };
        seat.depth.store(1, Relaxed);
        self.bias.store(ptr::from_ref(seat).cast_mut(), Release);
        (Guard::new(Held::Seat(seat)), visited)
    }

    /// Takes the lock without disturbing who has earned the bias. It never waits: `None` means that
    /// a thread is inside or wants to be.
    pub fn visit(&self) -> Option<Guard<'_>> {
        // SAFETY: a seat lives as long as the lock.
        let biased = unsafe { self.bias.load(Acquire).as_ref() };
        let seated = biased.is_some_and(|seat| seat.depth.load(Relaxed) > 0);
        if seated || self.waiting.load(Relaxed) > 0 {
            return None;
        }
        let mut history = match self.history.try_lock() {
            Ok(history) => history,
            Err(std::sync::TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => return None,
        };
        history.visited = true;
        self.evict().then(|| self.hold(history))
    }

    /// Whether thread `me` is inside on a seat from which another thread is evicting it.
    fn is_leaving_seat(&self, me: usize) -> bool {
        // SAFETY: a seat lives as long as the lock.
        let seat = unsafe { self.leaving.load(Acquire).as_ref() };
        seat.is_some_and(|seat| seat.thread == me && seat.depth.load(Relaxed) > 0)
    }

    /// Takes the bias away, and returns whether its thread has left. The caller holds the mutex.
    fn evict(&self) -> bool {
        let bias = self.bias.load(Relaxed);
        if !bias.is_null() {
            self.leaving.store(bias, Release);
            self.bias.store(ptr::null_mut(), Release);
            barrier_everywhere();
        }
        // SAFETY: a seat lives as long as the lock.
        unsafe { self.leaving.load(Relaxed).as_ref() }
            .is_none_or(|seat| seat.depth.load(Acquire) == 0)
    }

    fn hold<'a>(&'a self, history: MutexGuard<'a, History>) -> Guard<'a> {
        self.holder.store(thread_token(), Relaxed);
        Guard::new(Held::Mutex { lock: self, _history: history })
    }
}

impl<'a> Guard<'a> {
    #[inline(always)]
    fn new(held: Held<'a>) -> Self {
        Self { held, _same_thread: PhantomData }
    }

    /// Whether this thread holds the lock through an earlier guard too.
    pub fn is_nested(&self) -> bool {
        match self.held {
            Held::Seat(seat) => seat.depth.load(Relaxed) > 1,
            Held::Mutex { .. } => false,
            Held::Again => true,
        }
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match &self.held {
            Held::Seat(seat) => seat.depth.store(seat.depth.load(Relaxed) - 1, Release),
            Held::Mutex { lock, .. } => lock.holder.store(0, Relaxed),
            Held::Again => {}
        }
    }
}

/// Under loom the two halves of the asymmetric barrier are the full fences they amount to.
#[cfg(loom)]
mod model {
    use loom::sync::atomic::{Ordering::SeqCst, fence};

    pub fn barrier_here() {
        fence(SeqCst);
    }

    pub use barrier_here as barrier_everywhere;

    pub fn has_barrier_everywhere() -> bool {
        true
    }

    pub fn thread_token() -> usize {
        static NEXT: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
        loom::thread_local!(static TOKEN: usize = NEXT.fetch_add(1, SeqCst));
        TOKEN.with(|token| *token)
    }
}

#[cfg(all(test, loom))]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::BiasedLock;

    /// Loom fails the model if two threads reach the cell with no order between them.
    fn race_the_owner(other: fn(&BiasedLock, &dyn Fn())) {
        loom::model(move || {
            let shared = Arc::new((BiasedLock::default(), UnsafeCell::new(0)));
            // SAFETY: the lock under test is held, and loom checks that it is enough.
            let bump = |cell: &UnsafeCell<u32>| cell.with_mut(|count| unsafe { *count += 1 });
            drop(shared.0.lock(|| {}));
            let theirs = shared.clone();
            let thread = loom::thread::spawn(move || other(&theirs.0, &|| bump(&theirs.1)));
            {
                let _outer = shared.0.lock(|| {});
                let _inner = shared.0.lock(|| {});
                bump(&shared.1);
            }
            thread.join().unwrap();
        });
    }

    #[test]
    fn loom_a_second_thread_never_overlaps_the_owner() {
        race_the_owner(|lock, work| {
            let _guard = lock.lock(|| {});
            work();
        });
    }

    #[test]
    fn loom_a_visitor_never_overlaps_the_owner() {
        race_the_owner(|lock, work| {
            if let Some(_guard) = lock.visit() {
                work();
            }
        });
    }
}
