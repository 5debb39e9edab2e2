//! Seeing whether a rank that is waited for in shared memory still lives.
//!
//! That takes a connection, which the collective itself does not need. So an attempt that fails with
//! the rank alive fails nothing, and is made again.

use std::time::{Duration, Instant};

use ucp::{Endpoint, Request};
use ucs::{ErrorKind, Result};

/// The least time between two attempts.
const RETRY: Duration = Duration::from_secs(1);

struct Attempt {
    _watching: Request,
    endpoint: Endpoint,
    start: Instant,
}

#[derive(Default)]
pub struct Liveness(Option<Attempt>);

impl Liveness {
    /// Fails if the rank is lost. `connect` makes a new endpoint to it.
    pub fn check(&mut self, connect: impl FnOnce() -> Result<Endpoint>) -> Result<()> {
        let Attempt { endpoint, start, .. } = match &mut self.0 {
            Some(attempt) => attempt,
            none => {
                let (start, endpoint) = (Instant::now(), connect()?);
                none.insert(Attempt { _watching: endpoint.watch().start(), endpoint, start })
            }
        };
        let Some(cause) = endpoint.failure() else { return Ok(()) };
        // A call to a process that is gone is refused at once, and one to a stopped process times out.
        let timeout = endpoint.worker().context().settings().connect_timeout;
        match cause.kind() {
            ErrorKind::OutOfResources if start.elapsed() < RETRY => {}
            ErrorKind::OutOfResources => self.0 = None,
            ErrorKind::Unreachable if start.elapsed() >= timeout => self.0 = None,
            _ => return Err(cause),
        }
        Ok(())
    }
}
