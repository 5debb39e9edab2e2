//! A channel's queue pair on one rail. It keeps each packet until the peer's adapter has it, so
//! that another path can take over.

use std::collections::VecDeque;
use std::sync::Arc;

use ucs::{Result, Settings, Span};
use uct::Token;

use super::packet::{FIRST_WINDOW, MAX_WINDOW};
use crate::buffers::{Receives, SendBuffer};
use crate::fabric::Rail;
use crate::verbs::{
    CHAIN, Completion, Completions, LONGEST_INLINE, Operation, PairOptions, QueuePair, Receiving,
    Work,
};

const DEPTH: usize = MAX_WINDOW as usize;
/// The most send buffers on loan, which bounds the bytes in flight.
const LOANS: usize = 64;
/// One inline send in this many is signalled.
const SIGNAL: usize = 32;
/// Receive buffers are posted again this many at a time, or when there is nothing else to do.
const REPOST: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum State {
    /// It waits for the peer's end.
    Opened,
    /// It is connected to that, which is not known to be ready.
    Connected,
    /// The first packet is on its way.
    Probing,
    Proven,
    /// It sends nothing more, and waits for the peer to let it go.
    Leaving,
    /// It sends nothing more. What had arrived is still polled.
    Dead,
}

/// A packet that is being written, waits to be posted, or is in flight.
#[derive(Clone, Copy)]
struct Packet {
    len: usize,
    /// Without one, it is in the ring of inline packets.
    loan: Option<SendBuffer>,
}

pub struct Path {
    pub pair: QueuePair,
    pub state: State,
    pub rail: Arc<Rail>,
    pub receives: Arc<Receives>,
    /// Whether no message was arriving when it stopped, so that it takes no shared buffer with it.
    pub ends_cleanly: bool,
    /// Receive buffers that wait to be posted again.
    spent: Vec<u32>,
    /// Oldest first. The last `unposted` have not been posted.
    packets: VecDeque<Packet>,
    pub unposted: usize,
    /// How many packets went before those, which gives each its place in `ring`.
    retired: usize,
    ring: Vec<[u8; LONGEST_INLINE]>,
    /// The buffer for the next packet that needs one.
    spare: Option<SendBuffer>,
    is_inline: bool,
    loans: usize,
    unsignalled: usize,
}

impl Path {
    pub fn new(
        rail: &Arc<Rail>,
        completions: &Arc<Completions>,
        token: Token,
        settings: &Settings,
    ) -> Result<Self> {
        let (port, receives) = (rail.live_port()?, rail.receives(settings)?);
        let receiving =
            receives.queue.as_ref().map_or(Receiving::Own(receives.count), Receiving::Shared);
        let inline = settings.ib_inline.0;
        let options =
            PairOptions { sends: DEPTH, receiving, inline, one_sided: false, completions, token };
        let unposted = if receives.queue.is_some() { 0 } else { receives.count as u32 };
        let mut path = Self {
            pair: QueuePair::new(port, options)?,
            state: State::Opened,
            rail: rail.clone(),
            receives,
            ends_cleanly: false,
            spent: (0..unposted).collect(),
            packets: VecDeque::new(),
            unposted: 0,
            retired: 0,
            ring: Vec::new(),
            spare: None,
            is_inline: false,
            loans: 0,
            unsignalled: 0,
        };
        path.repost().map(|()| path)
    }

    /// How many frames the peer may have on their way. It leaves a shared queue room for others.
    pub fn window(&self) -> u8 {
        (self.receives.count / 4).clamp(FIRST_WINDOW.into(), MAX_WINDOW.into()) as u8
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.packets.len() < DEPTH && self.loans < LOANS
    }

    /// Whether it has neither stopped nor been offered back.
    pub fn is_kept(&self) -> bool {
        !matches!(self.state, State::Leaving | State::Dead)
    }

    /// Whether a completion will give back a send buffer.
    pub fn has_loans(&self) -> bool {
        self.loans > 0
    }

    /// Whether the peer's adapter has every packet.
    pub fn is_idle(&self) -> bool {
        self.packets.is_empty()
    }

    /// Whether the last packet will be retired with no word from the device.
    pub fn ends_unsignalled(&self) -> bool {
        self.unsignalled > 0 && self.unposted == 0 && !self.is_idle()
    }

