//! The `cuda_ipc` transport: copies between GPU buffers on one host.

mod batches;
mod board;
mod bounce;
mod buffer_table;
mod connection;
mod descriptors;
pub mod export;
mod exposure;
pub mod import;
mod in_process;
mod link;
mod process;
mod receiver;
pub mod transport;
pub mod wire;
