//! A channel in memory that takes every liberty the contract allows, as a seed dictates.
//!
//! It has no clock, thread or descriptor: time passes as its ends are called, so the same seed and
//! the same calls give the same run. Having no descriptor, an end never agrees to sleep. A held
//! payload is read as late as possible, and a received one is overwritten as early as possible.
//!
//! ```
//! use ucr_test::memory::{Options, Wire};
//!
//! let (wire, [mut near, _far]) = Wire::new(7, Options::default());
//! assert!(near.receive()?.is_none());
//! wire.cut();
//! assert_eq!(near.receive().unwrap_err().kind(), ucs::ErrorKind::PeerLost);
//! # Ok::<(), ucs::Error>(())
//! ```

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ucs::{MemoryKind, Result, Span, error};
use uct::{Attributes, Capabilities, Channel, Cost, Frame, Header, Reach, Sent, WHOLE_FRAME};

use crate::Random;

/// The room that a frame takes besides its payload.
const OVERHEAD: usize = 64;

/// The most frames that an end holds before it is full.
const MAX_HELD: usize = 16;

/// How a [`Wire`] behaves. By default it is awkward in every way.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// With this many bytes on their way in one direction, no further frame leaves.
    pub capacity: usize,
    /// The most calls to `receive` that find nothing while a frame or piece is on its way.
    pub delay: usize,
    /// Whether frames are held, for any number of flushes.
    pub hold: bool,
    /// Whether long frames arrive in pieces, some of them in the place offered.
    pub pieces: bool,
    /// The longest frame: at least [`WHOLE_FRAME`].
    pub max_frame: usize,
}

impl Options {
    /// A roomy wire on which each frame leaves and arrives at once, and whole.
    pub const CALM: Self =
        Self { capacity: 1 << 20, delay: 0, hold: false, pieces: false, max_frame: 128 * 1024 };
}

impl Default for Options {
    fn default() -> Self {
        Self { capacity: 48 * 1024, delay: 3, hold: true, pieces: true, ..Self::CALM }
    }
}

/// The link between two ends.
#[derive(Clone)]
pub struct Wire {
    options: Options,
    link: Arc<Mutex<Link>>,
}

struct Link {
    /// What is on its way to each end.
    lanes: [Lane; 2],
    broken: bool,
    random: Random,
}

#[derive(Default)]
struct Lane {
    pieces: VecDeque<Piece>,
    load: usize,
}

struct Piece {
    header: Header,
    bytes: Vec<u8>,
    more: usize,
    delay: usize,
}

impl Wire {
    /// A wire and its two ends.
    pub fn new(seed: u64, options: Options) -> (Self, [Box<dyn Channel>; 2]) {
        assert!(options.max_frame >= WHOLE_FRAME && options.capacity > 0, "{options:?}");
        let mut random = Random::new(seed);
        let link =
            Link { lanes: Default::default(), broken: false, random: Random::new(random.word()) };
        let wire = Self { options, link: Arc::new(Mutex::new(link)) };
        let ends = [0, 1].map(|side| -> Box<dyn Channel> {
            Box::new(End {
                wire: wire.clone(),
                side,
                random: Random::new(random.word()),
                held: VecDeque::new(),
                left: 0,
                reserved: Vec::new(),
                lent: Vec::new(),
                place: Span::EMPTY,
            })
        });
        (wire, ends)
    }

    /// The description of its channel.
    pub fn attributes(&self) -> Attributes {
        Attributes {
            name: "memory",
            aliases: &[],
            capabilities: Capabilities::CHANNEL,
            reach: Reach::Network,
            memory: &[MemoryKind::Host],
            cost: Cost { latency: 1000.0, overhead: 100.0, bandwidth: 5.0 },
            max_frame: self.options.max_frame,
            fragment: self.options.max_frame / 2,
        }
    }

    /// Kills the link. Of what is on its way only a first part arrives, which may end within a
    /// frame; then both ends find their peer lost.
    pub fn cut(&self) {
        let Link { lanes, broken, random } = &mut *self.link();
        *broken = true;
        for lane in lanes {
            lane.pieces.truncate(random.up_to(lane.pieces.len()));
        }
    }

    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct End {
    wire: Wire,
    side: usize,
    random: Random,
    /// Each held frame's header, copied bytes and borrowed payload.
    held: VecDeque<(Header, Vec<u8>, Span)>,
    /// How many held frames have left.
    left: u64,
    reserved: Vec<u8>,
    lent: Vec<u8>,
    place: Span,
}

impl End {
    fn can_leave(&self) -> bool {
        let link = self.wire.link();
        link.broken || link.lanes[1 - self.side].load < self.wire.options.capacity
    }

    fn is_full(&self) -> bool {
        match self.wire.options.hold {
            true => self.held.len() >= MAX_HELD && !self.wire.link().broken,
            false => !self.can_leave(),
        }
    }

    /// # Safety
    /// `payload` is readable until the frame has left.
    unsafe fn accept(&mut self, header: Header, copied: Vec<u8>, payload: Span) -> Sent {
        let len = copied.len() + payload.len;
        assert!(len <= self.wire.options.max_frame, "a frame of {len} bytes is too long");
        if self.wire.link().broken {
            self.flush();
            return Sent::Left;
        }
        let lingers = self.wire.options.hold && self.random.once_in(2);
        if lingers || !self.held.is_empty() || !self.can_leave() {
            self.held.push_back((header, copied, payload));
            return Sent::Held(self.left + self.held.len() as u64);
        }
        // SAFETY: passed on to the caller.
        unsafe { self.transmit(header, copied, payload) };
        Sent::Left
    }

