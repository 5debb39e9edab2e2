//! The gates of one context, and making copies while one is shut.
//!
//! A copy given to the driver then may never run. It can land behind the gate in a shared hardware queue,
//! or be held up by a [blocking call](crate::deferred) that waits for the gate. So each gate ends in a
//! kernel that takes orders from a [mailbox](super::mailbox) until the gate opens. The stream gets to it
//! only once there is an order, so it does not spin while the transfer waits for its peer.
//!
//! Until some stream has got to its gate, the same kernel is run on a side stream. A copy that the driver
//! has been given cannot be taken back, but a kernel without orders does no harm. So another thread
//! launches it, and it gets the orders only once that has worked.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use ucs::{Result, lock};

use super::mailbox::Mailbox;
use crate::background::Background;
use crate::copy_kernel::{Kernels, Order};
use crate::driver::binding::Bound;
use crate::driver::context::Context;

/// The place of the side stream's mailbox.
const SIDE: usize = 0;
/// How long its kernel waits for orders.
const SIDE_PATIENCE: Duration = Duration::from_millis(2);

/// How many hardware queues the streams of a context share.
static QUEUES: LazyLock<usize> = LazyLock::new(|| {
    let setting = |name| std::env::var(name).ok()?.trim().parse().ok().filter(|count| *count > 0);
    let compute = setting("CUDA_DEVICE_MAX_CONNECTIONS").unwrap_or(8).min(32);
    setting("CUDA_DEVICE_MAX_COPY_CONNECTIONS").map_or(compute, |copy: usize| copy.min(compute))
});

pub struct Gates {
    context: Arc<Context>,
    kernels: Arc<Kernels>,
    launcher: Background,
    /// It is never held in the driver.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// They keep their places.
    slots: Vec<StreamSlot>,
    side: Side,
}

struct StreamSlot {
    mailbox: Mailbox,
    stream: Option<u64>,
    /// Held while a gate is put into the stream, so that they go in by number.
    insertion: Arc<Mutex<()>>,
}

/// The side stream's kernel.
#[derive(Clone, Copy, Default, PartialEq)]
enum Side {
    #[default]
    Absent,
    Launching,
    Waiting,
    Failed,
}

/// Orders that a kernel has. They are done when the mailbox at this place reaches the count.
#[derive(Clone, Copy)]
pub struct Posted {
    slot: usize,
    count: u32,
}

impl Gates {
    pub fn new(context: Arc<Context>, kernels: Arc<Kernels>) -> Arc<Self> {
        Arc::new(Self {
            context,
            kernels,
            launcher: Background::default(),
            state: Mutex::default(),
        })
    }

    /// Whether the context has ever had a gate, and so may have one at any moment.
    pub fn are_used(&self) -> bool {
        !lock(&self.state).slots.is_empty()
    }

    /// The place and the insertion lock of the mailbox for the stream with this id. The context is bound.
    pub(super) fn slot_for(&self, bound: &Bound, stream: u64) -> Result<(usize, Arc<Mutex<()>>)> {
        let is_spare =
            |it: &StreamSlot| Arc::strong_count(&it.insertion) == 1 && it.mailbox.is_unused();
        loop {
            let mut state = lock(&self.state);
            let own = state.slots.iter().position(|slot| slot.stream == Some(stream));
            let spare = || (SIDE + 1..state.slots.len()).find(|&at| is_spare(&state.slots[at]));
            if let Some(index) = own.or_else(spare) {
                state.slots[index].stream = Some(stream);
                return Ok((index, state.slots[index].insertion.clone()));
            }
            drop(state);
            let slot = StreamSlot {
                mailbox: Mailbox::new(bound)?,
                stream: None,
                insertion: Arc::default(),
            };
            lock(&self.state).slots.push(slot);
        }
    }

    pub(super) fn with<T>(&self, slot: usize, visit: impl FnOnce(&mut Mailbox) -> T) -> T {
        visit(&mut lock(&self.state).slots[slot].mailbox)
    }

    /// Gives `orders` to a kernel, if one can take them now. If not, the caller tries again soon.
    pub fn post(self: &Arc<Self>, orders: impl Iterator<Item = Order>) -> Option<Posted> {
        let mut state = lock(&self.state);
        let mailboxes = || state.slots.iter().map(|slot| &slot.mailbox).enumerate();
        let shut = || mailboxes().filter_map(|(at, it)| Some((it.shut_since()?, at)));
        // Nothing that holds up the oldest gate can be waiting for another.
        let (_, oldest) = shut().min()?;
        // The side stream could queue behind a gate. Copies to and from the host have half the queues each.
        let queues_are_shared = 2 * shut().count() >= *QUEUES;
        let arrived =
            mailboxes().find(|(_, it)| it.has_arrived(queues_are_shared)).map(|(at, _)| at);
        let slot = match (arrived, state.side) {
            (Some(slot), _) => slot,
            (_, side) if queues_are_shared || side == Side::Failed => oldest,
            (_, Side::Waiting) => {
                state.side = Side::Absent;
                SIDE
            }
            (_, Side::Absent) => {
                let this = self.clone();
                let queued = self.launcher.run(move || this.launch_on_side_stream());
                state.side = queued.map_or(Side::Failed, |()| Side::Launching);
                return None;
            }
            _ => return None,
        };
        Some(Posted { slot, count: state.slots[slot].mailbox.post(orders) })
    }

    fn launch_on_side_stream(&self) {
        let (mailbox, number) = self.with(SIDE, |mailbox| mailbox.next_kernel());
        let launched = self.context.bind_if_alive().and_then(|bound| {
            let (kernels, stream) = (self.kernels.load(&bound)?, self.context.stream(&bound)?);
            // SAFETY: the stream and the mailbox last as long as the context, which is current.
            unsafe { kernels.serve(stream.0, mailbox, number) }
        });
        lock(&self.state).side = launched.map_or(Side::Failed, |()| Side::Waiting);
        let start = Instant::now();
        while lock(&self.state).side == Side::Waiting && start.elapsed() < SIDE_PATIENCE {
            std::thread::sleep(Duration::from_micros(50));
        }
        let mut state = lock(&self.state);
        if state.side == Side::Waiting {
            state.side = Side::Absent;
            state.slots[SIDE].mailbox.post([]);
        }
    }

    pub fn is_done(&self, Posted { slot, count }: Posted) -> bool {
        self.with(slot, Mailbox::advance).wrapping_sub(count) as i32 >= 0
    }
}
