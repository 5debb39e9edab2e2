//! What an application does with CUDA around UCR: contexts, streams and memory from each allocator.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::Poll;

use cudarc::driver::sys::{self, CUstream};
use ucs::{MemoryKind, Span};
use uct::{Buffer, Device, Pending, Piece, Transport};

use crate::eventually;

pub const CHUNK: usize = 2 << 20;
pub const DEFAULT_STREAM: CUstream = null_mut();

/// Makes a driver call that must succeed.
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(unsafe { sys::$name($($argument),*) }, sys::CUresult::CUDA_SUCCESS, stringify!($name))
    };
}
pub(crate) use cu;

pub fn device() -> Arc<dyn Device> {
    ucr_cuda::CudaCopy::new(&Default::default()).unwrap().device().unwrap()
}

/// Makes the first device's primary context current.
pub fn start() -> Arc<dyn Device> {
    let (device, mut context) = (device(), null_mut());
    cu!(cuInit(0));
    cu!(cuDevicePrimaryCtxRetain(&mut context, 0));
    cu!(cuCtxSetCurrent(context));
    device
}

/// The stand-in's count of the streams that have made copies. On a real driver the case is skipped.
pub fn stand_in(reason: &str) -> *const usize {
    *unsafe { sys::culib().get("copying_streams") }.unwrap_or_else(|_| crate::skip(reason))
}

pub fn push_new_context(ordinal: i32) {
    // cudarc names this call differently for each version of CUDA.
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, i32) -> u32;
    let create = unsafe { sys::culib().get::<Create>("cuCtxCreate_v2") }.unwrap();
    assert_eq!(unsafe { create(&mut null_mut(), 0, ordinal) }, 0);
}

pub fn current() -> sys::CUcontext {
    let mut context = null_mut();
    cu!(cuCtxGetCurrent(&mut context));
    context
}

pub fn new_stream() -> CUstream {
    let mut stream = null_mut();
    cu!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
    stream
}

pub fn is_idle(stream: CUstream) -> bool {
    unsafe { sys::cuStreamQuery(stream) == sys::CUresult::CUDA_SUCCESS }
}

pub fn finish(mut work: Box<dyn Pending>) {
    let ended = || if let Poll::Ready(outcome) = work.poll() { Some(outcome) } else { None };
    eventually("the work ends", ended).unwrap();
}

/// Has UCR meet the current context, and make its blocking calls there.
pub fn prepare(device: &dyn Device) {
    let (memory, mut flags) = (Memory::new(Allocator::Plain, 8), 0);
    device.settle(memory.span()).unwrap().into_iter().for_each(finish);
    let ask = || (unsafe { sys::cuCtxGetFlags(&mut flags) }, flags & 0x80 != 0).1.then_some(());
    eventually("the context is synchronous", ask);
    // Calls are made in order, and this allocation's release is the last.
    let last = device.allocate(MemoryKind::Cuda, 8).unwrap().span();
    eventually("it is freed", || device.locate(last).err());
}

pub fn copy(device: &dyn Device, from: Span, to: Span) {
    finish(unsafe { device.copy(&[Piece { from, to }]) }.unwrap());
}

/// A copy of host memory that a device has finished writing.
pub fn contents(span: Span) -> Vec<u8> {
    unsafe { span.to_vec() }
}

/// Bytes in which a misplaced part shows.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..4099).map(|at| (at * 7 + at / 251 + seed) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Stands for a long kernel: the stream's later work waits until this is dropped.
pub struct Busy(&'static AtomicU32);

impl Busy {
    pub fn new(stream: CUstream) -> Self {
        let (mut host, mut on_device) = (null_mut(), 0);
        cu!(cuMemHostAlloc(&mut host, 4, sys::CU_MEMHOSTALLOC_DEVICEMAP));
        cu!(cuMemHostGetDevicePointer_v2(&mut on_device, host, 0));
        let word = unsafe { AtomicU32::from_ptr(host.cast()) };
        word.store(0, SeqCst);
        cu!(cuStreamWaitValue32_v2(stream, on_device, 1, 0));
        Self(word)
    }

    pub fn end(&self) {
        self.0.store(1, SeqCst);
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.end();
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allocator {
    Plain,
    Managed,
    Pool,
    /// Chunks that cannot be exported.
    Private,
    /// Chunks that can, as descriptors.
    Shareable,
}

impl Allocator {
    pub const ALL: [Self; 5] =
        [Self::Plain, Self::Managed, Self::Pool, Self::Private, Self::Shareable];
}

/// GPU memory, freed on drop.
pub struct Memory {
    allocator: Allocator,
    pub address: u64,
    pub len: usize,
}

impl Memory {
    pub fn new(allocator: Allocator, len: usize) -> Self {
        let mut address = 0;
        match allocator {
            Allocator::Plain => cu!(cuMemAlloc_v2(&mut address, len)),
            Allocator::Managed => cu!(cuMemAllocManaged(&mut address, len, 1)),
            Allocator::Pool => {
                cu!(cuMemAllocAsync(&mut address, len, DEFAULT_STREAM));
                cu!(cuStreamSynchronize(DEFAULT_STREAM));
            }
            _ => {
                address = map_chunks(len.next_multiple_of(CHUNK), allocator == Allocator::Shareable)
            }
        }
        Self { allocator, address, len }
    }

    pub fn holding(allocator: Allocator, bytes: &[u8]) -> Self {
        let memory = Self::new(allocator, bytes.len());
        memory.write(bytes);
        memory
    }

    pub fn span(&self) -> Span {
        Span::new(self.address as *const u8, self.len)
    }

    pub fn buffer(&self, start: usize, len: usize) -> Buffer {
        let managed = self.allocator == Allocator::Managed;
        let kind = if managed { MemoryKind::CudaManaged } else { MemoryKind::Cuda };
        Buffer { span: self.span().skip(start).take(len), kind }
    }

    pub fn write(&self, bytes: &[u8]) {
        cu!(cuMemcpyHtoD_v2(self.address, bytes.as_ptr().cast(), bytes.len()));
        cu!(cuStreamSynchronize(DEFAULT_STREAM));
    }

    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        cu!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), self.address, self.len));
        bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // Freeing waits for the device, which a failed case may have left blocked.
        if std::thread::panicking() {
            return;
        }
        match self.allocator {
            Allocator::Plain | Allocator::Managed => cu!(cuMemFree_v2(self.address)),
            Allocator::Pool => {
                cu!(cuMemFreeAsync(self.address, DEFAULT_STREAM));
                cu!(cuStreamSynchronize(DEFAULT_STREAM));
            }
            _ => {
                cu!(cuMemUnmap(self.address, self.len.next_multiple_of(CHUNK)));
                cu!(cuMemAddressFree(self.address, self.len.next_multiple_of(CHUNK) + CHUNK));
            }
        }
    }
}

/// Maps `size` bytes on the first device, at the start of a reservation that goes on after them.
fn map_chunks(size: usize, shareable: bool) -> u64 {
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    properties.requestedHandleTypes.0 = shareable.into();
    let (mut address, mut handle) = (0, 0);
    cu!(cuMemAddressReserve(&mut address, size + CHUNK, 0, 0, 0));
    for offset in (0..size).step_by(CHUNK) {
        cu!(cuMemCreate(&mut handle, CHUNK, &properties, 0));
        cu!(cuMemMap(address + offset as u64, CHUNK, 0, handle, 0));
        cu!(cuMemRelease(handle));
    }
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: properties.location, flags };
    cu!(cuMemSetAccess(address, size, &access, 1));
    address
}
