//! UCX 1.22's C types and constants, under their C names, and the rules for reading them.
//!
//! A caller's structure may be shorter than ours, and its unused fields uninitialised. So it is
//! reached only through [`Masked`], one field at a time, and only where its mask says so.
//! Everything declared here is compared with UCX's headers by the test in `headers`.
#![allow(non_camel_case_types)]

/// Declares C structures.
macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(#[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)+
        })+

        /// Each C expression about these structures, with the value that it has here.
        #[cfg(test)]
        pub fn layouts() -> Vec<(String, i128)> {
            let mut facts = Vec::new();
            $(let name = stringify!($name);
            facts.push((format!("sizeof({name})"), size_of::<$name>()));
            facts.push((format!("_Alignof({name})"), align_of::<$name>()));
            $(let field = stringify!($field);
            facts.push((format!("offsetof({name}, {field})"), std::mem::offset_of!($name, $field)));
            facts.push((format!("sizeof((({name} *)0)->{field})"), size_of::<$type>()));)+)+
            facts.into_iter().map(|(expression, value)| (expression, value as i128)).collect()
        }
    };
}

/// Declares C constants, in groups of one type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),+ $(,)? })+) => {
        $($(pub const $name: $type = $value;)+)+

        /// Each constant's name, with the value that it has here.
        #[cfg(test)]
        pub fn values() -> Vec<(String, i128)> {
            vec![$($((stringify!($name).to_owned(), $name as i128),)+)+]
        }
    };
}

mod constants;
#[cfg(test)]
mod headers;
mod structures;

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

pub use constants::*;
pub use structures::*;

/// Where a C caller wants a result.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A caller's structure that starts with a mask of its fields. Only C makes one.
#[repr(transparent)]
pub struct Masked<T>(*mut T);

impl<T> Masked<T> {
    /// The structure, if it has the field `bit`.
    #[inline]
    pub fn with(&self, bit: u64) -> Option<*mut T> {
        // SAFETY: the caller's structure starts with its mask.
        (!self.0.is_null() && unsafe { self.0.cast::<u64>().read() } & bit != 0).then_some(self.0)
    }
}

/// Reads a field of a [`Masked`] structure, as in `given!(params.name, UCP_PARAM_FIELD_NAME)`.
macro_rules! given {
    ($masked:ident.$field:ident, $bit:expr) => {
        // SAFETY: the mask says that the field exists and is set.
        $masked.with($bit).map(|all| unsafe { (&raw const (*all).$field).read() })
    };
}

/// Writes a field of a [`Masked`] structure. The value is worked out only if it is asked for.
macro_rules! answer {
    ($masked:ident.$field:ident, $bit:expr, $value:expr) => {
        if let Some(all) = $masked.with($bit) {
            let value = $value;
            // SAFETY: the mask says that the field exists.
            unsafe { (&raw mut (*all).$field).write(value) };
        }
    };
}

pub(crate) use {answer, given};

/// A caller's string, or null. Only C makes one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// A copy of the string.
    pub fn get(self) -> Option<String> {
        self.bytes().map(|bytes| String::from_utf8_lossy(&bytes).into())
    }

    /// A copy of its bytes, which need not be text.
    pub fn bytes(self) -> Option<Vec<u8>> {
        // SAFETY: a string from C ends in a zero.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes().into())
    }
}

/// A caller's open stream. Only C makes one.
#[repr(transparent)]
pub struct File(*mut libc::FILE);

impl File {
    /// Writes the text as it is.
    pub fn print(&self, text: &str) {
        // SAFETY: the stream is open, and the text is as long as stated.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
    }
}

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
