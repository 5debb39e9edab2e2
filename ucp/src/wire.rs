//! The frames that workers exchange, and the copies made of them before anything is believed.
//!
//! A frame's header holds its [`Kind`], one byte of detail, the length of its prefix and one word.
//! Transfers are named by slab keys, which the owner checks; no pointer is ever an id.

use ucs::{Error, ErrorKind, MemoryKind, Result};
use uct::{Header, WHOLE_FRAME};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::data::Bytes;
pub(crate) use crate::data::malformed;

/// The version of addresses, keys, the handshake and these frames.
pub const VERSION: u8 = 4;
/// The most transports that a context may have.
pub const MAX_TRANSPORTS: usize = 16;
/// The flag in an active message's word by which its handler gets the data with it.
pub const TAKEN_WHOLE: u64 = 1 << 17;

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
    /// The sender would like its offer back. Word: the send. Detail: whether even from whoever has claimed it.
    Cancel,
    /// More room for eager messages. Word: bytes. Detail: why it was sent.
    Credit,
    /// The sender is out of credit, or gives some back. Word: the bytes that it needs or gives. Detail: which.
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
    /// Means nothing, but is news on the peer's descriptor.
    Ring,
}

/// What a message is for, which gives its word and prefix their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Class {
    /// Word: the tag.
    Tag,
    /// Word: the handler's id, the flags, and in its high half the receiving endpoint. Prefix: the application's header.
    Active,
    /// The next bytes of a stream. Word: whether they are the last, and in its high half the receiving endpoint.
    Stream,
    /// Prefix: the memory to write.
    Put,
    /// The data that a request of the peer's waits for. Word: that request.
    Reply,
    /// The data of a tagged message that was offered for want of credit. Word: the send, which waits for an `End`.
    Late,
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
    /// The key is the data of a tagged message, and has taken credit. The send waits only for the match.
    Enclosed,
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

/// What each end tells the other about itself in the handshake.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Profile {
    pub id: u64,
    pub kernel: u64,
    pub process: u64,
    pub identity: ucs::Identity,
    /// A hash of each transport's name, then zeros.
    pub transports: [u32; MAX_TRANSPORTS],
}

/// An envelope whose data is still the sender's.
pub struct Offer {
    /// The sender's transfer; zero if that has failed.
    pub id: u64,
    pub len: usize,
    pub memory: MemoryKind,
    pub data: Offered,
}

pub enum Offered {
    /// It can be pulled, or fetched with this mover and key.
    Ready(Option<(u8, Vec<u8>)>),
    Later,
    Failed(Error),
    Enclosed(Vec<u8>),
}

impl Offer {
    pub fn read(mut body: Bytes, peer: &str) -> Result<Self> {
        let OfferFields { id, len, memory, readiness, detail } = body.read()?;
        let data = match decode(readiness)? {
            Readiness::Ready => Offered::Ready(detail.checked_sub(1).map(|it| (it, body.to_vec()))),
            Readiness::Later => Offered::Later,
            Readiness::Enclosed if id == 0 || body.len() as u64 != len => return Err(malformed()),
            Readiness::Enclosed => Offered::Enclosed(body.to_vec()),
            Readiness::Failed if detail == ErrorKind::Truncated as u8 => return Err(malformed()),
            Readiness::Failed => Offered::Failed(decode_error(detail, &body.to_vec(), peer)),
        };
        let len = isize::try_from(len).map_err(|_| malformed())? as usize;
        Ok(Self { id, len, memory: decode_memory(memory)?, data })
    }

    pub fn is_enclosed(&self) -> bool {
        matches!(self.data, Offered::Enclosed(_))
    }
}

/// Reads a one-byte enum that a peer sent.
pub fn decode<T: TryFromBytes>(byte: u8) -> Result<T> {
    T::try_read_from_bytes(&[byte]).map_err(|_| malformed())
}

pub fn decode_memory(byte: u8) -> Result<MemoryKind> {
    MemoryKind::ALL.get(usize::from(byte)).copied().ok_or_else(malformed)
}

pub fn decode_error(kind: u8, message: &[u8], peer: &str) -> Error {
    Error::new(ErrorKind::from_code(kind), format!("{peer} reports: {}", ucs::printable(message)))
}

/// An error's message, cut to fit any frame.
pub fn encode_error(error: &Error) -> Vec<u8> {
    error.to_string().bytes().take(1024).collect()
}

/// A frame that has arrived, or one piece of it.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub header: Header,
    pub bytes: Bytes<'a>,
    /// How many bytes of the frame are still to come.
    pub more: usize,
}

/// The first or only piece of a frame, taken apart.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub detail: u8,
    pub word: u64,
    pub prefix: Bytes<'a>,
    pub body: Bytes<'a>,
    /// Bytes of the body that are still to come.
    pub more: usize,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn new(Piece { header, bytes, more }: Piece<'a>) -> Result<Self> {
        let (kind, prefix) = (decode(header.code as u8)?, (header.code >> 16) as usize);
        let may_be_long = matches!(kind, Kind::Eager | Kind::Data);
        if prefix > bytes.len() || (!may_be_long && (more > 0 || bytes.len() > WHOLE_FRAME)) {
            return Err(malformed());
        }
        let (prefix, body) = (bytes.take(prefix), bytes.skip(prefix));
        Ok(Self { kind, detail: (header.code >> 8) as u8, word: header.word, prefix, body, more })
    }
}
