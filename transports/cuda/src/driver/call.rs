//! Loading libcuda, and turning its status codes into errors.

use std::ffi::{CStr, c_char};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};
use ucs::{Error, ErrorKind, Result, error};

/// The oldest driver that has every call made through [`call!`].
const OLDEST: i32 = 12000;

/// What a driver call returns. cudarc has a closed enum for it, which a newer driver would overrun.
pub type Status = u32;

pub const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;

/// The type of one of cudarc's calls.
pub trait Declared {
    /// The driver's function behind it.
    type Entry;
}

macro_rules! declared {
    ($(($($argument:ident)*))+) => {$(
        impl<$($argument),*> Declared for unsafe fn($($argument),*) -> CUresult {
            type Entry = unsafe extern "C" fn($($argument),*) -> Status;
        }
    )+};
}

declared!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F G H) (A B C D E F G H I J K));

/// The driver's function `name`. It serves calls that cudarc declares only for some versions of CUDA.
///
/// # Safety
/// The driver is loaded, and `F` is the function's type.
pub unsafe fn symbol<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: passed on to the caller.
    let found = unsafe { sys::culib().get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|error| error!(Unsupported, "{error}"))
}

pub fn address_of(name: &str) -> Option<usize> {
    // SAFETY: the driver is loaded, and the address is not followed here.
    unsafe { symbol(name) }.ok().map(<*const ()>::expose_provenance)
}

/// # Safety
/// `address` is that of the function which cudarc declares so.
pub unsafe fn entry<F: Declared>(_declared: F, address: usize) -> F::Entry {
    // SAFETY: an entry is a function pointer, and the caller vouches for its type.
    unsafe { std::mem::transmute_copy(&std::ptr::with_exposed_provenance::<()>(address)) }
}

macro_rules! any_type {
    ($argument:expr) => {
        _
    };
}

/// Makes a driver call with cudarc's types of arguments, and gives its [`Status`]. It belongs inside an
/// `unsafe` block.
macro_rules! status {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        use cudarc::driver::sys;
        use $crate::driver::call::{Status, address_of, entry};
        static ADDRESS: std::sync::LazyLock<Option<usize>> =
            std::sync::LazyLock::new(|| address_of(stringify!($name)));
        let declared: unsafe fn($($crate::driver::call::any_type!($argument)),*) -> _ = sys::$name;
        match *ADDRESS {
            Some(address) => entry(declared, address)($($argument),*),
            None => sys::CUresult::CUDA_ERROR_NOT_FOUND as Status,
        }
    }};
}

/// As [`status!`], with an error that names the call.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let status = $crate::driver::call::status!($name($($argument),*));
        $crate::driver::call::check(status, stringify!($name))
    }};
}

/// As [`call!`], for a call whose first argument receives a plain value, which is returned.
macro_rules! get {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::MaybeUninit::zeroed();
        let called = $crate::driver::call::call!($name(value.as_mut_ptr(), $($argument),*));
        called.map(|()| value.assume_init())
    }};
}

pub(crate) use {any_type, call, get, status};

/// Loads the driver without starting it, and returns its CUDA version, such as 12080.
pub fn load() -> Result<i32> {
    static VERSION: LazyLock<Result<i32>> = LazyLock::new(|| {
        // SAFETY: loading libcuda has no precondition. cudarc would panic if it were missing.
        if !unsafe { sys::is_culib_present() } {
            return Err(error!(
                Unsupported,
                "libcuda.so.1 was not found: there is no NVIDIA driver"
            ));
        }
        // SAFETY: the call may precede `cuInit`.
        match unsafe { get!(cuDriverGetVersion()) }? {
            version @ OLDEST.. => Ok(version),
            version => Err(error!(
                Unsupported,
                "the driver is for CUDA {}; update it to one for CUDA 12.0 or later",
                version_name(version)
            )),
        }
    });
    VERSION.clone()
}

/// A version as people write it.
pub fn version_name(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The outcome of the call `name`.
#[inline]
pub fn check(status: Status, name: &str) -> Result<()> {
    if status == SUCCESS { Ok(()) } else { Err(failure(status, name)) }
}

#[cold]
fn failure(status: Status, name: &str) -> Error {
    use CUresult::*;
    type Describe = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;

    let is = |known: CUresult| status == known as Status;
    let kind = if is(CUDA_ERROR_OUT_OF_MEMORY) {
        return error!(OutOfResources, "the GPU is out of memory ({name})");
    } else if is(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED) {
        ErrorKind::Unreachable
    } else if is(CUDA_ERROR_NOT_SUPPORTED) || is(CUDA_ERROR_NO_DEVICE) {
        ErrorKind::Unsupported
    } else {
        ErrorKind::Io
    };
    let mut text = std::ptr::null();
    // SAFETY: that is the call's signature. It stores a static string, or null for an unknown code.
    let text = unsafe {
        if let Ok(describe) = symbol::<Describe>("cuGetErrorString") {
            describe(status, &mut text);
        }
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let text = text.to_string_lossy();
    Error::new(kind, format!("{name} failed: {text} (CUDA error {status})"))
}

/// A driver handle. The driver lets any thread use one.
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver is thread-safe, and the pointer is never followed here.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

/// Takes over a descriptor that the driver has made, which it leaves open across `exec`.
///
/// # Safety
/// It is open, and nothing else owns it.
pub unsafe fn own_descriptor(descriptor: RawFd) -> OwnedFd {
    // SAFETY: passed on to the caller.
    unsafe {
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        OwnedFd::from_raw_fd(descriptor)
    }
}
