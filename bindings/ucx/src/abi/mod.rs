//! UCX 1.22's C types and constants, under their C names.
//!
//! Everything declared here is compared with UCX's headers by the test in `headers`.
#![allow(non_camel_case_types)]

mod constants;
#[cfg(test)]
mod headers;
mod structures;

use std::ffi::c_char;

pub use c_abi::{File, Masked, Out, Text, answer, given};
pub use constants::*;
pub use structures::*;

/// Stores as much of `text` as fits in `room` bytes, with a final zero.
///
/// # Safety
/// `to` has `room` writable bytes.
pub unsafe fn store_text(text: &[u8], to: *mut c_char, room: usize) {
    if let Some(most) = room.checked_sub(1) {
        let len = text.len().min(most);
        // SAFETY: `len` is less than `room`.
        unsafe {
            to.copy_from(text.as_ptr().cast(), len);
            to.add(len).write(0);
        }
    }
}

/// The name of a context, a worker or an endpoint, as a query returns it.
pub fn entity_name(text: &str) -> EntityName {
    let mut name = [0; UCP_ENTITY_NAME_MAX];
    // SAFETY: the array has that length.
    unsafe { store_text(text.as_bytes(), name.as_mut_ptr(), name.len()) };
    name
}

/// The argument that goes with a caller's handler.
#[derive(Clone, Copy)]
pub struct Argument(pub Pointer);

// SAFETY: it is only handed back, on whichever thread the caller progresses the worker.
unsafe impl Send for Argument {}
// SAFETY: as for `Send`.
unsafe impl Sync for Argument {}

impl Argument {
    /// The pointer. A closure that named the field would capture it alone, and not be `Send`.
    pub fn get(self) -> Pointer {
        self.0
    }
}
