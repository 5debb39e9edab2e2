//! The owner's side of a worker: progressing it, and running the application's code between borrows of the engine.

use std::cell::Cell;

use ucs::os::thread::thread_token;

use super::core::{Borrowed, Locked};
use super::{Core, Round};
use crate::active::Dispatch;
use crate::connection::{BATCH, Parts};
use crate::proto::Origin;
use crate::request::{self, Record, Records, RequestId, Room, Stage, Started};

/// Stands for a sleeper that is no thread.
#[cfg(feature = "tokio")]
const TASK: usize = usize::MAX;

/// A worker, locked by this thread. The lock is re-entrant, and costs the worker's usual thread no
/// locked instruction. While it is held neither other threads nor the service thread can get in.
pub struct Entered<'a> {
    locked: Locked<'a>,
    pace: Cell<Pace>,
}

/// It is known where an operation is compiled, so the branches on it cost nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Patient,
    Hasty,
    PutOff,
}

/// Ends a loan, also when its handler panics.
struct Lending<'a, 'b>(&'a Entered<'b>);

impl Drop for Lending<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.engine().end_loan();
    }
}

impl<'a> Entered<'a> {
    #[inline(always)]
    pub(crate) fn new(core: &'a Core) -> Self {
        Self { locked: core.lock(), pace: Cell::new(Pace::Patient) }
    }

