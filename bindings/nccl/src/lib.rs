//! NCCL's network plugin on UCR: `libnccl-net-ucr.so`, which exports `ncclNetPlugin_v11`.
//!
//! It only translates. A communicator is a worker on each device, and a connection is a range of tags between two
//! workers. Data travels as tagged messages, so UCR chooses its transport and protocol as for any other.
//!
//! Locks are taken in one order: a worker's, then any one of this crate's.

mod abi;
mod communicator;
mod connection;
mod device;
mod handle;
mod instance;
mod logger;
mod notice;
mod process;
mod table;
