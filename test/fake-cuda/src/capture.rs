//! Stream capture, as far as a library must cope with it: no graph is recorded.
//!
//! While a capture lasts, queries, waits and allocations by other code fail and spoil it, unless
//! the calling thread's capture mode exempts them.

use crate::driver::{Driver, Handle, driver};
use crate::status::{Error, Out, Outcome, require};
use crate::stream::{LAST_SPECIAL, Stream};
use std::cell::Cell;
use std::ffi::{CStr, c_char};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) });

#[derive(Clone, Copy)]
pub struct Capture {
    mode: u32,
    thread: libc::pthread_t,
    spoiled: bool,
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() }
}

impl Driver {
    pub fn forbid_during_capture(&mut self) -> Outcome {
        let (mode, mut outcome) = (THREAD_MODE.get(), Ok(()));
        for capture in self.streams.values_mut().filter_map(|stream| stream.capture.as_mut()) {
            let own = capture.thread == this_thread() && capture.mode != RELAXED && mode != RELAXED;
            if own || capture.mode == GLOBAL && mode == GLOBAL {
                capture.spoiled = true;
                outcome = Err(Error::CaptureUnsupported);
            }
        }
        outcome
    }

    /// A whole context cannot be waited for while one of its streams is capturing, in any mode.
    pub fn spoil_captures_in(&mut self, context: Handle) -> Outcome {
        let streams = self.streams.values_mut().filter(|stream| stream.context == context);
        let spoiled = streams.filter_map(|it| it.capture.as_mut()).map(|it| it.spoiled = true);
        require(spoiled.count() == 0, Error::CaptureUnsupported)
    }

    /// The legacy stream cannot be used while a stream that it would wait for is capturing.
    pub fn forbid_implicit_capture(&self, stream: Handle) -> Outcome {
        let context = self.streams[&self.stream(stream)?].context;
        let blocks = |other: &Stream| other.blocks_legacy_of(context) && other.capture.is_some();
        require(stream > LAST_SPECIAL || !self.streams.values().any(blocks), Error::CaptureImplicit)
    }
}

export! {
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        require(stream > LAST_SPECIAL, Error::CaptureUnsupported)?;
        let mut driver = driver()?;
        let capture = &mut driver.stream_mut(stream)?.capture;
        require(capture.is_none(), Error::IllegalState)?;
        *capture = Some(Capture { mode, thread: this_thread(), spoiled: false });
        driver.graphs_made += 1;
        Ok(())
    }
    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let capture = driver()?.stream_mut(stream)?.capture.take().ok_or(Error::IllegalState)?;
        graph.set_if_wanted(0)?;
        require(!capture.spoiled, Error::CaptureInvalidated)
    }
    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) {
        let mut driver = driver()?;
        driver.forbid_implicit_capture(stream)?;
        let capture = driver.stream_mut(stream)?.capture;
        status.set(capture.map_or(0, |capture| 1 + u32::from(capture.spoiled)))
    }
    fn cuGraphCreate(graph: Out<Handle>, _flags: u32) {
        let mut driver = driver()?;
        driver.graphs_made += 1;
        graph.set(driver.graphs_made)
    }
    fn cuGraphDestroy(_graph: Handle) {
        Ok(())
    }
    fn cuGraphDebugDotPrint(graph: Handle, path: *const c_char, _flags: u32) {
        // SAFETY: the caller passes a C string.
        let path = unsafe { CStr::from_ptr(path) }.to_string_lossy();
        let drawing = format!("digraph dot {{\nsubgraph cluster_{graph} {{\nlabel=\"graph_{graph}\"\n}}\n}}\n");
        Ok(std::fs::write(&*path, drawing)?)
    }
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        let mode = mode.ok_or(Error::InvalidValue)?;
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    }
}
