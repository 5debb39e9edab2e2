//! One collective with random data, and the naive model that says what it must give.

use rand::prelude::*;
use ucs::Span;

use super::numbers::Number;
use crate::collective::arithmetic::{Datatype, Op, Reduction};
use crate::collective::call::{Blocks, Call, Kind};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub reduction: Option<Reduction>,
    pub root: usize,
    /// The elements in a block; the most, if they are uneven.
    pub count: usize,
    pub is_uneven: bool,
    pub in_place: bool,
}

/// A rank's memory: its blocks, among bytes that must not change.
struct Memory {
    bytes: Vec<u8>,
    before: Vec<u8>,
    inputs: Vec<std::ops::Range<usize>>,
    outputs: Vec<std::ops::Range<usize>>,
}

pub struct Trial {
    case: Case,
    ranks: Vec<Memory>,
}

impl Trial {
    pub fn new(random: &mut StdRng, case: Case, size: usize) -> Self {
        let Case { kind, count, is_uneven, in_place, .. } = case;
        let unit = case.reduction.map_or(1, |it| it.datatype().size());
        let mut draw = |_| {
            unit * if is_uneven {
                random.random_range(0..=count) * random.random_range(0..4usize).min(1)
            } else {
                count
            }
        };
        let lens: Vec<_> =
            (0..if kind == Kind::AllToAll { size * size } else { size }).map(&mut draw).collect();
        // The bytes that go from one rank to another.
        let len = |from: usize, to: usize| match kind {
            Kind::Gather | Kind::AllGather => lens[from],
            Kind::Scatter | Kind::ReduceScatter => lens[to],
            Kind::AllToAll if in_place => lens[from.min(to) * size + from.max(to)],
            Kind::AllToAll => lens[from * size + to],
            _ => lens[0],
        };
        let memory = |rank: usize| {
            let [inputs, outputs] = kind.blocks(size, rank == case.root);
            let mut end = 0;
            let mut lay_out = |count: usize, len: &dyn Fn(usize) -> usize| {
                end += random.random_range(1..40);
                let place = |block| {
                    let start = end + usize::from(is_uneven) * random.random_range(0..9);
                    end = start + len(if count == 1 { rank } else { block });
                    start..end
                };
                (0..count).map(place).collect::<Vec<_>>()
            };
            let (mut inputs, mut outputs) =
                (lay_out(inputs, &|to| len(rank, to)), lay_out(outputs, &|from| len(from, rank)));
            match (in_place, inputs.len(), outputs.len()) {
                (false, ..) | (_, 0, _) | (_, _, 0) => {}
                (_, a, b) if a == b => inputs = outputs.clone(),
                (_, 1, _) => inputs = vec![outputs[rank].clone()],
                _ => outputs = vec![inputs[rank].clone()],
            }
            let mut bytes = vec![0; end + 40];
            random.fill(&mut bytes[..]);
            if let Some((datatype, op)) = case.reduction.map(|it| (it.datatype(), it.op())) {
                for at in inputs.iter().flat_map(|block| block.clone().step_by(unit)) {
                    bytes[at..][..unit].copy_from_slice(
                        &Number::random(random, datatype, op, rank).to_bytes(datatype),
                    );
                }
            }
            Memory { before: bytes.clone(), bytes, inputs, outputs }
        };
        Self { case, ranks: (0..size).map(memory).collect() }
    }

    /// Makes the operands doubles whose sums are not exact.
    pub fn roughen(&mut self, random: &mut StdRng) {
        for memory in &mut self.ranks {
            for at in memory.inputs.iter().flat_map(|block| block.clone().step_by(8)) {
                memory.bytes[at..][..8]
                    .copy_from_slice(&random.random_range(-1e6..1e6f64).to_le_bytes());
            }
        }
    }

    pub fn call(&mut self, rank: usize) -> Call {
        let (Case { kind, reduction, root, is_uneven, .. }, memory) =
            (self.case, &mut self.ranks[rank]);
        let base = memory.bytes.as_mut_ptr();
        let [input, output] = [&memory.inputs, &memory.outputs].map(|blocks| {
            let mut spans =
                blocks.iter().map(|it| Span::new(base.wrapping_add(it.start), it.len()));
            match is_uneven && blocks.len() > 1 {
                true => Blocks::Listed(spans.collect()),
                false => Blocks::Even(spans.next().unwrap_or(Span::EMPTY), blocks.len()),
            }
        });
        Call { kind, reduction, root, is_uneven, input, output }
    }

    pub fn output(&self, rank: usize, block: usize) -> &[u8] {
        &self.ranks[rank].bytes[self.ranks[rank].outputs[block].clone()]
    }

    fn input(&self, rank: usize, block: usize) -> &[u8] {
        &self.ranks[rank].before[self.ranks[rank].inputs[block].clone()]
    }

    fn check_reduced(&self, got: &[u8], block: usize, datatype: Datatype, op: Op) {
        let (size, unit) = (self.ranks.len(), datatype.size());
        for (index, got) in got.chunks(unit).map(|it| Number::from_bytes(it, datatype)).enumerate()
        {
            let operands = (0..size).map(|rank| {
                Number::from_bytes(&self.input(rank, block)[index * unit..][..unit], datatype)
            });
            let wanted = operands.reduce(|a, b| a.combine(b, datatype, op)).unwrap();
            let is_right = if op == Op::Average {
                got.is_average(wanted, size, datatype)
            } else {
                got == wanted
            };
            assert!(
                is_right,
                "element {index} is {got:?}, not {wanted:?}, in {:?} on {size} ranks",
                self.case
            );
        }
    }

    /// Checks that nothing but the outputs has changed.
    pub fn check_bounds(&self) {
        for Memory { bytes, before, outputs, .. } in &self.ranks {
            let mut restored = bytes.clone();
            outputs.iter().for_each(|it| restored[it.clone()].copy_from_slice(&before[it.clone()]));
            assert!(restored == *before, "{:?} wrote outside its output", self.case);
        }
    }

    pub fn check(&self) {
        self.check_bounds();
        let Case { kind, root, .. } = self.case;
        for (rank, block) in self
            .ranks
            .iter()
            .enumerate()
            .flat_map(|(rank, it)| (0..it.outputs.len()).map(move |block| (rank, block)))
        {
            let wanted = match (kind, self.case.reduction) {
                (Kind::AllReduce, _) if rank > 0 => self.output(0, 0),
                (_, Some(how)) => {
                    let own = if kind == Kind::ReduceScatter { rank } else { 0 };
                    self.check_reduced(self.output(rank, 0), own, how.datatype(), how.op());
                    continue;
                }
                (Kind::Broadcast, _) => self.input(root, 0),
                (Kind::Scatter, _) => self.input(root, rank),
                (Kind::AllToAll, _) => self.input(block, rank),
                _ => self.input(block, 0),
            };
            assert!(
                self.output(rank, block) == wanted,
                "block {block} of rank {rank} of {} in {:?}",
                self.ranks.len(),
                self.case
            );
        }
    }
}
