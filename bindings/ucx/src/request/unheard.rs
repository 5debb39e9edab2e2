//! Failures that the caller has not heard of, which the next flush reports.
//!
//! A failure is heard when its callback runs or its status is read. Completions run in the order in which
//! their operations ended, so a failure gets here before any flush that waited for its operation.

use rustc_hash::FxHashMap;
use ucp::raw::{EndpointId, RequestId};
use ucs::Error;

use super::Handle;

/// Where an operation stands among its worker's flushes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    /// `None` for a flush of the whole worker.
    peer: Option<EndpointId>,
    /// How many flushes had begun with it.
    flushes: u64,
    is_flush: bool,
}

impl Place {
    fn precedes(self, flush: Self) -> bool {
        self.flushes < flush.flushes
            && self.peer.zip(flush.peer).is_none_or(|(one, other)| one == other)
    }
}

/// A worker's unheard failures.
#[derive(Default)]
pub struct Unheard {
    flushes: u64,
    /// The latest of each slot of the pool.
    by_slot: FxHashMap<Handle, (Place, Error, RequestId)>,
    /// Those whose slots have failed again. One for each place is enough.
    earlier: FxHashMap<Place, Error>,
}

impl Unheard {
    /// The place of an operation that begins now.
    #[inline(always)]
    pub fn place_operation(&self, peer: EndpointId) -> Place {
        Place { peer: Some(peer), flushes: self.flushes, is_flush: false }
    }

    /// The place of a flush that begins now.
    pub fn place_flush(&mut self, peer: Option<EndpointId>) -> Place {
        self.flushes += 1;
        Place { peer, flushes: self.flushes, is_flush: true }
    }

    /// `id` names a pooled request of this worker's.
    pub fn add(&mut self, id: RequestId, place: Place, error: Error) {
        let replaced = self.by_slot.insert(Handle::of(id.record()), (place, error, id));
        self.earlier.extend(replaced.map(|(place, error, _)| (place, error)));
    }

    pub fn hear(&mut self, request: Handle) {
        self.by_slot.remove(&request);
    }

    /// Drops the failures of an endpoint that the caller has given up on.
    pub fn forget(&mut self, peer: EndpointId) {
        self.by_slot.retain(|_, (place, ..)| place.peer != Some(peer));
        self.earlier.retain(|place, _| place.peer != Some(peer));
    }

    /// Takes the failures that `flush` must report, and returns one of them.
    pub fn take(&mut self, flush: Place) -> Option<Error> {
        if self.by_slot.is_empty() && self.earlier.is_empty() {
            return None;
        }
        // Flushes that are under way together each answer for their own operations, unless one is freed.
        let latest = self.by_slot.extract_if(|&request, (place, _, id)| {
            place.precedes(flush) && !(place.is_flush && request.may_be_heard(*id))
        });
        let earlier = self.earlier.extract_if(|place, _| place.precedes(flush));
        latest
            .map(|(_, (place, error, _))| (place, error))
            .chain(earlier)
            .last()
            .map(|(_, error)| error)
    }
}
