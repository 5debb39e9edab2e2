//! Reductions by a kernel that reads and writes the buffers of several processes.

mod bounce;
mod buffer;
mod formula;
mod handles;
mod kernel;
mod recent;

use std::sync::Arc;
use std::task::Poll;

use ucs::{Result, Span, error};
use uct::Pending;

pub use self::bounce::BounceBuffer;
pub use self::buffer::SharedBuffer;
pub use self::formula::{Formula, Operation, Scalar};
use self::kernel::{Kernel, Task};
use crate::copy::copier::Copier;
use crate::driver::pointer::Place;
use crate::ipc::import::Import;

/// Some reductions for one GPU to make. All that can refuse them does so before any is launched.
pub struct Reducer {
    copier: Arc<Copier>,
    formula: Formula,
    kernel: Arc<Kernel>,
    tasks: Vec<Task>,
    mappings: Vec<Arc<Import>>,
}

struct Running {
    reducer: Reducer,
    /// How the launches went, once they have been made.
    launched: Option<Result<()>>,
}

impl Reducer {
    /// The most sources of a reduction, and the most targets.
    pub const MOST_BUFFERS: usize = kernel::MOST_BUFFERS;

    /// One for the context of the GPU memory `near`.
    pub fn new(near: Span, formula: Formula) -> Result<Self> {
        let copier = Copier::of(&Place::of(near)?)?;
        if copier.deferred.has_gates() {
            return Err(error!(
                InUse,
                "a stream waits for a transfer, which could hold a launch up"
            ));
        }
        let kernel = Kernel::of(&copier, formula)?;
        Ok(Self { copier, formula, kernel, tasks: Vec::new(), mappings: Vec::new() })
    }

    /// Where its kernels see `buffer`.
    pub fn map(&mut self, buffer: &SharedBuffer) -> Result<Span> {
        let (span, mapping) = buffer.reach(&self.copier)?;
        self.mappings.extend(mapping);
        Ok(span)
    }

    /// Has the first `len` bytes of the `sources` combined in order, and written to each of the
    /// `targets`.
    pub fn add(&mut self, sources: &[Span], targets: &[Span], len: usize) -> Result<()> {
        let fits = |side: &[Span]| {
            let is_fit =
                |it: &Span| it.len >= len && it.address.addr().is_multiple_of(self.formula.size());
            (1..=Self::MOST_BUFFERS).contains(&side.len()) && side.iter().all(is_fit)
        };
        if len > 0 {
            if !(fits(sources) && fits(targets) && len.is_multiple_of(self.formula.size())) {
                return Err(error!(InvalidInput, "the ranks' GPU buffers do not suit one kernel"));
            }
            let [sources, targets] = [sources, targets]
                .map(|side| side.iter().map(|it| it.address as u64).collect::<Vec<_>>());
            self.tasks.push(Task::new(self.formula, [&sources, &targets], len));
        }
        Ok(())
    }

    /// Has them made, as the result is polled.
    ///
    /// # Safety
    /// Each span came from [`Reducer::map`], and its owner keeps it until the result is ready.
    pub unsafe fn launch(self) -> Box<dyn Pending> {
        Box::new(Running { reducer: self, launched: None })
    }
}

impl Pending for Running {
    fn poll(&mut self) -> Poll<Result<()>> {
        let Reducer { copier, kernel, tasks, .. } = &self.reducer;
        let bound = copier.context.bind_if_alive()?;
        if self.launched.is_none() {
            // SAFETY: whoever launched the reducer has vouched for the memory.
            let launch =
                || tasks.iter().try_for_each(|&task| unsafe { kernel.launch(&bound, task) });
            self.launched = copier.deferred.unless_blocking(launch);
        }
        match &self.launched {
            Some(launched) if kernel.is_idle(&bound)? => Poll::Ready(launched.clone()),
            _ => Poll::Pending,
        }
    }
}
