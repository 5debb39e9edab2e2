//! A worker's endpoints, and the end of those that it made itself for replies.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CString, c_char};
use std::rc::Rc;

use ucp::raw::{EndpointId, Entered};

use super::Endpoint;

/// How many retired endpoints a worker keeps.
const RETIRED: usize = 4096;

/// A worker's open endpoints.
#[derive(Default)]
pub struct Endpoints {
    open: BTreeMap<EndpointId, Rc<Endpoint>>,
    /// The texts that queries have given out.
    names: Vec<CString>,
    /// The worker's own that are over. A handler may have kept one, whose use should fail and not crash.
    retired: VecDeque<Rc<Endpoint>>,
    /// The number of them at which the next review is due.
    review_at: usize,
}

impl Endpoints {
    /// Those that the caller has made.
    pub fn made(&self) -> impl Iterator<Item = &Endpoint> {
        self.open.values().filter(|endpoint| !endpoint.is_own.get()).map(Rc::as_ref)
    }

    #[inline]
    pub(super) fn get(&self, peer: EndpointId) -> Option<&Rc<Endpoint>> {
        self.open.get(&peer)
    }

    pub(super) fn add(&mut self, endpoint: Rc<Endpoint>) {
        self.open.insert(endpoint.peer, endpoint);
    }

    /// Takes `endpoint` out, if it is open.
    pub(super) fn remove(
        &mut self,
        peer: EndpointId,
        endpoint: *const Endpoint,
    ) -> Option<Rc<Endpoint>> {
        self.get(peer).filter(|open| Rc::as_ptr(open) == endpoint)?;
        self.open.remove(&peer)
    }

    pub(super) fn is_retired(&self, endpoint: *const Endpoint) -> bool {
        self.retired.iter().any(|it| Rc::as_ptr(it) == endpoint)
    }

    /// Gives up the worker's own endpoints on the connection of `peer`, unless the caller has one there.
    pub(super) fn retire_beside(&mut self, peer: EndpointId, entered: &Entered<'_>) {
        let is_beside = |(other, _): &(&EndpointId, _)| other.shares_connection(peer);
        let before = self.open.range(..peer).rev().take_while(is_beside);
        let others = before.chain(self.open.range(peer..).take_while(is_beside));
        let own: Option<Vec<_>> =
            others.map(|(&id, other)| other.is_own.get().then_some(id)).collect();
        own.into_iter().flatten().for_each(|id| self.retire(id, entered));
    }

    fn retire(&mut self, peer: EndpointId, entered: &Entered<'_>) {
        entered.release(peer, false);
        self.retired.truncate(RETIRED - 1);
        self.open.remove(&peer).into_iter().for_each(|own| self.retired.push_front(own));
    }

    /// Retires the worker's own whose peers have failed, each time that the list has doubled.
    pub(super) fn review(&mut self, entered: &Entered<'_>) {
        if self.open.len() >= self.review_at {
            let failed = self
                .open
                .values()
                .filter(|it| it.is_own.get() && entered.failure(it.peer).is_some());
            Vec::from_iter(failed.map(|it| it.peer))
                .into_iter()
                .for_each(|peer| self.retire(peer, entered));
            self.review_at = 2 * self.open.len();
        }
    }

    pub(super) fn keep_name(&mut self, name: &str) -> *const c_char {
        let known = self.names.iter().position(|known| known.as_bytes() == name.as_bytes());
        let index = known.unwrap_or_else(|| {
            self.names.push(CString::new(name).unwrap_or_default());
            self.names.len() - 1
        });
        self.names[index].as_ptr()
    }
}
