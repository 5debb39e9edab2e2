//! UCR's CUDA transports. libcuda is loaded at run time, so one binary runs with or without it.
//!
//! - [`CudaCopy`] recognises GPU memory, orders transfers with the application's streams, and copies
//!   between the GPU and the host.
//! - [`CudaIpc`] moves data between GPU buffers on one host, without leaving the GPUs.
//! - [`Gpu`] gives the memory that the application's kernels share with their peers and the host.
//! - [`Reducer`] has a kernel combine the buffers of several processes.
//!
//! The buffer decides, not the thread: every call finds its context from the pointer, and leaves the
//! caller's current context as it was.
//!
//! Each of these uses only those before it: `driver` wraps libcuda, `deferred` makes the calls that wait
//! for kernels, `memory` and `stream_order` are the parts of a context's state, `copy` puts them together,
//! `ipc` copies between processes, and `reduce` combines their buffers.

mod adapter;
mod background;
mod copy;
mod copy_kernel;
mod deferred;
mod device;
mod driver;
mod ipc;
mod memory;
mod reduce;
mod stream_order;
mod window;

pub use device::{CudaCopy, prepare_current_context};
pub use ipc::transport::CudaIpc;
pub use reduce::{BounceBuffer, Formula, Operation, Reducer, Scalar, SharedBuffer};
pub use window::{Gpu, GpuMemory, PinnedMemory};
