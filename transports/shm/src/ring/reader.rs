//! The end of a ring that receives. A frame is on loan to the caller until the next call.
//!
//! Slots go back to the writer in batches, and bulk bytes as soon as their loan ends. A writer with
//! no room has a whole batch or a bulk payload outstanding, so reading on always frees it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ucs::{Result, Span, error};
use uct::{Frame, Header};

use super::{BATCH, IN_BULK, INLINE, MAX_FRAME, STAMPED};
use super::{Memory, Position, Wake, after, fence, following, stamp};

pub(crate) struct Reader {
    memory: Memory,
    next: Position,
    /// The value of `next.slot` from which room is next handed back.
    free_at: u32,
    /// Whether room has been handed back since the last fence.
    unfenced: bool,
}

impl Reader {
    pub(crate) fn new(memory: Memory) -> Self {
        Self { memory, next: Position::default(), free_at: BATCH, unfenced: false }
    }

    /// A number that changes with each frame received.
    pub(crate) fn received(&self) -> u32 {
        self.next.slot
    }

    /// What [`Reader::receive`] would return, if that takes only a look at the next slot.
    #[inline(always)]
    pub(crate) fn receive_short(&mut self) -> Option<Option<Frame>> {
        if self.should_free() {
            return None;
        }
        match self.contents() {
            Some(len) if len <= INLINE as u32 => Some(Some(self.take_inline(len))),
            None if !self.unfenced => Some(None),
            _ => None,
        }
    }

    /// The next frame.
    #[inline]
    pub(crate) fn receive(&mut self, peer: &impl Wake) -> Result<Option<Frame>> {
        if self.should_free() {
            self.free();
            self.wake_writer(peer);
        }
        match self.contents() {
            Some(len) if len <= INLINE as u32 => Ok(Some(self.take_inline(len))),
            Some(contents) => self.take_bulk((contents ^ IN_BULK) as usize).map(Some),
            None => {
                if self.unfenced {
                    self.settle(peer);
                }
                Ok(None)
            }
        }
    }

    /// Hands all room back and asks to be woken by the next frame. `false` if it is here already.
    pub(crate) fn arm(&mut self, peer: &impl Wake) -> bool {
        self.free();
        self.memory.shared().reader_awake.0.store(0, Relaxed);
        self.settle(peer);
        self.contents().is_none()
    }

    pub(crate) fn disarm(&mut self) {
        let awake = &self.memory.shared().reader_awake.0;
        if awake.load(Relaxed) == 0 {
            awake.store(1, Relaxed);
        }
    }

    #[inline(always)]
    fn should_free(&self) -> bool {
        self.next.slot.wrapping_sub(self.free_at).cast_signed() >= 0
    }

    /// The next slot's mark without its stamp, if it is ready.
    #[inline(always)]
    fn contents(&self) -> Option<u32> {
        let contents = self.memory.slot(self.next.slot).mark.load(Acquire) ^ stamp(self.next.slot);
        (contents < STAMPED).then_some(contents)
    }

    #[inline(always)]
    fn take_inline(&mut self, len: u32) -> Frame {
        self.take(Span::new(self.memory.body(self.next.slot), len as usize), len as usize)
    }

    #[inline]
    fn take_bulk(&mut self, len: usize) -> Result<Frame> {
        let body = self.memory.body(self.next.slot);
        // SAFETY: the body is aligned. The load is volatile, so the value checked is the one used.
        let start = unsafe { body.cast::<u32>().read_volatile() };
        let room = self.memory.bulk(start);
        if len > room.len.min(MAX_FRAME) {
            return Err(error!(Protocol, "a frame in shared memory is corrupt"));
        }
        let frame = self.take(room.take(len), 0);
        self.next.byte = after(start, len);
        self.free_at = self.next.slot;
        Ok(frame)
    }

    #[inline(always)]
    fn take(&mut self, payload: Span, inline: usize) -> Frame {
        let slot = self.memory.slot(self.next.slot);
        let header = Header { code: slot.code.load(Relaxed), word: slot.word.load(Relaxed) };
        self.next.slot = following(self.next.slot, inline);
        Frame { header, payload, more: 0 }
    }

    #[inline]
    fn free(&mut self) {
        self.memory.shared().freed.0.store(self.next.to_bits(), Release);
        self.free_at = self.next.slot.wrapping_add(BATCH);
        self.unfenced = true;
    }

    /// Makes sure that a writer who went to sleep while room was being handed back is woken.
    fn settle(&mut self, peer: &impl Wake) {
        self.unfenced = false;
        fence(SeqCst);
        self.wake_writer(peer);
    }

    #[inline]
    fn wake_writer(&self, peer: &impl Wake) {
        let blocked = &self.memory.shared().writer_blocked.0;
        if blocked.load(Relaxed) != 0 {
            blocked.store(0, Relaxed);
            peer.wake();
        }
    }
}
