//! A transfer that carries several of the application's puts or gets. Each has its record and no transfer of its
//! own, and all end as the transfer does.

use ucs::slab::Key;
use ucs::{Span, error};

use super::{Completion, Flags, Record, RequestId, Requests, Stage, State, Transfer};
use crate::data::{Buffer, Data, Devices};

/// One operation of a batch: this end's bytes, and their address at the peer.
pub struct Member {
    record: Record,
    local: Span,
    address: u64,
    is_wanted: bool,
}

impl Transfer {
    /// The operations that it carries, if it is a batch.
    pub fn members(&self) -> &[Member] {
        self.rare.as_ref().map_or(&[], |rare| &rare.members)
    }

    /// Their places at the peer, if members have come or gone since the last call.
    pub fn take_new_places(&mut self) -> Option<impl Iterator<Item = (u64, usize)>> {
        self.has(Flags::REGROUPED).then(|| self.unmark(Flags::REGROUPED))?;
        Some(self.members().iter().map(|it| (it.address, it.local.len)))
    }

    /// Its record, or theirs.
    pub(super) fn records(&self) -> impl Iterator<Item = Record> {
        self.record.into_iter().chain(self.members().iter().map(|member| member.record))
    }
}

impl Requests {
    /// Adds an operation to the batch `id`, whose buffer has its `local` bytes already.
    pub fn add_member(
        &mut self,
        id: Key,
        (local, address): (Span, u64),
        completion: Option<Completion>,
    ) -> RequestId {
        let (record, batch) = (self.pool.record_for(completion), &mut self.transfers[id]);
        record.set_transfer(Some(id));
        record.set_stage(Stage::Carried);
        batch.mark(if completion.is_none() { Flags::UNWANTED } else { Flags::empty() });
        batch.rare().members.push(Member {
            record,
            local,
            address,
            is_wanted: completion.is_some(),
        });
        batch.note_regrouped();
        record.id()
    }

    /// The batch that carries the request `id`, if none of that has been sent.
    pub fn queued_batch(&self, id: RequestId) -> Option<Key> {
        let batch = self.pool.find(id).filter(|it| it.stage() == Stage::Carried)?.transfer()?;
        (self[batch].state == State::Queued).then_some(batch)
    }

    /// Cancels `member` of that batch, whose record is then to be notified.
    pub fn cancel_member(&mut self, (id, member): (Key, RequestId), devices: &Devices) {
        let (batch, record) = (&mut self.transfers[id], member.record());
        batch.rare().members.retain(|it| it.record != record);
        let rest = Data::list(batch.members().iter().map(|it| it.local));
        // SAFETY: each member's memory is valid until its record is notified.
        batch.buffer = unsafe { Buffer::new(rest, devices) };
        batch.note_regrouped();
        record.set_outcome(Err(error!(Cancelled, "the request was cancelled")).into());
        if batch.members().is_empty() {
            self.cancel(id);
        }
    }

    /// Passes a finished batch's outcome to its members.
    pub(super) fn hand_over_members(&mut self, id: Key) {
        let members = std::mem::take(&mut self[id].rare().members);
        let Some(outcome) = self.transfers.remove(id).map(Transfer::into_outcome) else { return };
        for Member { record, local, is_wanted, .. } in members {
            let len = outcome.len.min(local.len);
            record.set_outcome(super::Outcome { len, ..outcome.clone() });
            if is_wanted { self.due.push(record) } else { record.notify() }
        }
    }
}
