//! The completions of several queue pairs on one device: polled in one place, and sorted by queue pair.
//!
//! They share one completion queue, which grows as they come. Only where the device will not enlarge it
//! is there another, as large as those before it together. Whoever polls takes in everyone's entries.
//! Those wait for their owner, whose token the next [`Completions::poll`] reports.
//!
//! An entry names its queue pair by a number that the device uses again, and some devices keep the
//! entries of one that is destroyed. So making one is a single step under the lock, and so is
//! destroying one and emptying the queue after it.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rdma_sys::{ibv_cq, ibv_qp};
use rustc_hash::FxHashMap;
use ucs::os::{Poller, fork_generation};
use ucs::{Error, Result, error, lock};
use uct::Token;

use super::Device;
use super::completion_queue::{Claim, CompletionChannel, CompletionQueue, Entry};
use super::library::Owned;

/// It takes nothing from the device until its first queue pair is made.
pub struct Completions {
    state: Mutex<State>,
    /// Whether it has ever had one. Most of a host's rails never do, and cost a poll nothing.
    is_used: AtomicBool,
    /// How many of them are connected ones.
    connected: AtomicUsize,
    /// What is to watch the completion channel, and under which key. Without it there is no channel.
    watcher: Option<(Arc<Poller>, u64)>,
    device: Arc<Device>,
}

#[derive(Default)]
struct State {
    /// Each with whether it has failed. Declared before their channel.
    queues: Vec<(CompletionQueue, bool)>,
    channel: Option<CompletionChannel>,
    owners: Owners,
}

#[derive(Default)]
struct Owners {
    by_number: FxHashMap<u32, Owner>,
    /// The numbers of those with news that is not yet reported.
    listed: Vec<u32>,
}

/// What waits for one queue pair.
struct Owner {
    /// The one for datagrams has none.
    token: Option<Token>,
    /// The address of its completion queue.
    queue: usize,
    entries: Vec<Entry>,
    /// Why no more will come.
    failure: Option<Error>,
    is_listed: bool,
}

impl Owners {
    /// Lists the owner of a queue pair, unless that is gone.
    #[inline]
    fn list(&mut self, number: u32) -> Option<&mut Owner> {
        let owner = self.by_number.get_mut(&number)?;
        if !std::mem::replace(&mut owner.is_listed, true) {
            self.listed.push(number);
        }
        Some(owner)
    }

    #[cold]
    fn fail(&mut self, queue: &CompletionQueue, cause: &Error) {
        let on_it = self.by_number.iter().filter(|(_, owner)| owner.queue == queue.raw().addr());
        for number in Vec::from_iter(on_it.map(|(&number, _)| number)) {
            self.list(number).into_iter().for_each(|owner| owner.failure = Some(cause.clone()));
        }
    }
}

impl State {
    /// Empties the queues.
    #[inline]
    fn sort(&mut self, device: &Device) {
        let owners = &mut self.owners;
        for (queue, has_failed) in &mut self.queues {
            let works = queue.poll(|number, entry| {
                owners.list(number).into_iter().for_each(|owner| owner.entries.push(entry));
            });
            if (!works || device.has_failed()) && !std::mem::replace(has_failed, true) {
                let what = if works { "adapter" } else { "completion queue" };
                owners.fail(queue, &error!(Io, "its {what} failed"));
            }
        }
    }
}

