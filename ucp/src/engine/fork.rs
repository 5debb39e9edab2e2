//! What is left of a worker in a forked child: an engine with no connections, on which all fails.
//!
//! The parent's engine is forgotten and not dropped, as its rings, devices and files are still in use.

use std::mem::{forget, replace, take};
use std::ptr;

use super::Engine;
use super::peer::Peer;
use super::request::{Request, State};
use crate::data::Data;
use crate::wireup::Wiring;

impl Engine {
    /// The child's stand-in for `old`. If that `is_whole`, its peers and requests are kept, to fail.
    ///
    /// # Safety
    /// Nothing else uses `old`, and it is never used or dropped afterwards.
    pub unsafe fn inherit(old: *mut Self, is_whole: bool) -> Self {
        // SAFETY: these fields never change, so they are whole whatever another thread was doing.
        let mut new = unsafe {
            Self::assemble(
                (*old).context.clone(),
                (*old).poller.clone(),
                (*old).wake_event.clone(),
                ptr::read(&raw const (*old).alarm),
                Wiring::closed((*old).wiring.address.clone()),
            )
        };
        new.device = None;
        if is_whole {
            // SAFETY: no thread was changing it.
            let old = unsafe { &mut *old };
            old.posted_requests();
            new.received = take(&mut old.received);
            (new.peers, new.requests) = (take(&mut old.peers), take(&mut old.requests));
        }
        let failure = new.context.check_fork().err();
        for key in new.peers.keys_where(|_| true) {
            let Peer { name, handles, uses, .. } = new.peers[key];
            let (failure, lost_data) = (failure.clone(), true);
            let lost = Peer { name, handles, uses, failure, lost_data, ..Peer::default() };
            forget(replace(&mut new.peers[key], lost));
        }
        for id in new.requests.keys_where(|_| true) {
            let (state, completion) = (State::Finished, new.requests[id].completion);
            let error = failure.clone();
            let failed = Request { state, completion, error, ..Request::new(Data::empty()) };
            forget(replace(&mut new.requests[id], failed));
            new.hand_over(id);
        }
        new
    }

    /// Fails the receives that a child has posted, since they name no peer that could fail them.
    pub fn fail_posted(&mut self) {
        let Err(inherited) = self.context.check_fork() else { return };
        for id in self.posted_requests() {
            self.requests[id].fail(inherited.clone());
            self.cancel(id);
        }
    }
}
