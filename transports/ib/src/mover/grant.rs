//! Remote access to exactly one range of memory, which ends when its grant is dropped.
//!
//! A cached registration gives peers nothing. A memory window opens part of it, with no system call.
//! Where there can be no window, as on read-only or GPU memory, the range gets a region of its own.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::{Result, Settings, Span, error, lock, log};
use uct::{Buffer, Exposure};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cache::Registered;
use crate::fabric::{Fabric, MAX_RAILS, Rail};
use crate::verbs::{Access, Completion, Completions, QueuePair, Receiving, Region, Shape, Window};

/// Binding sends no packet, so only a broken adapter takes this long.
const BIND_TIMEOUT: Duration = Duration::from_secs(5);
/// How many closed windows a rail keeps.
const SPARE_WINDOWS: usize = 256;

/// Through which of the owner's rails its memory takes atomics.
const NO_ATOMICS: u8 = 0;
pub const FIRST_RAIL: u8 = 1;
const EVERY_RAIL: u8 = 2;

/// What a peer needs to use a grant.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Key {
    pub address: u64,
    pub len: u64,
    pub by_rail: [u32; MAX_RAILS],
    pub atomics: u8,
}

impl Key {
    /// Reads a key that a peer sent, and narrows it to `len` bytes at `offset`.
    pub fn part(bytes: &[u8], offset: usize, len: usize) -> Result<Self> {
        let key = Self::read_from_bytes(bytes).map_err(|_| error!(Protocol, "a key is garbled"))?;
        let (offset, len, size) = (offset as u64, len as u64, key.len);
        if offset > size || len > size - offset {
            return Err(error!(AccessDenied, "{len} bytes at {offset} lie outside {size} granted"));
        }
        Ok(Self { address: key.address.wrapping_add(offset), len, ..key })
    }
}

/// A rail's spare windows, and the queue pair, connected to itself, that binds them.
#[derive(Default)]
pub struct Binder(Mutex<(Option<QueuePair>, Vec<Window>)>);

impl Rail {
    /// Opens `span` through `window`, or closes the window if it is empty, and waits for that.
    ///
    /// # Safety
    /// As for [`QueuePair::bind`].
    unsafe fn bind(
        &self,
        (window, region): (&Window, &Region),
        span: Span,
        access: Access,
        settings: &Settings,
    ) -> Result<u32> {
        let (kept, _) = &mut *lock(&self.binder.0);
        let mut pair = kept.take().map(Ok).unwrap_or_else(|| {
            let receiving = Receiving::Own(1);
            let (completions, token) = (&Completions::new(&self.port.device, None), 0);
            let shape =
                Shape { sends: 1, receiving, inline: 0, one_sided: false, completions, token };
            let pair = QueuePair::new(&self.port, shape)?;
            pair.connect(pair.endpoint, settings).map(|()| pair)
        })?;
        // SAFETY: passed on to the caller.
        let key = unsafe { pair.bind(window, region, span, access) }?;
        let (deadline, mut completions) = (Instant::now() + BIND_TIMEOUT, Vec::new());
        loop {
            let is_late = Instant::now() > deadline;
            pair.poll(&mut completions);
            match completions.pop() {
                Some(Completion::Failed { cause, .. }) => return Err(cause),
                Some(_) => break *kept = Some(pair),
                None if is_late => return Err(error!(TimedOut, "the adapter does not answer")),
                None => std::thread::yield_now(),
            }
        }
        Ok(key)
    }
}

pub struct Grant {
    pub key: Key,
    pub buffer: Buffer,
    /// Each with its rail's number.
    windows: Vec<(usize, Window)>,
    /// The registration under the windows, or the range's own.
    pub registered: Arc<Registered>,
    /// The cache's registration of the range. While the cache has it, the pages are the same.
    pub cached: Option<Arc<Registered>>,
    fabric: Arc<Fabric>,
}

