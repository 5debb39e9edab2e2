//! The end of a ring that sends. It loads the reader's position only when it runs short of room.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ucs::{Result, Span, error};
use uct::Header;

use super::{BULK_BYTES, IN_BULK, INLINE, LONGEST_STEP, MAX_FRAME, PREFETCH_REACH, SLOTS, STAMPED};
use super::{END_OF_LAP, FIRST_SLOTS, LONG_FRAME, SHORT, SPARE_SLOTS, Share, Slot, next_lap};
use super::{Memory, Position, Wake, after, fence, following, stamp};
use ucs::prefetch;

/// The bulk bytes of a burst for which it pays to claim lines ahead. A longer copy takes them faster itself.
const CLAIMED: std::ops::Range<usize> = 512..8 * 1024;
/// Within a burst, the slots of a frame are claimed this many frames ahead, and as many slots again.
const LEAD: u32 = 4;

pub(crate) struct Writer {
    memory: Memory,
    next: Position,
    /// The first position that was not free when the reader was last heard from, or that ends a short lap.
    limit: Position,
    /// The value of `next` at the last fence.
    flushed: Position,
    /// The value of `next.slot` when a frame last came.
    replied: u32,
    /// Where the reserved room starts, if it is in the bulk bytes.
    reserved: Option<u32>,
    /// The offset of the last bulk payload, which may be on loan for long.
    last: u32,
    /// Whether cache lines have been claimed for the next bulk payload.
    claimed: bool,
    /// The length of the last payload that found no room.
    refused: usize,
    share: Share,
}

impl Writer {
    pub(crate) fn new(memory: Memory, share: Share) -> Self {
        let limit = Position { slot: FIRST_SLOTS, byte: BULK_BYTES };
        let next = Position::default();
        Self {
            memory,
            next,
            limit,
            flushed: next,
            replied: 0,
            reserved: None,
            last: 0,
            claimed: false,
            refused: 0,
            share,
        }
    }

    /// The ring has been mapped anew.
    pub(crate) fn move_to(&mut self, memory: Memory) {
        self.memory = memory;
    }

    /// Leaves a note for the reader. Its line moves only if it is a new one.
    pub(crate) fn leave_note(&self, note: u64) {
        let last = &self.memory.shared().note.0;
        if last.load(Relaxed) != note {
            last.store(note, Relaxed);
        }
    }

    /// A number that changes with each bulk payload sent.
    pub(crate) fn sent_in_bulk(&self) -> u32 {
        self.next.byte
    }

    /// A number that changes with each frame sent.
    pub(crate) fn sent(&self) -> u32 {
        self.next.slot
    }

    /// Sends a frame of up to `LONGEST` bytes if it fits in slots that are known to be free and the reader needs no
    /// waking, and returns whether it did. For one slot its loops and most of its tests fold away.
    ///
    /// # Safety
    /// `payload` is readable.
    #[inline(always)]
    pub(crate) unsafe fn send_short<const LONGEST: usize>(
        &mut self,
        header: Header,
        prefix: &[u8],
        payload: Span,
        peer: &impl Wake,
    ) -> bool {
        let (memory, len) = (self.memory, prefix.len() + payload.len);
        if len > LONGEST
            || !self.fits_inline(len)
            || memory.shared().reader_awake.0.load(Relaxed) == 0
        {
            return false;
        }
        let (number, body) = (self.next.slot, memory.body(self.next.slot));
        // SAFETY: the slot is free and has room for both parts.
        unsafe {
            payload.relay_to(Span::new(body.add(prefix.len()), payload.len));
            if !prefix.is_empty() {
                Span::from(prefix).relay_to(Span::new(body, prefix.len()));
            }
        }
        self.publish((memory, number), header, len as u32);
        if peer.at_each_step() {
            wake_reader_surely(memory, peer);
        }
        true
    }

