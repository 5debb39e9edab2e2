//! UCR's CUDA transports. libcuda is loaded at run time, so one binary runs with or without it.
//!
//! - [`CudaCopy`] recognises GPU memory, orders transfers with the application's streams, and copies
//!   between the GPU and the host.
//! - [`CudaIpc`] moves messages between GPU buffers on one host, without leaving the GPUs.
//! - [`Gpu`] gives the memory that the application's kernels share with their peers and the host.
//!
//! The buffer decides, not the thread: every call finds its context from the pointer, and leaves the
//! caller's current context as it was.

mod adapter;
mod allocated;
mod apart;
mod context;
mod copy;
mod device;
mod driver;
mod engines;
mod escort;
mod gate;
mod held;
mod host;
mod ipc;
mod kernel;
mod memory;
mod plan;
mod pointer;
mod queue;
mod relay;
mod retained;
mod servant;
mod settle;
mod signal;
mod staging;
mod stall;
mod window;
mod word;

pub use device::CudaCopy;
pub use ipc::CudaIpc;
pub use stall::Veto;
pub use window::{Gpu, GpuMemory, PinnedMemory};
