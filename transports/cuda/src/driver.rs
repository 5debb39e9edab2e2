//! Loading libcuda, and turning its status codes into errors.

use std::ffi::CStr;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUresult};
use ucs::{Error, ErrorKind, Result, error};

/// The oldest driver that has every call made through [`call!`].
const OLDEST: i32 = 12000;

/// Makes a driver call, and names it in the error. It belongs inside an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(cudarc::driver::sys::$name($($argument),*), stringify!($name))
    };
}

/// As [`call!`], for a call whose first argument receives a plain value, which is returned.
macro_rules! get {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        $crate::driver::call!($name(value.as_mut_ptr(), $($argument),*)).map(|()| value.assume_init())
    }};
}

pub(crate) use {call, get};

/// Loads the driver without starting it, and returns its CUDA version, such as 12080.
pub fn load() -> Result<i32> {
    static VERSION: LazyLock<Result<i32>> = LazyLock::new(|| {
        // SAFETY: loading libcuda has no precondition. cudarc would panic if it were missing.
        if !unsafe { sys::is_culib_present() } {
            return Err(error!(
                Unsupported,
                "libcuda.so.1 was not found: there is no NVIDIA driver"
            ));
        }
        // SAFETY: the call may precede `cuInit`.
        match unsafe { get!(cuDriverGetVersion()) }? {
            version @ OLDEST.. => Ok(version),
            version => Err(error!(
                Unsupported,
                "the driver is for CUDA {}; update it to one for CUDA 12.0 or later",
                version_name(version)
            )),
        }
    });
    VERSION.clone()
}

/// A version as people write it.
pub fn version_name(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The outcome of the call `name`.
#[inline]
pub fn check(status: CUresult, name: &str) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(status, name)) }
}

#[cold]
fn failure(status: CUresult, name: &str) -> Error {
    let kind = match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            return error!(OutOfResources, "the GPU is out of memory ({name})");
        }
        CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => ErrorKind::Unreachable,
        CUresult::CUDA_ERROR_NOT_SUPPORTED | CUresult::CUDA_ERROR_NO_DEVICE => {
            ErrorKind::Unsupported
        }
        _ => ErrorKind::Io,
    };
    let mut text = std::ptr::null();
    // SAFETY: the driver stores a static string, or null for a code it does not know.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let text = text.to_string_lossy();
    Error::new(kind, format!("{name} failed: {text} (CUDA error {})", status as u32))
}

/// Whether `stream` has no work left.
///
/// # Safety
/// The stream is live, and is not being captured.
pub unsafe fn is_idle(stream: sys::CUstream) -> Result<bool> {
    // SAFETY: passed on to the caller.
    match unsafe { sys::cuStreamQuery(stream) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => check(status, "cuStreamQuery").map(|()| true),
    }
}

/// Whether work given to `stream` would join or break a graph capture.
///
/// # Safety
/// The stream is live.
pub unsafe fn is_capturing(stream: sys::CUstream) -> Result<bool> {
    let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut capture = none;
    // SAFETY: passed on to the caller.
    match unsafe { sys::cuStreamIsCapturing(stream, &mut capture) } {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
        status => check(status, "cuStreamIsCapturing").map(|()| capture != none),
    }
}

/// The current context's default stream, which follows all of its blocking streams.
pub const LEGACY_STREAM: sys::CUstream = std::ptr::without_provenance_mut(1);

/// A driver handle. The driver lets any thread use one.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver is thread-safe, and the pointer is never followed here.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

/// Locks `mutex`. No state here is left half-changed by a panic, so poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
