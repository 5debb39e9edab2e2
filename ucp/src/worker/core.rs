//! A worker's lock and the cell that it guards, and what the service thread does in there.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::Result;
use ucs::biased_lock::{BiasedLock, Guard};
use ucs::os::{self, Event};

use super::Engine;
use super::presence::Presence;
use crate::address::Address;
use crate::reactor::Descriptors;
use crate::request::Pool;
use crate::resources::Resources;
use crate::snapshot;
use crate::stamp::Stamp;

#[derive(Clone, Copy, PartialEq, Eq)]
enum EngineState {
    Free,
    Borrowed,
    /// It is free, and its `sleeper` has armed it and may be asleep.
    SleptOn,
}

pub struct Core {
    lock: BiasedLock,
    engine: UnsafeCell<Engine>,
    /// One word, so that a call checks for a packer's call from inside and for a sleeper at once.
    state: Cell<EngineState>,
    sleeper: Cell<usize>,
    /// Whether the service thread has set `signal` since the owner last took it.
    signalled: Cell<bool>,
    /// Whether the application waits on the descriptors itself.
    is_watched: AtomicBool,
    /// Set in a forked child until its first call, to whether no other thread was inside at the fork.
    inherited: Cell<Option<bool>>,
    /// Counts the owner's progress calls, for the service thread to watch.
    polls: AtomicU32,
    /// Set by the service thread, so that an owner that seldom calls still looks at the clock.
    tick: AtomicBool,
    /// Set by an owner that finds that the service thread has been in.
    returned: AtomicBool,
    presence: Mutex<Presence>,
    pool: Arc<Pool>,
    resources: Arc<Resources>,
    descriptors: Arc<Descriptors>,
    address: Address,
    signal: Event,
}

// SAFETY: the cells are touched only under the lock, and what they hold is `Send`.
unsafe impl Sync for Core where Engine: Send {}

/// What came of the service thread's visit.
pub enum Visit {
    Refused,
    Worked,
    Idle,
    Armed,
}

/// A core whose lock this thread holds.
pub struct Locked<'a> {
    core: &'a Core,
    guard: Guard<'a>,
}

/// The engine, borrowed by the holder of its lock.
pub struct Borrowed<'a> {
    core: &'a Core,
    then: EngineState,
}

