//! A re-entrant lock that costs its usual holder no locked instruction.
//!
//! The lock is biased towards one thread, which enters by writing its own *seat* and checking that
//! the bias still points there. Any other thread takes a mutex, removes the bias, has the kernel run
//! a barrier on every thread of the process (`membarrier`), and waits for that seat to empty. A
//! thread earns the bias by taking the mutex many times in a row, so threads that really share the
//! lock just use the mutex. Where the kernel lacks `membarrier`, or under ThreadSanitizer, nobody earns it.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError, TryLockError};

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

use crate::os::sanitizer;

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
    /// The first thread that has insisted on the lock, and not only tried or visited it.
    first: Option<usize>,
    last: usize,
    streak: u32,
    visited: bool,
}

/// The lock. It guards no data itself: what it protects sits beside it in a cell.
pub struct BiasedLock {
    /// The seat of the thread that has the bias, or else `vacant`, which is no thread's.
    bias: AtomicPtr<Seat>,
    vacant: Arc<Seat>,
    /// The seat that last lost the bias, so that its thread can enter again until it has left.
    leaving: AtomicPtr<Seat>,
    /// The thread that holds the mutex, so that it can enter again.
    holder: AtomicUsize,
    /// How many guards that thread has, and its hold on the mutex, which the last of them gives up.
    depth: AtomicU32,
    hold: UnsafeCell<Option<ManuallyDrop<MutexGuard<'static, History>>>>,
    inherited: AtomicBool,
    shared: AtomicBool,
    /// How many threads wait for the mutex; a visitor gives way to them.
    waiting: AtomicU32,
    history: Mutex<History>,
}

// SAFETY: only the thread that holds the mutex touches `hold`.
unsafe impl Sync for BiasedLock {}
// SAFETY: the lock can move only while it has no guard, or a forgotten one, whose hold is never used.
unsafe impl Send for BiasedLock {}

/// Proof that this thread holds the lock, which it does until its last guard is dropped.
pub struct Guard<'a> {
    /// Counts the thread's guards.
    depth: &'a AtomicU32,
    /// The lock, if it is held by its mutex and not by a seat.
    by_mutex: Option<&'a BiasedLock>,
    _same_thread: PhantomData<*const ()>,
}

impl Default for BiasedLock {
    fn default() -> Self {
        let vacant = Arc::new(Seat { thread: 0, depth: AtomicU32::new(0) });
        Self {
            bias: AtomicPtr::new(Arc::as_ptr(&vacant).cast_mut()),
            vacant,
            leaving: AtomicPtr::new(ptr::null_mut()),
            holder: AtomicUsize::new(0),
            depth: AtomicU32::new(0),
            hold: UnsafeCell::new(None),
            inherited: AtomicBool::new(false),
            shared: AtomicBool::new(false),
            waiting: AtomicU32::new(0),
            history: Mutex::default(),
        }
    }
}

