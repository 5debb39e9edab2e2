//! Copies that only the copy engines make, for [UCR's own context](super::private_context).
//!
//! The driver makes a copy within a GPU, and a short one from the host, in the context's turn to compute.
//! Beside another context's spinning kernels that is milliseconds away. The engines take no turns.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmemorytype::*};
use ucs::Result;

use crate::copy_kernel::Order;
use crate::driver::binding::Bound;
use crate::driver::call::call;
use crate::driver::pinned::Pinned;

/// The most that goes out to the host and back in one step.
const STEP: usize = 2 << 20;
/// The driver gives an upload of this length to an engine by itself.
const LONG: usize = 64 << 10;

/// What one stream needs for it. The stream's order lets every copy use all of the buffer.
#[derive(Default)]
pub struct Engines(Option<Pinned>);

impl Engines {
    /// Copies within the GPU, by way of the host.
    ///
    /// # Safety
    /// The stream is always the same, its context is bound, and the ends stay valid until it is done.
    pub unsafe fn within(
        &mut self,
        bound: &Bound,
        stream: sys::CUstream,
        order: Order,
    ) -> Result<()> {
        let host = match &mut self.0 {
            Some(host) => host.span().address,
            none => none.insert(Pinned::new(bound, STEP)?).span().address,
        };
        for offset in (0..order.len).step_by(STEP) {
            let len = (order.len - offset).min(STEP as u64);
            // SAFETY: passed on to the caller. The buffer lasts as long as the context.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(
                    host.cast(),
                    order.from + offset,
                    len as usize,
                    stream
                ))?;
                upload(stream, Order { from: host as u64, to: order.to + offset, len })?;
            }
        }
        Ok(())
    }
}

/// Copies from the host. A copy of two rows goes to an engine however short it is.
///
/// # Safety
/// The stream's context is current, and the ends stay valid until the stream is done.
pub unsafe fn upload(stream: sys::CUstream, Order { from, to, len }: Order) -> Result<()> {
    let (len, half) = (len as usize, len as usize / 2);
    if len >= LONG || len % 2 == 1 {
        // SAFETY: passed on to the caller.
        return unsafe { call!(cuMemcpyHtoDAsync_v2(to, from as _, len, stream)) };
    }
    let rows = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CU_MEMORYTYPE_HOST,
        srcHost: from as _,
        srcDevice: 0,
        srcArray: null_mut(),
        srcPitch: half,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CU_MEMORYTYPE_DEVICE,
        dstHost: null_mut(),
        dstDevice: to,
        dstArray: null_mut(),
        dstPitch: half,
        WidthInBytes: half,
        Height: 2,
    };
    // SAFETY: passed on to the caller. The two rows are exactly the order's bytes.
    unsafe { call!(cuMemcpy2DAsync_v2(&rows, stream)) }
}
