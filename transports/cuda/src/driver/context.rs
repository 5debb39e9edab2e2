//! A CUDA context.
//!
//! The application may destroy or reset one between transfers. That takes UCR's streams with it, and a
//! new context may get the same handle. So what UCR makes in a context is never handed back to the
//! driver, and is used only for a live buffer or after [`Context::is_alive`].

use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUpointer_attribute::*};
use ucs::{Result, error};

use super::binding::Bound;
use super::call::{Handle, Status, call, check, get, status, symbol};
use super::pinned::Pinned;
use super::pointer::{self, Place};
use super::stream::{self, Stream};

const SYNC_MEMOPS: u32 = 0x80;

/// A device's name in every process.
pub type Uuid = [u8; 16];

pub struct Context {
    handle: Handle<sys::CUctx_st>,
    /// A number that no other context of this process has had, or will have.
    pub id: u64,
    pub is_primary: bool,
    /// Whether UCR made it, for its own copies.
    pub is_private: bool,
    pub ordinal: i32,
    pub uuid: Uuid,
    /// Its registration ends with the context.
    page: Pinned,
    stream: OnceLock<Stream>,
}

impl Context {
    /// # Safety
    /// The context is live.
    pub unsafe fn new(handle: sys::CUcontext) -> Result<Self> {
        // SAFETY: the caller vouches for the context, which is current for the second call.
        let (bound, ordinal, id) =
            unsafe { (Bound::to(handle)?, get!(cuCtxGetDevice())?, id_of(handle)?) };
        let (is_primary, uuid) = (active_primary(ordinal)? == Some(handle), uuid(ordinal)?);
        let (page, stream) = (Pinned::new(&bound, ucs::os::page_size())?, OnceLock::new());
        Ok(Self {
            handle: Handle(handle),
            id,
            is_primary,
            is_private: false,
            ordinal,
            uuid,
            page,
            stream,
        })
    }

    /// A new context, which lasts as long as the process.
    pub fn private(ordinal: i32) -> Result<Self> {
        type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, i32) -> Status;
        let mut handle = std::ptr::null_mut();
        // SAFETY: that is the call's signature. Creating a context pushes it, and it is popped again.
        unsafe {
            check(symbol::<Create>("cuCtxCreate_v2")?(&mut handle, 0, ordinal), "cuCtxCreate")?;
            // Half of a context's memory is stacks for kernels, and this one runs only copies.
            status!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 16));
            status!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
            Ok(Self { is_private: true, ..Self::new(handle)? })
        }
    }

    /// Whether the context still exists. This does not touch its handle.
    pub fn is_alive(&self) -> bool {
        self.page.is_registered()
    }

    /// Makes this context current for a while. The caller knows that it is alive.
    pub fn bind(&self) -> Result<Bound> {
        // SAFETY: see the module's rule.
        unsafe { Bound::to(self.handle.0) }
    }

    /// As [`Context::bind`], for a caller that does not know.
    pub fn bind_if_alive(&self) -> Result<Bound> {
        match self.is_alive() {
            true => self.bind(),
            false => Err(error!(InvalidUsage, "the CUDA context has been destroyed or reset")),
        }
    }

    /// Whether `handle` names this live context.
    pub fn is(&self, handle: sys::CUcontext) -> bool {
        self.handle.0 == handle
    }

    /// Whether `place` is this context's, or is on its device and belongs to none.
    pub fn is_home_of(&self, place: &Place) -> bool {
        self.is(place.context) || (!place.is_owned() && place.ordinal == self.ordinal)
    }

    /// Whether its kernels see pinned memory at the processor's addresses, as on most systems.
    pub fn has_host_addresses(&self) -> bool {
        self.page.on_device() == self.page.span().address as u64
    }

    /// Whether its kernels can read and write `place` as far as `end`, at the same addresses.
    pub fn reaches(&self, place: &Place, end: u64) -> Result<bool> {
        let _bound = self.bind()?;
        let names = [CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS];
        let both_ways = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u64;
        let is_reached = |base| pointer::attributes(base, names) == [base, both_ways];
        Ok(place.chunks(end).all(|chunk| is_reached(chunk.base)))
    }

    /// Lets copies to and from the memory of `other`, which is alive, go straight between the devices.
    pub fn enable_access_to(&self, other: &Self) -> Result<()> {
        let (_bound, to, from) = (self.bind_if_alive()?, self.ordinal, other.ordinal);
        // SAFETY: both contexts are alive.
        unsafe {
            if get!(cuDeviceCanAccessPeer(to, from))? == 0 {
                ucs::log!(Info, "GPU {to} cannot reach GPU {from}: copies pass through the host");
            } else {
                // The application may have enabled it already.
                status!(cuCtxEnablePeerAccess(other.handle.0, 0));
            }
        }
        Ok(())
    }

    /// UCR's first stream in it, made on first use.
    pub fn stream(&self, bound: &Bound) -> Result<&Stream> {
        match self.stream.get() {
            Some(stream) => Ok(stream),
            None => stream::create(bound).map(|stream| self.stream.get_or_init(|| stream)),
        }
    }
}

