//! How a result reaches C: as a status, with its message logged, and never as a panic.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use ucs::{Error, ErrorKind, Result, lock, log};

use crate::abi::*;

#[cold]
fn report(error: Error) -> Status {
    /// A failed team gives each later call the same error.
    static LAST: Mutex<Option<Error>> = Mutex::new(None);
    if error.kind() == ErrorKind::Unsupported {
        log!(Debug, "a collective is left to the caller: {error}");
    } else if lock(&LAST).replace(error.clone()).as_ref() != Some(&error) {
        log!(Error, "{error}");
    }
    match error.kind() {
        ErrorKind::Unsupported => UCC_ERR_NOT_SUPPORTED,
        ErrorKind::InvalidInput | ErrorKind::InvalidUsage => UCC_ERR_INVALID_PARAM,
        ErrorKind::OutOfResources => UCC_ERR_NO_MEMORY,
        ErrorKind::TimedOut => UCC_ERR_TIMED_OUT,
        _ => UCC_ERR_IO_ERROR,
    }
}

/// Turns a panic into an error.
#[inline(always)]
pub fn caught<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(Error::from_panic)
}

/// Runs the body of a C function.
#[inline(always)]
pub fn boundary(body: impl FnOnce() -> Result<()>) -> Status {
    caught(body).flatten().map_or_else(report, |()| UCC_OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_status_string(status: Status) -> *const c_char {
    let text = match status {
        UCC_OK => c"Success",
        UCC_INPROGRESS => c"Operation in progress",
        UCC_OPERATION_INITIALIZED => c"Operation initialized",
        UCC_ERR_NOT_SUPPORTED => c"Not supported",
        UCC_ERR_NOT_IMPLEMENTED => c"Not implemented",
        UCC_ERR_INVALID_PARAM => c"Invalid parameter",
        UCC_ERR_NO_MEMORY => c"Out of memory",
        UCC_ERR_NO_RESOURCE => c"No resources",
        UCC_ERR_NO_MESSAGE => c"Unspecified error",
        UCC_ERR_NOT_FOUND => c"Not found",
        UCC_ERR_TIMED_OUT => c"Timed out",
        UCC_ERR_IO_ERROR => c"Input/output error",
        _ => c"Unknown error",
    };
    text.as_ptr()
}

/// Names that programs may bind at load.
macro_rules! not_implemented {
    ($($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            let name = stringify!($name);
            log!(Error, "{name} is not implemented by UCR; docs/collectives.md lists what is");
            UCC_ERR_NOT_IMPLEMENTED
        }
    )+};
}

not_implemented! {
    ucc_collective_triggered_post ucc_dt_create_generic ucc_dt_destroy ucc_ee_ack_event
    ucc_ee_create ucc_ee_destroy ucc_ee_get_event ucc_ee_set_event ucc_ee_wait ucc_mem_map
    ucc_mem_unmap ucc_team_create_from_parent
}
