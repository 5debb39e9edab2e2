//! Ordered, reliable packets over datagrams that may be lost, repeated or reordered. It does no I/O, and is handed the time.
//!
//! A packet is cut into numbered segments of one datagram each. Every datagram says which of the other direction's
//! have come. A segment is sent again once three later ones have passed it, or after a silence that doubles each
//! time. The congestion window grows with acknowledgements, halves at a loss and is one segment after a silence.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How far a sender may be ahead of the first segment that is missing, and its first congestion window.
const SPAN: usize = u64::BITS as usize;
const FIRST_WINDOW: usize = 16;
/// A segment counts as lost once one that was sent this many datagrams after it has come.
const PASSED: u64 = 3;
const FIRST_WAIT: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// With this many packets not taken, segments are ignored. The layer above allows a peer far fewer.
const MOST_READY: usize = 1024;

/// What follows a [`SegmentHeader`]: nothing, a segment that more of its packet follow, or its last.
const BARE: u8 = 0;
const MORE: u8 = 1;
const LAST: u8 = 2;

/// The front of a datagram.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct SegmentHeader {
    /// The low bits of the segment's number, and of the first that its sender lacks.
    number: u32,
    missing: u32,
    /// A bit for each segment from that one on, set if it has come.
    arrived: u64,
    kind: u8,
}

/// The number nearest to `near` that has these low bits.
#[inline]
pub fn widen(low: u32, near: u64) -> u64 {
    near.wrapping_add_signed((low.wrapping_sub(near as u32) as i32).into())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    Waiting,
    /// With how many datagrams went before it.
    InFlight(u64),
    Arrived,
}

struct Segment {
    packet: Arc<Vec<u8>>,
    range: Range<usize>,
    delivery: Delivery,
    sends: u32,
}

impl Segment {
    fn is_last(&self) -> bool {
        self.range.end == self.packet.len()
    }
}

/// A datagram that is to be sent.
pub struct Datagram<'a> {
    pub label: SegmentHeader,
    pub bytes: &'a [u8],
    pub is_repeat: bool,
}

/// How many segments may be in flight.
struct Congestion {
    window: usize,
    /// Below this the window grows by one for each segment that arrives, and from it on by one for each window.
    threshold: usize,
    arrivals: usize,
    /// The datagrams up to this count were sent before the window last shrank.
    shrunk_at: u64,
}

impl Congestion {
    fn on_arrival(&mut self) {
        self.arrivals += 1;
        if self.window < self.threshold || self.arrivals >= self.window {
            (self.window, self.arrivals) = ((self.window + 1).min(SPAN), 0);
        }
    }

    /// The datagram with this `stamp` is lost, of so many `sent`.
    fn on_loss(&mut self, stamp: u64, sent: u64) {
        if stamp >= self.shrunk_at {
            self.threshold = (self.window / 2).max(2);
            (self.window, self.shrunk_at) = (self.threshold, sent);
        }
    }
}

/// One end of an exchange with one peer.
pub struct Exchange {
    /// Those from the first that the peer lacks, which has the number `first`.
    segments: VecDeque<Segment>,
    first: u64,
    /// How many datagrams have carried a segment.
    sent: u64,
    congestion: Congestion,
    /// It is there while any segment is.
    deadline: Option<Instant>,
    wait: Duration,
    silence: Duration,

    missing: u64,
    /// The segments beyond that one, each with whether it ends a packet.
    early: BTreeMap<u64, (Vec<u8>, bool)>,
    arriving: Vec<u8>,
    ready: VecDeque<Vec<u8>>,
    longest: usize,
    owes_answer: bool,
}

impl Exchange {
    /// One that takes packets of up to `longest` bytes.
    pub fn new(longest: usize) -> Self {
        Self {
            segments: VecDeque::new(),
            first: 0,
            sent: 0,
            congestion: Congestion {
                window: FIRST_WINDOW,
                threshold: SPAN,
                arrivals: 0,
                shrunk_at: 0,
            },
            deadline: None,
            wait: FIRST_WAIT,
            silence: Duration::ZERO,
            missing: 0,
            early: BTreeMap::new(),
            arriving: Vec::new(),
            ready: VecDeque::new(),
            longest,
            owes_answer: false,
        }
    }

    /// Queues a packet that is not empty, in segments of up to `room` bytes.
    pub fn send(&mut self, packet: Vec<u8>, room: usize, now: Instant) {
        let (len, packet) = (packet.len(), Arc::new(packet));
        self.segments.extend((0..len).step_by(room).map(|start| Segment {
            packet: packet.clone(),
            range: start..len.min(start + room),
            delivery: Delivery::Waiting,
            sends: 0,
        }));
        self.deadline.get_or_insert(now + self.wait);
    }

