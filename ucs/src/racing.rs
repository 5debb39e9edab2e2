//! Copies of memory that other threads and processes use at the same time.
//!
//! To the compiler a plain copy that races is undefined, and so are racing atomics of two widths. These
//! moves are assembly, so each has the processor's meaning: that of a relaxed atomic access to its bytes.

use std::arch::asm;

use crate::Span;

/// Moves the bytes of one register, which has this `$modifier`.
macro_rules! step {
    ($from:expr, $to:expr, x86_64: $modifier:literal, aarch64: $suffix:literal $register:literal) => {{
        #[cfg(target_arch = "x86_64")]
        asm!(
            concat!("mov {value:", $modifier, "}, [{from}]"),
            concat!("mov [{to}], {value:", $modifier, "}"),
            from = in(reg) $from, to = in(reg) $to, value = out(reg) _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!("ldr", $suffix, " {value:", $register, "}, [{from}]"),
            concat!("str", $suffix, " {value:", $register, "}, [{to}]"),
            from = in(reg) $from, to = in(reg) $to, value = out(reg) _,
            options(nostack, preserves_flags),
        );
    }};
}

impl Span {
    /// As [`Span::copy_to`], where others may be reading and writing either span. Each aligned word of 4 or
    /// 8 bytes in the span that starts at `shared` is moved once, and whole.
    ///
    /// # Safety
    /// As for [`Span::copy_to`].
    pub unsafe fn race_to(self, to: Span, shared: *const u8) {
        let (len, mut done) = (self.len.min(to.len), 0);
        while done < len {
            let (from, to) = (self.skip(done).address, to.skip(done).address);
            let fits = |size| size <= len - done && (shared.addr() + done).is_multiple_of(size);
            // SAFETY: the caller vouches for both spans, and each move is of bytes that are left.
            done += unsafe {
                if fits(8) {
                    move_words(from, to, (len - done) / 8)
                } else if fits(4) {
                    step!(from, to, x86_64: "e", aarch64: "" "w");
                    4
                } else {
                    step!(from, to, x86_64: "l", aarch64: "b" "w");
                    1
                }
            };
        }
    }
}

/// Moves `count` words of 8 bytes, and returns how many bytes that was.
///
/// # Safety
/// They are readable at `from`, and writable at `to`.
unsafe fn move_words(from: *const u8, to: *mut u8, count: usize) -> usize {
    // SAFETY: passed on to the caller.
    unsafe {
        // A string move is slow to start, and keeps each of its elements whole.
        #[cfg(target_arch = "x86_64")]
        if count >= 32 {
            asm!(
                "rep movsq",
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") count => _,
                options(nostack, preserves_flags),
            );
            return 8 * count;
        }
        for offset in (0..count).map(|word| 8 * word) {
            step!(from.add(offset), to.add(offset), x86_64: "r", aarch64: "" "x");
        }
    }
    8 * count
}
