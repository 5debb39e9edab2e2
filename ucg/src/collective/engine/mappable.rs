//! A call's GPU buffers, as memory that the host's other processes can map.
//!
//! Only `cudaMalloc`'s can be, and no more of it than the GPU has free. Any other long buffer is
//! copied on its GPU, to or from one that can.

use std::task::Poll;

use ucr_cuda::{BounceBuffer, SharedBuffer};
use ucs::{Result, Span};
use uct::{Device, Pending, Piece};

use super::staging::poll_all;

/// Below this the way through the host is as quick. Above it, the application may need the memory
/// more.
pub const BOUNCED: std::ops::RangeInclusive<usize> = 256 << 10..=1 << 30;

pub struct MappableBuffers {
    /// The input and the output.
    originals: [Span; 2],
    bounces: [Option<BounceBuffer>; 2],
    described: [SharedBuffer; 2],
    copying: Vec<Box<dyn Pending>>,
}

impl MappableBuffers {
    /// Each of the `originals` is GPU memory, or is empty.
    pub fn new(originals: [Span; 2]) -> Result<Self> {
        let expose = |span: Span| -> Result<_> {
            let own = SharedBuffer::describe(span)?;
            if own.has_handle() || !BOUNCED.contains(&span.len) {
                return Ok((None, own));
            }
            let bounce = BounceBuffer::like(span)?;
            SharedBuffer::describe(bounce.span()).map(|described| (Some(bounce), described))
        };
        let (input, output) = (expose(originals[0])?, expose(originals[1])?);
        Ok(Self {
            originals,
            bounces: [input.0, output.0],
            described: [input.1, output.1],
            copying: Vec::new(),
        })
    }

    pub fn described(&self) -> [SharedBuffer; 2] {
        self.described
    }

    /// One of the buffers that has bytes, and the name of its GPU.
    pub fn place(&self) -> (Span, [u8; 16]) {
        let side = usize::from(self.originals[0].len == 0);
        (self.originals[side], self.described[side].gpu())
    }

    /// Starts to copy the input to where it is exposed, or else the output back from there.
    ///
    /// # Safety
    /// The originals stay valid until it has [drained](MappableBuffers::drain).
    pub unsafe fn copy(&mut self, device: &dyn Device, is_output: bool) -> Result<()> {
        let side = usize::from(is_output);
        if let Some((bounce, original)) =
            self.bounces[side].as_ref().map(|it| (it.span(), self.originals[side]))
        {
            let (from, to) = if is_output { (bounce, original) } else { (original, bounce) };
            // SAFETY: passed on to the caller.
            self.copying.push(unsafe { device.copy(&[Piece { from, to }]) }?);
        }
        Ok(())
    }

    /// Whether the copy has ended.
    pub fn drain(&mut self) -> Poll<Result<()>> {
        poll_all(&mut self.copying)
    }
}
