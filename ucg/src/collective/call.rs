//! One rank's part in one collective, on pointers.

use std::fmt;

use ucs::{Result, Span, error};

use super::arithmetic::{Op, Reduction};

/// Which collective it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    ReduceScatter,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 9] = {
        use Kind::*;
        [Barrier, Broadcast, Reduce, AllReduce, ReduceScatter, Gather, Scatter, AllGather, AllToAll]
    };

    /// Its name, as in `all-reduce`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllGather => "all-gather",
            Self::AllToAll => "all-to-all",
        }
    }

    /// Whether it combines elements.
    #[inline]
    pub fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::AllReduce | Self::ReduceScatter)
    }

    /// Whether one rank has a part of its own.
    #[inline]
    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether each rank knows all the lengths, so that all can cut the data into the same windows.
    /// Only such a collective uses shared memory, and a level for each host.
    #[inline]
    pub fn has_windows(self) -> bool {
        !matches!(self, Self::Gather | Self::Scatter | Self::AllToAll)
    }

    /// How many blocks a rank's input and output have.
    #[inline]
    pub fn blocks(self, ranks: usize, is_root: bool) -> [usize; 2] {
        let at_root = usize::from(is_root);
        match self {
            Self::Barrier => [0, 0],
            Self::Broadcast => [at_root, 1 - at_root],
            Self::Reduce => [1, at_root],
            Self::AllReduce => [1, 1],
            Self::ReduceScatter => [ranks, 1],
            Self::Gather => [1, at_root * ranks],
            Self::Scatter => [at_root * ranks, 1],
            Self::AllGather => [1, ranks],
            Self::AllToAll => [ranks, ranks],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A rank's input or output: no block, one, or one for each rank. All are one kind of memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocks {
    /// As many as the number says, one after another. The span is the first.
    Even(Span, usize),
    /// Each has its own place and length.
    Listed(Box<[Span]>),
}

impl Blocks {
    /// No block.
    pub const NONE: Self = Self::Even(Span::EMPTY, 0);

    /// One block.
    #[inline]
    pub fn one(span: Span) -> Self {
        Self::Even(span, 1)
    }

    /// Blocks with these lengths, one after another in `memory`.
    pub(crate) fn cut(memory: Span, lens: impl Iterator<Item = usize>) -> Self {
        let next = |rest: &mut Span, len| Some(std::mem::replace(rest, rest.skip(len)).take(len));
        Self::Listed(lens.scan(memory, next).collect())
    }

    /// How many there are.
    #[inline]
    pub fn count(&self) -> usize {
        match self {
            Self::Even(_, count) => *count,
            Self::Listed(spans) => spans.len(),
        }
    }

    /// One of them. It is empty if there is no such block.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Span {
        match self {
            &Self::Even(Span { address, len }, count) if index < count => {
                Span { address: address.wrapping_add(index * len), len }
            }
            Self::Even(..) => Span::EMPTY,
            Self::Listed(spans) => spans.get(index).copied().unwrap_or(Span::EMPTY),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Span> + Clone {
        (0..self.count()).map(|index| self.get(index))
    }

    #[inline]
    pub(super) fn longest(&self) -> usize {
        match self {
            Self::Even(first, _) => first.len,
            Self::Listed(spans) => spans.iter().map(|it| it.len).max().unwrap_or(0),
        }
    }

    /// The first that has any bytes, whose kind of memory is that of all.
    #[inline]
    pub(super) fn sample(&self) -> Span {
        match self {
            &Self::Even(first, count) => Span { len: first.len * count, ..first },
            Self::Listed(spans) => {
                spans.iter().copied().find(|it| it.len > 0).unwrap_or(Span::EMPTY)
            }
        }
    }

    /// Blocks of the same lengths, one after another in `memory`.
    pub(super) fn laid_in(&self, memory: Span) -> Self {
        match self {
            &Self::Even(first, count) => Self::Even(memory.take(first.len), count),
            Self::Listed(all) => Self::cut(memory, all.iter().map(|it| it.len)),
        }
    }

    /// All as one span, if each follows the last.
    pub(super) fn joined(&self) -> Option<Span> {
        let mut filled = self.iter().filter(|it| it.len > 0);
        let first = filled.next().unwrap_or(Span::EMPTY);
        filled.try_fold(first, |all, next| {
            (next.address == all.address.wrapping_add(all.len))
                .then_some(Span { len: all.len + next.len, ..all })
        })
    }
}

/// One rank's arguments. [`Kind::blocks`] says how many blocks it has.
///
/// To work in place, give the same memory as a block of the input and as the block of the output
/// that takes its place.
#[derive(Clone, Debug)]
pub struct Call {
    /// Which collective it is.
    pub kind: Kind,
    /// How elements are combined, if they are.
    pub reduction: Option<Reduction>,
    /// The root, or 0 where there is none.
    pub root: usize,
    /// Whether the ranks' blocks may differ in length, as in MPI's `v` forms.
    pub is_uneven: bool,
    /// What is read.
    pub input: Blocks,
    /// What is written.
    pub output: Blocks,
}

impl Call {
    /// A call with no root and no reduction, whose blocks are even.
    #[inline]
    pub fn new(kind: Kind, input: Blocks, output: Blocks) -> Self {
        Self { kind, reduction: None, root: 0, is_uneven: false, input, output }
    }

    /// Fails unless it makes sense for `rank` of `ranks`.
    pub(super) fn check(&self, rank: usize, ranks: usize) -> Result<()> {
        let Self { kind, input, output, .. } = self;
        let counts = [input.count(), output.count()];
        if self.root >= ranks || counts != kind.blocks(ranks, rank == self.root) {
            return Err(
                self.invalid(format_args!("it has no root {} or lacks a buffer", self.root))
            );
        }
        let own = |blocks: &Blocks| blocks.get(if blocks.count() > 1 { rank } else { 0 }).len;
        let (given, room) = (own(input), own(output));
        if given != room && !counts.contains(&0) {
            return Err(
                self.invalid(format_args!("its own block has {given} bytes, and room for {room}"))
            );
        }
        let is_listed = |blocks| matches!(blocks, &Blocks::Listed(_));
        let mask = self.unit() - 1;
        let is_whole = match input {
            Blocks::Even(first, _) => first.len & mask == 0,
            Blocks::Listed(spans) => spans.iter().all(|it| it.len & mask == 0),
        };
        if kind.reduces() != self.reduction.is_some()
            || !is_whole
            || (!self.is_uneven && (is_listed(input) || is_listed(output)))
        {
            return Err(self.invalid(format_args!("its blocks do not suit its type and operation")));
        }
        Ok(())
    }

    #[cold]
    fn invalid(&self, reason: fmt::Arguments) -> ucs::Error {
        error!(InvalidInput, "this {} is not valid: {reason}", self.kind)
    }

    /// The bytes that are never parted.
    #[inline]
    pub(super) fn unit(&self) -> usize {
        self.reduction.map_or(1, |it| it.datatype().size())
    }

    #[inline]
    pub(super) fn is_average(&self) -> bool {
        self.reduction.is_some_and(|it| it.op() == Op::Average)
    }

    /// The length of the longest block.
    #[inline]
    pub(super) fn longest(&self) -> usize {
        self.input.longest().max(self.output.longest())
    }

    /// Its kind, type, operation and root as one number.
    #[inline(always)]
    pub(super) fn code(&self) -> usize {
        let how = self.reduction.map_or(0, |it| it.code());
        (self.root.min(u32::MAX as usize) << 32)
            | (how as usize) << 16
            | usize::from(self.is_uneven) << 8
            | self.kind as usize
    }

    /// A hash of what all ranks must agree on.
    pub(super) fn signature(&self) -> u64 {
        let lens = match (self.is_uneven, self.kind) {
            (true, Kind::ReduceScatter) => self.input.iter().map(|it| it.len as u64).fold(0, mix),
            (true, Kind::AllGather) => self.output.iter().map(|it| it.len as u64).fold(0, mix),
            (true, kind) if !kind.has_windows() => 0,
            _ => self.longest() as u64,
        };
        mix(mix(1, self.code() as u64), lens)
    }
}

/// Adds a word to a hash, whose high bits are the best.
#[inline(always)]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(26) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
