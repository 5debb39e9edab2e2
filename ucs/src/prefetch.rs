//! The hints that ready cache lines for a copy. No byte changes.

use std::arch::asm;

use crate::Span;

const CACHE_LINE: usize = 64;

macro_rules! each_line {
    ($span:expr, x86_64: $x86:literal, aarch64: $arm:literal) => {
        for offset in (0..$span.len).step_by(CACHE_LINE) {
            let line = $span.address.wrapping_add(offset);
            // SAFETY: a prefetch is a hint, which never faults.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86, in(reg) line, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($arm, in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    };
}

/// Asks the processor to take the cache lines of `span` for writing.
#[inline(always)]
pub fn claim(span: Span) {
    each_line!(span, x86_64: "prefetchw [{}]", aarch64: "prfm pstl1keep, [{}]");
}

/// Asks for them to be read.
#[inline(always)]
pub fn fetch(span: Span) {
    each_line!(span, x86_64: "prefetcht0 [{}]", aarch64: "prfm pldl1keep, [{}]");
}
