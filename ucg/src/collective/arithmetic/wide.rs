//! C's `long double`, which Rust lacks. Its arithmetic is in `wide.c`.

use ucs::Span;

use super::{Kernel, Op};

macro_rules! in_c {
    ($name:ident) => {{
        unsafe extern "C" {
            fn $name(to: *mut u8, a: *const u8, b: *const u8, len: usize);
        }
        // SAFETY: it has a `Kernel`'s contract.
        Some(|to, a, b, len| unsafe { $name(to, a, b, len) })
    }};
}

pub fn real(op: Op) -> Option<Kernel> {
    match op {
        Op::Sum | Op::Average => in_c!(ucg_wide_sum),
        Op::Product => in_c!(ucg_wide_product),
        Op::Max => in_c!(ucg_wide_max),
        Op::Min => in_c!(ucg_wide_min),
        _ => None,
    }
}

pub fn complex(op: Op) -> Option<Kernel> {
    match op {
        Op::Sum | Op::Average => real(op),
        Op::Product => in_c!(ucg_wide_complex_product),
        _ => None,
    }
}

/// # Safety
/// `sums` is writable host memory.
pub unsafe fn divide(sums: Span, by: usize) {
    unsafe extern "C" {
        fn ucg_wide_divide(sums: *mut u8, len: usize, by: usize);
    }
    // SAFETY: passed on to the caller.
    unsafe { ucg_wide_divide(sums.address, sums.len, by) }
}
