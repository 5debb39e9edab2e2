//! Loading and launching the kernels of `kernel.ptx`.
//!
//! The driver's own copy within a GPU is a kernel launch for each piece, 5 µs apart even in a
//! `cuMemcpyBatchAsync`. One launch that takes a list makes many short copies in the time of one.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys;
use ucs::Result;

use crate::context::Bound;
use crate::driver::{Handle, call, get};
use crate::stall;

const SOURCE: &str = concat!(include_str!("kernel.ptx"), "\0");
const THREADS: u32 = 512;
/// The most moves in one launch.
pub const LIST: usize = 128;
/// The blocks of the servant.
pub const SERVANT_BLOCKS: usize = 32;

/// A copy as the kernels read it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Order {
    pub from: u64,
    pub to: u64,
    pub len: u64,
}

/// The kernels in one context, loaded on first need.
#[derive(Default)]
pub struct Kernels(OnceLock<Result<Loaded>>);

pub struct Loaded {
    copy_list: Handle<sys::CUfunc_st>,
    serve: Handle<sys::CUfunc_st>,
    /// The threads in each of a servant's blocks.
    servant_threads: u32,
}

impl Kernels {
    /// The kernels, if they are loaded or can be without waiting for the application's work.
    pub fn if_at_hand(&self, bound: &Bound) -> Option<&Loaded> {
        self.0.get().or_else(|| stall::if_quiet(bound, || self.load(bound)))?.as_ref().ok()
    }

    pub fn loaded(&self) -> Option<&Loaded> {
        self.0.get()?.as_ref().ok()
    }

    /// Loads them, after whatever work the context has queued.
    pub fn load(&self, bound: &Bound) -> &Result<Loaded> {
        // SAFETY: a context is current, and the strings end in NUL.
        let load = || unsafe {
            let module = get!(cuModuleLoadData(SOURCE.as_ptr().cast()))?;
            let find = |name: &CStr| get!(cuModuleGetFunction(module, name.as_ptr())).map(Handle);
            let (copy_list, serve) = (find(c"ucr_copy_list")?, find(c"ucr_serve")?);
            Ok(Loaded { copy_list, serve, servant_threads: servant_threads(bound)? })
        };
        self.0.get_or_init(|| {
            load().inspect_err(|error: &ucs::Error| {
                ucs::log!(
                    Info,
                    "cannot load the GPU kernels, so the driver makes all copies: {error}"
                );
            })
        })
    }
}

/// A servant's blocks wait for each other, so all must fit on the GPU at once. They take at most half.
fn servant_threads(_bound: &Bound) -> Result<u32> {
    use sys::CUdevice_attribute::*;
    const WARP: u32 = 32;
    // SAFETY: a context is current.
    let room = unsafe {
        let ordinal = get!(cuCtxGetDevice())?;
        let ask = |name| get!(cuDeviceGetAttribute(name, ordinal));
        ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            * ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?
    };
    Ok(1 << (room as u32 / 2 / SERVANT_BLOCKS as u32).clamp(WARP, THREADS).ilog2())
}

impl Loaded {
    /// Makes up to [`LIST`] copies on `stream`.
    ///
    /// # Safety
    /// The stream's context is current, and its kernels reach the memory until they end.
    pub unsafe fn copy_list(&self, stream: sys::CUstream, orders: &[Order]) -> Result<()> {
        const BYTES_PER_BLOCK: u64 = 16 << 10;
        /// The kernel counts its threads in 32 bits.
        const MOST_BLOCKS: u64 = 1 << 16;
        let mut list = [Order::default(); LIST];
        list[..orders.len()].copy_from_slice(orders);
        let longest = orders.iter().map(|order| order.len).max().unwrap_or(1);
        let grid = [longest.div_ceil(BYTES_PER_BLOCK).min(MOST_BLOCKS) as u32, orders.len() as u32];
        // SAFETY: passed on to the caller.
        unsafe { launch(&self.copy_list, grid, THREADS, stream, list.as_mut_ptr().cast()) }
    }

    /// Queues the servant of the gate with this number on `stream`.
    ///
    /// # Safety
    /// The stream's context is current, and `mailbox` stays mapped in it.
    pub unsafe fn serve(&self, stream: sys::CUstream, mailbox: u64, gate: u32) -> Result<()> {
        let mut argument = [mailbox, gate.into()];
        let grid = [SERVANT_BLOCKS as u32, 1];
        // SAFETY: passed on to the caller.
        unsafe {
            launch(&self.serve, grid, self.servant_threads, stream, argument.as_mut_ptr().cast())
        }
    }
}

/// # Safety
/// The stream's context is current, and `argument` points to what the kernel takes.
unsafe fn launch(
    &Handle(kernel): &Handle<sys::CUfunc_st>,
    [x, y]: [u32; 2],
    threads: u32,
    stream: sys::CUstream,
    mut argument: *mut c_void,
) -> Result<()> {
    let (arguments, extra) = (&raw mut argument, ptr::null_mut());
    // SAFETY: each kernel has one parameter, which the driver copies before it returns.
    unsafe { call!(cuLaunchKernel(kernel, x, y, 1, threads, 1, 1, 0, stream, arguments, extra)) }
}
