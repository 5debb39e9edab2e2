//! The end of a ring that sends. It loads the reader's position only when it runs out of room.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ucs::{Result, Span, error};
use uct::Header;

use super::width::Width;
use super::{BULK_BYTES, IN_BULK, INLINE, LONGEST_STEP, MAX_FRAME, PREFETCH_REACH, SLOTS, STAMPED};
use super::{Memory, Position, Wake, after, fence, following, stamp};
use crate::copy;

/// The fewest bulk bytes that are worth claiming ahead of their use.
const MIN_CLAIM: usize = 512;
/// The most bulk bytes that are claimed ahead of their use.
const MAX_CLAIM: usize = MAX_FRAME / 2;

pub(crate) struct Writer {
    memory: Memory,
    next: Position,
    /// The first position that was not free when the reader was last heard from.
    limit: Position,
    /// The value of `next` at the last fence.
    flushed: Position,
    /// Where the reserved room starts, if it is in the bulk bytes.
    reserved: Option<u32>,
    /// Whether cache lines have been claimed for the next bulk payload.
    claimed: bool,
    /// The length of the last payload that found no room.
    refused: usize,
    width: Width,
}

impl Writer {
    pub(crate) fn new(memory: Memory) -> Self {
        let limit = Position { slot: SLOTS, byte: BULK_BYTES };
        let next = Position::default();
        Self {
            memory,
            next,
            limit,
            flushed: next,
            reserved: None,
            claimed: false,
            refused: 0,
            width: Width::default(),
        }
    }

    /// A number that changes with each frame sent.
    pub(crate) fn sent(&self) -> u32 {
        self.next.slot
    }

    /// Sends a frame if it fits in slots that are known to be free, and returns whether it did.
    ///
    /// # Safety
    /// `payload` is readable.
    #[inline(always)]
    pub(crate) unsafe fn send_short(
        &mut self,
        header: Header,
        prefix: &[u8],
        payload: Span,
        peer: &impl Wake,
    ) -> bool {
        let len = prefix.len() + payload.len;
        if len > INLINE || !self.has_slots() {
            return false;
        }
        let body = self.memory.body(self.next.slot);
        // SAFETY: the slot is free and has room for both parts.
        unsafe {
            copy::short(payload, body.add(prefix.len()));
            if !prefix.is_empty() {
                copy::short(prefix.into(), body);
            }
        }
        self.publish(header, len as u32, peer);
        true
    }

