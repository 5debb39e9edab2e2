//! The order that one-sided operations keep without a fence.
//!
//! UCX promises none, yet Open MPI builds its accumulates from a get, a put and the atomic that unlocks,
//! with nothing between them. So an operation waits for open puts and gets of another kind, and the open
//! ones are all of one kind, atomics aside.

use ucs::slab::Key;

use super::Action;
use crate::engine::peer::Peer;
use crate::engine::request::Flags;
use crate::engine::{Engine, PeerId};

/// What a peer's newest open operation is.
#[derive(Clone, Copy, Default)]
pub enum Newest {
    Put {
        len: usize,
    },
    Get,
    #[default]
    Other,
}

impl Peer {
    fn open(&self) -> Newest {
        if self.one_sided > 0 { self.newest } else { Newest::Other }
    }

    /// Whether `action` could overtake an open operation of another kind.
    pub(super) fn holds_back(&self, action: Action) -> bool {
        matches!(
            (self.open(), action),
            (Newest::Put { .. }, Action::Get | Action::Atomic(_))
                | (Newest::Get, Action::Put | Action::Atomic(_))
        )
    }

    /// Whether an emulated put of `len` bytes could overtake an open one, by taking another protocol.
    pub(super) fn holds_back_put(&self, len: usize) -> bool {
        matches!(self.open(), Newest::Put { len: open } if open != len)
    }
}

impl Engine {
    /// Has fences, flushes and other kinds of operation wait for the request `id`.
    pub fn count_one_sided(&mut self, peer: PeerId, id: Key, action: Action) {
        let (request, peer) = (&mut self.requests[id], &mut self.peers[peer.0]);
        request.flags |= Flags::ONE_SIDED;
        peer.one_sided += 1;
        peer.newest = match action {
            Action::Put => Newest::Put { len: request.len },
            Action::Get => Newest::Get,
            _ => Newest::Other,
        };
    }
}
