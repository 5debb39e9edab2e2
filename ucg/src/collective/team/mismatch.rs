//! Finding out that ranks wait for each other because their calls differ.
//!
//! Such calls may take different algorithms, and then their data never meets. So a rank that has
//! waited for long tells the one that it waits for where it is, and each rank that waits compares
//! what it is told with its own history.

use std::time::Duration;

use ucp::{Endpoint, Request};
use zerocopy::{FromBytes, IntoBytes};

use super::roster::Roster;
use crate::collective::engine::Mark;
use crate::collective::schedule::Peer;

/// The other rank may only be busy, and never look. So the send is synchronous, which lets it be
/// taken back.
struct Question {
    sending: Request<Vec<u8>>,
    _to: Endpoint,
}

impl Drop for Question {
    fn drop(&mut self) {
        self.sending.cancel();
    }
}

pub struct MismatchCheck {
    tag: u64,
    asked: Option<Question>,
    arriving: Option<Request<Vec<u8>>>,
}

impl MismatchCheck {
    /// How long a call has been still when it first asks. It asks again whenever that has doubled.
    pub const FIRST: Duration = Duration::from_secs(1);

    pub fn new(tag: u64) -> Self {
        Self { tag, asked: None, arriving: None }
    }

    pub fn ask(&mut self, roster: &Roster, peer: Peer, (count, signature): Mark) {
        let bytes = [roster.me().into(), count, signature].as_bytes().to_vec();
        self.asked = roster
            .temporary_endpoint(peer)
            .ok()
            .map(|to| Question { sending: to.send_synchronous(self.tag, bytes).start(), _to: to });
    }

    pub fn withdraw(&mut self) {
        self.asked = None;
    }

    /// A rank that waits for this one, and where it does.
    pub fn hear(&mut self, roster: &Roster) -> Option<(Peer, Mark)> {
        if self.arriving.is_none() {
            self.arriving = Some(roster.worker().claim(self.tag).now().ok()??.into_vec());
        }
        let bytes = self.arriving.take_if(Request::is_done)?.wait().ok()?;
        let [peer, count, signature] = <[u64; 3]>::read_from_bytes(&bytes).ok()?;
        Some((peer as Peer, (count, signature)))
    }
}
