//! Writing memory whose reader does not wait for the end of the message.
//!
//! Such a reader, as NCCL's LL128 protocol, takes each line of [`LINE`] bytes for complete once its last word
//! has changed. An adapter writes a line at once. A processor does not, nor does a GPU's copy engine.

use std::ops::Range;

use crate::Span;

/// The size and the alignment of a line.
pub const LINE: usize = 128;
const WORD: usize = 8;

/// The offsets in `span` of the parts of lines' last words that it holds, rising.
pub fn last_words(span: Span) -> impl Iterator<Item = Range<usize>> {
    let first_end = LINE - span.address.addr() % LINE;
    let ends = (first_end..span.len + WORD).step_by(LINE);
    ends.map(move |end| end.saturating_sub(WORD)..end.min(span.len)).filter(|it| !it.is_empty())
}

/// Has the stores before it reach memory, as a device sees it, ahead of those after it.
#[inline]
fn order_stores() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction touches nothing.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags))
    };
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
}

/// Copies as many bytes as fit into `to`, the lines' last words after all the rest.
///
/// # Safety
/// As for [`Span::copy_to`].
pub unsafe fn copy(from: Span, to: Span) {
    let (to, mut done) = (to.take(from.len), 0);
    // SAFETY: passed on to the caller.
    let store = |part: Range<usize>| unsafe {
        from.take(part.end).skip(part.start).store_to(to.skip(part.start))
    };
    for word in last_words(to) {
        store(std::mem::replace(&mut done, word.end)..word.start);
    }
    store(done..to.len);
    order_stores();
    last_words(to).for_each(|word| _ = store(word));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(align(128))]
    struct Lines([u8; 3 * LINE]);

    #[test]
    fn any_part_of_a_run_of_lines_is_copied_exactly() {
        let from: Vec<u8> = (0..3 * LINE).map(|index| index as u8 | 1).collect();
        for start in [0, 1, 119, 120, 123, 127, 128] {
            for end in [start, 128, 129, 248, 249, 255, 256, 384] {
                let mut lines = Lines([0; _]);
                let to = Span::from(&mut lines.0[start..end]);
                let last = Vec::from_iter(last_words(to).flatten().map(|offset| start + offset));
                assert_eq!(
                    last,
                    Vec::from_iter((start..end).filter(|it| it % LINE >= LINE - WORD))
                );
                // SAFETY: both are ours.
                unsafe { copy(from[start..].into(), to) };
                let expected =
                    (0..).zip(&from).map(|(at, &it)| it * u8::from((start..end).contains(&at)));
                assert!(expected.eq(lines.0), "{start}..{end}");
            }
        }
    }
}
