//! The frames that workers exchange, and the copies made of them before anything is believed.
//!
//! A frame's header holds its [`Kind`], one byte of detail, the length of its prefix and one word.
//! Requests are named by slab keys, which the owner checks; no pointer is ever an id.

use ucs::{Error, ErrorKind, MemoryKind, Result, Span, error};
use uct::{Frame, Header, WHOLE_FRAME};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// The version of addresses, keys, the handshake and these frames.
pub const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    /// A message with its data. Detail: its [`Class`]. Word and prefix: the class's.
    Eager = 1,
    /// A message without its data: as `Eager`, but [`OfferFields`] and a key follow the prefix.
    Offer,
    /// The receiver waits for an offer whose data was not ready. Word: the send. Body: the receive.
    Await,
    /// The receiver wants the data through the channel. Word: the send. Body: [`PullFields`].
    Pull,
    /// The next bytes for a receive. Word: the receive.
    Data,
    /// Ends a request of the peer's. Word: the request, or zero for a refused write. Detail: zero or
    /// an error's kind. Prefix: the application's code for a rejection, if any. Body: the error's message.
    End,
    /// The sender would like its offer back. Word: the send.
    Cancel,
    /// More room for eager messages. Word: bytes. Detail: why it was sent.
    Credit,
    /// The sender is out of credit. Word: the bytes that its next message needs.
    Want,
    /// Writes a device's registered memory. Word: the request. Detail: whether a signal precedes the data.
    Put,
    /// Reads registered memory. Word: the request. Detail: whether to answer with an offer.
    Get,
    /// Changes a word of registered memory. Word: the request, or zero if it wants no result.
    Atomic,
    /// Asks for an `End` once all earlier writes are done. Word: the request.
    Flush,
    /// Asks for the descriptor behind a key, or with a detail of one more than a mover's place, for
    /// the memory to be exposed to that mover. Word: the request.
    Map,
    /// Answers `Map`. Word: the request. Detail: 0 with a descriptor; else the body is the mover's key,
    /// and 2 says that it takes atomics.
    Mapped,
    /// From one end of a mover to the other. Word: the mover. Detail: whether it has a descriptor.
    Notice,
    /// The sender has no use for the connection, and starts nothing until it hears back.
    Bye,
    /// Answers `Bye`: the connection is still in use.
    Stay,
    /// The sender is closing the connection for good.
    Gone,
}

/// What a message is for, which gives its word and prefix their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Class {
    /// Word: the tag.
    Tag,
    /// Word: the handler's id and flags. Prefix: the application's header.
    Active,
    /// The next bytes of the connection's stream. Word: whether they are the last.
    Stream,
    /// Prefix: the memory to write.
    Put,
    /// The data that a request of the peer's waits for. Word: that request.
    Reply,
}

impl Class {
    /// Whether an eager message may have to be kept, and so needs credit.
    #[inline(always)]
    pub fn needs_credit(self) -> bool {
        matches!(self, Self::Tag | Self::Active | Self::Stream)
    }
}

#[inline(always)]
pub const fn header(kind: Kind, detail: u8, prefix: usize, word: u64) -> Header {
    Header { code: kind as u32 | (detail as u32) << 8 | (prefix as u32) << 16, word }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Readiness {
    /// The data can be taken, and the key, if any, is a mover's.
    Ready,
    /// The sender waits for a device. It offers again, as a reply, after an `Await`.
    Later,
    /// The send has failed, and the key is the error's message.
    Failed,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct OfferFields {
    pub id: u64,
    pub len: u64,
    pub memory: u8,
    pub readiness: u8,
    /// One more than the mover's place, or zero; for a failed send, the error's kind.
    pub detail: u8,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct PullFields {
    pub id: u64,
    pub len: u64,
    /// Whether the send must wait for an `End`.
    pub confirm: u8,
    /// Whether the rest of the send stays on offer, for the next `Pull` to go on with.
    pub is_part: u8,
    /// The kind of memory that the data goes to.
    pub memory: u8,
}

/// Reads a one-byte enum that a peer sent.
pub fn decode<T: TryFromBytes>(byte: u8) -> Result<T> {
    T::try_read_from_bytes(&[byte]).map_err(|_| malformed())
}

pub fn decode_memory(byte: u8) -> Result<MemoryKind> {
    MemoryKind::ALL.get(usize::from(byte)).copied().ok_or_else(malformed)
}

pub fn decode_error(kind: u8, message: &[u8]) -> Error {
    Error::new(
        ErrorKind::from_code(kind),
        format!("on the peer: {}", String::from_utf8_lossy(message)),
    )
}

/// An error's message, cut to fit any frame.
pub fn encode_error(error: &Error) -> Vec<u8> {
    error.to_string().bytes().take(1024).collect()
}

#[cold]
pub fn malformed() -> Error {
    error!(Protocol, "a malformed frame arrived")
}

/// The unread part of a frame's payload. It must not outlive the handling of that frame.
#[derive(Clone, Copy)]
pub struct Reader(Span);

impl Reader {
    pub fn read<T: FromBytes>(&mut self) -> Result<T> {
        // SAFETY: the span is readable, by `Parts::new`.
        let (value, rest) = unsafe { self.0.split() }.ok_or_else(malformed)?;
        self.0 = rest;
        Ok(value)
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.0
    }

    #[inline]
    pub fn to_vec(self) -> Vec<u8> {
        // SAFETY: the span is readable, by `Parts::new`.
        unsafe { self.0.to_vec() }
    }
}

/// The first or only piece of a frame, taken apart.
#[derive(Clone, Copy)]
pub struct Parts {
    pub kind: Kind,
    pub detail: u8,
    pub word: u64,
    pub prefix: Reader,
    pub body: Reader,
    /// Bytes of the body that are still to come.
    pub more: usize,
}

impl Parts {
    /// # Safety
    /// The frame's payload is readable for as long as the parts are used.
    #[inline]
    pub unsafe fn new(Frame { header, payload, more }: Frame) -> Result<Self> {
        let (kind, prefix) = (decode(header.code as u8)?, (header.code >> 16) as usize);
        let may_be_long = matches!(kind, Kind::Eager | Kind::Data);
        if prefix > payload.len || (!may_be_long && (more > 0 || payload.len > WHOLE_FRAME)) {
            return Err(malformed());
        }
        let (prefix, body) = (Reader(payload.take(prefix)), Reader(payload.skip(prefix)));
        Ok(Self { kind, detail: (header.code >> 8) as u8, word: header.word, prefix, body, more })
    }
}
