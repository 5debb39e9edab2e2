//! A stand-in for GPU memory that an RDMA adapter can register, as with a peer-memory module.
//!
//! It is host memory. Copies read a second image of it, which takes in an adapter's writes only when
//! they are flushed, so a missing flush or a stale registration shows as wrong bytes.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;

use ucs::os::Mapping;
use ucs::{MemoryKind, Result, Span};
use uct::{Allocation, Device, Pending, Piece, Stream};

pub struct Pinnable;

/// Each allocation's id and visible image, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, (u64, Vec<u8>)>> = Mutex::new(BTreeMap::new());

/// Calls `visit` with the id and the visible image of `span`, if it is this device's.
fn find<T>(span: Span, visit: impl FnOnce(u64, Span) -> T) -> Option<T> {
    let mut allocations = ALLOCATIONS.lock().unwrap();
    let (start, (id, image)) = allocations.range_mut(..=span.address.addr()).next_back()?;
    let image = image.get_mut(span.address.addr() - start..)?.get_mut(..span.len)?;
    Some(visit(*id, image.into()))
}

struct Memory(Mapping);

impl Allocation for Memory {
    fn span(&self) -> Span {
        self.0.span()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        ALLOCATIONS.lock().unwrap().remove(&self.span().address.addr());
    }
}

impl Pending for Pinnable {
    fn poll(&mut self) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Device for Pinnable {
    fn allocate(&self, _: MemoryKind, len: usize) -> Result<Box<dyn Allocation>> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let (memory, entry) =
            (Memory(Mapping::private(len)?), (IDS.fetch_add(1, Relaxed), vec![0; len]));
        ALLOCATIONS.lock().unwrap().insert(memory.span().address.addr(), entry);
        Ok(Box::new(memory))
    }

    unsafe fn copy(&self, pieces: &[Piece]) -> Result<Box<dyn Pending>> {
        for &Piece { from, to } in pieces {
            // SAFETY: the caller vouches for the pieces, and an image is as long as its span.
            unsafe {
                find(from, |_, image| image.copy_to(to)).unwrap_or_else(|| from.copy_to(to));
                find(to, |_, image| from.copy_to(image));
            }
        }
        Ok(Box::new(Self))
    }

    fn identify(&self, span: Span) -> Option<u64> {
        find(span, |id, _| id)
    }

    fn flush_adapter_writes(&self, span: Span) -> Result<()> {
        // SAFETY: the span is allocated, as it has an image.
        find(span, |_, image| unsafe { span.copy_to(image) }).expect("it is this device's memory");
        Ok(())
    }

    fn locate(&self, _: Span) -> Result<MemoryKind> {
        unreachable!("a mover is told the kind of memory")
    }

    fn settle(&self, _: Span) -> Result<Option<Box<dyn Pending>>> {
        unreachable!("a mover is given settled memory")
    }

    unsafe fn gate(&self, _: Stream) -> Result<Box<dyn Pending>> {
        unreachable!("a mover knows no streams")
    }

    fn serve_kernels(&self, _: Span) -> Result<Box<dyn Send + Sync>> {
        unreachable!("a mover knows no kernels")
    }

    fn retain(&self, _: Span) -> Result<Box<dyn Send>> {
        unreachable!("a mover's buffers outlive it")
    }

    fn staging(&self, _: Span) -> Result<Box<dyn Allocation>> {
        unreachable!("a mover does not stage")
    }
}
