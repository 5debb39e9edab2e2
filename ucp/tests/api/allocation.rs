//! An operation that ends at once stays off the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ucp::{MemoryKind, Result, Rights, Update};

use crate::{Pair, pair};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_operation_that_ends_at_once_allocates_nothing() -> Result<()> {
    let Pair { alice, bob, to_bob, to_alice } = pair("shm");
    let memory = bob.context().allocate(64, MemoryKind::Host, Rights::all())?;
    let (key, mut buffer) = (&memory.key(), vec![0u8; 8]);
    to_bob.map(key).wait()?;
    for tag in [1, 1, 1, 1, 2] {
        to_alice.send(tag, "12345678").wait()?;
    }
    alice.probe(2).wait()?;
    let _pending = alice.receive(3, vec![0u8]).start();

    // Keeps the service thread out, which would let the connection doze off.
    let _entered = alice.enter();
    let mut round = || -> Result<usize> {
        let before = ALLOCATIONS.get();
        to_bob.send(1, &buffer).wait()?;
        to_bob.send(1, "owned").start().wait()?;
        alice.probe(1).wait()?;
        alice.receive(1, &mut buffer).wait()?;
        buffer = alice.receive(1, std::mem::take(&mut buffer)).start().wait()?.0;
        to_bob.put(key, 8, &buffer).wait()?;
        to_bob.get(key, 8, &mut buffer).wait()?;
        to_bob.fetch(key, 0, Update::Add(1u64)).start().wait()?;
        Ok(ALLOCATIONS.get() - before)
    };
    // The first wakes the connection, and sizes the tables.
    round()?;
    assert_eq!(round()?, 0);
    Ok(())
}
