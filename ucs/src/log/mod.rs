//! The log. Lines go to the application's `tracing` subscriber if it has one, else to stderr.
//! A destination that the user names gets them in either case.

mod destination;

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

pub use destination::{Destination, set_destination};

/// How much is logged. A subscriber is given every line.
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

/// Sees a line before it is written, on any thread, and returns whether it has taken it.
pub type Interceptor = fn(Level, fmt::Arguments<'_>) -> bool;

static INTERCEPTOR: OnceLock<Interceptor> = OnceLock::new();

/// Sets the interceptor for the whole process, unless it has one.
pub fn intercept(interceptor: Interceptor) {
    INTERCEPTOR.get_or_init(|| interceptor);
}

fn has_subscriber() -> bool {
    !tracing::dispatcher::get_default(|it| it.is::<tracing::subscriber::NoSubscriber>())
}

fn is_written(level: Level) -> bool {
    level as u8 <= LEVEL.load(Relaxed)
}

/// Whether a line of this level would go anywhere.
pub(crate) fn is_on(level: Level) -> bool {
    is_written(level) || has_subscriber()
}

/// Logs one line. Use [`log!`](crate::log!).
#[cold]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    deliver(level, is_written(level), message);
}

/// Logs a line that the user has asked for by another setting, whatever the level.
#[cold]
pub fn print(message: fmt::Arguments<'_>) {
    deliver(Level::Info, true, message);
}

fn deliver(level: Level, is_written: bool, message: fmt::Arguments<'_>) {
    let has_subscriber = has_subscriber();
    if has_subscriber {
        // The subscriber is the application's, and its panic must not unwind through an operation.
        crate::contain_panic(|| match level {
            Level::Off => {}
            Level::Error => tracing::error!(target: "ucr", "{message}"),
            Level::Warn => tracing::warn!(target: "ucr", "{message}"),
            Level::Info => tracing::info!(target: "ucr", "{message}"),
            Level::Debug => tracing::debug!(target: "ucr", "{message}"),
        });
    }
    if is_written
        && !(has_subscriber && destination::is_default())
        && !INTERCEPTOR.get().is_some_and(|takes| takes(level, message))
    {
        destination::write(&line(level, message));
    }
}

fn line(level: Level, message: fmt::Arguments<'_>) -> String {
    let label = format!("{level:?}").to_uppercase();
    let host = nix::unistd::gethostname().unwrap_or_default();
    format!("[{}:{}] UCR {label} {message}\n", host.display(), std::process::id())
}

/// Logs a line, as in `log!(Warn, "{peer} is slow")`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        $crate::log::write($crate::log::Level::$level, ::std::format_args!($($message)+))
    };
}
