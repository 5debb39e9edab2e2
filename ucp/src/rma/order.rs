//! The order that one-sided operations keep without a fence.
//!
//! UCX promises none, yet Open MPI builds its accumulates from a get, a put and the atomic that unlocks,
//! with nothing between them. So an operation waits for the open ones that it could overtake: those of
//! another kind, and those that took another way to the target.

use ucs::MemoryKind;
use ucs::slab::Key;

use super::{Access, Action, Ledger};
use crate::engine::outbox::Step;
use crate::engine::peer::{Link, Peer};
use crate::engine::request::{Flags, State};
use crate::engine::{Engine, PeerId};

/// What a peer's newest open operation is.
#[derive(Clone, Copy, Default)]
pub enum Newest {
    Put {
        len: usize,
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

impl Ledger {
    /// How many writes by message must be done before `action` takes another way: for a put those before a
    /// fence, and for a get or an atomic all of them.
    #[inline(always)]
    fn due_before(&self, action: Action) -> u64 {
        if matches!(action, Action::Get | Action::Atomic(_)) { self.written } else { self.fenced }
    }
}

impl Peer {
    /// Whether there is nothing at all that `action` on mapped memory could overtake.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, action: Action) -> bool {
        let is_done = |ledger: &Ledger| ledger.confirmed >= ledger.due_before(action);
        self.queue.len() | self.one_sided == 0
            && self.link.as_ref().is_some_and(|link| is_done(&link.remote_memory))
    }

    fn open(&self) -> Newest {
        if self.one_sided > 0 { self.newest } else { Newest::Nothing }
    }

    /// Whether `action` could overtake an open operation of another kind.
    pub(super) fn holds_back(&self, action: Action) -> bool {
        matches!(
            (self.open(), action),
            (Newest::Put { .. }, Action::Get | Action::Atomic(_))
                | (Newest::Get, Action::Put | Action::Atomic(_))
                | (Newest::AdapterAtomic, Action::Put | Action::Get)
                | (Newest::DeviceAtomic, _)
        )
    }

    /// Whether a message for `access`, of `len` bytes, could overtake an open operation of its own kind.
    pub(super) fn holds_back_message(&self, access: &Access, len: usize) -> bool {
        match (self.open(), access.action) {
            // Its length decides its protocol. A device's copies gain too much from going together.
            (Newest::Put { len: open }, Action::Put) => {
                open != len && access.key.kind() == MemoryKind::Host
            }
            (Newest::AdapterAtomic, Action::Atomic(_)) => true,
            _ => false,
        }
    }
}

impl Engine {
    /// Has fences, flushes and later operations wait for the request `id`.
    pub fn count_one_sided(&mut self, peer: PeerId, id: Key, action: Action) {
        let (request, peer) = (&mut self.requests[id], &mut self.peers[peer.0]);
        request.flags |= Flags::ONE_SIDED;
        peer.one_sided += 1;
        peer.newest = match (action, request.state) {
            (Action::Put, _) => Newest::Put { len: request.len },
            (Action::Get, _) => Newest::Get,
            (_, State::Fetching) => Newest::AdapterAtomic,
            _ => Newest::EmulatedAtomic,
        };
    }

    /// Holds an operation on mapped memory or on an adapter back until the messages that it must follow are
    /// done.
    pub(super) fn await_messages(&mut self, peer: PeerId, action: Action) -> Step {
        if matches!(self.peers[peer.0].open(), Newest::EmulatedAtomic) {
            return Step::Wait;
        }
        let Some(Link { remote_memory: ledger, .. }) = self.link(peer) else { return Step::Done };
        ledger.fenced = ledger.due_before(action);
        if ledger.confirmed >= ledger.fenced {
            return Step::Done;
        }
        if ledger.asked < ledger.fenced {
            self.confirm_writes(peer);
        }
        Step::Wait
    }
}
