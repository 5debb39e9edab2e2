//! A pool of values named by keys that go stale, so a key from a peer or a late caller can never
//! reach the slot's next tenant.

use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};

/// Names one value in a [`Slab`]: a slot, and the generation of its tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(NonZeroU64);

impl Key {
    /// The key as a number, which is never zero.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// The key with this number. Any number is safe to look up.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(if let Some(bits) = NonZeroU64::new(bits) { bits } else { NonZeroU64::MAX })
    }

    /// Its place, which is small and which no other live key has.
    #[inline]
    pub fn slot(self) -> usize {
        self.to_bits() as u32 as usize
    }
}

struct Slot<T> {
    key: Key,
    value: Option<T>,
}

/// Values in reusable slots. Indexing with a stale key panics; [`Slab::get`] does not.
pub struct Slab<T> {
    slots: Vec<Slot<T>>,
    free: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Slab<T> {
    /// Stores what `make` returns, building it in place.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce(Key) -> T) -> Key {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index as usize];
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(slot.value.replace(make(slot.key)));
        slot.key
    }

    /// Stores `value`.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Key {
        self.insert_with(|_| value)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = self.slots.len() as u32;
        self.slots.push(Slot { key: Key::from_bits(1 << 32 | u64::from(index)), value: None });
        index
    }

    /// Takes the value out, and makes its key stale.
    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        let slot = self.slots.get_mut(key.slot())?;
        if slot.key != key || slot.value.is_none() {
            return None;
        }
        let generation = ((key.to_bits() >> 32) as u32).checked_add(1).unwrap_or(1);
        slot.key = Key::from_bits(u64::from(generation) << 32 | key.slot() as u64);
        self.free.push(key.slot() as u32);
        slot.value.take()
    }

    /// The value, unless the key is stale.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        let slot = self.slots.get(key.slot())?;
        if slot.key == key { slot.value.as_ref() } else { None }
    }

    /// The value, unless the key is stale.
    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let slot = self.slots.get_mut(key.slot())?;
        if slot.key == key { slot.value.as_mut() } else { None }
    }

    /// How many values there are.
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether there is no value.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every value, with its key.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.key, slot.value.as_ref()?)))
    }

    /// Every value.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|slot| slot.value.as_mut())
    }

    /// The keys of the values that pass `test`, for a loop that changes the slab.
    pub fn keys_where(&self, test: impl Fn(&T) -> bool) -> Vec<Key> {
        self.iter().filter(|(_, value)| test(value)).map(|(key, _)| key).collect()
    }
}

impl<T> Index<Key> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, key: Key) -> &T {
        self.get(key).expect("the key is live")
    }
}

impl<T> IndexMut<Key> for Slab<T> {
    #[inline]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.get_mut(key).expect("the key is live")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_forged_key_reaches_nothing() {
        let mut slab = Slab::default();
        let old = slab.insert("old");
        assert_eq!(slab.remove(old), Some("old"));
        let new = slab.insert("new");
        for key in [old, Key::from_bits(0), Key::from_bits(new.to_bits() + 1)] {
            assert_eq!(slab.get(key), None);
            assert_eq!(slab.remove(key), None);
        }
        assert_eq!((slab[new], slab.len()), ("new", 1));
    }
}
