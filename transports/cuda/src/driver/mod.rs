//! libcuda's objects, with none of UCR's state.

pub mod binding;
pub mod call;
pub mod context;
pub mod idle;
pub mod module;
pub mod pinned;
pub mod pointer;
pub mod stream;
