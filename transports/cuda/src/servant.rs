//! A kernel that makes UCR's copies while gates may block every hardware queue.
//!
//! A context's streams share a few hardware queues, and a shut gate holds up all that is behind it in
//! its queue. A copy queued there would wait for the gate that waits for it. The servant is started
//! before that can happen, and takes its orders from host memory, past the queues.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard};

use cudarc::driver::sys;
use ucs::Result;

use crate::context::Bound;
use crate::driver::{Handle, lock};
use crate::kernel::{Loaded, Order, SERVANT_BLOCKS};
use crate::queue::new_stream;
use crate::staging::Pinned;

// The mailbox in 32-bit words, as `kernel.ptx` has it.
const POSTED: usize = 0;
const DONE: usize = 16;
const RING: usize = 32;
const SLOTS: u32 = 256;
const SLOT_WORDS: usize = size_of::<Order>() / size_of::<u32>();

/// One context's servant.
#[derive(Default)]
pub struct Servant(Mutex<Option<Mailbox>>);

pub struct Mailbox {
    stream: Handle<sys::CUstream_st>,
    memory: Pinned,
    on_duty: bool,
    posted: u32,
    /// Orders for which the ring had no room. Whoever polls for an earlier one posts them.
    backlog: VecDeque<Order>,
}

impl Servant {
    /// Holds the servant on or off duty.
    pub fn hold(&self) -> MutexGuard<'_, Option<Mailbox>> {
        lock(&self.0)
    }

    /// Puts it on duty, if it is not.
    pub fn start(&self, bound: &Bound, kernels: &Loaded) -> Result<()> {
        let mut held = self.hold();
        let mailbox = match &mut *held {
            Some(mailbox) => mailbox,
            none => none.insert(Mailbox {
                stream: new_stream(bound)?,
                memory: Pinned::new(
                    bound,
                    (RING + SLOTS as usize * SLOT_WORDS) * size_of::<u32>(),
                )?,
                on_duty: false,
                posted: 0,
                backlog: VecDeque::new(),
            }),
        };
        if !mailbox.on_duty {
            // SAFETY: the context is current, and the mailbox lasts as long as it does. The stream
            // makes this kernel wait for the previous one to leave.
            unsafe { kernels.serve(mailbox.stream.0, mailbox.memory.on_device) }?;
            mailbox.on_duty = true;
        }
        Ok(())
    }

    /// Lets it leave when it has made the copies that it was given.
    pub fn dismiss(&self) {
        if let Some(mailbox) = self.hold().as_mut().filter(|mailbox| mailbox.on_duty) {
            mailbox.post([Order::default()]);
            mailbox.on_duty = false;
        }
    }
}

impl Mailbox {
    pub fn is_on_duty(&self) -> bool {
        self.on_duty
    }

    /// Hands over `orders`, and returns the count at which they are done.
    pub fn post(&mut self, orders: impl IntoIterator<Item = Order>) -> u32 {
        self.backlog.extend(orders);
        self.advance();
        self.posted.wrapping_add(self.backlog.len() as u32)
    }

    /// Fills the ring from the backlog, and returns how many orders are done.
    pub fn advance(&mut self) -> u32 {
        let words = self.memory.words();
        let counts = words[DONE..][..SERVANT_BLOCKS].iter().map(|count| count.load(Acquire));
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
        done
    }
}
