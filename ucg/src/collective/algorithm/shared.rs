//! The algorithms of one host, through the [board](crate::collective::shared).
//!
//! Data goes in chunks. A rank publishes one before it reads the others' last, so that it seldom
//! waits. Operands are always combined in the members' order.

use super::level::Level;
use crate::collective::schedule::{Region, Schedule, Slot, Step, longest};

const LINE: usize = 64;
/// What a rank publishes at a time, if every reader takes all of it.
const CHUNK: usize = Slot::MOST / 2;

/// Who gets a result.
#[derive(Clone, Copy)]
pub enum Readers {
    All,
    Root(usize),
}

impl Readers {
    fn has(self, member: usize) -> bool {
        !matches!(self, Self::Root(root) if root != member)
    }

    fn are_only(self, member: usize) -> bool {
        matches!(self, Self::Root(root) if root == member)
    }
}

/// Publishes the `parts`, each at its offset.
fn publish(
    schedule: &mut Schedule,
    level: &Level,
    slot: Slot,
    parts: impl IntoIterator<Item = (usize, Region)>,
) {
    schedule.push(Step::Claim(slot));
    for (offset, part) in parts {
        schedule.copy(part, slot.of(level.me).part(offset, part.len));
    }
    schedule.push(Step::Publish(slot));
}

fn fold(schedule: &mut Schedule, slot: Slot, offset: usize, own: Region, to: Region) {
    schedule.push(match own.len {
        0 => Step::AwaitAll(slot),
        len => Step::Fold { slot, offset: offset as u32, own, to: to.part(0, len) },
    });
}

/// Has each `step` of `len` bytes written to a slot with room for so many `copies`, and read a turn
/// later. Both are given its offset.
fn pipeline(
    schedule: &mut Schedule,
    (len, step, copies): (usize, usize, usize),
    mut write: impl FnMut(&mut Schedule, Slot, usize),
    mut read: impl FnMut(&mut Schedule, Slot, usize),
) {
    let mut last = None;
    for at in (0..len.max(1)).step_by(step) {
        let slot = schedule.slot(step.min(len - at) * copies);
        write(schedule, slot, at);
        if let Some((slot, at)) = last.replace((slot, at)) {
            read(schedule, slot, at);
            schedule.push(Step::Release(slot.end));
        }
    }
    last.into_iter().for_each(|(slot, at)| read(schedule, slot, at));
}

/// Each reader combines everyone's data itself. With no data it is a barrier, or the first half of
/// one.
pub fn exchange(
    schedule: &mut Schedule,
    level: &Level,
    readers: Readers,
    input: Region,
    output: Region,
) {
    let write = |schedule: &mut Schedule, slot, at| {
        if !readers.are_only(level.me) {
            schedule.push(Step::Give(slot, input.part(at, CHUNK)));
        }
    };
    let read = |schedule: &mut Schedule, slot, at| {
        if readers.has(level.me) {
            fold(schedule, slot, 0, input.part(at, CHUNK), output.part(at, CHUNK));
        }
        if matches!(readers, Readers::Root(_)) && input.len <= Slot::SHORT {
            schedule.push(Step::LookAhead { slot, is_writer: !readers.has(level.me) });
        }
    };
    pipeline(schedule, (input.len, CHUNK, 1), write, read);
}

pub fn broadcast(schedule: &mut Schedule, level: &Level, root: usize, data: Region) {
    let write = |schedule: &mut Schedule, slot, at| {
        if level.me == root {
            schedule.push(Step::Give(slot, data.part(at, CHUNK)));
        }
    };
    let read = |schedule: &mut Schedule, slot: Slot, at| {
        if level.me != root {
            schedule.push(Step::Await(root as u32, slot));
            schedule.copy(slot.of(root), data.part(at, CHUNK));
        }
    };
    pipeline(schedule, (data.len, CHUNK, 1), write, read);
}

pub fn all_gather(schedule: &mut Schedule, level: &Level, input: Region, outputs: &[Region]) {
    let write = |schedule: &mut Schedule, slot, at| {
        schedule.push(Step::Give(slot, input.part(at, CHUNK)));
        schedule.copy(input.part(at, CHUNK), outputs[level.me].part(at, CHUNK));
    };
    let read = |schedule: &mut Schedule, slot: Slot, at| {
        schedule.push(Step::AwaitAll(slot));
        for member in level.others() {
            let to = outputs[member].part(at, CHUNK);
            schedule.copy(slot.of(member).part(0, to.len), to);
        }
    };
    pipeline(schedule, (longest(outputs), CHUNK, 1), write, read);
}

/// The most members among whom a slot can be shared out.
pub const MOST_SHARES: usize = Slot::MOST / LINE;

/// The most bytes that one member combines in a turn.
fn most_share(level: &Level) -> usize {
    (Slot::MOST / level.size()).min(CHUNK) / LINE * LINE
}

pub fn reduce_scatter(schedule: &mut Schedule, level: &Level, inputs: &[Region], output: Region) {
    let share = |slot: Slot| slot.len as usize / level.size();
    let write = |schedule: &mut Schedule, slot, at| {
        let part = |member: usize| (member * share(slot), inputs[member].part(at, share(slot)));
        publish(schedule, level, slot, level.others().map(part));
    };
    let read = |schedule: &mut Schedule, slot, at| {
        let [own, to] = [inputs[level.me], output].map(|it| it.part(at, share(slot)));
        fold(schedule, slot, level.me * share(slot), own, to);
    };
    pipeline(schedule, (longest(inputs), most_share(level), level.size()), write, read);
}

/// Each member combines one share, and the readers collect the results. That moves the least data.
pub fn shares(
    schedule: &mut Schedule,
    level: &Level,
    readers: Readers,
    input: Region,
    output: Region,
) {
    let (me, size, len) = (level.me, level.size(), input.len.max(1));
    let turns = len.div_ceil(most_share(level) * size);
    let share = len.div_ceil(turns * size).next_multiple_of(LINE);
    let (start, end, step) = (me * share, (me + 1) * share, size * share);
    let (mut given, mut combined) = (None, None);
    for at in (0..len).step_by(step).map(Some).chain([None, None]) {
        let before = schedule.units();
        let next = at.map(|at| {
            let chunk = input.part(at, step);
            let (slot, parts) = (schedule.slot(chunk.len), [(0, start), (end, step)]);
            publish(schedule, level, slot, parts.map(|(at, len)| (at, chunk.part(at, len))));
            (slot, at)
        });
        let result = std::mem::replace(&mut given, next).map(|(operands, at)| {
            let slot = schedule.slot(share);
            let [own, to] = [input, output].map(|it| it.part(at + start, share));
            if readers.has(me) {
                fold(schedule, operands, start, own, to);
                (!readers.are_only(me)).then(|| schedule.push(Step::Give(slot, to)));
            } else {
                schedule.push(Step::Claim(slot));
                fold(schedule, operands, start, own, slot.of(me));
                schedule.push(Step::Publish(slot));
            }
            (slot, at)
        });
        if let Some((slot, at)) = std::mem::replace(&mut combined, result) {
            readers.has(me).then(|| schedule.push(Step::Collect(slot, output.part(at, step))));
        }
        schedule.push(Step::Release(before));
    }
}
