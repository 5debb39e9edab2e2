//! One worker: its engine, the lock around that, and the thread that stands in for its owner.

mod census;
mod core;
mod engine;
mod entered;
mod inquiries;
mod pause;
mod presence;
mod progress;
mod recorder;
mod service;
mod shutdown;
mod view;

pub use self::census::Census;
pub use self::core::Core;
pub use self::engine::Engine;
pub use self::entered::Entered;
pub use self::pause::{give_way, share_processor};
pub use self::progress::Round;
pub use self::recorder::Recorder;
pub use self::service::Service;
pub use self::view::account;