impl BiasedLock {
    /// Takes the lock. If it was [visited](Self::visit) since the last time, `returned` runs first.
    #[inline(always)]
    pub fn lock(&self, returned: impl FnOnce()) -> Guard<'_> {
        self.lock_biased()
            .or_else(|| self.lock_slowly(true, returned))
            .expect("a thread that waits gets the lock")
    }

    /// As [`BiasedLock::lock`], unless another thread is inside. That thread loses the bias, so a
    /// later try has a fair chance.
    pub fn try_lock(&self, returned: impl FnOnce()) -> Option<Guard<'_>> {
        self.lock_biased().or_else(|| self.lock_slowly(false, returned))
    }

    /// Takes the lock if this thread has the bias.
    #[inline(always)]
    pub fn lock_biased(&self) -> Option<Guard<'_>> {
        let bias = self.bias.load(Acquire);
        // SAFETY: a seat lives as long as the lock.
        let seat = Some(unsafe { &*bias }).filter(|seat| seat.thread == thread_token())?;
        let guard = Guard::enter(&seat.depth, None);
        barrier_here();
        (self.bias.load(Acquire) == bias).then_some(guard)
    }

    #[inline(never)]
    fn lock_slowly(&self, waits: bool, returned: impl FnOnce()) -> Option<Guard<'_>> {
        let (guard, visited) = self.acquire(waits)?;
        if visited {
            returned();
        }
        Some(guard)
    }

    /// The guard, and whether the lock was visited.
    fn acquire(&self, waits: bool) -> Option<(Guard<'_>, bool)> {
        let (me, inherited) = (thread_token(), self.is_inherited());
        if self.holder.load(Relaxed) == me {
            return Some((Guard::enter(&self.depth, Some(self)), inherited));
        }
        if let Some(seat) = self.leaving_seat(me) {
            return Some((Guard::enter(&seat.depth, None), false));
        }
        let mut history = match self.try_history() {
            Some(history) => history,
            None if waits => {
                self.waiting.fetch_add(1, Relaxed);
                let history = self.history.lock().unwrap_or_else(PoisonError::into_inner);
                self.waiting.fetch_sub(1, Relaxed);
                history
            }
            None => return None,
        };
        history.streak = if history.last == me { history.streak.saturating_add(1) } else { 1 };
        history.last = me;
        if waits && *history.first.get_or_insert(me) != me && !self.is_shared() {
            self.shared.store(true, Relaxed);
        }
        while !self.evict() {
            waits.then(yield_now)?;
        }
        let visited = std::mem::take(&mut history.visited) || inherited;
        if history.streak < STREAK
            || inherited
            || !has_barrier_everywhere()
            || sanitizer::is_present()
        {
            return Some((self.hold(history), visited));
        }
        let index = history.seats.iter().position(|seat| seat.thread == me).unwrap_or_else(|| {
            history.seats.push(Box::new(Seat { thread: me, depth: AtomicU32::new(0) }));
            history.seats.len() - 1
        });
        let seat = ptr::from_ref(&*history.seats[index]);
        // SAFETY: a seat is boxed, and lives as long as the lock.
        let seat = unsafe { &*seat };
        let guard = Guard::enter(&seat.depth, None);
        self.bias.store(ptr::from_ref(seat).cast_mut(), Release);
        Some((guard, visited))
    }

    /// Takes the lock without disturbing who has earned the bias. It never waits: `None` means that
    /// a thread is inside or wants to be.
    pub fn visit(&self) -> Option<Guard<'_>> {
        // SAFETY: a seat lives as long as the lock.
        let seated = unsafe { &*self.bias.load(Acquire) }.depth.load(Relaxed) > 0;
        if seated || self.waiting.load(Relaxed) > 0 {
            return None;
        }
        let mut history = self.try_history()?;
        history.visited = true;
        self.evict().then(|| self.hold(history))
    }

    /// Takes the mutex if it is free. A panic under it has left the history whole.
    fn try_history(&self) -> Option<MutexGuard<'_, History>> {
        match self.history.try_lock() {
            Ok(history) => Some(history),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// The seat on which thread `me` is inside, if another thread is evicting it.
    fn leaving_seat(&self, me: usize) -> Option<&Seat> {
        // SAFETY: a seat lives as long as the lock.
        let seat = unsafe { self.leaving.load(Acquire).as_ref() };
        seat.filter(|seat| seat.thread == me && seat.depth.load(Relaxed) > 0)
    }

    /// Takes the bias away, and returns whether its thread has left. The caller holds the mutex.
    fn evict(&self) -> bool {
        let (bias, vacant) = (self.bias.load(Relaxed), Arc::as_ptr(&self.vacant).cast_mut());
        if bias != vacant {
            self.leaving.store(bias, Release);
            self.bias.store(vacant, Release);
            barrier_everywhere();
        }
        // SAFETY: a seat lives as long as the lock.
        unsafe { self.leaving.load(Relaxed).as_ref() }
            .is_none_or(|seat| seat.depth.load(Acquire) == 0)
    }

    fn hold<'a>(&'a self, history: MutexGuard<'a, History>) -> Guard<'a> {
        self.holder.store(thread_token(), Relaxed);
        sanitizer::acquired(self);
        // SAFETY: this thread has the mutex, and only a guard that borrows the lock gives it up.
        unsafe {
            let history = std::mem::transmute::<MutexGuard<'a, _>, MutexGuard<'static, _>>(history);
            *self.hold.get() = Some(ManuallyDrop::new(history));
        }
        Guard::enter(&self.depth, Some(self))
    }

    /// Gives the mutex up, if its thread has no guard left.
    #[inline(never)]
    fn release(&self) {
        if self.depth.load(Relaxed) > 0 {
            return;
        }
        sanitizer::releasing(self);
        self.holder.store(0, Relaxed);
        // SAFETY: this thread has the mutex until the hold is dropped.
        drop(unsafe { (*self.hold.get()).take() }.map(ManuallyDrop::into_inner));
    }

    /// Frees the lock in a forked child, and returns whether no other thread was inside. From then on
    /// nobody earns the bias, and every entry counts as a return.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn inherit(&self) -> bool {
        let (me, holder) = (thread_token(), self.holder.load(Relaxed));
        let is_seated = [&self.bias, &self.leaving].map(|seat| {
            // SAFETY: a seat lives as long as the lock.
            let seat = unsafe { seat.swap(Arc::as_ptr(&self.vacant).cast_mut(), Relaxed).as_ref() };
            seat.is_some_and(|seat| seat.thread != me && seat.depth.load(Relaxed) > 0)
        });
        self.inherited.store(true, Relaxed);
        if holder != me {
            self.holder.store(0, Relaxed);
            self.depth.store(0, Relaxed);
            // SAFETY: no thread of this process uses the old mutex. Its seats are leaked, not freed.
            unsafe { ptr::from_ref(&self.history).cast_mut().write(Mutex::default()) };
        }
        [0, me].contains(&holder) && !is_seated.contains(&true)
    }

    /// Whether more than one thread has [locked](Self::lock) it.
    pub fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }

    /// Whether it was [inherited](Self::inherit).
    pub fn is_inherited(&self) -> bool {
        self.inherited.load(Relaxed)
    }
}

impl<'a> Guard<'a> {
    #[inline(always)]
    fn enter(depth: &'a AtomicU32, by_mutex: Option<&'a BiasedLock>) -> Self {
        depth.store(depth.load(Relaxed) + 1, Release);
        Self { depth, by_mutex, _same_thread: PhantomData }
    }

    /// Whether this thread holds the lock through another guard too.
    pub fn is_nested(&self) -> bool {
        self.depth.load(Relaxed) > 1
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.depth.store(self.depth.load(Relaxed) - 1, Release);
        if let Some(lock) = self.by_mutex {
            lock.release();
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
    fn loom_the_last_guard_holds_the_lock_whichever_it_is() {
        race_the_owner(|lock, work| {
            let (outer, _inner) = (lock.visit(), lock.lock(|| {}));
            drop(outer);
            work();
        });
    }

    #[test]
    fn loom_a_thread_that_only_tries_never_overlaps_the_owner() {
        race_the_owner(|lock, work| {
            if let Some(_guard) = lock.try_lock(|| {}) {
                work();
            }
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
