//! The control socket as a path. It carries the wire-up, the frames sent before that is over, and,
//! where TCP is allowed, all of them once the rails have failed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use ucs::{Result, Span, error};
use uct::{Channel, Header, Sent};

use super::packet::LONGEST;

pub struct SocketPath {
    pub channel: Box<dyn Channel>,
    /// Whether it may have input.
    pub has_news: bool,
    /// Set by the interface, which watches it.
    has_rung: Arc<AtomicBool>,
    /// Whether it has been left alone since it was armed.
    is_armed: bool,
    /// Whether it has ended. After mere silence the rails go on without it.
    pub ended: bool,
    /// The number of the packet that the kernel has not taken, if there is one.
    held: Option<u64>,
    /// The frames that the peer is not known to have, by number, in case the socket goes silent.
    pub unconfirmed: VecDeque<(u64, Vec<u8>)>,
    arriving: Vec<u8>,
    /// Packets that wait for the kernel to take the last one.
    waiting: VecDeque<Vec<u8>>,
}

impl SocketPath {
    pub fn new(channel: Box<dyn Channel>, has_rung: Arc<AtomicBool>) -> Self {
        let (unconfirmed, arriving, waiting) = Default::default();
        let (has_news, is_armed, ended, held) = (true, false, false, None);
        Self { channel, has_news, has_rung, is_armed, ended, held, unconfirmed, arriving, waiting }
    }

    /// Takes in what the interface has heard.
    #[inline]
    pub fn notified(&mut self) {
        self.has_news |= self.has_rung.load(Relaxed) && self.has_rung.swap(false, Relaxed);
    }

    /// Returns whether the interface will hear of its next news. That takes a system call only after a use.
    pub fn arm(&mut self) -> bool {
        if !self.ended && !self.is_armed {
            self.is_armed = self.channel.arm(self.is_stalled());
        }
        self.has_news = !self.ended && !self.is_armed;
        !self.has_news
    }

    pub fn trim(&mut self, now: Instant) -> Option<Instant> {
        self.is_armed = false;
        self.channel.trim(now)
    }

    /// Whether a packet waits for the kernel.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.held.is_some() && !self.ended
    }

    pub fn flush(&mut self) {
        self.is_armed = false;
        let left = self.channel.flush();
        self.held.take_if(|held| *held <= left);
    }

    /// Sends a packet, unless it is stalled or has ended.
    pub fn send(&mut self, packet: &[u8]) -> bool {
        let usable = !self.is_stalled() && !self.ended;
        let Some(room) = usable.then(|| self.channel.reserve(packet.len())).flatten() else {
            return false;
        };
        // SAFETY: the room was just reserved, and is filled before it is committed.
        let sent = unsafe {
            Span::from(packet).copy_to(room);
            self.channel.commit(Header::default(), packet.len())
        };
        if let Sent::Held(number) = sent {
            self.held = Some(number);
        }
        self.flush();
        true
    }

    /// Sends a packet after those that were given here before it.
    pub fn send_in_turn(&mut self, packet: Vec<u8>) {
        self.waiting.push_back(packet);
        self.send_waiting();
    }

    pub fn send_waiting(&mut self) {
        while let Some(packet) = self.waiting.pop_front() {
            if !self.send(&packet) && !self.ended {
                return self.waiting.push_front(packet);
            }
        }
    }

    pub fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        self.is_armed = false;
        while let Some(piece) = self.channel.receive()? {
            if self.arriving.len() + piece.payload.len + piece.more > LONGEST {
                return Err(error!(Protocol, "the peer sent a packet that is too long"));
            }
            // SAFETY: the piece is readable until the next call.
            unsafe { piece.payload.append_to(&mut self.arriving) };
            if piece.more == 0 {
                return Ok(Some(std::mem::take(&mut self.arriving)));
            }
        }
        Ok(None)
    }
}
