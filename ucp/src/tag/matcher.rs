//! Tag matching: receives that wait for a message, and messages that wait for a receive.
//!
//! Both queues yield their oldest match, at a cost that does not grow with their length. An entry
//! starts in a plain queue whose front is tried first, so traffic that arrives in order is never
//! hashed. Only an entry that a search has to pass is filed under a key, and no search of the same
//! *class* (the same mask, with or without a source) passes it again.

use std::collections::VecDeque;

use std::num::NonZeroU64;

use rustc_hash::FxHashMap;

use super::buckets::{Buckets, Key};
use super::lists::{Link, List, NONE, Pool};

/// Which messages a receive accepts.
#[derive(Clone, Copy, Debug)]
pub struct Selector {
    /// The wanted tag.
    pub tag: u64,
    /// The bits of the tag that count.
    pub mask: u64,
    /// The wanted sender, or any.
    pub source: Option<NonZeroU64>,
}

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Its tag.
    pub tag: u64,
    /// Its sender.
    pub source: NonZeroU64,
}

impl Selector {
    #[inline(always)]
    fn accepts(self, envelope: Envelope) -> bool {
        (self.tag ^ envelope.tag) & self.mask == 0
            && self.source.is_none_or(|source| source == envelope.source)
    }

    fn class(self) -> Class {
        Class { mask: self.mask, has_source: self.source.is_some() }
    }

    fn key(self) -> Key {
        Key { tag: self.tag & self.mask, mask: self.mask, source: self.source }
    }
}

/// The part of an envelope that a selector looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    mask: u64,
    has_source: bool,
}

impl Class {
    /// The key of the selectors of this class that accept `envelope`.
    fn key(self, envelope: Envelope) -> Key {
        let source = self.has_source.then_some(envelope.source);
        Selector { tag: envelope.tag, mask: self.mask, source }.key()
    }
}

/// Names a posted receive by its place in the order of posting. Once the receive is matched or
/// cancelled, it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// Receives that wait for a message.
pub struct Posted<T: Copy> {
    /// The receives that no search has passed. They are younger than every filed one.
    fresh: VecDeque<(Selector, T)>,
    /// How many receives have been posted.
    count: u64,
    pool: Pool<(Selector, T)>,
    filed: Buckets,
    /// The classes of the filed receives, and how many each has.
    classes: Vec<(Class, usize)>,
    /// The slot of each filed receive, oldest first, among those of some that have gone since.
    slots: Vec<(Ticket, u32)>,
}

impl<T: Copy> Default for Posted<T> {
    fn default() -> Self {
        let (fresh, count, pool, filed, classes, slots) = Default::default();
        Self { fresh, count, pool, filed, classes, slots }
    }
}

impl<T: Copy> Posted<T> {
    /// Adds a receive, as the youngest.
    #[inline(always)]
    pub fn push(&mut self, selector: Selector, value: T) -> Ticket {
        self.fresh.push_back((selector, value));
        self.count += 1;
        Ticket(self.count)
    }

