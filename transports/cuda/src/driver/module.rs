//! Compiling PTX, and loading and launching its kernels.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys;
use ucs::Result;

use super::binding::Bound;
use super::call::{Handle, call, get, status};

pub type Function = Handle<sys::CUfunc_st>;

/// The code for the bound context's GPU. `source` ends with a NUL. This is slow, and waits for
/// nothing.
pub fn compile(_bound: &Bound, source: &str) -> Result<Vec<u8>> {
    let (none, ptx) = (ptr::null_mut(), sys::CUjitInputType::CU_JIT_INPUT_PTX);
    let (text, name) = (source.as_ptr() as *mut _, c"ucr".as_ptr());
    let (mut link, mut code, mut len) = (ptr::null_mut(), ptr::null_mut(), 0);
    // SAFETY: a context is current, the source is only read, and the code lasts as long as the
    // link.
    unsafe {
        call!(cuLinkCreate_v2(0, none, none.cast(), &mut link))?;
        let copy =
            call!(cuLinkAddData_v2(link, ptx, text, source.len(), name, 0, none, none.cast()))
                .and_then(|()| call!(cuLinkComplete(link, &mut code, &mut len)))
                .map(|()| std::slice::from_raw_parts(code.cast(), len).to_vec());
        status!(cuLinkDestroy(link));
        copy
    }
}

/// Loads `code`, which is a [blocking call](crate::deferred), and gives the means to find its kernels by name.
///
/// # Safety
/// It was [compiled](compile) for the bound context's GPU.
pub unsafe fn load(_bound: &Bound, code: &[u8]) -> Result<impl Fn(&CStr) -> Result<Function>> {
    // SAFETY: passed on to the caller.
    let module = unsafe { get!(cuModuleLoadData(code.as_ptr().cast())) }?;
    // SAFETY: the module is never unloaded.
    Ok(move |name: &CStr| unsafe { get!(cuModuleGetFunction(module, name.as_ptr())) }.map(Handle))
}

/// # Safety
/// The stream's context is current, and `argument` points to what the kernel takes.
pub unsafe fn launch(
    &Handle(kernel): &Function,
    [x, y]: [u32; 2],
    threads: u32,
    stream: sys::CUstream,
    mut argument: *mut c_void,
) -> Result<()> {
    let (arguments, extra) = (&raw mut argument, ptr::null_mut());
    // SAFETY: each kernel has one parameter, which the driver copies before it returns.
    unsafe { call!(cuLaunchKernel(kernel, x, y, 1, threads, 1, 1, 0, stream, arguments, extra)) }
}
