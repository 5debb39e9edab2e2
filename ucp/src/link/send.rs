//! Frames on their way out. Control frames go first, and need no credit and no place in the order of messages.

use std::os::fd::BorrowedFd;

use ucs::slab::Key;
use ucs::{Error, ErrorKind, Result};
use uct::{Contention, Header, Sent, WHOLE_FRAME};
use zerocopy::IntoBytes;

use super::{Asked, Link, PendingWork, cost};
use crate::data::{Buffer, Run};
use crate::reactor::Reactor;
use crate::request::{Flags, Requests};
use crate::select::INLINE;
use crate::wire::{self, Class, Kind, OfferFields, header};

impl Link {
    /// Sends a frame, unless the channel is full. If it is held, its transfer must be marked as lent.
    #[inline(always)]
    pub fn send(&mut self, header: Header, prefix: &[u8], run: Run) -> Sent {
        let (sent, may_flush_late) = self.channel.send(header, prefix, run);
        if sent != Sent::Left || !may_flush_late {
            std::hint::cold_path();
            _ = self.note(sent);
        }
        sent
    }

    #[inline(always)]
    fn note(&mut self, sent: Sent) -> Sent {
        self.pending |= PendingWork::PUMP;
        match sent {
            Sent::Left => {}
            Sent::Held(number) => self.held = number,
            Sent::Full => self.is_full = true,
        }
        sent
    }

    /// As [`Buffer::send_gathered`].
    pub fn send_gathered(
        &mut self,
        header: Header,
        buffer: &mut Buffer,
        extent: (usize, usize, usize),
    ) -> Result<(Sent, usize)> {
        let (sent, len) = buffer.send_gathered(extent, &mut *self.channel, header)?;
        Ok((self.note(sent), len))
    }

    /// Sends a frame of bytes that are copied at once, unless it would have to wait.
    pub fn send_copy(&mut self, header: Header, bytes: &[u8]) -> bool {
        self.touch();
        self.wait.note(Asked::by(header.code as u8));
        self.control.is_empty() && {
            let sent = self.channel.send_copy(header, bytes);
            self.note(sent) != Sent::Full
        }
    }

    /// Sends a control frame, now or when there is room.
    pub fn control(&mut self, header: Header, bytes: &[u8]) {
        if !self.send_copy(header, bytes) {
            self.control.push_back((header, bytes.to_vec()));
        }
    }

    /// Passes a descriptor, which the next frame announces.
    pub fn send_descriptor(&mut self, descriptor: BorrowedFd) -> Result<()> {
        self.channel.send_descriptor(descriptor)
    }

    /// Tells the peer how its transfer `remote` ended.
    pub fn send_end(&mut self, remote: u64, failure: Option<&Error>) {
        self.offers.take(remote, None);
        let message = failure.map(wire::encode_error).unwrap_or_default();
        let detail = failure.map_or(0, |error| error.kind() as u8);
        let code = failure.filter(|it| it.kind() == ErrorKind::Rejected).and_then(Error::number);
        let prefix = code.as_ref().map_or(&[][..], IntoBytes::as_bytes);
        self.control(header(Kind::End, detail, prefix.len(), remote), &[prefix, &message].concat());
    }

    #[inline(always)]
    fn fits(&self, prefix: &[u8], len: usize, below: usize) -> bool {
        len < below && (prefix.is_empty() || prefix.len() + len <= self.paths.channel.max_frame)
    }

    /// Whether a message of `len` bytes is short enough to go with its envelope.
    pub fn is_eager(&self, prefix: &[u8], len: usize) -> bool {
        self.is_usually_eager(prefix, len)
            && (len < self.paths.crowded_below || self.may_send_long_frames())
    }

    /// Long messages are eager only while neither end has them for many peers. The first asks the channel. Those
    /// that follow go at once, like short ones, and the channel is asked again after each burst.
    fn may_send_long_frames(&self) -> bool {
        let may = self.channel.note_long_message() != Contention::ManyPeers;
        self.eager_below.set(if may { self.paths.eager_below } else { self.paths.crowded_below });
        may
    }

    /// What stands against copying a message of `len` bytes through the channel. It is counted as about to pass.
    pub fn contention(&self, len: usize) -> Contention {
        if len > INLINE { self.channel.note_long_message() } else { Contention::None }
    }

    /// Whether it would be eager between two workers with few other peers.
    pub fn is_usually_eager(&self, prefix: &[u8], len: usize) -> bool {
        self.fits(prefix, len, self.paths.eager_below)
    }

    /// How many of `len` bytes of a stream can go as one frame, with the credit that there is.
    pub fn eager_part(&self, len: usize) -> usize {
        let is_long = len >= self.paths.crowded_below && self.may_send_long_frames();
        let below = if is_long { self.paths.eager_below } else { self.paths.crowded_below };
        let credit = self.flow.allowance().credit().saturating_sub(cost(Class::Stream, 0));
        len.min(below.saturating_sub(1)).min(credit)
    }

    /// Whether it is eager, has its credit, and would overtake nothing.
    #[inline(always)]
    pub fn is_open_for(&self, class: Class, prefix: &[u8], len: usize) -> bool {
        self.fits(prefix, len, self.open_below)
            && self.flow.allowance().covers(cost(class, prefix.len() + len))
    }

