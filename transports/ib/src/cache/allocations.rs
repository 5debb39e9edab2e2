//! The allocations that some GPU memory lies in. Nothing announces their end, but their ids are never used again.

use std::ops::Range;

use ucs::Span;
use uct::Device;

use super::registrar::bytes_of;

/// They follow each other without a gap. Host memory has none.
#[derive(Default)]
pub struct Allocations(Vec<(Span, u64)>);

impl Allocations {
    /// Those of a non-empty `span`, which are several if it crosses the chunks of a mapped range.
    pub fn of(mut span: Span, gpu: &dyn Device) -> Option<Self> {
        let mut all = Vec::new();
        while span.len > 0 {
            let whole = gpu.allocation(span).unwrap_or(span);
            all.push((whole, gpu.identify(whole)?));
            span = span
                .skip(bytes_of(whole).end.checked_sub(span.address.addr()).filter(|&it| it > 0)?);
        }
        Some(Self(all))
    }

    /// All their bytes.
    pub fn extent(&self) -> Range<usize> {
        let ends = self.0.first().zip(self.0.last());
        ends.map_or(0..0, |(first, last)| bytes_of(first.0).start..bytes_of(last.0).end)
    }

    /// Whether those that hold part of `range` are still there.
    pub fn are_intact(&self, range: &Range<usize>, gpu: &dyn Device) -> bool {
        let from_first = &self.0[self.0.partition_point(|it| bytes_of(it.0).end <= range.start)..];
        let mut meant = from_first.iter().take_while(|it| bytes_of(it.0).start < range.end);
        meant.all(|&(span, id)| gpu.identify(span) == Some(id))
    }
}
