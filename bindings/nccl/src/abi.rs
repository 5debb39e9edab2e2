//! The types and limits of version 11 of NCCL's network interface, in the layout of its `net_v11.h`.

use std::ffi::{c_char, c_int, c_ulong, c_void};

use ucs::ErrorKind;

pub const HANDLE_LEN: usize = 128;
/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;
/// The most open receives on one connection. Its sender has as many requests for each buffer.
pub const MAX_RECEIVES: usize = 32;
/// The longest message. Lengths are reported as `int`, and NCCL cuts its transfers at this one.
pub const MAX_LEN: usize = 1 << 30;

pub const POINTER_HOST: c_int = 1;
pub const POINTER_CUDA: c_int = 2;
pub const POINTER_DMA_BUF: c_int = 4;

pub const LOG_WARN: c_int = 2;
pub const LOG_INFO: c_int = 3;
pub const LOG_TRACE: c_int = 5;
/// The `INIT` and `NET` of `NCCL_DEBUG_SUBSYS`.
pub const LOG_SUBSYSTEMS: c_ulong = 0x1 | 0x10;

pub type Pointer = *mut c_void;
/// It takes a level, subsystems, a file, a line, and a format with its arguments.
pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// `ncclResult_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Status {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    RemoteError = 6,
}

impl From<ErrorKind> for Status {
    fn from(kind: ErrorKind) -> Self {
        use ErrorKind::*;
        match kind {
            InvalidInput | InvalidAddress => Self::InvalidArgument,
            // NCCL's own transports answer so when it asks for more than their properties offer.
            Unsupported => Self::InternalError,
            PeerLost | Closed | Unreachable | Rejected | Protocol | TimedOut => Self::RemoteError,
            _ => Self::SystemError,
        }
    }
}

/// `ncclNetProperties_v11_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    pub guid: u64,
    pub pointers: c_int,
    pub registration_is_global: c_int,
    pub force_flush: c_int,
    /// In Mb/s.
    pub speed: c_int,
    pub port: c_int,
    /// In microseconds.
    pub latency: f32,
    pub max_connections: c_int,
    pub max_group: c_int,
    pub offload: c_int,
    pub offload_version: c_int,
    /// The physical devices that this one is made of.
    pub part_count: c_int,
    pub parts: [c_int; 4],
    pub max_point_to_point_len: usize,
    pub max_collective_len: usize,
    pub max_multi_request: c_int,
}

/// An entry that NCCL does without.
pub type Absent = Option<extern "C" fn()>;

/// `ncclNet_v11_t`. The functions in [`table`](crate::table) name their arguments.
#[repr(C)]
pub struct Table {
    pub name: *const c_char,
    pub init: unsafe extern "C" fn(*mut Pointer, u64, Pointer, Option<Logger>, Pointer) -> Status,
    pub devices: unsafe extern "C" fn(*mut c_int) -> Status,
    pub properties: unsafe extern "C" fn(c_int, *mut Properties) -> Status,
    pub listen: unsafe extern "C" fn(Pointer, c_int, Pointer, *mut Pointer) -> Status,
    pub connect: unsafe extern "C" fn(Pointer, c_int, Pointer, *mut Pointer, Pointer) -> Status,
    pub accept: unsafe extern "C" fn(Pointer, *mut Pointer, Pointer) -> Status,
    pub register: unsafe extern "C" fn(Pointer, Pointer, usize, c_int, *mut Pointer) -> Status,
    pub register_dma_buf: RegisterDmaBuf,
    pub deregister: unsafe extern "C" fn(Pointer, Pointer) -> Status,
    pub send: Send,
    pub receive: Receive,
    pub flush: Flush,
    pub test: unsafe extern "C" fn(Pointer, *mut c_int, *mut c_int) -> Status,
    pub close_send: unsafe extern "C" fn(Pointer) -> Status,
    pub close_receive: unsafe extern "C" fn(Pointer) -> Status,
    pub close_listener: unsafe extern "C" fn(Pointer) -> Status,
    pub device_registration: Absent,
    pub receive_consumed: Absent,
    pub merge_devices: Absent,
    pub finalize: unsafe extern "C" fn(Pointer) -> Status,
    pub set_attributes: extern "C" fn(Pointer, Pointer) -> Status,
}

type RegisterDmaBuf =
    unsafe extern "C" fn(Pointer, Pointer, usize, c_int, u64, c_int, *mut Pointer) -> Status;
type Send =
    unsafe extern "C" fn(Pointer, Pointer, usize, c_int, Pointer, Pointer, *mut Pointer) -> Status;
type Receive = unsafe extern "C" fn(
    Pointer,
    c_int,
    *const Pointer,
    *const usize,
    *const c_int,
    *const Pointer,
    Pointer,
    *mut Pointer,
) -> Status;
type Flush =
    unsafe extern "C" fn(Pointer, c_int, Pointer, Pointer, Pointer, *mut Pointer) -> Status;

// SAFETY: the one pointer is to a constant string.
unsafe impl Sync for Table {}
// SAFETY: the pointers are to strings that never change or go.
unsafe impl std::marker::Send for Properties {}
// SAFETY: as for `Send`.
unsafe impl Sync for Properties {}

const _: () = assert!(size_of::<Properties>() == 112 && size_of::<Table>() == 22 * 8);
