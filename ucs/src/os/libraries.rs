//! The shared libraries that this process has loaded.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;

use super::walks::Walk;

/// Goes on while `visit` returns true. It runs under the loader's lock, and so must load nothing.
pub fn each_library<F: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn step<F: FnMut(&libc::dl_phdr_info) -> bool>(
        loaded: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the first is the loader's record, and the second is what `each_library` passed.
        c_int::from(!unsafe { (*visit.cast::<F>())(&*loaded) })
    }
    let _walk = Walk::begin();
    // SAFETY: `step` takes the pointer for what it is.
    unsafe { libc::dl_iterate_phdr(Some(step::<F>), (&raw mut visit).cast()) };
}

/// A number that rises whenever a library is loaded.
pub fn libraries_loaded() -> u64 {
    let mut count = 0;
    each_library(|first| {
        count = first.dlpi_adds;
        false
    });
    count
}

/// A library that the application has loaded, and that now stays for good.
pub struct Library(NonNull<c_void>);

impl Library {
    /// The first whose file's name starts with `stem`. A wheel adds to the name of a library that it brings.
    pub fn find(stem: &str) -> Option<Self> {
        let mut path = None;
        each_library(|loaded| {
            // SAFETY: the loader's record has a name.
            let name = unsafe { CStr::from_ptr(loaded.dlpi_name) };
            let file = name.to_bytes().rsplit(|&byte| byte == b'/').next();
            path = file.filter(|file| file.starts_with(stem.as_bytes())).map(|_| name.to_owned());
            path.is_none()
        });
        // SAFETY: nothing is loaded, so no code runs.
        NonNull::new(unsafe { libc::dlopen(path?.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })
            .map(Self)
    }

    /// Its function `name`.
    ///
    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the handle is never closed, and the caller vouches for the type.
        unsafe {
            NonNull::new(libc::dlsym(self.0.as_ptr(), name.as_ptr()))
                .map(|address| std::mem::transmute_copy(&address))
        }
    }
}
