//! Memory that the processor cannot touch: recognising it, ordering with it and copying it.
//!
//! The buffer decides, not the thread: no call depends on or changes the caller's current context.

use std::os::fd::OwnedFd;
use std::task::{Poll, Waker};

use ucs::{MemoryKind, Result, Span, error};

/// Work on a device that ends later. It is not polled again once it is ready.
pub trait Pending: Send {
    /// Whether the work has ended. Once it has, on an error too, it touches its memory no more.
    fn poll(&mut self) -> Poll<Result<()>>;

    /// Asks for `waker` to be used when the work has ended. Work that answers `false` is short, and
    /// is polled until then. This may be called more than once.
    fn wake(&mut self, _waker: &Waker) -> bool {
        false
    }
}

impl dyn Pending {
    /// Polls until the work has ended, for work that is short.
    pub fn wait(mut self: Box<Self>) -> Result<()> {
        loop {
            match self.poll() {
                Poll::Ready(result) => return result,
                Poll::Pending => std::thread::yield_now(),
            }
        }
    }
}

/// Memory from a device, freed or pooled on drop.
pub trait Allocation: Send + Sync {
    /// Where it is.
    fn span(&self) -> Span;
}

/// One part of a copy.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// What is read.
    pub from: Span,
    /// Where it is written; it has the same length.
    pub to: Span,
}

/// The application's handle to a queue of device work, such as a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub usize);

/// A kind of accelerator, with all of its units.
pub trait Device: Send + Sync {
    /// What kind of memory a non-empty `span` is. Device memory that was freed, or that ends before
    /// the span does, is an error. It runs for every buffer whose kind the caller did not state, so
    /// it must be quick, and must not start the driver.
    fn locate(&self, span: Span) -> Result<MemoryKind>;

    /// Waits for copies and fills of the device memory `span` that the application believes to be
    /// finished, because their calls have returned. `None` if there can be none. The wait has a limit.
    fn settle(&self, span: Span) -> Result<Option<Box<dyn Pending>>>;

    /// The whole allocation around the device memory `span`, if none of it will ever have to be
    /// [settled](Device::settle) again. The other pieces of a list then need no question of their own.
    fn settled_around(&self, _span: Span) -> Option<Span> {
        None
    }

    /// Puts a gate into `stream`. The result is ready once the work queued before the gate has
    /// ended, and work queued after it waits until the result is dropped.
    ///
    /// # Safety
    /// `stream` is a live stream of this kind of device.
    unsafe fn gate(&self, stream: Stream) -> Result<Box<dyn Pending>>;

    /// Keeps the device memory `span` usable for as long as the result lives, even if the application
    /// meanwhile queues its release. The caller has a shut gate that such a release waits behind.
    fn retain(&self, span: Span) -> Result<Box<dyn Send>>;

    /// Starts to copy `pieces`, each with device memory on one side at least. When the result is ready
    /// the bytes are visible to every thread and stream. On an error no copy is left running. The copies
    /// may not start until the result is polled.
    ///
    /// # Safety
    /// The pieces stay valid until the result is ready, and it is not dropped before that.
    unsafe fn copy(&self, pieces: &[Piece]) -> Result<Box<dyn Pending>>;

    /// Host memory of a size that suits one step of a pipeline, at least 64 KiB, which copies to
    /// and from the device memory `near` at full speed. It stays readable and writable until dropped.
    fn staging(&self, near: Span) -> Result<Box<dyn Allocation>>;

    /// Device memory of `kind`, on the unit that the calling thread is bound to, else on the first.
    /// This starts the driver.
    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Box<dyn Allocation>>;

    /// A number for the one allocation that holds all of the device memory `span`, which no other has
    /// had or will have. `None` if there is no such allocation.
    fn identify(&self, _span: Span) -> Option<u64> {
        None
    }

    /// All of the allocation, or of the chunk of a mapped range, in which the device memory `span` starts.
    fn allocation(&self, _span: Span) -> Option<Span> {
        None
    }

    /// The PCI address of the unit that has the device memory `span`, as sysfs spells it.
    fn pci_address(&self, _span: Span) -> Option<&str> {
        None
    }

    /// A dma-buf of whole host-sized `pages` of device memory, for a network adapter to reach.
    fn export(&self, _pages: Span) -> Result<OwnedFd> {
        Err(error!(Unsupported, "the device has no dma-bufs"))
    }

    /// Makes what a network adapter has written to `span` visible to every stream.
    fn flush_adapter_writes(&self, _span: Span) -> Result<()> {
        Err(error!(Unsupported, "the device cannot order a network adapter's writes"))
    }

    /// Gets ready for transfers of the device memory `span` that running kernels wait for. While the
    /// result lives, they go on whatever the application's threads are waiting for.
    fn serve_kernels(&self, span: Span) -> Result<Box<dyn Send + Sync>>;
}