    /// Room for a payload of `len` bytes, or `None` if the ring is full.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> Result<Option<Span>> {
        assert!(len <= MAX_FRAME, "a frame of {len} bytes is longer than the channel's limit");
        if len > SHORT {
            self.share.review();
            if len <= INLINE && self.share.has_slots() && !self.fits_inline(len) {
                self.refresh()?;
            }
        }
        if !self.has_room(len) && !self.make_room(len)? {
            self.refused = len;
            return Ok(None);
        }
        self.reserved = (!self.fits_inline(len)).then(|| self.place(len));
        let Some(start) = self.reserved else {
            return Ok(Some(Span::new(self.memory.body(self.next.slot), len)));
        };
        self.share.note(start % BULK_BYTES, len);
        // Within a burst, the lines of the next but one. A longer copy takes them faster itself.
        if len <= LONG_FRAME && !self.is_bulk_flushed() && self.share.is_ample() {
            prefetch::claim(self.memory.bulk(start).skip(2 * after(0, len) as usize).take(len));
        }
        Ok(Some(self.memory.bulk(start).take(len)))
    }

    /// Looks at what the reader has freed, and borrows if that is too little. Returns whether `len` bytes fit.
    #[inline(never)]
    fn make_room(&mut self, len: usize) -> Result<bool> {
        let free_to = self.refresh()?;
        if !self.share.has_slots() && self.next.slot % SLOTS + LONGEST_STEP > FIRST_SLOTS {
            let start = next_lap(self.next.slot);
            let is_full = free_to.wrapping_sub(start).cast_signed() < LONGEST_STEP as i32;
            if !self.share.borrow_slots(is_full) && !is_full {
                mark(self.memory, self.next.slot, start, Header::default(), END_OF_LAP);
                self.next.slot = start;
            }
            self.refresh()?;
        }
        let offset = self.next.byte % BULK_BYTES;
        // More bytes help only a writer that is about to wrap.
        if self.has_slots() && !self.has_room(len) && self.place(len).is_multiple_of(BULK_BYTES) {
            self.share.need(offset + len as u32);
        }
        Ok(self.has_room(len))
    }

    /// Gives up bulk bytes that the worker's other rings lack, and returns how many are kept. The caller
    /// discards the pages behind them.
    #[inline]
    pub(crate) fn give_back(&mut self) -> Option<usize> {
        let offset = self.next.byte % BULK_BYTES;
        let kept = self.share.entitlement(offset)?;
        // The reader may not have finished with the last lap.
        (self.next.byte.wrapping_sub(self.freed().byte) <= offset).then(|| {
            self.share.hold(kept);
            kept as usize
        })
    }

    /// Whether the reader is likely to be waiting for the reserved payload, and there are slots to
    /// send it in pieces.
    pub(crate) fn should_cut(&self, pieces: usize) -> bool {
        self.is_bulk_flushed() && self.free_slots() as usize >= pieces
    }

    /// Sends the next `len` bytes of the reserved room. If `more` follow, they are whole cache lines.
    #[inline]
    pub(crate) fn commit(&mut self, header: Header, len: usize, more: usize, peer: &impl Wake) {
        let mut contents = len as u32;
        if let Some(start) = &mut self.reserved {
            let body = self.memory.body(self.next.slot).cast::<[u32; 2]>();
            // SAFETY: the slot is free, and its body is aligned.
            unsafe { body.write([*start, more as u32]) };
            (self.last, *start) = (*start % BULK_BYTES, after(*start, len));
            (self.next.byte, self.claimed) = (*start, false);
            contents |= IN_BULK;
        }
        self.publish((self.memory, self.next.slot), header, contents);
        match peer.at_each_step() {
            true => wake_reader_surely(self.memory, peer),
            false => wake_reader(self.memory, peer),
        }
    }

    /// Makes the next slot, `number`, ready.
    ///
    /// Stores leave a core in order, so a burst would wait for each of its lines in turn. It is likely to go on as it
    /// began, and the lines that it will then fill are asked for early, several at a time.
    #[inline(always)]
    fn publish(&mut self, (memory, number): (Memory, u32), header: Header, contents: u32) {
        let next = following(number, if contents < IN_BULK { contents as usize } else { 0 });
        mark(memory, number, next, header, contents);
        self.next.slot = next;
        if number != self.replied {
            let slots = next.wrapping_sub(number);
            claim_slots(memory, number.wrapping_add(LEAD * (slots + 1)), slots);
        }
    }

    /// Whether no bulk payload has been sent since the last flush.
    #[inline(always)]
    pub(crate) fn is_bulk_flushed(&self) -> bool {
        self.flushed.byte == self.next.byte
    }

    /// Whether a flush would do more than wake the reader.
    #[inline(always)]
    pub(crate) fn may_claim(&self) -> bool {
        self.next.byte.wrapping_sub(self.flushed.byte) as usize >= CLAIMED.start
    }

    /// Makes sure that a reader who went to sleep during the last burst is woken. If the burst was
    /// long enough for it to matter, `is_reply` is asked whether the two ends are taking turns.
    #[inline]
    pub(crate) fn flush(&mut self, peer: &impl Wake, is_reply: impl FnOnce() -> bool) {
        if self.flushed.slot != self.next.slot {
            let bulk = self.next.byte.wrapping_sub(self.flushed.byte) as usize;
            self.flushed = self.next;
            wake_reader_surely(self.memory, peer);
            if CLAIMED.contains(&bulk) && self.share.is_ample() && is_reply() {
                self.claim(bulk);
            }
        }
    }

    /// The next reply is likely to resemble the last, and the reader's cache holds the lines that it
    /// will fill. Taking them while it is the peer's turn keeps that wait out of the reply's latency.
    #[inline(never)]
    fn claim(&mut self, len: usize) {
        self.claimed = true;
        if self.has_room(len) {
            prefetch::claim(self.memory.bulk(self.place(len)).take(len));
        }
    }

    /// A frame has come. If this end has sent since the last one, the two are taking turns, so it starts to
    /// take the lines of its next slots from the reader, while the caller is still working out the reply.
    #[inline(always)]
    pub(crate) fn expect_reply(&mut self) {
        if self.replied != self.next.slot {
            let slots =
                self.next.slot.wrapping_sub(std::mem::replace(&mut self.replied, self.next.slot));
            // The reply is likely to resemble the last, and waiting for its later lines would lose it the first.
            claim_slots(self.memory, self.next.slot, slots.min(following(0, INLINE)));
        }
    }

    /// Asks to be woken when the reader frees room. `false` if the refused payload fits already.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        self.memory.shared().writer_blocked.0.store(1, Relaxed);
        fence(SeqCst);
        Ok(!self.make_room(self.refused)?)
    }

    pub(crate) fn disarm(&mut self) {
        let blocked = &self.memory.shared().writer_blocked.0;
        if blocked.load(Relaxed) != 0 {
            blocked.store(0, Relaxed);
        }
    }

    /// Forgets the room that it knows of, so that [`Writer::send_short`] sends no more until it looks again.
    pub(crate) fn stop(&mut self) {
        self.limit = self.next;
    }

    /// Whether the reader has handed back every slot, and every bulk byte.
    pub(crate) fn drained(&self) -> (bool, bool) {
        let freed = self.freed();
        (freed.slot == self.next.slot, freed.byte == self.next.byte)
    }

    /// Notes that the bulk bytes' pages have been given back, and perhaps those of the `slots`.
    pub(crate) fn note_discarded(&mut self, slots: bool) {
        self.share.return_bulk();
        if slots {
            self.share.return_slots();
            self.stop();
        }
    }

    /// Where a bulk payload would start. None straddles the end of the bulk bytes.
    #[inline]
    fn place(&self, len: usize) -> u32 {
        let (start, offset) = (self.next.byte, self.next.byte % BULK_BYTES);
        // Without the gap, reading the last payload would take back the lines claimed for this one.
        let gap = if self.claimed { start.wrapping_neg() % PREFETCH_REACH } else { 0 };
        let end = offset + gap + len as u32;
        // At the beginning it would not fit before the last payload.
        let must_go_on = offset == 0 || (self.last as usize) < len;
        let fits = (must_go_on || self.share.covers(offset, end)) && end <= BULK_BYTES;
        start.wrapping_add(if fits { gap } else { BULK_BYTES - offset })
    }

    /// How many slots are known to be free.
    #[inline(always)]
    fn free_slots(&self) -> u32 {
        self.limit.slot.wrapping_sub(self.next.slot)
    }

    #[inline(always)]
    fn has_slots(&self) -> bool {
        self.free_slots() >= LONGEST_STEP
    }

    /// Whether a payload can follow its mark.
    #[inline(always)]
    fn fits_inline(&self, len: usize) -> bool {
        if len <= SHORT {
            self.has_slots()
        } else {
            len <= INLINE && self.free_slots() >= SPARE_SLOTS
        }
    }

    #[inline]
    fn has_room(&self, len: usize) -> bool {
        let taken = |byte: u32| byte.wrapping_sub(self.next.byte);
        self.fits_inline(len)
            || (self.has_slots() && taken(after(self.place(len), len)) <= taken(self.limit.byte))
    }

    fn freed(&self) -> Position {
        Position::from_bits(self.memory.shared().freed.0.load(Acquire))
    }

    /// Returns the first slot that is not free.
    fn refresh(&mut self) -> Result<u32> {
        let Position { slot, byte } = self.freed();
        if self.next.slot.wrapping_sub(slot) > SLOTS
            || self.next.byte.wrapping_sub(byte) > BULK_BYTES
        {
            return Err(error!(Protocol, "the peer's position in shared memory is corrupt"));
        }
        let free_to = slot.wrapping_add(SLOTS);
        let mut slots = free_to.wrapping_sub(self.next.slot);
        if !self.share.has_slots() {
            slots = slots.min(FIRST_SLOTS.saturating_sub(self.next.slot % SLOTS));
        }
        self.limit = Position {
            slot: self.next.slot.wrapping_add(slots),
            byte: byte.wrapping_add(BULK_BYTES),
        };
        Ok(free_to)
    }
}

