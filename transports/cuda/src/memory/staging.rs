//! The host buffers of pipelines.
//!
//! Unpinning is a [blocking call](crate::deferred), so a context keeps what it has pinned, up to a bound.

use std::sync::{Arc, Mutex};

use ucs::os::Mapping;
use ucs::{Result, Span, lock};
use uct::Allocation;

use crate::deferred::Deferred;
use crate::driver::binding::Bound;
use crate::driver::pinned::Pinned;

/// One step of a pipeline: long enough to hide the 6 µs that a copy takes to start.
pub const STEP: usize = 512 << 10;
/// How many buffers are pinned ahead of need, and how many at most.
const STOCK: usize = 16;
const MOST: usize = 128;

/// A context's buffers.
#[derive(Default)]
pub struct Staging(Mutex<Buffers>);

#[derive(Default)]
struct Buffers {
    spare: Vec<Pinned>,
    pinned: usize,
    /// Whether one was wanted while none could be pinned.
    ran_out: bool,
}

/// A pinned buffer on loan. It is `None` only while it is dropped.
struct Loan(Arc<Staging>, Option<Pinned>);
struct Pageable(Mapping);

impl Staging {
    /// A buffer for the context of `deferred`, which is alive. It is pageable if no more can be pinned now.
    pub fn take(self: &Arc<Self>, deferred: &Deferred) -> Result<Box<dyn Allocation>> {
        let mut buffers = lock(&self.0);
        let (spare, may_pin) = (buffers.spare.pop(), buffers.pinned < MOST);
        drop(buffers);
        let pin = || self.pin(&deferred.context().bind()?);
        match spare.map(Ok).or_else(|| may_pin.then(|| deferred.unless_held(pin))?) {
            Some(pinned) => Ok(Box::new(Loan(self.clone(), Some(pinned?)))),
            None => {
                lock(&self.0).ran_out = true;
                Ok(Box::new(Pageable(Mapping::private(STEP)?)))
            }
        }
    }

    /// Pins buffers ahead of need: twice as many if they ran out. No gate depends on the calling thread.
    pub fn stock(&self, bound: &Bound) -> Result<()> {
        let mut buffers = lock(&self.0);
        let (pinned, ran_out) = (buffers.pinned, std::mem::take(&mut buffers.ran_out));
        drop(buffers);
        for _ in pinned..(pinned << u8::from(ran_out)).clamp(STOCK, MOST) {
            let buffer = self.pin(bound)?;
            lock(&self.0).spare.push(buffer);
        }
        Ok(())
    }

    fn pin(&self, bound: &Bound) -> Result<Pinned> {
        Pinned::new(bound, STEP).inspect(|_| lock(&self.0).pinned += 1)
    }
}

impl Allocation for Loan {
    fn span(&self) -> Span {
        self.1.as_ref().map_or(Span::EMPTY, Pinned::span)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.0.0).spare.extend(self.1.take());
    }
}

impl Allocation for Pageable {
    fn span(&self) -> Span {
        self.0.span()
    }
}
