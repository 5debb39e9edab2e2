//! Copies of bytes that are on their way from one core to another.
//!
//! The C library tunes `memcpy` for memory that one core has to itself. Its `rep movsb` reads lines
//! that another core wrote at half the speed of a plain vector loop on AMD's processors, and it
//! decides to bypass the cache by the length of one call, which for a fragment is always short.

use crate::Span;

/// Below this length `memcpy` is a vector loop itself.
const LONG: usize = 2048;

impl Span {
    /// As [`Span::copy_to`], for bytes that another core has just written.
    ///
    /// # Safety
    /// As for [`Span::copy_to`].
    #[inline(always)]
    pub unsafe fn relay_to(self, to: Span) -> usize {
        let from = self.take(to.len);
        // SAFETY: passed on to the caller.
        unsafe {
            match from.len {
                ..=128 => from.copy_short(to.address),
                129..LONG => _ = from.copy_to(to),
                _ => _ = copy::<false>(from, to),
            }
        }
        from.len
    }

    /// As [`Span::relay_to`], but the bytes go to memory and stay out of the caches. Later stores are
    /// ordered after them as usual.
    ///
    /// # Safety
    /// As for [`Span::copy_to`].
    #[inline]
    pub unsafe fn stream_to(self, to: Span) -> usize {
        let from = self.take(to.len);
        // SAFETY: passed on to the caller.
        unsafe { if from.len < LONG { from.copy_to(to) } else { copy::<true>(from, to) } }
    }
}

/// # Safety
/// As for [`Span::copy_to`]. `from` is at least [`LONG`] bytes, and fits.
unsafe fn copy<const BYPASS: bool>(from: Span, to: Span) -> usize {
    // SAFETY: passed on to the caller, and the processor has the instructions.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if std::is_x86_feature_detected!("avx2") {
            by_lines::<BYPASS>(from, to.address);
            return from.len;
        }
        from.copy_to(to)
    }
}

/// Fills whole cache lines of the destination, and its two ragged ends with moves that overlap them.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn by_lines<const BYPASS: bool>(from: Span, to: *mut u8) {
    use std::arch::x86_64::*;
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
    const LINE: usize = 64;

    let (first, last) = (to.align_offset(LINE), from.len - LINE);
    // SAFETY: every move lies within `from.len` bytes, and those in the loop are aligned.
    unsafe {
        if first > 0 {
            from.address.copy_to_nonoverlapping(to, LINE);
        }
        let mut offset = first;
        while offset <= last {
            let (source, target) = (from.address.add(offset).cast(), to.add(offset).cast());
            let halves = [_mm256_loadu_si256(source), _mm256_loadu_si256(source.add(1))];
            for (index, half) in halves.into_iter().enumerate() {
                match BYPASS {
                    true => _mm256_stream_si256(<*mut __m256i>::add(target, index), half),
                    false => _mm256_store_si256(<*mut __m256i>::add(target, index), half),
                }
            }
            // Or the compiler turns the loop back into a call to memcpy.
            compiler_fence(SeqCst);
            offset += LINE;
        }
        if BYPASS {
            _mm_sfence();
        }
        if offset < from.len {
            from.address.add(last).copy_to_nonoverlapping(to.add(last), LINE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_is_copied_and_nothing_around_it() {
        let source: Vec<u8> = (0..3 * LONG).map(|index| (index % 251) as u8 + 1).collect();
        for copy in [Span::relay_to, Span::stream_to] {
            for (start, len) in (0..65).flat_map(|at| (LONG - 1..LONG + 66).map(move |n| (at, n))) {
                let mut target = vec![0; 2 * LONG];
                let to = Span::from(&mut target[start..start + len]);
                // SAFETY: both are vectors.
                assert_eq!(unsafe { copy(source[3..].into(), to) }, len);
                assert_eq!(target[start..start + len], source[3..3 + len]);
                assert!(target[..start].iter().chain(&target[start + len..]).all(|&it| it == 0));
            }
        }
    }
}
