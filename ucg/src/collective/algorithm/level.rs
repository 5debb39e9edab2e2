//! Ranks that run one algorithm together: a whole team, those of one host, or one from each host.

use super::cost::Medium;
use crate::collective::schedule::Peer;

/// The ranks, numbered from 0 as its *members*, and what joins them.
#[derive(Clone, Copy)]
pub struct Level<'a> {
    pub peers: &'a [Peer],
    /// This rank's number among them.
    pub me: usize,
    pub medium: Medium,
    /// The bytes that are never parted.
    pub unit: usize,
}

impl Level<'_> {
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// The member that is `distance` after this one, in a circle.
    pub fn after(&self, distance: usize) -> usize {
        (self.me + distance) % self.size()
    }

    /// The member that is `distance` before this one, which is at most the size.
    pub fn before(&self, distance: usize) -> usize {
        self.after(self.size() - distance)
    }

    /// The other members, from the next one on.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (1..self.size()).map(|distance| self.after(distance))
    }

    /// 1, 2, 4 and so on, below the size.
    pub fn doublings(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size().next_power_of_two().ilog2()).map(|bit| 1 << bit)
    }
}
