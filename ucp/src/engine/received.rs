//! Bare receives that are over, until the owner runs their completions.

use super::Completion;

#[derive(Clone, Copy)]
pub struct Received {
    pub completion: Completion,
    pub tag: u64,
    pub len: usize,
    pub source: u64,
}

/// A queue that is nearly always emptied at once, so it has no need to wrap round.
#[derive(Default)]
pub struct ReceivedQueue {
    items: Vec<Received>,
    first: usize,
}

impl ReceivedQueue {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.items.len() - self.first
    }

    #[inline(always)]
    pub fn push(&mut self, received: Received) {
        if self.items.len() == self.items.capacity() {
            self.make_room();
        }
        self.items.push(received);
    }

    #[cold]
    fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.first));
        self.items.reserve(self.items.len() + 1);
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Received> {
        let received = *self.items.get(self.first)?;
        self.first += 1;
        if self.first == self.items.len() {
            self.items.clear();
            self.first = 0;
        }
        Some(received)
    }
}
