//! The algorithms of one host, through the [board](crate::collective::shared).
//!
//! Data goes in chunks. A rank publishes one before it reads the others' last, so that it seldom
//! waits. Operands are always combined in the members' order.

use super::level::Level;
use crate::collective::schedule::{Region, Schedule, Slot, Step};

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

/// Has each chunk of `len` bytes written, and read a turn later. Both are given its offset.
fn pipeline(
    schedule: &mut Schedule,
    len: usize,
    mut write: impl FnMut(&mut Schedule, Slot, usize),
    mut read: impl FnMut(&mut Schedule, Slot, usize),
) {
    let mut last = None;
    for at in (0..len.max(1)).step_by(CHUNK) {
        let slot = schedule.slot(CHUNK.min(len - at));
        write(schedule, slot, at);
        if let Some((slot, at)) = last.replace((slot, at)) {
            read(schedule, slot, at);
            schedule.push(Step::Release(slot.end()));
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
            publish(schedule, level, slot, [(0, input.part(at, CHUNK))]);
        }
    };
    let read = |schedule: &mut Schedule, slot, at| {
        if readers.has(level.me) {
            schedule.push(Step::AwaitAll(slot));
            readers.are_only(level.me).then(|| schedule.push(Step::LookAhead(slot)));
            let (own, to) = (input.part(at, CHUNK), output.part(at, CHUNK));
            (own.len > 0).then(|| schedule.push(Step::Fold { slot, offset: 0, own, to }));
        }
    };
    pipeline(schedule, input.len, write, read);
}

pub fn broadcast(schedule: &mut Schedule, level: &Level, root: usize, data: Region) {
    let write = |schedule: &mut Schedule, slot, at| {
        if level.me == root {
            publish(schedule, level, slot, [(0, data.part(at, CHUNK))]);
        }
    };
    let read = |schedule: &mut Schedule, slot: Slot, at| {
        if level.me != root {
            schedule.push(Step::Await(root as u32, slot));
            schedule.copy(slot.of(root), data.part(at, CHUNK));
        }
    };
    pipeline(schedule, data.len, write, read);
}

pub fn all_gather(schedule: &mut Schedule, level: &Level, input: Region, outputs: &[Region]) {
    let write = |schedule: &mut Schedule, slot, at| {
        publish(schedule, level, slot, [(0, input.part(at, CHUNK))]);
        schedule.copy(input.part(at, CHUNK), outputs[level.me].part(at, CHUNK));
    };
    let read = |schedule: &mut Schedule, slot: Slot, at| {
        schedule.push(Step::AwaitAll(slot));
        for member in level.others() {
            let to = outputs[member].part(at, CHUNK);
            schedule.copy(slot.of(member).part(0, to.len), to);
        }
    };
    pipeline(schedule, outputs.iter().map(|it| it.len).max().unwrap_or(0), write, read);
}

/// The most members among whom a slot can be shared out.
pub const MOST_SHARES: usize = Slot::MOST / LINE;

/// One turn of a reduction in which each member combines its own share.
#[derive(Clone, Copy)]
struct Turn {
    slot: Slot,
    /// Where its bytes start in each block.
    at: usize,
    /// The room for each share in the slot.
    share: usize,
}

impl Turn {
    /// The bytes of each block in one turn.
    fn step(level: &Level) -> usize {
        (Slot::MOST / level.size()).min(CHUNK) / LINE * LINE
    }

    /// Publishes what the others combine of the `inputs`, from `at` on.
    fn give(
        schedule: &mut Schedule,
        level: &Level,
        inputs: &[Region],
        at: usize,
        longest: usize,
    ) -> Self {
        let share = Self::step(level).min(longest - at);
        let turn = Self { slot: schedule.slot(share * level.size()), at, share };
        let parts = level.others().map(|member| (member * share, turn.of(inputs[member])));
        publish(schedule, level, turn.slot, parts);
        turn
    }

    fn of(self, block: Region) -> Region {
        block.part(self.at, self.share)
    }

    fn fold(self, schedule: &mut Schedule, level: &Level, inputs: &[Region], to: Region) {
        let (slot, offset, own) =
            (self.slot, (level.me * self.share) as u32, self.of(inputs[level.me]));
        schedule.push(Step::AwaitAll(slot));
        (own.len > 0)
            .then(|| schedule.push(Step::Fold { slot, offset, own, to: to.part(0, own.len) }));
    }
}

fn turns(level: &Level, inputs: &[Region]) -> (usize, impl Iterator<Item = usize> + use<>) {
    let longest = inputs.iter().map(|it| it.len).max().unwrap_or(0);
    (longest, (0..longest.max(1)).step_by(Turn::step(level)))
}

pub fn reduce_scatter(schedule: &mut Schedule, level: &Level, inputs: &[Region], output: Region) {
    let ((longest, starts), mut last) = (turns(level, inputs), None);
    for at in starts.map(Some).chain([None]) {
        let given = at.map(|at| Turn::give(schedule, level, inputs, at, longest));
        if let Some(turn) = std::mem::replace(&mut last, given) {
            turn.fold(schedule, level, inputs, turn.of(output));
            schedule.push(Step::Release(turn.slot.end()));
        }
    }
}

/// Each member combines one share, and the readers collect the results. That moves the least data.
pub fn shares(
    schedule: &mut Schedule,
    level: &Level,
    readers: Readers,
    input: Region,
    output: Region,
) {
    let inputs = input.cut(level.size(), level.unit);
    let outputs = output.divide(inputs.iter().map(|it| it.len));
    let (longest, starts) = turns(level, &inputs);
    let (mut given, mut combined) = (None::<Turn>, None::<Turn>);
    for at in starts.map(Some).chain([None, None]) {
        let before = schedule.units();
        let next = at.map(|at| Turn::give(schedule, level, &inputs, at, longest));
        let result = std::mem::replace(&mut given, next).map(|turn| {
            let (slot, own) = (schedule.slot(turn.share), turn.of(outputs[level.me]));
            let result = slot.of(level.me).part(0, turn.of(inputs[level.me]).len);
            if readers.has(level.me) {
                turn.fold(schedule, level, &inputs, own);
                (!readers.are_only(level.me)).then(|| publish(schedule, level, slot, [(0, own)]));
            } else {
                schedule.push(Step::Claim(slot));
                turn.fold(schedule, level, &inputs, result);
                schedule.push(Step::Publish(slot));
            }
            Turn { slot, ..turn }
        });
        if let Some(turn) =
            std::mem::replace(&mut combined, result).filter(|_| readers.has(level.me))
        {
            for member in level.others() {
                let to = turn.of(outputs[member]);
                schedule.push(Step::Await(member as u32, turn.slot));
                schedule.copy(turn.slot.of(member).part(0, to.len), to);
            }
        }
        schedule.push(Step::Release(before));
    }
}
