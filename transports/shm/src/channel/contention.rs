//! Whether the two ends are fit to copy a long message through the ring together.
//!
//! A worker counts the peers with which it has exchanged long messages in the last second or two. Beside the
//! ring that it writes, each end says whether those are many, and on which processor it last ran.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use uct::Contention;

use super::idle_timer::IdleTimer;
use crate::ring::FEW;

/// In a note: its writer has many such peers. The bits below hold one more than its processor, and those
/// above its process.
const CROWDED: u64 = 1 << 31;

/// A worker's peers with long messages.
pub(super) struct LongPeers {
    count: AtomicU32,
    process: u32,
}

impl Default for LongPeers {
    fn default() -> Self {
        Self { count: 0.into(), process: std::process::id() }
    }
}

/// One channel's long messages.
pub(super) struct LongMessages {
    peers: Arc<LongPeers>,
    count: Cell<u32>,
    is_counted: Cell<bool>,
    idle: IdleTimer,
}

impl LongMessages {
    pub(super) fn new(peers: Arc<LongPeers>) -> Self {
        Self { peers, count: 0.into(), is_counted: false.into(), idle: IdleTimer::default() }
    }

    /// Counts one, and returns this end's note for the peer.
    pub(super) fn add(&self) -> u64 {
        self.count.set(self.count.get().wrapping_add(1));
        if !self.is_counted.replace(true) {
            self.peers.count.fetch_add(1, Relaxed);
        }
        // SAFETY: the call takes no pointer. Where it fails, its -1 gives zero.
        let processor = (unsafe { libc::sched_getcpu() } + 1) as u64;
        let crowded = if self.peers.count.load(Relaxed) > FEW { CROWDED } else { 0 };
        u64::from(self.peers.process) << 32 | crowded | processor
    }

    /// Returns whether they have now ceased, which withdraws the note.
    pub(super) fn have_ceased(&mut self, now: Instant) -> bool {
        let have_ceased = self.idle.has_expired(self.count.get(), now);
        if have_ceased {
            self.uncount();
        }
        have_ceased
    }

    pub(super) fn idle(&self) -> &IdleTimer {
        &self.idle
    }

    fn uncount(&self) {
        self.peers.count.fetch_sub(self.is_counted.take().into(), Relaxed);
    }
}

impl Drop for LongMessages {
    fn drop(&mut self) {
        self.uncount();
    }
}

/// What the two ends' notes come to. Workers of one process are often on one processor just because one thread
/// calls both in turn, and then neither waits for a time slice.
pub(super) fn between(ours: u64, theirs: u64) -> Contention {
    let is_same_processor = ours as u32 != 0 && ours as u32 == theirs as u32;
    match (ours | theirs) & CROWDED {
        0 if is_same_processor && ours != theirs => Contention::SharedCore,
        0 => Contention::None,
        _ => Contention::ManyPeers,
    }
}
