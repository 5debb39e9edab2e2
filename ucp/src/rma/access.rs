//! One put, get or atomic: checking it, cutting a long list into parts, and doing it on mapped memory.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::fence;
use std::task::Poll;

use ucs::slab::Key;
use ucs::{Result, Span, error};

use crate::data::{Buffer, Devices};
use crate::memory::{Atomic, Mapped, Remote, RemoteKey, Rights};
use crate::request::{Flags, Requests};

/// The most segments in one frame. A longer list becomes a group of transfers.
pub const SEGMENTS: usize = 448;

#[derive(Clone, Copy)]
pub enum Action {
    Put,
    Get,
    /// The buffer, unless it is empty, takes the old value.
    Atomic(Atomic),
    /// An atomic that is withheld if a write before it has failed.
    Signal(Atomic),
    /// Only finds out whether the memory can be mapped.
    Map,
}

impl Action {
    #[inline(always)]
    pub fn rights(self) -> Rights {
        match self {
            Self::Put => Rights::WRITE,
            Self::Get => Rights::READ,
            Self::Atomic(_) | Self::Signal(_) => Rights::all(),
            Self::Map => Rights::empty(),
        }
    }

    #[inline(always)]
    pub(super) fn atomic(self) -> Option<Atomic> {
        if let Self::Atomic(atomic) | Self::Signal(atomic) = self { Some(atomic) } else { None }
    }

    /// What holds of its transfer.
    pub fn flags(self) -> Flags {
        let is_write = self.rights().contains(Rights::WRITE);
        if is_write { Flags::FOR_FLUSH } else { Flags::FOR_FLUSH | Flags::READS }
    }

    /// How many remote bytes it concerns.
    #[inline(always)]
    fn len(self, local: &Buffer) -> usize {
        self.atomic().map_or(local.len(), |atomic| atomic.len())
    }

    #[inline(always)]
    fn apply(self, remote: Mapped, local: &mut Buffer, offset: usize) -> Result<()> {
        match self {
            Self::Put => return remote.store_from(local, offset),
            Self::Atomic(atomic) | Self::Signal(atomic) => {
                let old = remote.apply(&atomic)?.to_le_bytes();
                local.write(0, old[..local.len()].into(), true);
            }
            Self::Get | Self::Map => {
                local.write(offset, remote.bytes(), true);
                // It may be a flag, after which the program loads the data itself.
                fence(Acquire);
            }
        }
        Ok(())
    }
}

/// Does `action` on the key's mapping, with host memory that is ready and not packed.
#[inline(always)]
pub fn by_processor(
    key: &RemoteKey,
    remote: &Remote,
    action: Action,
    local: &mut Buffer,
) -> Result<()> {
    let (len, rights) = (action.len(local), action.rights());
    // A program may spin on this put and then read an earlier one. This get may follow a spin on a flag.
    fence(AcqRel);
    match *remote {
        Remote::At(address) => action.apply(key.mapped(address, len, rights)?, local, 0),
        _ => {
            key.visit_mapped((remote, len, rights), |run, offset| action.apply(run, local, offset))
        }
    }
}

#[derive(Clone)]
pub struct Access {
    pub key: RemoteKey,
    pub remote: Remote,
    pub action: Action,
    /// Whether it keeps off the adapter.
    pub by_message: bool,
    /// Its place, from 1, among those that its link has given to movers. It is zero until then.
    pub turn: u64,
    /// For a put, the signal that is queued behind it, in case it can take that along.
    pub signal: Option<Box<Access>>,
}

impl Access {
    pub fn new(key: &RemoteKey, remote: Remote, action: Action) -> Self {
        Self { key: key.clone(), remote, action, by_message: false, turn: 0, signal: None }
    }

    /// Fails unless its key allows it on `len` bytes.
    pub(super) fn check(&self, len: usize) -> Result<()> {
        let Self { key, remote, action, .. } = self;
        let locate = |address, len| {
            key.grant()
                .check(address, len, action.rights())
                .map(|_| Span::new(address as *const u8, len))
        };
        remote.data(len, locate)?;
        match (action.atomic(), remote) {
            (Some(atomic), &Remote::At(address)) => atomic.check_alignment(address),
            _ => Ok(()),
        }
    }

    /// Checks the operation of the transfer `id`, and lists what must be queued for it.
    pub fn prepare(
        mut self,
        id: Key,
        (requests, devices): (&mut Requests, &Devices),
        queued: &mut Vec<(Key, Self)>,
    ) {
        let (transfer, action) = (&mut requests[id], self.action);
        let checked = self.check(action.len(transfer.buffer()));
        if let Poll::Ready(Err(error)) =
            checked.map_or_else(|it| Err(it).into(), |()| transfer.buffer().ready())
        {
            return requests.end(id, Err(error));
        }
        transfer.mark(action.flags());
        self.remote.simplify(transfer.len());
        match (action, &self.remote) {
            (Action::Put | Action::Get, _) if transfer.len() == 0 => requests.skip(id),
            (_, Remote::List(list)) if list.len() > SEGMENTS && transfer.buffer().is_packed() => {
                let count = list.len();
                let cause = error!(
                    Unsupported,
                    "packed data goes to at most {SEGMENTS} remote segments, not {count}"
                );
                requests.end(id, Err(cause));
            }
            (_, Remote::List(list)) if list.len() > SEGMENTS => {
                let part = |segments: &[(u64, usize)]| {
                    (Remote::List(segments.to_vec()), segments.iter().map(|(_, len)| len).sum())
                };
                self.divide(id, list.chunks(SEGMENTS).map(part), (requests, devices), queued);
            }
            _ => {
                // Whoever sends it may not be the owner.
                if matches!(action, Action::Put)
                    && self.key.mapping().is_none()
                    && transfer.buffer().is_packed()
                {
                    transfer.buffer().flatten();
                }
                queued.push((id, self));
            }
        }
    }

    /// Makes the transfer `id` a group, with a part for each of these places and lengths.
    fn divide(
        &self,
        id: Key,
        parts: impl Iterator<Item = (Remote, usize)>,
        (requests, devices): (&mut Requests, &Devices),
        queued: &mut Vec<(Key, Self)>,
    ) {
        let (connection, mut offset) = (requests[id].connection().expect("it has a peer"), 0);
        requests.open_group(id);
        for (remote, len) in parts {
            let buffer = requests[id].buffer().slice(offset, len, devices);
            let part = Self {
                by_message: self.by_message,
                turn: self.turn,
                ..Self::new(&self.key, remote, self.action)
            };
            part.prepare(requests.open_part(id, connection, buffer), (requests, devices), queued);
            offset += len;
        }
        requests.leave(id, None);
    }

    /// The runs that are contiguous at both ends, each with its offset in the key's memory. `None` if `local` is
    /// packed, or they may be more than `most`.
    pub(super) fn pieces(&self, local: &Buffer, most: usize) -> Option<Vec<(usize, Span)>> {
        let segments = self.remote.segments(local.len());
        (local.count_runs()?.max(segments.len()) <= most).then_some(())?;
        let (mut runs, mut run) = (local.runs(0, local.len()).into_iter(), Span::EMPTY);
        let mut pieces = Vec::with_capacity(segments.len().max(runs.len()));
        for (address, len) in segments {
            let start = (address - self.key.address()) as usize;
            let (mut offset, end) = (start, start + len);
            while offset < end {
                run = if run.len > 0 { run } else { runs.next()? };
                let piece = run.take(end - offset);
                pieces.push((offset, piece));
                (offset, run) = (offset + piece.len, run.skip(piece.len));
            }
        }
        Some(pieces)
    }
}