    /// The next datagram, if one is due and the window allows.
    pub fn next_datagram(&mut self) -> Option<Datagram<'_>> {
        let near = || self.segments.iter().take(SPAN);
        let in_flight = near().filter(|it| matches!(it.delivery, Delivery::InFlight(_))).count();
        let next = near().position(|it| it.delivery == Delivery::Waiting);
        let next = next.filter(|_| in_flight < self.congestion.window);
        if !std::mem::take(&mut self.owes_answer) && next.is_none() {
            return None;
        }
        let arrived = self.early.keys().map(|number| 1 << (number - self.missing)).sum();
        let label = SegmentHeader { number: 0, missing: self.missing as u32, arrived, kind: BARE };
        let Some(place) = next else {
            return Some(Datagram { label, bytes: &[], is_repeat: false });
        };
        let segment = &mut self.segments[place];
        (segment.delivery, segment.sends) =
            (Delivery::InFlight(self.sent), segment.sends.saturating_add(1));
        self.sent += 1;
        let kind = if segment.is_last() { LAST } else { MORE };
        Some(Datagram {
            label: SegmentHeader { number: (self.first + place as u64) as u32, kind, ..label },
            bytes: &segment.packet[segment.range.clone()],
            is_repeat: segment.sends > 1,
        })
    }

    pub fn on_datagram(&mut self, label: SegmentHeader, bytes: &[u8], now: Instant) -> Result<()> {
        self.on_answer(label, now);
        if label.kind == BARE || self.ready.len() >= MOST_READY {
            return Ok(());
        }
        self.owes_answer = true;
        let number = widen(label.number, self.missing);
        if number.wrapping_sub(self.missing) < SPAN as u64 {
            self.early.entry(number).or_insert_with(|| (bytes.to_vec(), label.kind == LAST));
        }
        while let Some((bytes, is_last)) = self.early.remove(&self.missing) {
            self.missing += 1;
            match self.arriving.len() {
                len if len + bytes.len() > self.longest => {
                    return Err(error!(Protocol, "the peer sent a packet that is too long"));
                }
                0 => self.arriving = bytes,
                _ => self.arriving.extend(bytes),
            }
            self.ready.extend(is_last.then(|| std::mem::take(&mut self.arriving)));
        }
        Ok(())
    }

    fn on_answer(&mut self, SegmentHeader { missing, arrived, .. }: SegmentHeader, now: Instant) {
        // An answer that a later one has overtaken, or one to what was never sent, says nothing.
        let count = widen(missing, self.first).wrapping_sub(self.first) as usize;
        if count > 0 && self.segments.get(count - 1).is_none_or(|it| it.sends == 0) {
            return;
        }
        let (mut has_news, mut latest) = (false, 0);
        for (place, segment) in self.segments.iter_mut().take(SPAN).enumerate() {
            let has_come = place.checked_sub(count).is_none_or(|bit| arrived >> bit & 1 != 0);
            if has_come && segment.sends > 0 && segment.delivery != Delivery::Arrived {
                // Of several sends, it is not known which has come.
                if let (Delivery::InFlight(stamp), 1) = (segment.delivery, segment.sends) {
                    latest = latest.max(stamp);
                }
                (segment.delivery, has_news) = (Delivery::Arrived, true);
                self.congestion.on_arrival();
            }
        }
        self.segments.drain(..count);
        self.first += count as u64;
        self.give_up(|stamp| stamp + PASSED <= latest);
        if has_news || count > 0 {
            (self.wait, self.silence) = (FIRST_WAIT, Duration::ZERO);
            self.deadline = (!self.segments.is_empty()).then(|| now + self.wait);
        }
    }

    /// Has the segments in flight sent again whose stamps say that they are lost.
    fn give_up(&mut self, is_lost: impl Fn(u64) -> bool) {
        for segment in self.segments.iter_mut().take(SPAN) {
            if let Delivery::InFlight(stamp) = segment.delivery
                && is_lost(stamp)
            {
                segment.delivery = Delivery::Waiting;
                self.congestion.on_loss(stamp, self.sent);
            }
        }
    }

    /// When [`Exchange::on_time`] is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn on_time(&mut self, now: Instant) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.give_up(|_| true);
            self.congestion.window = 1;
            self.silence += self.wait;
            self.wait = (2 * self.wait).min(LONGEST_WAIT);
            self.deadline = Some(now + self.wait);
        }
    }

    /// How long it has waited in vain for an answer. Time in which this end was stopped does not count.
    pub fn silence(&self) -> Duration {
        self.silence
    }

    /// Whether the peer has acknowledged the first segment.
    pub fn is_answered(&self) -> bool {
        self.first > 0
    }

    pub fn has_packets(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The packets that have come, in order.
    pub fn take_packets(&mut self) -> VecDeque<Vec<u8>> {
        std::mem::take(&mut self.ready)
    }

    /// Copies of the packets that may not have arrived.
    pub fn unconfirmed(&self) -> impl Iterator<Item = Vec<u8>> {
        self.segments.iter().filter(|it| it.is_last()).map(|it| it.packet.to_vec())
    }
}

#[cfg(test)]
mod simulation;
