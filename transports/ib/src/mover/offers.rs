//! The buffers that a peer may read.
//!
//! Programs send the same buffer again and again, so a released offer's grant lingers for a moment,
//! and an offer of the same bytes of the same pages takes it over.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use ucs::Result;
use uct::{Buffer, TransferId};

use super::grant::Grant;
use crate::fabric::Fabric;
use crate::verbs::Access;

const MAX_LINGERING: usize = 256;

#[derive(Default)]
pub struct Offers {
    /// Each with how many parts of it the peer has ordered.
    open: HashMap<TransferId, (Arc<Grant>, u8)>,
    /// By address and length, with the time at which each ends.
    lingering: HashMap<(u64, u64), (Arc<Grant>, Instant)>,
    next_end: Option<Instant>,
}

impl Offers {
    /// # Safety
    /// The peer may read `buffer` until it is released, and for the time that its grant lingers.
    pub unsafe fn add(
        &mut self,
        fabric: &Arc<Fabric>,
        id: TransferId,
        buffer @ Buffer { span, .. }: Buffer,
        rails: &[u8],
    ) -> Result<&Grant> {
        // Read-only memory cannot be had this way.
        let (registered, access) =
            (fabric.cache.get(buffer, rails).ok(), (Access::REMOTE_READ, rails));
        let earlier = self.lingering.get(&(span.address as u64, span.len as u64));
        let grant = match (earlier, &registered) {
            (Some((grant, _)), Some(now))
                if grant.cached.as_ref().is_some_and(|then| Arc::ptr_eq(then, now))
                    && grant.key.is_open_on(rails) =>
            {
                grant.clone()
            }
            // SAFETY: passed on to the caller.
            _ => Arc::new(unsafe { Grant::new(fabric, buffer, access, registered) }?),
        };
        self.keep(fabric, &grant);
        Ok(&self.open.entry(id).insert_entry((grant, 0)).into_mut().0)
    }

    /// The grant from which to write a part. So many parts and no more bound what a peer can have queued.
    pub fn order(&mut self, id: TransferId) -> Option<Arc<Grant>> {
        let (grant, parts) = self.open.get_mut(&id)?;
        *parts = parts.checked_add(1)?;
        Some(grant.clone())
    }

    pub fn release(&mut self, fabric: &Fabric, id: TransferId) {
        self.open.remove(&id).into_iter().for_each(|(grant, _)| self.keep(fabric, &grant));
    }

    fn keep(&mut self, fabric: &Fabric, grant: &Arc<Grant>) {
        let (range, linger) = ((grant.key.address, grant.key.len), fabric.settings.ib_linger);
        let has_room = self.lingering.len() < MAX_LINGERING || self.lingering.contains_key(&range);
        if grant.cached.is_some() && !linger.is_zero() && has_room {
            let end = Instant::now() + linger;
            self.lingering.insert(range, (grant.clone(), end));
            self.next_end.get_or_insert(end);
        }
    }

    /// Ends the grants whose time is up, and returns when the next one's is.
    pub fn expire(&mut self) -> Option<Instant> {
        let (next_end, now) = (self.next_end?, Instant::now());
        if next_end <= now {
            self.lingering.retain(|_, (_, end)| *end > now);
            self.next_end = self.lingering.values().map(|(_, end)| *end).min();
        }
        self.next_end
    }
}
