//! Each collective on one level, by whichever algorithm is chosen for it.

use super::cost::{Algorithm, Problem};
use super::level::Level;
use super::shared::{self, Readers};
use super::{bruck, butterfly, direct, ring, tree};
use crate::collective::call::Kind;
use crate::collective::schedule::{Region, Schedule};

use Algorithm::*;

/// Picks an algorithm. [`Problem::best`] does so by cost.
pub type Choose<'a> = &'a dyn Fn(&Problem) -> Algorithm;

/// Adds a level's collectives to a schedule.
pub struct Flat<'a> {
    pub level: Level<'a>,
    pub choose: Choose<'a>,
}

/// Copies the `blocks` into scratch memory, one after another, and returns them all and each.
pub fn pack(schedule: &mut Schedule, blocks: &[Region]) -> (Region, Vec<Region>) {
    let all = schedule.scratch(total(blocks));
    let parts = all.divide(blocks.iter().map(|it| it.len));
    blocks.iter().zip(&parts).for_each(|(&from, &to)| schedule.copy(from, to));
    (all, parts)
}

pub fn total(blocks: &[Region]) -> usize {
    blocks.iter().map(|it| it.len).sum()
}

impl Flat<'_> {
    /// `None` if this rank is alone.
    fn pick(&self, kind: Kind, len: usize, is_blind: bool) -> Option<Algorithm> {
        let (ranks, medium) = (self.level.size(), self.level.medium);
        (ranks > 1).then(|| (self.choose)(&Problem { kind, ranks, len, is_blind, medium }))
    }

    fn cut(&self, data: Region) -> Vec<Region> {
        data.cut(self.level.size(), self.level.unit)
    }

    pub fn barrier(&self, schedule: &mut Schedule) {
        match self.pick(Kind::Barrier, 0, false) {
            Some(Bruck) => bruck::barrier(schedule, &self.level),
            chosen => self.all_reduce_by(chosen, schedule, Region::EMPTY, Region::EMPTY),
        }
    }

    pub fn broadcast(&self, schedule: &mut Schedule, root: usize, data: Region) {
        let level = &self.level;
        match self.pick(Kind::Broadcast, data.len, false) {
            None => {}
            Some(Exchange) => shared::broadcast(schedule, level, root, data),
            Some(Tree) => tree::broadcast(schedule, level, root, data),
            Some(_) => {
                let blocks = self.cut(data);
                direct::scatter(schedule, level, root, &blocks, blocks[level.me]);
                ring::all_gather(schedule, level, &blocks, Some(root));
            }
        }
    }

    /// Only the root has an `output`.
    pub fn reduce(&self, schedule: &mut Schedule, root: usize, input: Region, output: Region) {
        let (level, readers) = (&self.level, Readers::Root(root));
        match self.pick(Kind::Reduce, input.len, false) {
            None => schedule.copy(input, output),
            Some(Exchange) => shared::exchange(schedule, level, readers, input, output),
            Some(Shares) => shared::shares(schedule, level, readers, input, output),
            Some(Tree) => tree::reduce(schedule, level, root, input, output),
            Some(_) => {
                let (inputs, outputs) = (self.cut(input), self.cut(output));
                let own = if level.me == root {
                    outputs[root]
                } else {
                    schedule.scratch(inputs[level.me].len)
                };
                ring::reduce_scatter(schedule, level, &inputs, own);
                direct::gather(schedule, level, root, own, &outputs);
            }
        }
    }

    pub fn all_reduce(&self, schedule: &mut Schedule, input: Region, output: Region) {
        self.all_reduce_by(self.pick(Kind::AllReduce, input.len, false), schedule, input, output);
    }

    fn all_reduce_by(
        &self,
        chosen: Option<Algorithm>,
        schedule: &mut Schedule,
        input: Region,
        output: Region,
    ) {
        let level = &self.level;
        match chosen {
            None => schedule.copy(input, output),
            Some(Exchange) => shared::exchange(schedule, level, Readers::All, input, output),
            Some(Shares) => shared::shares(schedule, level, Readers::All, input, output),
            Some(TwoLevels) => {
                shared::exchange(schedule, level, Readers::Root(0), input, output);
                shared::broadcast(schedule, level, 0, output);
            }
            Some(Doubling) => butterfly::doubling(schedule, level, input, output),
            Some(Halving) => butterfly::halving(schedule, level, input, output),
            Some(_) => {
                let outputs = self.cut(output);
                ring::reduce_scatter(schedule, level, &self.cut(input), outputs[level.me]);
                ring::all_gather(schedule, level, &outputs, None);
            }
        }
    }

    pub fn reduce_scatter(&self, schedule: &mut Schedule, inputs: &[Region], output: Region) {
        match self.pick(Kind::ReduceScatter, total(inputs) / inputs.len(), false) {
            None => schedule.copy(inputs[0], output),
            Some(Shares) => shared::reduce_scatter(schedule, &self.level, inputs, output),
            Some(Ring) => ring::reduce_scatter(schedule, &self.level, inputs, output),
            chosen => {
                let (all, parts) = pack(schedule, inputs);
                self.all_reduce_by(chosen, schedule, all, all);
                schedule.copy(parts[self.level.me], output);
            }
        }
    }

    pub fn all_gather(&self, schedule: &mut Schedule, input: Region, outputs: &[Region]) {
        match self.pick(Kind::AllGather, total(outputs) / outputs.len(), false) {
            Some(Exchange) => shared::all_gather(schedule, &self.level, input, outputs),
            Some(Bruck) => bruck::all_gather(schedule, &self.level, input, outputs),
            _ => {
                schedule.copy(input, outputs[self.level.me]);
                ring::all_gather(schedule, &self.level, outputs, None);
            }
        }
    }

    pub fn gather(
        &self,
        schedule: &mut Schedule,
        root: usize,
        is_blind: bool,
        input: Region,
        outputs: &[Region],
    ) {
        match self.pick(Kind::Gather, input.len, is_blind) {
            Some(Tree) => tree::gather(schedule, &self.level, root, input, outputs),
            _ => direct::gather(schedule, &self.level, root, input, outputs),
        }
    }

    pub fn scatter(
        &self,
        schedule: &mut Schedule,
        root: usize,
        is_blind: bool,
        inputs: &[Region],
        output: Region,
    ) {
        match self.pick(Kind::Scatter, output.len, is_blind) {
            Some(Tree) => tree::scatter(schedule, &self.level, root, inputs, output),
            _ => direct::scatter(schedule, &self.level, root, inputs, output),
        }
    }

    /// There are no `inputs` if the `outputs` hold them.
    pub fn all_to_all(
        &self,
        schedule: &mut Schedule,
        is_blind: bool,
        inputs: Option<&[Region]>,
        outputs: &[Region],
    ) {
        let level = &self.level;
        match (self.pick(Kind::AllToAll, outputs[0].len, is_blind), inputs) {
            (Some(Bruck), _) => {
                bruck::all_to_all(schedule, level, inputs.unwrap_or(outputs), outputs)
            }
            (_, Some(inputs)) => direct::all_to_all(schedule, level, inputs, outputs),
            (_, None) => direct::swap(schedule, level, outputs),
        }
    }
}
