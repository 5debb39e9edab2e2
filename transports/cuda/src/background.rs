//! A thread for calls that may wait for the application's work, which no worker may.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ucs::{Result, lock};

/// How long the thread waits for another job before it ends.
const LINGER: Duration = Duration::from_millis(500);

/// The queue is `Some` while the thread runs.
type Jobs = (Mutex<Option<VecDeque<Box<dyn FnOnce() + Send>>>>, Condvar);

/// Runs jobs in order, on a thread that exists only while there are some.
#[derive(Default)]
pub struct Background(Arc<Jobs>);

impl Background {
    /// Queues `job`. If no thread can be had, what it owns is leaked, as the GPU may still use that.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let (mut queue, jobs) = (lock(&self.0.0), self.0.clone());
        if queue.is_none()
            && let Err(error) = ucs::os::thread::spawn("ucr-cuda", move || work(&jobs))
        {
            std::mem::forget(job);
            return Err(error);
        }
        queue.get_or_insert_default().push_back(Box::new(job));
        self.0.1.notify_one();
        Ok(())
    }
}

fn work((queue, added): &Jobs) {
    loop {
        let is_empty = |queue: &mut Option<VecDeque<_>>| queue.iter().all(VecDeque::is_empty);
        let waited = added.wait_timeout_while(lock(queue), LINGER, is_empty);
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        let Some(job) = queue.as_mut().and_then(VecDeque::pop_front) else { return *queue = None };
        drop(queue);
        job();
    }
}
