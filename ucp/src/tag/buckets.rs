//! A hash table that lists the slots of a matcher's queue by key, oldest first.
//!
//! It holds no keys, and asks its caller whether a slot has the one wanted. Entries lie in the order of
//! their slots, and only a four-byte index is scattered. Long queues are mostly matched in about that
//! order or its reverse, so a lookup seldom misses the cache.

use super::lists::NONE;

#[derive(Clone, Copy, Default)]
struct Entry {
    hash: u32,
    /// For the oldest slot of a key, the oldest of the next key in its chain.
    other: u32,
    /// The slots of one key form a circle.
    previous: u32,
    next: u32,
}

pub struct Buckets {
    /// The first slot of each chain. Their number is a power of two.
    chains: Vec<u32>,
    entries: Vec<Entry>,
    keys: usize,
}

impl Default for Buckets {
    fn default() -> Self {
        Self { chains: vec![NONE], entries: Vec::new(), keys: 0 }
    }
}

impl Buckets {
    #[inline(always)]
    fn chain(&self, hash: u32) -> usize {
        hash as usize & (self.chains.len() - 1)
    }

    /// The oldest slot of the key with `hash`.
    #[inline(always)]
    pub fn first(&self, hash: u32, has_key: impl Fn(u32) -> bool) -> Option<u32> {
        let mut slot = self.chains[self.chain(hash)];
        loop {
            let entry = self.entries.get(slot as usize)?;
            if entry.hash == hash && has_key(slot) {
                return Some(slot);
            }
            slot = entry.other;
        }
    }

    /// Adds `slot` as the youngest of its key.
    #[inline(always)]
    pub fn push(&mut self, slot: u32, hash: u32, has_key: impl Fn(u32) -> bool) {
        if slot as usize >= self.entries.len() || 4 * self.keys >= self.chains.len() {
            self.grow(slot);
        }
        self.entries[slot as usize] = match self.first(hash, has_key) {
            Some(next) => {
                let previous = std::mem::replace(&mut self.entries[next as usize].previous, slot);
                self.entries[previous as usize].next = slot;
                Entry { hash, other: NONE, previous, next }
            }
            None => {
                self.keys += 1;
                let chain = self.chain(hash);
                let other = std::mem::replace(&mut self.chains[chain], slot);
                Entry { hash, other, previous: slot, next: slot }
            }
        };
    }

    /// Takes out `slot`, which is here.
    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        let Entry { hash, other, previous, next } = self.entries[slot as usize];
        let (chain, mut before) = (self.chain(hash), NONE);
        let mut found = self.chains[chain];
        while found != slot && found != NONE {
            (before, found) = (found, self.entries[found as usize].other);
        }
        let successor = if next == slot {
            self.keys -= 1;
            other
        } else {
            self.entries[previous as usize].next = next;
            self.entries[next as usize].previous = previous;
            if found != slot {
                return;
            }
            self.entries[next as usize].other = other;
            next
        };
        match self.entries.get_mut(before as usize) {
            Some(before) => before.other = successor,
            None => self.chains[chain] = successor,
        }
    }

    /// Makes room for `slot` and one more key. Most chains are left empty, so that a search for an
    /// absent key seldom has an entry to look at.
    #[cold]
    fn grow(&mut self, slot: u32) {
        let slots = (slot as usize + 1).next_power_of_two().max(self.entries.len());
        self.entries.resize(slots, Entry::default());
        if 4 * self.keys < self.chains.len() {
            return;
        }
        let longer = vec![NONE; (2 * self.chains.len()).max(16)];
        for mut slot in std::mem::replace(&mut self.chains, longer) {
            while let Some(&Entry { hash, other, .. }) = self.entries.get(slot as usize) {
                let chain = self.chain(hash);
                self.entries[slot as usize].other =
                    std::mem::replace(&mut self.chains[chain], slot);
                slot = other;
            }
        }
    }
}
