//! Awaiting operations on tokio.
//!
//! A future only looks for its result and leaves a waker. The worker is progressed by a *driver*, a
//! task that the first future to wait starts on its runtime.

mod driver;
mod futures;

pub use driver::Drivers;
