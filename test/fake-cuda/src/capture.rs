//! Stream capture, as far as a library must cope with it: no graph is recorded.
//!
//! While a capture lasts, queries, waits and allocations by other code fail and spoil it, unless
//! the calling thread's capture mode exempts them.

use crate::driver::{Driver, Handle, driver};
use crate::status::{Error, Out, Outcome, require};
use crate::stream::LAST_SPECIAL;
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

impl Capture {
    pub fn new(mode: u32) -> Self {
        Self { mode, thread: this_thread(), spoiled: false }
    }

    pub fn restricts_this_thread(&self) -> bool {
        let mode = THREAD_MODE.get();
        let own = self.thread == this_thread() && self.mode != RELAXED && mode != RELAXED;
        own || self.mode == GLOBAL && mode == GLOBAL
    }
}

/// Spoils all of `captures`, and fails if there are any.
pub fn spoil<'a>(captures: impl Iterator<Item = &'a mut Capture>) -> Outcome {
    let spoiled = captures.map(|capture| capture.spoiled = true);
    require(spoiled.count() == 0, Error::CaptureUnsupported)
}

#[derive(Default)]
pub struct Graphs {
    made: usize,
}

impl Graphs {
    fn create(&mut self) -> Handle {
        self.made += 1;
        self.made
    }
}

export! {
    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        require(stream > LAST_SPECIAL, Error::CaptureUnsupported)?;
        let Driver { streams, contexts, graphs, .. } = &mut *driver()?;
        streams.begin_capture(contexts, stream, mode)?;
        graphs.create();
        Ok(())
    }
    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let capture = {
            let Driver { streams, contexts, .. } = &mut *driver()?;
            streams.end_capture(contexts, stream)?
        };
        graph.set_if_wanted(0)?;
        require(!capture.spoiled, Error::CaptureInvalidated)
    }
    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) {
        let Driver { streams, contexts, .. } = &*driver()?;
        streams.forbid_implicit_capture(contexts, stream)?;
        let capture = streams.capture(contexts, stream)?;
        status.set(capture.map_or(0, |capture| 1 + u32::from(capture.spoiled)))
    }
    fn cuGraphCreate(graph: Out<Handle>, _flags: u32) {
        graph.set(driver()?.graphs.create())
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
