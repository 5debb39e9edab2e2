//! Ordered, reliable frames between two workers.
//!
//! Once a frame has *left* (see [`Sent`]) it arrives with no further call by the sender, even if the
//! sender then [closes](Channel::close) the channel. A channel that breaks goes on accepting
//! frames, which leave at once for nowhere; [`Channel::receive`] reports the cause, after every
//! frame that did arrive. But a frame whose payload could not be read never leaves, nor does any
//! behind it: their sends must fail with the channel.

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::Poll;
use std::time::Instant;

use ucs::{Result, Span, error};

use crate::Watch;

/// The most that a prefix may hold. A frame of up to this many bytes that is written in place arrives whole.
pub const WHOLE_FRAME: usize = 16 * 1024;

/// Twelve bytes that travel with each frame and mean nothing to the transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The first four.
    pub code: u32,
    /// The other eight.
    pub word: u64,
}

/// A frame that has arrived, or one piece of it.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// The sender's header. Every piece repeats it.
    pub header: Header,
    /// The prefix and payload, readable until the next call to [`Channel::receive`],
    /// [`Channel::arm`] or [`Channel::close`]. A faulty peer may change them meanwhile.
    pub payload: Span,
    /// How many more bytes of this frame follow, as the next pieces. The first piece holds the whole
    /// prefix, so a frame that is all prefix arrives whole.
    pub more: usize,
}

/// What became of a frame that was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Sent {
    /// It has left, and so has every frame before it.
    Left,
    /// It has its place in the order, and leaves once [`Channel::flush`] returns this number or a
    /// higher one. Until then the channel may read its payload. The numbers rise from 1.
    Held(u64),
    /// There is no room, and nothing happened.
    Full,
}

/// What stands against two ends copying a long message through their channel together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contention {
    /// Nothing.
    None,
    /// They take turns on one processor, so each would wait for the other's time slice.
    SharedCore,
    /// One of them exchanges long messages with more peers than it has memory and time for.
    ManyPeers,
}

/// One end of a channel. After it is dropped it touches no span that it was given.
pub trait Channel: Any + Send {
    /// Sends `prefix`, which is copied, followed by `payload`. Together they are at most the
    /// transport's `max_frame`. A channel whose peer has received everything has room for any frame,
    /// over a network once word of that is back.
    ///
    /// # Safety
    /// `payload` is readable host memory until the frame has left.
    unsafe fn send(&mut self, header: Header, prefix: &[u8], payload: Span) -> Sent {
        let Some(room) = self.reserve(prefix.len() + payload.len) else { return Sent::Full };
        // SAFETY: the room holds both parts, and the caller vouches for the payload.
        unsafe {
            Span::from(prefix).copy_to(room);
            payload.copy_to(room.skip(prefix.len()));
            self.commit(header, room.len)
        }
    }

    /// Sends a frame of bytes that are copied at once.
    fn send_copy(&mut self, header: Header, bytes: &[u8]) -> Sent {
        // SAFETY: there is no payload to outlive the call.
        unsafe { self.send(header, bytes, Span::EMPTY) }
    }

    /// Room for a payload to be written in place: `len` bytes, at most the transport's `fragment`,
    /// or `None` if the channel is full. Any call but [`Channel::commit`] gives the room up.
    fn reserve(&mut self, len: usize) -> Option<Span>;

    /// Sends the first `len` reserved bytes. The answer is never [`Sent::Full`].
    ///
    /// # Safety
    /// The previous call reserved at least `len` bytes, and they have been written.
    unsafe fn commit(&mut self, header: Header, len: usize) -> Sent;

    /// Takes a frame with no payload that need not arrive until just before the next frame does, if the
    /// channel can carry it for nothing. On `false` nothing happened.
    fn defer(&mut self, _header: Header) -> bool {
        false
    }

    /// Ends a burst of sends: pushes out held frames and makes sure that a sleeping peer is woken.
    /// Returns the highest [`Sent::Held`] number that has left. Every burst is followed by a call.
    fn flush(&mut self) -> u64;

    /// Copies what it has yet to read of the payloads of held frames, so that their senders have them back.
    /// Returns `false` if it is a channel that cannot, whether or not a frame is held.
    fn reclaim(&mut self) -> bool {
        false
    }

    /// Whether [`Channel::flush`] may wait for a lull, because all that it would do now is to wake a peer that fell
    /// asleep at the very moment of a send.
    fn may_flush_late(&self) -> bool {
        false
    }

    /// Hears that a long message is about to pass, either way. The sender calls it before it tells the receiver.
    fn note_long_message(&self) -> Contention {
        Contention::None
    }

    /// The next frame or piece. An error is final; a hang-up is `PeerLost`.
    fn receive(&mut self) -> Result<Option<Frame>>;

    /// What tells when that is worth calling again, if a word of memory can. Only a failure that a call returns or
    /// the descriptor reports need not show there.
    fn watch(&self) -> Option<Watch> {
        None
    }

    /// After that error, whether the network merely went silent, so that the peer may live.
    fn went_silent(&self) -> bool {
        false
    }

    /// Offers a place for the next `place.len` bytes of the frame that is arriving in pieces, at most
    /// its `more`. The channel may put them there, and then hands back pieces that point into it.
    ///
    /// # Safety
    /// `place` is writable host memory until those bytes have been received, or another place is offered.
    unsafe fn land(&mut self, _place: Span) {}

    /// The descriptor to sleep on, watched for edges. A channel that only its own worker feeds has none, and
    /// one whose interface tells of its work need have none.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Tells the channel that its descriptor had news, or may have had.
    fn notified(&mut self) {}

    /// Prepares not to be polled. On `true` the descriptor will have news when there is a frame or an
    /// error to receive, and, with `blocked` (a send found it full, or a frame is held), when there
    /// may be room. On `false` one of these may hold already.
    fn arm(&mut self, blocked: bool) -> bool;

    /// Polling has resumed, so the peer need not wake this end.
    fn disarm(&mut self) {}

    /// Gives the peer's descriptor news, though it is not armed: its worker seems to have been left. A channel
    /// whose every frame is such news need do nothing.
    fn ring(&mut self) {}

    /// Gives back memory that has lain idle. It is called a while after each burst of traffic, and
    /// again at the time it returns.
    fn trim(&mut self, _now: Instant) -> Option<Instant> {
        None
    }

    /// Hears who is at its other end, for the lines that it logs.
    fn name_peer(&mut self, _peer: ucs::Identity) {}

    /// Passes a descriptor, which the peer can take once it has received the next frame sent.
    fn send_descriptor(&mut self, _descriptor: BorrowedFd<'_>) -> Result<()> {
        Err(error!(Unsupported, "this channel carries no descriptors"))
    }

    /// The oldest descriptor passed and not yet taken.
    fn take_descriptor(&mut self) -> Result<OwnedFd> {
        Err(error!(Unsupported, "this channel carries no descriptors"))
    }

    /// Ends the channel in order, discarding input, of which none lands. No frame is held, and only
    /// this call follows. It
    /// is ready once dropping the channel cannot lose a frame that has left, or the peer is gone.
    fn close(&mut self) -> Poll<()> {
        Poll::Ready(())
    }
}
