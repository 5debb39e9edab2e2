//! Descriptions of memory that UCR does not own: what kind it is, and where.

use std::fmt;
use std::mem::MaybeUninit;
use std::ptr;

use zerocopy::FromBytes;

use crate::{Result, error};

/// Where a buffer's bytes live. The numbers are part of the wire format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    /// Memory that the processor can touch, pinned or not.
    #[default]
    Host,
    /// CUDA device memory, from any allocator.
    Cuda,
    /// CUDA managed memory.
    CudaManaged,
}

impl MemoryKind {
    /// Every kind, indexed by its number.
    pub const ALL: [Self; 3] = [Self::Host, Self::Cuda, Self::CudaManaged];
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["host", "cuda", "cuda-managed"][*self as usize])
    }
}

/// An address and a length, with no claim about who may touch the bytes.
///
/// It stands where a slice would be unsound: for device memory, for memory that a peer can write,
/// and for a buffer that a request holds between calls. Its fields are laid out as an `iovec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    /// The first byte. It may be null when `len` is zero.
    pub address: *mut u8,
    /// The length in bytes.
    pub len: usize,
}

// SAFETY: a span is two numbers; every access through it is an unsafe call.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self { address: ptr::dangling_mut(), len: 0 };

    /// `len` bytes at `address`.
    #[inline]
    pub fn new<T>(address: *const T, len: usize) -> Self {
        Self { address: address.cast_mut().cast(), len }
    }

    /// The first `len` bytes, or all if there are fewer.
    #[inline]
    #[must_use]
    pub fn take(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    /// What follows the first `len` bytes; nothing if there are fewer.
    #[inline]
    #[must_use]
    pub fn skip(self, len: usize) -> Self {
        let len = len.min(self.len);
        Self { address: self.address.wrapping_add(len), len: self.len - len }
    }

    /// Whether all of `other` lies inside it.
    #[inline]
    pub fn contains(self, other: Self) -> bool {
        let offset = other.address.addr().wrapping_sub(self.address.addr());
        offset <= self.len && other.len <= self.len - offset
    }

    /// Copies as many bytes as fit into `to`, and returns that count.
    ///
    /// # Safety
    /// Both spans are host memory and do not overlap; this one is readable and `to` writable.
    #[inline(always)]
    pub unsafe fn copy_to(self, to: Span) -> usize {
        let len = self.len.min(to.len);
        // SAFETY: the caller vouches for both spans, and every access is within `len` bytes.
        unsafe {
            // A call to memcpy would cost more than the rest of a short send.
            match len {
                0 => {}
                4..8 => self.take(len).copy_ends::<4>(to.address),
                8..=16 => self.take(len).copy_ends::<8>(to.address),
                17..=32 => self.take(len).copy_ends::<16>(to.address),
                _ => ptr::copy_nonoverlapping(self.address, to.address, len),
            }
        }
        len
    }

    /// As [`Span::copy_to`], but 1, 2, 4 or 8 bytes are stored once. Whoever waits for such a flag may reset
    /// it at once, and a copy's second, overlapping store would undo that.
    ///
    /// # Safety
    /// As for [`Span::copy_to`].
    #[inline(always)]
    pub unsafe fn store_to(self, to: Span) -> usize {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.len.min(to.len) {
                8 => self.move_one::<u64>(to),
                4 => self.move_one::<u32>(to),
                2 => self.move_one::<u16>(to),
                1 => self.move_one::<u8>(to),
                _ => self.copy_to(to),
            }
        }
    }

    #[inline(always)]
    unsafe fn move_one<T>(self, to: Span) -> usize {
        // SAFETY: as for `store_to`, and both spans hold a `T`.
        unsafe {
            to.address.cast::<T>().write_unaligned(self.address.cast::<T>().read_unaligned())
        };
        size_of::<T>()
    }

    /// Copies up to 128 bytes with no call at all, so that its caller need not save registers.
    ///
    /// # Safety
    /// The span is readable host memory of at most 128 bytes, and `to` has room for it elsewhere.
    #[inline(always)]
    pub unsafe fn copy_short(self, to: *mut u8) {
        // SAFETY: each arm stays within `len` bytes, for which the caller vouches.
        unsafe {
            if self.len > 16 {
                match self.len {
                    ..=32 => self.copy_ends::<16>(to),
                    33..=64 => self.copy_ends::<32>(to),
                    _ => self.copy_ends::<64>(to),
                }
            } else if self.len >= 8 {
                self.copy_ends::<8>(to);
            } else if self.len >= 4 {
                self.copy_ends::<4>(to);
            } else if self.len >= 2 {
                self.copy_ends::<2>(to);
            } else if self.len == 1 {
                self.copy_ends::<1>(to);
            }
        }
    }

    /// Copies `N` to `2 * N` bytes as two moves that may overlap.
    #[inline(always)]
    unsafe fn copy_ends<const N: usize>(self, to: *mut u8) {
        // SAFETY: as for `copy_short`, and there are at least `N` bytes.
        unsafe {
            ptr::copy_nonoverlapping(self.address.add(self.len - N), to.add(self.len - N), N);
            ptr::copy_nonoverlapping(self.address, to, N);
        }
    }

    /// Copies a `T` out of the front, and returns it with what follows. `None` if it is too short.
    ///
    /// # Safety
    /// The span is readable host memory.
    #[inline]
    pub unsafe fn split<T: FromBytes>(self) -> Option<(T, Span)> {
        (self.len >= size_of::<T>()).then(|| {
            let mut value = MaybeUninit::<T>::uninit();
            // SAFETY: the span holds a whole `T`, of which every bit pattern is valid.
            let value = unsafe {
                self.copy_to(Span::new(value.as_mut_ptr(), size_of::<T>()));
                value.assume_init()
            };
            // A peer may still write the source, so what is checked must be this copy.
            (std::hint::black_box(value), self.skip(size_of::<T>()))
        })
    }

    /// Appends the bytes to `vector`.
    ///
    /// # Safety
    /// The span is readable host memory.
    #[inline]
    pub unsafe fn append_to(self, vector: &mut Vec<u8>) {
        vector.reserve(self.len);
        let spare = Span::new(vector.spare_capacity_mut().as_mut_ptr(), self.len);
        // SAFETY: room for `len` bytes was reserved, and the copy fills it.
        unsafe {
            self.copy_to(spare);
            vector.set_len(vector.len() + self.len);
        }
    }

    /// A copy of the bytes.
    ///
    /// # Safety
    /// The span is readable host memory.
    #[inline]
    pub unsafe fn to_vec(self) -> Vec<u8> {
        let mut vector = Vec::with_capacity(self.len);
        // SAFETY: passed on to the caller.
        unsafe { self.append_to(&mut vector) };
        vector
    }
}

/// Makes room for `more` bytes of a message. Its sender chose that number, so a refusal is an error.
#[inline]
pub fn make_room(bytes: &mut Vec<u8>, more: usize) -> Result<()> {
    bytes.try_reserve(more).or_else(|_| bytes.try_reserve_exact(more)).map_err(|_| {
        let len = bytes.len().saturating_add(more);
        error!(OutOfResources, "no memory for a message of {len} bytes")
    })
}

impl From<&[u8]> for Span {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self::new(bytes.as_ptr(), bytes.len())
    }
}

impl From<&mut [u8]> for Span {
    #[inline]
    fn from(bytes: &mut [u8]) -> Self {
        Self::new(bytes.as_mut_ptr(), bytes.len())
    }
}
