//! The `dlopen` and `dlmopen` that come after this library's: usually the C library's own.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use super::object::{self, Detail};

pub static DLOPEN: Next = Next::new(c"dlopen");
pub static DLMOPEN: Next = Next::new(c"dlmopen");

pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn address(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            let found = following(self.name);
            _ = self.address.compare_exchange(ptr::null_mut(), found, Relaxed, Relaxed);
        }
        self.address.load(Relaxed)
    }

    /// Rewrites the C library's symbols of this name, one for each version, to lead to the function
    /// that the rest of the process calls. A wrapper is left alone: it may look its successor up.
    fn redirect(&self) -> Option<()> {
        let (next, first) = (self.address(), symbol(libc::RTLD_DEFAULT, self.name));
        let base = base_of(following(c"dlinfo"));
        if next == first || base_of(next) != base {
            return None;
        }
        // The table is read-only, and may share its pages with code.
        let memory = File::options().write(true).open("/proc/self/mem").ok()?;
        let value = first.addr().wrapping_sub(base).to_ne_bytes();
        while let Some((found, entry)) = object::describe(next, Detail::Symbol) {
            let field = entry.addr() + offset_of!(libc::Elf64_Sym, st_value);
            (found.dli_saddr == next).then_some(())?;
            memory.write_all_at(&value, field as u64).ok()?;
        }
        None
    }
}

/// A library that is opened with `RTLD_DEEPBIND` finds the C library before this one, and what it
/// went on to open would not be seen. After this call it is.
pub fn redirect() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.swap(true, Relaxed) {
        DLOPEN.redirect();
        DLMOPEN.redirect();
    }
}

fn symbol(scope: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the scope is one of the two that need no handle.
    unsafe { libc::dlsym(scope, name.as_ptr()) }
}

/// If nothing follows, the C library comes before this one.
fn following(name: &CStr) -> *mut c_void {
    let next = symbol(libc::RTLD_NEXT, name);
    if next.is_null() { symbol(libc::RTLD_DEFAULT, name) } else { next }
}

fn base_of(address: *const c_void) -> usize {
    object::describe(address, Detail::Library).map_or(0, |(found, _)| found.dli_fbase.addr())
}
