//! Sending each block straight to the rank that needs it. Only a block's two ends need know its
//! length.

use super::level::Level;
use crate::collective::schedule::{Peer, Region, Schedule, longest};

/// How many peers a rank deals with at a time.
const AT_ONCE: usize = 32;

fn in_batches(level: &Level) -> impl Iterator<Item = std::ops::Range<usize>> {
    (1..level.size()).step_by(AT_ONCE).map(|first| first..level.size().min(first + AT_ONCE))
}

/// A transfer with `member`, unless it has no bytes.
fn with(level: &Level, member: usize, block: Region) -> Option<(Peer, Region)> {
    (block.len > 0).then_some((level.peers[member], block))
}

pub fn gather(
    schedule: &mut Schedule,
    level: &Level,
    root: usize,
    input: Region,
    outputs: &[Region],
) {
    if level.me != root {
        return schedule.transfer(with(level, root, input), []);
    }
    schedule.copy(input, outputs[root]);
    for batch in in_batches(level) {
        let members = batch.map(|distance| level.after(distance));
        schedule.transfer([], members.filter_map(|member| with(level, member, outputs[member])));
    }
}

pub fn scatter(
    schedule: &mut Schedule,
    level: &Level,
    root: usize,
    inputs: &[Region],
    output: Region,
) {
    if level.me != root {
        return schedule.transfer([], with(level, root, output));
    }
    for batch in in_batches(level) {
        let members = batch.map(|distance| level.after(distance));
        schedule.transfer(members.filter_map(|member| with(level, member, inputs[member])), []);
    }
    schedule.copy(inputs[root], output);
}

pub fn all_to_all(schedule: &mut Schedule, level: &Level, inputs: &[Region], outputs: &[Region]) {
    schedule.copy(inputs[level.me], outputs[level.me]);
    for batch in in_batches(level) {
        let to = batch.clone().map(|distance| level.after(distance));
        let from = batch.map(|distance| level.before(distance));
        schedule.transfer(
            to.filter_map(|member| with(level, member, inputs[member])),
            from.filter_map(|member| with(level, member, outputs[member])),
        );
    }
}

/// An all-to-all in place. In each round the ranks whose numbers add up to it swap, so one block's
/// room is enough.
pub fn swap(schedule: &mut Schedule, level: &Level, blocks: &[Region]) {
    let spare = schedule.scratch(longest(blocks));
    let partners = (0..level.size()).map(|round| (round + level.size() - level.me) % level.size());
    for partner in partners.filter(|&partner| partner != level.me) {
        let block = blocks[partner];
        schedule.copy(block, spare);
        schedule
            .transfer(with(level, partner, spare.part(0, block.len)), with(level, partner, block));
    }
}
