//! Loading and launching the kernels of `copy_kernel.ptx`.
//!
//! The driver's own copy within a GPU is a kernel launch for each piece, 5 µs apart even in a
//! `cuMemcpyBatchAsync`. One launch that takes a list makes many short copies in the time of one.

use std::sync::OnceLock;

use cudarc::driver::sys;
use ucs::Result;

use crate::driver::binding::Bound;
use crate::driver::call::get;
use crate::driver::module::{self, Function, compile, launch};

const SOURCE: &str = concat!(include_str!("copy_kernel.ptx"), "\0");
const THREADS: u32 = 512;
/// The most moves in one launch.
pub const LIST: usize = 128;
/// The blocks of a gate's kernel.
pub const GATE_BLOCKS: usize = 32;

/// A copy as the kernels read it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Order {
    pub from: u64,
    pub to: u64,
    pub len: u64,
}

/// The kernels in one context.
#[derive(Default)]
pub struct Kernels {
    code: OnceLock<Result<Vec<u8>>>,
    loaded: OnceLock<Result<Loaded>>,
}

pub struct Loaded {
    copy_list: Function,
    serve: Function,
    /// The threads in each block of a gate's kernel.
    gate_threads: u32,
}

impl Kernels {
    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.get()?.as_ref().ok()
    }

    /// Compiles them. That is the slow part of loading, and waits for nothing.
    pub fn compile(&self, bound: &Bound) -> Result<&[u8]> {
        self.code.get_or_init(|| compile(bound, SOURCE)).as_deref().map_err(Clone::clone)
    }

    /// Loads them, which is a [blocking call](crate::deferred).
    pub fn load(&self, bound: &Bound) -> Result<&Loaded> {
        let load = || {
            // SAFETY: the code was made for this context's GPU.
            let find = unsafe { module::load(bound, self.compile(bound)?) }?;
            let (copy_list, serve) = (find(c"ucr_copy_list")?, find(c"ucr_serve")?);
            Ok(Loaded { copy_list, serve, gate_threads: gate_threads(bound)? })
        };
        let loaded = self.loaded.get_or_init(load).as_ref();
        loaded.map_err(|error| error.context("cannot load UCR's GPU kernels"))
    }
}

/// A gate's blocks wait for each other, so all must fit on the GPU at once. They take at most half.
fn gate_threads(_bound: &Bound) -> Result<u32> {
    use sys::CUdevice_attribute::*;
    const WARP: u32 = 32;
    // SAFETY: a context is current.
    let room = unsafe {
        let ordinal = get!(cuCtxGetDevice())?;
        let ask = |name| get!(cuDeviceGetAttribute(name, ordinal));
        ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            * ask(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?
    };
    Ok(1 << (room as u32 / 2 / GATE_BLOCKS as u32).clamp(WARP, THREADS).ilog2())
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

    /// Queues the kernel of the gate with this number on `stream`.
    ///
    /// # Safety
    /// The stream's context is current, and `mailbox` stays mapped in it.
    pub unsafe fn serve(&self, stream: sys::CUstream, mailbox: u64, gate: u32) -> Result<()> {
        let mut argument = [mailbox, gate.into()];
        let grid = [GATE_BLOCKS as u32, 1];
        // SAFETY: passed on to the caller.
        unsafe {
            launch(&self.serve, grid, self.gate_threads, stream, argument.as_mut_ptr().cast())
        }
    }
}
