//! Passing blocks round a circle: the least data for any number of ranks, in as many steps.

use super::level::Level;
use crate::collective::schedule::{Peer, Region, Schedule, longest};

fn neighbours(level: &Level) -> [Peer; 2] {
    [level.after(1), level.before(1)].map(|member| level.peers[member])
}

/// A block's sum starts just after its owner, and gains an operand at each rank.
pub fn reduce_scatter(schedule: &mut Schedule, level: &Level, inputs: &[Region], output: Region) {
    let longest = longest(inputs);
    let (theirs, partial) = (schedule.scratch(longest), schedule.scratch(longest));
    let ([next, previous], mut sum) = (neighbours(level), inputs[level.before(1)]);
    for distance in 2..=level.size() {
        let own = inputs[level.before(distance)];
        schedule.transfer([(next, sum)], [(previous, theirs.part(0, own.len))]);
        sum = if distance == level.size() { output } else { partial.part(0, own.len) };
        schedule.reduce(theirs.part(0, own.len), own, sum);
    }
}

/// This rank's own block is among the `blocks` already. A member that `has_all` is sent nothing.
pub fn all_gather(
    schedule: &mut Schedule,
    level: &Level,
    blocks: &[Region],
    has_all: Option<usize>,
) {
    let [next, previous] = neighbours(level);
    for distance in 1..level.size() {
        let (given, taken) = (blocks[level.before(distance - 1)], blocks[level.before(distance)]);
        schedule.transfer(
            (has_all != Some(level.after(1))).then_some((next, given)),
            (has_all != Some(level.me)).then_some((previous, taken)),
        );
    }
}
