//! Tagged messages. They match in MPI's order: a receive takes the oldest message that fits it, and
//! those from one sender never overtake each other.

use std::borrow::Cow;
use std::fmt;
use std::time::Instant;

use maybe_dangling::MaybeDangling;

use super::next::{Next, Supply};
use super::operation::{Operation, RawCall, Report};
use super::{Endpoint, Request, Sink, Source};
use crate::Worker;
use crate::raw::{self, EndpointId, Entered, Match, Probed};

/// The tags that a receive accepts. A plain `u64` stands for that tag alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tags {
    /// The wanted bits.
    pub tag: u64,
    /// The bits that count.
    pub mask: u64,
}

impl Tags {
    /// Every tag.
    pub const ANY: Self = Self { tag: 0, mask: 0 };

    #[inline(always)]
    pub(super) fn sent_by(self, peer: Option<EndpointId>) -> Match {
        Match { tag: self.tag, mask: self.mask, peer }
    }
}

impl From<u64> for Tags {
    #[inline(always)]
    fn from(tag: u64) -> Self {
        Self { tag, mask: u64::MAX }
    }
}

/// What a message is, without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Its tag, or an active message's id.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The [id](Endpoint::id) of its sender.
    pub source: u64,
}

impl From<Probed> for Envelope {
    fn from(Probed { tag, len, source }: Probed) -> Self {
        Self { tag, len, source }
    }
}

/// A message that is ours alone, whose data is still to be received. Dropping it discards the data.
///
/// While it is kept it counts against its sender's credit, or the send stays open.
pub struct Message {
    worker: Worker,
    probed: Probed,
    /// `None` once it has been given to the request machine.
    raw: Option<raw::Message>,
    /// When receiving it times out, if it belongs to a call.
    deadline: Option<Instant>,
}

impl Message {
    pub(super) fn new(worker: &Worker, probed: Probed, raw: raw::Message) -> Self {
        Self { worker: worker.clone(), probed, raw: Some(raw), deadline: None }
    }

    pub(super) fn until(mut self, deadline: Option<Instant>) -> Self {
        self.deadline = deadline;
        self
    }

    pub(super) fn into_raw(mut self) -> (Probed, raw::Message) {
        (self.probed, self.raw.take().expect("a message is given away once"))
    }

    pub(super) fn worker(&self) -> &Worker {
        &self.worker
    }

    fn fill<B: Sink, T: Report>(self, buffer: B) -> Operation<'static, B, T> {
        let (worker, deadline) = (Cow::Owned(self.worker.clone()), self.deadline);
        Operation::new(worker, RawCall::ReceiveMessage(self), buffer, B::room).until(deadline)
    }

    /// Its tag, length and sender.
    pub fn envelope(&self) -> Envelope {
        self.probed.into()
    }

    /// Its data, if that came along with it, as a short message's usually does.
    pub fn bytes(&self) -> Option<&[u8]> {
        self.raw.as_ref()?.bytes()
    }

    /// Receives the data into `buffer`.
    pub fn receive<B: Sink>(self, buffer: B) -> Operation<'static, B, Envelope> {
        self.fill(buffer)
    }

    /// Starts to receive the data into a new vector, of whatever length the sender chose.
    pub fn into_vec(self) -> Request<Vec<u8>> {
        let (mut bytes, len) = (Vec::new(), self.probed.len);
        if let Err(error) = ucs::make_room(&mut bytes, len) {
            return Request::over(MaybeDangling::new(bytes), Err(error));
        }
        bytes.resize(len, 0);
        self.fill(bytes).start()
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(raw) = self.raw.take() {
            self.worker.enter().discard(raw);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.envelope()).finish()
    }
}

fn probe(_: &Worker, entered: &Entered, wanted: Match) -> Option<Envelope> {
    entered.probe(wanted).map(Envelope::from)
}

fn claim(worker: &Worker, entered: &Entered, wanted: Match) -> Option<Message> {
    entered.claim(wanted).map(|(probed, raw)| Message::new(worker, probed, raw))
}

impl Worker {
    /// Receives a message from any peer into `buffer`. A longer message fills the buffer and fails
    /// with [`Truncated`](crate::ErrorKind::Truncated).
    #[inline(always)]
    pub fn receive<B: Sink>(&self, tags: impl Into<Tags>, buffer: B) -> Operation<'_, B, Envelope> {
        let action = RawCall::Receive(tags.into().sent_by(None));
        Operation::new(Cow::Borrowed(self), action, buffer, B::room)
    }

    /// The envelope of the message that a receive would take. The message stays where it is.
    pub fn probe(&self, tags: impl Into<Tags>) -> Next<'_, Envelope> {
        Next::new(self, Supply::Tagged(tags.into().sent_by(None), probe))
    }

    /// The message that a receive would take. This is the way to receive one of unknown length, or
    /// inside `select!`.
    pub fn claim(&self, tags: impl Into<Tags>) -> Next<'_, Message> {
        Next::new(self, Supply::Tagged(tags.into().sent_by(None), claim))
    }
}

impl Endpoint {
    /// Sends a message. It ends when the buffer is free again, which for a long message is only once
    /// the peer has received it.
    #[inline(always)]
    pub fn send<B: Source>(&self, tag: u64, data: B) -> Operation<'_, B> {
        self.reading(RawCall::Send { peer: self.peer, tag, synchronous: false }, data)
    }

    /// Sends a message, and ends only once the peer has received or discarded it.
    pub fn send_synchronous<B: Source>(&self, tag: u64, data: B) -> Operation<'_, B> {
        self.reading(RawCall::Send { peer: self.peer, tag, synchronous: true }, data)
    }

    /// As [`Worker::receive`], from this peer alone. It fails if the peer does.
    #[inline(always)]
    pub fn receive<B: Sink>(&self, tags: impl Into<Tags>, buffer: B) -> Operation<'_, B, Envelope> {
        self.filling(RawCall::Receive(tags.into().sent_by(Some(self.peer))), buffer)
    }

    /// As [`Worker::probe`], from this peer alone.
    pub fn probe(&self, tags: impl Into<Tags>) -> Next<'_, Envelope> {
        Next::new(self.worker(), Supply::Tagged(tags.into().sent_by(Some(self.peer)), probe))
    }

    /// As [`Worker::claim`], from this peer alone.
    pub fn claim(&self, tags: impl Into<Tags>) -> Next<'_, Message> {
        Next::new(self.worker(), Supply::Tagged(tags.into().sent_by(Some(self.peer)), claim))
    }
}
