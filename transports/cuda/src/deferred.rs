//! Blocking driver calls, deferred until their context is idle.
//!
//! Closing an IPC mapping, freeing or unpinning memory, loading a module and setting a context's flags wait
//! for all of its work. Meanwhile they hold up every other thread's launches, copies and pinning there, so
//! a kernel that waits for one of those would wait for ever. Queries, stream memory operations, IPC
//! handles and virtual memory go on. UCR makes such calls on a thread of their own, at a moment when the
//! context has no work. The application makes them at any time, as `cudaFree` and a kernel's first launch.
//!
//! Nothing keeps a kernel from being launched just after that moment. So the calls are made while a thread
//! of the application [attends](Deferred::attend), and without one only when they are overdue.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use ucs::{Result, lock};

use crate::background::Background;
use crate::driver::binding::Bound;
use crate::driver::context::Context;
use crate::driver::idle::{Modules, has_graphs};

/// How long a call waits for a thread to attend.
const OVERDUE: Duration = Duration::from_secs(1);
/// A wait for the context that takes this long shows it to be busy.
const BUSY: Duration = Duration::from_micros(400);
/// A call that takes this long has met a kernel that was launched just before it.
const STUCK: Duration = Duration::from_millis(500);

/// The jobs of all contexts.
static JOBS: AtomicUsize = AtomicUsize::new(0);

/// The blocking calls of one context.
pub struct Deferred {
    context: Arc<Context>,
    thread: Background,
    modules: Modules,
    jobs: AtomicUsize,
    phase: Mutex<Phase>,
    attendants: AtomicUsize,
    attended: Condvar,
    gates: AtomicUsize,
    /// Held during the calls that a blocking one would hold up, so that none starts, and no gate is added.
    issuing: Mutex<()>,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Ready,
    /// Between attempts.
    Resting,
    /// For the context, or for slow work.
    Waiting(Instant),
    Blocking(Instant),
}

/// While a gate is shut, any blocking call waits for it, and with that whatever the call holds up.
pub struct Shut(Arc<Deferred>);

impl Deferred {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        let (thread, modules, jobs, phase, attendants, attended, gates, issuing) =
            Default::default();
        Arc::new(Self {
            context,
            thread,
            modules,
            jobs,
            phase,
            attendants,
            attended,
            gates,
            issuing,
        })
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Has `call` made once the context is idle. A context that is gone took the resource with it.
    pub fn defer(self: &Arc<Self>, call: impl FnOnce(&Bound) + Send + 'static) {
        let overdue = Instant::now() + OVERDUE;
        self.run(move |this| this.when_idle(overdue, call));
    }

    /// Has `call` made next, idle or not.
    pub fn run_next(self: &Arc<Self>, call: impl FnOnce(&Bound) + Send + 'static) {
        self.run(|this| {
            this.block_if(|| true);
            _ = this.context.bind_if_alive().map(|bound| call(&bound));
        });
    }

    /// Makes `call` on this thread, idle or not, unless the context is [held](Deferred::unless_held). The
    /// context is idle once the call has worked, which is the time to load modules.
    pub fn call_here(&self, bound: &Bound, call: fn(&Bound) -> Result<()>) -> Option<Result<()>> {
        self.unless_held(|| call(bound).map(|()| self.modules.restock(bound, false, || true)))
    }

    /// Has `work` done in its turn. It is slow, and blocks nothing.
    pub fn interleave(self: &Arc<Self>, work: impl FnOnce(&Bound) + Send + 'static) {
        self.run(|this| {
            *lock(&this.phase) = Phase::Waiting(Instant::now());
            _ = this.context.bind_if_alive().map(|bound| work(&bound));
        });
    }

    fn run(self: &Arc<Self>, job: impl FnOnce(&Self) + Send + 'static) {
        let this = self.clone();
        _ = [&self.jobs, &JOBS].map(|count| count.fetch_add(1, SeqCst));
        let queued = self.thread.run(move || {
            job(&this);
            *lock(&this.phase) = Phase::Ready;
            _ = [&this.jobs, &JOBS].map(|count| count.fetch_sub(1, SeqCst));
        });
        if let Err(error) = queued {
            _ = [&self.jobs, &JOBS].map(|count| count.fetch_sub(1, SeqCst));
            ucs::log!(Warn, "some GPU memory may stay in use: {error}");
        }
    }

