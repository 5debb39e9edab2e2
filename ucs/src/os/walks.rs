//! Keeps `fork` apart from this library's walks over the loaded libraries.
//!
//! The C library does not release the lock of `dl_iterate_phdr` in a child, which would then hang in its
//! first `dlopen`. Every program under `ucr run` has these handlers, so unlike those of [`fork`](super::fork)
//! they take no lock and use no thread-local storage, for which they would need the loader.

use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

static WALKS: AtomicIsize = AtomicIsize::new(0);
static FORKS: AtomicIsize = AtomicIsize::new(0);

/// Other threads' forks wait while it lives.
pub struct Walk(());

impl Walk {
    pub fn begin() -> Self {
        static HOOKED: AtomicBool = AtomicBool::new(false);
        if !HOOKED.swap(true, SeqCst) {
            // SAFETY: the handlers are functions that live as long as the library.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        }
        let mut walk = None;
        wait_until(|| {
            walk = Some(Self::count()).filter(|_| FORKS.load(SeqCst) == 0);
            walk.is_some()
        });
        walk.unwrap_or_else(Self::count)
    }

    fn count() -> Self {
        WALKS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Walk {
    fn drop(&mut self) {
        WALKS.fetch_sub(1, SeqCst);
    }
}

/// Gives up in time, as either side may hold a lock that the other needs.
fn wait_until(mut is_ready: impl FnMut() -> bool) {
    let mut start = None;
    while !is_ready() && start.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(1) {
        std::thread::sleep(Duration::from_micros(20));
    }
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    wait_until(|| WALKS.load(SeqCst) <= 0);
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS.store(0, SeqCst);
    WALKS.store(0, SeqCst);
}
