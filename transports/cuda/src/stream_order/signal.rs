//! Waiting for the application's streams to reach a point, and waking a sleeper when they have.
//!
//! The driver's callbacks would do, but it blocks their caller once some fifty are queued. So a thread
//! watches the words, for as long as anyone sleeps on one. It looks less often the longer nothing happens.

use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ucs::{Result, lock};

use super::word::Word;
use crate::driver::context::HealthCheck;

/// The watcher sleeps for this part of the time since something last happened, within these bounds.
const PAUSE_DIVISOR: u32 = 16;
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);
/// A stream that has failed writes nothing, so sleepers are woken this often to find out.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

struct Watcher {
    watched: Vec<Weak<Shared>>,
    last_event: Instant,
}

/// It is `Some` while the thread runs.
static WATCHER: Mutex<Option<Watcher>> = Mutex::new(None);
static EVENT: Condvar = Condvar::new();

struct Shared {
    words: Vec<Arc<Word>>,
    waker: Mutex<Option<Waker>>,
}

impl Shared {
    fn awaited(&self) -> Option<&Arc<Word>> {
        self.words.iter().find(|word| !word.is_reached())
    }
}

/// Ready once all of its words are reached. It may be dropped before that.
pub struct Signal {
    shared: Arc<Shared>,
    watched: bool,
    health: HealthCheck,
}

impl Signal {
    pub fn new(words: Vec<Arc<Word>>) -> Self {
        let shared = Arc::new(Shared { words, waker: Mutex::new(None) });
        Self { shared, watched: false, health: HealthCheck::new() }
    }
}

impl uct::Pending for Signal {
    fn poll(&mut self) -> Poll<Result<()>> {
        let Some(word) = self.shared.awaited() else { return Poll::Ready(Ok(())) };
        self.health.check(word.context())?;
        Poll::Pending
    }

    fn wake(&mut self, waker: &Waker) -> bool {
        *lock(&self.shared.waker) = Some(waker.clone());
        if !self.watched {
            let mut watcher = lock(&WATCHER);
            if watcher.is_none() && ucs::os::thread::spawn("ucr-cuda-watch", watch).is_err() {
                return false;
            }
            let now = Instant::now();
            let watcher = watcher.get_or_insert(Watcher { watched: Vec::new(), last_event: now });
            watcher.watched.push(Arc::downgrade(&self.shared));
            (watcher.last_event, self.watched) = (now, true);
            EVENT.notify_one();
        }
        self.shared.awaited().is_some()
    }
}

/// Tells the watcher that a stream has been let go, and may soon reach its next word.
pub fn poll_sooner() {
    if let Some(watcher) = lock(&WATCHER).as_mut().filter(|watcher| !watcher.watched.is_empty()) {
        watcher.last_event = Instant::now();
        EVENT.notify_one();
    }
}

fn watch() {
    // SAFETY: the call takes no pointer. The kernel would otherwise add 50 µs to each pause.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000) };
    let mut next_check = Instant::now() + CHECK_INTERVAL;
    let mut held = lock(&WATCHER);
    while let Some(Watcher { watched, last_event }) = &mut *held {
        let (now, mut wakers) = (Instant::now(), Vec::new());
        let check = now >= next_check;
        watched.retain(|shared| {
            let Some(shared) = shared.upgrade() else { return false };
            let awaited = shared.awaited().is_some();
            if check || !awaited {
                wakers.extend(lock(&shared.waker).clone());
            }
            awaited
        });
        if check {
            next_check = now + CHECK_INTERVAL;
        }
        let quiet = now.saturating_duration_since(*last_event);
        let pause = match watched.is_empty() {
            true => CHECK_INTERVAL,
            false => (quiet / PAUSE_DIVISOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        };
        if !wakers.is_empty() {
            drop(held);
            wakers.into_iter().for_each(Waker::wake);
            held = lock(&WATCHER);
        } else if watched.is_empty() && quiet >= CHECK_INTERVAL {
            *held = None;
        } else {
            held = EVENT.wait_timeout(held, pause).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
