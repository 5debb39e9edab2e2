//! One worker: its engine, the lock around that, and the thread that stands in for its owner.

mod core;
mod engine;
mod entered;
mod pause;
mod progress;
mod service;
mod shutdown;

pub use self::core::Core;
pub use self::engine::Engine;
pub use self::entered::Entered;
pub use self::pause::{give_way, share_processor};
pub use self::progress::Round;
pub use self::service::Service;
