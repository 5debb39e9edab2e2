//! Whether the process has descriptors and memory for one more connection. That is asked before a handshake ends,
//! since from then on the other side may report sends as complete.

use std::time::{Duration, Instant};

use ucs::Result;
use ucs::os::{self, Mapping};

/// The descriptors that opening a link may need for a moment.
const DESCRIPTORS: usize = 4;
const MEMORY: usize = 4 << 20;
/// Without a limit of its own the process lacks memory only if the whole host does, which is tried this often.
const MEMORY_TRIAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Room {
    had_memory_at: Option<Instant>,
}

impl Room {
    /// Fails unless a link can be opened.
    pub fn check_for_link(&mut self) -> Result<()> {
        self.check(DESCRIPTORS)
    }

    /// Fails unless a caller can be taken, and leaves room for those in mid-handshake to finish.
    pub fn check_for_caller(&mut self) -> Result<()> {
        self.check(2 * DESCRIPTORS)
    }

    fn check(&mut self, descriptors: usize) -> Result<()> {
        let room = os::check_descriptors(descriptors).and_then(|()| self.check_memory());
        room.map_err(|cause| cause.context("no room to connect"))
    }

    fn check_memory(&mut self) -> Result<()> {
        if self.had_memory_at.is_none_or(|time| time.elapsed() > MEMORY_TRIAL)
            || os::is_memory_limited()
        {
            Mapping::private(MEMORY)?;
            self.had_memory_at = Some(Instant::now());
        }
        Ok(())
    }
}
