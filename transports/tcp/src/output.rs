//! Frames on their way into the socket.
//!
//! Frames are *gathered*, then written together. If the socket does not take them all the output is
//! *stalled*, and gathers nothing until the rest is written; so memory is bounded, and the copied
//! bytes stay where they are. A frame is numbered by the place of its end in the stream.

use std::io;

use ucs::Span;
use ucs::os::Socket;
use uct::Header;

use crate::system::{self, is_bad_buffer};
use crate::wire::{self, HEAD};

/// Up to this size, copying a payload is cheaper than one more part in the write.
const COPY_LIMIT: usize = 2048;

/// With this many bytes copied, or this many gathered in all, a system call is well paid for, and
/// the peer should have something to work on.
const ENOUGH_COPIED: usize = 32 * 1024;
const ENOUGH: u64 = 256 * 1024;

const _: () = assert!(2 * (ENOUGH as usize / COPY_LIMIT + 1) < libc::UIO_MAXIOV as usize);

#[derive(Default)]
pub struct Output {
    /// Heads, prefixes and short payloads.
    copied: Vec<u8>,
    /// Long payloads, each with the length that `copied` had when it came.
    borrowed: Vec<(usize, Span)>,
    /// What a write left over.
    unwritten: Vec<Span>,
    gathered: u64,
    written: u64,
    /// Whether a payload could not be read. Its frame never leaves, and so no later one can.
    has_faulted: bool,
}

impl Output {
    /// The number of the last frame gathered.
    pub fn gathered(&self) -> u64 {
        self.gathered
    }

    /// Frames up to this number have left.
    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn is_empty(&self) -> bool {
        self.written == self.gathered
    }

    pub fn is_stalled(&self) -> bool {
        !self.unwritten.is_empty() || self.has_faulted
    }

    pub fn has_enough(&self) -> bool {
        self.copied.len() >= ENOUGH_COPIED || self.gathered - self.written >= ENOUGH
    }

    /// Adds a frame.
    ///
    /// # Safety
    /// The output is not stalled, and `payload` is readable until it is written or discarded.
    #[inline]
    pub unsafe fn gather(&mut self, header: Header, prefix: &[u8], payload: Span) {
        let len = prefix.len() + payload.len;
        self.copied.extend_from_slice(&wire::encode(header, len));
        // SAFETY: the prefix is a slice, and the caller vouches for the payload.
        unsafe {
            Span::from(prefix).append_to(&mut self.copied);
            if payload.len <= COPY_LIMIT {
                payload.append_to(&mut self.copied);
            } else {
                self.borrowed.push((self.copied.len(), payload));
            }
        }
        self.gathered += (HEAD + len) as u64;
    }

    /// Room for the next frame's payload. The output must not be stalled.
    pub fn reserve(&mut self, len: usize) -> Span {
        assert!(!self.is_stalled(), "growing would move bytes that are being written");
        self.copied.reserve(HEAD + len);
        Span::new(self.copied.spare_capacity_mut().as_mut_ptr(), HEAD + len).skip(HEAD)
    }

    /// Adds the frame that was written in place.
    ///
    /// # Safety
    /// The previous call reserved at least `len` bytes, and they have been written.
    pub unsafe fn commit(&mut self, header: Header, len: usize) {
        self.copied.extend_from_slice(&wire::encode(header, len));
        // SAFETY: the reserved bytes follow the head, within the capacity.
        unsafe { self.copied.set_len(self.copied.len() + len) };
        self.gathered += (HEAD + len) as u64;
    }

    /// Writes what fits, in one system call. The output must not be empty.
    pub fn write(&mut self, socket: &Socket) -> io::Result<()> {
        if !self.is_stalled() {
            let (copied, mut start) = (Span::from(&self.copied[..]), 0);
            for (end, payload) in self.borrowed.drain(..) {
                self.unwritten.extend([copied.take(end).skip(start), payload]);
                start = end;
            }
            if start < copied.len {
                self.unwritten.push(copied.skip(start));
            }
        }
        // SAFETY: `copied` stays put while parts of it are unwritten, and the caller of `gather`
        // vouched for the rest.
        let written = unsafe { system::write(socket, &self.unwritten) };
        let mut count =
            written.inspect_err(|it| self.has_faulted = is_bad_buffer(it))?.unwrap_or(0);
        self.written += count as u64;
        if self.is_empty() {
            self.discard();
        } else {
            self.unwritten.retain_mut(|part| {
                (*part, count) = (part.skip(count), count.saturating_sub(part.len));
                part.len > 0
            });
        }
        Ok(())
    }

    /// Whether a write may read memory that is not its own.
    pub fn borrows(&self) -> bool {
        !self.borrowed.is_empty()
            || self.unwritten.iter().any(|&it| !Span::from(&self.copied[..]).contains(it))
    }

    /// Whether copying all that is unwritten is cheaper than a write of its own.
    pub fn is_short(&self) -> bool {
        self.gathered - self.written < 2 * ENOUGH_COPIED as u64
    }

    /// Copies what it has borrowed.
    pub fn reclaim(&mut self) {
        for (place, payload) in self.borrowed.drain(..).rev() {
            let behind = self.copied.split_off(place);
            // SAFETY: a payload is readable until it is written.
            unsafe { payload.append_to(&mut self.copied) };
            self.copied.extend(behind);
        }
        if self.borrows() {
            let mut rest = Vec::with_capacity((self.gathered - self.written) as usize);
            // SAFETY: these are parts of `copied`, and payloads that are readable until they are written.
            self.unwritten.drain(..).for_each(|part| unsafe { part.append_to(&mut rest) });
            self.copied = rest;
            self.unwritten.push(self.copied[..].into());
        }
    }

    /// Lets go of every frame, and counts it as written unless a payload has faulted.
    pub fn discard(&mut self) {
        self.copied.clear();
        self.borrowed.clear();
        self.unwritten.clear();
        if !self.has_faulted {
            self.written = self.gathered;
        }
    }

    /// Frees the buffers, if they hold nothing.
    pub fn release(&mut self) {
        if self.is_empty() {
            *self = Self { gathered: self.gathered, written: self.written, ..Self::default() };
        }
    }
}
