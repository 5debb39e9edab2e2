//! The end of a ring that receives. A frame is on loan to the caller until the next call.
//!
//! Slots go back to the writer in batches, and bulk bytes as soon as their loan ends. A writer with
//! no room has a batch, the end of a lap or a bulk payload outstanding, so reading on always frees it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ucs::{Result, Span, error};
use uct::Frame;

use super::{BATCH, END_OF_LAP, IN_BULK, INLINE, MAX_FRAME, STAMPED};
use super::{Memory, Position, Wake, after, fence, following, next_lap, stamp};

/// How often the slot of a frame's next piece is polled before the caller has its turn.
const PIECE_POLLS: u32 = if cfg!(loom) { 1 } else { 2048 };

#[derive(Clone, Copy)]
struct Piece {
    payload: Span,
    /// How many bytes of its frame follow it.
    more: usize,
    next: Position,
}

impl Piece {
    /// Its bytes and those that follow.
    #[inline(always)]
    fn len(&self) -> usize {
        self.payload.len + self.more
    }
}

/// What a poll found.
pub(crate) enum Polled {
    Nothing,
    Frame(Frame),
    /// It is for [`Reader::receive`] to say.
    Unusual,
}

pub(crate) struct Reader {
    memory: Memory,
    next: Position,
    /// The value of `next.slot` from which room is next handed back.
    free_at: u32,
    /// Whether room has been handed back since the last fence.
    unfenced: bool,
    /// The bytes still to come of a frame that is arriving in pieces.
    more: usize,
}

impl Reader {
    /// Its first poll is an unusual one.
    pub(crate) fn new(memory: Memory) -> Self {
        Self { memory, next: Position::default(), free_at: 0, unfenced: false, more: 0 }
    }

    /// The ring has been mapped anew.
    pub(crate) fn move_to(&mut self, memory: Memory) {
        self.memory = memory;
    }

    /// The writer's last note, or zero.
    pub(crate) fn note(&self) -> u64 {
        self.memory.shared().note.0.load(Relaxed)
    }

    /// A number that changes with each frame received.
    pub(crate) fn received(&self) -> u32 {
        self.next.slot
    }

    /// The usual cases of [`Reader::receive`]: no frame or one that lies behind its mark, and no room to hand back.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Polled {
        let (number, memory) = (self.next.slot, self.memory);
        match self.contents() {
            _ if self.should_free() => Polled::Unusual,
            None if !self.unfenced => Polled::Nothing,
            Some(len) if len <= INLINE as u32 && self.more == 0 => {
                self.next.slot = following(number, len as usize);
                let payload = Span::new(memory.body(number), len as usize);
                Polled::Frame(Frame { header: memory.slot(number).header(), payload, more: 0 })
            }
            _ => Polled::Unusual,
        }
    }

    /// What tells of the next frame, if a poll would find nothing.
    #[cfg(not(loom))]
    pub(crate) fn watch(&self) -> Option<uct::Watch> {
        let mark = &self.memory.slot(self.next.slot).mark;
        let seen = mark.load(Relaxed);
        let is_empty = seen ^ stamp(self.next.slot) >= STAMPED;
        (is_empty && !self.should_free() && !self.unfenced).then(|| uct::Watch::new(mark, seen))
    }

    /// The next frame or piece.
    #[inline]
    pub(crate) fn receive(&mut self, peer: &impl Wake) -> Result<Option<Frame>> {
        // After a piece the writer is in the middle of its frame, unless it has just lost its processor.
        let polls = if self.should_free() && self.more > 0 { PIECE_POLLS } else { 1 };
        if self.should_free() {
            self.hand_back(peer);
        }
        let mut contents = (0..polls).find_map(|_| self.contents());
        if contents == Some(END_OF_LAP) {
            self.next.slot = next_lap(self.next.slot);
            self.hand_back(peer);
            contents = self.contents();
        }
        let Some(contents) = contents else {
            if self.unfenced {
                self.fence_and_wake(peer);
            }
            return Ok(None);
        };
        let Some(Piece { payload, more, next }) = self.next_piece(contents) else {
            return Err(error!(Protocol, "a frame in shared memory is corrupt"));
        };
        let header = self.memory.slot(self.next.slot).header();
        if contents > INLINE as u32 {
            // The loan may be long, and must not hold the bytes that the writer skipped as well.
            let start = next.byte.wrapping_sub(after(0, payload.len));
            if std::mem::replace(&mut self.next.byte, start) != start {
                self.hand_back(peer);
            }
            self.free_at = next.slot;
        }
        (self.next, self.more) = (next, more);
        Ok(Some(Frame { header, payload, more }))
    }

    /// Hands all room back and asks to be woken by the next frame. `false` if it is here already.
    pub(crate) fn arm(&mut self, peer: &impl Wake) -> bool {
        self.free();
        self.memory.shared().reader_awake.0.store(0, Relaxed);
        self.fence_and_wake(peer);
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

    /// What the next slot holds, unless it lies outside the ring or does not fit the pieces before it.
    #[inline]
    fn next_piece(&self, contents: u32) -> Option<Piece> {
        let (Position { slot, byte }, body) = (self.next, self.memory.body(self.next.slot));
        let piece = if contents <= INLINE as u32 {
            let payload = Span::new(body, contents as usize);
            Piece { payload, more: 0, next: Position { slot: following(slot, payload.len), byte } }
        } else {
            // SAFETY: the body is aligned. The load is volatile, so the values checked are those used.
            let [start, more] = unsafe { body.cast::<[u32; 2]>().read_volatile() };
            let (room, len) = (self.memory.bulk(start), (contents ^ IN_BULK) as usize);
            let next = Position { slot: following(slot, 0), byte: after(start, len) };
            (len <= room.len).then(|| Piece {
                payload: room.take(len),
                more: more as usize,
                next,
            })?
        };
        let fits = piece.len() <= MAX_FRAME && (self.more == 0 || piece.len() == self.more);
        fits.then_some(piece)
    }

    #[inline(never)]
    fn hand_back(&mut self, peer: &impl Wake) {
        self.free();
        if peer.at_each_step() { self.fence_and_wake(peer) } else { self.wake_writer(peer) }
    }

    #[inline]
    fn free(&mut self) {
        self.memory.shared().freed.0.store(self.next.to_bits(), Release);
        self.free_at =
            (self.next.slot.wrapping_add(BATCH / 2) | (BATCH - 1)).wrapping_sub(BATCH / 2 - 1);
        self.unfenced = true;
    }

    /// Makes sure that a writer who went to sleep while room was being handed back is woken.
    fn fence_and_wake(&mut self, peer: &impl Wake) {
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
