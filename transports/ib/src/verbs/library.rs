//! Loading libibverbs, and owning the objects that it makes.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rdma_sys::*;
use ucs::os::fork_generation;
use ucs::settings::Size;
use ucs::{Error, OsContext, Result, error, log};

pub type RegisterDmaBuf =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr;

type RegisterWithOptions =
    unsafe extern "C" fn(*mut ibv_pd, *mut u8, usize, u64, c_uint) -> *mut ibv_mr;

/// # Safety
/// `name` ends in a zero, and `F` is the type of a pointer to that function of the library `handle`.
unsafe fn symbol<F>(handle: *mut c_void, name: &str) -> Option<F> {
    // SAFETY: passed on to the caller.
    unsafe { std::mem::transmute_copy(&libc::dlsym(handle, name.as_ptr().cast())) }
}

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            /// rdma-core has had it since version 34.
            pub reg_dmabuf_mr: Option<RegisterDmaBuf>,
            /// It came with the optional access flags, and drops those that the kernel does not know.
            pub reg_mr_iova2: Option<RegisterWithOptions>,
        }

        impl Library {
            /// # Safety
            /// `handle` is libibverbs, and stays loaded.
            unsafe fn bind(handle: *mut c_void) -> Result<Self> {
                // SAFETY: each name ends in a zero, and each type is that of the manual page.
                unsafe {
                    Ok(Self {
                        $($name: symbol(handle, concat!("ibv_", stringify!($name), "\0"))
                            .ok_or_else(loader_error)?,)+
                        reg_dmabuf_mr: symbol(handle, "ibv_reg_dmabuf_mr\0"),
                        reg_mr_iova2: symbol(handle, "ibv_reg_mr_iova2\0"),
                    })
                }
            }
        }
    };
}

library! {
    fork_init() -> c_int;
    get_device_list(*mut c_int) -> *mut *mut ibv_device;
    free_device_list(*mut *mut ibv_device);
    open_device(*mut ibv_device) -> *mut ibv_context;
    close_device(*mut ibv_context) -> c_int;
    query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    query_gid(*mut ibv_context, u8, c_int, *mut [u8; 16]) -> c_int;
    query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    get_async_event(*mut ibv_context, *mut AsyncEvent) -> c_int;
    ack_async_event(*mut AsyncEvent);
    event_type_str(c_uint) -> *const c_char;
    wc_status_str(c_uint) -> *const c_char;
    alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    dealloc_pd(*mut ibv_pd) -> c_int;
    reg_mr(*mut ibv_pd, *mut u8, usize, c_uint) -> *mut ibv_mr;
    dereg_mr(*mut ibv_mr) -> c_int;
    create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    resize_cq(*mut ibv_cq, c_int) -> c_int;
    destroy_cq(*mut ibv_cq) -> c_int;
    get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ack_cq_events(*mut ibv_cq, c_uint);
    create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    destroy_srq(*mut ibv_srq) -> c_int;
    create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    destroy_ah(*mut ibv_ah) -> c_int;
    create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
    destroy_qp(*mut ibv_qp) -> c_int;
}

/// `ibv_async_event` with its type as a number: rdma-sys has a closed enum, which a newer kernel
/// would overrun.
#[repr(C)]
pub struct AsyncEvent {
    pub element: ibv_async_event_element_t,
    pub kind: c_uint,
}

fn loader_error() -> Error {
    // SAFETY: a call to the loader has just failed on this thread, so there is a message.
    error!(Unsupported, "cannot load libibverbs: {}", unsafe { text(libc::dlerror()) })
}

/// The library, which is never unloaded.
pub fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    // SAFETY: the name ends in a zero, and the handle is never closed.
    let load = || unsafe {
        let handle = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        let library = if handle.is_null() { Err(loader_error()) } else { Library::bind(handle) }?;
        // Before Linux 5.12 a fork leaves pinned pages to the child, unless they are kept from it.
        const UNNEEDED: c_uint = 2;
        let forks = symbol::<unsafe extern "C" fn() -> c_uint>(handle, "ibv_is_fork_initialized\0");
        if forks.is_none_or(|status| status() != UNNEEDED) && (library.fork_init)() != 0 {
            log!(Warn, "memory was registered before ibv_fork_init, so this process must not fork");
        }
        Ok(library)
    };
    LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)
}

/// # Safety
/// `string` ends in a zero.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: passed on to the caller.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// A C structure with every field zero.
macro_rules! zeroed {
    ($type:ty) => {
        // SAFETY: the structures of verbs hold only numbers and pointers.
        unsafe { std::mem::zeroed::<$type>() }
    };
}
pub(super) use zeroed;

/// The result of a call that returns an error number, or -1 with `errno` set.
pub fn check(status: c_int, action: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        ..0 => Err(failure(io::Error::last_os_error(), action)),
        _ => Err(failure(io::Error::from_raw_os_error(status), action)),
    }
}

/// A device's queues and regions all count as locked memory, so that limit is the usual cause.
#[cold]
fn failure(cause: io::Error, action: &str) -> Error {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(RLIM_INFINITY, |(soft, _)| soft);
    if matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) && limit != RLIM_INFINITY {
        let limit = Size(limit as usize);
        return error!(
            OutOfResources,
            "cannot {action}: {cause}; locked memory is limited to {limit}, so raise `ulimit -l`"
        );
    }
    Err::<(), _>(cause).os(action).unwrap_err()
}

/// A verbs object, destroyed on drop. A forked child's copy leaves it to the parent.
pub struct Owned<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    forks: u32,
}

// SAFETY: every call of libibverbs may be made from any thread, and from several at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a call to `action` has just returned.
    ///
    /// # Safety
    /// `pointer` is null with `errno` set, or a new object that `destroy` destroys.
    pub unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: &str,
    ) -> Result<Self> {
        let pointer =
            NonNull::new(pointer).ok_or_else(|| failure(io::Error::last_os_error(), action))?;
        Ok(Self { pointer, destroy, forks: fork_generation() })
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.forks == fork_generation() {
            // SAFETY: the object is ours, and its holder has dropped what was made from it.
            let status = unsafe { (self.destroy)(self.raw()) };
            if let Err(error) = check(status, "destroy a verbs object") {
                log!(Warn, "{error}");
            }
        }
    }
}
