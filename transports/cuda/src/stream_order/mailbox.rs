//! The host memory from which the kernels of one stream's gates take their orders.
//!
//! The gates of one stream share a mailbox, as they run in turn. An order is posted only while the first
//! of them is shut, and a kernel leaves only when it has made every order that was posted.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use ucs::Result;

use super::word::Word;
use crate::copy_kernel::{GATE_BLOCKS, Order};
use crate::driver::binding::Bound;
use crate::driver::pinned::Pinned;

// The mailbox in 32-bit words, as `copy_kernel.ptx` has it.
const POSTED: usize = 0;
const OPENED: usize = 1;
const DONE: usize = 32;
const LEFT: usize = DONE + GATE_BLOCKS;
const RING: usize = LEFT + GATE_BLOCKS;
const SLOTS: u32 = 256;
const SLOT_WORDS: usize = size_of::<Order>() / size_of::<u32>();

/// A gate that its stream has not been let past.
struct Entry {
    /// What the stream waits for before its kernel starts.
    start: Arc<Word>,
    /// Reached when the stream gets to the gate.
    arrival: Arc<Word>,
    /// Whether the stream had no other work when the gate was made.
    was_idle: bool,
    /// Whether the driver has taken its kernel.
    is_launched: bool,
    made: Instant,
    shut: bool,
}

pub struct Mailbox {
    memory: Pinned,
    /// The first is shut. Its number is one more than `opened`.
    gates: VecDeque<Entry>,
    opened: u32,
    posted: u32,
    /// Orders for which the ring had no room. Whoever waits for them posts them.
    backlog: VecDeque<Order>,
}

impl Mailbox {
    pub fn new(bound: &Bound) -> Result<Self> {
        let memory = Pinned::new(bound, (RING + SLOTS as usize * SLOT_WORDS) * size_of::<u32>())?;
        Ok(Self { memory, gates: VecDeque::new(), opened: 0, posted: 0, backlog: VecDeque::new() })
    }

    /// When its first gate was made, if it has one.
    pub fn shut_since(&self) -> Option<Instant> {
        self.gates.front().map(|gate| gate.made)
    }

    /// Whether its first gate's kernel would start at once. Where the hardware `queues_are_shared`, an idle
    /// stream may be held up by another's gate.
    pub fn has_arrived(&self, queues_are_shared: bool) -> bool {
        let is_here =
            |gate: &Entry| gate.arrival.is_reached() || (gate.was_idle && !queues_are_shared);
        self.gates.front().is_some_and(|gate| gate.is_launched && is_here(gate))
    }

    /// Whether it has no gate, and the last kernel has left.
    pub fn is_unused(&self) -> bool {
        let mut blocks = self.memory.words()[LEFT..RING].iter();
        self.gates.is_empty() && blocks.all(|block| block.load(Acquire) == self.opened)
    }

    /// The arguments of the next kernel: the mailbox's address, and the number of its gate.
    pub fn next_kernel(&self) -> (u64, u32) {
        (self.memory.on_device(), self.opened.wrapping_add(self.gates.len() as u32 + 1))
    }

    /// Adds a shut gate for that kernel.
    pub fn shut(&mut self, start: Arc<Word>, arrival: Arc<Word>, was_idle: bool) {
        let (is_launched, made) = (false, Instant::now());
        self.gates.push_back(Entry { start, arrival, was_idle, is_launched, made, shut: true });
    }

    fn gate(&mut self, number: u32) -> &mut Entry {
        &mut self.gates[number.wrapping_sub(self.opened) as usize - 1]
    }

    pub fn launched(&mut self, number: u32) {
        self.gate(number).is_launched = true;
    }

    pub fn open(&mut self, number: u32) {
        self.gate(number).shut = false;
        let count = self.gates.iter().take_while(|gate| !gate.shut).count();
        self.opened = self.opened.wrapping_add(count as u32);
        self.advance();
        self.gates.drain(..count).for_each(|gate| gate.start.reach());
    }

    /// Hands `orders` to the first gate's kernel, and returns the count at which they are done. With no
    /// gate, they are for the next kernel, which then leaves.
    pub fn post(&mut self, orders: impl IntoIterator<Item = Order>) -> u32 {
        self.backlog.extend(orders);
        self.opened = self.opened.wrapping_add(self.gates.is_empty().into());
        self.advance();
        self.gates.front().inspect(|gate| gate.start.reach());
        self.posted.wrapping_add(self.backlog.len() as u32)
    }

    /// Fills the ring from the backlog, and returns how many orders are done.
    pub fn advance(&mut self) -> u32 {
        let words = self.memory.words();
        let counts = words[DONE..LEFT].iter().map(|count| count.load(Acquire));
        let open = counts.map(|count| self.posted.wrapping_sub(count)).max().unwrap_or(0);
        let done = self.posted.wrapping_sub(open);
        let room = self.backlog.len().min((SLOTS - open) as usize);
        for Order { from, to, len } in self.backlog.drain(..room) {
            let slot = &words[RING + (self.posted % SLOTS) as usize * SLOT_WORDS..];
            for (halves, value) in slot.chunks(2).zip([from, to, len]) {
                halves[0].store(value as u32, Relaxed);
                halves[1].store((value >> 32) as u32, Relaxed);
            }
            self.posted = self.posted.wrapping_add(1);
        }
        words[POSTED].store(self.posted, Release);
        if self.backlog.is_empty() {
            words[OPENED].store(self.opened, Release);
        }
        done
    }
}
