//! Telling GPU memory from the host's.
//!
//! The driver describes freed GPU memory as it does `malloc`'d memory. The two differ in that the
//! processor cannot read the first.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ucs::{MemoryKind, Result, Span, error};

use crate::driver::call::{SUCCESS, status};
use crate::driver::pointer::{Allocator, Place};

/// What kind of memory `span` is.
#[inline]
pub fn locate(span: Span) -> Result<MemoryKind> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if !STARTED.load(Relaxed) {
        // SAFETY: the call may precede `cuInit`, and does not start the driver.
        if unsafe { status!(cuCtxGetCurrent(&mut std::ptr::null_mut())) } != SUCCESS {
            return Ok(MemoryKind::Host);
        }
        STARTED.store(true, Relaxed);
    }
    if is_in_heap(span.address as usize) { Ok(MemoryKind::Host) } else { ask_driver(span) }
}

fn ask_driver(span: Span) -> Result<MemoryKind> {
    /// The driver takes addresses in units of this size, so a unit is the host's or the GPU's.
    const UNIT: usize = 2 << 20;
    /// Beside a message of this size a system call costs nothing.
    const ALWAYS_PROBED: usize = 32 << 10;
    /// Units that the processor could read, plus one. They only spare short messages the probe: the
    /// kind of a live buffer never comes from here.
    static READABLE: [AtomicUsize; 1024] = [const { AtomicUsize::new(0) }; 1024];

    let unit = span.address as usize / UNIT + 1;
    let entry = &READABLE[unit % READABLE.len()];
    let was_readable = entry.load(Relaxed) == unit;
    let Some(place) = Place::at(span.address as u64) else {
        if !was_readable || span.len >= ALWAYS_PROBED {
            if !ucs::os::is_readable(span.address) {
                let address = span.address;
                return Err(error!(
                    InvalidInput,
                    "{address:p} is neither GPU memory nor readable host memory; has it been freed?"
                ));
            }
            entry.store(unit, Relaxed);
        }
        return Ok(MemoryKind::Host);
    };
    let kind = match place.allocator {
        Allocator::Pinned => return Ok(MemoryKind::Host),
        Allocator::Managed => MemoryKind::CudaManaged,
        _ => MemoryKind::Cuda,
    };
    if was_readable {
        entry.store(0, Relaxed);
    }
    place.check_covers(span).map(|()| kind)
}

/// Whether `address` lies below the program break, where the driver can map nothing.
fn is_in_heap(address: usize) -> bool {
    const START_BRK_AFTER_NAME: usize = 44;
    static START: LazyLock<Option<usize>> = LazyLock::new(|| {
        let status = std::fs::read_to_string("/proc/self/stat").ok()?;
        let start = status.rsplit_once(") ")?.1.split(' ').nth(START_BRK_AFTER_NAME)?;
        start.parse().ok().filter(|start| *start != 0)
    });
    // SAFETY: an increment of zero only reads the break.
    let end = unsafe { libc::sbrk(0) } as isize;
    START.is_some_and(|start| start <= address && (0..end).contains(&(address as isize)))
}
