//! One of the devices that NCCL is shown, while it is in use: its context, and the memory that is registered with it.
//! A process's communicators share it.

use std::ffi::c_int;
use std::sync::Mutex;

use rustc_hash::FxHashMap;
use ucp::Context;
use ucp::raw::{Data, Registration};
use ucs::slab::{Key, Slab};
use ucs::{MemoryKind, Result, Span, error, lock};

use crate::abi::{POINTER_CUDA, POINTER_HOST};

pub struct Device {
    pub context: Context,
    /// Whether NCCL may choose LL128, whose kernels read a receive's buffer as it fills.
    pub is_read_in_lines: bool,
    registry: Mutex<Registry>,
}

/// An address, a length and a kind of pointer.
type Range = (usize, usize, c_int);

#[derive(Default)]
struct Registry {
    entries: Slab<Entry>,
    by_range: FxHashMap<Range, Key>,
}

struct Entry {
    registration: Registration,
    range: Range,
    holders: usize,
}

impl Device {
    pub fn new(context: Context, is_read_in_lines: bool) -> Self {
        Self { context, is_read_in_lines, registry: Mutex::default() }
    }

    /// Registers `span`, or adds a holder if it is registered.
    ///
    /// # Safety
    /// The memory stays valid until it is released.
    pub unsafe fn register(&self, span: Span, pointer: c_int) -> Result<Key> {
        let kind = match pointer {
            POINTER_HOST => MemoryKind::Host,
            POINTER_CUDA => MemoryKind::Cuda,
            _ => {
                return Err(error!(Unsupported, "pointer type {pointer} is neither host nor CUDA"));
            }
        };
        // SAFETY: passed on to the caller. This can wait for the driver, so no lock is held.
        let registration = unsafe { self.context.register_own(span, kind) }?;
        let range = (span.address as usize, span.len, pointer);
        // One that is not needed is dropped after the lock.
        let Registry { entries, by_range } = &mut *lock(&self.registry);
        let key = match by_range.get(&range) {
            Some(&key) => key,
            None => entries.insert(Entry { registration, range, holders: 0 }),
        };
        by_range.insert(range, key);
        entries[key].holders += 1;
        Ok(key)
    }

    /// Removes a holder. After the last, no transfer touches the memory.
    pub fn release(&self, key: Key) -> Result<()> {
        let mut registry = lock(&self.registry);
        let entry = registry.entries.get_mut(key).ok_or_else(unregistered)?;
        entry.holders -= 1;
        if let Entry { holders: 0, range, .. } = *entry {
            registry.by_range.remove(&range);
            let entry = registry.entries.remove(key);
            // Ending a registration enters the workers.
            drop(registry);
            drop(entry);
        }
        Ok(())
    }

    /// `span`, which lies in the registration `key` unless it is empty.
    pub fn data(&self, key: Key, span: Span) -> Result<Data> {
        if span.len == 0 {
            return Ok(Data::empty());
        }
        let registry = lock(&self.registry);
        let Entry { registration, range, .. } =
            registry.entries.get(key).ok_or_else(unregistered)?;
        let data = registration.data((span.address as usize).wrapping_sub(range.0), span.len);
        data.map_err(|error| error!(InvalidInput, "{error}"))
    }

    /// How many registrations are open, and the transports' own counts.
    pub fn counters(&self) -> Vec<(String, u64)> {
        let mut counters =
            vec![("registrations".into(), lock(&self.registry).by_range.len() as u64)];
        for transport in self.context.transports() {
            let (own, name) = (transport.counters().into_iter(), transport.attributes().name);
            counters.extend(own.map(|(what, count)| (format!("{name}/{what}"), count)));
        }
        counters
    }
}

fn unregistered() -> ucs::Error {
    error!(InvalidInput, "the memory handle did not come from regMr, or has been released")
}
