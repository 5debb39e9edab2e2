//! State behind a biased lock, which costs its usual thread no locked instruction.

use std::cell::RefCell;

use ucs::biased_lock::BiasedLock;

pub struct Locked<T> {
    lock: BiasedLock,
    state: RefCell<T>,
}

// SAFETY: the cell is borrowed only under the lock.
unsafe impl<T: Send> Sync for Locked<T> {}

impl<T> Locked<T> {
    pub fn new(state: T) -> Self {
        Self { lock: BiasedLock::default(), state: RefCell::new(state) }
    }

    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _guard = self.lock.lock(|| ());
        work(&mut self.state.borrow_mut())
    }

    /// Does nothing if another thread is inside.
    pub fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _guard = self.lock.try_lock(|| ())?;
        Some(work(&mut self.state.borrow_mut()))
    }
}
