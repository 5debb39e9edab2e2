//! A hash table from keys to lists, for the matcher.
//!
//! Entries lie in the order in which they were made, and only a four-byte index is scattered. Long
//! queues are mostly matched in about that order or its reverse, so a lookup seldom misses the cache.

use std::num::NonZeroU64;

use super::lists::{List, NONE};

/// The bits of a tag that a mask selects, and a sender or none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub tag: u64,
    pub mask: u64,
    pub source: Option<NonZeroU64>,
}

impl Key {
    /// A product carries differences only upwards, and MPI's tags differ in their top bits. Folding
    /// a full product brings them down.
    #[inline(always)]
    pub fn hash(self) -> usize {
        let fold = |word: u64| {
            let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        fold(fold(self.tag) ^ self.mask ^ self.source.map_or(0, NonZeroU64::get)) as usize
    }
}

struct Entry {
    key: Key,
    /// Empty only while the entry is free.
    list: List,
    /// The next entry of its chain, or the next free one.
    next: u32,
}

/// For each key a list, oldest first and never empty.
pub struct Buckets {
    /// The first entry of each chain. Their number is a power of two.
    chains: Vec<u32>,
    entries: Vec<Entry>,
    free: u32,
}

impl Default for Buckets {
    fn default() -> Self {
        Self { chains: vec![NONE], entries: Vec::new(), free: NONE }
    }
}

impl Buckets {
    #[inline(always)]
    fn chain(&self, key: Key) -> usize {
        key.hash() & (self.chains.len() - 1)
    }

    /// The entry for `key` and the one before it in its chain, each [`NONE`] if there is none.
    #[inline(always)]
    fn find(&self, key: Key) -> (u32, u32) {
        let (mut found, mut previous) = (self.chains[self.chain(key)], NONE);
        while let Some(entry) = self.entries.get(found as usize).filter(|entry| entry.key != key) {
            (found, previous) = (entry.next, found);
        }
        (found, previous)
    }

    /// The oldest element of the list for `key`.
    #[inline(always)]
    pub fn first(&self, key: Key) -> Option<u32> {
        self.entries.get(self.find(key).0 as usize).map(|entry| entry.list.first)
    }

    /// The list for `key`, to which the caller adds an element.
    #[inline(always)]
    pub fn list(&mut self, key: Key) -> &mut List {
        let mut found = self.find(key).0;
        if found == NONE {
            if self.free == NONE {
                self.grow();
            }
            let chain = self.chain(key);
            found = self.free;
            let next = std::mem::replace(&mut self.chains[chain], found);
            let entry = &mut self.entries[found as usize];
            (self.free, entry.key, entry.next) = (entry.next, key, next);
        }
        &mut self.entries[found as usize].list
    }

    /// Lets `shorten` take an element out of the list for `key`, which has one.
    #[inline(always)]
    pub fn shorten<R>(&mut self, key: Key, shorten: impl FnOnce(&mut List) -> R) -> R {
        let ((found, previous), chain) = (self.find(key), self.chain(key));
        let entry = &mut self.entries[found as usize];
        let result = shorten(&mut entry.list);
        if entry.list.first == NONE {
            let next = std::mem::replace(&mut entry.next, self.free);
            self.free = found;
            match self.entries.get_mut(previous as usize) {
                Some(previous) => previous.next = next,
                None => self.chains[chain] = next,
            }
        }
        result
    }

    /// Doubles the entries, all of which are in use. Most chains are left empty, so that a search for
    /// an absent key seldom has an entry to look at.
    #[cold]
    fn grow(&mut self) {
        let (used, total) = (self.entries.len(), (2 * self.entries.len()).max(4));
        self.chains = vec![NONE; 4 * total];
        for index in 0..used {
            let chain = self.chain(self.entries[index].key);
            self.entries[index].next = std::mem::replace(&mut self.chains[chain], index as u32);
        }
        let key = Key { tag: 0, mask: 0, source: None };
        let after = |index: usize| if index + 1 < total { index as u32 + 1 } else { NONE };
        let spare = (used..total).map(|at| Entry { key, list: List::default(), next: after(at) });
        self.entries.extend(spare);
        self.free = used as u32;
    }
}
