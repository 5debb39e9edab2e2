//! The times at which the transport's thread must look at something.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use ucs::os::Alarm;
use ucs::{Result, lock};

pub struct Timers<T> {
    due: Mutex<BTreeMap<Instant, Vec<Weak<T>>>>,
    alarm: Alarm,
}

impl<T> Timers<T> {
    pub fn new() -> Result<Self> {
        Ok(Self { due: Mutex::default(), alarm: Alarm::new()? })
    }

    /// It has an edge when one is due.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }

    pub fn set(&self, time: Instant, subject: &Arc<T>) {
        let mut due = lock(&self.due);
        if due.first_key_value().is_none_or(|(first, _)| time < *first) {
            self.alarm.set(time);
        }
        due.entry(time).or_default().push(Arc::downgrade(subject));
    }

    /// Those whose time has come, and that are still there.
    pub fn take_due(&self, now: Instant) -> Vec<Arc<T>> {
        let mut due = lock(&self.due);
        let later = due.split_off(&now);
        later.keys().take(1).for_each(|next| self.alarm.set(*next));
        std::mem::replace(&mut *due, later).values().flatten().filter_map(Weak::upgrade).collect()
    }
}
