//! Shared memory among the ranks of one host.
//!
//! The host has one segment, in which each rank has a fixed number of *lanes*. A team takes one
//! lane from each of its ranks there, and those are its [`Board`]. So memory grows with the ranks,
//! and not with pairs or teams.

mod board;
mod lane;
mod segment;

pub use board::{Board, Obstacle};
#[cfg(test)]
pub use lane::Lane;
pub use segment::{Lease, Segment};
