//! Following and holding the application's streams.

pub mod default_stream;
pub mod gate;
pub mod gates;
mod mailbox;
pub mod retained;
pub mod signal;
pub mod word;
