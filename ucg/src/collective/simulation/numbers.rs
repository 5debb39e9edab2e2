//! The model's arithmetic, which shares nothing with the kernels.
//!
//! Its floats are small whole numbers, whose sums and products are exact in any order.

use half::{bf16, f16};
use rand::prelude::*;

use crate::collective::arithmetic::{Datatype, Op};
use Datatype::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// Its bits, at the high end.
    Integer(u128),
    Float(f64, f64),
}

fn part(datatype: Datatype) -> Option<Datatype> {
    match datatype {
        ComplexF32 => Some(F32),
        ComplexF64 => Some(F64),
        ComplexLongDouble => Some(LongDouble),
        _ => None,
    }
}

fn is_integer(datatype: Datatype) -> bool {
    (datatype as usize) <= U128 as usize
}

/// Where a `long double` has its sign and exponent, and whether its leading one is written.
const WIDE: (u32, u32) = if cfg!(target_arch = "x86_64") { (64, 1) } else { (112, 0) };

fn widen(value: f64) -> u128 {
    let (bits, (top, one)) = (u128::from(value.to_bits()), WIDE);
    let fraction = u128::from(one) << 52 | bits & ((1 << 52) - 1);
    let magnitude = ((bits >> 52 & 0x7ff) + 15360) << top | fraction << (top - one - 52);
    (bits >> 63) << (top + 15) | if value == 0.0 { 0 } else { magnitude }
}

fn narrow(bits: u128) -> f64 {
    let (top, one) = WIDE;
    let Some(exponent) = (bits >> top & 0x7fff).checked_sub(15360) else { return 0.0 };
    let fraction = bits >> (top - one - 52) & ((1 << 52) - 1);
    f64::from_bits(((bits >> (top + 15) & 1) << 63 | exponent << 52 | fraction) as u64)
}

impl Number {
    /// An operand of `rank`'s.
    pub fn random(random: &mut StdRng, datatype: Datatype, op: Op, rank: usize) -> Self {
        if is_integer(datatype) {
            // Logical operations need zeros, and products odd numbers.
            let bits = random.random::<u128>() | u128::from(op == Op::Product);
            let is_zero = op != Op::Product
                && random.random_ratio(1, if op == Op::LogicalAnd { 40 } else { 3 });
            return Self::Integer(if is_zero { 0 } else { bits << (128 - 8 * datatype.size()) });
        }
        let [re, im] = match op {
            Op::Product if rank >= 3 => [*[-1.0, 1.0].choose(random).unwrap(), 0.0],
            _ => [(); 2].map(|()| random.random_range(-3..=3).into()),
        };
        Self::Float(re, if part(datatype).is_some() { im } else { 0.0 })
    }

    pub fn to_bytes(self, datatype: Datatype) -> Vec<u8> {
        let bits = match (self, datatype, part(datatype)) {
            (Self::Float(re, im), _, Some(part)) => {
                return [re, im].map(|it| Self::Float(it, 0.0).to_bytes(part)).concat();
            }
            (Self::Integer(bits), ..) => bits >> (128 - 8 * datatype.size()),
            (Self::Float(it, _), F16, _) => f16::from_f64(it).to_bits().into(),
            (Self::Float(it, _), Bf16, _) => bf16::from_f64(it).to_bits().into(),
            (Self::Float(it, _), F32, _) => (it as f32).to_bits().into(),
            (Self::Float(it, _), F64, _) => it.to_bits().into(),
            (Self::Float(it, _), ..) => widen(it),
        };
        bits.to_le_bytes()[..datatype.size()].to_vec()
    }

    pub fn from_bytes(bytes: &[u8], datatype: Datatype) -> Self {
        let bits = |bytes: &[u8]| {
            bytes.iter().rev().fold(0u128, |bits, &byte| bits << 8 | u128::from(byte))
        };
        let real = |bits: u128, datatype| match datatype {
            F16 => f16::from_bits(bits as u16).into(),
            Bf16 => bf16::from_bits(bits as u16).into(),
            F32 => f32::from_bits(bits as u32).into(),
            F64 => f64::from_bits(bits as u64),
            _ => narrow(bits),
        };
        let (re, im) = bytes.split_at(bytes.len() / 2);
        match part(datatype) {
            Some(part) => Self::Float(real(bits(re), part), real(bits(im), part)),
            None if is_integer(datatype) => Self::Integer(bits(bytes) << (128 - 8 * bytes.len())),
            None => Self::Float(real(bits(bytes), datatype), 0.0),
        }
    }

    pub fn combine(self, other: Self, datatype: Datatype, op: Op) -> Self {
        let (unused, is_signed) =
            (128 - 8 * datatype.size().min(16), (datatype as usize) <= I128 as usize);
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(match op {
                Op::Sum | Op::Average => a.wrapping_add(b),
                Op::Product => a.wrapping_mul(b >> unused),
                Op::Max if is_signed => (a as i128).max(b as i128) as u128,
                Op::Min if is_signed => (a as i128).min(b as i128) as u128,
                Op::Max => a.max(b),
                Op::Min => a.min(b),
                Op::LogicalAnd => u128::from(a != 0 && b != 0) << unused,
                Op::LogicalOr => u128::from(a != 0 || b != 0) << unused,
                Op::LogicalXor => u128::from((a != 0) != (b != 0)) << unused,
                Op::BitAnd => a & b,
                Op::BitOr => a | b,
                Op::BitXor => a ^ b,
            }),
            (Self::Float(a, i), Self::Float(b, j)) => match op {
                Op::Product => Self::Float(a * b - i * j, a * j + i * b),
                Op::Max => Self::Float(a.max(b), 0.0),
                Op::Min => Self::Float(a.min(b), 0.0),
                _ => Self::Float(a + b, i + j),
            },
            _ => unreachable!("both have one type"),
        }
    }

    /// Whether it is `sum / ranks`, rounded to the type.
    pub fn is_average(self, sum: Self, ranks: usize, datatype: Datatype) -> bool {
        let (Self::Float(a, i), Self::Float(b, j)) = (self, sum) else { return false };
        let precision = match part(datatype).unwrap_or(datatype) {
            Bf16 => 8,
            F16 => 11,
            F32 => 24,
            _ => 52,
        };
        let is_near =
            |got: f64, exact: f64| (got - exact).abs() <= exact.abs() * 0.5f64.powi(precision);
        is_near(a, b / ranks as f64) && is_near(i, j / ranks as f64)
    }
}
