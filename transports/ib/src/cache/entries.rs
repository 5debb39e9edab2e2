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
    used: u64,
    allocations: Allocations,
    registered: Arc<Registered>,
}

#[derive(Default)]
pub struct Entries {
    /// By first address. None lies within another, so the ends rise too.
    all: BTreeMap<usize, Entry>,
    bytes: usize,
    clock: u64,
}

impl Entries {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn remove(&mut self, start: usize) {
        self.bytes -= self.all.remove(&start).map_or(0, |entry| entry.end - start);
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
        let oldest = self.all.iter().min_by_key(|(_, entry)| entry.used);
        oldest.map(|(&start, _)| start).map(|start| self.remove(start)).is_some()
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
        self.all.insert(
            range.start,
            Entry { end: range.end, used: self.clock, allocations, registered },
        );
    }
}
