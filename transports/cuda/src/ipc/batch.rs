//! Gathering a round's copies into one batch for each context.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ucs::Result;
use uct::{Pending, Sleep};

use crate::context::Context;
use crate::plan::Move;
use crate::queue::{self, Lane, Ticket};

/// A copy that takes longer than this is waiting for the application's kernels, and is not spun on.
const SPIN: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(500);

/// A batch takes the GPU some 7 µs however little it holds. So while one is under way, fewer bytes than
/// this wait for more to join them, for at most this long.
const FULL: u64 = 4 << 20;
const LINGER: Duration = Duration::from_micros(30);

struct Gathered<T> {
    context: Arc<Context>,
    moves: Vec<Move>,
    len: u64,
    tags: Vec<T>,
}

/// Copies on their way, each with a tag that is handed back when it has ended. Dropping this waits
/// for those that were issued, as the tags keep their memory mapped.
pub struct Batches<T> {
    gathered: Vec<Gathered<T>>,
    issued: Vec<(Ticket, Vec<T>)>,
    /// That of the latest batch. Batches that overlap take the two in turn.
    lane: Lane,
    last_event: Instant,
}

impl<T> Batches<T> {
    pub fn new() -> Self {
        Self {
            gathered: Vec::new(),
            issued: Vec::new(),
            lane: Lane::Device,
            last_event: Instant::now(),
        }
    }

    /// # Safety
    /// The memory and the context stay valid until `tag` is handed back.
    pub unsafe fn add(&mut self, context: &Arc<Context>, moves: &[Move], tag: T) {
        let len = moves.iter().map(|copy| copy.order.len).sum();
        let has_room =
            |batch: &&mut Gathered<T>| Arc::ptr_eq(&batch.context, context) && batch.len < FULL;
        match self.gathered.iter_mut().rfind(has_room) {
            Some(batch) => {
                batch.len += len;
                batch.moves.extend(moves);
                batch.tags.push(tag);
            }
            None => self.gathered.push(Gathered {
                context: context.clone(),
                moves: moves.to_vec(),
                len,
                tags: vec![tag],
            }),
        }
    }

    /// Whether copies of these lengths, and those gathered, had better wait for the next batch.
    pub fn should_linger(&self, now: Instant, more: impl Iterator<Item = u64>) -> bool {
        let gathered = self.gathered.iter().map(|batch| batch.len);
        !self.issued.is_empty()
            && now < self.last_event + LINGER
            && gathered.chain(more).sum::<u64>() < FULL
    }

    /// Issues what has been gathered, and returns the new tickets.
    pub fn issue(&mut self) -> impl Iterator<Item = &Ticket> {
        let before = self.issued.len();
        for Gathered { context, moves, tags, .. } in self.gathered.drain(..) {
            let is_taken = self.lane == Lane::Device && !self.issued.is_empty();
            self.lane = if is_taken { Lane::Beside } else { Lane::Device };
            // SAFETY: the callers of `add` vouched for the moves.
            self.issued.push((unsafe { queue::issue(context, self.lane, &moves) }, tags));
            self.last_event = Instant::now();
        }
        self.issued[before..].iter().map(|(ticket, _)| ticket)
    }

    /// Hands back the tags of the copies that have not been issued, and now will not be.
    pub fn abandon(&mut self) -> impl Iterator<Item = T> {
        self.gathered.drain(..).flat_map(|batch| batch.tags)
    }

    /// The tags of a batch that has ended, and how.
    pub fn next_ended(&mut self) -> Option<(Vec<T>, Result<()>)> {
        // Batches of one context end about in order, so one behind another is not worth asking about.
        let mut blocked = None;
        for (index, (ticket, _)) in self.issued.iter_mut().enumerate() {
            if blocked == Some(Arc::as_ptr(&ticket.context)) {
                continue;
            }
            if let Poll::Ready(outcome) = ticket.poll() {
                self.last_event = Instant::now();
                return Some((self.issued.remove(index).1, outcome));
            }
            blocked = Some(Arc::as_ptr(&ticket.context));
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
