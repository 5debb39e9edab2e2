//! Buffers that other workers of this process may copy to and from.
//!
//! Their copies are issued under the table's lock. So its owner can empty it and wait for those copies,
//! with no help.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustc_hash::FxHashMap;
use ucs::{Result, Span, error, lock};
use uct::{Pending, TransferId};

use super::wire::malformed;
use crate::copy::batch::Batch;

/// It is random, as a process may hold two copies of this library.
type Name = [u8; 8];

static TABLES: Mutex<BTreeMap<Name, Weak<BufferTable>>> = Mutex::new(BTreeMap::new());

pub struct BufferTable {
    name: Name,
    contents: Mutex<Contents>,
}

#[derive(Default)]
pub struct Contents {
    buffers: FxHashMap<TransferId, Span>,
    copies: Vec<Arc<Mutex<Batch>>>,
}

impl BufferTable {
    pub fn new() -> Result<Arc<Self>> {
        let table = Arc::new(Self { name: ucs::os::random()?, contents: Mutex::default() });
        lock(&TABLES).insert(table.name, Arc::downgrade(&table));
        Ok(table)
    }

    pub fn name(&self) -> &[u8] {
        &self.name
    }

    pub fn find(name: &[u8]) -> Result<Arc<Self>> {
        let table = lock(&TABLES).get(name).and_then(Weak::upgrade);
        table
            .ok_or_else(|| error!(Unreachable, "its owner has closed, or uses another copy of UCR"))
    }

    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }
}

impl Contents {
    pub fn put(&mut self, id: TransferId, buffer: Span) {
        self.buffers.insert(id, buffer);
    }

    pub fn remove(&mut self, id: TransferId) {
        self.buffers.remove(&id);
    }

    pub fn get(&self, id: TransferId) -> Result<Span> {
        self.buffers
            .get(&id)
            .copied()
            .ok_or_else(|| error!(PeerLost, "the sender withdrew its buffer"))
    }

    /// The `len` bytes of a buffer from `offset` on.
    pub fn part(&self, id: TransferId, offset: usize, len: usize) -> Result<Span> {
        Some(self.get(id)?.skip(offset).take(len)).filter(|it| it.len == len).ok_or_else(malformed)
    }

    /// Notes copies that use its buffers, and returns whether any is under way.
    pub fn track<'a>(&mut self, new: impl IntoIterator<Item = &'a Arc<Mutex<Batch>>>) -> bool {
        self.copies.retain(|batch| lock(batch).poll().is_pending());
        self.copies.extend(new.into_iter().cloned());
        !self.copies.is_empty()
    }

    /// Withdraws every buffer, and returns whether nothing touches them any more.
    pub fn close(&mut self) -> bool {
        self.buffers.clear();
        !self.track([])
    }
}

impl Drop for BufferTable {
    fn drop(&mut self) {
        lock(&TABLES).remove(&self.name);
    }
}