#[inline(always)]
fn claim_slots(memory: Memory, first: u32, count: u32) {
    prefetch::claim(Span::new(memory.slot(first), count as usize * size_of::<Slot>()));
}

/// Makes slot `number` ready, after which the reader will look at `next`.
#[inline(always)]
fn mark(memory: Memory, number: u32, next: u32, header: Header, contents: u32) {
    // A slot that is not free starts a frame of the last lap, so only a free one can look ready.
    let mark = &memory.slot(next).mark;
    if mark.load(Relaxed) ^ stamp(next) < STAMPED {
        mark.store(0, Relaxed);
    }
    let slot = memory.slot(number);
    slot.code.store(header.code, Relaxed);
    slot.word.store(header.word, Relaxed);
    slot.mark.store(stamp(number) | contents, Release);
}

/// Also wakes a reader that fell asleep while the last frame was being written.
#[inline(always)]
fn wake_reader_surely(memory: Memory, peer: &impl Wake) {
    fence(SeqCst);
    wake_reader(memory, peer);
}

#[inline(always)]
fn wake_reader(memory: Memory, peer: &impl Wake) {
    let awake = &memory.shared().reader_awake.0;
    if awake.load(Relaxed) == 0 {
        // This may overwrite a newer request, which the wake-up below then answers too.
        awake.store(1, Relaxed);
        peer.wake();
    }
}
