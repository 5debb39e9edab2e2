//! Binomial trees: a logarithmic number of steps to or from a root, for short data.

use super::level::Level;
use crate::collective::schedule::{Peer, Region, Schedule};

/// This rank's place. Its subtree is itself and the members that follow it, in a circle.
struct Node {
    parent: Option<Peer>,
    size: usize,
    /// From the nearest: each one's distance, and the size of its subtree.
    children: Vec<(Peer, usize, usize)>,
}

impl Node {
    fn new(level: &Level, root: usize) -> Self {
        let number = level.before(root);
        let reach = if number == 0 { usize::MAX } else { 1 << number.trailing_zeros() };
        let size = reach.min(level.size() - number);
        let child = |step: usize| (level.peers[level.after(step)], step, step.min(size - step));
        Self {
            parent: (number > 0).then(|| level.peers[level.before(reach)]),
            size,
            children: level.doublings().filter(|&step| step < size).map(child).collect(),
        }
    }

    /// Each child with its subtree's part of `blocks`, from the farthest.
    fn shares(&self, blocks: Region, len: usize) -> impl Iterator<Item = (Peer, Region)> {
        let share = move |&(peer, step, size)| (peer, blocks.part(step * len, size * len));
        self.children.iter().rev().map(share)
    }
}

pub fn broadcast(schedule: &mut Schedule, level: &Level, root: usize, data: Region) {
    let node = Node::new(level, root);
    schedule.transfer([], node.parent.map(|parent| (parent, data)));
    schedule.transfer(node.children.iter().rev().map(|child| (child.0, data)), []);
}

pub fn reduce(schedule: &mut Schedule, level: &Level, root: usize, input: Region, output: Region) {
    let (node, mut sum) = (Node::new(level, root), input);
    if !node.children.is_empty() {
        let theirs = schedule.scratch(input.len);
        let to = if level.me == root { output } else { schedule.scratch(input.len) };
        for &(child, ..) in &node.children {
            schedule.transfer([], [(child, theirs)]);
            schedule.reduce(sum, theirs, to);
            sum = to;
        }
    }
    schedule.transfer(node.parent.map(|parent| (parent, sum)), []);
}

/// Every block has the length of `input`.
pub fn gather(
    schedule: &mut Schedule,
    level: &Level,
    root: usize,
    input: Region,
    outputs: &[Region],
) {
    let (node, len) = (Node::new(level, root), input.len);
    let blocks = schedule.scratch(node.size * len);
    schedule.copy(input, blocks);
    schedule.transfer([], node.shares(blocks, len));
    schedule.transfer(node.parent.map(|parent| (parent, blocks)), []);
    for distance in 0..outputs.len() {
        schedule.copy(blocks.part(distance * len, len), outputs[level.after(distance)]);
    }
}

/// Every block has the length of `output`.
pub fn scatter(
    schedule: &mut Schedule,
    level: &Level,
    root: usize,
    inputs: &[Region],
    output: Region,
) {
    let (node, len) = (Node::new(level, root), output.len);
    let blocks = schedule.scratch(node.size * len);
    for distance in 0..inputs.len() {
        schedule.copy(inputs[level.after(distance)], blocks.part(distance * len, len));
    }
    schedule.transfer([], node.parent.map(|parent| (parent, blocks)));
    schedule.transfer(node.shares(blocks, len), []);
    // In place, the root's own block is input, which may be read-only.
    if level.me == root {
        schedule.copy(inputs[root], output);
    } else {
        schedule.copy(blocks.part(0, len), output);
    }
}
