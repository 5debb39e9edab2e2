//! What the driver knows about an address.
//!
//! Addresses are reused, so the driver is asked every time. It describes freed GPU memory as it does
//! `malloc`'d memory; the two differ in that the processor cannot read the first.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys;
use cudarc::driver::sys::CUpointer_attribute::{self, *};
use ucs::{MemoryKind, Result, Span, error};

use crate::driver::{SUCCESS, get, status};
use crate::host::{check_readable, is_in_heap};
use crate::memory::location;
use crate::retained;

/// Where memory that the driver knows came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    /// Pinned or registered host memory.
    Pinned,
    /// `cuMemAlloc`, or a mapping of another process's.
    Plain,
    /// `cuMemAllocManaged`.
    Managed,
    /// A stream-ordered pool.
    Pool,
    /// One chunk of a `cuMemMap` range.
    Virtual,
}

/// One allocation, or one chunk of a virtual range.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub allocator: Allocator,
    /// The context that owns it. Pool and virtual memory have none.
    pub context: sys::CUcontext,
    /// Its device. For virtual memory that is one which may use it.
    pub ordinal: i32,
    /// A number that no other allocation of this process has had, or will have.
    pub id: u64,
    pub base: u64,
    pub size: u64,
}

// SAFETY: the driver lets any thread use a context's handle, which is never followed here.
unsafe impl Send for Place {}

/// Reads attributes of `address`. Those of an unknown address are zero.
#[inline]
pub fn attributes<const N: usize>(address: u64, mut names: [CUpointer_attribute; N]) -> [u64; N] {
    // The driver writes narrow attributes to the low end of a value.
    const { assert!(cfg!(target_endian = "little")) };
    let mut values = [0u64; N];
    let mut results = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each result has room for the attributes that this crate reads. The call needs no context.
    let status = unsafe {
        status!(cuPointerGetAttributes(N as u32, names.as_mut_ptr(), results.as_mut_ptr(), address))
    };
    if status == SUCCESS { values } else { [0; N] }
}

/// The [id](Place::id) of the allocation that holds `address`, or zero.
pub fn id_at(address: *const u8) -> u64 {
    attributes(address as u64, [CU_POINTER_ATTRIBUTE_BUFFER_ID])[0]
}

/// The device that `backs` the chunk at `address`, unless it is mapped for others alone.
fn user_of(address: u64, backs: i32) -> i32 {
    let both_ways = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u64;
    // SAFETY: the calls need no context.
    unsafe {
        let may_use =
            |&ordinal: &i32| get!(cuMemGetAccess(&location(ordinal), address)) == Ok(both_ways);
        let others = || (0..get!(cuDeviceGetCount()).unwrap_or(0)).find(may_use);
        Some(backs).filter(may_use).or_else(others).unwrap_or(backs)
    }
}

impl Place {
    /// The allocation that holds `address`, if the driver knows one.
    pub fn at(address: u64) -> Option<Self> {
        let [memory, context, id, managed, ordinal, base, size] = attributes(
            address,
            [
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CU_POINTER_ATTRIBUTE_CONTEXT,
                CU_POINTER_ATTRIBUTE_BUFFER_ID,
                CU_POINTER_ATTRIBUTE_IS_MANAGED,
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            ],
        );
        let (context, ordinal) = (context as sys::CUcontext, ordinal as i32);
        let place = |allocator| Self { allocator, context, ordinal, id, base, size };
        Some(match memory {
            0 => return None,
            _ if managed != 0 => place(Allocator::Managed),
            _ if memory == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u64 => place(Allocator::Pinned),
            _ if !context.is_null() => place(Allocator::Plain),
            _ => match attributes(
                address,
                [
                    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                    CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
                    CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
                ],
            ) {
                // The range of virtual memory is its reservation, which may have holes.
                [0, base, size] => Self {
                    base,
                    size,
                    ordinal: user_of(base, ordinal),
                    ..place(Allocator::Virtual)
                },
                _ => place(Allocator::Pool),
            },
        })
    }

    /// Where `span` starts. It is an error unless all of it is allocated.
    pub fn of(span: Span) -> Result<Self> {
        let place = Self::at(span.address as u64).ok_or_else(|| {
            error!(InvalidInput, "{:p} is not GPU memory; has it been freed?", span.address)
        });
        let place = place.and_then(|place| place.check_covers(span).map(|()| place));
        place.or_else(|error| retained::find(span).ok_or(error))
    }

    /// Whether it belongs to a context.
    pub fn is_owned(&self) -> bool {
        !self.context.is_null()
    }

    /// Whether all of `span` lies in this one allocation.
    pub fn holds(&self, span: Span) -> bool {
        let start = span.address as u64;
        (self.base..self.end()).contains(&start) && span.len as u64 <= self.end() - start
    }

    /// This allocation, and the chunks that follow it without a hole as far as `end`.
    pub fn chunks(self, end: u64) -> impl Iterator<Item = Self> {
        let is_chunk = |place: &Self| place.allocator == Allocator::Virtual && place.size > 0;
        std::iter::successors(Some(self), move |place| {
            (place.end() < end && is_chunk(place)).then(|| Self::at(place.end()))?.filter(is_chunk)
        })
    }

    fn end(&self) -> u64 {
        self.base + self.size
    }

    /// Fails if `span`, which starts here, runs past the end.
    fn check_covers(self, span: Span) -> Result<()> {
        let (start, len) = (span.address as u64, span.len as u64);
        let end = self.chunks(start.saturating_add(len)).last().unwrap_or(self).end();
        if len <= end - start {
            return Ok(());
        }
        Err(error!(
            InvalidInput,
            "the {len} bytes at {start:#x} run past the end of their GPU allocation, which has {} \
             from there",
            end - start
        ))
    }
}

/// What kind of memory `span` is.
#[inline]
pub fn locate(span: Span) -> Result<MemoryKind> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if !STARTED.load(Relaxed) {
        // SAFETY: the call may precede `cuInit`, and does not start the driver.
        if unsafe { status!(cuCtxGetCurrent(&mut ptr::null_mut())) } != SUCCESS {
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
            check_readable(span.address)?;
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
