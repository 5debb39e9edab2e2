//! What UCR's cross-crate tests share.

pub mod memory;
mod random;

pub use random::Random;
