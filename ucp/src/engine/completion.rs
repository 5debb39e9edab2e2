//! How an operation ended, and whom to tell.

use ucs::Result;

/// How an operation ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Success, or the cause. After `Truncated` the other fields still describe what was delivered.
    pub result: Result<()>,
    /// The tag of a tagged receive's message.
    pub tag: u64,
    /// The bytes that a receive delivered.
    pub len: usize,
    /// The [name](crate::raw::Entered::name) of a tagged receive's sender.
    pub source: u64,
}

impl From<Result<()>> for Outcome {
    #[inline(always)]
    fn from(result: Result<()>) -> Self {
        Self { result, tag: 0, len: 0, source: 0 }
    }
}

/// What to call when a pending operation ends.
///
/// Operations take a closure that makes one, and call it only if they turn out to be pending. That
/// closure must not enter the worker's methods. It gives `None` if nobody wants the outcome.
#[derive(Clone, Copy)]
pub struct Completion {
    notify: unsafe fn(*mut (), Outcome),
    data: *mut (),
}

impl Completion {
    /// Has `notify` called with `data` and the outcome.
    ///
    /// # Safety
    /// That call is sound, on any thread, once for each operation that the completion is given to.
    #[inline(always)]
    pub unsafe fn new(notify: unsafe fn(*mut (), Outcome), data: *mut ()) -> Self {
        Self { notify, data }
    }

    /// Makes the call now.
    ///
    /// # Safety
    /// This stands for one operation that the completion was given to.
    #[inline(always)]
    pub unsafe fn run(self, outcome: Outcome) {
        // SAFETY: whoever made the completion vouched for the call.
        unsafe { (self.notify)(self.data, outcome) }
    }
}

// SAFETY: whoever makes a completion accepts that any thread which progresses the worker runs it.
unsafe impl Send for Completion {}
