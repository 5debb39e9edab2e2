//! Owning wrappers over libibverbs. No other module names a type of rdma-sys.
//!
//! The control calls are looked up at run time, and posting and polling go through the device's own
//! table of functions, so nothing here links to the library.

mod completion_queue;
mod completions;
mod destination;
mod device;
mod library;
mod port;
mod queue_pair;
mod work;

pub use completions::Completions;
pub use destination::{Destination, Endpoint};
pub use device::{Access, Device, PortEvent, Region, SharedQueue, Window};
pub use port::{Address, Port, discover};
pub use queue_pair::{PairOptions, QueuePair, Receiving};
pub use work::{CHAIN, Completion, LONGEST_CHAIN, LONGEST_INLINE, Operation, Remote, Work};
