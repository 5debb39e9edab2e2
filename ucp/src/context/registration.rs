//! Registering memory with a context, and ending that.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ucs::os::Place;
use ucs::{MemoryKind, Result, Span, error, other_gpus};

use super::Context;
use crate::data::{Data, Residence};
use crate::memory::{Backing, Region, Rights};

/// Memory that peers can reach with its key, through any worker of the context.
///
/// Dropping it makes the key stale, and returns once no operation touches the memory.
pub struct Registration {
    /// `None` only while it is dropped.
    region: Option<Arc<Region>>,
    context: Context,
}

impl Context {
    /// Registers memory of any kind, alignment and length.
    ///
    /// # Safety
    /// The memory stays valid until the registration is dropped. Meanwhile peers read it and write it
    /// as `rights` allow, at any time, from any thread.
    pub unsafe fn register_span(&self, span: Span, rights: Rights) -> Result<Registration> {
        self.add_region(span, self.settled(span)?, rights, Backing::Borrowed)
    }

    /// Registers device memory with all rights, together with the descriptor that its driver exported
    /// for it. Peers on this host get that from [`RemoteKey::take_descriptor`](crate::RemoteKey).
    ///
    /// # Safety
    /// As for [`Context::register_span`].
    pub unsafe fn register_exported(&self, span: Span, file: OwnedFd) -> Result<Registration> {
        match self.settled(span)? {
            Residence { device: None, .. } => {
                Err(error!(InvalidInput, "only device memory can be exported"))
            }
            on_device => self.add_region(
                span,
                on_device,
                Rights::all(),
                Backing::Exported { file: file.into() },
            ),
        }
    }

    /// Registers memory for sends and receives through [`Registration::data`], with no rights for
    /// peers. Kernels may wait for those transfers, so nothing here or later waits for a kernel.
    /// Dropping the registration cancels the transfers that are not yet matched.
    ///
    /// # Safety
    /// The memory stays valid until the registration is dropped. If `kind` is the host, it is so.
    pub unsafe fn register_own(&self, span: Span, kind: MemoryKind) -> Result<Registration> {
        let (devices, mut residence) = (self.resources.devices(), Residence::default());
        // A caller that cannot tell says that memory is a device's.
        if kind != MemoryKind::Host && span.len > 0 {
            residence = devices.with(kind).and_then(|_| devices.locate(span))?;
        }
        let _ready = residence.device.as_ref().map(|it| it.serve_kernels(span)).transpose()?;
        self.add_region(span, residence, Rights::empty(), Backing::Own { _ready })
    }

    /// Where `span` is, once the copies into it that seem to be over are.
    fn settled(&self, span: Span) -> Result<Residence> {
        other_gpus::survey();
        let residence = self.resources.devices().locate(span)?;
        if let Some(device) = &residence.device {
            device.settle(span)?.map_or(Ok(()), <dyn uct::Pending>::wait)?;
        }
        Ok(residence)
    }

    /// Allocates and registers memory. Host memory is zeroed, lies at `place` if one is given,
    /// and with both rights can be mapped by peers on this host.
    pub fn allocate_span(
        &self,
        len: usize,
        kind: MemoryKind,
        place: Option<Place>,
        rights: Rights,
    ) -> Result<Registration> {
        if kind != MemoryKind::Host {
            if place.is_some() {
                return Err(error!(
                    Unsupported,
                    "{kind} memory cannot be allocated at a fixed address"
                ));
            }
            let device = self.resources.devices().with(kind)?;
            let _memory = device.allocate(kind, len.max(1))?;
            let (span, residence) =
                (_memory.span().take(len), Residence { kind, device: Some(device.clone()) });
            return self.add_region(span, residence, rights, Backing::Device { _memory });
        }
        self.resources.check_fork()?;
        let (span, backing) = self.resources.regions().allocate(len, place, rights)?;
        self.add_region(span, Residence::default(), rights, backing)
    }

    fn add_region(
        &self,
        span: Span,
        residence: Residence,
        rights: Rights,
        backing: Backing,
    ) -> Result<Registration> {
        self.resources.check_fork()?;
        // SAFETY: the memory is the backing's own, or else the public caller has vouched for it.
        let region = unsafe {
            self.resources.regions().add((span, residence), (rights, backing), self.transports())
        }?;
        Ok(Registration { region: Some(region), context: self.clone() })
    }
}

impl Registration {
    fn region(&self) -> &Arc<Region> {
        self.region.as_ref().expect("it is not being dropped")
    }

    /// Keeps `owner` until no operation touches the memory, even if the drop is cut short by a panic.
    pub(crate) fn keep(&self, owner: Box<dyn Send + Sync>) {
        self.region().keep(owner);
    }

    /// The memory.
    pub fn span(&self) -> Span {
        self.region().span()
    }

    /// Its kind.
    pub fn kind(&self) -> MemoryKind {
        self.region().grant().kind()
    }

    /// `len` bytes from `offset` on, as the buffer of an operation, which this registration then
    /// outlasts. The operation waits for no stream of a device, so a running kernel can ask for it.
    /// One that starts after the registration has ended fails, and a receive that is still waiting for
    /// its message then is cancelled.
    pub fn data(&self, offset: usize, len: usize) -> Result<Data> {
        self.region().data(offset, len)
    }

    /// The packed key, for [`RemoteKey::from_bytes`](crate::RemoteKey::from_bytes). It is a secret.
    pub fn key(&self) -> Vec<u8> {
        self.region().grant().to_bytes()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Some(mut region) = self.region.take().filter(|_| !self.context.is_inherited()) else {
            return;
        };
        let deadline = Instant::now() + self.context.settings().close_timeout;
        self.context.resources.regions().remove(&region, deadline);
        // Once this succeeds no operation can take hold, and what the last one wrote is seen here.
        while let Err(held) = Arc::try_unwrap(region) {
            region = held;
            // This thread may be in one worker's handler, while another's handler waits here too. So
            // neither waits for a lock, and each vacates the other's region as well.
            self.context.service.workers().iter().for_each(|worker| worker.try_to_vacate());
            std::thread::yield_now();
        }
    }
}
