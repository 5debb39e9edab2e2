//! One put, get or atomic: checking it, cutting a long list into parts, and doing it on mapped memory.

use std::sync::atomic::{Ordering::Release, fence};
use std::task::Poll;

use ucs::slab::Key;
use ucs::{Result, Span, error};

use crate::data::{Buffer, Devices};
use crate::memory::{Atomic, Mapped, Remote, RemoteKey, Rights};
use crate::request::{Flags, Requests};

/// The most segments in one frame. A longer list becomes a group of transfers.
const SEGMENTS: usize = 448;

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
    fn rights(self) -> Rights {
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
            Self::Get | Self::Map => local.write(offset, remote.bytes(), true),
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
    // A program may spin on this put and then read an earlier one.
    fence(Release);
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
    /// For a put, the signal that is queued behind it, in case it can take that along.
    pub signal: Option<Box<Access>>,
}

impl Access {
    pub fn new(key: &RemoteKey, remote: Remote, action: Action) -> Self {
        Self { key: key.clone(), remote, action, by_message: false, signal: None }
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

    /// Checks the operation of the transfer `id` on `connection`, and lists what must be queued for it.
    pub fn prepare(
        self,
        (id, connection): (Key, Key),
        requests: &mut Requests,
        devices: &Devices,
        queued: &mut Vec<(Key, Self)>,
    ) {
        let (transfer, action) = (&mut requests[id], self.action);
        let checked = self.check(action.len(transfer.buffer()));
        if let Poll::Ready(Err(error)) =
            checked.map_or_else(|it| Err(it).into(), |()| transfer.buffer().ready())
        {
            return requests.end(id, Err(error));
        }
        let is_write = action.rights().contains(Rights::WRITE);
        transfer.mark(if is_write { Flags::FOR_FLUSH } else { Flags::FOR_FLUSH | Flags::READS });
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
                requests.open_group(id);
                let mut offset = 0;
                for segments in list.chunks(SEGMENTS) {
                    let len = segments.iter().map(|(_, len)| len).sum();
                    let buffer = requests[id].buffer().slice(offset, len, devices);
                    let part = Self::new(&self.key, Remote::List(segments.to_vec()), action);
                    let ids = (requests.open_part(id, connection, buffer), connection);
                    Self { by_message: self.by_message, ..part }
                        .prepare(ids, requests, devices, queued);
                    offset += len;
                }
                requests.leave(id, None);
            }
            _ => {
                if matches!(action, Action::Put) && self.key.mapping().is_none() {
                    transfer.buffer().flatten();
                }
                queued.push((id, self));
            }
        }
    }
}
