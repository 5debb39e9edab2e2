//! The width at which each eight bytes of a [`Memory`](super::Memory) have been handed out as atomics.
//!
//! Atomics that overlap must have one width, and nothing tells when a reference to one has ended. So the
//! first width stays for as long as the memory does.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use ucs::{Result, Span, error};
use zerocopy::FromZeros;

/// Two bits for each eight bytes: none, or a quarter of the width. Pages that no word has used cost nothing.
#[derive(Default)]
pub struct Widths(OnceLock<Option<Box<[AtomicU8]>>>);

impl Widths {
    /// Fails if the eight bytes around `word`, which lies in `memory`, have had words of the other width.
    pub fn claim(&self, memory: Span, word: Span) -> Result<()> {
        let make = || <[AtomicU8]>::new_box_zeroed_with_elems(memory.len / 32 + 2).ok();
        let table = self.0.get_or_init(make).as_ref();
        let table = table.ok_or_else(|| error!(OutOfResources, "no memory to list the words"))?;
        let place = word.address.addr() / 8 - memory.address.addr() / 8;
        let (shift, wanted) = (place % 4 * 2, word.len as u8 / 4);
        let claim = |bits: u8| (bits >> shift & 3 == 0).then_some(bits | wanted << shift);
        match table[place / 4].try_update(Relaxed, Relaxed, claim) {
            Err(bits) if bits >> shift & 3 != wanted => Err(error!(
                InvalidInput,
                "the word at offset {} is within eight bytes that have been used at the other width",
                word.address.addr() - memory.address.addr()
            )),
            _ => Ok(()),
        }
    }
}
