//! Carrying out calls: planning them, running their schedules, and dealing with GPU memory.

mod executor;
mod exposed;
mod history;
mod host_sum;
mod kernel_work;
mod mapped;
mod on_gpu;
mod plans;
mod runner;
mod scratch;
mod staging;

pub use executor::{Halt, Linger, Messages};
pub use history::Mark;
pub use on_gpu::Means;
pub use plans::Plans;
pub use runner::{Mileage, Runner};
pub use staging::poll_all;