    /// See [`Worker::in_haste`](crate::Worker::in_haste).
    #[inline(always)]
    pub(crate) fn in_haste<T>(core: &'a Core, call: impl Fn(&Entered<'a>) -> T + Copy) -> T {
        #[cold]
        #[inline(never)]
        fn patiently<'a, T>(core: &'a Core, call: impl Fn(&Entered<'a>) -> T) -> T {
            call(&Entered::new(core))
        }
        if let Some(locked) = core.lock_at_once() {
            let entered = Self { locked, pace: Cell::new(Pace::Hasty) };
            let result = call(&entered);
            if !entered.is_put_off() {
                return result;
            }
        }
        patiently(core, call)
    }

    /// Whether this is the first run of a call [in haste](crate::Worker::in_haste).
    #[inline(always)]
    pub fn is_hasty(&self) -> bool {
        self.pace.get() != Pace::Patient
    }

    /// Leaves a [hasty](Entered::is_hasty) call to its second run. What it returns stands for nothing.
    #[inline(always)]
    pub fn put_off(&self) -> Started {
        debug_assert!(self.is_hasty());
        self.pace.set(Pace::PutOff);
        Started::Pending(RequestId::NONE)
    }

    /// Whether the call has been [put off](Entered::put_off), so that it must do nothing more.
    #[inline(always)]
    pub fn is_put_off(&self) -> bool {
        self.pace.get() == Pace::PutOff
    }

    /// The engine, for a call that may leave work behind, which a sleeping thread must wake up for.
    #[inline(always)]
    pub(crate) fn engine(&self) -> Borrowed<'_> {
        self.locked.change(|| false)
    }

    /// The engine, for a call that progresses it but leaves the completions to another.
    pub(crate) fn progressing(&self) -> Borrowed<'_> {
        self.locked.begin_round()
    }

    /// The engine, for a call that only looks.
    #[inline(always)]
    pub(crate) fn inspect(&self) -> Borrowed<'_> {
        self.locked.inspect()
    }

    /// The id in its worker's address.
    #[inline(always)]
    pub(crate) fn worker_id(&self) -> u64 {
        self.locked.core().address().id
    }

    /// The worker's pool of records.
    #[inline(always)]
    pub fn records(&self) -> Records<'_> {
        Records::new(self.locked.pool())
    }

    /// Gives each of the worker's records this `room` behind it.
    ///
    /// # Panics
    /// If the worker has made a record already.
    pub fn shape_records(&self, room: Room) {
        self.locked.pool().shape(room);
    }

    /// Moves every operation along, and runs the completions and handlers that are due. Returns whether
    /// anything happened. [`Worker::progress`](crate::Worker::progress) also shares the processor.
    pub fn progress(&self) -> bool {
        self.round() == Round::Worked
    }

    #[inline(always)]
    pub(crate) fn round(&self) -> Round {
        let mut engine = self.locked.begin_round();
        let round = engine.round(true);
        if let Round::Lent(index) = round {
            drop(engine);
            Self::lend(self.locked.core(), index);
        } else if let Some(last) = engine.parts.requests.due().last() {
            self.dispatch(engine, Some(last));
        } else {
            return round;
        }
        Round::Worked
    }

    /// Lends a batch of messages of the connection with `index`, at which the round has stopped, and ends the round.
    #[inline(never)]
    fn lend(core: &Core, index: usize) {
        let entered = &Entered::new(core);
        let mut engine = entered.engine();
        for count in 1.. {
            let Some(loan) = engine.parts.loan else { break };
            let handler = engine.parts.actives.borrower(&loan);
            drop(engine);
            let lending = Lending(entered);
            let replaced = handler.and_then(|handler| {
                loan.lend_to(&*handler);
                entered.inspect().parts.actives.put_back(&loan, handler)
            });
            drop((lending, replaced));
            engine = entered.engine();
            if count == BATCH {
                engine.on(loan.connection(), |connection, parts| connection.pump(parts));
            } else {
                engine.lend_next(loan.connection());
            }
        }
        engine.parts.reactor.note_work();
        engine.parts.reactor.polled().go_on_behind(index);
        if let Some(last) = engine.parts.requests.due().last() {
            entered.dispatch(engine, Some(last));
        }
    }

    /// Passes on what is due, up to `last`, so that handlers which cause more cannot keep it here.
    #[inline(always)]
    fn dispatch<'b>(&'b self, mut engine: Borrowed<'b>, last: Option<Record>) {
        let mut has_told = false;
        while let Some(record) = engine.parts.requests.due().pop() {
            drop(engine);
            if record.stage() <= Stage::Over {
                record.notify();
            } else if !Self::take_turn(self.locked.core(), record, has_told) {
                return;
            }
            if Some(record) == last {
                return;
            }
            (engine, has_told) = (self.inspect(), true);
        }
    }

    /// Does what `record` has kept a turn for, unless that must wait for the next round.
    #[cold]
    #[inline(never)]
    fn take_turn(core: &Core, record: Record, has_told: bool) -> bool {
        let entered = Entered::new(core);
        let mut engine = entered.inspect();
        match (record.stage(), engine.parts.actives.next()) {
            (Stage::Unpack, _) => {
                let transfer = engine.parts.requests.take_packed(record);
                drop(engine);
                transfer.into_iter().for_each(request::notify);
                return true;
            }
            // The application may set the handler once it has seen what came before the message. And it may count
            // messages until a number is equal, as MPICH does, so each peer's wait for a progress call of their own.
            (Stage::Arrival, Some((key, has_handler)))
                if has_told && !(has_handler && engine.parts.actives.was_last(key)) =>
            {
                engine.parts.requests.due().push_front(record);
                return false;
            }
            (Stage::Arrival, Some((key, _))) => {
                record.notify();
                drop(engine);
                entered.deliver(key);
            }
            (stage, _) => {
                record.notify();
                let knock =
                    (stage == Stage::Knock).then(|| engine.parts.wiring.take_knock()).flatten();
                drop(engine);
                knock.into_iter().for_each(|(handler, request)| handler(request));
            }
        }
        true
    }

    /// Gives the next active message, which came on the connection `key`, its turn.
    fn deliver(&self, key: ucs::slab::Key) {
        let turn = self.engine().on(key, |connection, Parts { actives, requests, budget, .. }| {
            let is_dropped = actives.next().is_some_and(|(_, has_handler)| !has_handler);
            let (label, link) = (is_dropped.then(|| connection.label()), connection.link());
            actives.take_turn(
                (&mut Origin { link, budget }, || label.unwrap_or_default()),
                requests,
                self.worker_id(),
            )
        });
        match turn {
            Some(Dispatch::Deliver(handler, message)) => handler.take(message),
            Some(Dispatch::Dropped) => {}
            Some(Dispatch::Stalled) | None => return,
        }
        self.engine().on(key, |connection, parts| connection.unpin(parts));
    }

    /// Prepares to sleep on the worker's [descriptor](crate::Worker::descriptor) or in
    /// [`Worker::sleep`](crate::Worker::sleep). On `false` there is progress to make first. On `true` the
    /// sleep ends when there is any, or when any other call is made on the worker.
    ///
    /// One thread sleeps at a time. It checks what it waits for and arms within one entry.
    pub fn arm(&self) -> bool {
        self.locked.arm(thread_token())
    }

    /// As [`Entered::arm`], for a task. Its thread runs other tasks, whose progress must wake it too.
    #[cfg(feature = "tokio")]
    pub(crate) fn arm_for_task(&self) -> bool {
        self.locked.arm(TASK)
    }

    /// The task that armed the worker is awake, and needs no signal.
    #[cfg(feature = "tokio")]
    pub(crate) fn resume_task(&self) {
        self.locked.resume(TASK);
    }

    /// Whether this thread was inside already, as it is in a handler.
    pub fn is_nested(&self) -> bool {
        self.locked.is_nested()
    }

    /// Closes every connection, after waiting up to `UCR_CLOSE_TIMEOUT` for what is queued to leave, and
    /// completes every request. Handlers are dropped unused. Dropping the worker does this too.
    pub fn shut_down(&self) {
        let mut engine = self.engine();
        // The worker's own sockets stay, as what is queued for an admitted client waits for its call.
        let handlers =
            (engine.parts.actives.take_handlers(), engine.parts.wiring.stop_listening(None));
        engine.shut_down();
        engine.parts.actives.forget_arrivals();
        drop(engine);
        drop(handlers);
        self.dispatch(self.inspect(), None);
    }
}
