//! The kernels of `transports/cuda/src/reduce`, whose names say what they compute.

use std::cmp::Ordering::{Greater, Less};

use half::{bf16, f16};

use crate::address_space::Span;
use crate::status::undefined;

const SCALARS: [&str; 4] = ["Signed", "Unsigned", "Float", "BrainFloat"];
const OPERATIONS: [&str; 10] =
    ["Sum", "Product", "Max", "Min", "LogicalAnd", "LogicalOr", "LogicalXor", "And", "Or", "Xor"];
const BUFFERS: usize = 32;
/// Two counts, the bytes that go as vectors, all the bytes, the sources and the targets.
pub const TASK_WORDS: usize = 3 + 2 * BUFFERS;

#[derive(Clone, Copy)]
pub struct Formula {
    scalar: &'static str,
    size: usize,
    operation: &'static str,
}

impl Formula {
    /// A number for the kernel of this name, which is not zero.
    pub fn number(name: &[u8]) -> Option<usize> {
        let named = |it: Self| format!("ucr_reduce_{}_{}_{}", it.scalar, it.size, it.operation);
        (0..1 << 10)
            .find(|&number| Self::numbered(number).is_some_and(|it| named(it).as_bytes() == name))
    }

    pub fn numbered(number: usize) -> Option<Self> {
        let size = Some(number & 15).filter(|size| size.is_power_of_two())?;
        Some(Self {
            scalar: SCALARS[number >> 4 & 3],
            size,
            operation: OPERATIONS.get(number >> 6)?,
        })
    }

    fn combine(self, a: u64, b: u64) -> u64 {
        let (is_float, unused) = (self.scalar.ends_with("Float"), 64 - 8 * self.size);
        let value = |bits: u64| match (self.scalar, self.size) {
            ("BrainFloat", _) => bf16::from_bits(bits as u16).into(),
            (_, 2) => f16::from_bits(bits as u16).into(),
            (_, 4) => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits),
        };
        let bits = |value: f64| match (self.scalar, self.size) {
            ("BrainFloat", _) => bf16::from_f32(value as f32).to_bits().into(),
            (_, 2) => f16::from_f32(value as f32).to_bits().into(),
            (_, 4) => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        };
        let order = || match self.scalar {
            "Signed" => Some(((b << unused) as i64).cmp(&((a << unused) as i64))),
            "Unsigned" => Some((b << unused).cmp(&(a << unused))),
            _ => value(b).partial_cmp(&value(a)),
        };
        match self.operation {
            "Sum" if is_float => bits(value(a) + value(b)),
            "Product" if is_float => bits(value(a) * value(b)),
            "Sum" => a.wrapping_add(b),
            "Product" => a.wrapping_mul(b),
            "Max" if order() == Some(Greater) => b,
            "Min" if order() == Some(Less) => b,
            "Max" | "Min" => a,
            "LogicalAnd" => (a != 0 && b != 0).into(),
            "LogicalOr" => (a != 0 || b != 0).into(),
            "LogicalXor" => ((a != 0) != (b != 0)).into(),
            "And" => a & b,
            "Or" => a | b,
            _ => a ^ b,
        }
    }

    pub fn run(self, task: &[usize], reach: impl Fn(usize, usize) -> Vec<Span>) {
        let (sources, targets) =
            (&task[3..][..task[0] & 0xffff_ffff], &task[3 + BUFFERS..][..task[0] >> 32]);
        let (alignment, len) =
            (if task[1] > 0 { (4 * self.size).min(16) } else { self.size }, task[2]);
        if sources.iter().chain(targets).any(|address| address % alignment != 0) {
            undefined("a kernel made a misaligned access");
        }
        let read = |&address: &usize| {
            let mut bytes = vec![0u8; len];
            crate::copy::between(
                &[Span::pageable(bytes.as_mut_ptr() as usize, len)],
                &reach(address, len),
            );
            bytes
        };
        let word =
            |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let result = sources.iter().map(read).reduce(|mut sum, next| {
            for (a, b) in sum.chunks_mut(self.size).zip(next.chunks(self.size)) {
                a.copy_from_slice(&self.combine(word(a), word(b)).to_le_bytes()[..self.size]);
            }
            sum
        });
        let result = result.unwrap_or_else(|| undefined("a reduction has no source"));
        for &target in targets {
            crate::copy::between(
                &reach(target, len),
                &[Span::pageable(result.as_ptr() as usize, len)],
            );
        }
    }
}
