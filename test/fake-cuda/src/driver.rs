//! The process's driver state: absent until `cuInit`, and behind one lock.
//!
//! [`Driver`] only holds the parts. Each keeps its state private, and is handed the others that it
//! needs.

use crate::address_space::AddressSpace;
use crate::capture::Graphs;
use crate::context::Contexts;
use crate::device::Devices;
use crate::engine::{self, Queue, Ticket, Work};
use crate::event::Events;
use crate::id::Ids;
use crate::status::{Error, Out, Outcome, require};
use crate::storage::Ledger;
use crate::stream::Streams;
use crate::virtual_memory::Chunks;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

pub type Guard = MutexGuard<'static, Driver>;

/// An opaque value handed to the application.
pub type Handle = usize;

#[derive(Default)]
pub struct Driver {
    pub devices: Devices,
    pub contexts: Contexts,
    pub streams: Streams,
    pub events: Events,
    pub graphs: Graphs,
    pub chunks: Chunks,
    pub space: AddressSpace,
    /// What has been freed on a stream that has not got there yet.
    pub departing: AddressSpace,
    pub ledger: Ledger,
    pub queue: Queue,
    pub ids: Ids,
}

static DRIVER: OnceLock<Outcome<Mutex<Driver>>> = OnceLock::new();

impl Driver {
    pub fn enqueue(&mut self, stream: Handle, delay: Duration, work: Work) -> Outcome<Ticket> {
        self.enqueue_after(stream, 0, delay, work)
    }

    pub fn enqueue_after(
        &mut self,
        stream: Handle,
        after: Ticket,
        delay: Duration,
        work: Work,
    ) -> Outcome<Ticket> {
        let Self { streams, contexts, queue, ids, .. } = self;
        streams.enqueue(contexts, queue, ids, (stream, after), delay, work)
    }
}

pub fn driver() -> Outcome<Guard> {
    let state = DRIVER.get().ok_or(Error::NotInitialized)?;
    Ok(state.as_ref().map_err(|_| Error::NotInitialized)?.lock().unwrap())
}

pub fn setting(name: &str, default: usize) -> usize {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number"));
    std::env::var(name).map_or(default, parse)
}

fn start() -> Outcome<Mutex<Driver>> {
    let devices = Devices::discover()?;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // Every allocation holds a descriptor.
    // SAFETY: `limit` is valid for both calls.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = limit.rlim_max;
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
    Ok(Mutex::new(Driver { devices, ..Driver::default() }))
}

export! {
    fn cuInit(flags: u32) {
        require(flags == 0, Error::InvalidValue)?;
        DRIVER.get_or_init(start).as_ref().map_err(|error| *error)?;
        engine::start();
        Ok(())
    }
    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(13000)
    }
}
