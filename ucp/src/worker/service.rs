//! A context's service thread, which stands in for a worker's owner while that is away.
//!
//! It *watches* a worker whose owner is progressing it, by looking at a counter every tick. When the
//! counter stands still it *minds* the worker: progresses it, arms it, and sleeps on its poller with
//! no timeout. The owner's next call sets the thread watching again.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ucs::os::{self, Event, thread};
use ucs::{Result, lock};

use super::core::{Core, Visit};

/// How long an owner may be away. Each tick interrupts whoever shares the processor, so an owner that
/// has kept at it for a few is checked half as often.
const TICK: Duration = Duration::from_millis(1);
const STEADY: u32 = 8;
/// How long a minded worker is polled after its last work, as a peer's next step is seldom far behind.
const LINGER: Duration = Duration::from_micros(50);

struct Ward {
    core: Arc<Core>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Watched { polls: u32, at: Instant, streak: u32 },
    Busy { until: Instant },
    Asleep,
}

struct Board {
    /// The thread holds this even while it sleeps, so that a worker is gone once it is removed.
    wards: Mutex<Vec<Ward>>,
    wanted: AtomicU32,
    stop: AtomicBool,
    event: Arc<Event>,
}

pub struct Service {
    board: Arc<Board>,
    thread: Option<JoinHandle<()>>,
    forks: u32,
}

impl Service {
    /// Without a `thread` it only keeps the list of workers.
    pub fn start(thread: bool) -> Result<Self> {
        // Registering for the barrier is quick only before there is a second thread.
        thread::has_barrier_everywhere();
        let (wards, wanted, stop) = Default::default();
        let board = Arc::new(Board { wards, wanted, stop, event: Arc::new(Event::new()?) });
        let theirs = board.clone();
        let thread =
            thread.then(|| thread::spawn("ucr-service", move || theirs.run())).transpose()?;
        Ok(Self { board, thread, forks: os::fork_generation() })
    }

    /// What a returning owner sets.
    pub fn event(&self) -> Arc<Event> {
        self.board.event.clone()
    }

    fn wards(&self) -> MutexGuard<'_, Vec<Ward>> {
        self.board.wanted.fetch_add(1, SeqCst);
        self.board.event.set();
        let wards = lock(&self.board.wards);
        self.board.wanted.fetch_sub(1, SeqCst);
        wards
    }

    pub fn add(&self, core: Arc<Core>) {
        self.wards().push(Ward { state: State::watched(&core, Instant::now(), 0), core });
    }

    pub fn remove(&self, core: &Arc<Core>) {
        self.wards().retain(|ward| !Arc::ptr_eq(&ward.core, core));
    }

    pub fn workers(&self) -> Vec<Arc<Core>> {
        self.wards().iter().map(|ward| ward.core.clone()).collect()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.forks != os::fork_generation() {
            // The thread is the parent's.
            return std::mem::forget(thread);
        }
        self.board.stop.store(true, SeqCst);
        self.board.event.set();
        // A panic there has been reported already.
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl State {
    fn watched(core: &Core, now: Instant, streak: u32) -> Self {
        Self::Watched {
            polls: core.polls(),
            at: now + if streak < STEADY { TICK } else { 2 * TICK },
            streak,
        }
    }
}

impl Ward {
    fn step(&mut self, now: Instant, has_news: bool) {
        let core = &self.core;
        self.state = match self.state {
            _ if core.take_return() => State::watched(core, now, 0),
            State::Watched { at, .. } if now < at => return,
            State::Watched { polls, streak, .. } if polls != core.polls() => {
                core.tick();
                State::watched(core, now, streak.saturating_add(1))
            }
            State::Asleep if !has_news => return,
            state => {
                let until = if let State::Busy { until } = state { until } else { now };
                match os::between_forks(|| core.visit(now >= until)) {
                    Visit::Refused => State::watched(core, now, 0),
                    Visit::Worked => State::Busy { until: now + LINGER },
                    Visit::Idle => State::Busy { until },
                    Visit::Armed => State::Asleep,
                }
            }
        };
    }
}

impl Board {
    fn run(&self) {
        while !self.stop.load(SeqCst) {
            if self.wanted.load(SeqCst) > 0 {
                std::thread::yield_now();
                continue;
            }
            let mut wards = lock(&self.wards);
            let deadlines = wards.iter().filter_map(|ward| match ward.state {
                State::Watched { at, .. } => Some(at),
                State::Busy { .. } => Some(Instant::now()),
                State::Asleep => None,
            });
            let is_asleep = |ward: &Ward| matches!(ward.state, State::Asleep);
            let pollers =
                wards.iter().filter(|ward| is_asleep(ward)).map(|ward| ward.core.descriptors()[0]);
            let sources: Vec<_> = [self.event.as_fd()].into_iter().chain(pollers).collect();
            let mut news = os::sleep_on(&sources, deadlines.min()).into_iter();
            if news.next() == Some(true) {
                self.event.take();
            }
            let now = Instant::now();
            for ward in wards.iter_mut() {
                let has_news = is_asleep(ward) && news.next() == Some(true);
                ward.step(now, has_news);
            }
        }
    }
}
