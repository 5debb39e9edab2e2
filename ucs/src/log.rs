//! The log. Lines go to the application's `tracing` subscriber if it has one, else to stderr.

use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How much is logged to stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Nothing.
    Off,
    /// A failure whose message has no other way to reach the user.
    Error,
    /// Something the user should act on.
    Warn,
    /// The paths chosen, and each fallback.
    Info,
    /// Each step of connecting and closing.
    Debug,
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);

/// Sets the level for the whole process.
pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Relaxed);
}

/// Logs one line. Use [`log!`](crate::log!).
#[cold]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    if !tracing::dispatcher::get_default(|it| it.is::<tracing::subscriber::NoSubscriber>()) {
        // The subscriber is the application's, and its panic must not unwind through an operation.
        crate::contain_panic(|| match level {
            Level::Off => {}
            Level::Error => tracing::error!(target: "ucr", "{message}"),
            Level::Warn => tracing::warn!(target: "ucr", "{message}"),
            Level::Info => tracing::info!(target: "ucr", "{message}"),
            Level::Debug => tracing::debug!(target: "ucr", "{message}"),
        });
    } else if level as u8 <= LEVEL.load(Relaxed) {
        let label = format!("{level:?}").to_uppercase();
        let host = nix::unistd::gethostname().unwrap_or_default();
        let line = format!("[{}:{}] UCR {label} {message}\n", host.display(), std::process::id());
        // One write keeps the lines of several ranks apart. A closed stderr is not our failure.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

/// Logs a line, as in `log!(Warn, "{peer} is slow")`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        $crate::log::write($crate::log::Level::$level, ::std::format_args!($($message)+))
    };
}
