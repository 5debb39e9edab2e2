//! Remote access to a range of memory, which ends when its grant is dropped.
//!
//! A cached registration of host memory gives peers nothing. A memory window opens part of it, with no system call.
//! Where there can be no window, as on read-only memory, the range gets a region of its own. GPU memory takes no windows
//! either, and is read with its cached registration's key, which lasts as long as that does.

use std::sync::Arc;

use ucs::{MemoryKind, Result, Span, error, log};
use uct::{Buffer, Exposure};
use zerocopy::IntoBytes;

use super::key::{EVERY_RAIL, FIRST_RAIL, GrantKey, NO_ATOMICS};
use crate::cache::Registered;
use crate::fabric::Fabric;
use crate::verbs::{Access, Window};

pub struct Grant {
    pub key: GrantKey,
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
            let key = GrantKey::new(fabric, buffer);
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
    pub unsafe fn for_one_sided(
        fabric: &Arc<Fabric>,
        buffer: Buffer,
        read: bool,
        write: bool,
    ) -> Result<Self> {
        // A port that is down counts, so that the first rail is the same for all grants of a word.
        let rails = fabric.ranking(buffer).best(|_| true, fabric.settings.ib_rails.0);
        // Any other rail may be added for a peer.
        let mut devices = fabric.rails.iter().map(|rail| &rail.port.device);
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

    /// The key of one [for one-sided operations](Grant::for_one_sided), which it opens on one more `rail`.
    pub fn key_with(&self, rail: u8) -> Result<GrantKey> {
        self.fabric.cache.extend(&self.registered, self.buffer.kind, &[rail])?;
        let (mut key, region) = (self.key, self.registered.region(rail));
        region.into_iter().for_each(|region| key.add(&self.fabric, rail, region.remote_key));
        Ok(key)
    }

    /// # Safety
    /// As for [`Grant::new`].
    unsafe fn open_windows(&mut self, span: Span, access: Access, rails: &[u8]) -> Result<()> {
        for &number in rails {
            let (rail, region) = (self.fabric.rail(number), self.registered.region(number));
            let Some(region) = region.filter(|_| !rail.port.device.has_failed()) else { continue };
            // SAFETY: the grant holds the region until it has closed the window.
            let (window, key) =
                unsafe { rail.windows.open(region, span, access, &self.fabric.settings) }?;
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
            if let Some(region) = self.registered.region(number) {
                self.fabric.rail(number).windows.close(window, region, &self.fabric.settings);
            }
        }
        self.fabric.counters.revocations.add(1);
    }
}