impl Core {
    /// `service` wakes the service thread.
    pub fn new(resources: Arc<Resources>, service: Arc<Event>) -> Result<Arc<Self>> {
        resources.check_fork()?;
        ucs::other_gpus::survey();
        Stamp::advance(Instant::now());
        let (descriptors, pool) = (Descriptors::new(service)?, Pool::new());
        let engine = Engine::new(resources.clone(), descriptors.clone(), pool.clone())?;
        let core = Arc::new(Self {
            lock: BiasedLock::default(),
            address: engine.parts.wiring.address().clone(),
            engine: engine.into(),
            state: Cell::new(EngineState::Free),
            sleeper: Cell::new(0),
            signalled: Cell::new(false),
            is_watched: AtomicBool::new(false),
            inherited: Cell::new(None),
            polls: AtomicU32::new(0),
            tick: AtomicBool::new(false),
            returned: AtomicBool::new(false),
            presence: Presence::new().into(),
            pool,
            resources,
            descriptors,
            signal: Event::new()?,
        });
        os::add_fork_handler(Arc::<Self>::downgrade(&core));
        Ok(core)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The poller, and what a thread that sleeps on the worker waits for beside it.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.descriptors.poller.as_fd(), self.signal.as_fd()]
    }

    /// The descriptors, for the application's own event loop. That may arm only once, so from now on they stay
    /// readable from the call that ends a sleep until the next arming.
    pub fn share_descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.is_watched.store(true, Relaxed);
        self.descriptors()
    }

    /// Whether the caller is an event loop that has armed the worker and gone on polling.
    pub(super) fn is_loop(&self) -> bool {
        self.is_watched.load(Relaxed) && {
            let _locked = self.lock();
            self.sleeper.get() == os::thread::thread_token()
        }
    }

    pub fn signal(&self) {
        self.signal.set();
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { core: self, guard: self.lock.lock(|| self.note_return()) }
    }

    /// Takes the lock if that, and borrowing the engine, need no call.
    #[inline(always)]
    pub(super) fn lock_at_once(&self) -> Option<Locked<'_>> {
        let guard = self.lock.lock_biased()?;
        (self.state.get() == EngineState::Free).then_some(Locked { core: self, guard })
    }

    /// Counts a round of the owner's as over, if it can be told with no call that there is nothing to do.
    #[inline(always)]
    pub fn pass_idle_round(&self) -> bool {
        let Some(_locked) = self.lock_at_once() else { return false };
        // SAFETY: the lock is held, the engine is free, and nothing is called while it is used.
        let passes =
            unsafe { &mut *self.engine.get() }.pass_idle_round(|| !self.tick.load(Relaxed));
        if passes {
            self.count_poll();
        }
        passes
    }

    #[inline(always)]
    fn count_poll(&self) {
        self.polls.store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// [Vacates](Engine::vacate) it, unless another thread is inside. The caller may be a stranger to this
    /// worker, so none of the application's code runs.
    pub fn try_to_vacate(&self) {
        let Some(guard) = self.lock.try_lock(|| self.note_return()) else { return };
        let locked = Locked { core: self, guard };
        let mut engine = locked.change(|| false);
        engine.parts.requests.set_owner(false);
        engine.vacate();
        engine.parts.requests.set_owner(true);
    }

    #[cold]
    fn note_return(&self) {
        Stamp::advance(Instant::now());
        if let Some(is_whole) = self.inherited.take() {
            let (engine, address) = (self.engine.get(), self.address.clone());
            let fixed = (self.resources.clone(), self.descriptors.clone(), self.pool.clone());
            // SAFETY: this is the child's first entry, so any borrow is that of a thread which it does not have.
            // The old engine is used only if no thread was changing it, and is overwritten, and so not dropped.
            unsafe {
                if !is_whole {
                    self.pool.start_afresh();
                }
                engine.write(Engine::inherit(is_whole.then(|| &mut *engine), fixed, address));
            }
            self.state.set(EngineState::Free);
        }
        if !self.lock.is_inherited() {
            self.returned.store(true, SeqCst);
            self.descriptors.service.set();
        } else if let (Err(error), true) =
            (self.resources.check_fork(), self.state.get() != EngineState::Borrowed)
        {
            // The receives that a child has posted name no peer that could fail them.
            self.borrow().end_posted(|| error.clone());
        }
    }

    /// The caller holds the lock.
    #[inline(always)]
    fn borrow(&self) -> Borrowed<'_> {
        let then = self.state.replace(EngineState::Borrowed);
        assert!(
            then != EngineState::Borrowed,
            "a datatype's function has called into its own worker"
        );
        Borrowed { core: self, then }
    }

    /// How often the owner has progressed it.
    pub(super) fn polls(&self) -> u32 {
        self.polls.load(Relaxed)
    }

    /// What its reactor shares with the service thread.
    pub(super) fn shared(&self) -> &Descriptors {
        &self.descriptors
    }

    /// Has the owner's next round look at the clock.
    pub(super) fn tick(&self) {
        self.tick.store(true, Relaxed);
    }

    /// Whether the owner has been back since the last call.
    pub(super) fn take_return(&self) -> bool {
        self.returned.swap(false, SeqCst)
    }

    /// Notes what the service thread has seen: whether the owner `has_returned`, and the processor time `used`.
    pub(super) fn observe(&self, now: Instant, has_returned: bool, used: Duration) {
        let mut presence = ucs::lock(&self.presence);
        presence.note_calls(now, self.polls(), has_returned);
        presence.note_use(now, used, os::thread::sleeps_of_others);
    }

    /// Fills in what `worker` has to say of the owner's calls.
    pub(super) fn describe_owner(&self, worker: &mut snapshot::Worker) {
        let (mut presence, now) = (ucs::lock(&self.presence), Instant::now());
        presence.note_calls(now, self.polls(), false);
        [worker.away, worker.polling] = presence.ages(now);
        worker.sleeps_between_polls = presence.sleeps_between_polls();
    }

    /// Whether more than one of the application's threads has been in.
    pub(super) fn is_shared(&self) -> bool {
        self.lock.is_shared()
    }

    /// Shows `look` the engine, and whether a thread sleeps on it. It returns `false` if a thread is inside.
    pub(super) fn look(&self, look: impl FnOnce(&mut Engine, bool)) -> bool {
        let Some(_guard) = self.lock.visit() else { return false };
        let is_slept_on = self.state.get() == EngineState::SleptOn;
        look(&mut self.borrow(), is_slept_on);
        true
    }

    /// One round on the owner's behalf, which ends in arming the worker if it `may_sleep`.
    pub(super) fn visit(&self, may_sleep: bool) -> Visit {
        let Some(_guard) = self.lock.visit() else { return Visit::Refused };
        let mut engine = self.borrow();
        let news = |engine: &mut Engine| (engine.parts.requests.due().last(), engine.arrivals());
        engine.parts.requests.set_owner(false);
        engine.parts.tags.hold();
        let before = news(&mut engine);
        let visit = match engine.progress() {
            true => Visit::Worked,
            false if may_sleep && engine.arm() => Visit::Armed,
            false => Visit::Idle,
        };
        engine.parts.requests.set_owner(true);
        engine.parts.release_tags();
        // The owner may be asleep, or about to be, on news that this visit has taken. If the worker is
        // left unarmed, later visits take the rest. Arming is a round too, and fails if it finds work.
        let has_news = before != news(&mut engine)
            || matches!((&visit, may_sleep), (Visit::Worked, _) | (Visit::Idle, true))
            || engine.needs_owner();
        if has_news && !self.signalled.replace(true) {
            self.signal.set();
        }
        visit
    }
}

