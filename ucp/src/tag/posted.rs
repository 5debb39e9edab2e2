//! Receives that wait for a message.
//!
//! Each stays in one slot of one cache line. The *fresh* ones, which no search has passed, form a list.
//! They are younger than every filed one.

use std::num::NonZeroU64;

use super::buckets::Buckets;
use super::lists::NONE;
use super::matcher::{Class, Envelope, Selector};

/// In place of the next slot: the receive is filed.
const FILED: u32 = NONE - 1;
/// The bits of a ticket that hold the slot. Its generation is above them.
const SLOT_BITS: u32 = 31;

/// Names a posted receive, in 63 bits. Once the receive is matched or cancelled, it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

#[repr(align(64))]
struct Node<T> {
    selector: Selector,
    /// Left over from an earlier receive while the slot is free.
    value: T,
    /// The next fresh receive, or the next free slot.
    next: u32,
    /// Odd while the slot is in use.
    generation: u32,
}

impl<T> Node<T> {
    #[inline(always)]
    fn ticket(&self, slot: u32) -> Ticket {
        Ticket(u64::from(self.generation) << SLOT_BITS | u64::from(slot))
    }

    #[inline(always)]
    fn vacate(&mut self, slot: u32, free: &mut u32) {
        self.generation = self.generation.wrapping_add(1);
        self.next = std::mem::replace(free, slot);
    }
}

pub struct Posted<T: Copy> {
    nodes: Vec<Node<T>>,
    free: u32,
    /// The ends of the fresh list. `last` means nothing while it is empty.
    first: u32,
    last: u32,
    filed: Buckets,
    /// How many receives have been filed, and by slot how many had been before each.
    count: u64,
    ages: Vec<u64>,
    /// The classes of the filed receives, and how many each has.
    classes: Vec<(Class, usize)>,
}

impl<T: Copy> Default for Posted<T> {
    fn default() -> Self {
        let (nodes, filed, ages, classes) = Default::default();
        Self { nodes, free: NONE, first: NONE, last: NONE, filed, count: 0, ages, classes }
    }
}

impl<T: Copy> Posted<T> {
    /// Adds a receive, as the youngest.
    #[inline]
    pub fn push(&mut self, selector: Selector, value: T) -> Ticket {
        loop {
            match self.try_push(selector, || Some(value)) {
                Some(ticket) => return ticket,
                None => self.grow(selector, value),
            }
        }
    }

    /// As [`Posted::push`], if a slot is free and `make` then gives a value.
    #[inline(always)]
    pub fn try_push(
        &mut self,
        selector: Selector,
        make: impl FnOnce() -> Option<T>,
    ) -> Option<Ticket> {
        let (slot, nodes) = (self.free, &mut self.nodes[..]);
        let node = nodes.get_mut(slot as usize)?;
        (node.value, node.selector) = (make()?, selector);
        self.free = std::mem::replace(&mut node.next, NONE);
        node.generation = node.generation.wrapping_add(1);
        let (ticket, last) = (node.ticket(slot), std::mem::replace(&mut self.last, slot));
        match nodes.get_mut(last as usize) {
            Some(last) if self.first != NONE => last.next = slot,
            _ => self.first = slot,
        }
        Some(ticket)
    }

    #[cold]
    fn grow(&mut self, selector: Selector, value: T) {
        assert!(self.nodes.len() < 1 << SLOT_BITS, "too many receives wait for a message");
        self.free = self.nodes.len() as u32;
        self.nodes.push(Node { selector, value, next: NONE, generation: 0 });
        self.ages.push(0);
    }

