//! From the snapshots of many processes to who waits for whom, and why nobody goes on. It does no I/O.

mod findings;
mod graph;
mod job;
mod phrases;
mod process;
#[cfg(test)]
pub mod tests;
mod waits;

pub use self::findings::{Finding, PATIENCE, findings};
pub use self::job::Job;
pub use self::phrases::{details, status};
pub use self::process::{Process, Response, parse};
pub use self::waits::{Activity, Waits};
