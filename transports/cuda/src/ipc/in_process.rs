//! The mover between two workers of one process, which copies straight from buffer to buffer.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use ucs::{Result, Span, error};
use uct::{
    Allocation, Buffer, Fetch, Mover, OneSided, OneSidedList, Piece, Report, Sleep, TransferId,
};

use super::batches::Batches;
use super::buffer_table::BufferTable;
use super::exposure::ID;
use super::wire::Outbox;
use crate::copy::plan::{Plan, Planner};

/// A copy that waits for the next batch.
struct QueuedCopy {
    id: TransferId,
    table: Arc<BufferTable>,
    /// The buffer in the table, and where in it to start.
    remote: (TransferId, usize),
    local: Span,
    is_put: bool,
}

pub struct InProcess {
    offers: Option<Arc<BufferTable>>,
    queued: Vec<QueuedCopy>,
    batches: Batches<TransferId>,
    outbox: Outbox,
}

/// Memory that needs no mapping.
struct Own(Span);

impl InProcess {
    pub fn new() -> Self {
        Self {
            offers: None,
            queued: Vec::new(),
            batches: Batches::new(),
            outbox: Outbox::default(),
        }
    }

    /// Has the pieces of `list` copied to or from the `buffer` in its key's table.
    fn enqueue(
        &mut self,
        buffer: TransferId,
        OneSidedList { id, key, is_put, pieces, .. }: OneSidedList,
    ) {
        match BufferTable::find(key) {
            Ok(table) => {
                self.outbox.divide(id, pieces.len());
                self.queued.extend(pieces.iter().map(|&(offset, local)| QueuedCopy {
                    id,
                    table: table.clone(),
                    remote: (buffer, offset),
                    local,
                    is_put,
                }));
            }
            Err(error) => self.outbox.end(id, Err(error)),
        }
    }

    fn issue(&mut self) {
        for queued in self.queued.chunk_by(|a, b| Arc::ptr_eq(&a.table, &b.table)) {
            let (mut table, mut planner) = (queued[0].table.lock(), Planner::default());
            for &QueuedCopy { id, remote: (buffer, offset), local, is_put, .. } in queued {
                let ends = table
                    .part(buffer, offset, local.len)
                    .map(|far| if is_put { (local, far) } else { (far, local) });
                match ends.and_then(|(from, to)| planner.plan(&Piece { from, to })) {
                    // SAFETY: the table's owner waits for its copies, and this end for the report.
                    Ok(Plan::Issue(copier, _, copy)) => unsafe { self.batches.add(&copier, &[copy], id) },
                    Ok(_) => self.outbox.end(id, Err(error!(
                        Unreachable,
                        "one buffer's CUDA context has stream-ordered transfers, and its kernels do not reach the other"
                    ))),
                    // The target of a one-sided operation says why it is refused.
                    Err(error) if buffer == ID => self.outbox.end(id, Err(error)),
                    Err(error) => self.outbox.report(Report::Fetched(id, Err(error))),
                }
            }
            table.track(self.batches.issue());
        }
        self.queued.clear();
    }
}

impl Mover for InProcess {
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        key: &mut Vec<u8>,
        _: &mut Vec<Report>,
    ) -> Result<()> {
        let table = match &mut self.offers {
            Some(table) => table,
            none => none.insert(BufferTable::new()?),
        };
        table.lock().put(id, from.span);
        key.extend_from_slice(table.name());
        Ok(())
    }

    fn release(&mut self, id: TransferId) {
        self.offers.iter().for_each(|table| table.lock().remove(id));
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, _: &mut Vec<Report>) {
        let Fetch { id, offer, key, offset, to } = fetch;
        let pieces = &[(offset, to.span)];
        self.enqueue(offer, OneSidedList { id, key, is_put: false, kind: to.kind, pieces });
    }

    unsafe fn access(&mut self, it: OneSided<'_>, _: &mut Vec<Report>) {
        self.enqueue(ID, it.as_list(&[(it.offset, it.local.span)]));
    }

    unsafe fn access_list(&mut self, list: OneSidedList<'_>, _: &mut Vec<Report>) {
        self.enqueue(ID, list);
    }

    fn map(&mut self, key: &[u8]) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(Own(BufferTable::find(key)?.lock().get(ID)?)))
    }

    fn progress(&mut self, _waker: &Waker, reports: &mut Vec<Report>) -> Sleep {
        while let Some((ids, outcome)) = self.batches.next_ended() {
            ids.into_iter().for_each(|id| self.outbox.end(id, outcome.clone()));
        }
        let now = Instant::now();
        if !self.batches.should_linger(now, self.queued.iter().map(|copy| copy.local.len as u64)) {
            self.issue();
        }
        self.outbox.flush(reports);
        self.batches.sleep(now)
    }

    fn close(&mut self) -> Poll<()> {
        self.queued.clear();
        while self.batches.next_ended().is_some() {}
        let unread = self.offers.as_ref().is_none_or(|table| table.lock().close());
        if unread && self.batches.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for InProcess {
    fn drop(&mut self) {
        while self.close().is_pending() {
            std::thread::yield_now();
        }
    }
}

impl Allocation for Own {
    fn span(&self) -> Span {
        self.0
    }
}
