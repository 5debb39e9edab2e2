//! Declaring a C interface's types, reading its arguments, and comparing both with its headers.
//!
//! A caller's structure may be shorter than ours, and its unused fields uninitialised. So it is
//! reached only through [`Masked`], one field at a time, and only where its mask says so.

use std::ffi::{CStr, c_char};
use std::io::Write;
use std::mem::MaybeUninit;
use std::process::{Command, Stdio};

/// Declares C structures.
#[macro_export]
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
#[macro_export]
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

/// Where a C caller wants a result.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A caller's structure that starts with a mask of its fields.
#[repr(transparent)]
pub struct Masked<T>(*mut T);

impl<T> Masked<T> {
    /// A structure that a caller passes as an untyped pointer.
    ///
    /// # Safety
    /// It is null, or points to such a structure for as long as the result is used.
    #[inline]
    pub unsafe fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    /// The structure, for the fields that have no bit.
    #[inline]
    pub fn address(&self) -> *const T {
        self.0
    }

    /// The structure, if it has the field `bit`.
    #[inline]
    pub fn with(&self, bit: u64) -> Option<*mut T> {
        // SAFETY: the caller's structure starts with its mask.
        (!self.0.is_null() && unsafe { self.0.cast::<u64>().read() } & bit != 0).then_some(self.0)
    }
}

/// Reads a field of a [`Masked`] structure, as in `given!(params.name, UCP_PARAM_FIELD_NAME)`.
#[macro_export]
macro_rules! given {
    ($masked:ident.$field:ident, $bit:expr) => {
        // SAFETY: the mask says that the field exists and is set.
        $masked.with($bit).map(|all| unsafe { (&raw const (*all).$field).read() })
    };
}

/// Writes a field of a [`Masked`] structure. The value is worked out only if it is asked for.
#[macro_export]
macro_rules! answer {
    ($masked:ident.$field:ident, $bit:expr, $value:expr) => {
        if let Some(all) = $masked.with($bit) {
            let value = $value;
            // SAFETY: the mask says that the field exists.
            unsafe { (&raw mut (*all).$field).write(value) };
        }
    };
}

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

/// For tests: what a C compiler with these `headers` and `options` says against the facts. Nothing
/// if all are true.
pub fn objections(headers: &[&str], options: &[&str], facts: &[(String, i128)]) -> String {
    let mut source: String = headers.iter().map(|name| format!("#include <{name}>\n")).collect();
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .args(options)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    String::from_utf8(compiler.wait_with_output().unwrap().stderr).unwrap()
}
