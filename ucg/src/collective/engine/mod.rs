//! Carrying out calls: planning them, running their schedules, and dealing with GPU memory.

mod executor;
mod history;
mod host_sum;
mod kernel_work;
mod mappable;
mod mapped;
mod on_gpu;
mod plans;
mod runner;
mod scratch;
mod staging;

pub use executor::{Halt, Messages, WaitPolicy};
pub use history::Mark;
pub use on_gpu::DataPath;
pub use plans::Plans;
pub use runner::{Checkpoint, Runner};
pub use staging::poll_all;