    /// As [`Link::is_open_for`], on a link to its own worker, which is never open because its messages are read at once.
    pub fn is_ready_for_own(&self, class: Class, prefix: &[u8], len: usize) -> bool {
        self.is_myself()
            && self.control.is_empty()
            && self.is_eager(prefix, len)
            && self.flow.allowance().covers(cost(class, prefix.len() + len))
    }

    /// Sends a message that is eager and has its credit, unless the channel is full.
    #[inline(always)]
    pub fn send_eager(&mut self, class: Class, word: u64, prefix: &[u8], run: Run) -> Sent {
        let sent = self.send(header(Kind::Eager, class as u8, prefix.len(), word), prefix, run);
        if sent != Sent::Full {
            self.flow.spend(cost(class, prefix.len() + run.len()));
            self.tally.eager(run.len());
            if class == Class::Tag {
                self.tally.note_tag(word);
            }
        }
        sent
    }

    /// Takes the credit for `len` bytes to go within the offer of a tagged message, if they may.
    pub fn enclose(&mut self, len: usize) -> bool {
        let cost = cost(Class::Tag, len);
        let may = (1..=WHOLE_FRAME - size_of::<OfferFields>()).contains(&len)
            && self.is_eager(&[], len)
            && self.flow.allowance().covers(cost);
        if may {
            self.flow.spend(cost);
            self.tally.eager(len);
        }
        may
    }

    pub fn has_control_frames(&self) -> bool {
        !self.control.is_empty()
    }

    pub fn holds_frames(&self) -> bool {
        self.left < self.held
    }

    /// The numbers of the last frame that the channel held, and of the last that has left.
    pub fn frames(&self) -> (u64, u64) {
        (self.held, self.left)
    }

    /// Whether nothing waits for the channel.
    pub fn is_drained(&self) -> bool {
        self.control.is_empty() && !self.holds_frames()
    }

    /// Ends the transfer `id` once the frames so far have left.
    pub fn await_leaving(&mut self, requests: &mut Requests, id: Key) {
        requests.await_leaving(id);
        self.leaving.push_back((self.held, id));
    }

    /// How many transfers wait for that.
    pub fn leaving(&self) -> usize {
        self.leaving.len()
    }

    /// Returns credit to the peer, if a batch of it is due.
    #[inline]
    pub(super) fn repay(&mut self) {
        #[cold]
        fn repay_now(link: &mut Link) {
            let (frame, may_wait) = link.flow.repay();
            if !(may_wait && link.control.is_empty() && link.channel.defer(frame)) {
                link.control(frame, &[]);
            }
        }
        if self.flow.window().is_due() {
            repay_now(self);
        }
    }

    /// Begins a pump with the control frames, and returns whether any went.
    pub fn begin_pump(&mut self) -> Result<bool> {
        self.broken.take().map_or(Ok(()), Err)?;
        self.repay();
        self.is_full = false;
        let mut worked = false;
        while let Some((header, bytes)) = self.control.front() {
            let sent = self.channel.send_copy(*header, bytes);
            if self.note(sent) == Sent::Full {
                break;
            }
            (_, worked) = (self.control.pop_front(), true);
        }
        self.pending.remove(PendingWork::PUMP);
        Ok(worked)
    }

    /// Has the channel let go of the buffers that it may still read, and returns whether it can.
    pub fn reclaim(&mut self) -> bool {
        self.channel.reclaim()
    }

    /// Has the channel let go of the place where it was to put the rest of a frame.
    pub fn stop_landing(&mut self) {
        Run::EMPTY.land(&mut *self.channel);
    }

    /// Ends a burst of sends.
    pub fn flush(&mut self) {
        self.left = self.left.max(self.channel.flush());
    }

    /// Leaves the flush of what has been sent to the next turn, or if it may wait, to a lull.
    #[inline(always)]
    pub fn leave_flush(&self, reactor: &mut Reactor) {
        reactor.note_send();
        if self.has_work() {
            std::hint::cold_path();
            reactor.polled().activate(self.connection());
        }
    }

    /// Flushes a burst that was left for a lull.
    pub fn flush_late(&mut self) {
        if self.channel.may_flush_late() {
            self.flush();
        }
    }

    /// Ends a pump, and returns whether that ended a transfer. It needs another if there is `more` to send.
    pub fn end_pump(&mut self, (has_sent, more): (bool, bool), requests: &mut Requests) -> bool {
        let left = self.left;
        self.flush();
        self.is_stalled &= !has_sent && self.left == left;
        if self.eager_below.get() > self.paths.crowded_below {
            self.may_send_long_frames();
        }
        self.is_full |= self.holds_frames();
        if more || self.is_full {
            self.pending |= PendingWork::PUMP;
        }
        let before = self.leaving.len();
        while let Some((_, id)) = self.leaving.pop_front_if(|(number, _)| *number <= self.left) {
            requests[id].unmark(Flags::LENT);
            requests.end(id, Ok(()));
        }
        self.leaving.len() < before
    }
}
