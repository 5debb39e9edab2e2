//! Remote access to a range of memory, which ends when its grant is dropped.
//!
//! A cached registration of host memory gives peers nothing. A memory window opens part of it, with no system call.
//! Where there can be no window, as on read-only memory, the range gets a region of its own. GPU memory takes no windows
//! either, and is read with its cached registration's key, which lasts as long as that does.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::{MemoryKind, Result, Settings, Span, error, lock, log};
use uct::{Buffer, Exposure};
use zerocopy::IntoBytes;

use super::key::{EVERY_RAIL, FIRST_RAIL, Key, NO_ATOMICS};
use crate::cache::Registered;
use crate::fabric::{Fabric, Rail};
use crate::verbs::{Access, Completion, Completions, QueuePair, Receiving, Region, Shape, Window};

/// Binding sends no packet, so only a broken adapter takes this long.
const BIND_TIMEOUT: Duration = Duration::from_secs(5);
/// How many closed windows a rail keeps.
const SPARE_WINDOWS: usize = 256;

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
    windows: Vec<(u8, Window)>,
    /// The registration under the windows, or the range's own.
    pub registered: Arc<Registered>,
    /// The cache's registration of the range. While the cache has it, the pages are the same.
    pub cached: Option<Arc<Registered>>,
    fabric: Arc<Fabric>,
}

impl Grant {
    /// Opens `buffer` on `rails`, through windows on `registered` if there is such a thing.
    ///
    /// # Safety
    /// While the grant lives, peers may do to `buffer` what `access` allows.
    pub unsafe fn new(
        fabric: &Arc<Fabric>,
        buffer @ Buffer { span, .. }: Buffer,
        (access, rails): (Access, &[u8]),
        registered: Option<Arc<Registered>>,
    ) -> Result<Self> {
        let cached = registered.clone().filter(|registered| registered.is_cached);
        let start = |registered| {
            let key = Key::new(fabric, buffer);
            fabric.counters.grants.add(1);
            let (windows, cached, fabric) = (Vec::new(), cached.clone(), fabric.clone());
            Self { key, buffer, windows, registered, cached, fabric }
        };
        let with_keys = |mut grant: Self| {
            for &rail in rails {
                let region = grant.registered.region(rail);
                region
                    .into_iter()
                    .for_each(|region| grant.key.add(fabric, rail, region.remote_key));
            }
            grant
        };
        if let Some(open) = cached.clone().filter(|it| it.allows(access)) {
            return Ok(with_keys(start(open)));
        }
        if let Some(mut grant) = registered.filter(|it| it.allows(Access::WINDOWS)).map(start) {
            // SAFETY: passed on to the caller.
            match unsafe { grant.open_windows(span, access, rails) } {
                Ok(()) => return Ok(grant),
                Err(cause) => log!(Info, "a buffer is registered for lack of a window: {cause}"),
            }
        }
        let access = access.with(Access::LOCAL_WRITE, access.contains(Access::REMOTE_WRITE));
        // SAFETY: passed on to the caller.
        Ok(with_keys(start(Arc::new(unsafe { fabric.cache.register(buffer, access, rails) }?))))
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
        // A port that is down counts, so that the first rail is the same for all grants of a word.
        let rails = fabric.ranking(buffer).best(|_| true, fabric.settings.ib_rails.0);
        let mut devices = rails.iter().map(|&rail| &fabric.rail(rail).port.device);
        // An adapter's atomic is not atomic with a GPU's own.
        let is_host = buffer.kind == MemoryKind::Host;
        let atomics = if !(is_host && read && write && devices.clone().all(|it| it.has_atomics())) {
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
        let mut grant = unsafe { Self::new(fabric, buffer, (access, &rails), None) }?;
        grant.key.atomics = atomics;
        Ok(grant)
    }

    /// # Safety
    /// As for [`Grant::new`].
    unsafe fn open_windows(&mut self, span: Span, access: Access, rails: &[u8]) -> Result<()> {
        for &number in rails {
            let (rail, region) = (self.fabric.rail(number), self.registered.region(number));
            let Some(region) = region.filter(|_| !rail.port.device.has_failed()) else { continue };
            let spare = lock(&rail.binder.0).1.pop();
            let window = spare.map_or_else(|| rail.port.device.window(), Ok)?;
            // SAFETY: the grant holds the region until it has closed the window.
            let key = unsafe { rail.bind((&window, region), span, access, &self.fabric.settings) }?;
            self.key.add(&self.fabric, number, key);
            self.windows.push((number, window));
        }
        if self.windows.is_empty() {
            return Err(error!(Io, "every RDMA adapter has failed"));
        }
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
            let (rail, settings) = (self.fabric.rail(number), &self.fabric.settings);
            let Some(region) = self.registered.region(number) else { continue };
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
