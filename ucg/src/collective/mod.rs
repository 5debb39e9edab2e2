//! Collectives on pointers, on which [`Group`](crate::Group)'s and UCC's interface are thin layers.
//!
//! A [`Job`] is all the ranks, a [`Team`] is some of them, and a [`Call`] is one rank's part in one
//! collective.
//!
//! Each of these modules uses only those before it: `arithmetic` combines elements, `call`
//! describes a collective, `schedule` is its steps and `shape` what they depend on, `shared` is a
//! host's memory, `algorithm` makes schedules, `engine` runs them, and `team` gives the engine its
//! messages and its failures.

mod algorithm;
mod arithmetic;
mod call;
mod engine;
mod schedule;
mod shape;
mod shared;
#[cfg(test)]
mod simulation;
mod team;

pub use algorithm::{Algorithm, Medium, Problem};
pub use arithmetic::{Complex, Datatype, Element, Op, Reduction};
pub use call::{Blocks, Call, Kind};
pub(crate) use team::Outcome;
pub use team::{Caller, Completion, Counters, Job, Team};
