//! A context's service thread, which stands in for a worker's owner while that is away.
//!
//! It sleeps until a worker needs it: until the worker's poller has news, such as a peer that rings, or its beacon
//! says that work is under way. It is then *alert*, and looks at the owner's count of progress calls every tick. If
//! that stands still while the need lasts, it *stands in*: progresses the worker, arms it, and sleeps on its poller
//! with no timeout, until the owner's next call. So an owner that computes between short messages never meets it.
//!
//! An owner that only waits for a processor is not away. So unless it has been computing, the thread first takes its
//! own place in that queue.
//!
//! The same sleep ends when someone asks for a snapshot, or one is due for a report.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ucs::os::{self, Event, thread};
use ucs::{Result, Settings, lock};

use super::census::Census;
use super::core::{Core, Visit};
use super::inquiries::Inquiries;
use super::recorder::Recorder;
use crate::reactor::{Clock, DOZE};
use crate::stamp::Stamp;

/// How long an owner may be away while there is a need. Each tick interrupts whoever shares the processor, so after
/// a few they come half as often.
const TICK: Duration = Duration::from_millis(1);
const STEADY: u32 = 8;
/// The most ticks for which it stays alert for nothing, when needs keep coming back.
const LONGEST_ALERT: u32 = 64;
/// A yield that takes less than this has found no queue for the processor. An owner gets this many turns in one.
const NO_QUEUE: Duration = Duration::from_micros(200);
const TURNS: u32 = 3;
/// How long it polls a worker after the last work, as a peer's next step is seldom far behind.
const LINGER: Duration = Duration::from_micros(50);

struct Served {
    core: Arc<Core>,
    state: Attention,
    /// The owner's count when it was last looked at, and when that was.
    polls: u32,
    seen: Instant,
    /// The processor time that the application had used by then.
    used: Duration,
}

#[derive(Clone, Copy)]
enum Attention {
    /// It was last alert for this many ticks.
    Dozing {
        after: u32,
    },
    Alert {
        ticks: u32,
        least: u32,
    },
    Busy {
        until: Instant,
    },
    Asleep,
}

struct ThreadState {
    /// The thread holds this even while it sleeps, so that a worker is gone once it is removed.
    all_served: Mutex<Vec<Served>>,
    wanted: AtomicU32,
    stop: AtomicBool,
    event: Arc<Event>,
}

pub struct Service {
    shared: Arc<ThreadState>,
    thread: Option<JoinHandle<()>>,
    forks: u32,
}

impl Service {
    /// If the settings want no thread, it only keeps the list of workers.
    pub fn start(settings: &Settings) -> Result<Self> {
        Census::get();
        settings.report_directory.as_deref().map(Recorder::start).transpose()?;
        // Registering for the barrier is quick only before there is a second thread.
        thread::has_barrier_everywhere();
        let (all_served, wanted, stop) = Default::default();
        let shared =
            Arc::new(ThreadState { all_served, wanted, stop, event: Arc::new(Event::new()?) });
        let theirs = shared.clone();
        let thread = (settings.service_thread && Clock.simulated().is_none())
            .then(Inquiries::open)
            .map(|inquiries| thread::spawn("ucr-service", move || theirs.run(inquiries)))
            .transpose()?;
        Ok(Self { shared, thread, forks: os::fork_generation() })
    }

    /// What wakes the thread.
    pub fn event(&self) -> Arc<Event> {
        self.shared.event.clone()
    }

