//! An unreliable-datagram queue pair with its buffers, each of which holds one datagram.

use std::collections::VecDeque;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit};
use ucs::{Result, Settings, Span};

use crate::buffers::Block;
use crate::verbs::{
    Completion, Completions, Destination, Endpoint, Operation, PairOptions, Port, QueuePair,
    Receiving, Work,
};

/// The device puts a global route header before each datagram, or leaves room for one.
const ROUTE_HEADER: usize = 40;
const SENDS: usize = 128;
/// One send in this many is signalled.
const SIGNAL: usize = 16;
/// The fewest and the most receive buffers. They take at most a sixteenth of the memory that may be locked.
const RECEIVES: (usize, usize) = (32, 1024);

pub struct Queue {
    /// Declared first, so that the device lets go of the rest.
    pair: QueuePair,
    /// Where the sends go that have not completed, oldest first.
    destinations: VecDeque<Arc<Destination>>,
    /// The buffers for sending, which are used in turn, and then those for receiving.
    block: Block,
    sent: usize,
    completions: Vec<Completion>,
}

impl Queue {
    pub fn new(
        port: &Arc<Port>,
        completions: &Arc<Completions>,
        settings: &Settings,
    ) -> Result<Self> {
        let size = (ROUTE_HEADER + port.mtu()).next_multiple_of(64);
        let lockable = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft as usize);
        let receives =
            settings.ib_receive_buffers.0.min(lockable / 16 / size).clamp(RECEIVES.0, RECEIVES.1);
        let (receiving, inline) = (Receiving::Own(receives), settings.ib_inline.0);
        let options = PairOptions {
            sends: SENDS,
            receiving,
            inline,
            one_sided: false,
            completions,
            token: 0,
        };
        let queue = Self {
            block: Block::of_size(&port.device, SENDS + receives, size)?,
            pair: QueuePair::for_datagrams(port, options)?,
            destinations: VecDeque::new(),
            sent: 0,
            completions: Vec::new(),
        };
        queue.offer(SENDS as u32..(SENDS + receives) as u32).map(|()| queue)
    }

    /// Posts receive buffers that nothing reads.
    fn offer(&self, numbers: impl Iterator<Item = u32>) -> Result<()> {
        let buffers = numbers.map(|number| (number, self.block.buffer(number), self.block.key()));
        // SAFETY: the pair is dropped before the block.
        unsafe { self.pair.receive(buffers) }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.pair.endpoint
    }

    pub fn has_room(&self) -> bool {
        self.pair.room() > 0
    }

    /// Sends the `parts` as one datagram, which fits the destination's MTU, if it [has room](Queue::has_room).
    pub fn send(&mut self, to: &Arc<Destination>, parts: [&[u8]; 3]) -> Result<()> {
        assert!(self.has_room(), "the send queue would overrun");
        let buffer = self.block.buffer((self.sent % SENDS) as u32);
        // SAFETY: the buffer's last send has completed.
        let copy = |len, part: &[u8]| len + unsafe { Span::from(part).copy_to(buffer.skip(len)) };
        let local = buffer.take(parts.into_iter().fold(0, copy));
        let key = (local.len > self.pair.inline).then(|| self.block.key());
        self.sent += 1;
        self.destinations.push_back(to.clone());
        let (operation, signalled) =
            (Operation::SendTo(to.recipient()), self.sent.is_multiple_of(SIGNAL));
        // SAFETY: the buffer and the destination are kept until the send has completed, or the pair is gone.
        unsafe { self.pair.post([Work { operation, local, key, signalled }].into_iter()) }
    }

    /// Hands `take` each datagram that has come. After an error the queue is useless.
    pub fn poll(&mut self, mut take: impl FnMut(&[u8])) -> Result<()> {
        self.pair.poll(&mut self.completions);
        for completion in &self.completions {
            match *completion {
                Completion::Done(count) => drop(self.destinations.drain(..count)),
                Completion::Received { buffer, len, .. } => {
                    let datagram = self.block.buffer(buffer).take(len).skip(ROUTE_HEADER.min(len));
                    // SAFETY: the device leaves the buffer alone until it is posted again.
                    take(unsafe { std::slice::from_raw_parts(datagram.address, datagram.len) });
                }
                Completion::Failed { ref cause, .. } => return Err(cause.clone()),
            }
        }
        let offered = self.offer(self.completions.iter().filter_map(|it| match it {
            Completion::Received { buffer, .. } => Some(*buffer),
            _ => None,
        }));
        self.completions.clear();
        offered
    }
}
