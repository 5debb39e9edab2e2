//! The host's channels and barriers. They behave as a kernel's do.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use ucs::{Result, error};

use crate::communicator::reach_of;
use crate::executor::{Executor, counter_offset, name};
use crate::layout::{ALL_PEERS, Command, FLUSH, NO_LANE, PUT};
use crate::{Communicator, Window};

/// One end of an ordered path to a peer. A place is a window and an offset in it.
#[derive(Clone, Copy)]
pub struct Channel<'a> {
    communicator: &'a Communicator,
    executor: &'a Executor,
    peer: usize,
    lane: u64,
}

fn check_index(index: usize, count: u32, what: &str) -> Result<u64> {
    match index < count as usize {
        true => Ok(index as u64),
        false => {
            Err(error!(InvalidInput, "the communicator has {count} {what}s, so no {what} {index}"))
        }
    }
}

impl Communicator {
    /// The channel `index` between this rank and `peer`.
    pub fn channel(&self, peer: usize, index: usize) -> Result<Channel<'_>> {
        let executor = self.on_host()?;
        executor.group.check_peer(peer)?;
        let lane = check_index(index, self.requirements.channels, "channel")?;
        Ok(Channel { communicator: self, executor, peer, lane })
    }

    /// Waits until each peer whose host windows this rank maps has come to the barrier `index`. Then it
    /// sees what they stored before. [`Group::barrier`](crate::Group::barrier) is the one for all ranks.
    pub fn barrier(&self, index: usize) -> Result<()> {
        let (executor, mapped) = (self.on_host()?, &reach_of(&self.counters).mapped);
        let lane = u64::from(self.requirements.channels)
            + check_index(index, self.requirements.barriers, "barrier")?;
        let peers = (0..mapped.len()).filter(|&peer| mapped[peer] && peer != executor.group.rank());
        let mut channels = peers.map(|peer| Channel { communicator: self, executor, peer, lane });
        channels.clone().try_for_each(Channel::signal)?;
        channels.try_for_each(Channel::wait)
    }

    /// Waits until this rank's earlier operations are complete, here and at every peer.
    pub fn flush(&self) -> Result<()> {
        self.on_host()?.run(Command { kind: FLUSH, peer: ALL_PEERS, ..Command::default() })
    }
}

impl Channel<'_> {
    /// Starts to copy `size` bytes at `from` on this rank to `to` on the peer. The source is in use
    /// until a flush, or until the peer has answered a later signal.
    pub fn put(self, to: (&Window, usize), from: (&Window, usize), size: usize) -> Result<()> {
        self.transfer(to, from, size, NO_LANE)
    }

    /// Ends one wait of the peer's, which then sees all that was put or stored before.
    pub fn signal(self) -> Result<()> {
        let nowhere = (&self.communicator.counters, 0);
        self.put_with_signal(nowhere, nowhere, 0)
    }

    /// A put and then a signal.
    pub fn put_with_signal(
        self,
        to: (&Window, usize),
        from: (&Window, usize),
        size: usize,
    ) -> Result<()> {
        self.transfer(to, from, size, self.lane)
    }

    fn transfer(
        self,
        to: (&Window, usize),
        from: (&Window, usize),
        size: usize,
        lane: u64,
    ) -> Result<()> {
        let (remote, local) =
            (self.communicator.locate(to, size)?, self.communicator.locate(from, size)?);
        self.executor.run(Command {
            kind: PUT,
            peer: self.peer as u64,
            remote,
            local,
            size: size as u64,
            lane,
            ..Command::default()
        })
    }

    /// Waits for the peer's next signal.
    pub fn wait(self) -> Result<()> {
        let offset = counter_offset(self.lane, self.peer, self.executor.group.size());
        let word = |index| {
            self.communicator.counters.memory().word::<u64>(offset + index * size_of::<u64>())
        };
        let (arrived, earlier) = (word(0)?, word(1)?.fetch_add(1, Relaxed));
        let is_barrier = self.lane >= self.communicator.requirements.channels.into();
        let what =
            || self.communicator.describe_wait(&name(self.peer as u64), self.lane, is_barrier);
        self.executor.wait(|| arrived.load(Acquire) > earlier, what)
    }

    /// Waits until the earlier puts and signals have arrived, and their sources are free.
    pub fn flush(self) -> Result<()> {
        self.executor.run(Command { kind: FLUSH, peer: self.peer as u64, ..Command::default() })
    }
}
