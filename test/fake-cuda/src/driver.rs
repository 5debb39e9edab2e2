//! The process's driver state: absent until `cuInit`, and behind one lock.

use crate::address_space::AddressSpace;
use crate::context::{Context, Primary};
use crate::device::{self, Devices};
use crate::engine::{self, Queue};
use crate::id::Ids;
use crate::status::{Error, Out, Outcome, require};
use crate::storage::Ledger;
use crate::stream::{Event, Stream};
use crate::virtual_memory::Chunks;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, OnceLock};

pub type Guard = MutexGuard<'static, Driver>;

/// An opaque value handed to the application.
pub type Handle = usize;

#[derive(Default)]
pub struct Driver {
    pub devices: Devices,
    pub primaries: [Primary; device::COUNT],
    pub contexts: BTreeMap<Handle, Context>,
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    pub chunks: Chunks,
    pub space: AddressSpace,
    /// What has been freed on a stream that has not got there yet.
    pub departing: AddressSpace,
    pub ledger: Ledger,
    pub queue: Queue,
    /// The contexts in which a thread is freeing memory or loading a module.
    pub held: Vec<Handle>,
    /// How many streams and graphs have been made.
    pub streams_made: usize,
    pub graphs_made: usize,
    pub ids: Ids,
}

static DRIVER: OnceLock<Outcome<Mutex<Driver>>> = OnceLock::new();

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
