//! The calling thread's current context.

use std::marker::PhantomData;

use cudarc::driver::sys;
use ucs::Result;

use super::call::{SUCCESS, call, get, status};

/// The calling thread's context, if it has a live one.
pub fn current() -> Option<sys::CUcontext> {
    // SAFETY: the calls need no context, and a thread keeps a destroyed one's handle valid.
    unsafe {
        let handle = get!(cuCtxGetCurrent()).ok().filter(|handle| !handle.is_null())?;
        (status!(cuCtxGetId(handle, &mut 0)) == SUCCESS).then_some(handle)
    }
}

/// Proof that a context is current on this thread. Dropping it puts the previous one back.
pub struct Bound {
    capture_mode: sys::CUstreamCaptureMode,
    thread: PhantomData<*mut ()>,
}

impl Bound {
    /// # Safety
    /// The context is live.
    pub unsafe fn to(handle: sys::CUcontext) -> Result<Self> {
        // In any other mode, UCR's calls would break a graph capture on an unrelated stream.
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: passed on to the caller.
        unsafe {
            call!(cuCtxPushCurrent_v2(handle))?;
            status!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        }
        Ok(Self { capture_mode, thread: PhantomData })
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        // SAFETY: these undo the calls in `to`, on the same thread.
        unsafe {
            status!(cuThreadExchangeStreamCaptureMode(&mut self.capture_mode));
            status!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
        }
    }
}
