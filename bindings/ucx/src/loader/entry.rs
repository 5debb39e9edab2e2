//! The names through which the C library and the sanitizers call this module.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::next::{DLMOPEN, DLOPEN};
use super::{before_opening, report_copies, restart};

/// What a forwarder has saved: three arguments, and where it will return to.
#[repr(C)]
struct Call {
    arguments: [usize; 3],
    caller: *const c_void,
}

/// Exports a function that calls `$prepare`, and then jumps to the function which that returns. The
/// loader takes its search path from the return address, so that must still be the caller's.
macro_rules! forward {
    ($name:ident after $prepare:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(
                ".cfi_startproc",
                "push rdx; push rsi; push rdi; .cfi_adjust_cfa_offset 24",
                "mov rdi, rsp; call {}",
                "pop rdi; pop rsi; pop rdx; .cfi_adjust_cfa_offset -24",
                "jmp rax",
                ".cfi_endproc",
                sym $prepare
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x0, x1, [sp, -32]!; stp x2, x30, [sp, 16]",
                "mov x0, sp; bl {}; mov x16, x0",
                "ldp x2, x30, [sp, 16]; ldp x0, x1, [sp], 32",
                "br x16",
                sym $prepare
            );
        }
    };
}

forward!(dlopen after prepare_dlopen);
forward!(dlmopen after prepare_dlmopen);

unsafe extern "C" fn prepare_dlopen(call: &Call) -> *mut c_void {
    let [name, flags, _] = call.arguments;
    // SAFETY: these are `dlopen`'s arguments.
    unsafe { prepare(&mut { libc::LM_ID_BASE }, name, flags, call.caller) };
    DLOPEN.address()
}

unsafe extern "C" fn prepare_dlmopen(call: &mut Call) -> *mut c_void {
    let [namespace, name, flags] = call.arguments;
    let mut namespace = namespace as libc::Lmid_t;
    // SAFETY: these are `dlmopen`'s arguments.
    unsafe { prepare(&mut namespace, name, flags, call.caller) };
    call.arguments[0] = namespace as usize;
    DLMOPEN.address()
}

/// # Safety
/// `name` is null or the address of a C string.
unsafe fn prepare(namespace: &mut libc::Lmid_t, name: usize, flags: usize, caller: *const c_void) {
    if name != 0 {
        // SAFETY: as the caller promises.
        let name = unsafe { CStr::from_ptr(std::ptr::with_exposed_provenance(name)) };
        before_opening(namespace, name, flags as c_int, caller);
    }
}

/// The C library's start-up code in every shared library calls this, if it exists, before that
/// library's constructors. A copy of UCX is thus noticed before it has run, and perhaps crashed.
/// A program built for `gprof` defines the name itself.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    restart::if_linked_with_copy();
    report_copies();
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = restart::finish;

/// GCC's AddressSanitizer would refuse to start behind a preloaded library, lest that replace `malloc`.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
