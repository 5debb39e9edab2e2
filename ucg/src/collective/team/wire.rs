//! A team's messages, on the job's worker.
//!
//! A tag is the team's key, a bit for a notice of failure, and part of the call's signature. A
//! receive takes its peer's next message in the team whatever the signature, so a rank that is in
//! another call is found out.

use std::sync::Arc;
use std::task::Poll;

use ucp::{Envelope, Request, Tags, Unowned};
use ucs::{Error, ErrorKind, Result, Span, error};

use super::roster::Roster;
use crate::collective::engine::Messages;
use crate::collective::schedule::Peer;
use crate::packing::{decode, encode};

const NOTICE: u64 = 1 << 19;
const SIGNATURE: u64 = NOTICE - 1;
/// The bits of a tag below the key. Tags with no others are not a team's.
pub const KEY_SHIFT: u32 = 20;

enum Transfer {
    Send(Request<Unowned>),
    /// With the length that is expected.
    Receive(Request<Unowned, Envelope>, usize),
    Refused(Error),
}

pub struct Wire {
    roster: Arc<Roster>,
    tag: u64,
    is_host: bool,
    transfers: Vec<(Peer, Transfer)>,
}

pub fn notice_tag(key: u64) -> u64 {
    key << KEY_SHIFT | NOTICE
}

pub fn mismatch_tag(key: u64) -> u64 {
    notice_tag(key) + 1
}

pub fn differs(peer: Peer) -> Error {
    error!(
        InvalidUsage,
        "rank {peer} is in another collective, or has another count, type, operation or root"
    )
}

pub fn lost(peer: Peer, cause: &Error) -> Error {
    error!(PeerLost, "rank {peer} was lost in a collective: {cause}")
}

impl Wire {
    pub fn new(roster: Arc<Roster>, key: u64) -> Self {
        Self { roster, tag: key << KEY_SHIFT, is_host: true, transfers: Vec::new() }
    }

    /// Tells the other `peers` that the team has failed, as they may be waiting for this rank.
    pub fn announce(&self, peers: &[Peer], failure: &Error) {
        let bytes: Arc<[u8]> = encode(Err(failure)).into();
        let others = peers.iter().filter(|&&peer| peer != self.roster.me());
        for endpoint in others.filter_map(|&peer| self.roster.endpoint(peer).ok()) {
            drop(endpoint.send(notice_tag(self.tag >> KEY_SHIFT), bytes.clone()).start());
        }
    }

    /// The failure that another rank has announced.
    pub fn notice(&self) -> Option<Error> {
        let message =
            self.roster.worker().claim(notice_tag(self.tag >> KEY_SHIFT)).now().ok()??;
        let unread = || error!(PeerLost, "another rank has given up a collective");
        Some(message.bytes().and_then(|it| decode(it).err()).unwrap_or_else(unread))
    }

    /// The rank with which the first open transfer is.
    pub fn awaited(&self) -> Option<Peer> {
        self.transfers.first().map(|it| it.0)
    }

    fn start(
        &mut self,
        peer: Peer,
        span: Span,
        start: impl FnOnce(&ucp::Endpoint, Unowned) -> Transfer,
    ) {
        // SAFETY: the executor keeps the memory until the transfers have ended.
        let buffer = unsafe { Unowned::new(span, self.is_host) };
        let transfer =
            self.roster.endpoint(peer).map_or_else(Transfer::Refused, |it| start(it, buffer));
        self.transfers.push((peer, transfer));
    }

    fn outcome(&self, peer: Peer, transfer: Transfer) -> Result<()> {
        let outcome = match transfer {
            Transfer::Send(request) => request.wait().map(|_| true).map_err(Error::from),
            Transfer::Receive(request, len) => request
                .wait()
                .map(|(_, got)| (got.tag, got.len) == (self.tag, len))
                .map_err(Error::from),
            Transfer::Refused(error) => Err(error),
        };
        match outcome {
            Ok(true) => Ok(()),
            Ok(false) => Err(differs(peer)),
            Err(error) => Err(match error.kind() {
                ErrorKind::Truncated => differs(peer),
                ErrorKind::PeerLost | ErrorKind::Closed | ErrorKind::Unreachable => {
                    lost(peer, &error)
                }
                _ => error.context(format_args!("a transfer with rank {peer}")),
            }),
        }
    }
}

impl Transfer {
    fn is_over(&mut self) -> bool {
        match self {
            Self::Send(request) => request.is_done(),
            Self::Receive(request, _) => request.is_done(),
            Self::Refused(_) => true,
        }
    }
}

impl Messages for Wire {
    #[inline(always)]
    fn begin(&mut self, signature: u64, is_host: bool) {
        (self.tag, self.is_host) =
            (self.tag & !SIGNATURE | signature >> (64 - NOTICE.ilog2()), is_host);
    }

    #[inline(never)]
    unsafe fn send(&mut self, peer: Peer, from: Span) {
        let tag = self.tag;
        self.start(peer, from, |to, buffer| Transfer::Send(to.send(tag, buffer).start()));
    }

    #[inline(never)]
    unsafe fn receive(&mut self, peer: Peer, into: Span) {
        let tags = Tags { tag: self.tag & !SIGNATURE, mask: !SIGNATURE };
        self.start(peer, into, |from, buffer| {
            Transfer::Receive(from.receive(tags, buffer).start(), into.len)
        });
    }

    /// Receives come first, so a mismatch is seen even if a send then waits for ever.
    #[inline(never)]
    fn poll(&mut self) -> Poll<Result<()>> {
        while let Some((_, first)) = self.transfers.first_mut() {
            if !first.is_over() {
                return Poll::Pending;
            }
            let (peer, transfer) = self.transfers.remove(0);
            self.outcome(peer, transfer)?;
        }
        Poll::Ready(Ok(()))
    }

    fn abandon(&mut self) -> Poll<()> {
        self.transfers.retain_mut(|(_, transfer)| {
            match transfer {
                Transfer::Send(request) => request.cancel(),
                Transfer::Receive(request, _) => request.cancel(),
                Transfer::Refused(_) => {}
            }
            !transfer.is_over()
        });
        if self.transfers.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }
}
