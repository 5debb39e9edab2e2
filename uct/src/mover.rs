//! Moving a whole message from the sender's buffer to the receiver's without the channel.
//!
//! The sender [offers](Mover::offer) its buffer and the key travels in the message's envelope. The
//! receiver [fetches](Mover::fetch) it and reports the result, which the layer above passes on to the
//! sender. Which of the two does the copying is the mover's business: its ends can talk through
//! [notices](Report::Notice), which arrive in order.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::task::{Poll, Waker};
use std::time::Instant;

use ucs::{Error, MemoryKind, Result, Span, error};

use crate::{Allocation, Cost};

/// The longest key that an offer may have, and the longest notice.
pub const MAX_KEY: usize = 4096;

/// Names a send or a receive on one worker. It is never zero, and is not used again.
pub type TransferId = u64;

/// Contiguous memory of a known kind.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// Where it is.
    pub span: Span,
    /// What it is.
    pub kind: MemoryKind,
}

/// A receiver's order to copy part of an offered buffer. An offer has at most 255 of them.
#[derive(Clone, Copy, Debug)]
pub struct Fetch<'a> {
    /// The receive, for the report.
    pub id: TransferId,
    /// The id under which the peer made the offer. It comes from the peer.
    pub offer: TransferId,
    /// The offer's key. It comes from the peer, so it must be checked.
    pub key: &'a [u8],
    /// Where in the offered buffer to start.
    pub offset: usize,
    /// Where the bytes go, and how many: more than none, and perhaps fewer than were offered.
    pub to: Buffer,
}

/// Memory that is open to one-sided operations. Once it is dropped, none of them touches it.
pub trait Exposure: Any + Send + Sync {
    /// What a peer's mover needs to reach it: at most [`MAX_KEY`] bytes.
    fn key(&self) -> &[u8];

    /// Whether it takes atomics.
    fn has_atomics(&self) -> bool;
}

/// What a one-sided operation does. An atomic works on an aligned 64-bit word, and stores the word's
/// old value in the local buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Writes the local buffer to the peer.
    Put,
    /// Reads the peer's memory into the local buffer.
    Get,
    /// Adds this, wrapping.
    Add(u64),
    /// Stores a value if the word has the one expected.
    CompareSwap {
        /// What the word must hold.
        expected: u64,
        /// What it then gets.
        new: u64,
    },
}

/// What a put has its target do once the data is there. A mover only carries it.
pub type Signal = [u8; 48];

/// An operation on memory that the peer has exposed.
#[derive(Clone, Copy, Debug)]
pub struct OneSided<'a> {
    /// Its name in the report.
    pub id: TransferId,
    /// The exposure's key. It comes from the peer, so it must be checked.
    pub key: &'a [u8],
    /// Where in the exposed memory to start.
    pub offset: usize,
    /// What is done there.
    pub action: Action,
    /// This end's bytes: more than none.
    pub local: Buffer,
    /// For a put, what the peer's mover [reports](Report::Signal) once it has all the bytes: before any
    /// frame that follows the put's success, and never if it is declined. Only one such put is under way,
    /// and only a transport that reaches other hosts is given one.
    pub signal: Option<Signal>,
}

/// Puts or gets on one exposure, which end together.
#[derive(Clone, Copy, Debug)]
pub struct OneSidedList<'a> {
    /// Their name in the report.
    pub id: TransferId,
    /// The exposure's key. It comes from the peer, so it must be checked.
    pub key: &'a [u8],
    /// Whether they write the peer's memory.
    pub is_put: bool,
    /// What this end's bytes are.
    pub kind: MemoryKind,
    /// Each one's offset in the exposed memory, and this end's bytes. Neither the list nor a span is empty.
    pub pieces: &'a [(usize, Span)],
}

