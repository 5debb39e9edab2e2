//! rdma-sys asks for bindgen 0.59, which fails with a recent libclang. The workspace's
//! `[patch.crates-io]` gives it this crate instead.

pub use current::*;
