//! Streams, and the order of the work given to them.
//!
//! A context's legacy stream and its blocking streams wait for each other; non-blocking streams
//! wait for nothing but themselves and events. Work given to a capturing stream never runs.

use crate::capture::{self, Capture};
use crate::context::Contexts;
use crate::driver::{Driver, Handle, driver};
use crate::engine::{self, DELAY, Queue, Ticket, Work};
use crate::id::Ids;
use crate::status::{Error, Out, Outcome, require, undefined};
use std::collections::BTreeMap;
use std::time::Duration;

const NON_BLOCKING: u32 = 1;
/// The null, legacy and per-thread streams.
pub const LAST_SPECIAL: Handle = 2;

struct Stream {
    context: Handle,
    flags: u32,
    last: Ticket,
    capture: Option<Capture>,
}

impl Stream {
    fn blocks_legacy_of(&self, context: Handle) -> bool {
        self.context == context && self.flags != NON_BLOCKING
    }
}

#[derive(Default)]
pub struct Streams {
    live: BTreeMap<Handle, Stream>,
    /// How many the application has made.
    made: usize,
}

impl Streams {
    pub fn add(&mut self, key: Handle, context: Handle, flags: u32) {
        self.live.insert(key, Stream { context, flags, last: 0, capture: None });
    }

    pub fn remove_all_of(&mut self, context: Handle) {
        self.live.retain(|_, stream| stream.context != context);
    }

    /// The key in `live` of an application's handle.
    pub fn key(&self, contexts: &Contexts, handle: Handle) -> Outcome<Handle> {
        if handle <= LAST_SPECIAL {
            return Ok(contexts.legacy_stream(contexts.current()?));
        }
        if !self.live.contains_key(&handle) {
            undefined("a stream was used after it or its context was destroyed");
        }
        Ok(handle)
    }

    fn get(&self, contexts: &Contexts, handle: Handle) -> Outcome<&Stream> {
        Ok(&self.live[&self.key(contexts, handle)?])
    }

    fn get_mut(&mut self, contexts: &Contexts, handle: Handle) -> Outcome<&mut Stream> {
        let key = self.key(contexts, handle)?;
        Ok(self.live.get_mut(&key).unwrap())
    }

    pub fn context(&self, contexts: &Contexts, stream: Handle) -> Outcome<Handle> {
        Ok(self.get(contexts, stream)?.context)
    }

    /// Queues `work` behind `after` and all else that `stream` waits for.
    pub fn enqueue(
        &mut self,
        contexts: &Contexts,
        queue: &mut Queue,
        ids: &mut Ids,
        (stream, after): (Handle, Ticket),
        delay: Duration,
        work: Work,
    ) -> Outcome<Ticket> {
        self.forbid_implicit_capture(contexts, stream)?;
        let key = self.key(contexts, stream)?;
        let Stream { context, flags, last, capture } = self.live[&key];
        if capture.is_some() {
            return Ok(0);
        }
        let legacy = contexts.legacy_stream(context);
        let mut follows = vec![last, after];
        if key == legacy {
            let blocking = |other: &&Stream| other.blocks_legacy_of(context);
            follows.extend(self.live.values().filter(blocking).map(|other| other.last));
        } else if flags != NON_BLOCKING {
            follows.push(self.live[&legacy].last);
        }
        follows.retain(|&ticket| queue.is_pending(ticket));
        if follows.is_empty() && matches!(work, Work::Marker) {
            return Ok(0);
        }
        let ticket = queue.submit(ids, context, follows, delay, work);
        self.get_mut(contexts, key)?.last = ticket;
        Ok(ticket)
    }

    pub fn capture(&self, contexts: &Contexts, stream: Handle) -> Outcome<Option<Capture>> {
        Ok(self.get(contexts, stream)?.capture)
    }

    pub fn begin_capture(&mut self, contexts: &Contexts, stream: Handle, mode: u32) -> Outcome {
        let capture = &mut self.get_mut(contexts, stream)?.capture;
        require(capture.is_none(), Error::IllegalState)?;
        *capture = Some(Capture::new(mode));
        Ok(())
    }

    pub fn end_capture(&mut self, contexts: &Contexts, stream: Handle) -> Outcome<Capture> {
        self.get_mut(contexts, stream)?.capture.take().ok_or(Error::IllegalState)
    }

