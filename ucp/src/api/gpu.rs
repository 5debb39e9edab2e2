//! cudarc's slices as buffers, and operations that are ordered on their stream.
//!
//! A slice's bytes, and even its allocation, are the result of work on its stream, and cudarc makes
//! that stream wait for the slice's users on other streams. So a transfer need only follow that one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop, result,
};
use maybe_dangling::MaybeDangling;
use ucs::{Error, Result, Span, error};
use uct::{Pending, Stream};
use zerocopy::FromBytes;

use super::buffer::{Notes, Plain, Readable, Sink, Source, Writable};
use super::operation::RawCall;
use super::{Endpoint, Envelope, Request, Tags};
use crate::Worker;
use crate::raw::{Data, Match};

fn refused(DriverError(code): DriverError) -> Error {
    error!(Io, "cannot order a transfer with its CUDA stream: {code:?}")
}

/// Restores the thread's CUDA context, which cudarc changes in most calls.
pub struct KeepContext(sys::CUcontext);

/// Whether any slice has been a buffer. Until then the driver may not even be there.
static HAS_SEEN_SLICE: AtomicBool = AtomicBool::new(false);

impl KeepContext {
    /// For dropping a buffer of unknown type.
    pub fn if_needed() -> Option<Self> {
        HAS_SEEN_SLICE.load(Relaxed).then(Self::new)?.ok()
    }

    fn new() -> Result<Self> {
        Ok(Self(result::ctx::get_current().map_err(refused)?.unwrap_or_default()))
    }
}

impl Drop for KeepContext {
    fn drop(&mut self) {
        // SAFETY: it was this thread's context a moment ago. It fails only if the driver is gone.
        let _ = unsafe { result::ctx::set_current(self.0) };
    }
}

/// A point in a stream that a transfer must wait for. It does not hold the stream up.
struct Queued(Option<CudaEvent>);

impl Pending for Queued {
    fn poll(&mut self) -> Poll<Result<()>> {
        let _context = KeepContext::new()?;
        match self.0.as_ref().map_or(Ok(true), CudaEvent::try_is_complete).map_err(refused)? {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        let _context = KeepContext::new();
        self.0 = None;
    }
}

impl Notes {
    /// Notes the work that is queued on `stream` so far. It leaves the stream's context current.
    fn follow(&mut self, stream: &CudaStream) -> Result<(), DriverError> {
        self.on_device = true;
        HAS_SEEN_SLICE.store(true, Relaxed);
        stream.context().bind_to_thread()?;
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(stream.cu_stream()) } {
            CUresult::CUDA_ERROR_NOT_READY => {
                self.queue(Box::new(Queued(Some(stream.record_event(None)?))));
                Ok(())
            }
            code => code.result(),
        }
    }
}

impl<T: Plain> Readable for CudaSlice<T> {
    fn extent(&self, notes: &mut Notes) -> Result<Span> {
        let _context = KeepContext::new()?;
        let (address, _use) = self.device_ptr(self.stream());
        notes.follow(self.stream()).map_err(refused)?;
        Ok(Span::new(address as *const u8, self.num_bytes()))
    }
}

impl<T: FromBytes + Send> Writable for CudaSlice<T> {
    fn extent_mut(&mut self, notes: &mut Notes) -> Result<Span> {
        let _context = KeepContext::new()?;
        let (stream, len) = (self.stream().clone(), self.num_bytes());
        let (address, _use) = self.device_ptr_mut(&stream);
        notes.follow(&stream).map_err(refused)?;
        Ok(Span::new(address as *const u8, len))
    }
}

impl<T: Plain> Source for CudaSlice<T> {
    fn data(&mut self, notes: &mut Notes) -> Result<Data> {
        self.extent(notes).map(Data::contiguous)
    }
}

impl<T: FromBytes + Send> Sink for CudaSlice<T> {
    fn room(&mut self, notes: &mut Notes) -> Result<Data> {
        self.extent_mut(notes).map(Data::contiguous)
    }
}