    /// Room for a payload of `len` bytes, or `None` if the ring is full.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> Result<Option<Span>> {
        assert!(len <= MAX_FRAME, "a frame of {len} bytes is longer than the channel's limit");
        if !self.has_room(len) {
            self.refresh()?;
            if !self.has_room(len) {
                self.refused = len;
                return Ok(None);
            }
        }
        self.reserved = (len > INLINE).then(|| self.place(len));
        Ok(Some(match self.reserved {
            Some(start) => self.memory.bulk(start).take(len),
            None => Span::new(self.memory.body(self.next.slot), len),
        }))
    }

    /// Sends the first `len` bytes of the room that the previous call reserved.
    #[inline]
    pub(crate) fn commit(&mut self, header: Header, len: usize, peer: &impl Wake) {
        let Some(start) = self.reserved else { return self.publish(header, len as u32, peer) };
        // SAFETY: the slot is free, and its body is aligned.
        unsafe { self.memory.body(self.next.slot).cast::<u32>().write(start) };
        self.next.byte = after(start, len);
        self.claimed = false;
        self.width.note(len);
        self.publish(header, IN_BULK | len as u32, peer);
    }

    #[inline(always)]
    fn publish(&mut self, header: Header, contents: u32, peer: &impl Wake) {
        let (memory, number) = (self.memory, self.next.slot);
        self.next.slot = following(number, if contents < IN_BULK { contents as usize } else { 0 });
        // A slot that is not free starts a frame of the last lap, so only a free one can look ready.
        let next = &memory.slot(self.next.slot).mark;
        if next.load(Relaxed) ^ stamp(self.next.slot) < STAMPED {
            next.store(0, Relaxed);
        }
        let slot = memory.slot(number);
        slot.code.store(header.code, Relaxed);
        slot.word.store(header.word, Relaxed);
        slot.mark.store(stamp(number) | contents, Release);
        wake_reader(memory, peer);
    }

    /// Makes sure that a reader who went to sleep during the last burst is woken. If the burst was
    /// long enough for it to matter, `is_reply` is asked whether the two ends are taking turns.
    #[inline]
    pub(crate) fn flush(&mut self, peer: &impl Wake, is_reply: impl FnOnce() -> bool) {
        if self.flushed.slot != self.next.slot {
            let bulk = self.next.byte.wrapping_sub(self.flushed.byte) as usize;
            self.flushed = self.next;
            fence(SeqCst);
            wake_reader(self.memory, peer);
            if bulk >= MIN_CLAIM && is_reply() {
                self.claim(bulk.min(MAX_CLAIM));
            }
        }
    }

    /// The next reply is likely to resemble the last, and the reader's cache holds the lines that it
    /// will fill. Taking them while it is the peer's turn keeps that wait out of the reply's latency.
    #[inline(never)]
    fn claim(&mut self, len: usize) {
        self.claimed = true;
        if self.has_room(len) {
            copy::claim(self.memory.bulk(self.place(len)).take(len));
        }
    }

    /// Asks to be woken when the reader frees room. `false` if the refused payload fits already.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        self.memory.shared().writer_blocked.0.store(1, Relaxed);
        fence(SeqCst);
        self.refresh()?;
        Ok(!self.has_room(self.refused))
    }

    pub(crate) fn disarm(&mut self) {
        let blocked = &self.memory.shared().writer_blocked.0;
        if blocked.load(Relaxed) != 0 {
            blocked.store(0, Relaxed);
        }
    }

    /// Forgets the room that it knows of, so that [`Writer::send_short`] sends no more.
    pub(crate) fn stop(&mut self) {
        self.limit = self.next;
    }

    /// Whether the reader has handed back every slot, and every bulk byte.
    pub(crate) fn drained(&self) -> (bool, bool) {
        let freed = self.freed();
        (freed.slot == self.next.slot, freed.byte == self.next.byte)
    }

    /// Notes that the bulk bytes' pages have been given back.
    pub(crate) fn narrow(&mut self) {
        self.width = Width::default();
    }

    /// Where a bulk payload would start. None straddles the end of the part that is in use.
    #[inline]
    fn place(&self, len: usize) -> u32 {
        let mut start = self.next.byte;
        if self.claimed {
            // Otherwise reading the last payload would take back the lines claimed for this one.
            start = start.wrapping_add(start.wrapping_neg() % PREFETCH_REACH);
        }
        let offset = start % BULK_BYTES;
        let fits = offset as usize + len <= self.width.bytes() as usize;
        start.wrapping_add(if fits { 0 } else { BULK_BYTES - offset })
    }

    #[inline(always)]
    fn has_slots(&self) -> bool {
        self.limit.slot.wrapping_sub(self.next.slot) >= LONGEST_STEP
    }

    #[inline]
    fn has_room(&self, len: usize) -> bool {
        let taken = |byte: u32| byte.wrapping_sub(self.next.byte);
        self.has_slots()
            && (len <= INLINE || taken(after(self.place(len), len)) <= taken(self.limit.byte))
    }

    fn freed(&self) -> Position {
        Position::from_bits(self.memory.shared().freed.0.load(Acquire))
    }

    fn refresh(&mut self) -> Result<()> {
        let Position { slot, byte } = self.freed();
        if self.next.slot.wrapping_sub(slot) > SLOTS
            || self.next.byte.wrapping_sub(byte) > BULK_BYTES
        {
            return Err(error!(Protocol, "the peer's position in shared memory is corrupt"));
        }
        self.limit =
            Position { slot: slot.wrapping_add(SLOTS), byte: byte.wrapping_add(BULK_BYTES) };
        Ok(())
    }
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
