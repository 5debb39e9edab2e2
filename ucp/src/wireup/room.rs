//! Whether the process has descriptors and memory for one more connection. That is asked before a handshake ends,
//! since from then on the other side may report sends as complete.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use ucs::os::{self, Mapping, PassingProbe};
use ucs::{OsContext, Result, log};

/// The descriptors that opening a link may need for a moment.
const DESCRIPTORS: usize = 4;
const MEMORY: usize = 4 << 20;
/// Without a limit of its own the process lacks memory only if the whole host does, which is tried this often.
const MEMORY_TRIAL: Duration = Duration::from_millis(10);
/// How long the kernel refuses to pass descriptors before the user is told.
const REFUSAL_WARNING: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Headroom {
    had_memory_at: Option<Instant>,
    probe: Option<PassingProbe>,
    refused_since: Option<Instant>,
}

impl Headroom {
    /// For a worker that takes calls from its own host.
    pub fn with_probe() -> Result<Self> {
        Ok(Self { probe: Some(PassingProbe::new().os("create a socket")?), ..Self::default() })
    }

    /// Whether a new link could pass its shared memory to its peer, as it could the `sample`. When a full host connects
    /// it often cannot, until peers have taken theirs. A caller that waits for that in the kernel's queue costs nothing.
    pub fn can_pass(&mut self, sample: BorrowedFd<'_>) -> bool {
        if !self.probe.as_ref().is_some_and(|probe| probe.would_refuse(sample)) {
            self.refused_since = None;
            return true;
        }
        if self.refused_since.get_or_insert_with(Instant::now).elapsed() > REFUSAL_WARNING {
            self.refused_since = None;
            log!(
                Warn,
                "callers wait, as too many descriptors are on their way between processes; raise `ulimit -n`"
            );
        }
        false
    }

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
