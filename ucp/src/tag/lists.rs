//! Doubly linked lists threaded through vectors, which hold the messages that wait.
//!
//! An element is named by its *slot*. [`NONE`] lies outside every vector, so one bounds check also
//! finds the end of a list.

use std::ops::Index;

/// No slot.
pub const NONE: u32 = u32::MAX;

/// An element's neighbours in one list.
#[derive(Clone, Copy)]
pub struct Neighbours {
    pub previous: u32,
    pub next: u32,
}

impl Neighbours {
    const ALONE: Self = Self { previous: NONE, next: NONE };
}

/// The ends of a list.
#[derive(Clone, Copy)]
pub struct List {
    pub first: u32,
    pub last: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { first: NONE, last: NONE }
    }
}

impl List {
    #[inline]
    fn push<T>(&mut self, nodes: &mut [Node<T>], slot: u32) {
        let previous = std::mem::replace(&mut self.last, slot);
        nodes[slot as usize].link = Neighbours { previous, next: NONE };
        match nodes.get_mut(previous as usize) {
            Some(previous) => previous.link.next = slot,
            None => self.first = slot,
        }
    }

    #[inline]
    fn unlink<T>(&mut self, nodes: &mut [Node<T>], slot: u32) {
        let Neighbours { previous, next } = nodes[slot as usize].link;
        match nodes.get_mut(previous as usize) {
            Some(previous) => previous.link.next = next,
            None => self.first = next,
        }
        match nodes.get_mut(next as usize) {
            Some(next) => next.link.previous = previous,
            None => self.last = previous,
        }
    }
}

/// One of the [`Slots`].
pub struct Node<T> {
    /// Its place in a list; for a free slot, `next` is the next free one.
    pub link: Neighbours,
    /// Its age: later values have higher numbers.
    pub sequence: u64,
    value: Option<T>,
}

/// Values in reusable slots, each with room to be in one list.
pub struct Slots<T> {
    pub nodes: Vec<Node<T>>,
    free: u32,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), free: NONE }
    }
}

impl<T> Slots<T> {
    /// Stores `value` at the end of `list`, and returns its slot.
    #[inline]
    pub fn push(&mut self, list: &mut List, sequence: u64, value: T) -> u32 {
        if self.free as usize >= self.nodes.len() {
            self.grow();
        }
        let slot = self.free;
        let node = &mut self.nodes[slot as usize];
        (self.free, node.sequence, node.value) = (node.link.next, sequence, Some(value));
        list.push(&mut self.nodes, slot);
        slot
    }

    #[cold]
    fn grow(&mut self) {
        assert!(self.nodes.len() < NONE as usize, "too many entries wait for a match");
        self.free = self.nodes.len() as u32;
        self.nodes.push(Node { link: Neighbours::ALONE, sequence: 0, value: None });
    }

    /// Takes out the value in `slot`, which is in `list`.
    #[inline]
    pub fn remove(&mut self, list: &mut List, slot: u32) -> Option<T> {
        list.unlink(&mut self.nodes, slot);
        let node = &mut self.nodes[slot as usize];
        node.link.next = std::mem::replace(&mut self.free, slot);
        node.value.take()
    }

    /// The slot of the first value in `list` that passes `test`.
    pub fn find(&self, list: List, mut test: impl FnMut(&T) -> bool) -> Option<u32> {
        let mut slot = list.first;
        while !test(self.get(slot)?) {
            slot = self[slot].link.next;
        }
        Some(slot)
    }

    /// Whether `slot` still holds the value that was numbered `sequence`.
    pub fn holds(&self, slot: u32, sequence: u64) -> bool {
        self.get(slot).is_some() && self[slot].sequence == sequence
    }

    /// The value in `slot`, which may be free or [`NONE`].
    #[inline]
    pub fn get(&self, slot: u32) -> Option<&T> {
        self.nodes.get(slot as usize)?.value.as_ref()
    }

    pub fn get_mut(&mut self, slot: u32) -> Option<&mut T> {
        self.nodes.get_mut(slot as usize)?.value.as_mut()
    }
}

impl<T> Index<u32> for Slots<T> {
    type Output = Node<T>;

    #[inline]
    fn index(&self, slot: u32) -> &Node<T> {
        &self.nodes[slot as usize]
    }
}
