//! Descriptors, watched for edges as a worker watches them.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ucs::os::{Poller, sleep_on};

use crate::{PATIENCE, eventually};

pub struct Watch(Poller);

impl Watch {
    pub fn new() -> Self {
        Self(Poller::new().unwrap())
    }

    /// With `output`, room to write is news too.
    pub fn add(&self, descriptor: BorrowedFd<'_>, output: bool) {
        self.0.watch(descriptor, 0, output).unwrap();
    }

    pub fn take_news(&self) -> bool {
        self.0.ready().count() > 0
    }

    /// Sleeps until there is news, and takes it.
    pub fn await_news(&self) {
        let deadline = Instant::now() + PATIENCE;
        eventually("the descriptor has news", || {
            sleep_on(&[self.0.as_fd()], Some(deadline));
            self.take_news().then_some(())
        });
    }
}