impl Completions {
    pub fn new(device: &Arc<Device>, watcher: Option<(Arc<Poller>, u64)>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            is_used: false.into(),
            connected: 0.into(),
            watcher,
            device: device.clone(),
        })
    }

    pub fn connected(&self) -> usize {
        self.connected.load(Relaxed)
    }

    /// Appends the tokens of the queue pairs that have had completions since the last call, and returns whether
    /// the one for datagrams has.
    #[inline]
    pub fn poll(&self, ready: &mut Vec<Token>) -> bool {
        if !self.is_used.load(Relaxed) {
            return false;
        }
        let (state, mut has_datagrams) = (&mut *lock(&self.state), false);
        state.sort(&self.device);
        let Owners { by_number, listed } = &mut state.owners;
        for number in listed.drain(..) {
            let owner = by_number.get_mut(&number).expect("one that goes is taken off the list");
            owner.is_listed = false;
            ready.extend(owner.token);
            has_datagrams |= owner.token.is_none();
        }
        has_datagrams
    }

    /// Empties the completion channel.
    pub fn take_events(&self) {
        lock(&self.state).channel.iter().for_each(CompletionChannel::take_events);
    }

    /// Has the next completion announced, and returns whether there is nothing to report until then.
    pub fn arm(&self) -> bool {
        let state = &mut *lock(&self.state);
        for (queue, has_failed) in state.queues.iter_mut().filter(|(_, has_failed)| !has_failed) {
            if let Err(cause) = queue.arm() {
                *has_failed = true;
                state.owners.fail(queue, &cause);
            }
        }
        state.sort(&self.device);
        state.owners.listed.is_empty()
    }

    /// The index of a queue that has room for `claim`.
    fn make_room(&self, state: &mut State, claim: Claim) -> Result<usize> {
        let State { queues, channel, .. } = state;
        let with_room = queues.iter().position(|(it, failed)| !failed && it.has_room(claim));
        let grown = || queues.iter_mut().position(|(it, failed)| !*failed && it.grow(claim));
        if let Some(index) = with_room.or_else(grown) {
            return Ok(index);
        }
        if let (None, Some((poller, key))) = (&channel, &self.watcher) {
            let new = CompletionChannel::new(&self.device)?;
            poller.watch(new.descriptor(), *key, false)?;
            *channel = Some(new);
        }
        let others = queues.iter().map(|(queue, _)| queue.capacity()).sum();
        let queue = CompletionQueue::new(&self.device, channel.as_ref(), claim, others)?;
        // The others may be armed, and their poller left alone.
        channel.as_ref().map(|_| queue.arm()).transpose()?;
        queues.push((queue, false));
        Ok(queues.len() - 1)
    }

    /// Has `make` make a queue pair on the completion queue that it is given.
    pub(super) fn join(
        self: &Arc<Self>,
        claim: Claim,
        token: Option<Token>,
        make: impl FnOnce(*mut ibv_cq) -> Result<Owned<ibv_qp>>,
    ) -> Result<Member> {
        let state = &mut *lock(&self.state);
        self.is_used.store(true, Relaxed);
        let index = self.make_room(state, claim)?;
        let made = make(state.queues[index].0.raw());
        let raw = made.inspect_err(|_| state.queues.retain(|(queue, _)| !queue.is_unused()))?;
        let queue = &mut state.queues[index].0;
        queue.claim(claim);
        // SAFETY: the queue pair is live.
        let (number, queue) = (unsafe { (*raw.raw()).qp_num }, queue.raw().addr());
        let owner = Owner { token, queue, entries: Vec::new(), failure: None, is_listed: false };
        state.owners.by_number.insert(number, owner);
        self.connected.fetch_add(token.is_some().into(), Relaxed);
        let (raw, completions, forks) = (ManuallyDrop::new(raw), self.clone(), fork_generation());
        Ok(Member { raw, number, claim, completions, forks })
    }
}

/// A queue pair, as its [`Completions`] know it.
pub(super) struct Member {
    raw: ManuallyDrop<Owned<ibv_qp>>,
    number: u32,
    claim: Claim,
    completions: Arc<Completions>,
    forks: u32,
}

impl Member {
    #[inline]
    pub fn raw(&self) -> *mut ibv_qp {
        self.raw.raw()
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Hands `take` every entry that has come for it. Returns, once, why no more will.
    #[inline]
    pub fn poll(&self, take: impl FnMut(Entry)) -> Option<Error> {
        let state = &mut *lock(&self.completions.state);
        state.sort(&self.completions.device);
        let owner = state.owners.by_number.get_mut(&self.number).expect("it has joined");
        owner.entries.drain(..).for_each(take);
        owner.failure.take()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // In a child, the queues are the parent's, and the lock may be held by a thread that it lacks.
        if self.forks != fork_generation() {
            return;
        }
        let state = &mut *lock(&self.completions.state);
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.raw) };
        let owner = state.owners.by_number.remove(&self.number).expect("it has joined");
        self.completions.connected.fetch_sub(owner.token.is_some().into(), Relaxed);
        state.owners.listed.retain(|&number| number != self.number);
        state.sort(&self.completions.device);
        state.queues.retain_mut(|(queue, _)| {
            if queue.raw().addr() == owner.queue {
                queue.release(self.claim);
            }
            !queue.is_unused()
        });
    }
}
