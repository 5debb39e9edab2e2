//! The threads and tasks that wait for something to arrive, filed by what they wait for. So an arrival costs the same
//! however many wait for something else.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::task::Waker;

use crate::request::Selector;
use crate::tag::Tags;

/// What a watcher waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    /// A tagged message from this sender, or with zero from any. The tag has no bits outside its mask.
    Message { source: u64, mask: u64, tag: u64 },
    /// What any handler does.
    Handler,
}

impl From<Selector> for Interest {
    fn from(Selector { tag, mask, source }: Selector) -> Self {
        Self::Message { source: source.map_or(0, NonZeroU64::get), mask, tag: tag & mask }
    }
}

/// One watcher's place: what it waits for, and its number.
pub type WatchKey = (Interest, u64);

fn places(awaited: Interest) -> RangeInclusive<WatchKey> {
    (awaited, 0)..=(awaited, u64::MAX)
}

#[derive(Default)]
pub struct Watchers {
    wakers: BTreeMap<WatchKey, Waker>,
    added: u64,
    /// How many kept messages they have been told of.
    announced: u64,
}

impl Watchers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }

    pub fn add(&mut self, awaited: Interest, waker: Waker) -> WatchKey {
        self.added += 1;
        self.wakers.insert((awaited, self.added), waker);
        (awaited, self.added)
    }

    pub fn remove(&mut self, place: WatchKey) -> Option<Waker> {
        self.wakers.remove(&place)
    }

    /// Takes out those that wait for `awaited`.
    pub fn take(&mut self, awaited: Interest) -> impl Iterator<Item = Waker> {
        self.wakers.extract_if(places(awaited), |_, _| true).map(|(_, waker)| waker)
    }

    /// Takes out those whose message may have come since the last call.
    pub fn take_served(&mut self, tags: &mut Tags) -> Vec<Waker> {
        let before = std::mem::replace(&mut self.announced, tags.kept());
        if before == tags.kept() {
            return Vec::new();
        }
        let Some(arrivals) = tags.kept_since(before) else {
            let has_come = |&(awaited, _): &WatchKey, _: &mut Waker| match awaited {
                Interest::Message { source, mask, tag } => {
                    tags.peek(Selector { tag, mask, source: NonZeroU64::new(source) }).is_some()
                }
                Interest::Handler => false,
            };
            return self.wakers.extract_if(.., has_come).map(|(_, waker)| waker).collect();
        };
        let mut served = Vec::new();
        for (tag, source) in arrivals.flat_map(|(tag, source)| [(tag, 0), (tag, source)]) {
            let mut least = Some(0);
            while let Some(mask) = least.and_then(|least| self.next_mask(source, least)) {
                served.extend(self.take(Interest::Message { source, mask, tag: tag & mask }));
                least = mask.checked_add(1);
            }
        }
        served
    }

    /// The first mask, from `least` on, with which somebody waits for `source`.
    fn next_mask(&self, source: u64, least: u64) -> Option<u64> {
        let start = (Interest::Message { source, mask: least, tag: 0 }, 0);
        match self.wakers.range(start..).next()? {
            (&(Interest::Message { source: it, mask, .. }, _), _) if it == source => Some(mask),
            _ => None,
        }
    }
}
