//! A channel's ends, driven as a worker drives them and checked at every call.
//!
//! Memory is overwritten the moment that the contract gives it back, so a channel that uses it
//! later delivers wrong bytes.

use std::collections::VecDeque;

use ucr_test::Random;
use ucs::{Error, Result, Span};
use uct::{Capabilities, Channel, Header, Interface, Reach, Sent, WHOLE_FRAME};

use crate::eventually;
use crate::subject::Subject;
use crate::watch::Watch;

/// A whole frame.
#[derive(Clone, PartialEq)]
pub struct Message {
    pub header: Header,
    pub bytes: Vec<u8>,
}

impl Message {
    /// A message whose header and bytes follow from `number`.
    pub fn new(number: usize, len: usize) -> Self {
        let mut random = Random::new(number as u64);
        let header = Header { code: random.word() as u32, word: random.word() };
        Self { header, bytes: random.bytes(len) }
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { header, bytes } = self;
        write!(f, "{header:x?} with {} bytes: {:x?}…", bytes.len(), &bytes[..bytes.len().min(8)])
    }
}

/// How a message is handed over.
#[derive(Clone, Copy)]
pub enum Way {
    /// By `send`, with up to this many bytes as the prefix.
    Prefix(usize),
    /// By `commit`, after reserving this many bytes more than it needs.
    InPlace(usize),
}

pub struct End {
    /// Declared first, so that it is dropped before the memory that it was given.
    pub channel: Box<dyn Channel>,
    interface: Option<Box<dyn Interface>>,
    watch: Watch,
    /// The payloads of held frames, by number.
    held: VecDeque<(u64, Vec<u8>)>,
    last_held: u64,
    last_flushed: u64,
    /// The frame that is arriving in pieces, and how many of its bytes have come.
    arriving: Option<(Message, usize)>,
    /// The length of the first piece of the latest frame.
    first_piece: usize,
    /// The most bytes offered to `land` at a time; none, if it is zero.
    pub landing: usize,
    /// How many bytes of the last place offered are still to come.
    offered: usize,
    /// How many frames it has received, if it is trimmed after some of them.
    received: Option<usize>,
}

impl End {
    /// With the `interface` if the channel is its only one.
    pub fn new(
        subject: &Subject,
        channel: Box<dyn Channel>,
        interface: Option<Box<dyn Interface>>,
    ) -> Self {
        let watch = Watch::new();
        channel
            .descriptor()
            .into_iter()
            .for_each(|it| watch.add(it, subject.has(Capabilities::KERNEL)));
        interface.iter().filter_map(|it| it.descriptor()).for_each(|it| watch.add(it, false));
        let (held, arriving) = Default::default();
        Self {
            channel,
            interface,
            watch,
            held,
            last_held: 0,
            last_flushed: 0,
            arriving,
            first_piece: 0,
            landing: 0,
            offered: 0,
            received: subject.is_trimmed_midway.then_some(0),
        }
    }

    /// Sends `message` unless the channel is full.
    pub fn offer(&mut self, message: &Message, way: Way) -> Sent {
        let (mut prefix, mut payload) = (Vec::new(), Vec::new());
        let sent = match way {
            Way::Prefix(len) => {
                let parts = message.bytes.split_at(len.min(message.bytes.len()));
                (prefix, payload) = (parts.0.to_vec(), parts.1.to_vec());
                // SAFETY: the payload is kept until the frame has left.
                unsafe { self.channel.send(message.header, &prefix, payload[..].into()) }
            }
            Way::InPlace(spare) => {
                let len = message.bytes.len();
                let Some(room) = self.channel.reserve(len + spare) else { return Sent::Full };
                assert_eq!(room.len, len + spare);
                // SAFETY: the room was just reserved, and is filled before it is committed.
                let sent = unsafe {
                    Span::from(&message.bytes[..]).copy_to(room);
                    self.channel.commit(message.header, len)
                };
                assert_ne!(sent, Sent::Full, "a commit found the channel full");
                sent
            }
        };
        spoil(&mut prefix);
        match sent {
            Sent::Held(number) => {
                assert!(number > self.last_held.max(self.last_flushed), "the numbers must rise");
                self.last_held = number;
                self.held.push_back((number, payload));
            }
            Sent::Left => {
                self.release(u64::MAX);
                spoil(&mut payload);
            }
            Sent::Full => spoil(&mut payload),
        }
        sent
    }

    /// Sends a message for which there must be room, and flushes until it has left.
    pub fn send(&mut self, message: &Message) {
        assert_ne!(self.offer(message, Way::Prefix(0)), Sent::Full);
        eventually("a frame leaves", || self.flush().then_some(()));
    }

    /// Ends a burst, and returns whether every frame has left.
    pub fn flush(&mut self) -> bool {
        let number = self.channel.flush();
        assert!((self.last_flushed..=self.last_held).contains(&number), "flush returned {number}");
        self.last_flushed = number;
        self.release(number);
        self.held.is_empty()
    }

    fn release(&mut self, through: u64) {
        while self.held.front().is_some_and(|(number, _)| *number <= through) {
            spoil(&mut self.held.pop_front().unwrap().1);
        }
    }

    /// Sends numbered messages of `len` bytes until the channel stays full, and returns them.
    pub fn fill(&mut self, len: usize) -> Vec<Message> {
        let (mut sent, mut refusals) = (Vec::new(), 0);
        while refusals < 20 {
            assert!(sent.len() * (len + 16) < 256 << 20, "the channel takes frames without bound");
            let message = Message::new(sent.len(), len);
            if self.offer(&message, Way::Prefix(0)) == Sent::Full {
                refusals += 1;
                self.flush();
            } else {
                refusals = 0;
                sent.push(message);
            }
        }
        sent
    }

