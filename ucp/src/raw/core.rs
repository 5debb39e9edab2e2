//! A worker's lock and engine: entering, progressing, passing events on, and sleeping.

use std::cell::{Cell, RefCell, RefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Instant;

use ucs::Result;
use ucs::biased_lock::{BiasedLock, Guard};
use ucs::os::thread::thread_token;
use ucs::os::{self, Poller};
use ucs::slab::Key;

use super::{Completion, Data, Outcome, PeerId, RequestId, Started};
use crate::Context;
use crate::active::Arrival;
use crate::engine::request::{Request, State};
use crate::engine::{Engine, Event, Received};

/// Stands for a sleeper that is no thread.
#[cfg(feature = "tokio")]
const TASK: usize = usize::MAX;

pub struct Core {
    lock: BiasedLock,
    engine: RefCell<Engine>,
    /// The thread that has armed the worker and may be asleep, or zero.
    sleeper: Cell<usize>,
    /// Whether the service thread has set `signal` since the owner last took it.
    signalled: Cell<bool>,
    /// Set in a forked child until its first call, to whether no other thread was inside at the fork.
    inherited: Cell<Option<bool>>,
    /// Counts the owner's progress calls, for the service thread to watch.
    pub polls: AtomicU32,
    /// Set by the service thread, so that an owner that seldom calls still looks at the clock.
    pub tick: AtomicBool,
    /// Set by an owner that finds that the service thread has been in.
    pub returned: AtomicBool,
    pub poller: Arc<Poller>,
    pub signal: os::Event,
    service: Arc<os::Event>,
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

impl Core {
    pub fn new(context: &Context) -> Result<Arc<Self>> {
        context.shared().check_fork()?;
        ucs::other_gpus::survey();
        let poller = Arc::new(Poller::new()?);
        let core = Arc::new(Self {
            lock: BiasedLock::default(),
            engine: RefCell::new(Engine::new(context.shared().clone(), poller.clone())?),
            sleeper: Cell::new(0),
            signalled: Cell::new(false),
            inherited: Cell::new(None),
            polls: AtomicU32::new(0),
            tick: AtomicBool::new(false),
            returned: AtomicBool::new(false),
            poller,
            signal: os::Event::new()?,
            service: context.service.event(),
        });
        os::add_heir(Arc::<Self>::downgrade(&core));
        Ok(core)
    }

    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        Entered { core: self, guard: self.lock.lock(|| self.note_return()) }
    }

    /// [Vacates](Engine::vacate) it, unless another thread is inside. The caller may be a stranger to this
    /// worker, so none of the application's code runs.
    pub fn try_to_vacate(&self) {
        let Some(_guard) = self.lock.try_lock(|| self.note_return()) else { return };
        let mut engine = self.changing();
        engine.is_owner = false;
        engine.vacate();
        engine.is_owner = true;
    }

    #[inline(always)]
    pub fn enter_biased(&self) -> Option<Entered<'_>> {
        Some(Entered { core: self, guard: self.lock.lock_biased()? })
    }

    /// The engine, for a holder of the lock that may leave work behind.
    #[inline(always)]
    fn changing(&self) -> RefMut<'_, Engine> {
        if self.sleeper.get() != 0 {
            self.rouse();
        }
        self.engine.borrow_mut()
    }

    #[cold]
    fn rouse(&self) {
        self.sleeper.set(0);
        self.signal.set();
    }

    #[cold]
    fn note_return(&self) {
        if let Some(is_whole) = self.inherited.take() {
            // SAFETY: this is the child's first entry, so any borrow is that of a thread which it does
            // not have. The old engine is overwritten, and so not dropped.
            unsafe {
                let engine = RefCell::new(Engine::inherit(self.engine.as_ptr(), is_whole));
                std::ptr::from_ref(&self.engine).cast_mut().write(engine);
            }
        }
        if self.lock.is_inherited() {
            return self.engine.try_borrow_mut().into_iter().for_each(|mut it| it.fail_posted());
        }
        self.returned.store(true, SeqCst);
        self.service.set();
    }

    /// One round on the owner's behalf, which ends in arming the worker if it `may_sleep`.
    pub fn visit(&self, may_sleep: bool) -> Visit {
        let Some(_guard) = self.lock.visit() else { return Visit::Refused };
        let mut engine = self.engine.borrow_mut();
        engine.is_owner = false;
        let before = (engine.news(), engine.arrivals);
        let visit = match engine.progress() {
            true => Visit::Worked,
            false if may_sleep && engine.arm() => Visit::Armed,
            false => Visit::Idle,
        };
        engine.is_owner = true;
        // The owner may be asleep, or about to be, on news that this visit has taken. If the worker is
        // left unarmed, later visits take the rest. Arming is a round too, and fails if it finds work.
        let has_news = before != (engine.news(), engine.arrivals)
            || matches!((&visit, may_sleep), (Visit::Worked, _) | (Visit::Idle, true))
            || engine.needs_owner();
        if has_news && !self.signalled.replace(true) {
            self.signal.set();
        }
        visit
    }
}

