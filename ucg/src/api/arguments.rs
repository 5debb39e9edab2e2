//! Turning a collective's arguments and its two buffers into a call on blocks.

use ucs::{Result, Span, error};

use crate::collective::{Blocks, Call, Datatype, Element, Kind, Op, Reduction};

#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    kind: Kind,
    datatype: Datatype,
    op: Option<Op>,
    root: usize,
    /// The elements in each block of the input and of the output, if they are uneven.
    counts: [Option<&'a [usize]>; 2],
}

impl<'a> Arguments<'a> {
    pub fn new<T: Element>(kind: Kind) -> Self {
        Self { kind, datatype: T::DATATYPE, op: None, root: 0, counts: [None; 2] }
    }

    pub fn at(self, root: usize) -> Self {
        Self { root, ..self }
    }

    pub fn by(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    pub fn with_counts(self, input: &'a [usize], output: &'a [usize]) -> Self {
        Self { counts: [Some(input), Some(output)], ..self }
    }

    /// A buffer as one block for each of the `ranks`.
    fn divide(&self, buffer: Span, counts: Option<&[usize]>, ranks: usize) -> Result<Blocks> {
        let (kind, size) = (self.kind, self.datatype.size());
        let elements = buffer.len / size;
        let Some(counts) = counts else {
            return match elements % ranks {
                0 => Ok(Blocks::Even(buffer.take(buffer.len / ranks), ranks)),
                _ => Err(error!(
                    InvalidInput,
                    "this {kind} cannot divide {elements} elements among {ranks} ranks"
                )),
            };
        };
        if counts.len() != ranks
            || counts.iter().try_fold(0, |sum: usize, &it| sum.checked_add(it)) != Some(elements)
        {
            return Err(error!(
                InvalidInput,
                "this {kind} needs {ranks} counts that add up to {elements}"
            ));
        }
        Ok(Blocks::cut(buffer, counts.iter().map(|count| count * size)))
    }

    /// There is no `input` if the output holds it.
    pub fn call(
        &self,
        rank: usize,
        ranks: usize,
        input: Option<Span>,
        output: Span,
    ) -> Result<Call> {
        let Self { kind, root, .. } = *self;
        // Two ranks stand for any number, as one rank's single block must be told from a block for
        // each.
        let (sides, buffers) = (kind.blocks(2, rank == root), [input.unwrap_or(output), output]);
        let side = |index: usize| match sides[index] {
            0 => Ok(Blocks::NONE),
            1 => Ok(Blocks::one(buffers[index])),
            _ => self.divide(buffers[index], self.counts[index], ranks),
        };
        let blocks = match (input, sides, [side(0)?, side(1)?]) {
            (None, [1, 2], [_, all]) => [Blocks::one(all.get(rank)), all],
            (None, [2, 1], [all, _]) => [all.clone(), Blocks::one(all.get(rank))],
            (None, [2, 2], [all, other]) if all != other => {
                return Err(error!(
                    InvalidInput,
                    "an all-to-all in place sends as much as it receives"
                ));
            }
            (.., blocks) => blocks,
        };
        let ([input, output], is_uneven) = (blocks, self.counts[0].is_some());
        let reduction = self.op.map(|op| Reduction::new(self.datatype, op)).transpose()?;
        Ok(Call { kind, reduction, root, is_uneven, input, output })
    }
}
