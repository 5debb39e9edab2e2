//! The peer's offers that wait here for a receive, and so can still be taken back.

use rustc_hash::FxHashMap;
use ucs::slab::Key;

use crate::request::Requests;

/// By the sender's transfer. One that a stream reads in parts stays, with the transfer of its latest part.
#[derive(Default)]
pub struct Offers(FxHashMap<u64, Option<Key>>);

impl Offers {
    pub fn add(&mut self, send: u64) {
        self.0.insert(send, None);
    }

    /// Notes that a receive takes all of it, or that a transfer takes a `part`. On `false` it has been taken back.
    pub fn take(&mut self, send: u64, part: Option<Key>) -> bool {
        match part {
            Some(_) => self.0.get_mut(&send).map(|latest| *latest = part).is_some(),
            None => self.0.remove(&send).is_some(),
        }
    }

    /// Whether it is here, and none of its data is on its way.
    pub fn is_waiting(&self, send: u64, requests: &Requests) -> bool {
        let is_over = |part| requests.get(part).is_none_or(|it| it.is_over());
        self.0.get(&send).is_some_and(|part| part.is_none_or(is_over))
    }

    pub(super) fn trim(&mut self) {
        self.0.shrink_to(2 * self.0.len());
    }
}
