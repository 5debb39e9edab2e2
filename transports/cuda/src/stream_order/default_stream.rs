//! Following a context's default stream, for a limited time.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::{Result, lock};

use super::word::{Word, Words};
use crate::driver::binding::Bound;
use crate::driver::stream::{DEFAULT, is_capturing, is_idle};

/// A stream that stands still for this long is taken to be waiting for the transfer.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// The oldest word that the stream may not have reached, and when waiting for it ends.
#[derive(Default)]
pub struct DefaultStream(Mutex<Option<(Arc<Word>, Instant)>>);

pub enum Progress {
    Idle,
    /// The word is reached when its present work has ended, and is worth waiting for until then.
    Busy(Arc<Word>, Instant),
    /// A graph capture forbids its use, or it has been waited for in vain.
    Unknown,
}

impl DefaultStream {
    /// The context of `words` is bound.
    pub fn follow(&self, words: &Arc<Words>, bound: &Bound) -> Result<Progress> {
        let (mut oldest, now) = (lock(&self.0), Instant::now());
        oldest.take_if(|(word, _)| word.is_reached());
        // SAFETY: a context is current.
        unsafe {
            if oldest.as_ref().is_some_and(|(_, end)| *end <= now) || is_capturing(DEFAULT)? {
                return Ok(Progress::Unknown);
            } else if is_idle(DEFAULT)? {
                return Ok(Progress::Idle);
            }
            let word = words.take(bound)?;
            word.follow(DEFAULT)?;
            let end = oldest.get_or_insert((word.clone(), now + PATIENCE)).1;
            Ok(Progress::Busy(word, end))
        }
    }
}
