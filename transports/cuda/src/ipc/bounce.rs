//! A GPU buffer that the sender can map, for messages where neither side's own buffer can be.
//!
//! It has two halves, so that the sender fills one while the receiver empties the other. Each is handed
//! out from its start, and starts again once all of its parts have come back.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use ucs::{MemoryKind, Result, Span, error, lock};
use uct::Allocation;

use crate::copy::copier::Copier;
use crate::memory::allocated::Allocated;
use crate::memory::chunk::Chunk;

/// Two processes on one GPU take 300 µs to swap turns, so each turn must move a lot.
const HALF: usize = 16 << 20;
const ALIGNMENT: usize = 256;
/// How long a buffer is kept after its last use.
const IDLE: Duration = Duration::from_millis(1500);
/// How many buffers the connections of one context have between them. Further peers go through the host.
const MOST_BUFFERS: usize = 8;

/// The context of each buffer in the process.
static PERMITS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// One buffer's place in the budget of the context with this id.
struct Permit(u64);

impl Permit {
    fn take(context: u64) -> Result<Self> {
        let mut permits = lock(&PERMITS);
        if permits.iter().filter(|&&it| it == context).count() == MOST_BUFFERS {
            return Err(error!(OutOfResources, "{MOST_BUFFERS} other peers have one"));
        }
        permits.push(context);
        Ok(Self(context))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut permits = lock(&PERMITS);
        let index = permits.iter().position(|&it| it == self.0).expect("it was taken");
        permits.swap_remove(index);
    }
}

#[derive(Clone, Copy, Default)]
struct Half {
    filled: usize,
    parts: usize,
}

struct Buffer {
    permit: Permit,
    memory: Box<dyn Allocation>,
    halves: [Half; 2],
    used: Instant,
    /// Classic memory is freed by a blocking call and stays mapped in a busy peer, so a new buffer for each
    /// burst could pile up.
    is_kept: bool,
}

/// One connection's buffers: one for each context in which it has needed one lately.
#[derive(Default)]
pub struct Bounce(Vec<Buffer>);

impl Bounce {
    /// Room in the context of `near` for some or all of `len` bytes; `None` while there is none. A sender
    /// that gets no `descriptors` can map only classic memory.
    pub fn take(&mut self, near: &Copier, len: usize, descriptors: bool) -> Result<Option<Span>> {
        let context = near.context.id;
        let index = self.0.iter().position(|it| it.permit.0 == context).unwrap_or(self.0.len());
        if index == self.0.len() {
            let explain = |why: ucs::Error| why.context("cannot make a staging buffer");
            let permit = Permit::take(context).map_err(explain)?;
            let Some(memory) = allocate(near, descriptors).map_err(explain)? else {
                return Ok(None);
            };
            self.0.push(Buffer {
                permit,
                memory,
                halves: Default::default(),
                used: Instant::now(),
                is_kept: !descriptors,
            });
        }
        let (buffer, len) = (&mut self.0[index], len.min(HALF));
        let room = buffer.halves.iter_mut().enumerate().find(|(_, half)| half.filled + len <= HALF);
        Ok(room.map(|(index, half)| {
            let address = buffer.memory.span().address as usize + index * HALF + half.filled;
            *half = Half {
                filled: half.filled + len.next_multiple_of(ALIGNMENT),
                parts: half.parts + 1,
            };
            Span::new(address as *const u8, len)
        }))
    }

    /// Takes back a part that nothing reads or writes any more.
    pub fn give_back(&mut self, part: Span) {
        for buffer in &mut self.0 {
            let offset =
                (part.address as usize).wrapping_sub(buffer.memory.span().address as usize);
            if let Some(half) = buffer.halves.get_mut(offset / HALF) {
                half.parts -= 1;
                if half.parts == 0 {
                    half.filled = 0;
                    buffer.used = Instant::now();
                }
            }
        }
    }

    /// Frees the buffers that have lain idle, and returns when the next one will have.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        let expiry = |buffer: &Buffer| {
            let is_unused = buffer.halves.iter().all(|half| half.parts == 0);
            (is_unused && !buffer.is_kept).then(|| buffer.used + IDLE)
        };
        self.0.retain(|buffer| expiry(buffer).is_none_or(|time| now < time));
        self.0.iter().filter_map(expiry).min()
    }
}

/// `None` while one of UCR's blocking calls passes.
fn allocate(near: &Copier, descriptors: bool) -> Result<Option<Box<dyn Allocation>>> {
    let (_bound, deferred) = (near.context.bind()?, &near.deferred);
    if descriptors {
        return Ok(Some(Box::new(Chunk::create(near.context.ordinal, 2 * HALF)?)));
    }
    match deferred.unless_held(|| Allocated::new(deferred, MemoryKind::Cuda, 2 * HALF)) {
        Some(classic) => Ok(Some(Box::new(classic?))),
        None if deferred.has_gates() || deferred.is_stuck() => {
            Err(error!(InUse, "the CUDA context may be held up"))
        }
        None => Ok(None),
    }
}