    fn all_served(&self) -> MutexGuard<'_, Vec<Served>> {
        self.shared.wanted.fetch_add(1, SeqCst);
        self.shared.event.set();
        let all_served = lock(&self.shared.all_served);
        self.shared.wanted.fetch_sub(1, SeqCst);
        all_served
    }

    pub fn add(&self, core: Arc<Core>) {
        self.all_served().push(Served {
            state: Attention::ALERT,
            polls: core.polls(),
            seen: Clock.now(),
            used: Duration::ZERO,
            core,
        });
    }

    pub fn remove(&self, core: &Arc<Core>) {
        self.all_served().retain(|served| !Arc::ptr_eq(&served.core, core));
    }

    /// Takes the thread's next step if it has one now, and returns whether it had.
    #[cfg(feature = "simulation")]
    pub fn simulate(&self) -> bool {
        lock(&self.shared.all_served)
            .iter()
            .for_each(|it| it.core.shared().simulate_alarm(Clock.now()));
        self.shared.step(|_| Some(Instant::now()), None).0
    }

    pub fn workers(&self) -> Vec<Arc<Core>> {
        self.all_served().iter().map(|served| served.core.clone()).collect()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.forks != os::fork_generation() {
            // The thread is the parent's.
            return std::mem::forget(thread);
        }
        self.shared.stop.store(true, SeqCst);
        self.shared.event.set();
        // A panic there has been reported already.
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Attention {
    const ALERT: Self = Self::Alert { ticks: 0, least: 1 };

    /// Whether the thread sleeps on the worker's poller.
    fn listens(self) -> bool {
        matches!(self, Self::Dozing { .. } | Self::Asleep)
    }
}

impl Served {
    fn deadline(&self) -> Option<Instant> {
        match self.state {
            Attention::Dozing { .. } => Some(self.seen + DOZE),
            Attention::Alert { ticks: ..STEADY, .. } => Some(self.seen + TICK),
            Attention::Alert { .. } => Some(self.seen + 2 * TICK),
            Attention::Busy { .. } => Some(self.seen),
            Attention::Asleep => None,
        }
    }

    fn step(&mut self, now: Instant, has_news: bool) {
        let (core, is_due) = (&self.core, self.deadline().is_some_and(|time| time <= now));
        let has_need = || {
            core.shared().beacon.is_lit()
                || os::sleep_on(&core.descriptors()[..1], Some(Instant::now()))[0]
        };
        let has_returned = core.take_return();
        self.state = match self.state {
            _ if has_returned => Attention::ALERT,
            Attention::Dozing { after } if has_news || core.shared().beacon.was_lit() => {
                let least =
                    if now < self.seen + 2 * TICK { (2 * after).min(LONGEST_ALERT) } else { 1 };
                Attention::Alert { ticks: 0, least }
            }
            Attention::Asleep if has_news => self.stand_in(now, now),
            _ if !is_due => return,
            Attention::Dozing { .. } if !self.is_away() => Attention::Dozing { after: 1 },
            Attention::Alert { ticks, least } => match has_need() {
                true if self.is_away() => self.stand_in(now, now),
                false if ticks + 1 >= least && core.shared().beacon.look_away() => {
                    Attention::Dozing { after: least }
                }
                _ => Attention::Alert { ticks: ticks.saturating_add(1), least },
            },
            Attention::Busy { until } => self.stand_in(now, until),
            Attention::Dozing { .. } | Attention::Asleep => self.stand_in(now, now),
        };
        core.tick();
        (self.polls, self.seen) = (core.polls(), Clock.now());
        if matches!(self.state, Attention::Dozing { .. } | Attention::Alert { .. }) {
            self.used = thread::time_of_others();
        }
        core.observe(self.seen, has_returned, self.used);
    }

    /// Whether the owner has made no progress call since the last look, though it could have.
    fn is_away(&self) -> bool {
        let has_stopped = || self.polls == self.core.polls();
        if !has_stopped() || thread::time_of_others() > self.used + TICK / 2 {
            self.core.shared().lag.note(Duration::ZERO);
            return has_stopped();
        }
        for _ in 0..TURNS {
            let start = Instant::now();
            std::thread::yield_now();
            let wait = start.elapsed();
            self.core.shared().lag.note(wait);
            if wait < NO_QUEUE || !has_stopped() {
                break;
            }
        }
        has_stopped()
    }

    fn stand_in(&self, now: Instant, until: Instant) -> Attention {
        match os::between_forks(|| self.core.visit(now >= until)) {
            Visit::Refused => Attention::ALERT,
            Visit::Worked => Attention::Busy { until: now + LINGER },
            Visit::Idle => Attention::Busy { until },
            Visit::Armed => Attention::Asleep,
        }
    }
}

impl ThreadState {
    fn run(&self, mut inquiries: Inquiries) {
        let mut record_at = Some(Instant::now());
        while !self.stop.load(SeqCst) {
            if self.wanted.load(SeqCst) > 0 {
                std::thread::yield_now();
                continue;
            }
            let own = [record_at, inquiries.deadline()];
            let until = |deadline| own.into_iter().chain([deadline]).flatten().min();
            let ((_, is_asked), now) = (self.step(until, inquiries.descriptor()), Instant::now());
            inquiries.step(is_asked, now);
            if record_at.is_some_and(|time| time <= now) {
                record_at = Recorder::record_if_due(now);
            }
        }
    }

    /// Sleeps until there is news or `until` the next deadline, and returns whether either has come, and whether
    /// someone asks on the socket for `inquiries`.
    fn step(
        &self,
        until: impl FnOnce(Option<Instant>) -> Option<Instant>,
        inquiries: Option<BorrowedFd>,
    ) -> (bool, bool) {
        let mut all_served = lock(&self.all_served);
        let deadline = all_served.iter().filter_map(Served::deadline).min();
        let pollers =
            all_served.iter().filter(|it| it.state.listens()).map(|it| it.core.descriptors()[0]);
        let sources: Vec<_> =
            [self.event.as_fd()].into_iter().chain(pollers).chain(inquiries).collect();
        let (mut news, now) = (os::sleep_on(&sources, until(deadline)), Clock.now());
        let is_asked = inquiries.and_then(|_| news.pop()) == Some(true);
        Stamp::advance(now);
        if !news.contains(&true) && deadline.is_none_or(|time| now < time) {
            return (false, is_asked);
        }
        let mut news = news.into_iter();
        if news.next() == Some(true) {
            self.event.take();
        }
        for served in all_served.iter_mut() {
            let has_news = served.state.listens() && news.next() == Some(true);
            served.step(now, has_news);
        }
        (true, is_asked)
    }
}
