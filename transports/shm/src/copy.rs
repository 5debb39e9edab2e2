//! Copies into a ring, and the hint that readies its cache lines for them.

use std::arch::asm;
use std::ptr;

use ucs::Span;

use crate::ring::CACHE_LINE;

/// Copies up to 128 bytes with no call, so that its caller need not save registers.
///
/// # Safety
/// `from` is readable and at most 128 bytes long, and `to` has room for it elsewhere.
#[inline(always)]
pub(crate) unsafe fn short(from: Span, to: *mut u8) {
    // SAFETY: each arm stays within `from.len` bytes, for which the caller vouches.
    unsafe {
        if from.len > 16 {
            match from.len {
                ..=32 => ends::<16>(from, to),
                33..=64 => ends::<32>(from, to),
                _ => ends::<64>(from, to),
            }
        } else if from.len >= 8 {
            ends::<8>(from, to);
        } else if from.len >= 4 {
            ends::<4>(from, to);
        } else if from.len >= 2 {
            ends::<2>(from, to);
        } else if from.len == 1 {
            ends::<1>(from, to);
        }
    }
}

/// Copies `N` to `2 * N` bytes as two moves that may overlap.
#[inline(always)]
unsafe fn ends<const N: usize>(from: Span, to: *mut u8) {
    // SAFETY: as for `short`, and there are at least `N` bytes.
    unsafe {
        ptr::copy_nonoverlapping(from.address.add(from.len - N), to.add(from.len - N), N);
        ptr::copy_nonoverlapping(from.address, to, N);
    }
}

/// Asks the processor to take the cache lines of `span` for writing. No byte changes.
#[inline(always)]
pub(crate) fn claim(span: Span) {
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
