//! Cutting the socket's stream into frames and pieces.
//!
//! Bytes are read into a buffer, except those of a long frame for which the receiver has named a
//! place. Such *landed* bytes are read only while the buffer is empty, so they come before it.

use std::{io, ptr};

use ucs::os::Socket;
use ucs::{Result, Span};
use uct::{Frame, Header, WHOLE_FRAME};

use crate::system;
use crate::wire::{self, HEAD};

const CAPACITY: usize = 96 * 1024;

/// What is read past a landed frame: just enough for the first piece of the next, since that is
/// likely to land too.
const LOOK_AHEAD: usize = HEAD + WHOLE_FRAME;

/// What one read found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    Nothing,
    /// Bytes, and they were all that had arrived.
    Rest,
    /// As many bytes as were asked for.
    Plenty,
    End,
}

pub struct Input {
    /// Only its capacity is used.
    buffer: Vec<u8>,
    /// The part of the buffer that is not handed out yet.
    unread: Span,
    /// The frame that is arriving in pieces, and how many of its bytes are not handed out yet.
    header: Header,
    more: usize,
    /// Where the bytes after `landed` may go.
    place: Span,
    landed: Span,
    /// Whether the latest frame was given a place.
    landing: bool,
}

impl Input {
    pub fn new() -> Self {
        Self {
            buffer: Vec::new(),
            unread: Span::EMPTY,
            header: Header::default(),
            more: 0,
            place: Span::EMPTY,
            landed: Span::EMPTY,
            landing: false,
        }
    }

    /// The header and length of the frame that starts the buffer, once its first piece is there.
    #[inline]
    fn front(&self) -> Result<Option<(Header, usize)>> {
        if self.unread.len < HEAD {
            return Ok(None);
        }
        // SAFETY: the unread bytes are in the buffer, and a read has filled them.
        let (header, len) = wire::decode(unsafe { ptr::read(self.unread.address.cast()) })?;
        Ok((self.unread.len - HEAD >= len.min(WHOLE_FRAME)).then_some((header, len)))
    }

    /// Whether [`Input::next`] has anything to say without another read.
    pub fn is_ready(&self) -> bool {
        match self.more {
            0 => !matches!(self.front(), Ok(None)),
            _ => self.landed.len + self.unread.len > 0,
        }
    }

    /// The next frame or piece among the bytes read so far.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Frame>> {
        if self.more > 0 {
            return Ok(self.next_piece());
        }
        let Some((header, len)) = self.front()? else { return Ok(None) };
        let payload = self.unread.skip(HEAD).take(len);
        self.unread = self.unread.skip(HEAD + payload.len);
        (self.header, self.more) = (header, len - payload.len);
        self.landing = false;
        Ok(Some(Frame { header, payload, more: self.more }))
    }

    fn next_piece(&mut self) -> Option<Frame> {
        let mut payload = std::mem::replace(&mut self.landed, Span::EMPTY);
        if payload.len == 0 {
            payload = self.unread.take(self.more);
            self.unread = self.unread.skip(payload.len);
            self.place = self.place.skip(payload.len);
        }
        self.more -= payload.len;
        (payload.len > 0).then_some(Frame { header: self.header, payload, more: self.more })
    }

    /// Names the place for the next bytes of the current frame.
    ///
    /// # Safety
    /// `place` is writable until those bytes have been handed out.
    pub unsafe fn land(&mut self, place: Span) {
        self.place = place.take(self.more);
        self.landing = true;
    }

    /// Reads once. [`Input::next`] has just found nothing, and is called again before `land`.
    pub fn fill(&mut self, socket: &Socket) -> io::Result<Found> {
        let buffer = self.compact();
        let limit = if self.landing { LOOK_AHEAD } else { CAPACITY };
        let parts = [self.place, buffer.take(limit).skip(self.unread.len)];
        let parts = match self.place.len {
            0 => &parts[1..],
            // The rest of the frame may get a place of its own.
            len if len < self.more => &parts[..1],
            _ => &parts[..],
        };
        // SAFETY: the buffer is ours, and the caller of `land` vouched for the place.
        let Some(count) = (unsafe { system::read(socket, parts, 0) })? else {
            return Ok(Found::Nothing);
        };
        self.landed = self.place.take(count);
        self.place = self.place.skip(count);
        self.unread.len += count - self.landed.len;
        Ok(match count {
            0 => Found::End,
            _ if count < parts.iter().map(|part| part.len).sum() => Found::Rest,
            _ => Found::Plenty,
        })
    }

    /// Moves the unread bytes, which are less than a first piece, to the front of the buffer.
    fn compact(&mut self) -> Span {
        self.buffer.reserve_exact(CAPACITY);
        let buffer = Span::new(self.buffer.as_mut_ptr(), CAPACITY);
        if self.unread.len > 0 && self.unread.address != buffer.address {
            // SAFETY: both ranges are in the buffer.
            unsafe { ptr::copy(self.unread.address, buffer.address, self.unread.len) };
        }
        self.unread.address = buffer.address;
        buffer
    }

    /// Throws away what has arrived, up to a bound, and returns whether the stream has ended.
    pub fn drain(&mut self, socket: &Socket) -> io::Result<bool> {
        let buffer = self.compact();
        for _ in 0..1024 {
            // SAFETY: the buffer is ours. With this flag the kernel does not even copy.
            match unsafe { system::read(socket, &[buffer], libc::MSG_TRUNC) }? {
                None => break,
                Some(0) => return Ok(true),
                Some(_) => {}
            }
        }
        Ok(false)
    }

    /// Frees the buffer, if it holds nothing.
    pub fn release(&mut self) {
        if self.unread.len == 0 {
            (self.buffer, self.unread) = (Vec::new(), Span::EMPTY);
        }
    }
}
