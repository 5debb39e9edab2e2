//! The application's CUDA contexts, and what UCR keeps in each.
//!
//! The application may destroy or reset a context between transfers. That takes UCR's streams with it,
//! and a new context may get the same handle. So state is found by the context's id, is never handed
//! back to the driver, and is used only for a live buffer or after [`Context::is_alive`].

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUpointer_attribute::*};
use ucs::{ErrorKind, Result, error, lock};

use crate::driver::{Handle, SUCCESS, call, get, status};
use crate::gate::Reserves;
use crate::held::Errands;
use crate::kernel::Kernels;
use crate::pointer::{self, Place};
use crate::queue::{self, Lanes};
use crate::servant::Mailboxes;
use crate::staging::{Pinned, Pool};
use crate::word::Words;

static CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

/// A device's name in every process.
pub type Uuid = [u8; 16];

/// One context, as UCR uses it.
pub struct Context {
    handle: Handle<sys::CUctx_st>,
    pub id: u64,
    is_primary: bool,
    /// Whether UCR made it, to copy [apart](crate::apart) from the application.
    pub is_own: bool,
    pub ordinal: i32,
    pub uuid: Uuid,
    /// Where the GPU counts finished copies. Its registration ends with the context.
    pub counters: Pinned,
    pub lanes: Lanes,
    pub kernels: Kernels,
    pub mailboxes: Mutex<Mailboxes>,
    /// Held while copies are given to the driver, so that no gate gets ahead of them.
    pub issuing: Mutex<()>,
    /// Made for its first gate.
    pub reserves: OnceLock<Reserves>,
    pub words: Mutex<Words>,
    pub staging: Mutex<Pool>,
    /// The contexts to which peer access has been tried.
    peers: Mutex<Vec<u64>>,
}

impl Context {
    /// The context in which to work on `place`.
    pub fn of(place: &Place) -> Result<Arc<Self>> {
        if !place.is_owned() {
            return Self::on_device(place.ordinal);
        }
        // SAFETY: the context owns a live allocation.
        unsafe { Self::find(place.context) }
    }

    /// A context on a device: the primary one, unless the application uses only others there.
    pub fn on_device(ordinal: i32) -> Result<Arc<Self>> {
        let known = |primary: bool| {
            let suits = |context: &&Arc<Self>| {
                (context.ordinal, context.is_primary) == (ordinal, primary) && context.is_alive()
            };
            lock(&CONTEXTS).iter().find(suits).cloned()
        };
        if let Some(primary) = known(true) {
            return Ok(primary);
        }
        // SAFETY: the handles come straight from the driver.
        unsafe {
            if let Some(primary) = active_primary(ordinal)? {
                return Self::find(primary);
            }
            if let Some(other) = known(false) {
                return Ok(other);
            }
            if let Some(current) = current().filter(|_| get!(cuCtxGetDevice()) == Ok(ordinal)) {
                return Self::find(current);
            }
            // Memory cannot be copied without a context, so this one is kept from now on.
            Self::find(get!(cuDevicePrimaryCtxRetain(ordinal))?)
        }
    }

    /// The state for `handle`, made on first use.
    ///
    /// # Safety
    /// The context is live.
    pub unsafe fn find(handle: sys::CUcontext) -> Result<Arc<Self>> {
        let mut id = 0;
        // SAFETY: passed on to the caller.
        unsafe { call!(cuCtxGetId(handle, &mut id)) }?;
        let known = || lock(&CONTEXTS).iter().find(|context| context.id == id).cloned();
        if let Some(context) = known() {
            return Ok(context);
        }
        // Making one can block in the driver, which must not hold up work in the others.
        static MAKING: Mutex<()> = Mutex::new(());
        let _making = lock(&MAKING);
        if let Some(context) = known() {
            return Ok(context);
        }
        // SAFETY: passed on to the caller.
        let context = Arc::new(unsafe { Self::new(handle, id) }?);
        let mut contexts = lock(&CONTEXTS);
        contexts.retain(|context| context.is_alive());
        contexts.push(context.clone());
        Ok(context)
    }

    /// The state for a context that UCR has just made. Nothing here finds it again.
    ///
    /// # Safety
    /// The context is live.
    pub unsafe fn own(handle: sys::CUcontext) -> Result<Arc<Self>> {
        // SAFETY: passed on to the caller.
        let context = unsafe { Self::new(handle, 0) }?;
        Ok(Arc::new(Self { is_own: true, ..context }))
    }

    #[cold]
    unsafe fn new(handle: sys::CUcontext, id: u64) -> Result<Self> {
        // SAFETY: the caller vouches for the context.
        let bound = unsafe { Bound::to(handle) }?;
        // SAFETY: a context is current.
        let ordinal = unsafe { get!(cuCtxGetDevice()) }?;
        Ok(Self {
            handle: Handle(handle),
            id,
            is_primary: active_primary(ordinal)? == Some(handle),
            is_own: false,
            ordinal,
            uuid: uuid(ordinal)?,
            counters: Pinned::new(&bound, ucs::os::page_size())?,
            lanes: Lanes::default(),
            kernels: Kernels::default(),
            mailboxes: Mutex::default(),
            issuing: Mutex::default(),
            reserves: OnceLock::new(),
            words: Mutex::default(),
            staging: Mutex::default(),
            peers: Mutex::default(),
        })
    }

