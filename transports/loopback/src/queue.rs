//! A bounded queue of frames. Payloads lie in a ring of bytes that never moves, because a frame that
//! was received stays readable while more are sent.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use ucs::os::Mapping;
use ucs::{Result, Span};
use uct::{Channel, Frame, Header, Sent};

pub(crate) const MAX_FRAME: usize = 64 * 1024;
const CAPACITY: usize = 4 * MAX_FRAME;
const MAX_FRAMES: usize = 256;

/// Positions count bytes from the last time that the queue was empty.
pub(crate) struct Queue {
    bytes: Mapping,
    /// Each frame that waits, with the position of its payload.
    frames: VecDeque<(Frame, usize)>,
    /// The position of the oldest byte in use.
    tail: usize,
    /// The position after the newest payload.
    head: usize,
    /// The position of the reserved room.
    reserved: usize,
}

impl Queue {
    pub(crate) fn new() -> Result<Self> {
        let bytes = Mapping::private(CAPACITY)?;
        Ok(Self { bytes, frames: VecDeque::new(), tail: 0, head: 0, reserved: 0 })
    }

    fn room(&self, len: usize) -> Span {
        self.bytes.span().skip(self.reserved % CAPACITY).take(len)
    }

    /// Frees the frame that was last received. An empty queue starts again in its warmest bytes.
    fn end_loan(&mut self) {
        match self.frames.front() {
            Some(&(_, position)) => self.tail = position,
            None => (self.tail, self.head) = (0, 0),
        }
    }
}

impl Channel for Queue {
    fn reserve(&mut self, len: usize) -> Option<Span> {
        assert!(len <= MAX_FRAME, "a frame of {len} bytes is longer than the channel's limit");
        let straddles = self.head % CAPACITY + len > CAPACITY;
        self.reserved = if straddles { self.head.next_multiple_of(CAPACITY) } else { self.head };
        let fits = self.reserved + len - self.tail <= CAPACITY && self.frames.len() < MAX_FRAMES;
        fits.then(|| self.room(len))
    }

    unsafe fn commit(&mut self, header: Header, len: usize) -> Sent {
        self.frames.push_back((Frame { header, payload: self.room(len), more: 0 }, self.reserved));
        self.head = self.reserved + len.next_multiple_of(16);
        Sent::Left
    }

    /// It copies every frame.
    fn reclaim(&mut self) -> bool {
        true
    }

    fn flush(&mut self) -> u64 {
        0
    }

    fn receive(&mut self) -> Result<Option<Frame>> {
        self.end_loan();
        Ok(self.frames.pop_front().map(|(frame, _)| frame))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, blocked: bool) -> bool {
        self.end_loan();
        self.frames.is_empty() && !blocked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_on_loan_is_not_overwritten_as_the_queue_wraps() {
        let mut queue = Queue::new().unwrap();
        let bytes = |number: u64| vec![number as u8; number as usize * 7919 % MAX_FRAME];
        let mut sent = 0;
        for number in 0..200 {
            let frame = queue.receive().unwrap();
            // SAFETY: no frame is ever held.
            while unsafe { queue.send(Header { code: 0, word: sent }, &bytes(sent), Span::EMPTY) }
                == Sent::Left
            {
                sent += 1;
            }
            // SAFETY: the frame is on loan.
            let found = frame.map(|frame| (frame.header.word, unsafe { frame.payload.to_vec() }));
            assert!(found == (number > 0).then(|| (number - 1, bytes(number - 1))));
        }
    }
}