    /// Takes out the oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn take_match(&mut self, envelope: Envelope) -> Option<T> {
        self.take_if(envelope, |&value| Some(value))
    }

    /// As [`Posted::take_match`], but the receive stays unless `convert` makes something of it.
    #[inline(always)]
    pub fn take_if<R>(
        &mut self,
        envelope: Envelope,
        convert: impl FnOnce(&T) -> Option<R>,
    ) -> Option<R> {
        let slot = self.first;
        if self.classes.is_empty() {
            let node = self.nodes.get_mut(slot as usize)?;
            if node.selector.accepts(envelope) {
                let converted = convert(&node.value)?;
                self.first = node.next;
                node.vacate(slot, &mut self.free);
                return Some(converted);
            }
        }
        let slot = self.search(envelope.tag, envelope.source)?;
        let converted = convert(&self.nodes[slot as usize].value)?;
        self.remove(slot);
        Some(converted)
    }

    /// A receive, unless it has been matched or cancelled.
    pub fn get_mut(&mut self, ticket: Ticket) -> Option<&mut T> {
        self.slot_of(ticket).map(|slot| &mut self.nodes[slot as usize].value)
    }

    /// The tickets of all the receives, oldest first.
    pub fn tickets(&mut self) -> Vec<Ticket> {
        while self.first != NONE {
            self.file_first();
        }
        let all = (0..).zip(&self.nodes);
        let mut used: Vec<_> = all.filter(|(_, node)| node.generation % 2 == 1).collect();
        used.sort_unstable_by_key(|&(slot, _)| self.ages[slot as usize]);
        used.into_iter().map(|(slot, node)| node.ticket(slot)).collect()
    }

    /// Whether no receive waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == NONE && self.classes.is_empty()
    }

    /// Takes out a receive, unless it has been matched or cancelled.
    pub fn cancel(&mut self, ticket: Ticket) -> Option<T> {
        let slot = self.slot_of(ticket)?;
        while self.first != slot && self.nodes[slot as usize].next != FILED {
            self.file_first();
        }
        self.remove(slot);
        Some(self.nodes[slot as usize].value)
    }

    fn slot_of(&self, ticket: Ticket) -> Option<u32> {
        let slot = (ticket.0 % (1 << SLOT_BITS)) as u32;
        let node = self.nodes.get(slot as usize)?;
        (node.generation % 2 == 1 && node.ticket(slot) == ticket).then_some(slot)
    }

    /// The slot of the oldest match, which is then filed or is the first fresh one.
    #[inline(never)]
    fn search(&mut self, tag: u64, source: NonZeroU64) -> Option<u32> {
        let (envelope, mut oldest) = (Envelope { tag, source }, None);
        for (class, _) in &self.classes {
            let key = class.key(envelope);
            let has_key = |slot| self.nodes[slot as usize].selector.key() == key;
            if let Some(slot) = self.filed.first(key.hash(), has_key)
                && oldest.is_none_or(|it: u32| self.ages[slot as usize] < self.ages[it as usize])
            {
                oldest = Some(slot);
            }
        }
        oldest.or_else(|| self.search_fresh(envelope))
    }

    #[inline(never)]
    fn search_fresh(&mut self, envelope: Envelope) -> Option<u32> {
        while !self.nodes.get(self.first as usize)?.selector.accepts(envelope) {
            self.file_first();
        }
        Some(self.first)
    }

    #[inline(always)]
    fn file_first(&mut self) {
        let slot = self.first;
        let node = &mut self.nodes[slot as usize];
        let (key, class) = (node.selector.key(), node.selector.class());
        self.first = std::mem::replace(&mut node.next, FILED);
        self.filed.push(slot, key.hash(), |it| self.nodes[it as usize].selector.key() == key);
        self.ages[slot as usize] = self.count;
        self.count += 1;
        match self.classes.iter_mut().find(|(known, _)| *known == class) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((class, 1)),
        }
    }

    /// Takes out a receive that is filed, or is the first fresh one.
    #[inline(never)]
    fn remove(&mut self, slot: u32) {
        let node = &mut self.nodes[slot as usize];
        let (next, class) = (node.next, node.selector.class());
        node.vacate(slot, &mut self.free);
        if next != FILED {
            self.first = next;
            return;
        }
        self.filed.remove(slot);
        let Some(place) = self.classes.iter().position(|(known, _)| *known == class) else {
            return;
        };
        self.classes[place].1 -= 1;
        if self.classes[place].1 == 0 {
            self.classes.swap_remove(place);
        }
    }
}
