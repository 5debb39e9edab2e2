//! The one error type: a kind for programs, and a message that names the cause for people.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io};

use zerocopy::TryFromBytes;

/// The result of a UCR call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system or a driver refused a call.
    Io = 1,
    /// An argument or a setting is not valid.
    InvalidInput,
    /// A worker address or a remote key is garbled, foreign or of another version.
    InvalidAddress,
    /// The operation is not available for these transports or this memory.
    Unsupported,
    /// Memory or descriptors ran out.
    OutOfResources,
    /// No path leads to the peer.
    Unreachable,
    /// The peer died, or went away in the middle of a transfer.
    PeerLost,
    /// The peer sent bytes that break the protocol.
    Protocol,
    /// The listening application turned the connection down.
    Rejected,
    /// The message was longer than the buffer. The bytes that fit were delivered.
    Truncated,
    /// The request was cancelled, and moved no data.
    Cancelled,
    /// A deadline passed.
    TimedOut,
    /// A remote access was out of range, lacked the right, or used a stale key.
    AccessDenied,
    /// A socket address is taken.
    InUse,
    /// The peer closed its endpoint or its worker in order, and everything that it sent has arrived.
    Closed,
    /// What is asked for is switched off, or the ranks of a group ask for different things.
    InvalidUsage,
}

impl ErrorKind {
    /// The kind that a peer sent as `code`; [`ErrorKind::Io`] if there is none.
    pub fn from_code(code: u8) -> Self {
        Self::try_read_from_bytes(&[code]).unwrap_or(Self::Io)
    }
}

/// A failure. It is one pointer wide and cheap to clone, as one cause often fails many requests.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<(ErrorKind, String, Option<i64>)>);

impl Error {
    /// An error whose message names the cause and, where there is one, the remedy.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, message.into(), None)))
    }

    /// What stands for a panic that was caught at the boundary to C.
    #[cold]
    pub fn from_panic(_: Box<dyn Any + Send>) -> Self {
        Self::new(ErrorKind::Io, "a call failed on a bug in UCR; the message on stderr says where")
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// For [`Truncated`](ErrorKind::Truncated), the length of the whole message. For any other kind, the
    /// application's own code for the failure, if it gave one.
    pub fn number(&self) -> Option<i64> {
        self.0.2
    }

    /// The same error, with a [number](Error::number).
    #[must_use]
    pub fn with_number(mut self, number: impl Into<Option<i64>>) -> Self {
        Arc::make_mut(&mut self.0).2 = number.into();
        self
    }

    /// The same error, with `subject` in front of its message.
    #[must_use]
    pub fn context(&self, subject: impl fmt::Display) -> Self {
        Self::new(self.kind(), format!("{subject}: {self}")).with_number(self.number())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Unreachable | ErrorKind::Rejected => io::ErrorKind::ConnectionRefused,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            ErrorKind::InvalidInput | ErrorKind::InvalidAddress => io::ErrorKind::InvalidInput,
            ErrorKind::InUse => io::ErrorKind::AddrInUse,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Builds an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, ::std::format!($($message)+))
    };
}

/// Turns the failure of a system call into an [`Error`].
pub trait OsContext<T> {
    /// Names what was being attempted, as in `.os("create a socket")`.
    fn os(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> OsContext<T> for Result<T, E> {
    fn os(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let (kind, remedy) = match cause.raw_os_error() {
                Some(libc::EMFILE) => (ErrorKind::OutOfResources, "; raise `ulimit -n`"),
                Some(libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC) => {
                    (ErrorKind::OutOfResources, "")
                }
                Some(libc::ECONNRESET | libc::EPIPE) => (ErrorKind::PeerLost, ""),
                Some(libc::ETIMEDOUT) => (ErrorKind::TimedOut, ""),
                _ => (ErrorKind::Io, ""),
            };
            Error::new(kind, format!("cannot {action}: {cause}{remedy}"))
        })
    }
}

/// Another process's words as one line of plain text: what would steer a terminal is spelled out.
pub fn printable(words: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for letter in String::from_utf8_lossy(words.as_ref()).chars() {
        match letter {
            '\\' | '"' | '\'' => text.push(letter),
            _ => text.extend(letter.escape_debug()),
        }
    }
    text
}

/// Runs the application's code where no panic may unwind. `None` if there was one.
pub fn contain_panic<T>(code: impl FnOnce() -> T) -> Option<T> {
    // Dropping what was thrown is the application's code too.
    let dispose =
        |thrown| catch_unwind(AssertUnwindSafe(|| drop(thrown))).map_err(std::mem::forget);
    catch_unwind(AssertUnwindSafe(code)).map_err(dispose).ok()
}
