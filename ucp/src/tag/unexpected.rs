//! Messages that wait for a receive.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::buckets::Buckets;
use super::lists::{List, NONE, Slots};
use super::matcher::{Envelope, MaskClass, MatchKey};
use crate::request::Selector;

/// The most classes by which waiting messages are filed at once. MPI has up to four: with or without
/// a source, and with or without a tag.
const MAX_INDEXES: usize = 8;
/// So many of the youngest messages are searched for a name before all are filed by theirs.
const RECENT: usize = 1024;
/// Room for more messages than this is given back when they have gone.
const ROOMY: usize = 1 << 20;

/// The oldest waiting messages, filed by their keys in one class.
struct Index {
    class: MaskClass,
    filed: Buckets,
    /// The youngest message that is filed. So is every older one.
    last: u32,
}

/// Tells one waiting message from all others, to take it back.
pub type OfferName = [u64; 2];

pub struct Unexpected<T> {
    /// The messages that came after the last search. They are younger than those in the pool.
    fresh: VecDeque<(Envelope, T)>,
    pool: Slots<(Envelope, T)>,
    /// The pool's messages, oldest first.
    arrived: List,
    /// How many messages have entered the pool.
    count: u64,
    /// The first `active` are in use. The others are empty, and kept for their memory.
    indexes: Vec<Index>,
    active: usize,
    /// Messages passed by searches for which no index was free.
    passed: usize,
    /// The slot and number of each named message among the first `named`, and of some that have gone.
    names: FxHashMap<OfferName, (u32, u64)>,
    named: u64,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        let (fresh, pool, arrived, indexes, names) = Default::default();
        Self { fresh, pool, arrived, count: 0, indexes, active: 0, passed: 0, names, named: 0 }
    }
}

impl<T> Unexpected<T> {
    /// Adds a message, as the youngest.
    #[inline]
    pub fn push(&mut self, envelope: Envelope, value: T) {
        self.fresh.push_back((envelope, value));
    }

