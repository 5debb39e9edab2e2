//! A GPU buffer that the sender can map, for messages where neither side's own buffer can be.
//!
//! It has two halves, so that the sender fills one while the receiver empties the other. Each is handed
//! out from its start, and starts again once all of its parts have come back.

use std::time::Instant;

use ucs::{Result, Span};

use super::import::IDLE;
use crate::context::Context;
use crate::memory::Chunk;

/// Two processes on one GPU take 300 µs to swap turns, so each turn must move a lot.
const HALF: usize = 16 << 20;
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Default)]
struct Half {
    filled: usize,
    parts: usize,
}

struct Buffer {
    ordinal: i32,
    chunk: Chunk,
    halves: [Half; 2],
    used: Instant,
}

/// One connection's buffers: one for each device on which it has needed one lately.
#[derive(Default)]
pub struct Bounce(Vec<Buffer>);

impl Bounce {
    /// Room on the device of `near` for some or all of `len` bytes; `None` while there is none.
    pub fn take(&mut self, near: &Context, len: usize) -> Result<Option<Span>> {
        let ordinal = near.ordinal;
        let index =
            self.0.iter().position(|buffer| buffer.ordinal == ordinal).unwrap_or(self.0.len());
        if index == self.0.len() {
            let chunk = near.bind().and_then(|_bound| Chunk::create(ordinal, 2 * HALF));
            let chunk = chunk.map_err(|error| error.context("cannot make a staging buffer"))?;
            self.0.push(Buffer {
                ordinal,
                chunk,
                halves: Default::default(),
                used: Instant::now(),
            });
        }
        let (buffer, len) = (&mut self.0[index], len.min(HALF));
        let room = buffer.halves.iter_mut().enumerate().find(|(_, half)| half.filled + len <= HALF);
        Ok(room.map(|(index, half)| {
            let address = buffer.chunk.address as usize + index * HALF + half.filled;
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
            let offset = (part.address as usize).wrapping_sub(buffer.chunk.address as usize);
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
            buffer.halves.iter().all(|half| half.parts == 0).then(|| buffer.used + IDLE)
        };
        self.0.retain(|buffer| expiry(buffer).is_none_or(|time| now < time));
        self.0.iter().filter_map(expiry).min()
    }
}
