//! What a reduction's kernel computes, and its PTX.
//!
//! Each result is rounded as the processor would round it, so a reduction gives the same numbers on
//! either.

/// The kind of an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Scalar {
    Signed,
    Unsigned,
    Float,
    BrainFloat,
}

/// How two elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Operation {
    Sum,
    Product,
    Max,
    Min,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    And,
    Or,
    Xor,
}

/// An operation on a type, for which there is a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Formula {
    scalar: Scalar,
    size: usize,
    operation: Operation,
}

use Operation::*;
use Scalar::*;

impl Formula {
    /// One that copies bytes, given a single source.
    pub const COPY: Self = Self { scalar: Unsigned, size: 1, operation: Or };

    /// `size` is an element's bytes.
    pub fn new(scalar: Scalar, size: usize, operation: Operation) -> Option<Self> {
        let is_arithmetic = matches!(operation, Sum | Product | Max | Min);
        match (scalar, size, operation) {
            (Signed | Unsigned, _, And | Or | Xor) => Some(Self { operation, ..Self::COPY }),
            (Signed | Unsigned, 1 | 2 | 4 | 8, _) => Some(Self { scalar, size, operation }),
            (Float, 2 | 4 | 8, _) | (BrainFloat, 2, _) => {
                is_arithmetic.then_some(Self { scalar, size, operation })
            }
            _ => None,
        }
    }

    /// The bytes in an element, to which buffers must be aligned.
    pub fn size(self) -> usize {
        self.size
    }

    /// The bytes in a vector's lane, and how many lanes it has.
    fn vector(self) -> (usize, usize) {
        match (self.operation, self.size) {
            (And | Or | Xor, _) => (4, 4),
            (_, 8) => (8, 2),
            (_, size) => (size, 4),
        }
    }

    pub(super) fn vector_len(self) -> usize {
        self.vector().0 * self.vector().1
    }

    pub(super) fn name(self) -> String {
        format!("ucr_reduce_{:?}_{}_{:?}", self.scalar, self.size, self.operation)
    }

    /// The instructions that combine the register `b` into `a`. An element narrower than 32 bits is
    /// extended to that.
    fn combine(self, a: &str, b: &str) -> String {
        let bits = 8 * self.size.max(4);
        let widen = |to, from| match self.scalar {
            Float => format!("cvt.u16.u32 h, {from}; cvt.f32.f16 {to}, h;"),
            _ => format!("shl.b32 {to}, {from}, 16;"),
        };
        let (before, [x, y], to, after) = match (self.scalar, self.size) {
            (Float, 2) => (
                widen("x", a) + &widen("y", b),
                ["x", "y"],
                "x",
                format!("cvt.rn.f16.f32 h, x; cvt.u32.u16 {a}, h;"),
            ),
            // To the nearest, ties to even. Adding would carry a NaN into the sign.
            (BrainFloat, _) => (
                widen("x", a) + &widen("y", b),
                ["x", "y"],
                "x",
                format!(
                    "setp.nan.f32 q, x, x; bfe.u32 y, x, 16, 1; add.u32 x, x, y; add.u32 x, x, 32767; \
                     shr.u32 x, x, 16; selp.b32 {a}, 32704, x, q;"
                ),
            ),
            _ => (String::new(), [a, b], a, String::new()),
        };
        let (kind, sum, product) = match self.scalar {
            Signed => ('s', "add", "mul.lo"),
            Unsigned => ('u', "add", "mul.lo"),
            Float | BrainFloat => ('f', "add.rn", "mul.rn"),
        };
        let compute = |how| format!("{before} {how}.{kind}{bits} {to}, {x}, {y}; {after}");
        let select = |how| {
            format!("{before} setp.{how}.{kind}{bits} q, {y}, {x}; selp.b{bits} {a}, {b}, {a}, q;")
        };
        let logical = |how| {
            format!(
                "setp.ne.b{bits} q, {a}, 0; setp.ne.{how}.b{bits} q, {b}, 0, q; selp.b{bits} {a}, 1, 0, q;"
            )
        };
        let bitwise = |how| format!("{how}.b32 {a}, {a}, {b};");
        match self.operation {
            Sum => compute(sum),
            Product => compute(product),
            Max => select("gt"),
            Min => select("lt"),
            LogicalAnd => logical("and"),
            LogicalOr => logical("or"),
            LogicalXor => logical("xor"),
            And => bitwise("and"),
            Or => bitwise("or"),
            Xor => bitwise("xor"),
        }
    }

    /// It ends with a NUL.
    pub(super) fn source(self) -> String {
        let (kernel, each) =
            include_str!("kernel.ptx").split_once("// Below this line:").expect("it has two parts");
        let make_loop = |name: &str, (size, lanes): (usize, usize)| {
            let element = format!("{}{}", if self.scalar == Signed { 's' } else { 'u' }, 8 * size);
            let registers = |letter: char| (0..lanes).map(move |lane| format!("{letter}{lane}"));
            let list = |letter| match registers(letter).collect::<Vec<_>>().join(", ") {
                list if lanes > 1 => format!("{{{list}}}"),
                one => one,
            };
            let combine: String =
                registers('a').zip(registers('b')).map(|(a, b)| self.combine(&a, &b)).collect();
            format!("//{each}")
                .replace("@LOOP@", name)
                .replace("@TYPE@", &if lanes > 1 { format!("v{lanes}.{element}") } else { element })
                .replace("@A@", &list('a'))
                .replace("@B@", &list('b'))
                .replace("@COMBINE@", &combine)
        };
        let filled = (kernel.replace("@NAME@", &self.name()))
            .replace("@BITS@", &(8 * self.size.max(4)).to_string())
            .replace("@VECTOR@", &self.vector_len().to_string())
            .replace("@SIZE@", &self.size.to_string())
            .replace("@VECTORS@", &make_loop("vectors", self.vector()))
            .replace("@ELEMENTS@", &make_loop("elements", (self.size, 1)));
        filled + "\0"
    }
}