    fn when_idle(&self, overdue: Instant, call: impl FnOnce(&Bound)) {
        let is_attended = || self.attendants.load(SeqCst) > 0;
        let mut pause = Duration::ZERO;
        for attempt in 0u32.. {
            let (mut phase, left) =
                (lock(&self.phase), overdue.saturating_duration_since(Instant::now()));
            *phase = Phase::Ready;
            drop(self.attended.wait_timeout_while(phase, left.max(pause), |_| !is_attended()));
            let (Ok(bound), graphs) = (self.context.bind_if_alive(), has_graphs()) else { return };
            let asked = Instant::now();
            *lock(&self.phase) = Phase::Waiting(asked);
            // A slow machine must get its turn too.
            let recently = Duration::from_micros(if attempt < 20 { 30 } else { 300 });
            let is_idle = !self.has_gates() && self.modules.is_idle(&bound, graphs, recently);
            if is_idle && self.block_if(|| !self.has_gates() && (is_attended() || left.is_zero())) {
                call(&bound);
                return self.modules.restock(&bound, graphs, is_attended);
            }
            drop(bound);
            *lock(&self.phase) = Phase::Resting;
            // The next launch is likeliest just after work has ended, so long pauses are tried first.
            pause = Duration::from_micros(12_800 >> (attempt / 2 % 10));
            // The driver spins while it waits, perhaps on the application's core, so a long wait earns a rest.
            // But it has ended with the work, and the idle time that follows gets its attempt first.
            if attempt % 2 == 1 {
                std::thread::sleep((8 * asked.elapsed()).clamp(pause, OVERDUE / 2));
            }
        }
    }

    /// Whether a blocking call may be made now. UCR's own copies then keep out of the driver until the job ends.
    fn block_if(&self, may: impl FnOnce() -> bool) -> bool {
        let _issuing = lock(&self.issuing);
        may().then(|| *lock(&self.phase) = Phase::Blocking(Instant::now())).is_some()
    }

    /// Makes a call that a blocking one would hold up, unless UCR is making one or a gate is shut.
    pub fn unless_held<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        self.issue_if(|| !self.has_gates(), call)
    }

    /// As [`Deferred::unless_held`], for a call that has no other way and that a shut gate may be waiting for.
    pub fn unless_blocking<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        self.issue_if(|| true, call)
    }

    fn issue_if<T>(&self, may: impl Fn() -> bool, call: impl FnOnce() -> T) -> Option<T> {
        let is_free = || may() && !matches!(*lock(&self.phase), Phase::Blocking(_));
        let _issuing = is_free().then(|| lock(&self.issuing))?;
        is_free().then(call)
    }

    pub fn shut(self: &Arc<Self>) -> Shut {
        let _issuing = lock(&self.issuing);
        self.gates.fetch_add(1, SeqCst);
        Shut(self.clone())
    }

    pub fn has_gates(&self) -> bool {
        self.gates.load(SeqCst) > 0
    }

    pub fn has_jobs(&self) -> bool {
        self.jobs.load(SeqCst) > 0
    }

    /// Keeps the calling thread from launching kernels while calls can be made, for this long at `most`.
    /// It does not wait for a busy context.
    pub fn attend(&self, most: Duration) {
        let start = Instant::now();
        self.attendants.fetch_add(1, SeqCst);
        while self.has_jobs() && start.elapsed() < most {
            match *lock(&self.phase) {
                Phase::Ready => self.attended.notify_one(),
                Phase::Waiting(since) if since.elapsed() < BUSY => {}
                Phase::Blocking(since) if since.elapsed() < most => {}
                _ => break,
            }
            std::thread::yield_now();
        }
        self.attendants.fetch_sub(1, SeqCst);
    }

    /// Whether a call of UCR's waits for the application's kernels after all.
    pub fn is_stuck(&self) -> bool {
        matches!(*lock(&self.phase), Phase::Blocking(since) if since.elapsed() >= STUCK)
    }
}

/// Whether any context has calls to make.
pub fn any_jobs() -> bool {
    JOBS.load(SeqCst) > 0
}

impl Drop for Shut {
    fn drop(&mut self) {
        self.0.gates.fetch_sub(1, SeqCst);
    }
}
