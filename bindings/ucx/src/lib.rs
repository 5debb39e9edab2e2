//! UCX's C interface on UCR: `libucp.so.0`, which also stands in for `libucs`, `libuct`, `libucm` and `libucc`.
//!
//! It only translates. Each C handle is the address of a Rust object, and each function takes its
//! arguments as UCX's header describes them: that contract is what the `SAFETY` lines mean by what
//! the caller passes. The state added here is touched only under the worker's lock.
//!
//! The library is preloaded into every process of a job, so nothing runs when it is loaded but
//! [`loader`]'s look for other copies of UCX.

mod abi;
mod active;
mod atomic;
mod call;
mod config;
mod context;
mod datatype;
mod endpoint;
mod extensions;
mod group;
mod listener;
mod load_only;
mod loader;
mod memory;
mod mpich;
mod one_sided;
mod request;
mod scatter_gather;
mod services;
mod status;
mod stream;
mod tag;
mod tag_layouts;
mod worker;

// Its names are exported here too, so that a process has one copy of UCR and of its GPU state.
use ucr_ucc as _;