    /// Whether no message waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.arrived.first == NONE
    }

    /// All of them, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &(Envelope, T)> {
        let next = |&slot: &u32| self.pool.nodes.get(slot as usize).map(|node| node.link.next);
        let slots = std::iter::successors(Some(self.arrived.first), next);
        slots.map_while(|slot| self.pool.get(slot)).chain(&self.fresh)
    }

    /// The oldest message that `selector` accepts.
    #[inline]
    pub fn peek(&mut self, selector: Selector) -> Option<(Envelope, &T)> {
        let (envelope, value) = if self.is_next(selector)? {
            self.fresh.front()?
        } else {
            let slot = self.search(selector)?;
            self.pool.get(slot)?
        };
        Some((*envelope, value))
    }

    /// Takes out the oldest message that `selector` accepts.
    #[inline(always)]
    pub fn take_match(&mut self, selector: Selector) -> Option<(Envelope, T)> {
        if self.is_next(selector)? {
            let oldest = self.fresh.pop_front();
            self.trim_fresh(ROOMY);
            return oldest;
        }
        let slot = self.search(selector)?;
        self.take(slot)
    }

    /// Takes out the message whose `name` is `wanted`. Each is asked for its name at most once.
    pub fn remove_named(
        &mut self,
        wanted: OfferName,
        name: impl Fn(&T) -> Option<OfferName>,
    ) -> Option<T> {
        let slot = self.take_name(wanted, name)?;
        self.take(slot).map(|(_, value)| value)
    }

    /// That message in its place, for the caller to replace with one that has no name.
    pub fn replace_named(
        &mut self,
        wanted: OfferName,
        name: impl Fn(&T) -> Option<OfferName>,
    ) -> Option<&mut T> {
        let mut recent = self.fresh.iter().enumerate().rev().take(RECENT);
        let message = match recent.find(|(_, (_, value))| name(value) == Some(wanted)) {
            Some((place, _)) => self.fresh.get_mut(place),
            None => self.take_name(wanted, name).and_then(|slot| self.pool.get_mut(slot)),
        };
        message.map(|(_, value)| value)
    }

    fn take_name(
        &mut self,
        wanted: OfferName,
        name: impl Fn(&T) -> Option<OfferName>,
    ) -> Option<u32> {
        self.pool_fresh();
        if self.names.len() > 2 * self.pool.nodes.len() {
            self.names.retain(|_, &mut (slot, sequence)| self.pool.holds(slot, sequence));
        }
        let (mut slot, named) = (self.arrived.last, std::mem::replace(&mut self.named, self.count));
        while let Some((_, value)) =
            self.pool.get(slot).filter(|_| self.pool[slot].sequence > named)
        {
            self.names.extend(name(value).map(|name| (name, (slot, self.pool[slot].sequence))));
            slot = self.pool[slot].link.previous;
        }
        let (slot, sequence) = self.names.remove(&wanted)?;
        self.pool.holds(slot, sequence).then_some(slot)
    }

    /// Whether the oldest message is fresh and `selector` accepts it; `None` if none waits.
    #[inline(always)]
    fn is_next(&self, selector: Selector) -> Option<bool> {
        Some(self.arrived.first == NONE && self.fresh.front()?.0.fits(selector))
    }

    fn pool_fresh(&mut self) {
        while let Some(message) = self.fresh.pop_front() {
            self.count += 1;
            self.pool.push(&mut self.arrived, self.count, message);
        }
        self.trim_fresh(ROOMY / 16);
    }

    #[inline(always)]
    fn trim_fresh(&mut self, most: usize) {
        if self.fresh.is_empty() && self.fresh.capacity() > most {
            self.fresh = VecDeque::new();
        }
    }

    #[inline(never)]
    fn search(&mut self, selector: Selector) -> Option<u32> {
        self.pool_fresh();
        if self.pool.get(self.arrived.first)?.0.fits(selector) {
            return Some(self.arrived.first);
        }
        let Some(place) = self.index_for(MaskClass::of(selector)) else {
            return self.scan(selector);
        };
        let index = &mut self.indexes[place];
        let (class, wanted) = (index.class, MatchKey::of(selector));
        let key_of = |slot| self.pool.get(slot).map(|&(envelope, _)| class.key(envelope));
        if let Some(slot) = index.filed.first(wanted.hash(), |it| key_of(it) == Some(wanted)) {
            return Some(slot);
        }
        loop {
            let last = self.pool.nodes.get(index.last as usize);
            let slot = last.map_or(self.arrived.first, |last| last.link.next);
            let envelope = self.pool.get(slot)?.0;
            if envelope.fits(selector) {
                return Some(slot);
            }
            let key = class.key(envelope);
            index.filed.push(slot, key.hash(), |it| key_of(it) == Some(key));
            index.last = slot;
        }
    }

    /// Finds or starts the index of a class. When all are taken they are given up, but only after
    /// scanning has cost as much as filing everything anew would.
    fn index_for(&mut self, class: MaskClass) -> Option<usize> {
        let active = &self.indexes[..self.active];
        if let Some(place) = active.iter().position(|index| index.class == class) {
            return Some(place);
        }
        if self.active == MAX_INDEXES {
            if self.passed < 8 * MAX_INDEXES * self.pool.nodes.len() {
                return None;
            }
            (self.indexes, self.active, self.passed) = (Vec::new(), 0, 0);
        }
        match self.indexes.get_mut(self.active) {
            Some(spare) => spare.class = class,
            None => self.indexes.push(Index { class, filed: Buckets::default(), last: NONE }),
        }
        self.active += 1;
        Some(self.active - 1)
    }

    fn scan(&mut self, selector: Selector) -> Option<u32> {
        self.pool.find(self.arrived, |(envelope, _)| {
            self.passed += 1;
            envelope.fits(selector)
        })
    }

    #[inline(never)]
    fn take(&mut self, slot: u32) -> Option<(Envelope, T)> {
        let node = &self.pool[slot];
        for index in &mut self.indexes[..self.active] {
            if index.last != NONE && node.sequence <= self.pool[index.last].sequence {
                index.filed.remove(slot);
                if index.last == slot {
                    index.last = node.link.previous;
                }
            }
        }
        let message = self.pool.remove(&mut self.arrived, slot);
        if self.arrived.first == NONE {
            self.active = 0;
            if self.pool.nodes.capacity() > ROOMY {
                (self.pool, self.indexes, self.names) = Default::default();
            }
        }
        message
    }
}
