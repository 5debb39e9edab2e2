//! A collective before it starts.

use std::task::Poll;

use ucp::Failed;
use ucs::{Result, Span};

use super::arguments::Arguments;
use super::buffer::{Input, Output, Queued, sealed};
use super::request::Request;
use crate::collective::{Caller, Outcome, Team};

/// A collective on an input `I` and an output `O`. Nothing happens until it is waited for, started
/// or awaited.
///
/// ```
/// # fn main() -> ucg::Result<()> {
/// # let group = &ucg::Group::threads(&ucp::Context::new()?, 1)?[0];
/// use ucg::{InPlace, Op};
///
/// let mut sums = [0.0; 2];
/// group.all_reduce(Op::Sum, &[1.0, 2.0], &mut sums).wait()?;
///
/// let request = group.all_reduce(Op::Max, InPlace, vec![group.rank() as u32]).start();
/// let (_, highest) = request.wait()?;
/// assert_eq!(highest, [group.size() as u32 - 1]);
/// # Ok(())
/// # }
/// ```
///
/// All ranks start the same collectives in the same order, and any number may be under way. After
/// any failure the group's other ranks are told, and all its later calls fail.
#[must_use = "a collective does nothing until it is waited for, started or awaited"]
pub struct Collective<'a, I, O> {
    team: &'a Team,
    arguments: Arguments<'a>,
    buffers: (I, O),
    locate: Locate<I, O>,
}

type Locate<I, O> = fn(&mut (I, O), &mut Queued) -> Result<(Option<Span>, Span)>;

impl<'a, I, O> Collective<'a, I, O> {
    pub(crate) fn new<T>(team: &'a Team, arguments: Arguments<'a>, input: I, output: O) -> Self
    where
        I: Input<T>,
        O: Output<T>,
    {
        let locate: Locate<I, O> = |(input, output), queued| {
            Ok((
                sealed::Readable::<T>::locate(input, queued)?,
                sealed::Writable::<T>::locate(output, queued)?,
            ))
        };
        Self { team, arguments, buffers: (input, output), locate }
    }

    /// Gives each rank's block this many elements, as MPI's `v` forms do. The blocks follow each
    /// other. All ranks call it; in a gather or a scatter only the root's counts are read.
    pub fn counts(self, counts: &'a [usize]) -> Self {
        self.send_and_receive_counts(counts, counts)
    }

    /// As [`Collective::counts`], for an all-to-all whose input and output differ.
    pub fn send_and_receive_counts(self, input: &'a [usize], output: &'a [usize]) -> Self {
        Self { arguments: self.arguments.with_counts(input, output), ..self }
    }

    /// Starts it, and gives its result or where that will be.
    ///
    /// # Safety
    /// The buffers are kept until there is a result.
    unsafe fn begin(&mut self, caller: Caller) -> Result<Option<Outcome>> {
        let (team, mut queued, mut outcome) = (self.team, Queued::new(), None);
        let call = (self.locate)(&mut self.buffers, &mut queued)
            .and_then(|(input, output)| {
                self.arguments.call(team.rank(), team.members().len(), input, output)
            })
            .inspect_err(|error| team.fail(error.clone()))?;
        let mut completion = || outcome.insert(Outcome::default()).completion();
        // SAFETY: passed on to the caller. The buffers' types keep the input and the output apart.
        unsafe {
            if !queued.is_empty() {
                team.start_after(&call, queued, completion());
            } else if let Poll::Ready(result) = team.start(&call, caller, completion) {
                result?;
            }
        }
        Ok(outcome)
    }

    /// Does it, and blocks the thread until it is over. The buffers may be borrowed.
    pub fn wait(mut self) -> Result<()> {
        // SAFETY: the buffers outlast the wait, which runs no code that could unwind.
        let outcome = unsafe { self.begin(Caller::Waits) }?;
        outcome.map_or(Ok(()), |outcome| outcome.wait(|| self.team.job().progress()))
    }
}

impl<I: Send + 'static, O: Send + 'static> Collective<'_, I, O> {
    /// Starts it without blocking. The request owns the buffers until it is over.
    pub fn start(mut self) -> Request<(I, O)> {
        // SAFETY: the request keeps the buffers until then, even if it is dropped or forgotten.
        let begun = unsafe { self.begin(Caller::GoesOn) };
        Request::new(self.team.job(), self.buffers, begun)
    }
}

impl<I: Send + 'static, O: Send + 'static> IntoFuture for Collective<'_, I, O> {
    type Output = Result<(I, O), Failed<(I, O)>>;
    type IntoFuture = Request<(I, O)>;

    fn into_future(self) -> Request<(I, O)> {
        self.start()
    }
}