impl<'a> OneSided<'a> {
    /// A put or a get as a list of these `pieces`.
    pub fn as_list(&self, pieces: &'a [(usize, Span)]) -> OneSidedList<'a> {
        let (is_put, kind) = (self.action == Action::Put, self.local.kind);
        OneSidedList { id: self.id, key: self.key, is_put, kind, pieces }
    }
}

/// What a mover tells the layer above.
#[derive(Debug)]
pub enum Report {
    /// The fetch is over and nothing can write its buffer any more. On success the bytes are visible
    /// to every thread and stream. An error fails the send too.
    Fetched(TransferId, Result<()>),
    /// The fetch cannot be done this way, for this reason, and nothing can write its buffer any
    /// more. The message takes another path.
    Declined(TransferId, Error),
    /// Bytes for the peer's [`Mover::notice`], with a descriptor if the connection carries them.
    Notice(Vec<u8>, Option<OwnedFd>),
    /// The peer's put with this [`OneSided::signal`] has landed. It comes from the peer.
    Signal(Signal),
}

/// How soon a mover needs [`Mover::progress`] again, if no other call comes first and its
/// [interface](crate::Interface::poll) does not report it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// At once: work is in flight and about to end.
    No,
    /// At this time, or when it has used the waker.
    Until(Instant),
    /// Only when it has used the waker.
    Yes,
}

/// One end of a mover. Dropping it lets go of everything that it holds for the peer.
pub trait Mover: Send {
    /// Makes `from` fetchable, and appends its key to `key`. On an error the message takes another
    /// path. Notices reported here reach the peer before the key does.
    ///
    /// # Safety
    /// `from` holds its data, and stays valid until [`Mover::release`] or [`Mover::close`] is ready.
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        key: &mut Vec<u8>,
        reports: &mut Vec<Report>,
    ) -> Result<()>;

    /// What it would cost to register `buffer` for one transfer, if that is needed and cannot be kept.
    fn registration(&self, _buffer: Buffer) -> Option<Cost> {
        None
    }

    /// Forgets an offer that the peer has fetched, or will not fetch.
    fn release(&mut self, _id: TransferId) {}

    /// Takes an offer back with no help from the peer, if it can. Its buffer is then free, and a fetch that has not
    /// ended fails. [`Mover::release`] still follows.
    fn revoke(&mut self, _id: TransferId) -> bool {
        false
    }

    /// Starts a fetch, which ends in one [`Report::Fetched`] or [`Report::Declined`], now or later.
    ///
    /// # Safety
    /// `fetch.to` is writable until that report, or until [`Mover::close`] is ready.
    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>);

    /// Lets the peer reach `exposure`, which is of this mover's transport, and appends the key that its
    /// end needs. Notices reported here reach the peer before the key does.
    fn admit(
        &mut self,
        exposure: &dyn Exposure,
        key: &mut Vec<u8>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        key.extend_from_slice(exposure.key());
        Ok(())
    }

    /// Maps the device memory that the peer has exposed under `key`, for the calling thread's kernels.
    fn map(&mut self, _key: &[u8]) -> Result<Box<dyn Allocation>> {
        Err(error!(Unsupported, "it maps no memory"))
    }

    /// Starts a one-sided operation. It ends as a fetch does, once it is done at the peer, in no order
    /// with other operations. An atomic is declined only if it was certainly not done.
    ///
    /// # Safety
    /// `access.local` is valid until the report, or until [`Mover::close`] is ready.
    unsafe fn access(&mut self, access: OneSided<'_>, reports: &mut Vec<Report>) {
        reports.push(Report::Declined(access.id, error!(Unsupported, "it is not one-sided")));
    }

    /// As [`Mover::access`], for many pieces in no order.
    ///
    /// # Safety
    /// The pieces' spans are valid until the report, or until [`Mover::close`] is ready.
    unsafe fn access_list(&mut self, list: OneSidedList<'_>, reports: &mut Vec<Report>) {
        reports.push(Report::Declined(list.id, error!(Unsupported, "it takes no lists")));
    }

    /// Takes a notice from the peer's end. An error ends the connection.
    fn notice(
        &mut self,
        _bytes: &[u8],
        _descriptor: Option<OwnedFd>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        Err(error!(Protocol, "a notice came for a transport that has none"))
    }

    /// Moves work along. It is called after each round of the calls above, so it can batch their
    /// work, and then as its answer asks.
    fn progress(&mut self, _waker: &Waker, _reports: &mut Vec<Report>) -> Sleep {
        Sleep::Yes
    }

    /// Withdraws every offer and abandons every fetch, with no help from the peer; only this call
    /// follows. It is ready once nothing can write a fetch's buffer, and the peer cannot mistake
    /// later contents of an offered buffer for the message.
    fn close(&mut self) -> Poll<()>;
}
