//! A team's calls, which run one after another in the order in which they were started.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use ucs::Result;
use uct::Pending;

use super::counters::Counters;
use super::lifecycle::Lifecycle;
use super::resources::Resources;
use super::waiting::Caller;
use crate::collective::call::Call;
use crate::collective::engine::poll_all;
use crate::collective::schedule::Peer;

/// What is told a call's result.
pub type Completion = Box<dyn FnOnce(Result<()>) + Send>;

struct Waiting {
    call: Call,
    /// GPU work that must end first.
    after: Vec<Box<dyn Pending>>,
    completion: Completion,
}

/// Who a team is. That is all it costs until its first call.
#[derive(Clone)]
pub struct Identity {
    pub resources: Arc<Resources>,
    pub key: u64,
    pub peers: Vec<Peer>,
    pub rank: usize,
    pub is_founding: bool,
}

#[derive(Default)]
pub struct Queue {
    lifecycle: Option<Box<Lifecycle>>,
    waiting: VecDeque<Waiting>,
}

#[inline(always)]
fn lifecycle<'a>(lifecycle: &'a mut Option<Box<Lifecycle>>, team: &Identity) -> &'a mut Lifecycle {
    #[cold]
    fn new(team: &Identity) -> Box<Lifecycle> {
        Box::new(Lifecycle::new(
            &team.resources,
            team.key,
            team.peers.clone(),
            team.rank,
            team.is_founding,
        ))
    }
    lifecycle.get_or_insert_with(|| new(team))
}

impl Queue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Runs `call` as far as it goes. The queue is empty, and a call that is pending must be
    /// [pushed](Queue::push).
    ///
    /// # Safety
    /// Its memory stays valid until it is over.
    #[inline(always)]
    pub unsafe fn attempt(
        &mut self,
        team: &Identity,
        call: &Call,
        caller: Caller,
    ) -> Poll<Result<()>> {
        // SAFETY: passed on to the caller.
        unsafe { lifecycle(&mut self.lifecycle, team).advance(call, caller) }
    }

    /// # Safety
    /// The call's memory stays valid until its completion is handed out.
    pub unsafe fn push(
        &mut self,
        call: Call,
        after: Vec<Box<dyn Pending>>,
        completion: Completion,
    ) {
        self.waiting.push_back(Waiting { call, after, completion });
    }

    /// Adds the calls that end to `over`, and returns whether anything has happened.
    pub fn advance(&mut self, team: &Identity, over: &mut Vec<(Completion, Result<()>)>) -> bool {
        let lifecycle = lifecycle(&mut self.lifecycle, team);
        while let Some(first) = self.waiting.front_mut() {
            match poll_all(&mut first.after) {
                Poll::Pending => return !over.is_empty(),
                Poll::Ready(settled) => settled.unwrap_or_else(|error| lifecycle.fail(error)),
            }
            // SAFETY: whoever pushed it has vouched for its memory.
            let Poll::Ready(result) = (unsafe { lifecycle.resume(&first.call) }) else {
                break;
            };
            over.extend(self.waiting.pop_front().map(|first| (first.completion, result)));
        }
        !over.is_empty() || lifecycle.has_moved()
    }

    pub fn lifecycle(&mut self, team: &Identity) -> &mut Lifecycle {
        lifecycle(&mut self.lifecycle, team)
    }

    pub fn counters(&self) -> Counters {
        self.lifecycle.as_ref().map(|it| it.counters().clone()).unwrap_or_default()
    }
}
