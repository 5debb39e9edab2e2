//! UCC's C interface on UCR's collectives. Its names are exported by `libucp.so.0`, to which
//! `libucc.so.1` leads.
//!
//! It only translates. Each C handle is the address of a Rust object, and each function takes its
//! arguments as UCC's header describes them: that contract is what the `SAFETY` lines mean by what
//! the caller passes.
//!
//! An MPI whose call is refused falls back on its own code, on that rank alone. So whether a call
//! is refused depends only on what all its ranks share.

mod abi;
mod arguments;
mod context;
mod library;
mod open_mpi;
mod out_of_band;
mod request;
mod status;
mod team;
