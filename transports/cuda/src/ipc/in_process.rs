//! The mover between two workers of one process, where the receiver copies straight from the sender.
//!
//! Offers lie on the sender's shelf, and the receiver issues its copies while it holds that shelf's
//! lock. A sender that closes empties the shelf and waits for those copies, with no help.

use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, Waker};
use std::time::Instant;

use rustc_hash::FxHashMap;
use ucs::{Result, Span, error, lock};
use uct::{Buffer, Fetch, Mover, Pending, Piece, Report, Sleep, TransferId};

use super::batch::Batches;
use super::wire::malformed;
use crate::plan::{Plan, plan};
use crate::queue::Ticket;

/// A shelf's name, which is the key of its offers. It is random, as a process may hold two copies of
/// this library.
type Name = [u8; 8];

static SHELVES: Mutex<Vec<(Name, Weak<Mutex<Shelf>>)>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Shelf {
    offers: FxHashMap<TransferId, Span>,
    readers: Vec<Ticket>,
}

impl Shelf {
    fn forget_ended_readers(&mut self) {
        self.readers.retain_mut(|ticket| ticket.poll().is_pending());
    }
}

struct Wish {
    id: TransferId,
    offer: TransferId,
    offset: usize,
    to: Span,
}

pub struct InProcess {
    ours: Option<(Name, Arc<Mutex<Shelf>>)>,
    theirs: Option<Arc<Mutex<Shelf>>>,
    wishes: Vec<Wish>,
    batches: Batches<TransferId>,
}

impl InProcess {
    pub fn new() -> Self {
        Self { ours: None, theirs: None, wishes: Vec::new(), batches: Batches::new() }
    }

    fn issue(&mut self, reports: &mut Vec<Report>) {
        let Some(shelf) = self.theirs.as_ref().filter(|_| !self.wishes.is_empty()) else { return };
        let mut shelf = lock(shelf);
        for Wish { id, offer, offset, to } in self.wishes.drain(..) {
            let planned = match shelf.offers.get(&offer).map(|from| from.skip(offset).take(to.len))
            {
                Some(from) if from.len == to.len => plan(&Piece { from, to }),
                Some(_) => Err(malformed()),
                None => Err(error!(PeerLost, "the sender withdrew its buffer")),
            };
            match planned {
                // SAFETY: the sender waits for the shelf's readers, and the receiver for the report.
                Ok(Plan::Issue(context, _, copy)) => unsafe { self.batches.add(&context, &[copy], id) },
                Ok(_) => reports.push(Report::Declined(id, error!(
                    Unreachable,
                    "one buffer's CUDA context has stream-ordered transfers, and its kernels do not reach the other"
                ))),
                Err(error) => reports.push(Report::Fetched(id, Err(error))),
            }
        }
        shelf.forget_ended_readers();
        shelf.readers.extend(self.batches.issue().cloned());
    }
}

impl Mover for InProcess {
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        key: &mut Vec<u8>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        let (name, shelf) = match &mut self.ours {
            Some(ours) => ours,
            none => {
                let (name, shelf) = (ucs::os::random()?, Arc::default());
                let mut shelves = lock(&SHELVES);
                shelves.retain(|(_, shelf)| shelf.strong_count() > 0);
                shelves.push((name, Arc::downgrade(&shelf)));
                none.insert((name, shelf))
            }
        };
        lock(shelf).offers.insert(id, from.span);
        key.extend_from_slice(name);
        Ok(())
    }

    fn release(&mut self, id: TransferId) {
        if let Some((_, shelf)) = &self.ours {
            lock(shelf).offers.remove(&id);
        }
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>) {
        let Fetch { id, offer, key, offset, to } = fetch;
        if self.theirs.is_none() {
            let shelves = lock(&SHELVES);
            self.theirs =
                shelves.iter().find(|(name, _)| name == key).and_then(|(_, shelf)| shelf.upgrade());
        }
        match self.theirs {
            Some(_) => self.wishes.push(Wish { id, offer, offset, to: to.span }),
            None => reports.push(Report::Declined(
                id,
                error!(Unreachable, "the sender has closed, or uses another copy of UCR"),
            )),
        }
    }

    fn progress(&mut self, _waker: &Waker, reports: &mut Vec<Report>) -> Sleep {
        while let Some((ids, outcome)) = self.batches.next_ended() {
            reports.extend(ids.into_iter().map(|id| super::report(id, outcome.clone())));
        }
        let now = Instant::now();
        if !self.batches.should_linger(now, self.wishes.iter().map(|wish| wish.to.len as u64)) {
            self.issue(reports);
        }
        self.batches.sleep(now)
    }

    fn close(&mut self) -> Poll<()> {
        self.wishes.clear();
        while self.batches.next_ended().is_some() {}
        let unread = self.ours.as_ref().is_none_or(|(_, shelf)| {
            let mut shelf = lock(shelf);
            shelf.offers.clear();
            shelf.forget_ended_readers();
            shelf.readers.is_empty()
        });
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
