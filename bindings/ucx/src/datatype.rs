//! UCX's datatypes as descriptions of data, and its memory types as kinds.
//!
//! A datatype is a number whose low bits give its class. The rest is the size of an element, or the
//! address of a [`Generic`].

use std::ffi::c_uint;
use std::ptr;

use ucp::raw::{Data, Pack};
use ucs::{Error, MemoryKind, Result, Span, error};

use crate::abi::*;
use crate::status::boundary;

/// The datatype of a call that names none.
pub const BYTES: u64 = 1 << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG;

/// Whether an operation reads its buffer or writes it.
#[derive(Clone, Copy)]
pub enum Direction {
    Send,
    Receive,
}

/// The size of one element, if the datatype is contiguous.
#[inline(always)]
pub fn element_size(datatype: u64) -> Option<usize> {
    let contiguous = datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG;
    contiguous.then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

/// The data of one operation, if its datatype is contiguous.
#[inline(always)]
pub fn contiguous(datatype: u64, buffer: Pointer, count: usize) -> Option<Data> {
    let len = if datatype == BYTES { count } else { element_size(datatype)?.checked_mul(count)? };
    Some(Data::contiguous(Span::new(buffer, len)))
}

/// The data of one operation. A generic datatype is started here, and finished when it is dropped.
///
/// # Safety
/// The datatype is valid, and `buffer` holds `count` of its elements.
#[inline(always)]
pub unsafe fn describe(
    datatype: u64,
    buffer: Pointer,
    count: usize,
    direction: Direction,
) -> Result<Data> {
    match contiguous(datatype, buffer, count) {
        Some(data) => Ok(data),
        // SAFETY: passed on to the caller.
        None => unsafe { describe_scattered(datatype, buffer, count, direction) },
    }
}

#[inline(never)]
unsafe fn describe_scattered(
    datatype: u64,
    buffer: Pointer,
    count: usize,
    direction: Direction,
) -> Result<Data> {
    match datatype & UCP_DATATYPE_CLASS_MASK {
        UCP_DATATYPE_CONTIG => {
            Err(error!(InvalidInput, "{count} elements are larger than the address space"))
        }
        UCP_DATATYPE_IOV if buffer.is_null() && count > 0 => {
            Err(error!(InvalidInput, "the list of {count} buffers is null"))
        }
        UCP_DATATYPE_IOV => Ok(Data::list((0..count).map(|index| {
            // SAFETY: the buffer is a list of `count` entries.
            let entry = unsafe { buffer.cast::<ucp_dt_iov_t>().add(index).read() };
            Span::new(entry.buffer, entry.length)
        }))),
        // SAFETY: the handle came from `ucp_dt_create_generic`, and these are its own functions.
        UCP_DATATYPE_GENERIC => unsafe {
            let Generic { operations, context } = *Generic::at(datatype);
            let start = match direction {
                Direction::Send => operations.start_pack,
                Direction::Receive => operations.start_unpack,
            };
            let packed_size = operations.packed_size.ok_or_else(|| lacks("packed_size"))?;
            let state = start.ok_or_else(|| lacks("start"))?(context, buffer, count);
            Ok(Data::packed(Box::new(Packer { operations, state, size: packed_size(state) })))
        },
        class => Err(error!(
            Unsupported,
            "datatype class {class} is not supported; use a contiguous, IOV or generic datatype"
        )),
    }
}

fn lacks(function: &str) -> Error {
    error!(InvalidInput, "the generic datatype has no {function} function")
}

struct Generic {
    operations: ucp_generic_dt_ops_t,
    context: Pointer,
}

impl Generic {
    fn at(datatype: u64) -> *mut Self {
        ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
    }
}

/// One operation's use of a generic datatype, which may be destroyed meanwhile.
struct Packer {
    operations: ucp_generic_dt_ops_t,
    state: Pointer,
    size: usize,
}

// SAFETY: UCX too calls a datatype's functions on whichever thread progresses the worker.
unsafe impl Send for Packer {}

impl Pack for Packer {
    fn size(&self) -> usize {
        self.size
    }

    unsafe fn pack(&mut self, offset: usize, to: Span) -> Result<usize> {
        let pack = self.operations.pack.ok_or_else(|| lacks("pack"))?;
        // SAFETY: the state is live, and the caller vouches for `to`.
        Ok(unsafe { pack(self.state, offset, to.address, to.len) })
    }

    unsafe fn unpack(&mut self, offset: usize, from: Span) -> Result<()> {
        let unpack = self.operations.unpack.ok_or_else(|| lacks("unpack"))?;
        // SAFETY: the state is live, and the caller vouches for `from`.
        match unsafe { unpack(self.state, offset, from.address, from.len) } {
            UCS_OK => Ok(()),
            status => Err(error!(Io, "the datatype's unpack function failed with status {status}")
                .with_number(i64::from(status))),
        }
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        if let Some(finish) = self.operations.finish {
            // SAFETY: the state is live, and is not used again.
            unsafe { finish(self.state) }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    operations: &ucp_generic_dt_ops_t,
    context: Pointer,
    datatype: Out<u64>,
) -> Status {
    let operations = *operations;
    let generic = Box::into_raw(Box::new(Generic { operations, context }));
    datatype.write(generic.expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        // SAFETY: the handle came from `ucp_dt_create_generic`, and is given up.
        drop(unsafe { Box::from_raw(Generic::at(datatype)) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, attr: Masked<ucp_datatype_attr_t>) -> Status {
    boundary(|| {
        answer!(attr.packed_size, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, {
            let count = given!(attr.count, UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
            let buffer = given!(attr.buffer, UCP_DATATYPE_ATTR_FIELD_BUFFER).unwrap_or_default();
            // SAFETY: the caller passes a datatype and a buffer that belong together.
            unsafe { describe(datatype, buffer, count, Direction::Send) }?.len()
        });
        Ok(UCS_OK)
    })
}

/// UCX's number for a kind of memory.
pub fn memory_type(kind: MemoryKind) -> c_uint {
    match kind {
        MemoryKind::Host => UCS_MEMORY_TYPE_HOST,
        MemoryKind::Cuda => UCS_MEMORY_TYPE_CUDA,
        MemoryKind::CudaManaged => UCS_MEMORY_TYPE_CUDA_MANAGED,
    }
}

/// The kind of memory that UCX numbers `number`.
pub fn memory_kind(number: c_uint) -> Result<MemoryKind> {
    let kind = MemoryKind::ALL.into_iter().find(|&kind| memory_type(kind) == number);
    kind.ok_or_else(|| error!(Unsupported, "memory type {number} is neither host nor CUDA memory"))
}
