//! A collective that is under way and owns its buffers.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ucp::Failed;
use ucs::Result;

use crate::collective::{Job, Outcome};

/// How long a task polls for itself before it leaves that to a thread.
const SPIN: Duration = Duration::from_micros(100);

/// A started collective, which hands its input and its output back. It is a future, for any
/// runtime.
///
/// It moves while any thread waits for a collective of its group, and while it is awaited. Dropping
/// it cancels nothing, and the buffers are freed when it is over.
#[must_use = "only the request tells whether the collective succeeded"]
pub struct Request<B: Send + 'static> {
    job: Job,
    /// `None` once they have been handed back.
    buffers: Option<B>,
    outcome: Outcome,
    first_poll: Option<Instant>,
}

impl<B: Send + 'static> Request<B> {
    pub(super) fn new(job: &Job, buffers: B, begun: Result<Option<Outcome>>) -> Self {
        let outcome = begun.map(|pending| pending.unwrap_or_else(|| Outcome::of(Ok(()))));
        let outcome = outcome.unwrap_or_else(|error| Outcome::of(Err(error)));
        Self { job: job.clone(), buffers: Some(buffers), outcome, first_poll: None }
    }

    /// Makes some progress, and returns whether the collective is over.
    pub fn is_done(&mut self) -> bool {
        self.job.progress();
        self.outcome.result().is_some()
    }

    /// Blocks the thread until it is over.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        self.finish(self.outcome.wait(|| self.job.progress()))
    }

    fn finish(&mut self, result: Result<()>) -> Result<B, Failed<B>> {
        let buffer = self.buffers.take().expect("a request has only one result");
        match result {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

impl<B: Send + 'static> Future for Request<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        self.job.progress();
        if let Some(result) = self.outcome.poll(task.waker()) {
            return Poll::Ready(self.finish(result));
        }
        // A store to shared memory wakes nobody, so somebody must poll.
        if self.first_poll.get_or_insert_with(Instant::now).elapsed() < SPIN
            || self.job.progress_in_background().is_err()
        {
            task.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl<B: Send + 'static> Unpin for Request<B> {}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        self.outcome.adopt(|| Box::new(self.buffers.take()));
    }
}

impl<B: Send + 'static> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("result", &self.outcome.result()).finish_non_exhaustive()
    }
}
