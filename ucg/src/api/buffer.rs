//! Which Rust types are a collective's buffers. Their elements stay where they are when they are
//! moved or forgotten.

use std::sync::Arc;

use ucp::Unowned;
use ucp::cudarc::driver::CudaSlice;
use ucs::{Result, Span};
use uct::Pending;

use crate::collective::Element;

/// The GPU work that must end before the buffers are touched.
pub type Queued = Vec<Box<dyn Pending>>;

pub(super) mod sealed {
    use super::*;

    pub trait Readable<T> {
        /// `None` if the output holds the input.
        fn locate(&mut self, queued: &mut Queued) -> Result<Option<Span>>;
    }

    pub trait Writable<T> {
        fn locate(&mut self, queued: &mut Queued) -> Result<Span>;
    }
}

/// What a collective reads: a `Vec<T>`, an `Arc<[T]>` or a `CudaSlice<T>`; a reference to one of
/// those, to a slice or to an array; or [`InPlace`].
pub trait Input<T>: sealed::Readable<T> + Send {}
impl<T, B: sealed::Readable<T> + Send> Input<T> for B {}

/// What a collective fills, up to its length: a `Vec<T>` or a `CudaSlice<T>`; or one of those, a
/// slice or an array behind `&mut`.
pub trait Output<T>: sealed::Writable<T> + Send {}
impl<T, B: sealed::Writable<T> + Send> Output<T> for B {}

/// Stands for the input, where the output holds it.
///
/// Where only one of the two has a block for each rank, the buffer is that one, and the other is
/// this rank's own block of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InPlace;

impl<T> sealed::Readable<T> for InPlace {
    fn locate(&mut self, _: &mut Queued) -> Result<Option<Span>> {
        Ok(None)
    }
}

macro_rules! buffers {
    (read $($type:ty $(where $len:ident)?),+) => {$(
        impl<T: Element $(, const $len: usize)?> sealed::Readable<T> for $type {
            fn locate(&mut self, queued: &mut Queued) -> Result<Option<Span>> {
                Unowned::readable(self, queued).map(Some)
            }
        }
    )+};
    (write $($type:ty $(where $len:ident)?),+) => {$(
        impl<T: Element $(, const $len: usize)?> sealed::Writable<T> for $type {
            fn locate(&mut self, queued: &mut Queued) -> Result<Span> {
                Unowned::writable(self, queued)
            }
        }
    )+};
}

buffers!(read Vec<T>, Arc<[T]>, CudaSlice<T>, &Vec<T>, &CudaSlice<T>, &[T], &[T; N] where N);
buffers!(write Vec<T>, CudaSlice<T>, &mut Vec<T>, &mut CudaSlice<T>, &mut [T], &mut [T; N] where N);
