//! Sending at doubling distances round a circle: logarithmic steps for any number of ranks.

use super::level::Level;
use crate::collective::schedule::{Region, Schedule};

fn shift(schedule: &mut Schedule, level: &Level, distance: usize, given: Region, taken: Region) {
    let [to, from] = [level.before(distance), level.after(distance)].map(|it| level.peers[it]);
    schedule.transfer([(to, given)], [(from, taken)]);
}

pub fn barrier(schedule: &mut Schedule, level: &Level) {
    for distance in level.doublings() {
        shift(schedule, level, distance, Region::EMPTY, Region::EMPTY);
    }
}

/// The blocks gather in scratch memory, from this rank's own onwards.
pub fn all_gather(schedule: &mut Schedule, level: &Level, input: Region, outputs: &[Region]) {
    let (size, block) = (level.size(), |distance| outputs[level.after(distance)]);
    let mut starts = vec![0];
    (0..size).for_each(|distance| starts.push(starts[distance] + block(distance).len));
    let all = schedule.scratch(starts[size]);
    let run =
        |first: usize, count: usize| all.part(starts[first], starts[first + count] - starts[first]);
    schedule.copy(input, all);
    for distance in level.doublings() {
        let count = distance.min(size - distance);
        shift(schedule, level, distance, run(0, count), run(distance, count));
    }
    (0..size).for_each(|distance| schedule.copy(run(distance, 1), block(distance)));
}

/// The block that has `way` ranks to go moves once for each bit of that number. All have one
/// length.
pub fn all_to_all(schedule: &mut Schedule, level: &Level, inputs: &[Region], outputs: &[Region]) {
    let (size, len) = (level.size(), inputs[0].len);
    let [held, given, taken] =
        [size, size / 2, size / 2].map(|count| schedule.scratch(count * len));
    let block = |all: Region, index: usize| all.part(index * len, len);
    (0..size).for_each(|way| schedule.copy(inputs[level.before(way)], block(held, way)));
    for bit in level.doublings() {
        let moving = || (0..size).filter(|way| way & bit != 0).enumerate();
        moving().for_each(|(index, way)| schedule.copy(block(held, way), block(given, index)));
        let total = moving().count() * len;
        shift(schedule, level, bit, given.part(0, total), taken.part(0, total));
        moving().for_each(|(index, way)| schedule.copy(block(taken, index), block(held, way)));
    }
    (0..size).for_each(|way| schedule.copy(block(held, way), outputs[level.after(way)]));
}