impl os::ForkHandler for Core {
    unsafe fn forked(&self) {
        // SAFETY: passed on to the caller.
        let is_whole = unsafe { self.lock.inherit() };
        self.inherited.set(Some(is_whole && self.inherited.get() != Some(false)));
    }
}

impl<'a> Locked<'a> {
    #[inline(always)]
    pub fn core(&self) -> &'a Core {
        self.core
    }

    #[inline(always)]
    pub fn pool(&self) -> &'a Pool {
        &self.core.pool
    }

    pub fn is_nested(&self) -> bool {
        self.guard.is_nested()
    }

    /// The engine, for a call that only looks.
    #[inline(always)]
    pub fn inspect(&self) -> Borrowed<'_> {
        self.core.borrow()
    }

    /// The engine, for a call that may leave work behind. A sleeper must wake up for that, unless it `is_this` one.
    #[inline(always)]
    pub fn change(&self, is_this: impl FnOnce() -> bool) -> Borrowed<'_> {
        #[cold]
        fn rouse(core: &Core, is_awake: bool) {
            drop(core.borrow());
            if !is_awake || core.is_watched.load(Relaxed) {
                core.signal.set();
            }
        }
        if self.core.state.get() != EngineState::Free {
            rouse(self.core, is_this());
        }
        self.core.state.set(EngineState::Borrowed);
        Borrowed { core: self.core, then: EngineState::Free }
    }

    /// The engine, for a round of the owner's.
    #[inline(always)]
    pub fn begin_round(&self) -> Borrowed<'_> {
        let core = self.core;
        let mut engine = self.change(|| core.sleeper.get() == os::thread::thread_token());
        core.count_poll();
        if core.tick.load(Relaxed) {
            std::hint::cold_path();
            core.tick.store(false, Relaxed);
            engine.parts.reactor.look_soon();
        }
        engine
    }

    /// Prepares for `sleeper` to sleep. On `false` there is progress to make first.
    pub fn arm(&self, sleeper: usize) -> bool {
        let (core, mut engine) = (self.core, self.inspect());
        core.signalled.set(false);
        engine.parts.reactor.end_loop();
        let is_armed =
            !core.signal.take() && engine.arm() && engine.parts.requests.due().is_empty();
        core.sleeper.set(sleeper);
        engine.then = if is_armed { EngineState::SleptOn } else { EngineState::Free };
        is_armed
    }

    /// Notes that `sleeper`, if it armed the worker, is awake and needs no signal.
    #[cfg(feature = "tokio")]
    pub fn resume(&self, sleeper: usize) {
        if self.core.sleeper.get() == sleeper {
            self.inspect().then = EngineState::Free;
        }
    }
}

impl Deref for Borrowed<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        // SAFETY: this thread holds the lock, and the state allows one borrow at a time.
        unsafe { &*self.core.engine.get() }
    }
}

impl DerefMut for Borrowed<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.core.engine.get() }
    }
}

impl Drop for Borrowed<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.core.state.set(self.then);
    }
}
