//! Gathering a round's copies into one batch for each context.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use ucs::{Result, lock};
use uct::{Pending, Sleep};

use crate::copy::batch::Batch;
use crate::copy::copier::Copier;
use crate::copy::streams::{Lane, Move};

/// A copy that takes longer than this is waiting for the application's kernels, and is not spun on.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(500);

/// A batch takes the GPU some 7 µs however little it holds. So while one is under way, fewer bytes than
/// this wait for more to join them, for at most this long.
const FULL: u64 = 4 << 20;
const LINGER: Duration = Duration::from_micros(30);

struct Gathered<T> {
    copier: Arc<Copier>,
    moves: Vec<Move>,
    len: u64,
    tags: Vec<T>,
}

/// Copies on their way, each with a tag that is handed back when it has ended. Dropping this waits
/// for those that were issued, as the tags keep their memory mapped.
pub struct Batches<T> {
    gathered: Vec<Gathered<T>>,
    /// Each with its context's id.
    issued: Vec<(u64, Arc<Mutex<Batch>>, Vec<T>)>,
    /// That of the latest batch. Batches that overlap take an even number and the next in turn: on one
    /// stream, the GPU would idle between them.
    lane: u64,
    last_event: Instant,
}

impl<T> Batches<T> {
    pub fn new() -> Self {
        static LANES: AtomicU64 = AtomicU64::new(2);
        let lane = LANES.fetch_add(2, Relaxed);
        Self { gathered: Vec::new(), issued: Vec::new(), lane, last_event: Instant::now() }
    }

    /// # Safety
    /// The memory and the context stay valid until `tag` is handed back.
    pub unsafe fn add(&mut self, copier: &Arc<Copier>, moves: &[Move], tag: T) {
        let len = moves.iter().map(|copy| copy.order.len).sum();
        let has_room =
            |batch: &&mut Gathered<T>| Arc::ptr_eq(&batch.copier, copier) && batch.len < FULL;
        match self.gathered.iter_mut().rfind(has_room) {
            Some(batch) => {
                batch.len += len;
                batch.moves.extend(moves);
                batch.tags.push(tag);
            }
            None => {
                let (copier, moves) = (copier.clone(), moves.to_vec());
                self.gathered.push(Gathered { copier, moves, len, tags: vec![tag] });
            }
        }
    }

    /// Whether copies of these lengths, and those gathered, had better wait for the next batch.
    pub fn should_linger(&self, now: Instant, more: impl Iterator<Item = u64>) -> bool {
        let gathered = self.gathered.iter().map(|batch| batch.len);
        !self.issued.is_empty()
            && now < self.last_event + LINGER
            && gathered.chain(more).sum::<u64>() < FULL
    }

    /// Issues what has been gathered, and returns the new batches.
    pub fn issue(&mut self) -> impl Iterator<Item = &Arc<Mutex<Batch>>> {
        let before = self.issued.len();
        for Gathered { copier, moves, tags, .. } in self.gathered.drain(..) {
            self.lane = if self.issued.is_empty() { self.lane & !1 } else { self.lane ^ 1 };
            let context = copier.context.id;
            // SAFETY: the callers of `add` vouched for the moves.
            let batch = unsafe { Batch::start(copier, Lane::Device(self.lane), moves) };
            self.issued.push((context, Arc::new(batch.into()), tags));
            self.last_event = Instant::now();
        }
        self.issued[before..].iter().map(|(_, batch, _)| batch)
    }

    /// Hands back the tags of the copies that have not been issued, and now will not be.
    pub fn abandon(&mut self) -> impl Iterator<Item = T> {
        self.gathered.drain(..).flat_map(|batch| batch.tags)
    }

    /// The tags of a batch that has ended, and how.
    pub fn next_ended(&mut self) -> Option<(Vec<T>, Result<()>)> {
        // Batches of one context end about in order, so one behind another is not worth asking about.
        let mut blocked = None;
        for (index, (context, batch, _)) in self.issued.iter().enumerate() {
            let polled = (blocked.replace(*context) != Some(*context)).then(|| lock(batch).poll());
            if let Some(Poll::Ready(outcome)) = polled {
                self.last_event = Instant::now();
                return Some((self.issued.remove(index).2, outcome));
            }
        }
        None
    }

    pub fn is_empty(&self) -> bool {
        self.gathered.is_empty() && self.issued.is_empty()
    }

    pub fn sleep(&self, now: Instant) -> Sleep {
        match self.is_empty() {
            true => Sleep::Yes,
            false if now < self.last_event + SPIN => Sleep::No,
            false => Sleep::Until(now + NAP),
        }
    }
}

impl<T> Drop for Batches<T> {
    fn drop(&mut self) {
        while !self.issued.is_empty() {
            if self.next_ended().is_none() {
                std::thread::yield_now();
            }
        }
    }
}
