//! Events: each stands for the work that a stream had when it was last recorded.

use crate::driver::{Handle, driver};
use crate::engine::{self, Ticket, Work};
use crate::status::{Error, Out, Outcome, require, undefined};
use std::collections::BTreeMap;
use std::time::Duration;

struct Event {
    context: Handle,
    recorded: Ticket,
}

#[derive(Default)]
pub struct Events(BTreeMap<Handle, Event>);

impl Events {
    pub fn remove_all_of(&mut self, context: Handle) {
        self.0.retain(|_, event| event.context != context);
    }

    fn get(&mut self, handle: Handle) -> Outcome<&mut Event> {
        require(handle != 0, Error::InvalidHandle)?;
        let event = self.0.get_mut(&handle);
        Ok(event.unwrap_or_else(|| {
            undefined("an event was used after it or its context was destroyed")
        }))
    }
}

fn record(event: Handle, stream: Handle) -> Outcome {
    let mut driver = driver()?;
    let context = driver.streams.context(&driver.contexts, stream)?;
    require(context == driver.events.get(event)?.context, Error::InvalidHandle)?;
    driver.events.get(event)?.recorded = driver.enqueue(stream, Duration::ZERO, Work::Marker)?;
    Ok(())
}

export! {
    fn cuEventCreate(result: Out<Handle>, _flags: u32) {
        let mut driver = driver()?;
        let (context, handle) = (driver.contexts.current()?, driver.ids.next());
        driver.events.0.insert(handle, Event { context, recorded: 0 });
        result.set(handle)
    }
    fn cuEventDestroy_v2(event: Handle) {
        let mut driver = driver()?;
        driver.events.get(event)?;
        driver.events.0.remove(&event);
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
        driver.streams.forbid_during_capture()?;
        let ticket = driver.events.get(event)?.recorded;
        engine::query(driver, ticket)
    }
    fn cuEventSynchronize(event: Handle) {
        let mut driver = driver()?;
        driver.streams.forbid_during_capture()?;
        let ticket = driver.events.get(event)?.recorded;
        drop(engine::finish(driver, ticket));
        Ok(())
    }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        let mut driver = driver()?;
        let recorded = driver.events.get(event)?.recorded;
        driver.enqueue_after(stream, recorded, Duration::ZERO, Work::Marker).map(drop)
    }
}
