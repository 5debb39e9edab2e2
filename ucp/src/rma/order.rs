//! The order that one link's one-sided operations keep, and fences and flushes.
//!
//! UCX promises no order without a fence, yet Open MPI builds its accumulates from a get, a put and the atomic
//! that unlocks, with nothing between them. So an operation waits for the open ones that it could overtake: those
//! of another kind, and those that took another way to the target.
//!
//! A flush is over when everything queued before it has left and every one-sided operation before it is done at
//! its target. It does not wait for a message to be received, which may never happen.

use ucs::slab::Key;
use ucs::{Error, MemoryKind};

use super::{Access, Action};
use crate::data::Buffer;
use crate::link::Link;
use crate::proto::Step;
use crate::request::{Flags, Requests, Transfer};
use crate::wire::{Kind, header};

/// What the newest open operation is.
#[derive(Clone, Copy, Default)]
pub enum Newest {
    /// Its length decides its protocol, unless it is scattered: that is always pushed.
    Put {
        len: Option<usize>,
    },
    Get,
    /// The target carries it out before it reads the next frame.
    EmulatedAtomic,
    AdapterAtomic,
    /// The target carries it out with copies, and meanwhile reads on.
    DeviceAtomic,
    #[default]
    Nothing,
}

#[derive(Default)]
pub struct Order {
    /// Operations that have been sent and are not over.
    open: usize,
    newest: Newest,
    /// Writes that have no answer of their own: how many were sent, how many of them a flush has asked about,
    /// and how many are known done.
    written: u64,
    asked: u64,
    confirmed: u64,
    /// How many had been sent at the last fence. A mapped write must not overtake them.
    fenced: u64,
    /// Whether the next signal in the outbox has gone with its put.
    is_signal_carried: bool,
}

impl Order {
    pub fn open(&self) -> usize {
        self.open
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn is_confirmed(&self) -> bool {
        self.confirmed >= self.written
    }

    /// Whether every operation that has been sent is known to be done.
    pub fn is_done(&self) -> bool {
        self.is_confirmed() && self.open == 0
    }

    pub fn confirm(&mut self, count: u64) {
        self.confirmed = self.confirmed.max(count);
    }

    /// Counts a write that has no answer of its own.
    #[inline]
    pub fn note_write(&mut self) {
        self.written += 1;
    }

    /// Has fences, flushes and later operations wait for `transfer`.
    pub(super) fn note_open(&mut self, transfer: &mut Transfer, newest: Newest) {
        transfer.mark(Flags::ONE_SIDED);
        (self.open, self.newest) = (self.open + 1, newest);
    }

    /// One of those is over, or is to start again.
    pub fn note_over(&mut self, has_signalled: bool) {
        self.open -= 1;
        self.is_signal_carried |= has_signalled;
    }

    /// Whether the signal at the head of the outbox has been given already.
    pub(super) fn take_carried_signal(&mut self) -> bool {
        self.written += u64::from(self.is_signal_carried);
        std::mem::take(&mut self.is_signal_carried)
    }

    /// How many writes by message must be done before `action` takes another way: for a put those before a
    /// fence, and for a get or an atomic all of them.
    #[inline(always)]
    fn due_before(&self, action: Action) -> u64 {
        if matches!(action, Action::Get | Action::Atomic(_)) { self.written } else { self.fenced }
    }

    /// Whether there is nothing that `action` on mapped memory could overtake.
    #[inline(always)]
    pub fn is_clear_for(&self, action: Action) -> bool {
        self.open == 0 && self.confirmed >= self.due_before(action)
    }

    fn newest(&self) -> Newest {
        if self.open > 0 { self.newest } else { Newest::Nothing }
    }

    /// Whether `action` could overtake an open operation of another kind.
    pub(super) fn holds_back(&self, action: Action) -> bool {
        matches!(
            (self.newest(), action),
            (Newest::Put { .. }, Action::Get | Action::Atomic(_))
                | (Newest::Get, Action::Put | Action::Atomic(_))
                | (Newest::AdapterAtomic, Action::Put | Action::Get)
                | (Newest::DeviceAtomic, _)
        )
    }

    /// Whether a message for `access`, with a `len` as in [`Newest::Put`], could overtake an open operation of its own kind.
    pub(super) fn holds_back_message(&self, access: &Access, len: Option<usize>) -> bool {
        match (self.newest(), access.action) {
            // A device's copies gain too much from going together.
            (Newest::Put { len: open }, Action::Put) => {
                open != len && access.key.kind() == MemoryKind::Host
            }
            (Newest::AdapterAtomic, Action::Atomic(_)) => true,
            _ => false,
        }
    }

    /// Whether an operation on mapped memory or on an adapter must wait until some messages are done.
    pub(super) fn awaits_messages(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        action: Action,
    ) -> bool {
        if matches!(self.newest(), Newest::EmulatedAtomic) {
            return true;
        }
        self.fenced = self.due_before(action);
        if self.confirmed.max(self.asked) < self.fenced {
            self.confirm_writes(link, requests);
        }
        self.confirmed < self.fenced
    }

    /// Frames keep their order, so only a transfer beside them or a mapped write could overtake.
    pub fn fence(&mut self) -> Step {
        if self.open > 0 {
            return Step::Wait;
        }
        // The fence of a signal that has gone with its put has nothing left to hold back.
        if !self.is_signal_carried {
            self.fenced = self.written;
        }
        Step::Done
    }

    /// Starts the flush `id`, which is at the head of the outbox. It reports `refusal`.
    pub fn flush(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        id: Key,
        refusal: &mut Option<Error>,
    ) -> Step {
        if self.open > 0 {
            return Step::Wait;
        }
        if self.is_confirmed() {
            requests[id].mark(Flags::LENT);
            self.on_confirmed(link, requests, id, refusal);
        } else {
            self.ask(link, &mut requests[id], id);
        }
        Step::Done
    }

    /// Has the writes so far confirmed, unless that is under way, and leaves a refusal to the next flush.
    pub fn confirm_writes(&mut self, link: &mut Link, requests: &mut Requests) {
        if self.asked < self.written {
            let id = requests.open_on(link.connection(), Buffer::empty());
            requests[id].mark(Flags::FLUSH | Flags::PASSIVE);
            self.ask(link, &mut requests[id], id);
        }
    }

    fn ask(&mut self, link: &mut Link, flush: &mut Transfer, id: Key) {
        self.asked = self.written;
        flush.ask(self.asked);
        link.control(header(Kind::Flush, 0, 0, id.to_bits()), &[]);
    }

    /// The peer has done the writes that the flush `id` asked about.
    pub fn on_confirmed(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        id: Key,
        refusal: &mut Option<Error>,
    ) {
        self.confirm(requests[id].end() as u64);
        link.touch();
        let reports = !requests[id].has(Flags::PASSIVE);
        requests.end(id, refusal.take_if(|_| reports).map_or(Ok(()), Err));
    }
}
