//! The hint that readies a ring's cache lines for a copy.

use std::arch::asm;

use ucs::Span;

use super::CACHE_LINE;

/// Asks the processor to take the cache lines of `span` for writing. No byte changes.
#[inline(always)]
pub fn claim(span: Span) {
    for offset in (0..span.len).step_by(CACHE_LINE as usize) {
        let line = span.address.wrapping_add(offset);
        // SAFETY: a prefetch is a hint, which never faults.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}
