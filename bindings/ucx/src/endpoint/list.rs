//! A worker's endpoints by peer, and the end of those that it made itself for replies.

use std::collections::VecDeque;
use std::ffi::{CString, c_char};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use ucp::raw::{Entered, PeerId};

use super::Endpoint;

/// How many retired endpoints a worker keeps.
const RETIRED: usize = 4096;

/// A worker's open endpoints.
#[derive(Default)]
pub struct Endpoints {
    by_peer: FxHashMap<PeerId, Vec<Rc<Endpoint>>>,
    /// The texts that queries have given out.
    names: Vec<CString>,
    /// The worker's own that are over. A handler may have kept one, whose use should fail and not crash.
    retired: VecDeque<Rc<Endpoint>>,
    /// The number of peers at which the next review is due.
    review_at: usize,
}

impl Endpoints {
    /// The newest endpoint to each peer.
    pub fn iter(&self) -> impl Iterator<Item = &Endpoint> {
        self.by_peer.values().filter_map(|endpoints| endpoints.last()).map(Rc::as_ref)
    }

    /// The endpoints to `peer`, oldest first.
    pub(super) fn to(&self, peer: PeerId) -> &[Rc<Endpoint>] {
        self.by_peer.get(&peer).map_or(&[], Vec::as_slice)
    }

    pub(super) fn add(&mut self, endpoint: Rc<Endpoint>) {
        self.by_peer.entry(endpoint.peer).or_default().push(endpoint);
    }

    pub(super) fn is_retired(&self, endpoint: *const Endpoint) -> bool {
        self.retired.iter().any(|it| Rc::as_ptr(it) == endpoint)
    }

    /// Gives up the worker's own endpoint to `peer`, if it has one.
    pub(super) fn retire(&mut self, peer: PeerId, entered: &Entered<'_>) {
        let Some(own) = self.remove(peer, |endpoint| endpoint.is_own) else { return };
        entered.release(peer, false);
        self.retired.truncate(RETIRED - 1);
        self.retired.push_front(own);
    }

    /// Retires those whose peers have failed, each time that the list has doubled.
    pub(super) fn review(&mut self, entered: &Entered<'_>) {
        if self.by_peer.len() < self.review_at {
            return;
        }
        let failed = self.by_peer.keys().copied().filter(|&peer| entered.failure(peer).is_some());
        Vec::from_iter(failed).into_iter().for_each(|peer| self.retire(peer, entered));
        self.review_at = 2 * self.by_peer.len();
    }

    pub(super) fn remove(
        &mut self,
        peer: PeerId,
        is_it: impl Fn(&Endpoint) -> bool,
    ) -> Option<Rc<Endpoint>> {
        let others = self.by_peer.get_mut(&peer)?;
        let removed = others.extract_if(.., |other| is_it(other)).next();
        if others.is_empty() {
            self.by_peer.remove(&peer);
        }
        removed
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
