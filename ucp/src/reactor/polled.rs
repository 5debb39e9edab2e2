//! The connections whose channels are polled. The others ring when they have something.
//!
//! One whose last turn found nothing leaves a [`Watch`] here, and has no turn until that word changes. So a round
//! among hundreds of peers loads one word for each, and none of their state. Whatever else gives a connection
//! work, or reads its channel, [activates](Polled::activate) it first.

use ucs::slab::Key;
use uct::Watch;

struct Entry {
    watch: Watch,
    connection: Key,
}

impl Entry {
    #[inline(always)]
    fn is_quiet(&self) -> bool {
        // SAFETY: a connection is activated before its channel is read, and leaves the list before that is dropped.
        unsafe { self.watch.is_quiet() }
    }
}

#[derive(Default)]
pub struct Polled {
    entries: Vec<Entry>,
    /// By a connection's slot, its index among those. It means nothing for one that is not there.
    places: Vec<u32>,
}

impl Polled {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Key> {
        self.entries.iter().map(|entry| entry.connection)
    }

    /// Those that need no turn.
    pub fn quiet(&self) -> impl Iterator<Item = Key> {
        self.entries.iter().filter(|entry| entry.is_quiet()).map(|entry| entry.connection)
    }

    #[inline(always)]
    pub fn are_quiet(&self) -> bool {
        let mut entries = &self.entries[..];
        while let [first, rest @ ..] = entries {
            if !first.is_quiet() {
                return false;
            }
            entries = rest;
        }
        true
    }

    /// Activates the first connection from `index` on that needs a turn, and moves `index` to it.
    #[inline(always)]
    pub fn take_turn(&mut self, index: &mut usize) -> Option<Key> {
        while self.entries.get(*index)?.is_quiet() {
            *index += 1;
        }
        let entry = &mut self.entries[*index];
        entry.watch.end();
        Some(entry.connection)
    }

    #[inline]
    fn find(&mut self, connection: Key) -> Option<&mut Entry> {
        let place = *self.places.get(connection.slot())?;
        self.entries.get_mut(place as usize).filter(|entry| entry.connection == connection)
    }

    /// Gives a connection no turn until its channel's `watch` tells of news.
    pub fn watch(&mut self, connection: Key, watch: Watch) {
        self.find(connection).into_iter().for_each(|entry| entry.watch = watch);
    }

    /// Gives a connection its turn in every round, until it is watched again.
    #[inline]
    pub fn activate(&mut self, connection: Key) {
        self.find(connection).into_iter().for_each(|entry| entry.watch.end());
    }

    pub(super) fn push(&mut self, connection: Key) {
        if self.places.len() <= connection.slot() {
            self.places.resize(connection.slot() + 1, 0);
        }
        self.places[connection.slot()] = self.entries.len() as u32;
        self.entries.push(Entry { watch: Watch::ENDED, connection });
    }

    /// Takes a connection out, if it is there. The last one takes its place.
    pub(super) fn remove(&mut self, connection: Key) {
        if self.find(connection).is_some() {
            let place = self.places[connection.slot()];
            self.entries.swap_remove(place as usize);
            if let Some(moved) = self.entries.get(place as usize) {
                self.places[moved.connection.slot()] = place;
            }
        }
    }

    pub(super) fn retain(&mut self, mut test: impl FnMut(Key) -> bool) {
        self.entries.retain(|entry| test(entry.connection));
        self.renumber();
    }

    /// A round has ended at `index`, so those that it has left out come first in the next.
    #[inline]
    pub fn go_on_behind(&mut self, index: usize) {
        if self.entries.iter().skip(index + 1).any(|entry| !entry.is_quiet()) {
            self.entries.rotate_left(index + 1);
            self.renumber();
        }
    }

    fn renumber(&mut self) {
        for (entry, place) in self.entries.iter().zip(0..) {
            self.places[entry.connection.slot()] = place;
        }
    }
}

#[cfg(test)]
mod tests {
    use ucs::slab::Slab;

    use super::*;

    #[test]
    fn connections_that_are_removed_leave_the_others_to_be_found() {
        let (mut polled, mut slab) = (Polled::default(), Slab::default());
        let mut keys = Vec::from_iter((0..100).map(|_| slab.insert(())));
        keys.iter().for_each(|&key| polled.push(key));
        while !keys.is_empty() {
            let key = keys.remove(37 % keys.len());
            (0..2).for_each(|_| polled.remove(key));
            assert_eq!(polled.len(), keys.len());
            assert!(keys.iter().all(|&key| polled.find(key).is_some()));
        }
    }
}
