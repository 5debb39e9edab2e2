//! Copies within this process: where each is made, by what, and after what.

pub mod batch;
pub mod copier;
mod engines;
pub mod plan;
pub mod private_context;
mod relay;
pub mod settle;
pub mod start;
pub mod streams;
