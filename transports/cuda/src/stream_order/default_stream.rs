//! Following a context's default stream, for a limited time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::{Result, lock};

use super::word::{Word, Words};
use crate::driver::binding::Bound;
use crate::driver::stream::{DEFAULT, is_capturing, is_idle};

/// A stream that stands still for this long is taken to be waiting for the transfer.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// The words that the stream may not have reached, oldest first, and when it was last seen to move.
#[derive(Default)]
pub struct DefaultStream(Mutex<(VecDeque<Arc<Word>>, Option<Instant>)>);

pub enum Progress {
    Idle,
    /// The word is reached when its present work has ended.
    Busy(Arc<Word>),
    /// A graph capture forbids its use, or it stands still.
    Unknown,
}

impl DefaultStream {
    /// The context of `words` is bound.
    pub fn follow(&self, words: &Arc<Words>, bound: &Bound) -> Result<Progress> {
        // SAFETY: a context is current.
        unsafe {
            if self.stands_still() || is_capturing(DEFAULT)? {
                return Ok(Progress::Unknown);
            } else if is_idle(DEFAULT)? {
                return Ok(Progress::Idle);
            }
            let (word, (awaited, moved)) = (words.take(bound)?, &mut *lock(&self.0));
            word.follow(DEFAULT)?;
            awaited.push_back(word.clone());
            moved.get_or_insert_with(Instant::now);
            Ok(Progress::Busy(word))
        }
    }

    /// Whether it has reached none of its words for too long.
    pub fn stands_still(&self) -> bool {
        let (awaited, moved) = &mut *lock(&self.0);
        while awaited.front().is_some_and(|word| word.is_reached()) {
            awaited.pop_front();
            *moved = (!awaited.is_empty()).then(Instant::now);
        }
        moved.is_some_and(|since| since.elapsed() >= PATIENCE)
    }
}