    /// Where the next packet goes, if there [is room](Path::has_room). It fails if no more memory
    /// can be registered.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Span> {
        self.is_inline = len <= self.pair.inline;
        if self.is_inline {
            if self.ring.is_empty() {
                self.ring = vec![[0; LONGEST_INLINE]; DEPTH];
            }
            return Ok(Span::from(
                &mut self.ring[(self.retired + self.packets.len()) % DEPTH][..len],
            ));
        }
        let loan = self.spare.map_or_else(|| self.rail.pool.take(&self.rail.port.device), Ok)?;
        Ok(self.spare.insert(loan).span.take(len))
    }

    /// Makes the first `len` reserved bytes a packet.
    #[inline]
    pub fn commit(&mut self, len: usize) {
        let (loan, counters) =
            (self.spare.take_if(|_| !self.is_inline), &self.rail.port.device.counters);
        if self.is_inline { &counters.inline_sends } else { &counters.buffered_sends }
            .add_quickly(1);
        self.loans += usize::from(loan.is_some());
        self.packets.push_back(Packet { len, loan });
        self.unposted += 1;
    }

    #[inline]
    fn bytes(packet: Packet, ring: &[[u8; LONGEST_INLINE]], place: usize) -> Span {
        packet
            .loan
            .map_or_else(|| ring[place % DEPTH][..].into(), |loan| loan.span)
            .take(packet.len)
    }

    /// Posts every packet. The last is signalled if `signal` asks, or if buffers wait for that.
    #[inline]
    pub fn post(&mut self, signal: bool) -> Result<()> {
        while self.unposted > 0 {
            let (first, count) = (self.packets.len() - self.unposted, self.unposted.min(CHAIN));
            (self.unposted, self.unsignalled) = (self.unposted - count, self.unsignalled + count);
            let chain = self.packets.range(first..first + count);
            if signal || self.unsignalled >= SIGNAL || chain.clone().any(|it| it.loan.is_some()) {
                self.unsignalled = 0;
            }
            let work = chain.enumerate().map(|(index, &packet)| Work {
                operation: Operation::Send,
                local: Self::bytes(packet, &self.ring, self.retired + first + index),
                key: packet.loan.map(|loan| loan.key),
                signalled: self.unsignalled == 0 && index + 1 == count,
            });
            // SAFETY: a loan is given back only after its completion, or once the pair has stopped.
            unsafe { self.pair.post(work) }?;
        }
        Ok(())
    }

    /// Forgets the oldest `count` packets.
    pub fn retire(&mut self, count: usize) {
        let count = count.min(self.packets.len());
        self.retired += count;
        for loan in self.packets.drain(..count).filter_map(|packet| packet.loan) {
            self.loans -= 1;
            self.rail.pool.give(loan);
        }
    }

    /// Stops it, and returns the packets that may not have arrived.
    pub fn stop(&mut self) -> Vec<Vec<u8>> {
        self.pair.stop();
        (self.state, self.unposted) = (State::Dead, 0);
        // SAFETY: each is a buffer on loan, or part of the ring.
        let copy = |(index, &packet)| unsafe {
            Self::bytes(packet, &self.ring, self.retired + index).to_vec()
        };
        let packets: Vec<_> = self.packets.iter().enumerate().map(copy).collect();
        self.retire(packets.len());
        self.trim();
        packets
    }

    /// Takes back a receive buffer that nothing reads any more.
    #[inline]
    pub fn recycle(&mut self, number: u32) -> Result<()> {
        self.spent.push(number);
        if self.spent.len() >= REPOST { self.repost() } else { Ok(()) }
    }

    #[inline]
    pub fn repost(&mut self) -> Result<()> {
        if self.spent.is_empty() || (self.state == State::Dead && self.receives.queue.is_none()) {
            return Ok(());
        }
        // SAFETY: the buffers are spent, and the pair is declared before them.
        unsafe { self.receives.post(&self.pair, self.spent.drain(..)) }
    }

    /// Gives back the send memory that holds no packet.
    pub fn trim(&mut self) {
        self.spare.take().into_iter().for_each(|loan| self.rail.pool.give(loan));
        if self.is_idle() {
            self.ring = Vec::new();
        }
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        self.stop();
        self.spent.extend(self.pair.drain().into_iter().filter_map(
            |completion| match completion {
                Completion::Received { buffer, .. } => Some(buffer),
                Completion::Failed { buffer, .. } => buffer,
                Completion::Done(_) => None,
            },
        ));
        // Only a failed adapter refuses, and then no other connection needs the buffers.
        let _ = self.repost();
        if !self.ends_cleanly {
            self.rail.leave(&self.receives);
        }
    }
}