    pub fn forbid_during_capture(&mut self) -> Outcome {
        let captures = self.live.values_mut().filter_map(|stream| stream.capture.as_mut());
        capture::spoil(captures.filter(|capture| capture.restricts_this_thread()))
    }

    /// A whole context cannot be waited for while one of its streams is capturing, in any mode.
    pub fn spoil_captures_in(&mut self, context: Handle) -> Outcome {
        let streams = self.live.values_mut().filter(|stream| stream.context == context);
        capture::spoil(streams.filter_map(|stream| stream.capture.as_mut()))
    }

    /// The legacy stream cannot be used while a stream that it would wait for is capturing.
    pub fn forbid_implicit_capture(&self, contexts: &Contexts, stream: Handle) -> Outcome {
        let context = self.context(contexts, stream)?;
        let blocks = |other: &Stream| other.blocks_legacy_of(context) && other.capture.is_some();
        require(stream > LAST_SPECIAL || !self.live.values().any(blocks), Error::CaptureImplicit)
    }
}

/// A ticket that finishes with the work a stream has now.
fn tail(driver: &mut Driver, stream: Handle) -> Outcome<Ticket> {
    let &Stream { last, capture, .. } = driver.streams.get(&driver.contexts, stream)?;
    require(capture.is_none(), Error::CaptureUnsupported)?;
    driver.streams.forbid_during_capture()?;
    if stream <= LAST_SPECIAL {
        driver.enqueue(stream, Duration::ZERO, Work::Marker)
    } else {
        Ok(last)
    }
}

fn create(result: Out<Handle>, flags: u32) -> Outcome {
    let mut driver = engine::entered()?;
    let (context, handle) = (driver.contexts.current()?, driver.ids.next());
    require(flags <= NON_BLOCKING, Error::InvalidValue)?;
    driver.streams.add(handle, context, flags);
    driver.streams.made += 1;
    if driver.streams.made.is_multiple_of(40) {
        drop(engine::finish_holding(driver, context));
    }
    result.set(handle)
}

fn call_on_host(stream: Handle, function: impl FnOnce() + Send + 'static) -> Outcome {
    driver()?.enqueue(stream, *DELAY, Work::Host(Box::new(function))).map(drop)
}

export! {
    fn cuStreamCreate(result: Out<Handle>, flags: u32) {
        create(result, flags)
    }
    fn cuStreamCreateWithPriority(result: Out<Handle>, flags: u32, _priority: i32) {
        create(result, flags)
    }
    fn cuStreamDestroy_v2(stream: Handle) {
        let mut driver = driver()?;
        require(stream > LAST_SPECIAL, Error::InvalidHandle)?;
        let key = driver.streams.key(&driver.contexts, stream)?;
        driver.streams.live.remove(&key);
        Ok(())
    }
    fn cuStreamGetCtx(stream: Handle, result: Out<Handle>) {
        let Driver { streams, contexts, .. } = &*driver()?;
        result.set(streams.context(contexts, stream)?)
    }
    fn cuStreamGetFlags(stream: Handle, result: Out<u32>) {
        let Driver { streams, contexts, .. } = &*driver()?;
        result.set(streams.get(contexts, stream)?.flags)
    }
    fn cuStreamGetId(stream: Handle, result: Out<usize>) {
        let Driver { streams, contexts, .. } = &*driver()?;
        result.set(streams.key(contexts, stream)?)
    }
    fn cuStreamQuery(stream: Handle) {
        let mut driver = driver()?;
        let ticket = tail(&mut driver, stream)?;
        engine::query(driver, ticket)
    }
    fn cuStreamSynchronize(stream: Handle) {
        let mut driver = driver()?;
        let ticket = tail(&mut driver, stream)?;
        drop(engine::finish(driver, ticket));
        Ok(())
    }
    fn cuLaunchHostFunc(stream: Handle, function: extern "C" fn(usize), argument: usize) {
        call_on_host(stream, move || function(argument))
    }
    fn cuStreamAddCallback(
        stream: Handle,
        function: extern "C" fn(Handle, u32, usize),
        argument: usize,
        _flags: u32,
    ) {
        call_on_host(stream, move || function(stream, 0, argument))
    }
}