/// Whether the bound context's `cudaMemcpy` and `cudaMemset` return only when they are over.
pub fn is_synchronous(_bound: &Bound) -> bool {
    // SAFETY: a context is current.
    unsafe { get!(cuCtxGetFlags()) }.is_ok_and(|flags| flags & SYNC_MEMOPS != 0)
}

/// Makes that so, which is a [blocking call](crate::deferred) and spoils captures. It takes CUDA 12.1.
pub fn make_synchronous(_bound: &Bound) -> Result<()> {
    type Set = unsafe extern "C" fn(u32) -> Status;
    // SAFETY: that is the call's signature.
    static SET: LazyLock<Result<Set>> = LazyLock::new(|| unsafe { symbol("cuCtxSetFlags") });
    // SAFETY: a context is current.
    check(unsafe { SET.clone()?(get!(cuCtxGetFlags())? | SYNC_MEMOPS) }, "cuCtxSetFlags")
}

/// The bytes that can still be allocated on the bound context's GPU.
pub fn free_memory(_bound: &Bound) -> Result<u64> {
    // SAFETY: a context is current.
    unsafe { get!(cuMemGetInfo_v2(&mut 0)) }.map(|free| free as u64)
}

/// # Safety
/// The context is live.
pub unsafe fn id_of(handle: sys::CUcontext) -> Result<u64> {
    let mut id = 0;
    // SAFETY: passed on to the caller.
    unsafe { call!(cuCtxGetId(handle, &mut id)) }.map(|()| id)
}

/// A device's UUID.
pub fn uuid(ordinal: i32) -> Result<Uuid> {
    // SAFETY: the call needs no context.
    Ok(unsafe { get!(cuDeviceGetUuid_v2(ordinal)) }?.bytes.map(|byte| byte as u8))
}

/// This process's name for a device, if it sees it.
pub fn ordinal_of(device: Uuid) -> Option<i32> {
    // SAFETY: the call needs no context.
    (0..unsafe { get!(cuDeviceGetCount()) }.ok()?).find(|&ordinal| uuid(ordinal) == Ok(device))
}

/// A device's primary context, if the application has started it.
pub fn active_primary(ordinal: i32) -> Result<Option<sys::CUcontext>> {
    let mut active = 0;
    // SAFETY: the calls need no context, and the application's own reference keeps this one.
    unsafe {
        call!(cuDevicePrimaryCtxGetState(ordinal, &mut 0, &mut active))?;
        if active == 0 {
            return Ok(None);
        }
        let handle = get!(cuDevicePrimaryCtxRetain(ordinal))?;
        call!(cuDevicePrimaryCtxRelease_v2(ordinal)).map(|()| Some(handle))
    }
}

/// Ends a wait for a context that has failed or is gone, as that runs nothing more.
pub struct HealthCheck(Instant);

impl HealthCheck {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    /// Asks the driver now and then, and fails if waiting is in vain.
    pub fn check(&mut self, context: &Context) -> Result<()> {
        if self.0.elapsed() < Duration::from_millis(5) {
            return Ok(());
        }
        *self = Self::new();
        if !context.is_alive() {
            return Err(error!(Io, "a CUDA context was destroyed or reset during the transfer"));
        }
        let (_bound, Some(own)) = (context.bind()?, context.stream.get()) else { return Ok(()) };
        // SAFETY: the stream lasts as long as the context. Any of its streams would report a failure.
        let checked = unsafe { stream::is_idle(own.0) };
        checked.map(drop).map_err(|error| error.context("the CUDA context has failed"))
    }
}
