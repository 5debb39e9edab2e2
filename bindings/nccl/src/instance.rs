//! What `init` gives NCCL for a communicator: a [`Communicator`] on each device that it comes to use.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use ucs::{Result, lock, log};

use crate::communicator::Communicator;
use crate::process::Process;

pub struct Instance {
    /// By device.
    communicators: Mutex<BTreeMap<usize, Arc<Communicator>>>,
    pub process: Arc<Process>,
}

impl Instance {
    pub fn new() -> Result<Self> {
        let instance = Self { communicators: Mutex::default(), process: Process::open()? };
        // An only device is sure to be used, and a fault of its settings is best heard of now.
        if instance.process.properties().len() == 1 {
            instance.on(0)?;
        }
        Ok(instance)
    }

    pub fn on(&self, device: c_int) -> Result<Arc<Communicator>> {
        let (index, mut made) = (self.process.index(device)?, lock(&self.communicators));
        let make = || Communicator::new(self.process.device(index)?);
        let communicator = made.get(&index).cloned().map_or_else(make, Ok)?;
        Ok(made.entry(index).or_insert(communicator).clone())
    }

    fn communicators(&self) -> Vec<Arc<Communicator>> {
        lock(&self.communicators).values().cloned().collect()
    }

    /// The sums of its communicators' counters, and of those that the process has for each device.
    pub fn counters(&self) -> BTreeMap<String, u64> {
        let own = self.communicators().into_iter().flat_map(|it| it.counters());
        let mut sums = BTreeMap::new();
        for (name, count) in own.chain(self.process.open_devices().flat_map(|it| it.counters())) {
            *sums.entry(name).or_default() += count;
        }
        sums
    }

    pub fn close(&self) {
        let counters = self.counters().into_iter().filter(|&(_, count)| count > 0);
        counters.for_each(|(name, count)| log!(Info, "{name}: {count}"));
        self.communicators().iter().for_each(|communicator| communicator.close());
    }
}
