//! Making streams, and asking about them.

use cudarc::driver::sys::{self, CUresult};
use ucs::Result;

use super::binding::Bound;
use super::call::{Handle, Status, call, check, get, status};

pub type Stream = Handle<sys::CUstream_st>;

/// The current context's default stream, which follows all of its blocking streams.
pub const DEFAULT: sys::CUstream = std::ptr::without_provenance_mut(1);
pub const NON_BLOCKING: u32 = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;

/// A non-blocking stream whose work goes before the application's waiting kernels. About one in forty
/// makes the driver grow a table, which is a [blocking call](crate::deferred).
pub fn create(_bound: &Bound) -> Result<Stream> {
    let mut highest = 0;
    // SAFETY: a context is current.
    unsafe {
        call!(cuCtxGetStreamPriorityRange(&mut 0, &mut highest))?;
        get!(cuStreamCreateWithPriority(NON_BLOCKING, highest)).map(Handle)
    }
}

/// Whether `stream` has no work left.
///
/// # Safety
/// The stream is live, and is not being captured.
pub unsafe fn is_idle(stream: sys::CUstream) -> Result<bool> {
    // SAFETY: passed on to the caller.
    match unsafe { status!(cuStreamQuery(stream)) } {
        status if status == CUresult::CUDA_ERROR_NOT_READY as Status => Ok(false),
        status => check(status, "cuStreamQuery").map(|()| true),
    }
}

/// Whether work given to `stream` would join or break a graph capture.
///
/// # Safety
/// The stream is live.
pub unsafe fn is_capturing(stream: sys::CUstream) -> Result<bool> {
    let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
    let mut capture = none;
    // SAFETY: passed on to the caller.
    match unsafe { status!(cuStreamIsCapturing(stream, (&raw mut capture).cast())) } {
        status if status == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as Status => Ok(true),
        status => check(status, "cuStreamIsCapturing").map(|()| capture != none),
    }
}

/// Whether the bound context's default stream has work left. One that has failed runs nothing more.
pub fn is_default_busy(_bound: &Bound) -> bool {
    // SAFETY: a context is current.
    unsafe { is_capturing(DEFAULT) == Ok(true) || is_idle(DEFAULT) == Ok(false) }
}
