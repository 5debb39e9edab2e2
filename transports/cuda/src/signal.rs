//! Learning that the application's streams have reached a point, without polling the driver.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use cudarc::driver::sys;
use ucs::{Error, Result};

use crate::driver::{call, check, lock};

#[derive(Default)]
struct State {
    /// How many streams have yet to get there.
    behind: usize,
    failure: Option<Error>,
    waker: Option<Waker>,
}

/// Ready once every stream that it follows has got there. It may be dropped before that.
#[derive(Default)]
pub struct Signal(Arc<Mutex<State>>);

impl Signal {
    /// Also waits for the work that `stream` has now.
    ///
    /// # Safety
    /// The stream is live, and its context is current.
    pub unsafe fn follow(&self, stream: sys::CUstream) -> Result<()> {
        lock(&self.0).behind += 1;
        let state = Arc::into_raw(self.0.clone());
        // Unlike a host function, a callback also runs when the stream has failed.
        // SAFETY: the callback takes the reference over, or it is taken back here.
        unsafe {
            call!(cuStreamAddCallback(stream, Some(reached), state.cast_mut().cast(), 0))
                .inspect_err(|_| lock(&Arc::from_raw(state)).behind -= 1)
        }
    }
}

unsafe extern "C" fn reached(_: sys::CUstream, status: sys::CUresult, state: *mut c_void) {
    // SAFETY: `follow` passed a reference, and the driver calls this once.
    let state = unsafe { Arc::from_raw(state.cast::<Mutex<State>>()) };
    let waker = {
        let mut state = lock(&state);
        state.behind -= 1;
        state.failure = state.failure.take().or(check(status, "earlier work on the stream").err());
        state.waker.clone()
    };
    if let Some(waker) = waker {
        waker.wake();
    }
}

impl uct::Pending for Signal {
    fn poll(&mut self) -> Poll<Result<()>> {
        match &*lock(&self.0) {
            State { behind: 1.., .. } => Poll::Pending,
            State { failure, .. } => Poll::Ready(failure.clone().map_or(Ok(()), Err)),
        }
    }

    fn wake(&mut self, waker: &Waker) -> bool {
        let mut state = lock(&self.0);
        state.waker = Some(waker.clone());
        state.behind > 0
    }
}