    /// Takes out the oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn take_match(&mut self, envelope: Envelope) -> Option<T> {
        if let Some(value) = self.take_first(envelope, |&value| Some(value)) {
            return Some(value);
        }
        if self.is_empty() {
            return None;
        }
        self.search(envelope.tag, envelope.source)
    }

    /// Takes out the oldest receive, if it accepts `envelope` and `convert` can make something of it.
    #[inline(always)]
    pub fn take_first<R>(
        &mut self,
        envelope: Envelope,
        convert: impl FnOnce(&T) -> Option<R>,
    ) -> Option<R> {
        let (selector, value) = self.fresh.front()?;
        if !self.classes.is_empty() || !selector.accepts(envelope) {
            return None;
        }
        let converted = convert(value)?;
        self.fresh.pop_front();
        Some(converted)
    }

    /// A receive, unless it has been matched or cancelled.
    pub fn get_mut(&mut self, ticket: Ticket) -> Option<&mut T> {
        let entry = match ticket.0.checked_sub(self.last_taken().0 + 1) {
            Some(place) => self.fresh.get_mut(place as usize),
            None => self.slot_of(ticket).and_then(|slot| self.pool.get_mut(slot)),
        };
        entry.map(|(_, value)| value)
    }

    /// The tickets of all the receives, and of some that have gone, oldest first.
    pub fn tickets(&self) -> Vec<Ticket> {
        let fresh = (self.last_taken().0 + 1..=self.count).map(Ticket);
        self.slots.iter().map(|&(ticket, _)| ticket).chain(fresh).collect()
    }

    /// Whether no receive waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.classes.is_empty()
    }

    /// Takes out a receive, unless it has been matched or cancelled.
    pub fn cancel(&mut self, ticket: Ticket) -> Option<T> {
        while self.last_taken() < ticket {
            let (selector, value) = self.fresh.pop_front()?;
            self.file(selector, value);
        }
        self.take_filed(self.slot_of(ticket)?)
    }

    fn slot_of(&self, ticket: Ticket) -> Option<u32> {
        let place = self.slots.binary_search_by_key(&ticket, |&(ticket, _)| ticket).ok()?;
        Some(self.slots[place].1).filter(|&slot| self.pool.holds(slot, ticket.0))
    }

    /// The ticket of the receive that last left `fresh`.
    fn last_taken(&self) -> Ticket {
        Ticket(self.count - self.fresh.len() as u64)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64, source: NonZeroU64) -> Option<T> {
        let envelope = Envelope { tag, source };
        let matches = self.classes.iter().filter_map(|(of, _)| self.filed.first(of.key(envelope)));
        if let Some(oldest) = matches.min_by_key(|&slot| self.pool[slot].sequence) {
            return self.take_filed(oldest);
        }
        loop {
            let (selector, value) = self.fresh.pop_front()?;
            if selector.accepts(envelope) {
                return Some(value);
            }
            self.file(selector, value);
        }
    }

    /// Files the receive that last left `fresh`.
    #[inline(always)]
    fn file(&mut self, selector: Selector, value: T) {
        if self.slots.len() > 2 * self.pool.nodes.len() {
            self.slots.retain(|&(ticket, slot)| self.pool.holds(slot, ticket.0));
        }
        let ticket = self.last_taken();
        let slot = self.pool.push(self.filed.list(selector.key()), ticket.0, (selector, value));
        self.slots.push((ticket, slot));
        match self.classes.iter_mut().find(|(class, _)| *class == selector.class()) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((selector.class(), 1)),
        }
    }

    #[inline(always)]
    fn take_filed(&mut self, slot: u32) -> Option<T> {
        let (selector, value) = *self.pool.get(slot)?;
        self.filed.shorten(selector.key(), |list| self.pool.remove(list, slot));
        let place = self.classes.iter().position(|(class, _)| *class == selector.class())?;
        self.classes[place].1 -= 1;
        if self.classes[place].1 == 0 {
            self.classes.swap_remove(place);
        }
        Some(value)
    }
}

/// The most classes by which waiting messages are filed at once. MPI has up to four: with or without
/// a source, and with or without a tag.
const MAX_INDEXES: usize = 8;

/// The oldest waiting messages, filed by their keys in one class.
struct Index {
    class: Class,
    filed: Buckets,
    links: Vec<Link>,
    /// The youngest message that is filed. So is every older one.
    last: u32,
}

/// Tells one waiting message from all others, to take it back.
pub type Name = [u64; 2];

/// Messages that wait for a receive.
pub struct Unexpected<T> {
    /// The messages that came after the last search. They are younger than those in the pool.
    fresh: VecDeque<(Envelope, T)>,
    pool: Pool<(Envelope, T)>,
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
    names: FxHashMap<Name, (u32, u64)>,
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
            return self.fresh.pop_front();
        }
        let slot = self.search(selector)?;
        self.take(slot)
    }

    /// Takes out the message whose `name` is `wanted`. Each is asked for its name at most once.
    pub fn remove_named(&mut self, wanted: Name, name: impl Fn(&T) -> Option<Name>) -> Option<T> {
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
        self.pool.holds(slot, sequence).then(|| self.take(slot))?.map(|(_, value)| value)
    }

    /// Whether the oldest message is fresh and `selector` accepts it; `None` if none waits.
    #[inline(always)]
    fn is_next(&self, selector: Selector) -> Option<bool> {
        Some(self.arrived.first == NONE && selector.accepts(self.fresh.front()?.0))
    }

    fn pool_fresh(&mut self) {
        while let Some(message) = self.fresh.pop_front() {
            self.count += 1;
            self.pool.push(&mut self.arrived, self.count, message);
        }
    }

    #[inline(never)]
    fn search(&mut self, selector: Selector) -> Option<u32> {
        self.pool_fresh();
        if selector.accepts(self.pool.get(self.arrived.first)?.0) {
            return Some(self.arrived.first);
        }
        let Some(place) = self.index_for(selector.class()) else { return self.scan(selector) };
        let index = &mut self.indexes[place];
        if let Some(slot) = index.filed.first(selector.key()) {
            return Some(slot);
        }
        index.links.resize(self.pool.nodes.len(), Link::ALONE);
        loop {
            let last = self.pool.nodes.get(index.last as usize);
            let slot = last.map_or(self.arrived.first, |last| last.link.next);
            let envelope = self.pool.get(slot)?.0;
            if selector.accepts(envelope) {
                return Some(slot);
            }
            index.filed.list(index.class.key(envelope)).push(&mut index.links, slot);
            index.last = slot;
        }
    }

    /// Finds or starts the index of a class. When all are taken they are given up, but only after
    /// scanning has cost as much as filing everything anew would.
    fn index_for(&mut self, class: Class) -> Option<usize> {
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
            None => {
                let (filed, links) = Default::default();
                self.indexes.push(Index { class, filed, links, last: NONE });
            }
        }
        self.active += 1;
        Some(self.active - 1)
    }

    fn scan(&mut self, selector: Selector) -> Option<u32> {
        self.pool.find(self.arrived, |(envelope, _)| {
            self.passed += 1;
            selector.accepts(*envelope)
        })
    }

    #[inline(never)]
    fn take(&mut self, slot: u32) -> Option<(Envelope, T)> {
        let (envelope, node) = (self.pool.get(slot)?.0, &self.pool[slot]);
        for index in &mut self.indexes[..self.active] {
            if index.last != NONE && node.sequence <= self.pool[index.last].sequence {
                let key = index.class.key(envelope);
                index.filed.shorten(key, |list| list.unlink(&mut index.links, slot));
                if index.last == slot {
                    index.last = node.link.previous;
                }
            }
        }
        if self.arrived.first == self.arrived.last {
            self.active = 0;
        }
        self.pool.remove(&mut self.arrived, slot)
    }
}

