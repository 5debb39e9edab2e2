//! What UCR keeps in each context, and finding the context for a buffer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once};

use cudarc::driver::sys;
use ucs::{Result, error, lock};

use super::streams::Streams;
use crate::background::Background;
use crate::copy_kernel::Kernels;
use crate::deferred::Deferred;
use crate::driver::binding::{self, Bound};
use crate::driver::call::{call, get};
use crate::driver::context::{self, Context, active_primary};
use crate::driver::idle::has_graphs;
use crate::driver::pinned::Pinned;
use crate::driver::pointer::Place;
use crate::memory::staging::{STEP, Staging};
use crate::stream_order::default_stream::DefaultStream;
use crate::stream_order::gates::Gates;
use crate::stream_order::word::Words;

/// Those of the application's contexts.
static COPIERS: Mutex<Vec<Arc<Copier>>> = Mutex::new(Vec::new());

/// The parts that make one context's copies. Each guards its own state.
pub struct Copier {
    pub context: Arc<Context>,
    pub deferred: Arc<Deferred>,
    pub kernels: Arc<Kernels>,
    pub streams: Streams,
    pub words: Arc<Words>,
    pub gates: Arc<Gates>,
    pub default_stream: DefaultStream,
    pub staging: Arc<Staging>,
    pub relay_thread: Background,
    /// What the [relay](super::relay) copies through.
    pub relay_buffer: Mutex<Pinned>,
    prepared: Once,
    had_flag: AtomicBool,
    /// The contexts to which peer access has been tried.
    peers: Mutex<Vec<u64>>,
}

impl Copier {
    pub fn new(context: Context) -> Result<Arc<Self>> {
        let (bound, context, kernels) =
            (context.bind()?, Arc::new(context), Arc::<Kernels>::default());
        let (streams, default_stream, staging, had_flag, peers) = Default::default();
        let (words, deferred) =
            (Words::new(context.clone(), &bound)?, Deferred::new(context.clone()));
        let gates = Gates::new(context.clone(), kernels.clone());
        let relay_buffer = Pinned::new(&bound, STEP)?.into();
        Ok(Arc::new(Self {
            context,
            deferred,
            kernels,
            streams,
            words,
            gates,
            default_stream,
            staging,
            relay_thread: Background::default(),
            relay_buffer,
            prepared: Once::new(),
            had_flag,
            peers,
        }))
    }

    /// That of the context which `place` belongs to, or else of one on its device.
    pub fn of(place: &Place) -> Result<Arc<Self>> {
        if !place.is_owned() {
            return Self::on_device(place.ordinal);
        }
        // SAFETY: the context owns a live allocation.
        unsafe { Self::find(place.context) }
    }

    /// That of the calling thread's context, else of one on this device. This starts the driver.
    pub fn current_or(ordinal: i32) -> Result<Arc<Self>> {
        // SAFETY: the first call has no precondition, and `current` returns a live context.
        unsafe {
            call!(cuInit(0))?;
            binding::current().map_or_else(|| Self::on_device(ordinal), |it| Self::find(it))
        }
    }

    /// That of a context on a device: the primary one, unless the application uses only others there.
    pub fn on_device(ordinal: i32) -> Result<Arc<Self>> {
        let known = |primary: bool| {
            let suits =
                |it: &Context| (it.ordinal, it.is_primary) == (ordinal, primary) && it.is_alive();
            lock(&COPIERS).iter().find(|copier| suits(&copier.context)).cloned()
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
            match binding::current().filter(|_| get!(cuCtxGetDevice()) == Ok(ordinal)) {
                Some(current) => Self::find(current),
                // Memory cannot be copied without a context, so this one is kept from now on.
                None => Self::find(get!(cuDevicePrimaryCtxRetain(ordinal))?),
            }
        }
    }

