//! A mover that copies between two buffers of one worker. It remembers its own offers, so a key is
//! empty and no address is taken on trust.

use std::ptr;
use std::task::Poll;

use rustc_hash::FxHashMap;
use ucs::{Result, Span, error};
use uct::{Buffer, Fetch, Mover, Report, TransferId};

#[derive(Default)]
pub(crate) struct Copier {
    offers: FxHashMap<TransferId, Span>,
}

impl Mover for Copier {
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        _key: &mut Vec<u8>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        self.offers.insert(id, from.span);
        Ok(())
    }

    fn release(&mut self, id: TransferId) {
        self.offers.remove(&id);
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>) {
        let to = fetch.to.span;
        let result = match self.offers.get(&fetch.offer).map(|from| from.skip(fetch.offset)) {
            Some(from) if to.len <= from.len => {
                // SAFETY: the callers of `offer` and `fetch` vouch for the buffers.
                unsafe { ptr::copy(from.address, to.address, to.len) };
                Ok(())
            }
            _ => Err(error!(Protocol, "the bytes to be fetched are not on offer")),
        };
        reports.push(Report::Fetched(fetch.id, result));
    }

    fn close(&mut self) -> Poll<()> {
        self.offers.clear();
        Poll::Ready(())
    }
}
