//! Services shared by every layer of UCR: errors, settings, the log, memory descriptions, the
//! worker's lock and thin wrappers over the operating system.

pub mod beacon;
pub mod biased_lock;
mod cross_core;
mod error;
mod identity;
pub mod lines;
pub mod log;
mod memory;
pub mod os;
pub mod other_gpus;
pub mod prefetch;
mod racing;
pub mod settings;
pub mod slab;
pub mod topology;
pub mod unmappings;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, ErrorKind, OsContext, Result, contain_panic, printable};
pub use identity::{Identity, Launch};
pub use memory::{MemoryKind, Span, make_room};
pub use settings::Settings;

/// Locks `mutex`, poisoned or not. A panic fails only the call that it was in, and the other calls must
/// still be able to close what is open.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
