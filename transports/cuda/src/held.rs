//! Driver calls that the application may hold up for as long as a gate is shut.
//!
//! `cudaFree` and a kernel's first launch wait for the work in their context, and meanwhile block other
//! threads' launches, copies, pinning, new streams and `cuCtxGetFlags` there. Queries, stream memory
//! operations, IPC handles and virtual memory go on. A thread that a gate depends on therefore makes no
//! blocked call itself: it does [without](crate::context::Context::unless_gated), or uses what is here.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ucs::os::thread::spawn;
use ucs::{Result, lock};

use crate::word::Word;

/// A call that takes longer than this is taken to be held up.
const PATIENCE: Duration = Duration::from_millis(100);

/// Makes calls on another thread, so that their caller can stop waiting. It holds the one that is late.
#[derive(Default)]
pub struct Errands(Option<JoinHandle<()>>);

impl Errands {
    /// The result of `call`, unless it or an earlier one is held up. It may then still be made later.
    pub fn run<T: Send + 'static>(
        &mut self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if self.0.as_ref().is_some_and(|late| !late.is_finished()) {
            return None;
        }
        let (sender, receiver) = mpsc::channel();
        let thread = spawn("ucr-cuda-errand", move || _ = sender.send(call())).ok()?;
        let result = receiver.recv_timeout(PATIENCE).ok();
        self.0 = result.is_none().then_some(thread);
        result
    }
}

struct Watchdog {
    /// The words of the calls that are being made, each with its deadline.
    calls: Vec<(Arc<Word>, Instant)>,
    last_deadline: Instant,
}

/// It is `Some` while the thread runs.
static WATCHDOG: Mutex<Option<Watchdog>> = Mutex::new(None);

/// Makes `call`, and reaches `word` if that is held up: whoever holds it may be waiting for the word.
pub fn reaching_if_held(word: &Arc<Word>, call: impl FnOnce() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut held = lock(&WATCHDOG);
    if held.is_none() {
        spawn("ucr-cuda-dog", watch)?;
    }
    let watchdog = held.get_or_insert(Watchdog { calls: Vec::new(), last_deadline: deadline });
    watchdog.calls.push((word.clone(), deadline));
    watchdog.last_deadline = deadline;
    drop(held);
    let outcome = call();
    if let Some(watchdog) = &mut *lock(&WATCHDOG) {
        watchdog.calls.retain(|(other, _)| !Arc::ptr_eq(other, word));
    }
    outcome
}

fn watch() {
    loop {
        std::thread::sleep(PATIENCE);
        let (mut held, now) = (lock(&WATCHDOG), Instant::now());
        let Some(Watchdog { calls, last_deadline }) = &mut *held else { return };
        calls.extract_if(.., |(_, deadline)| *deadline <= now).for_each(|(word, _)| word.reach());
        if calls.is_empty() && *last_deadline <= now {
            *held = None;
            return;
        }
    }
}
