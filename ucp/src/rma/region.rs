//! Memory that this context has registered for its peers to reach.
//!
//! An operation holds its [`Region`] for as long as it touches the memory, so a registration can end
//! by taking the region out of the table and waiting until it is the last holder.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Release};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Instant;

use ucs::os::{self, Mapping, Place, page_size};
use ucs::slab::{Key, Slab};
use ucs::{MemoryKind, Result, Span, error, other_gpus};

use super::key::{Grant, stale};
use super::remote::Pass;
use crate::Context;
use crate::data::{Data, kind_of};

bitflags::bitflags! {
    /// What the holders of a key may do. An atomic needs both.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Rights: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 1 << 1;
    }
}

pub struct Region {
    pub grant: Grant,
    /// What each transport that was asked made of it. It is declared first, so it ends first.
    pub exposures: Mutex<BTreeMap<&'static str, Result<Box<dyn uct::Exposure>>>>,
    _holds: Vec<Box<dyn Send + Sync>>,
    pub backing: Backing,
    /// Set when its registration is dropped: the time by which its holders must have let go.
    pub deadline: OnceLock<Instant>,
    /// What the memory belongs to, if that was handed over. It is declared last, so it ends last.
    owner: OnceLock<Box<dyn Send + Sync>>,
}

pub enum Backing {
    /// The application's memory.
    Borrowed,
    Shared {
        file: OwnedFd,
        token: Mapping,
        _memory: Mapping,
    },
    Device {
        _memory: Box<dyn uct::Allocation>,
    },
    /// The application's device memory, and the descriptor by which others can map it.
    Exported {
        file: OwnedFd,
    },
    /// The application's memory for its own sends and receives, and what keeps its device ready.
    Own {
        _ready: Option<Box<dyn Send + Sync>>,
    },
}

impl Region {
    /// The descriptor that the holders of its key may have.
    pub fn descriptor(&self) -> Option<&OwnedFd> {
        match &self.backing {
            Backing::Shared { file, .. } | Backing::Exported { file } => Some(file),
            _ => None,
        }
        .filter(|_| self.grant.mappable != 0)
    }

    pub fn locate(&self, address: u64, len: usize, rights: Rights) -> Result<Span> {
        self.grant.check(address, len, rights).map(|_| Span::new(address as *const u8, len))
    }

    fn publish(&self, token: u64) {
        if let Backing::Shared { token: page, .. } = &self.backing {
            // SAFETY: the page is mapped and aligned, and is only ever read atomically.
            unsafe { AtomicU64::from_ptr(page.span().address.cast()) }.store(token, Release);
        }
    }
}

/// A context's registrations.
#[derive(Default)]
pub struct Regions {
    table: RwLock<Slab<Arc<Region>>>,
}

impl Regions {
    /// The region, for a key that will be trusted with a mapping, where nobody checks its range again.
    pub(super) fn find_exactly(&self, grant: Grant) -> Result<Arc<Region>> {
        self.find(grant.pass).ok().filter(|region| region.grant == grant).ok_or_else(stale)
    }

    pub(super) fn find(&self, pass: Pass) -> Result<Arc<Region>> {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        table
            .get(Key::from_bits(pass.region))
            .filter(|region| region.grant.pass == pass)
            .cloned()
            .ok_or_else(stale)
    }
}

/// Memory that peers can reach with its key, through any worker of the context.
///
/// Dropping it makes the key stale, and returns once no operation touches the memory.
pub struct Registration {
    region: ManuallyDrop<Arc<Region>>,
    context: Context,
}

impl Context {
    /// Registers memory of any kind, alignment and length.
    ///
    /// # Safety
    /// The memory stays valid until the registration is dropped. Meanwhile peers read it and write it
    /// as `rights` allow, at any time, from any thread.
    pub unsafe fn register_span(&self, span: Span, rights: Rights) -> Result<Registration> {
        self.add_region(span, self.settled_kind(span)?, rights, Backing::Borrowed)
    }

    /// Registers device memory with all rights, together with the descriptor that its driver exported
    /// for it. Peers on this host get that from [`RemoteKey::take_descriptor`](super::RemoteKey).
    ///
    /// # Safety
    /// As for [`Context::register_span`].
    pub unsafe fn register_exported(&self, span: Span, file: OwnedFd) -> Result<Registration> {
        match self.settled_kind(span)? {
            MemoryKind::Host => Err(error!(InvalidInput, "only device memory can be exported")),
            kind => self.add_region(span, kind, Rights::all(), Backing::Exported { file }),
        }
    }

    /// Registers memory for sends and receives through [`Registration::data`], with no rights for
    /// peers. Kernels may wait for those transfers, so nothing here or later waits for a kernel.
    /// Dropping the registration cancels the transfers that are not yet matched.
    ///
    /// # Safety
    /// The memory stays valid until the registration is dropped. If `kind` is the host, it is so.
    pub unsafe fn register_own(&self, span: Span, mut kind: MemoryKind) -> Result<Registration> {
        let mut ready = None;
        if kind != MemoryKind::Host && span.len > 0 {
            kind = self.device()?.locate(span)?;
            // A caller that cannot tell says that memory is the device's.
            if kind != MemoryKind::Host {
                ready = Some(self.device()?.serve_kernels(span)?);
            }
        }
        self.add_region(span, kind, Rights::empty(), Backing::Own { _ready: ready })
    }

