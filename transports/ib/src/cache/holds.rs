//! Memory that the application has registered, and so vouches for itself.
//!
//! A hold pins nothing until a transfer uses part of it, and then all of it until it is dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use ucs::MemoryKind;
use ucs::unmappings::ANYWHERE;

use super::allocations::Allocations;
use super::registrar::Registered;

/// A hold's class, which is how many bits its length has, its first address, and a number that no other has.
///
/// A class bounds how far before an address its holds can start, so a search passes few of them.
pub type HoldId = (u32, usize, u64);

pub struct Hold {
    /// Whole pages of the host's, or exactly the bytes of a GPU's.
    pub pages: Range<usize>,
    kind: MemoryKind,
    pub allocations: Allocations,
    pub registered: Option<Arc<Registered>>,
}

#[derive(Default)]
pub struct Holds {
    all: BTreeMap<HoldId, Hold>,
    made: u64,
    /// The classes that have ever had one, the longest last.
    classes: BTreeSet<u32>,
}

impl Holds {
    pub fn add(
        &mut self,
        pages: Range<usize>,
        kind: MemoryKind,
        allocations: Allocations,
    ) -> HoldId {
        self.made += 1;
        let id = (usize::BITS - pages.len().leading_zeros(), pages.start, self.made);
        self.classes.insert(id.0);
        self.all.insert(id, Hold { pages, kind, allocations, registered: None });
        id
    }

    pub fn remove(&mut self, id: HoldId) {
        self.all.remove(&id);
    }

    /// Those that start at or before `last`, and may reach `first`. The longest come first.
    fn near(&self, first: usize, last: usize) -> impl Iterator<Item = (&HoldId, &Hold)> {
        self.classes.iter().rev().flat_map(move |&class| {
            let longest = 1usize.checked_shl(class).unwrap_or(usize::MAX);
            let earliest = first.saturating_sub(longest).min(last);
            self.all.range((class, earliest, 0)..=(class, last, u64::MAX))
        })
    }

    pub fn covering(&mut self, pages: &Range<usize>) -> Option<(HoldId, &mut Hold)> {
        let (&id, _) = self.near(pages.end, pages.start).find(|it| it.1.pages.end >= pages.end)?;
        Some((id, self.all.get_mut(&id)?))
    }

    /// Stops trusting those whose pages have `changed` after all. If what changed is unknown, the
    /// application's word stands, and the host's are pinned afresh at their next use.
    pub fn drop_changed(&mut self, changed: &Range<usize>) {
        if *changed == ANYWHERE {
            return self.on_host().for_each(|hold| hold.registered = None);
        }
        let near = self.near(changed.start, changed.end.saturating_sub(1));
        let stale = near.filter(|(_, it)| it.pages.end > changed.start);
        for id in stale.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.remove(id);
        }
    }

    fn on_host(&mut self) -> impl Iterator<Item = &mut Hold> {
        self.all.values_mut().filter(|hold| hold.kind == MemoryKind::Host)
    }

    /// Unpins one of the host's until its next use, if any is pinned.
    pub fn unpin_one(&mut self) -> bool {
        self.on_host().any(|hold| hold.registered.take().is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::super::registrar::{Registrar, span_of};
    use super::*;
    use crate::verbs::Access;

    #[test]
    fn what_befalls_host_memory_leaves_a_gpus_pinned() {
        let (mut holds, pages, kind) = (Holds::default(), 8192..16384, MemoryKind::Cuda);
        holds.add(pages.clone(), kind, Allocations::default());
        let (registrar, buffer) =
            (Registrar::new(Vec::new(), None, false), uct::Buffer { span: span_of(&pages), kind });
        // SAFETY: it gives no access.
        let registered = unsafe { registrar.begin(buffer, Access::NONE, true) };
        holds.covering(&pages).unwrap().1.registered = Some(registered.into());
        holds.drop_changed(&ANYWHERE);
        assert!(!holds.unpin_one() && holds.covering(&pages).unwrap().1.registered.is_some());
    }

    #[test]
    fn a_search_passes_few_of_many_short_holds_beside_a_long_one() {
        let (mut holds, page) =
            (Holds::default(), |number: usize| number << 12..(number + 1) << 12);
        for pages in (0..10_000).map(page).chain(std::iter::once(1 << 40..2 << 40)) {
            holds.add(pages, MemoryKind::Host, Allocations::default());
        }
        let last = page(9_999);
        assert!(holds.near(last.end, last.start).count() <= 2);
        for (part, whole) in [(last.clone(), last), (page(3 << 27), 1 << 40..2 << 40)] {
            assert_eq!(holds.covering(&part).unwrap().1.pages, whole);
        }
        assert!(holds.covering(&(4095..4097)).is_none());
    }

    #[test]
    fn a_hold_outlasts_forgotten_changes_but_not_one_to_its_pages() {
        let (mut holds, pages) = (Holds::default(), 8192..16384);
        holds.add(pages.clone(), MemoryKind::Host, Allocations::default());
        for (changed, is_kept) in [(ANYWHERE, true), (4096..8192, true), (12288..20480, false)] {
            holds.drop_changed(&changed);
            assert_eq!(holds.covering(&pages).is_some(), is_kept, "after {changed:?}");
        }
    }
}
