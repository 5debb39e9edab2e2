//! A list of things that hold GPU memory, from which those that have not been used for a while are
//! dropped.

use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use ucs::{Result, lock};

use crate::background::Background;

const UNUSED_FOR: Duration = Duration::from_millis(500);

pub struct Recent<T> {
    /// Each with the time of its last use.
    items: Mutex<Vec<(T, Instant)>>,
    /// It has a job while `is_trimmed`.
    thread: OnceLock<Background>,
    is_trimmed: Mutex<bool>,
}

impl<T: Send> Recent<T> {
    pub const fn new() -> Self {
        Self {
            items: Mutex::new(Vec::new()),
            thread: OnceLock::new(),
            is_trimmed: Mutex::new(false),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Vec<(T, Instant)>> {
        lock(&self.items)
    }

    pub fn add(&'static self, item: T) -> Result<()> {
        let mut is_trimmed = lock(&self.is_trimmed);
        if !*is_trimmed {
            self.thread.get_or_init(Background::default).run(|| self.trim())?;
        }
        *is_trimmed = true;
        self.lock().push((item, Instant::now()));
        Ok(())
    }

    fn trim(&self) {
        loop {
            std::thread::sleep(UNUSED_FOR);
            let (mut is_trimmed, mut items) = (lock(&self.is_trimmed), self.lock());
            items.retain(|it| it.1.elapsed() < UNUSED_FOR);
            if items.is_empty() {
                return *is_trimmed = false;
            }
        }
    }
}