    /// Takes back the payloads of the held frames, if the channel gives them.
    pub fn reclaim(&mut self) {
        if self.channel.reclaim() {
            self.held.iter_mut().for_each(|(_, payload)| spoil(payload));
        }
    }

    /// How many frames are held.
    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// Passes on the descriptors' news, and returns whether there was any.
    pub fn take_news(&mut self) -> bool {
        let news = self.watch.take_news();
        self.pass_on(news);
        news
    }

    /// Tells the channel of the descriptors' `news`, and of a report by its interface. Returns whether
    /// there was such a report.
    fn pass_on(&mut self, news: bool) -> bool {
        let mut tokens = Vec::new();
        if let Some(interface) = &mut self.interface {
            if news {
                interface.notified();
            }
            interface.poll(&mut tokens);
        }
        if !tokens.is_empty() || (news && self.channel.descriptor().is_some()) {
            self.channel.notified();
        }
        !tokens.is_empty()
    }

    /// Returns whether both the channel and its interface agree to sleep.
    pub fn arm(&mut self, blocked: bool) -> bool {
        self.channel.arm(blocked)
            && !self.pass_on(false)
            && self.interface.iter_mut().all(|it| it.arm())
    }

    /// Arms the end, and if it agrees sleeps until a descriptor has news.
    pub fn sleep(&mut self, blocked: bool) {
        if self.arm(blocked) {
            self.await_news();
        }
        self.channel.disarm();
        self.take_news();
    }

    pub fn await_news(&mut self) {
        self.watch.await_news();
        self.pass_on(true);
    }

    /// The next whole message, if it has arrived. News on the descriptor is left there.
    pub fn receive(&mut self) -> Result<Option<Message>> {
        while let Some(frame) = self.channel.receive()? {
            let (header, payload) = (frame.header, frame.payload);
            let (mut message, start) = self.arriving.take().unwrap_or_else(|| {
                let len = payload.len + frame.more;
                self.first_piece = payload.len;
                (Message { header, bytes: vec![0; len] }, 0)
            });
            assert_eq!(header, message.header, "a piece has another header");
            assert_eq!(start + payload.len + frame.more, message.bytes.len(), "{frame:?}");
            let rest = Span::new(message.bytes.as_mut_ptr(), message.bytes.len()).skip(start);
            if payload.address == rest.address {
                assert!(payload.len <= self.offered, "a piece overran the place offered");
            } else {
                // SAFETY: the payload is readable until the next call, and the rest is ours.
                unsafe { payload.copy_to(rest) };
            }
            self.offered = self.offered.saturating_sub(payload.len);
            if frame.more == 0 {
                self.received = self.received.map(|count| count + 1);
                if self.received.is_some_and(|count| count % 100 == 10) {
                    self.channel.trim(std::time::Instant::now());
                }
                return Ok(Some(message));
            }
            self.arriving = Some((message, start + payload.len));
            if self.offered == 0 && self.landing > 0 {
                self.offered = self.landing.min(frame.more);
                // SAFETY: the message is kept until it is whole, or the channel is dropped.
                unsafe { self.channel.land(rest.skip(payload.len).take(self.offered)) };
            }
        }
        Ok(None)
    }

    /// As [`End::receive`], after passing on any news.
    pub fn poll(&mut self) -> Result<Option<Message>> {
        self.take_news();
        self.receive()
    }

    pub fn next(&mut self) -> Message {
        eventually("a frame arrives", || self.poll().unwrap())
    }

    /// Every message up to the channel's end, and the cause of that.
    pub fn rest(&mut self) -> (Vec<Message>, Error) {
        let mut messages = Vec::new();
        let cause =
            eventually("the channel ends", || self.poll().map(|got| messages.extend(got)).err());
        (messages, cause)
    }
}

fn spoil(bytes: &mut [u8]) {
    bytes.fill(0xee);
    std::hint::black_box(bytes);
}

/// A channel from a near end to a far one, which for a worker's channel to itself are the same.
pub struct Link(Vec<End>, Reach);

impl Link {
    pub fn new(subject: &Subject) -> Self {
        Self(subject.ends_of_a_channel(), subject.attributes.reach)
    }

    pub fn near(&mut self) -> &mut End {
        &mut self.0[0]
    }

    pub fn far(&mut self) -> &mut End {
        self.0.last_mut().unwrap()
    }

    pub fn split(mut self) -> (End, End) {
        (self.0.remove(0), self.0.remove(0))
    }

    /// Checks that the next messages to arrive are `expected`, flushing as it waits.
    pub fn expect(&mut self, expected: &[Message]) {
        for (index, message) in expected.iter().enumerate() {
            let arrived = eventually("a frame arrives", || {
                self.near().take_news();
                self.near().flush();
                self.far().poll().unwrap()
            });
            assert_eq!(arrived, *message, "message {index}");
        }
        eventually("every frame has left", || self.near().flush().then_some(()));
    }

    /// Sends one message through an empty channel, and checks that it arrives.
    pub fn pass(&mut self, message: Message, way: Way) {
        eventually("word of the room is back", || {
            let has_room = self.near().offer(&message, way) != Sent::Full;
            assert!(has_room || self.1 == Reach::Network, "no room for {message:?}");
            has_room.then_some(())
        });
        let whole = match way {
            Way::Prefix(len) => len.min(message.bytes.len()),
            Way::InPlace(_) => message.bytes.len().min(WHOLE_FRAME),
        };
        self.expect(&[message]);
        assert!(self.far().first_piece >= whole, "the first piece is short of {whole} bytes");
    }

    /// Checks that nothing more arrives.
    pub fn expect_nothing(&mut self) {
        for _ in 0..20 {
            self.near().flush();
            assert_eq!(self.far().poll().unwrap(), None);
        }
    }
}