    /// The kind of `span`, once the copies into it that seem to be over are.
    fn settled_kind(&self, span: Span) -> Result<MemoryKind> {
        other_gpus::survey();
        let device = self.shared().device.as_ref();
        let kind = if span.len > 0 { kind_of(span, device)? } else { MemoryKind::Host };
        if let Some(device) = device.filter(|_| kind != MemoryKind::Host) {
            device.settle(span)?.map_or(Ok(()), <dyn uct::Pending>::wait)?;
        }
        Ok(kind)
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
            let memory = self.device()?.allocate(kind, len.max(1))?;
            return self.add_region(
                memory.span().take(len),
                kind,
                rights,
                Backing::Device { _memory: memory },
            );
        }
        let file = os::create_shared("ucr-region", len.max(1).saturating_add(page_size()))?;
        let token = Mapping::shared(&file, 0, page_size(), None)?;
        let memory = Mapping::shared(&file, page_size(), len, place)?;
        self.add_region(
            memory.span(),
            kind,
            rights,
            Backing::Shared { file, token, _memory: memory },
        )
    }

    fn add_region(
        &self,
        span: Span,
        kind: MemoryKind,
        rights: Rights,
        backing: Backing,
    ) -> Result<Registration> {
        self.shared().check_fork()?;
        let token = os::random_id()?;
        // A mapping cannot hold its holder to fewer rights.
        let mappable =
            matches!(backing, Backing::Shared { .. } | Backing::Exported { .. }) && rights.is_all();
        let transports =
            self.transports().iter().filter(|_| kind == MemoryKind::Host && span.len > 0);
        // SAFETY: the region ends its holds before its owner gets the memory back.
        let _holds = transports.filter_map(|transport| unsafe { transport.hold(span) }).collect();
        let mut table = self.shared().regions.table.write().unwrap_or_else(PoisonError::into_inner);
        let key = table.insert_with(|key| {
            let (pass, address, len) =
                (Pass { region: key.to_bits(), token }, span.address as u64, span.len as u64);
            let grant = Grant {
                pass,
                address,
                len,
                rights: rights.bits(),
                memory: kind as u8,
                mappable: mappable.into(),
            };
            let (exposures, deadline, owner) = Default::default();
            Arc::new(Region { grant, exposures, _holds, backing, deadline, owner })
        });
        table[key].publish(token);
        Ok(Registration { region: ManuallyDrop::new(table[key].clone()), context: self.clone() })
    }
}

impl Registration {
    /// Keeps `owner` until no operation touches the memory, even if the drop is cut short by a panic.
    pub(crate) fn keep(&self, owner: Box<dyn Send + Sync>) {
        self.region.owner.get_or_init(|| owner);
    }

    /// The memory.
    pub fn span(&self) -> Span {
        Span::new(self.region.grant.address as *const u8, self.region.grant.len as usize)
    }

    /// Its kind.
    pub fn kind(&self) -> MemoryKind {
        self.region.grant.kind()
    }

    /// `len` bytes from `offset` on, as the buffer of an operation, which this registration then
    /// outlasts. The operation waits for no stream of a device, so a running kernel can ask for it.
    /// One that starts after the registration has ended fails, and a receive that is still waiting for
    /// its message then is cancelled.
    pub fn data(&self, offset: usize, len: usize) -> Result<Data> {
        let address = self.region.grant.address.wrapping_add(offset as u64);
        let data = Data::contiguous(self.region.locate(address, len, Rights::empty())?);
        let (device, anchor) =
            (self.context.shared().device.as_ref(), Arc::downgrade(&self.region));
        Ok(data.registered_later(self.kind(), device, anchor))
    }

    /// The packed key, for [`RemoteKey::from_bytes`](super::RemoteKey::from_bytes). It is a secret.
    pub fn key(&self) -> Vec<u8> {
        self.region.grant.to_bytes()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut region = unsafe { ManuallyDrop::take(&mut self.region) };
        if self.context.is_inherited() {
            return;
        }
        let shared = self.context.shared();
        let mut table = shared.regions.table.write().unwrap_or_else(PoisonError::into_inner);
        table.remove(Key::from_bits(region.grant.pass.region));
        drop(table);
        region.publish(0);
        region.deadline.get_or_init(|| Instant::now() + shared.settings.close_timeout);
        // Once this succeeds no operation can take hold, and what the last one wrote is seen here.
        while let Err(held) = Arc::try_unwrap(region) {
            region = held;
            // This thread may be in one worker's handler, while another's handler waits here too. So
            // neither waits for a lock, and each vacates the other's region as well.
            self.context.workers().iter().for_each(|worker| worker.try_to_vacate());
            std::thread::yield_now();
        }
    }
}
