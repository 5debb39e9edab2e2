//! Making UCR's copies from inside a gate, where nothing can hold them up.
//!
//! While a gate is shut, a copy given to the driver may never run. It can land behind the gate in a
//! shared hardware queue, or be [held](crate::held) by a call that waits for the gate.
//! So each gate ends in a kernel, the servant,
//! that takes orders from host memory until the gate opens. The stream gets to it only once there is an
//! order, so it does not spin while the transfer waits for its peer.
//!
//! The gates of one stream share a mailbox, as they run in turn. An order is posted only while the first
//! of them is shut, and a servant leaves only when it has made every order that was posted.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use ucs::{Result, lock};

use crate::context::{Bound, Context};
use crate::kernel::{Order, SERVANT_BLOCKS};
use crate::staging::Pinned;
use crate::word::Word;

// The mailbox in 32-bit words, as `kernel.ptx` has it.
const POSTED: usize = 0;
const OPENED: usize = 1;
const DONE: usize = 32;
const LEFT: usize = DONE + SERVANT_BLOCKS;
const RING: usize = LEFT + SERVANT_BLOCKS;
const SLOTS: u32 = 256;
const SLOT_WORDS: usize = size_of::<Order>() / size_of::<u32>();

/// How many hardware queues the streams of a context share.
static QUEUES: LazyLock<usize> = LazyLock::new(|| {
    let setting = |name| std::env::var(name).ok()?.trim().parse().ok().filter(|count| *count > 0);
    let compute = setting("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8).min(32);
    setting("CUDA_DEVICE_MAX_COPY_CONNECTIONS").map_or(compute, |copy: usize| copy.min(compute))
});

/// Orders that a servant has. They are done when the mailbox at this place reaches the count.
#[derive(Clone, Copy)]
pub struct Posted {
    pub mailbox: usize,
    pub count: u32,
}

/// Gives `orders` to a servant, if `context` has a gate. The context is alive.
pub fn post(context: &Arc<Context>, orders: impl Iterator<Item = Order> + Clone) -> Option<Posted> {
    let reserves = context.reserves.get()?;
    orders.clone().next()?;
    let mut mailboxes = lock(&context.mailboxes);
    mailboxes.oldest()?;
    let mailbox = match mailboxes.choose() {
        Some(mailbox) => mailbox,
        None => {
            drop(mailboxes);
            if let Some(posted) = reserves.escort.post(context, orders.clone()) {
                return Some(posted);
            }
            mailboxes = lock(&context.mailboxes);
            mailboxes.choose().or(mailboxes.oldest())?
        }
    };
    Some(Posted { mailbox, count: mailboxes.0[mailbox].post(orders) })
}

/// A gate that its stream has not been let past.
struct Entry {
    /// What the stream waits for before its servant starts.
    start: Arc<Word>,
    /// Reached when the stream gets to the gate.
    arrival: Arc<Word>,
    /// Whether the stream had no other work when the gate was made.
    was_idle: bool,
    /// Whether the driver has taken its servant.
    is_launched: bool,
    made: Instant,
    shut: bool,
}

/// The gates of one stream, and the orders for their servants.
pub struct Mailbox {
    stream: Option<u64>,
    /// Whether it is the [escort](crate::escort)'s, and no stream's.
    is_set_aside: bool,
    /// Held while a gate is put into the stream, so that they go in by number.
    pub entrance: Arc<Mutex<()>>,
    memory: Pinned,
    /// The first is shut. Its number is one more than `opened`.
    gates: VecDeque<Entry>,
    opened: u32,
    posted: u32,
    /// Orders for which the ring had no room. Whoever waits for them posts them.
    backlog: VecDeque<Order>,
}

/// The mailboxes of one context. They keep their places, and their lock is never held in the driver.
#[derive(Default)]
pub struct Mailboxes(pub Vec<Mailbox>);

impl Mailboxes {
    /// The place of the mailbox for the stream with this id, if it has one or one is spare.
    pub fn find(&mut self, stream: u64) -> Option<usize> {
        let is_spare = |mailbox: &Mailbox| {
            let has_left = |block: &AtomicU32| block.load(Acquire) == mailbox.opened;
            !mailbox.is_set_aside
                && Arc::strong_count(&mailbox.entrance) == 1
                && mailbox.gates.is_empty()
                && mailbox.memory.words()[LEFT..RING].iter().all(has_left)
        };
        let own = self.0.iter().position(|mailbox| mailbox.stream == Some(stream));
        let index = own.or_else(|| self.0.iter().position(is_spare))?;
        self.0[index].stream = Some(stream);
        Some(index)
    }

    /// Adds a mailbox that no stream gets, and returns its place.
    pub fn set_aside(&mut self, mailbox: Mailbox) -> usize {
        self.0.push(Mailbox { is_set_aside: true, ..mailbox });
        self.0.len() - 1
    }

    /// Whether so many streams have gates that the driver's copies could queue behind one. Copies to
    /// and from the host have half of the queues each.
    fn are_crowded(&self) -> bool {
        2 * self.0.iter().filter(|mailbox| !mailbox.gates.is_empty()).count() >= *QUEUES
    }

    fn first_gates(&self) -> impl Iterator<Item = (usize, &Entry)> {
        let places = self.0.iter().enumerate();
        places.filter_map(|(index, mailbox)| Some((index, mailbox.gates.front()?)))
    }

    /// The place of the oldest shut gate. Nothing that holds that up can be waiting for another.
    pub fn oldest(&self) -> Option<usize> {
        self.first_gates().min_by_key(|(_, gate)| gate.made).map(|(index, _)| index)
    }

    /// Where to post orders, unless they are better made on a stream of UCR's.
    fn choose(&self) -> Option<usize> {
        let crowded = self.are_crowded();
        let is_here = |gate: &Entry| gate.arrival.is_reached() || (gate.was_idle && !crowded);
        let here = self.first_gates().find(|(_, gate)| gate.is_launched && is_here(gate));
        here.map(|(index, _)| index).or_else(|| self.oldest().filter(|_| crowded))
    }
}

impl Mailbox {
    pub fn new(bound: &Bound) -> Result<Self> {
        let memory = Pinned::new(bound, (RING + SLOTS as usize * SLOT_WORDS) * size_of::<u32>())?;
        let (entrance, gates, backlog) = Default::default();
        Ok(Self {
            stream: None,
            is_set_aside: false,
            entrance,
            memory,
            gates,
            opened: 0,
            posted: 0,
            backlog,
        })
    }

    /// The servants' argument.
    pub fn address(&self) -> u64 {
        self.memory.on_device
    }

    /// Adds a shut gate, and returns its number.
    pub fn shut(&mut self, start: Arc<Word>, arrival: Arc<Word>, was_idle: bool) -> u32 {
        let (is_launched, made) = (false, Instant::now());
        self.gates.push_back(Entry { start, arrival, was_idle, is_launched, made, shut: true });
        self.opened.wrapping_add(self.gates.len() as u32)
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

    /// Hands `orders` to the first gate's servant, and returns the count at which they are done.
    fn post(&mut self, orders: impl IntoIterator<Item = Order>) -> u32 {
        self.backlog.extend(orders);
        self.advance();
        self.gates[0].start.reach();
        self.posted.wrapping_add(self.backlog.len() as u32)
    }

    /// The argument of the next servant, in a mailbox that is set aside.
    pub fn next_servant(&self) -> (u64, u32) {
        (self.address(), self.opened.wrapping_add(1))
    }

    /// Has that servant make `orders` and leave, and returns the count at which they are done.
    pub fn pass(&mut self, orders: impl IntoIterator<Item = Order>) -> u32 {
        self.backlog.extend(orders);
        self.opened = self.opened.wrapping_add(1);
        self.advance();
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
