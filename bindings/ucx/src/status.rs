//! How a result reaches C: as a status, with its message logged, and never as a panic.

use std::ffi::{CStr, c_char, c_uint};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Mutex;

use ucs::{Error, ErrorKind, Result, error, lock, log};

use crate::abi::*;

/// The status that stands for an error.
pub fn status_of(error: &Error) -> Status {
    let given = error.number().and_then(|number| Status::try_from(number).ok());
    match error.kind() {
        _ if let Some(status) = given.filter(|status| (UCS_ERR_LAST..UCS_OK).contains(status)) => {
            status
        }
        ErrorKind::InvalidInput => UCS_ERR_INVALID_PARAM,
        ErrorKind::InvalidAddress => UCS_ERR_INVALID_ADDR,
        ErrorKind::Unsupported => UCS_ERR_UNSUPPORTED,
        ErrorKind::OutOfResources => UCS_ERR_NO_MEMORY,
        ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
        ErrorKind::PeerLost | ErrorKind::Closed => UCS_ERR_CONNECTION_RESET,
        ErrorKind::Rejected => UCS_ERR_REJECTED,
        ErrorKind::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::Cancelled => UCS_ERR_CANCELED,
        ErrorKind::TimedOut => UCS_ERR_TIMED_OUT,
        ErrorKind::AccessDenied => UCS_ERR_OUT_OF_RANGE,
        ErrorKind::InUse => UCS_ERR_BUSY,
        _ => UCS_ERR_IO_ERROR,
    }
}

/// What a call that had to be over at once gives if it would have had to wait.
#[cold]
pub fn must_wait() -> Error {
    error!(Cancelled, "it cannot complete at once").with_number(i64::from(UCS_ERR_NO_RESOURCE))
}

/// Notes that the user knows of `error`, and returns whether it is new. One cause fails many
/// requests, so the latest errors are remembered.
pub fn account_for(error: &Error) -> bool {
    const REMEMBERED: usize = 256;
    static KNOWN: Mutex<Vec<Error>> = Mutex::new(Vec::new());
    let mut known = lock(&KNOWN);
    let new = !known.contains(error);
    if new {
        known.truncate(REMEMBERED - 1);
        known.insert(0, error.clone());
    }
    new
}

/// The status for an error, whose message is logged unless the status says it all. A time-out
/// is the caller's own, or else a peer's failure, which its worker logs.
#[cold]
pub fn report(error: Error) -> Status {
    use ErrorKind::{Cancelled, Closed, TimedOut, Truncated};
    let plain = matches!(error.kind(), Cancelled | Truncated | Closed | TimedOut);
    if !plain && account_for(&error) {
        log!(Error, "{error}");
    }
    status_of(&error)
}

/// `ucs_status_ptr_t`: null for success, a small negative number for a failure, else an object.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct StatusPtr(pub Pointer);

impl StatusPtr {
    /// The operation is over, and went well.
    pub const DONE: Self = Self(ptr::null_mut());

    /// The status, if it is not an object.
    #[inline]
    pub fn status(self) -> Option<Status> {
        let value = self.0.addr() as isize;
        (UCS_ERR_LAST.into()..=0).contains(&value).then_some(value as Status)
    }
}

/// What a C function returns.
pub trait Returned {
    /// The value that reports a failure.
    fn failed(status: Status) -> Self;
}

macro_rules! returned {
    ($($type:ty: |$status:pat_param| $value:expr;)+) => {$(
        impl Returned for $type {
            #[inline]
            fn failed($status: Status) -> Self {
                $value
            }
        }
    )+};
}

returned! {
    Status: |status| status;
    StatusPtr: |status| Self(ptr::without_provenance_mut(status as usize));
    Pointer: |_| ptr::null_mut();
    c_uint: |_| 0;
    isize: |status| status.into();
    (): |_| ();
}

/// Runs the body of a C function. It costs nothing unless the body fails.
#[inline(always)]
pub fn boundary<T: Returned>(body: impl FnOnce() -> Result<T>) -> T {
    // The error is turned into a value inside, so that only that value crosses the landing pad.
    catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(|error| T::failed(report(error)))))
        .unwrap_or_else(|panic| T::failed(panicked(panic)))
}

#[cold]
fn panicked(panic: Box<dyn std::any::Any + Send>) -> Status {
    report(Error::from_panic(panic))
}

/// The value of a field that a call cannot do without.
pub fn required<T>(value: Option<T>, field: &str) -> Result<T> {
    value.ok_or_else(|| error!(InvalidInput, "{field} must be given, with its bit in the mask"))
}

/// Programs and their tests match on these texts, so they are the ones that UCX prints.
const TEXTS: &[(Status, &CStr)] = &[
    (UCS_OK, c"Success"),
    (UCS_INPROGRESS, c"Operation in progress"),
    (UCS_ERR_NO_MESSAGE, c"No pending message"),
    (UCS_ERR_NO_RESOURCE, c"No resources are available to initiate the operation"),
    (UCS_ERR_IO_ERROR, c"Input/output error"),
    (UCS_ERR_NO_MEMORY, c"Out of memory"),
    (UCS_ERR_INVALID_PARAM, c"Invalid parameter"),
    (UCS_ERR_UNREACHABLE, c"Destination is unreachable"),
    (UCS_ERR_INVALID_ADDR, c"Address not valid"),
    (UCS_ERR_NOT_IMPLEMENTED, c"Function not implemented"),
    (UCS_ERR_MESSAGE_TRUNCATED, c"Message truncated"),
    (UCS_ERR_NO_PROGRESS, c"No progress"),
    (UCS_ERR_BUFFER_TOO_SMALL, c"Provided buffer is too small"),
    (UCS_ERR_NO_ELEM, c"No such element"),
    (UCS_ERR_SOME_CONNECTS_FAILED, c"Failed to connect some of the requested endpoints"),
    (UCS_ERR_NO_DEVICE, c"No such device"),
    (UCS_ERR_BUSY, c"Device is busy"),
    (UCS_ERR_CANCELED, c"Request canceled"),
    (UCS_ERR_SHMEM_SEGMENT, c"Shared memory error"),
    (UCS_ERR_ALREADY_EXISTS, c"Element already exists"),
    (UCS_ERR_OUT_OF_RANGE, c"Index out of range"),
    (UCS_ERR_TIMED_OUT, c"Operation timed out"),
    (UCS_ERR_EXCEEDS_LIMIT, c"User-defined limit was reached"),
    (UCS_ERR_UNSUPPORTED, c"Unsupported operation"),
    (UCS_ERR_REJECTED, c"Operation rejected by remote peer"),
    (UCS_ERR_NOT_CONNECTED, c"Endpoint is not connected"),
    (UCS_ERR_CONNECTION_RESET, c"Connection reset by remote peer"),
    (UCS_ERR_ENDPOINT_TIMEOUT, c"Endpoint timeout"),
];

#[unsafe(no_mangle)]
pub extern "C" fn ucs_status_string(status: Status) -> *const c_char {
    let known = TEXTS.iter().find(|(known, _)| *known == status);
    known.map_or(c"Unknown error", |(_, text)| text).as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        let returned: StatusPtr = boundary(|| panic!("on purpose"));
        assert_eq!(returned.status(), Some(UCS_ERR_IO_ERROR));
    }
}
