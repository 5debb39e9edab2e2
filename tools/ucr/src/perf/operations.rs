//! One end's buffers for a trial, and each test's operation on one slot of them.
//!
//! The buffers may go only once every operation has ended, or the link has given up.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use serde_json::{Value, json};
use ucp::raw::{ActiveFlags, ActiveMessage, Atomic, AtomicOp, Data, Match, Payload};
use ucp::raw::{Remote, RemoteKey, Width};
use ucs::{MemoryKind, Result, Span, error};

use super::buffer::Buffer;
use super::control;
use super::link::Link;
use super::plan::{Plan, Test};

const TAG: u64 = 1;
const HANDLER: u16 = 1;
const INCREMENT: Atomic = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 1, compare: 0 };

pub struct Operations<'a> {
    link: &'a Link,
    plan: Plan,
    /// This end's memory, then the other's.
    memory: [MemoryKind; 2],
    pub outgoing: Buffer,
    pub incoming: Buffer,
    signal: Buffer,
    /// To the peer's buffer and its signal word, in a one-sided test.
    keys: Option<[RemoteKey; 2]>,
    /// The slot that the next active message fills.
    next_slot: Arc<AtomicUsize>,
}

impl<'a> Operations<'a> {
    pub fn new(link: &'a Link, plan: Plan, leads: bool) -> Result<Self> {
        let memory = [plan.memory[usize::from(!leads)], plan.memory[usize::from(leads)]];
        let (context, len) = (link.worker.context(), plan.slots() * plan.size);
        let is_target = |fetched| plan.test.is_one_sided() && plan.test.fetches() == fetched;
        let operations = Self {
            link,
            plan,
            memory,
            outgoing: Buffer::new(context, memory[0], len, is_target(true))?,
            incoming: Buffer::new(context, memory[0], len, is_target(false))?,
            signal: Buffer::new(context, MemoryKind::Host, size_of::<u64>(), true)?,
            keys: None,
            next_slot: Arc::default(),
        };
        if plan.test == Test::Active {
            link.worker.enter().set_handler(HANDLER, Some(Arc::new(operations.handler())), false);
        }
        Ok(operations)
    }

    fn handler(&self) -> impl Fn(ActiveMessage) + use<> {
        let (worker, tallies) = (self.link.worker.clone(), self.link.tallies.clone());
        let (buffer, size, kind) = (self.incoming.span, self.plan.size, self.memory[0]);
        let next_slot = self.next_slot.clone();
        move |message| {
            let (slot, tally) = (next_slot.load(Relaxed), &tallies.received);
            next_slot.store(slot + 1, Relaxed);
            let to = buffer.skip(slot * size).take(size);
            match message.payload {
                Payload::Here(bytes) if kind == MemoryKind::Host || bytes.is_empty() => {
                    // SAFETY: the handler is removed before the buffer goes, and the slot is its own.
                    unsafe { Span::from(&bytes[..]).copy_to(to) };
                    tally.end(Ok(()).into());
                }
                Payload::Here(_) => {
                    tally.end(Err(error!(Protocol, "data for the GPU came unasked")).into());
                }
                // SAFETY: as above, and see the module.
                Payload::Offered(offer) => tally.start(unsafe {
                    let data = Data::contiguous(to).with_kind(kind);
                    worker.enter().receive_message(None, offer, data, || tally.completion())
                }),
            }
        }
    }

    /// What the peer needs to [reach](Operations::reach) this end's memory.
    pub fn keys(&self) -> Value {
        let target = if self.plan.test.fetches() { &self.outgoing } else { &self.incoming };
        json!([target.key(), self.signal.key()])
    }

    pub fn reach(&mut self, keys: &Value) -> Result<()> {
        if self.plan.test.is_one_sided() {
            let key = |index: usize| RemoteKey::from_bytes(&control::bytes(&keys[index])?);
            self.keys = Some([key(0)?, key(1)?]);
        }
        Ok(())
    }

    /// Whether operations are loads and stores in the peer's memory, which no counter sees.
    pub fn is_mapped(&self) -> bool {
        self.keys.as_ref().is_some_and(|[key, _]| key.mapping().is_some())
    }

    /// Makes the next arrival fill the first slot.
    pub fn rewind(&self) {
        self.next_slot.store(0, Relaxed);
    }

    #[inline(always)]
    fn slot(&self, buffer: &Buffer, slot: usize) -> Data {
        let span = buffer.span.skip(slot * self.plan.size).take(self.plan.size);
        Data::contiguous(span).with_kind(self.memory[0])
    }

    /// Starts the test's operation. Its end is counted in the link's `started`.
    #[inline(always)]
    pub fn start(&self, slot: usize) {
        let (worker, peer) = (self.link.worker.enter(), self.link.peer);
        let tally = &self.link.tallies.started;
        let completion = || tally.completion();
        let data =
            self.slot(if self.plan.test.fetches() { &self.incoming } else { &self.outgoing }, slot);
        let at = |key: &RemoteKey| key.address().wrapping_add((slot * self.plan.size) as u64);
        // SAFETY: the slot is this operation's alone until the round ends; see the module.
        tally.start(unsafe {
            match (self.plan.test, &self.keys) {
                (Test::Tag, _) => worker.send(peer, TAG, data, false, completion),
                (Test::Stream, _) => worker.write_stream(peer, data, completion),
                (Test::Active, _) => {
                    let mut flags = ActiveFlags::empty();
                    flags.set(ActiveFlags::RENDEZVOUS, self.memory[1] != MemoryKind::Host);
                    worker.send_active(peer, HANDLER, flags, &[], data, completion)
                }
                (Test::Put, Some([key, _])) => {
                    worker.put(peer, key, Remote::At(at(key)), data, completion)
                }
                (Test::Get, Some([key, _])) => {
                    worker.get(peer, key, Remote::At(at(key)), data, completion)
                }
                (Test::Atomic, Some([key, _])) => {
                    worker.atomic(peer, key, at(key), INCREMENT, data, completion)
                }
                (Test::Signal, Some([key, signal])) => worker.put_with_signal(
                    peer,
                    (key, Remote::At(at(key)), data),
                    (signal, signal.address(), INCREMENT),
                    completion,
                ),
                (_, None) => unreachable!("a one-sided test has the peer's keys"),
            }
        });
    }

    /// Makes ready for the peer's operation on `slot`, where the test needs that.
    #[inline(always)]
    pub fn expect(&self, slot: usize) {
        let (worker, peer) = (self.link.worker.enter(), self.link.peer);
        let (tally, data) = (&self.link.tallies.received, self.slot(&self.incoming, slot));
        let (wanted, completion) =
            (Match { tag: TAG, mask: !0, peer: None }, || tally.completion());
        // SAFETY: the slot is this operation's alone until the round ends; see the module.
        tally.start(unsafe {
            match self.plan.test {
                Test::Tag => worker.receive(wanted, data, completion),
                Test::Stream => worker.read_stream(peer, data, self.plan.size, 1, completion),
                _ => return,
            }
        });
    }

    /// A count that rises by one for each of the peer's operations that has arrived.
    #[inline(always)]
    pub fn arrived(&self) -> usize {
        if self.plan.test != Test::Signal {
            return self.link.tallies.received.ended();
        }
        // SAFETY: the word is mapped and aligned, and is only ever changed atomically.
        unsafe { AtomicU64::from_ptr(self.signal.span.address.cast()) }.load(Acquire) as usize
    }
}

impl Drop for Operations<'_> {
    fn drop(&mut self) {
        self.link.worker.enter().set_handler(HANDLER, None, false);
    }
}
