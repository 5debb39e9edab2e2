//! Cached registrations, by their addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::allocations::Allocations;
use super::registrar::Registered;

/// Regions are an adapter's resource too, however small they are.
const MOST: usize = 4096;

struct Entry {
    end: usize,
    /// The clock at its last use, and its key in the queue for eviction, which is never later.
    used: u64,
    queued: u64,
    allocations: Allocations,
    registered: Arc<Registered>,
}

#[derive(Default)]
pub struct Entries {
    /// By first address. None lies within another, so the ends rise too.
    all: BTreeMap<usize, Entry>,
    /// Their first addresses. A use leaves this alone, and an eviction moves back those that have had one.
    queue: BTreeMap<u64, usize>,
    bytes: usize,
    clock: u64,
}

impl Entries {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn remove(&mut self, start: usize) {
        if let Some(entry) = self.all.remove(&start) {
            self.bytes -= entry.end - start;
            self.queue.remove(&entry.queued);
        }
    }

    /// Removes those that overlap `range`, and for whose own range and allocations `is_meant` holds.
    pub fn remove_overlapping(
        &mut self,
        range: &Range<usize>,
        is_meant: impl Fn(&Range<usize>, &Allocations) -> bool,
    ) {
        let before = self.all.range(..range.end).rev();
        let overlapping = before.take_while(|(_, entry)| entry.end > range.start);
        let meant = overlapping.filter(|(start, it)| is_meant(&(**start..it.end), &it.allocations));
        for start in meant.map(|(&start, _)| start).collect::<Vec<_>>() {
            self.remove(start);
        }
    }

    /// The one that covers `range`, which counts as used.
    pub fn covering(&mut self, range: &Range<usize>) -> Option<(&Arc<Registered>, &Allocations)> {
        let (_, entry) =
            self.all.range_mut(..=range.start).next_back().filter(|it| it.1.end >= range.end)?;
        self.clock += 1;
        entry.used = self.clock;
        Some((&entry.registered, &entry.allocations))
    }

    /// Removes the one that has lain unused for longest, if there is one.
    pub fn evict(&mut self) -> bool {
        while let Some((_, start)) = self.queue.pop_first() {
            let entry = self.all.get_mut(&start).expect("one that goes leaves the queue");
            if entry.queued == entry.used {
                self.remove(start);
                return true;
            }
            entry.queued = entry.used;
            self.queue.insert(entry.queued, start);
        }
        false
    }

    /// Adds one for a `range` that none covers, and keeps all within `cap` bytes.
    pub fn add(
        &mut self,
        range: Range<usize>,
        (registered, allocations): (Arc<Registered>, Allocations),
        cap: usize,
    ) {
        self.remove_overlapping(&range, |old, _| range.start <= old.start && old.end <= range.end);
        while (self.bytes + range.len() > cap || self.all.len() >= MOST) && self.evict() {}
        (self.bytes, self.clock) = (self.bytes + range.len(), self.clock + 1);
        let (end, used, queued) = (range.end, self.clock, self.clock);
        self.all.insert(range.start, Entry { end, used, queued, allocations, registered });
        self.queue.insert(queued, range.start);
    }
}

#[cfg(test)]
mod tests {
    use super::super::registrar::{Registrar, span_of};
    use super::*;
    use crate::verbs::Access;

    #[test]
    fn the_least_recently_used_go_first() {
        let (mut entries, page) =
            (Entries::default(), |number: usize| number << 12..(number + 1) << 12);
        let add = |entries: &mut Entries, range: Range<usize>| {
            let buffer = uct::Buffer { span: span_of(&range), kind: ucs::MemoryKind::Host };
            // SAFETY: it gives no access.
            let registered = unsafe {
                Registrar::new(Vec::new(), None, false).begin(buffer, Access::NONE, true)
            };
            entries.add(range, (registered.into(), Allocations::default()), 4 << 12);
        };
        (0..4).for_each(|number| add(&mut entries, page(number)));
        assert!([1, 0].iter().all(|&number| entries.covering(&page(number)).is_some()));
        entries.remove_overlapping(&page(2), |_, _| true);
        for (new, left) in
            [(4, [0, 1, 3, 4]), (5, [0, 1, 4, 5]), (6, [0, 4, 5, 6]), (7, [4, 5, 6, 7])]
        {
            add(&mut entries, page(new));
            assert_eq!(Vec::from_iter(entries.all.keys().map(|start| start >> 12)), left);
        }
        assert_eq!((entries.queue.len(), entries.bytes()), (4, 4 << 12));
    }
}