    /// # Safety
    /// `payload` is readable.
    unsafe fn transmit(&mut self, header: Header, mut bytes: Vec<u8>, payload: Span) {
        let (options, mut link) = (self.wire.options, self.wire.link());
        if link.broken {
            return;
        }
        let mut least = bytes.len().clamp(1, WHOLE_FRAME);
        // SAFETY: passed on to the caller.
        unsafe { payload.append_to(&mut bytes) };
        let (lane, mut rest) = (&mut link.lanes[1 - self.side], &bytes[..]);
        loop {
            let len = match self.random.up_to(3) {
                _ if !options.pieces => rest.len(),
                0 => least,
                _ => least + self.random.up_to(rest.len()),
            };
            let piece;
            (piece, rest) = rest.split_at(len.min(rest.len()));
            let delay = self.random.up_to(options.delay) * self.random.up_to(1);
            lane.pieces.push_back(Piece { header, bytes: piece.to_vec(), more: rest.len(), delay });
            lane.load += OVERHEAD + piece.len();
            least = 1;
            if rest.is_empty() {
                return;
            }
        }
    }

    fn end_loan(&mut self) {
        self.lent.fill(0xdd);
    }
}

impl Channel for End {
    unsafe fn send(&mut self, header: Header, prefix: &[u8], payload: Span) -> Sent {
        assert!(prefix.len() <= WHOLE_FRAME, "a prefix of {} bytes is too long", prefix.len());
        if self.is_full() {
            return Sent::Full;
        }
        // SAFETY: passed on to the caller.
        unsafe { self.accept(header, prefix.to_vec(), payload) }
    }

    fn reserve(&mut self, len: usize) -> Option<Span> {
        assert!(len <= self.wire.attributes().fragment, "{len} bytes are more than a fragment");
        self.reserved = vec![0xcc; len];
        (!self.is_full()).then(|| self.reserved.as_mut_slice().into())
    }

    unsafe fn commit(&mut self, header: Header, len: usize) -> Sent {
        let bytes = self.reserved[..len].to_vec();
        // SAFETY: there is no payload to read.
        unsafe { self.accept(header, bytes, Span::EMPTY) }
    }

    fn reclaim(&mut self) -> bool {
        for (_, copied, payload) in &mut self.held {
            // SAFETY: the frame has not left, so its sender still vouches for the payload.
            unsafe { std::mem::replace(payload, Span::EMPTY).append_to(copied) };
        }
        true
    }

    fn flush(&mut self) -> u64 {
        let broken = self.wire.link().broken;
        while !self.held.is_empty() && self.can_leave() && (broken || !self.random.once_in(4)) {
            let (header, copied, payload) = self.held.pop_front().expect("a frame is held");
            // SAFETY: the frame has not left, so its sender still vouches for the payload.
            unsafe { self.transmit(header, copied, payload) };
            self.left += 1;
        }
        self.left
    }

    fn receive(&mut self) -> Result<Option<Frame>> {
        self.end_loan();
        let Link { lanes, broken, .. } = &mut *self.wire.link();
        let lane = &mut lanes[self.side];
        let Some(mut piece) = lane.pieces.pop_front() else {
            return if *broken { Err(error!(PeerLost, "the wire has ended")) } else { Ok(None) };
        };
        if piece.delay > 0 {
            piece.delay -= 1;
            lane.pieces.push_front(piece);
            return Ok(None);
        }
        lane.load -= OVERHEAD + piece.bytes.len();
        self.lent = piece.bytes;
        let mut payload = Span::from(&self.lent[..]);
        if self.place.len >= payload.len.max(1) && !self.random.once_in(3) {
            // SAFETY: the caller of `land` vouches for the place until these bytes are received.
            payload = self.place.take(unsafe { payload.copy_to(self.place) });
        }
        self.place = self.place.skip(payload.len);
        Ok(Some(Frame { header: piece.header, payload, more: piece.more }))
    }

    unsafe fn land(&mut self, place: Span) {
        self.place = place;
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, _blocked: bool) -> bool {
        self.end_loan();
        false
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.wire.link().broken = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every answer that the two ends give to a fixed series of calls, with a cut near its end.
    fn transcript(seed: u64) -> String {
        let (wire, [mut near, mut far]) = Wire::new(seed, Options::default());
        static PAYLOAD: [u8; 40_000] = [1; 40_000];
        let steps = (0..1000).map(|step| {
            if step == 150 {
                wire.cut();
            }
            // SAFETY: the payload is static.
            let sent = unsafe { near.send(Header::default(), &[], PAYLOAD[..].into()) };
            let sizes = |frame: Frame| (frame.payload.len, frame.more);
            format!("{sent:?} {} {:?}\n", near.flush(), far.receive().map(|got| got.map(sizes)))
        });
        steps.collect()
    }

    #[test]
    fn a_seed_decides_the_run() {
        assert_eq!(transcript(1), transcript(1));
        assert_ne!(transcript(1), transcript(2));
    }

    #[test]
    fn the_default_wire_is_awkward_in_every_way() {
        let transcript = transcript(1);
        for sign in ["Left", "Held", "Full", "Ok(None)", "(1, 39999)", "PeerLost"] {
            assert!(transcript.contains(sign), "{sign} is missing from\n{transcript}");
        }
    }
}
