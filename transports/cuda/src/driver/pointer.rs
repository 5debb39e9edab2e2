//! What the driver knows about an address.
//!
//! Addresses are reused, so the driver is asked every time.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;
use cudarc::driver::sys::CUpointer_attribute::{self, *};
use ucs::{Result, Span, error};

use super::call::{SUCCESS, call, get, status};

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
// SAFETY: as for `Send`.
unsafe impl Sync for Place {}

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

/// Has later copies and fills of the allocation at `base` return only when they are over.
pub fn make_synchronous(base: u64) -> Result<()> {
    let (on, attribute) = (1u32, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    // SAFETY: the attribute's value is an unsigned int.
    unsafe { call!(cuPointerSetAttribute((&raw const on).cast(), attribute, base)) }
}

/// The driver's name for a device's memory.
pub fn location(ordinal: i32) -> sys::CUmemLocation {
    let device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: it is a type and an ordinal in every version, though cudarc's field names differ.
    unsafe { std::mem::transmute([device, ordinal]) }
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
        place.and_then(|place| place.check_covers(span).map(|()| place))
    }

    /// Whether the application has yet to free it.
    pub fn is_allocated(&self) -> bool {
        id_at(self.base as *const u8) == self.id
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

    pub fn span(&self) -> Span {
        Span::new(self.base as *const u8, self.size as usize)
    }

    pub fn end(&self) -> u64 {
        self.base + self.size
    }

    /// Fails if `span`, which starts here, runs past the end.
    pub fn check_covers(self, span: Span) -> Result<()> {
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
