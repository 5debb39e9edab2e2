//! The little of `libucs`, `libuct` and `libucm` that UCP's consumers call.

mod clock;
mod log;
mod memory_events;
pub mod socket;

use std::ffi::{CStr, c_char, c_int, c_long, c_uint};
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::ptr;

use crate::abi::*;

/// Exports functions of `variadic.c`. A Rust library exports only what Rust defines, so each name
/// is a jump that leaves the arguments as they are.
macro_rules! variadic {
    ($($name:ident => $target:ident;)+) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            unsafe extern "C" {
                fn $target();
            }
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}@PLT", sym $target);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $target);
        }
    )+};
}

variadic! {
    ucs_snprintf_safe => variadic_format;
    ucs_snprintf_zero => variadic_format;
    ucs_string_buffer_appendf => variadic_append;
    ucs_log_dispatch => variadic_log;
    ucs_fatal_error_format => variadic_fatal;
}

/// `ucs_global_opts_t`. Code inlined into programs reads the log level from it.
#[repr(C)]
pub struct GlobalOptions(ucs_log_component_config_t, [u8; 416]);

#[unsafe(no_mangle)]
static mut ucs_global_opts: GlobalOptions = GlobalOptions(
    ucs_log_component_config_t { log_level: UCS_LOG_LEVEL_WARN, name: [0; 16], file_filter: 0 },
    [0; _],
);

/// How many memory types UCX numbers, counting "unknown".
pub const MEMORY_TYPES: usize = UCS_MEMORY_TYPE_UNKNOWN as usize + 1;

/// The names of the memory types, in a list that ends in null.
const fn memory_type_names<const N: usize>() -> [*const c_char; N] {
    #[rustfmt::skip]
    let names: [&CStr; MEMORY_TYPES] = [
        c"host", c"cuda", c"cuda-managed", c"rocm", c"rocm-managed", c"rdma", c"ze-host",
        c"ze-device", c"ze-managed", c"gaudi", c"unknown",
    ];
    let (mut list, mut index) = ([ptr::null(); N], 0);
    while index < names.len() {
        list[index] = names[index].as_ptr();
        index += 1;
    }
    list
}

#[unsafe(no_mangle)]
static mut ucs_memory_type_names: [*const c_char; MEMORY_TYPES + 1] = memory_type_names();
#[unsafe(no_mangle)]
static mut ucs_memory_type_descs: [*const c_char; MEMORY_TYPES] = memory_type_names();

/// Mercury imports it.
#[unsafe(no_mangle)]
static mut ucs_thread_mode_names: [*const c_char; 3] =
    [c"single".as_ptr(), c"serialized".as_ptr(), c"multi".as_ptr()];

#[unsafe(no_mangle)]
extern "C" fn ucs_string_buffer_cstr(text: &*const c_char) -> *const c_char {
    if text.is_null() { c"".as_ptr() } else { *text }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_string_buffer_cleanup(text: &Pointer) {
    // SAFETY: it is called only on a growing buffer, whose first field came from `realloc`.
    unsafe { libc::free(*text) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_strncpy_safe(to: *mut c_char, from: *const u8, room: usize) -> Pointer {
    // SAFETY: `from` ends in a zero or has `room` bytes, and `to` has `room` bytes.
    unsafe {
        let len = libc::strnlen(from.cast(), room);
        store_text(std::slice::from_raw_parts(from, len), to, room);
    }
    to.cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_strncpy_zero(to: *mut c_char, from: *const u8, room: usize) {
    // SAFETY: the contracts are the same.
    unsafe { ucs_strncpy_safe(to, from, room) };
}

#[unsafe(no_mangle)]
extern "C" fn ucs_malloc(size: usize, _name: Text) -> Pointer {
    // SAFETY: any size may be asked for.
    unsafe { libc::malloc(size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_free(memory: Pointer) {
    // SAFETY: the memory came from `malloc`.
    unsafe { libc::free(memory) }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_generate_uuid(seed: u64) -> u64 {
    RandomState::new().hash_one(seed)
}

#[unsafe(no_mangle)]
extern "C" fn ucs_get_page_size() -> usize {
    ucs::os::page_size()
}

#[unsafe(no_mangle)]
extern "C" fn ucs_sys_get_num_cpus() -> c_long {
    // SAFETY: it only reads a number.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_sys_getaffinity(set: Out<libc::cpu_set_t>) -> c_int {
    // SAFETY: the size is that of the set.
    unsafe { libc::sched_getaffinity(0, size_of_val(set), set.as_mut_ptr()) }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_sys_setaffinity(set: &libc::cpu_set_t) -> c_int {
    // SAFETY: the size is that of the set.
    unsafe { libc::sched_setaffinity(0, size_of_val(set), set) }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucs_sys_get_lib_path() -> *const c_char {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: zeros are a valid `Dl_info`, and the name lives as long as the library.
    unsafe {
        libc::dladdr(c"inside the library".as_ptr().cast(), found.as_mut_ptr());
        found.assume_init().dli_fname
    }
}

/// UCR has no modules: everything is in this library.
#[unsafe(no_mangle)]
extern "C" fn ucs_load_modules() {}

#[unsafe(no_mangle)]
extern "C" fn ucs_empty_function() {}

#[unsafe(no_mangle)]
extern "C" fn ucs_empty_function_return_success() -> Status {
    UCS_OK
}

/// UCR offers no UCT interface, so Open MPI's `btl/uct` finds nothing and steps aside.
#[unsafe(no_mangle)]
extern "C" fn uct_query_components(components: Out<Pointer>, count: Out<c_uint>) -> Status {
    components.write(ptr::null_mut());
    count.write(0);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn uct_release_component_list(_components: Pointer) {}