/// Sends and receives that take their place in a CUDA stream, as a kernel does: they start after the
/// work queued before them, later work waits for all of them, and the host waits for nothing.
///
/// Two peers that send to each other must each put the send and the receive in one group, or each
/// receive would wait behind a send that waits for the other.
#[must_use = "a group does nothing until it is started"]
pub struct StreamGroup<'a> {
    stream: &'a Arc<CudaStream>,
    members: Vec<Member<'a>>,
}

struct Member<'a> {
    worker: &'a Worker,
    action: RawCall<'a>,
    stream: Arc<CudaStream>,
    len: usize,
    /// Tells cudarc of the use, which ends where the guard is dropped.
    begin: Box<dyn FnOnce() -> (sys::CUdeviceptr, SyncOnDrop<'a>) + 'a>,
}

impl<'a> StreamGroup<'a> {
    /// An empty group for slices that were allocated on `stream`.
    pub fn new(stream: &'a Arc<CudaStream>) -> Self {
        Self { stream, members: Vec::new() }
    }

    /// Adds an [`Endpoint::send`].
    pub fn send<T: Plain>(mut self, to: &'a Endpoint, tag: u64, data: &'a CudaSlice<T>) -> Self {
        self.members.push(Member {
            worker: to.worker(),
            action: RawCall::Send { peer: to.peer, tag, synchronous: false },
            stream: data.stream().clone(),
            len: data.num_bytes(),
            begin: Box::new(|| data.device_ptr(self.stream)),
        });
        self
    }

    /// Adds an [`Endpoint::receive`].
    pub fn receive<T: FromBytes>(
        self,
        from: &'a Endpoint,
        tags: impl Into<Tags>,
        buffer: &'a mut CudaSlice<T>,
    ) -> Self {
        self.post(from.worker(), tags.into().sent_by(Some(from.peer)), buffer)
    }

    /// Adds a [`Worker::receive`].
    pub fn receive_any<T: FromBytes>(
        self,
        worker: &'a Worker,
        tags: impl Into<Tags>,
        buffer: &'a mut CudaSlice<T>,
    ) -> Self {
        self.post(worker, tags.into().sent_by(None), buffer)
    }

    fn post<T>(mut self, worker: &'a Worker, wanted: Match, buffer: &'a mut CudaSlice<T>) -> Self {
        self.members.push(Member {
            worker,
            action: RawCall::Receive(wanted),
            stream: buffer.stream().clone(),
            len: buffer.num_bytes(),
            begin: Box::new(|| buffer.device_ptr_mut(self.stream)),
        });
        self
    }

    /// Queues the group, and returns a request for each member, in order. The slices may be used or
    /// dropped at once, as cudarc queues that behind the group.
    ///
    /// A member that fails or is cancelled lets the stream go on too, so check the requests before
    /// trusting a result. Dropping them cancels nothing. Only a receive's envelope has a meaning.
    pub fn start(self) -> Result<Vec<Request<(), Envelope>>> {
        let Some(first) = self.members.first() else { return Ok(Vec::new()) };
        // Only a slice's own stream is sure to order its allocation and its release.
        if self.members.iter().any(|member| member.stream != *self.stream) {
            return Err(error!(InvalidInput, "a group takes only slices of its own stream"));
        }
        self.members.iter().try_for_each(|member| member.worker.context().device().map(drop))?;
        let (context, _current) = (first.worker.context(), KeepContext::new()?);
        self.stream.context().bind_to_thread().map_err(refused)?;
        let (mut transfers, mut uses) = (Vec::new(), Vec::new());
        for Member { worker, action, len, begin, .. } in self.members {
            let (address, guard) = begin();
            transfers.push((worker, action, Span::new(address as *const u8, len)));
            uses.push(guard);
        }
        // SAFETY: the stream is alive.
        let gate = unsafe { context.gate(Stream(self.stream.cu_stream().addr())) }?;
        let start = |(worker, action, span)| {
            let data = Data::contiguous(span).behind(gate.clone());
            // SAFETY: every later use of the slice, and its release, waits at the gate.
            unsafe { Request::start(worker, action, data, MaybeDangling::new(()), false, None) }
        };
        Ok(transfers.into_iter().map(start).collect())
    }
}