    /// That of `handle`, made on first use. It is found by the context's id, as handles are reused.
    ///
    /// # Safety
    /// The context is live.
    pub unsafe fn find(handle: sys::CUcontext) -> Result<Arc<Self>> {
        // SAFETY: passed on to the caller.
        let id = unsafe { context::id_of(handle) }?;
        let known = || lock(&COPIERS).iter().find(|copier| copier.context.id == id).cloned();
        if let Some(copier) = known() {
            return Ok(copier);
        }
        // Making one can block in the driver, which must not hold up work in the others.
        static MAKING: Mutex<()> = Mutex::new(());
        let _making = lock(&MAKING);
        known().map(Ok).unwrap_or_else(|| {
            // SAFETY: passed on to the caller.
            let copier = Self::new(unsafe { Context::new(handle) }?)?;
            let mut all = lock(&COPIERS);
            all.retain(|other| other.context.is_alive());
            all.push(copier.clone());
            Ok(copier)
        })
    }

    /// Those of the application's live contexts.
    pub fn all() -> Vec<Arc<Self>> {
        lock(&COPIERS).iter().filter(|copier| copier.context.is_alive()).cloned().collect()
    }

    /// Has the blocking calls made that let transfers go at full speed, unless they have been.
    pub fn prepare(self: &Arc<Self>) {
        self.prepared.call_once(|| {
            let Self { deferred, context, kernels, .. } = &**self;
            let (context, kernels) = (context.clone(), kernels.clone());
            let (for_streams, for_loading) = (self.clone(), kernels.clone());
            deferred.run_next(move |bound| _ = context.stream(bound));
            deferred.defer(make_synchronous);
            deferred.defer(move |bound| note_failure(for_streams.streams.create(bound)));
            deferred.interleave(move |bound| _ = kernels.compile(bound));
            deferred.defer(move |bound| note_failure(for_loading.load(bound).map(drop)));
        });
    }

    /// Makes the context synchronous on this thread, unless it is or has had a transfer.
    pub fn prepare_at_start_up(&self) -> Result<()> {
        let bound = self.context.bind()?;
        if self.prepared.is_completed() || self.check_synchronous(&bound) {
            return Ok(());
        }
        self.deferred.call_here(&bound, context::make_synchronous).unwrap_or(Ok(()))
    }

    /// Asks the driver whether the context's copies and fills return only when they are over, and has that restored if
    /// it was lost. The last answer stands while asking would be held up.
    pub fn check_synchronous(&self, bound: &Bound) -> bool {
        let Some(has_flag) = self.deferred.unless_held(|| context::is_synchronous(bound)) else {
            return self.had_flag.load(Relaxed);
        };
        // `cudaSetDeviceFlags` clears it again.
        if self.had_flag.swap(has_flag, Relaxed) && !has_flag {
            self.deferred.defer(make_synchronous);
        }
        has_flag
    }

    /// Lets copies to and from `place` go straight between the devices, if they can. Otherwise they
    /// pass through the host.
    pub fn enable_peer_access(&self, place: &Place) -> Result<()> {
        if place.ordinal == self.context.ordinal || !place.is_owned() {
            return Ok(());
        }
        let (this, other) = (self.context.clone(), Self::of(place)?.context.clone());
        let mut peers = lock(&self.peers);
        if peers.contains(&other.id) {
            return Ok(());
        }
        peers.push(other.id);
        drop(peers);
        // It can be held up, and no copy needs it.
        self.deferred.unless_held(|| this.enable_access_to(&other)).unwrap_or_else(|| {
            Background::default()
                .run(move || _ = other.is_alive().then(|| this.enable_access_to(&other)))
        })
    }
}

fn make_synchronous(bound: &Bound) {
    if context::is_synchronous(bound) {
        return;
    }
    note_failure(match has_graphs() {
        true => Err(error!(InUse, "setting CU_CTX_SYNC_MEMOPS could spoil a graph capture")),
        false => context::make_synchronous(bound),
    });
}

pub fn note_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        ucs::log!(Info, "GPU transfers may be slower than they could be: {error}");
    }
}
