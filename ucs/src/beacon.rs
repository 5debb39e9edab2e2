//! Tells a watcher that there is work for it, and says when it must be woken to see that.

use std::sync::atomic::Ordering::SeqCst;

#[cfg(loom)]
use loom::sync::atomic::AtomicU8;
#[cfg(not(loom))]
use std::sync::atomic::AtomicU8;

const LIT: u8 = 1;
/// The watcher has been woken, and will look again of its own accord.
const HEEDED: u8 = 2;

/// It starts dark, with its watcher asleep.
#[derive(Default)]
pub struct Beacon(AtomicU8);

impl Beacon {
    /// Lights it, and returns whether the watcher must be woken.
    #[must_use]
    pub fn light(&self) -> bool {
        self.0.fetch_or(LIT | HEEDED, SeqCst) & HEEDED == 0
    }

    /// The work is done.
    pub fn put_out(&self) {
        self.0.fetch_and(!LIT, SeqCst);
    }

    /// Whether there is work.
    pub fn is_lit(&self) -> bool {
        self.0.load(SeqCst) & LIT != 0
    }

    /// Whether it has been lit since the watcher last looked away.
    pub fn was_lit(&self) -> bool {
        self.0.load(SeqCst) != 0
    }

    /// For the watcher: returns whether it may sleep until it is woken.
    #[must_use]
    pub fn look_away(&self) -> bool {
        matches!(self.0.compare_exchange(HEEDED, 0, SeqCst, SeqCst), Ok(_) | Err(0))
    }
}

#[cfg(all(test, loom))]
mod tests {
    use loom::sync::Arc;

    use super::Beacon;

    #[test]
    fn loom_a_watcher_never_sleeps_unwoken_on_a_lit_beacon() {
        loom::model(|| {
            let beacon = Arc::new(Beacon::default());
            assert!(beacon.light());
            let theirs = beacon.clone();
            let watcher = loom::thread::spawn(move || theirs.look_away());
            beacon.put_out();
            let is_woken = beacon.light();
            assert_eq!(watcher.join().unwrap(), is_woken);
            assert!(beacon.is_lit());
        });
    }
}