#[cfg(test)]
mod tests {

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Few tags and sources, so that matches are common, and more classes than there are indexes.
    fn steps() -> impl Strategy<Value = Vec<(u8, Selector, Envelope, usize)>> {
        let spread = |bits: u64| (bits & 3) << 62 | bits >> 2;
        let mask = prop_oneof![Just(!0), (0..16u64).prop_map(spread)];
        let step = (0..8u8, 0..16u64, mask, 0..3u64, 1..3u64, 0..400usize);
        let step = step.prop_map(move |(action, tag, mask, wanted, source, pick)| {
            let (tag, source) = (spread(tag), NonZeroU64::new(source).unwrap());
            let selector = Selector { tag, mask, source: NonZeroU64::new(wanted) };
            (action, selector, Envelope { tag, source }, pick)
        });
        vec(step, 0..1500)
    }

    fn take_first<T>(model: &mut Vec<T>, test: impl FnMut(&T) -> bool) -> Option<T> {
        model.iter().position(test).map(|place| model.remove(place))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn posted_receives_behave_as_a_plain_list(steps in steps(), pushes in 2..5u8) {
            let (mut queue, mut model, mut tickets) = (Posted::default(), Vec::new(), Vec::new());
            for (action, selector, envelope, pick) in steps {
                if action < pushes {
                    model.push((selector, tickets.len()));
                    tickets.push(queue.push(selector, tickets.len()));
                } else if action < 7 {
                    let expected = take_first(&mut model, |entry| entry.0.accepts(envelope));
                    prop_assert_eq!(queue.take_match(envelope), expected.map(|entry| entry.1));
                } else if let Some(id) = tickets.len().checked_sub(1 + pick % 20) {
                    let expected = take_first(&mut model, |entry| entry.1 == id);
                    prop_assert_eq!(queue.cancel(tickets[id]), expected.map(|entry| entry.1));
                }
            }
        }

        #[test]
        fn unexpected_messages_behave_as_a_plain_list(steps in steps(), pushes in 2..5u8) {
            let (mut queue, mut model) = (Unexpected::default(), Vec::new());
            for (id, (action, selector, envelope, pick)) in steps.into_iter().enumerate() {
                let accepted = |entry: &(Envelope, usize)| selector.accepts(entry.0);
                if action < pushes {
                    model.push((envelope, id));
                    queue.push(envelope, id);
                } else if action < 6 {
                    prop_assert_eq!(queue.take_match(selector), take_first(&mut model, accepted));
                } else if action == 6 {
                    let seen = queue.peek(selector).map(|(envelope, id)| (envelope, *id));
                    prop_assert_eq!(seen, model.iter().copied().find(accepted));
                } else {
                    let wanted = id.saturating_sub(pick % 40);
                    let expected = take_first(&mut model, |entry| entry.1 == wanted);
                    let removed = queue.remove_named([0, wanted as u64], |&id| Some([0, id as u64]));
                    prop_assert_eq!(removed, expected.map(|entry| entry.1));
                }
                prop_assert_eq!(queue.peek(Selector { tag: 0, mask: 0, source: None }).is_none(), model.is_empty());
            }
        }
    }

    #[test]
    fn tags_spread_over_the_table_whichever_bits_they_differ_in() {
        for shift in 0..=52 {
            let key = |tag: u64| Selector { tag: tag << shift, mask: !0, source: None }.key();
            let hashes = (0..4096).map(|tag| key(tag).hash() as u64);
            let places: rustc_hash::FxHashSet<_> = hashes.map(|hash| hash % 8192).collect();
            assert!(places.len() > 2048, "{} places at shift {shift}", places.len());
        }
    }
}