impl os::Heir for Core {
    unsafe fn forked(&self) {
        // SAFETY: passed on to the caller.
        let is_whole = unsafe { self.lock.inherit() };
        self.inherited.set(Some(is_whole && self.inherited.get() != Some(false)));
    }
}

/// A worker, locked by this thread. The lock is re-entrant, and costs the worker's usual thread no
/// locked instruction. While it is held neither other threads nor the service thread can get in.
pub struct Entered<'a> {
    core: &'a Core,
    guard: Guard<'a>,
}

impl Entered<'_> {
    /// The engine, for a call that may leave work behind, which a sleeping thread must wake up for.
    #[inline(always)]
    pub(crate) fn engine(&self) -> RefMut<'_, Engine> {
        self.core.changing()
    }

    /// As [`Entered::engine`], if nobody sleeps on it and this is not a packer's call from inside it.
    #[inline(always)]
    pub(super) fn engine_at_once(&self) -> Option<RefMut<'_, Engine>> {
        if self.core.sleeper.get() != 0 { None } else { self.core.engine.try_borrow_mut().ok() }
    }

    /// The engine, for a call that only looks.
    #[inline(always)]
    pub(crate) fn inspect(&self) -> RefMut<'_, Engine> {
        self.core.engine.borrow_mut()
    }

    /// Moves every operation along, and runs the completions and handlers that are due. Returns whether
    /// anything happened. [`Worker::progress`](crate::Worker::progress) also shares the processor.
    #[inline]
    pub fn progress(&self) -> bool {
        self.round().0
    }

    /// Whether anything happened, and whether the processor should be offered to others.
    #[inline(always)]
    pub(crate) fn round(&self) -> (bool, bool) {
        let core = self.core;
        core.polls.store(core.polls.load(Relaxed).wrapping_add(1), Relaxed);
        if core.sleeper.get() != 0 && core.sleeper.replace(0) != thread_token() {
            core.rouse();
        }
        let mut engine = core.engine.borrow_mut();
        if core.tick.load(Relaxed) {
            core.tick.store(false, Relaxed);
            engine.pace.look = true;
        }
        let worked = engine.progress();
        let due = engine.news();
        if due == 0 {
            return (worked, !worked && engine.pace.take_yield());
        }
        drop(engine);
        Self::dispatch(core, due);
        (true, false)
    }

    /// Passes on at most `count` events, so that handlers which cause more cannot keep it here.
    #[inline(always)]
    fn dispatch(core: &Core, count: usize) {
        let mut left = count;
        while left > 0 {
            let Some(received) = core.engine.borrow_mut().received.pop() else { break };
            let Received { completion, tag, len, source } = received;
            // SAFETY: the caller that posted the receive asked for this call, and it is made once.
            unsafe { completion.run(Outcome { result: Ok(()), tag, len, source }) };
            left -= 1;
        }
        if left > 0 {
            Self::dispatch_due(core, left, left < count);
        }
    }

    #[inline(never)]
    fn dispatch_due(core: &Core, count: usize, has_told: bool) {
        for index in 0..count {
            let mut engine = core.engine.borrow_mut();
            if let Some(&Event::Short(mut short)) = engine.due.front()
                && let Some(handler) = engine.borrower(&short)
            {
                // It holds nothing that needs dropping.
                std::mem::forget(engine.due.pop_front());
                drop(engine);
                let peer = short.lend_to(&**handler);
                core.changing().unuse(peer);
                continue;
            }
            // The application may set the handler once it has seen what came before the message.
            if (has_told || index > 0) && engine.next_lacks_handler() {
                return;
            }
            match engine.due.pop_front() {
                None => return,
                Some(Event::Completed(id)) => Self::notify(engine, id),
                Some(Event::Active(arrival)) => Self::deliver(core, engine, arrival),
                Some(Event::Short(short)) => Self::deliver(core, engine, short.into_arrival()),
                Some(Event::Knock(listener, request)) => {
                    let listening = engine.wiring.listeners.get(listener);
                    let handler = listening.and_then(|listening| listening.handler.clone());
                    drop(engine);
                    if let Some(handler) = handler {
                        handler(*request);
                    }
                }
            }
        }
    }

    #[inline(never)]
    fn deliver(core: &Core, mut engine: RefMut<'_, Engine>, arrival: Arrival) {
        let Some((handler, message)) = engine.deliver(arrival) else { return };
        drop(engine);
        let peer = message.peer;
        handler.take(message);
        core.changing().unuse(peer);
    }

    fn notify(mut engine: RefMut<'_, Engine>, id: Key) {
        let Some(mut request) = engine.requests.remove(id) else { return };
        drop(engine);
        let (completion, outcome) = (request.completion, request.take_outcome());
        drop(request);
        if let Some(completion) = completion {
            // SAFETY: the caller that started the request asked for this call, and it is made once.
            unsafe { completion.run(outcome) };
        }
    }

    /// Cancels a request if nothing has come of it. An unmatched receive, or a send that is still
    /// queued, has its completion run inside this call. Once a tagged send's envelope has left, the
    /// receiver decides, and the answer comes later. The outcome tells whether the cancel won.
    pub fn cancel(&self, id: RequestId) {
        let mut engine = self.engine();
        if let Some(id) = engine.open_request(id) {
            engine.starting = Some(id);
            engine.cancel(id);
            engine.starting = None;
            if matches!(engine.requests[id].state, State::Finished) {
                Self::notify(engine, id);
            }
        }
    }

    /// Cancels the request at `deadline`. If that wins, it ends with `TimedOut`.
    pub fn set_deadline(&self, id: RequestId, deadline: Instant) {
        let mut engine = self.engine();
        if let Some(id) = engine.open_request(id) {
            engine.set_deadline(id, deadline);
        }
    }

    /// Has `completion` run with `outcome` in a later progress call.
    pub fn defer(&self, outcome: Outcome, completion: Completion) -> RequestId {
        let Outcome { result, tag, len, source } = outcome;
        let (state, completion, error) = (State::Finished, Some(completion), result.err());
        let mut engine = self.engine();
        let id = engine.requests.insert(Request {
            state,
            completion,
            error,
            tag,
            len,
            source,
            ..Request::new(Data::empty())
        });
        engine.hand_over(id);
        id.into()
    }

    /// Prepares to sleep on the worker's [descriptor](crate::Worker::descriptor) or in
    /// [`Worker::sleep`](crate::Worker::sleep). On `false` there is progress to make first. On `true` the
    /// sleep ends when there is any, or when any other call is made on the worker.
    ///
    /// One thread sleeps at a time. It checks what it waits for and arms within one entry.
    pub fn arm(&self) -> bool {
        let core = self.core;
        core.signalled.set(false);
        let mut engine = core.engine.borrow_mut();
        let armed = !core.signal.take() && engine.arm() && engine.news() == 0;
        core.sleeper.set(if armed { thread_token() } else { 0 });
        armed
    }

    /// As [`Entered::arm`], for a task. Its thread runs other tasks, whose progress must wake it too.
    #[cfg(feature = "tokio")]
    pub(crate) fn arm_for_task(&self) -> bool {
        let armed = self.arm();
        self.core.sleeper.set(if armed { TASK } else { 0 });
        armed
    }

    /// The task that armed the worker is awake, and needs no signal.
    #[cfg(feature = "tokio")]
    pub(crate) fn resume_task(&self) {
        self.core.sleeper.update(|sleeper| if sleeper == TASK { 0 } else { sleeper });
    }

    /// Whether this thread was inside already, as it is in a handler.
    pub fn is_nested(&self) -> bool {
        self.guard.is_nested()
    }

    /// How many messages have been kept for a later receive so far. A probe that found nothing can only
    /// find something once this has changed.
    pub fn arrivals(&self) -> u64 {
        self.inspect().arrivals
    }

    /// Closes every connection, after waiting up to `UCR_CLOSE_TIMEOUT` for what is queued to leave, and
    /// completes every request. Handlers are dropped unused. Dropping the worker does this too.
    pub fn shut_down(&self) {
        let mut engine = self.engine();
        let handlers = std::mem::take(&mut engine.handlers.by_id);
        // The worker's own sockets stay, as what is queued for an admitted client waits for its call.
        let listeners = &mut engine.wiring.listeners;
        let theirs = listeners.keys_where(|listening| listening.handler.is_some());
        let listeners = Vec::from_iter(theirs.into_iter().map(|key| listeners.remove(key)));
        engine.shut_down();
        engine.due.retain(|event| matches!(event, Event::Completed(_)));
        drop(engine);
        drop((handlers, listeners));
        Self::dispatch(self.core, usize::MAX);
    }
}

impl Engine {
    /// Runs `start` on a new request, and returns its outcome if that ended it.
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
        start: impl FnOnce(&mut Self, Key),
    ) -> Started {
        let id = self.requests.insert(Request::new(data));
        self.starting = Some(id);
        start(self, id);
        self.starting = None;
        let request = &mut self.requests[id];
        if !matches!(request.state, State::Finished) {
            request.completion = completion();
            return Started::Pending(id.into());
        }
        let outcome = request.take_outcome();
        self.requests.remove(id);
        Started::Done(outcome)
    }

    /// As [`Engine::start`], for a request that needs `peer` to be alive.
    #[inline(always)]
    pub(crate) fn start_on(
        &mut self,
        peer: PeerId,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
        start: impl FnOnce(&mut Self, Key),
    ) -> Started {
        if let Err(error) = self.live(peer) {
            return Err(error).into();
        }
        self.start(data, completion, |engine, id| {
            engine.bind(id, peer);
            start(engine, id);
        })
    }
}
