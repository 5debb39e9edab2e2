//! Services shared by every layer of UCR: errors, settings, the log, memory descriptions, the
//! worker's lock and thin wrappers over the operating system.

mod error;
pub mod lock;
pub mod log;
mod memory;
pub mod os;
mod relay;
pub mod settings;
pub mod slab;

pub use error::{Error, ErrorKind, OsContext, Result};
pub use memory::{MemoryKind, Span, make_room};
pub use settings::Settings;