    /// Every live context. The state of the others is let go.
    pub fn all() -> Vec<Arc<Self>> {
        let mut contexts = lock(&CONTEXTS);
        contexts.retain(|context| context.is_alive());
        contexts.clone()
    }

    /// Whether the context still exists. This does not touch its handle.
    pub fn is_alive(&self) -> bool {
        self.counters.is_registered()
    }

    /// Makes this context current for a while. The caller knows that it is alive.
    pub fn bind(&self) -> Result<Bound> {
        // SAFETY: see the module's rule.
        unsafe { Bound::to(self.handle.0) }
    }

    /// Whether `handle` names this live context.
    pub fn is(&self, handle: sys::CUcontext) -> bool {
        self.handle.0 == handle
    }

    /// Whether `place` is this context's, or is on its device and belongs to none.
    pub fn is_home_of(&self, place: &Place) -> bool {
        self.is(place.context) || (!place.is_owned() && place.ordinal == self.ordinal)
    }

    /// Whether its kernels can read and write `place` as far as `end`, at the same addresses.
    pub fn reaches(&self, place: &Place, end: u64) -> Result<bool> {
        let _bound = self.bind()?;
        let names = [CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS];
        let both_ways = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u64;
        let is_reached = |base| pointer::attributes(base, names) == [base, both_ways];
        Ok(place.chunks(end).all(|chunk| is_reached(chunk.base)))
    }

    /// Whether it has ever had a gate, and so may have one at any moment.
    pub fn has_gated(&self) -> bool {
        self.reserves.get().is_some()
    }

    /// Makes a call that can be [held](crate::held), if no gate is shut. None is added meanwhile.
    pub fn unless_gated<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let is_free = || lock(&self.mailboxes).oldest().is_none();
        let _issuing = is_free().then(|| lock(&self.issuing))?;
        is_free().then(call)
    }

    /// Lets copies to and from `place` go straight between the devices, if they can. Otherwise they
    /// pass through the host.
    pub fn approach(self: &Arc<Self>, place: &Place) -> Result<()> {
        if place.ordinal == self.ordinal || !place.is_owned() {
            return Ok(());
        }
        let (this, other) = (self.clone(), Self::of(place)?);
        let mut peers = lock(&self.peers);
        if peers.contains(&other.id) {
            return Ok(());
        }
        peers.push(other.id);
        Errands::default().run(move || this.enable_access_to(&other)).unwrap_or(Ok(()))
    }

    fn enable_access_to(&self, other: &Self) -> Result<()> {
        let (_bound, to, from) = (self.bind()?, self.ordinal, other.ordinal);
        // SAFETY: both contexts own live allocations.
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
}

/// Ends a wait for a context that has failed or is gone, as that runs nothing more.
#[derive(Clone)]
pub struct Pulse(Instant);

impl Pulse {
    const INTERVAL: Duration = Duration::from_millis(5);

    pub fn new() -> Self {
        Self(Instant::now())
    }

    /// Asks the driver now and then, and fails if waiting is in vain.
    pub fn check(&mut self, context: &Context) -> Result<()> {
        if self.0.elapsed() < Self::INTERVAL {
            return Ok(());
        }
        *self = Self::new();
        if !context.is_alive() {
            return Err(error!(Io, "a CUDA context was destroyed or reset during the transfer"));
        }
        match queue::check(context) {
            // A full GPU has no room for the stream to ask, and its copies go on all the same.
            Err(error) if error.kind() == ErrorKind::OutOfResources => Ok(()),
            checked => checked.map_err(|error| error.context("the CUDA context has failed")),
        }
    }
}

/// The calling thread's context, if it has a live one.
pub fn current() -> Option<sys::CUcontext> {
    // SAFETY: the calls need no context, and a thread keeps a destroyed one's handle valid.
    unsafe {
        let handle = get!(cuCtxGetCurrent()).ok().filter(|handle| !handle.is_null())?;
        (status!(cuCtxGetId(handle, &mut 0)) == SUCCESS).then_some(handle)
    }
}

/// A device's UUID.
pub fn uuid(ordinal: i32) -> Result<Uuid> {
    // SAFETY: the call needs no context.
    Ok(unsafe { get!(cuDeviceGetUuid_v2(ordinal)) }?.bytes.map(|byte| byte as u8))
}

/// A device's primary context, if the application has started it.
fn active_primary(ordinal: i32) -> Result<Option<sys::CUcontext>> {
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

/// Proof that a context is current on this thread. Dropping it puts the previous one back.
pub struct Bound {
    capture_mode: sys::CUstreamCaptureMode,
    thread: PhantomData<*mut ()>,
}

impl Bound {
    /// # Safety
    /// The context is live.
    pub unsafe fn to(handle: sys::CUcontext) -> Result<Self> {
        // In any other mode, UCR's calls would break a graph capture on an unrelated stream.
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: passed on to the caller.
        unsafe {
            call!(cuCtxPushCurrent_v2(handle))?;
            status!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        }
        Ok(Self { capture_mode, thread: PhantomData })
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        // SAFETY: these undo the calls in `to`, on the same thread.
        unsafe {
            status!(cuThreadExchangeStreamCaptureMode(&mut self.capture_mode));
            status!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
        }
    }
}
