//! One loop over two vectors, compiled for each type, operation and set of vector instructions.

use std::sync::LazyLock;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use half::{bf16, f16};
use ucs::Span;

use super::{Complex, Datatype, Kernel, Op, wide};

/// An operation on two elements.
trait Combine {
    type Element: Copy;

    fn combine(a: Self::Element, b: Self::Element) -> Self::Element;
}

/// A group of elements is loaded before any is stored, so the loop is vectorised although `to` may
/// be an operand.
#[inline(always)]
unsafe fn apply<C: Combine, const LANES: usize>(
    to: *mut u8,
    a: *const u8,
    b: *const u8,
    len: usize,
) {
    #[inline(always)]
    unsafe fn groups<C: Combine, const N: usize>(
        (to, a, b, len): (*mut u8, *const u8, *const u8, usize),
        mut at: usize,
    ) -> usize {
        while len - at >= N * size_of::<C::Element>() {
            // SAFETY: the group lies within `len` bytes.
            unsafe {
                let [mut a, b] =
                    [a, b].map(|it| it.add(at).cast::<[C::Element; N]>().read_unaligned());
                for lane in 0..N {
                    a[lane] = C::combine(a[lane], b[lane]);
                }
                to.add(at).cast::<[C::Element; N]>().write_unaligned(a);
            }
            // Or the compiler vectorises across groups too, with gathers that are five times as
            // slow.
            compiler_fence(SeqCst);
            at += N * size_of::<C::Element>();
        }
        at
    }
    // SAFETY: as for a `Kernel`.
    unsafe { groups::<C, 1>((to, a, b, len), groups::<C, LANES>((to, a, b, len), 0)) };
}

fn widest<C: Combine, const LANES: usize>() -> Kernel {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! if_present {
            ($($feature:tt),+) => {
                if $(is_x86_feature_detected!($feature))&&+ {
                    $(#[target_feature(enable = $feature)])+
                    unsafe fn with<C: Combine, const LANES: usize>(
                        to: *mut u8, a: *const u8, b: *const u8, len: usize,
                    ) {
                        // SAFETY: as for a `Kernel`.
                        unsafe { apply::<C, LANES>(to, a, b, len) }
                    }
                    return with::<C, LANES>;
                }
            };
        }
        if_present!("avx512bw", "avx512dq", "avx512vl");
        if_present!("avx2", "f16c");
    }
    apply::<C, LANES>
}

macro_rules! kernel {
    ($type:ty, |$a:ident, $b:ident| $result:expr) => {{
        struct This;
        impl Combine for This {
            type Element = $type;

            #[inline(always)]
            fn combine($a: $type, $b: $type) -> $type {
                $result
            }
        }
        Some(widest::<This, { 128 / size_of::<$type>() }>())
    }};
}

macro_rules! ordered {
    ($type:ty, $op:expr, $otherwise:expr) => {
        match $op {
            Op::Max => kernel!($type, |a, b| if b > a { b } else { a }),
            Op::Min => kernel!($type, |a, b| if b < a { b } else { a }),
            _ => $otherwise,
        }
    };
}

macro_rules! unsigned {
    ($type:ty, $op:expr) => {
        match $op {
            Op::Sum => kernel!($type, |a, b| a.wrapping_add(b)),
            Op::Product => kernel!($type, |a, b| a.wrapping_mul(b)),
            Op::LogicalAnd => kernel!($type, |a, b| ((a != 0) & (b != 0)).into()),
            Op::LogicalOr => kernel!($type, |a, b| ((a | b) != 0).into()),
            Op::LogicalXor => kernel!($type, |a, b| ((a != 0) ^ (b != 0)).into()),
            op => ordered!($type, op, bitwise(op)),
        }
    };
}

macro_rules! float {
    ($type:ty, $op:expr) => {
        match $op {
            Op::Sum | Op::Average => kernel!($type, |a, b| a + b),
            Op::Product => kernel!($type, |a, b| a * b),
            op => ordered!($type, op, None),
        }
    };
}

macro_rules! complex {
    ($type:ty, $op:expr, $part:expr) => {
        match $op {
            Op::Sum | Op::Average => choose($part, Op::Sum),
            Op::Product => kernel!(Complex<$type>, |a, b| Complex {
                re: a.re * b.re - a.im * b.im,
                im: a.re * b.im + a.im * b.re,
            }),
            _ => None,
        }
    };
}

fn bitwise(op: Op) -> Option<Kernel> {
    match op {
        Op::BitAnd => kernel!(u8, |a, b| a & b),
        Op::BitOr => kernel!(u8, |a, b| a | b),
        Op::BitXor => kernel!(u8, |a, b| a ^ b),
        _ => None,
    }
}

fn choose(datatype: Datatype, op: Op) -> Option<Kernel> {
    use Datatype::*;
    match datatype {
        U8 => unsigned!(u8, op),
        U16 => unsigned!(u16, op),
        U32 => unsigned!(u32, op),
        U64 => unsigned!(u64, op),
        U128 => unsigned!(u128, op),
        I8 => ordered!(i8, op, choose(U8, op)),
        I16 => ordered!(i16, op, choose(U16, op)),
        I32 => ordered!(i32, op, choose(U32, op)),
        I64 => ordered!(i64, op, choose(U64, op)),
        I128 => ordered!(i128, op, choose(U128, op)),
        F16 => float!(f16, op),
        Bf16 => float!(bf16, op),
        F32 => float!(f32, op),
        F64 => float!(f64, op),
        ComplexF32 => complex!(f32, op, F32),
        ComplexF64 => complex!(f64, op, F64),
        LongDouble => wide::real(op),
        ComplexLongDouble => wide::complex(op),
    }
}

/// The fastest code that this processor runs, if the type has the operation.
#[inline]
pub fn find(datatype: Datatype, op: Op) -> Option<Kernel> {
    static TABLE: LazyLock<[[Option<Kernel>; Op::ALL.len()]; Datatype::ALL.len()]> =
        LazyLock::new(|| Datatype::ALL.map(|datatype| Op::ALL.map(|op| choose(datatype, op))));
    TABLE[datatype as usize][op as usize]
}

/// # Safety
/// `sums` is writable host memory.
pub unsafe fn divide(datatype: Datatype, sums: Span, by: usize) {
    unsafe fn each<T>(sums: Span, change: impl Fn(T) -> T) {
        for index in 0..sums.len / size_of::<T>() {
            // SAFETY: the element lies within the span.
            unsafe {
                let element = sums.address.cast::<T>().add(index);
                element.write_unaligned(change(element.read_unaligned()));
            }
        }
    }
    use Datatype::*;
    // SAFETY: passed on to the caller.
    unsafe {
        match datatype {
            F16 => each(sums, |it: f16| f16::from_f32(it.to_f32() / by as f32)),
            Bf16 => each(sums, |it: bf16| bf16::from_f32(it.to_f32() / by as f32)),
            F32 | ComplexF32 => each(sums, |it: f32| it / by as f32),
            F64 | ComplexF64 => each(sums, |it: f64| it / by as f64),
            LongDouble | ComplexLongDouble => wide::divide(sums, by),
            _ => unreachable!("integers have no average"),
        }
    }
}
