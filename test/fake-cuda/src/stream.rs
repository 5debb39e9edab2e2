//! Streams and events.
//!
//! A context's legacy stream and its blocking streams wait for each other; non-blocking streams
//! wait for nothing but themselves and events. Work given to a capturing stream never runs.

use crate::capture::Capture;
use crate::driver::{Driver, Guard, Handle, driver};
use crate::engine::{self, DELAY, Ticket, Work};
use crate::status::{Error, Out, Outcome, require, undefined};
use std::time::Duration;

const NON_BLOCKING: u32 = 1;
/// The null, legacy and per-thread streams.
pub const LAST_SPECIAL: Handle = 2;

pub struct Stream {
    pub context: Handle,
    flags: u32,
    last: Ticket,
    pub capture: Option<Capture>,
}

impl Stream {
    pub fn new(context: Handle, flags: u32) -> Self {
        Self { context, flags, last: 0, capture: None }
    }

    pub fn blocks_legacy_of(&self, context: Handle) -> bool {
        self.context == context && self.flags != NON_BLOCKING
    }
}

pub struct Event {
    pub context: Handle,
    recorded: Ticket,
}

impl Driver {
    /// The key in `streams` of an application's handle.
    pub fn stream(&self, handle: Handle) -> Outcome<Handle> {
        if handle <= LAST_SPECIAL {
            return Ok(self.contexts[&self.current()?].legacy_stream);
        }
        if !self.streams.contains_key(&handle) {
            undefined("a stream was used after it or its context was destroyed");
        }
        Ok(handle)
    }

    pub fn stream_mut(&mut self, handle: Handle) -> Outcome<&mut Stream> {
        let key = self.stream(handle)?;
        Ok(self.streams.get_mut(&key).unwrap())
    }

    fn event(&mut self, handle: Handle) -> Outcome<&mut Event> {
        require(handle != 0, Error::InvalidHandle)?;
        let event = self.events.get_mut(&handle);
        Ok(event.unwrap_or_else(|| {
            undefined("an event was used after it or its context was destroyed")
        }))
    }

    pub fn enqueue(&mut self, stream: Handle, delay: Duration, work: Work) -> Outcome<Ticket> {
        self.enqueue_after(stream, 0, delay, work)
    }

    fn enqueue_after(
        &mut self,
        stream: Handle,
        after: Ticket,
        delay: Duration,
        work: Work,
    ) -> Outcome<Ticket> {
        self.forbid_implicit_capture(stream)?;
        let key = self.stream(stream)?;
        let Stream { context, flags, last, capture } = self.streams[&key];
        if capture.is_some() {
            return Ok(0);
        }
        let legacy = self.contexts[&context].legacy_stream;
        let mut follows = vec![last, after];
        if key == legacy {
            let blocking = |other: &&Stream| other.blocks_legacy_of(context);
            follows.extend(self.streams.values().filter(blocking).map(|other| other.last));
        } else if flags != NON_BLOCKING {
            follows.push(self.streams[&legacy].last);
        }
        follows.retain(|&ticket| self.queue.is_pending(ticket));
        if follows.is_empty() && matches!(work, Work::Marker) {
            return Ok(0);
        }
        let ticket = self.queue.submit(&mut self.ids, context, follows, delay, work);
        self.stream_mut(key)?.last = ticket;
        Ok(ticket)
    }

    /// A ticket that finishes with the work a stream has now.
    fn tail(&mut self, stream: Handle) -> Outcome<Ticket> {
        let &mut Stream { last, capture, .. } = self.stream_mut(stream)?;
        require(capture.is_none(), Error::CaptureUnsupported)?;
        self.forbid_during_capture()?;
        if stream <= LAST_SPECIAL {
            self.enqueue(stream, Duration::ZERO, Work::Marker)
        } else {
            Ok(last)
        }
    }
}

fn create(result: Out<Handle>, flags: u32) -> Outcome {
    let mut driver = engine::entered()?;
    let (context, handle) = (driver.current()?, driver.ids.next());
    require(flags <= NON_BLOCKING, Error::InvalidValue)?;
    driver.streams.insert(handle, Stream::new(context, flags));
    driver.streams_made += 1;
    if driver.streams_made.is_multiple_of(40) {
        drop(engine::finish_holding(driver, context));
    }
    result.set(handle)
}

fn query(driver: Guard, ticket: Ticket) -> Outcome {
    require(!engine::advance(driver).queue.is_pending(ticket), Error::NotReady)
}

fn record(event: Handle, stream: Handle) -> Outcome {
    let mut driver = driver()?;
    require(
        driver.stream_mut(stream)?.context == driver.event(event)?.context,
        Error::InvalidHandle,
    )?;
    driver.event(event)?.recorded = driver.enqueue(stream, Duration::ZERO, Work::Marker)?;
    Ok(())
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
        let key = driver.stream(stream)?;
        driver.streams.remove(&key);
        Ok(())
    }
    fn cuStreamGetCtx(stream: Handle, result: Out<Handle>) {
        result.set(driver()?.stream_mut(stream)?.context)
    }
    fn cuStreamGetFlags(stream: Handle, result: Out<u32>) {
        result.set(driver()?.stream_mut(stream)?.flags)
    }
    fn cuStreamGetId(stream: Handle, result: Out<usize>) {
        result.set(driver()?.stream(stream)?)
    }
    fn cuStreamQuery(stream: Handle) {
        let mut driver = driver()?;
        let ticket = driver.tail(stream)?;
        query(driver, ticket)
    }
    fn cuStreamSynchronize(stream: Handle) {
        let mut driver = driver()?;
        let ticket = driver.tail(stream)?;
        drop(engine::finish(driver, ticket));
        Ok(())
    }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        let mut driver = driver()?;
        let recorded = driver.event(event)?.recorded;
        driver.enqueue_after(stream, recorded, Duration::ZERO, Work::Marker).map(drop)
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

    fn cuEventCreate(result: Out<Handle>, _flags: u32) {
        let mut driver = driver()?;
        let (context, handle) = (driver.current()?, driver.ids.next());
        driver.events.insert(handle, Event { context, recorded: 0 });
        result.set(handle)
    }
    fn cuEventDestroy_v2(event: Handle) {
        let mut driver = driver()?;
        driver.event(event)?;
        driver.events.remove(&event);
        Ok(())
    }
    fn cuEventRecord(event: Handle, stream: Handle) {
        record(event, stream)
    }
    fn cuEventRecordWithFlags(event: Handle, stream: Handle, _flags: u32) {
        record(event, stream)
    }
    fn cuEventQuery(event: Handle) {
        let mut driver = driver()?;
        driver.forbid_during_capture()?;
        let ticket = driver.event(event)?.recorded;
        query(driver, ticket)
    }
    fn cuEventSynchronize(event: Handle) {
        let mut driver = driver()?;
        driver.forbid_during_capture()?;
        let ticket = driver.event(event)?.recorded;
        drop(engine::finish(driver, ticket));
        Ok(())
    }
}