impl Grant {
    /// Opens `buffer`, through windows on `registered` if there is such a thing.
    ///
    /// # Safety
    /// While the grant lives, peers may do to `buffer` what `access` allows.
    pub unsafe fn new(
        fabric: &Arc<Fabric>,
        buffer @ Buffer { span, .. }: Buffer,
        access: Access,
        registered: Option<Arc<Registered>>,
    ) -> Result<Self> {
        let cached = registered.clone().filter(|registered| registered.is_cached);
        let start = |registered| {
            let (address, len) = (span.address as u64, span.len as u64);
            let key = Key { address, len, by_rail: [0; MAX_RAILS], atomics: NO_ATOMICS };
            fabric.counters.grants.add(1);
            let (windows, cached, fabric) = (Vec::new(), cached.clone(), fabric.clone());
            Self { key, buffer, windows, registered, cached, fabric }
        };
        if let Some(mut grant) = registered.filter(|it| it.takes_windows).map(start) {
            // SAFETY: passed on to the caller.
            match unsafe { grant.open_windows(span, access) } {
                Ok(()) => return Ok(grant),
                Err(cause) => log!(Info, "a buffer is registered for lack of a window: {cause}"),
            }
        }
        let access = access.with(Access::LOCAL_WRITE, access.contains(Access::REMOTE_WRITE));
        // SAFETY: passed on to the caller.
        let mut grant = start(Arc::new(unsafe { fabric.cache.register(buffer, access) }?));
        let regions = &grant.registered.regions;
        grant.key.by_rail = std::array::from_fn(|rail| {
            regions.get(rail).and_then(Option::as_ref).map_or(0, |it| it.remote_key)
        });
        Ok(grant)
    }

    /// Opens `buffer` for one-sided operations.
    ///
    /// # Safety
    /// While the grant lives, peers may `read` and `write` the buffer.
    pub unsafe fn lasting(
        fabric: &Arc<Fabric>,
        buffer: Buffer,
        read: bool,
        write: bool,
    ) -> Result<Self> {
        let mut devices = fabric.rails.iter().map(|rail| &rail.port.device);
        let atomics = if !(read && write && devices.clone().all(|it| it.has_atomics())) {
            NO_ATOMICS
        } else if devices.all(|it| it.has_global_atomics()) {
            EVERY_RAIL
        } else if fabric.settings.ib_adapter_atomics {
            FIRST_RAIL
        } else {
            NO_ATOMICS
        };
        let access = Access::NONE
            .with(Access::REMOTE_READ, read)
            .with(Access::REMOTE_WRITE, write)
            .with(Access::REMOTE_ATOMIC, atomics != NO_ATOMICS);
        // SAFETY: passed on to the caller.
        let mut grant = unsafe { Self::new(fabric, buffer, access, None) }?;
        grant.key.atomics = atomics;
        Ok(grant)
    }

    /// # Safety
    /// As for [`Grant::new`].
    unsafe fn open_windows(&mut self, span: Span, access: Access) -> Result<()> {
        let mut keys = [0; MAX_RAILS];
        for (number, rail) in self.fabric.rails.iter().enumerate() {
            let region = self.registered.regions[number].as_ref();
            let Some(region) = region.filter(|_| !rail.port.device.has_failed()) else { continue };
            let spare = lock(&rail.binder.0).1.pop();
            let window = spare.map_or_else(|| rail.port.device.window(), Ok)?;
            // SAFETY: the grant holds the region until it has closed the window.
            keys[number] =
                unsafe { rail.bind((&window, region), span, access, &self.fabric.settings) }?;
            self.windows.push((number, window));
        }
        if self.windows.is_empty() {
            return Err(error!(Io, "every RDMA adapter has failed"));
        }
        self.key.by_rail = keys;
        Ok(())
    }
}

impl Exposure for Grant {
    fn key(&self) -> &[u8] {
        self.key.as_bytes()
    }

    fn has_atomics(&self) -> bool {
        self.key.atomics != NO_ATOMICS
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        for (number, window) in self.windows.drain(..) {
            let (rail, settings) = (&self.fabric.rails[number], &self.fabric.settings);
            let Some(region) = &self.registered.regions[number] else { continue };
            let nothing = Span::new(std::ptr::null::<u8>(), 0);
            // SAFETY: this gives no access. If it fails, dropping the window closes it.
            let closed = unsafe { rail.bind((&window, region), nothing, Access::NONE, settings) };
            let (_, spares) = &mut *lock(&rail.binder.0);
            if closed.is_ok() && spares.len() < SPARE_WINDOWS {
                spares.push(window);
            }
        }
        self.fabric.counters.revocations.add(1);
    }
}
