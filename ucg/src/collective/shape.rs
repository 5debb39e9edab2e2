//! What a call's schedule depends on: all of it but its addresses.

use ucs::Span;

use super::call::{Blocks, Call, Kind};
use super::schedule::{Area, Region};

/// The lengths of a rank's blocks.
enum Lens {
    /// A length and a count.
    Even(usize, usize),
    Listed(Vec<usize>),
}

impl Lens {
    fn of(blocks: &Blocks, window: Window) -> Self {
        match blocks {
            Blocks::Even(first, count) => Self::Even(window.of(*first).len, *count),
            Blocks::Listed(all) => Self::Listed(all.iter().map(|it| window.of(*it).len).collect()),
        }
    }

    #[inline(always)]
    fn are_of(&self, blocks: &Blocks, window: Window) -> bool {
        match (self, blocks) {
            (Self::Even(len, count), Blocks::Even(first, blocks)) => {
                (*len, count) == (window.of(*first).len, blocks)
            }
            (Self::Listed(lens), Blocks::Listed(all)) => {
                lens.iter().copied().eq(all.iter().map(|it| window.of(*it).len))
            }
            _ => false,
        }
    }

    fn regions(&self, area: fn(u32) -> Area) -> Vec<Region> {
        let region = |(index, len)| Region::whole(area(index as u32), len);
        match self {
            &Self::Even(len, count) => (0..count).map(|index| region((index, len))).collect(),
            Self::Listed(lens) => lens.iter().copied().enumerate().map(region).collect(),
        }
    }
}

/// The bytes of each block that one schedule deals with. Long data takes several, which bounds the
/// memory for steps and scratch, and lets a GPU's copies overlap the rest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Window {
    pub skip: usize,
    pub len: usize,
}

impl Window {
    pub const WHOLE: Self = Self { skip: 0, len: usize::MAX };

    #[inline(always)]
    pub fn of(self, block: Span) -> Span {
        block.skip(self.skip).take(self.len)
    }
}

/// What a schedule depends on, beside the ranks and the lengths.
#[derive(Clone, Copy)]
pub struct Form {
    pub kind: Kind,
    pub root: usize,
    pub unit: usize,
    pub is_average: bool,
    pub is_uneven: bool,
    /// Whether it is an all-to-all whose output is its input.
    pub overwrites: bool,
}

#[inline(always)]
fn overwrites(call: &Call) -> bool {
    call.kind == Kind::AllToAll && call.input == call.output
}

/// One window of a call, without its addresses.
pub struct Shape {
    code: usize,
    form: Form,
    input: Lens,
    output: Lens,
}

impl Shape {
    pub fn of(call: &Call, window: Window) -> Self {
        let Call { kind, root, is_uneven, .. } = *call;
        let form = Form {
            kind,
            root,
            unit: call.unit(),
            is_average: call.is_average(),
            is_uneven,
            overwrites: overwrites(call),
        };
        Self {
            code: call.code(),
            form,
            input: Lens::of(&call.input, window),
            output: Lens::of(&call.output, window),
        }
    }

    #[inline(always)]
    pub fn is_of(&self, call: &Call, window: Window) -> bool {
        self.code == call.code()
            && self.form.overwrites == overwrites(call)
            && self.input.are_of(&call.input, window)
            && self.output.are_of(&call.output, window)
    }

    /// As [`Shape::is_of`] for all of a call, where it is known to be even and not an all-to-all.
    #[inline(always)]
    pub fn is_of_even(&self, call: &Call) -> bool {
        let are_of = |lens: &Lens, blocks: &Blocks| {
            matches!((lens, blocks), (Lens::Even(len, count), Blocks::Even(first, blocks))
                if (*len, count) == (first.len, blocks))
        };
        self.code == call.code()
            && are_of(&self.input, &call.input)
            && are_of(&self.output, &call.output)
    }

    pub fn form(&self) -> Form {
        self.form
    }

    pub fn inputs(&self) -> Vec<Region> {
        self.input.regions(Area::Input)
    }

    pub fn outputs(&self) -> Vec<Region> {
        self.output.regions(Area::Output)
    }
}
