//! Memory that this context has registered for its peers to reach.
//!
//! An operation holds its [`Region`] for as long as it touches the memory, so a registration can end
//! by taking the region out of the table and waiting until it is the last holder.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Release};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Instant;

use ucs::os::{self, DescriptorStore, Mapping, Place, StoredDescriptor, page_size};
use ucs::slab::{Key, Slab};
use ucs::{Error, MemoryKind, Result, Span, error, lock, log};
use uct::{Exposure, Transport};

use super::device_atomic::DeviceAtomic;
use super::{Atomic, Grant, Mapped, Pass, Remote, Rights, stale};
use crate::data::{Buffer, Data, Residence};

pub struct Region {
    grant: Grant,
    residence: Residence,
    /// What each transport that was asked made of it. It is declared first, so it ends first.
    exposures: Mutex<BTreeMap<&'static str, Result<Box<dyn Exposure>>>>,
    _holds: Vec<Box<dyn Send + Sync>>,
    backing: Backing,
    /// Set when its registration is dropped: the time by which its holders must have let go.
    deadline: OnceLock<Instant>,
    /// What the memory belongs to, if that was handed over. It is declared last, so it ends last.
    owner: OnceLock<Box<dyn Send + Sync>>,
}

pub enum Backing {
    /// The application's memory.
    Borrowed,
    /// A memfd of its own, since whoever is given one can map all of it.
    Shared {
        file: StoredDescriptor,
        token: Mapping,
        _memory: Mapping,
    },
    /// Host memory that no peer maps.
    Unshared {
        _memory: Mapping,
    },
    Device {
        _memory: Box<dyn uct::Allocation>,
    },
    /// The application's device memory, and the descriptor by which others can map it.
    Exported {
        file: StoredDescriptor,
    },
    /// The application's memory for its own sends and receives, and what keeps its device ready.
    Own {
        _ready: Option<Box<dyn Send + Sync>>,
    },
}

impl Region {
    pub fn grant(&self) -> &Grant {
        &self.grant
    }

    pub fn span(&self) -> Span {
        Span::new(self.grant.address as *const u8, self.grant.len as usize)
    }

    /// Whether it serves only the application's own sends and receives.
    pub fn is_own(&self) -> bool {
        matches!(self.backing, Backing::Own { .. })
    }

    /// When its holders must have let go, if its registration has been dropped.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.get().copied()
    }

    pub fn keep(&self, owner: Box<dyn Send + Sync>) {
        self.owner.get_or_init(|| owner);
    }

    /// The descriptor that the holders of its key may have.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        match &self.backing {
            Backing::Shared { file, .. } | Backing::Exported { file }
                if self.grant.mappable != 0 =>
            {
                file.open()
            }
            _ => Err(error!(Unsupported, "the memory cannot be mapped")),
        }
    }

    fn locate(&self, address: u64, len: usize, rights: Rights) -> Result<Span> {
        self.grant.check(address, len, rights).map(|_| Span::new(address as *const u8, len))
    }

    /// `len` bytes from `offset` on, for the application's own operation.
    pub fn data(self: &Arc<Self>, offset: usize, len: usize) -> Result<Data> {
        let address = self.grant.address.wrapping_add(offset as u64);
        let data = Data::contiguous(self.locate(address, len, Rights::empty())?);
        Ok(data.registered(&self.residence, Arc::downgrade(self)))
    }

    /// The `len` bytes at `remote`, for a peer's operation.
    pub fn buffer(self: Arc<Self>, remote: &Remote, len: usize, rights: Rights) -> Result<Buffer> {
        let data = remote.data(len, |address, len| self.locate(address, len, rights))?;
        // SAFETY: the data is inside the region, which is valid while it is held.
        Ok(unsafe { Buffer::anchored(data, &self.residence.clone(), self) })
    }

    /// Its bytes, for an operation that is done before the next frame is read, which a device cannot promise.
    pub fn mapped(&self, address: u64, len: usize, rights: Rights) -> Result<Mapped<'_>> {
        self.check_on_host()?;
        // SAFETY: they are inside the region, which is host memory and valid while it is held.
        Ok(unsafe { Mapped::new(self.locate(address, len, rights)?) })
    }

    pub fn check_on_host(&self) -> Result<()> {
        match self.residence.kind {
            MemoryKind::Host => Ok(()),
            _ => Err(not_on_host()),
        }
    }

    /// A buffer that, as it drains, does `atomic` on device memory and takes the word's old value.
    pub fn atomic_on_device(self: Arc<Self>, address: u64, atomic: Atomic) -> Result<Buffer> {
        let word = self.locate(address, atomic.len(), Rights::all())?;
        atomic.check_alignment(address)?;
        let (device, mut old) = (self.residence.device.clone(), Buffer::heap(atomic.len()));
        let (device, to) = device.zip(old.run()).ok_or_else(not_on_host)?;
        // SAFETY: the buffer holds the region and its heap until the work has ended.
        unsafe {
            let work = Box::new(DeviceAtomic::new(device, word, atomic, to.span()));
            Ok(Buffer::anchored(old.into_data(), &Residence::default(), self).filled_by(work))
        }
    }

    /// Shows `admit` what `transport` makes of the memory, which it is asked once.
    pub fn exposed<T>(
        &self,
        transport: &dyn Transport,
        admit: impl FnOnce(&dyn Exposure) -> Result<T>,
    ) -> Result<T> {
        let mut exposures = lock(&self.exposures);
        let exposure = exposures.entry(transport.attributes().name).or_insert_with(|| {
            let buffer = uct::Buffer { span: self.span(), kind: self.residence.kind };
            let [read, write] =
                [Rights::READ, Rights::WRITE].map(|it| self.grant.rights & it.bits() != 0);
            // SAFETY: the region ends the exposure before its owner gets the memory back.
            unsafe { transport.expose(buffer, read, write) }
        });
        admit(exposure.as_deref().map_err(Error::clone)?)
    }

    fn publish(&self, token: u64) {
        if let Backing::Shared { token: page, .. } = &self.backing {
            // SAFETY: the page is mapped and aligned, and is only ever read atomically.
            unsafe { AtomicU64::from_ptr(page.span().address.cast()) }.store(token, Release);
        }
    }
}

fn not_on_host() -> Error {
    error!(AccessDenied, "the remote key is garbled: it names host memory, and this is a device's")
}

/// A context's registrations.
#[derive(Default)]
pub struct Regions {
    table: RwLock<Slab<Arc<Region>>>,
    descriptors: DescriptorStore,
}

impl Regions {
    /// Zeroed host memory, which peers that have all `rights` can map where the system allows.
    pub fn allocate(
        &self,
        len: usize,
        place: Option<Place>,
        rights: Rights,
    ) -> Result<(Span, Backing)> {
        let unshared = |_memory: Mapping| (_memory.span(), Backing::Unshared { _memory });
        let note =
            |cause: &Error| log!(Info, "peers cannot map an allocation of {len} bytes: {cause}");
        let file = match os::create_shared("ucr-region", len.max(1).saturating_add(page_size())) {
            Err(cause) if os::check_shared_memory().is_err() => {
                note(&cause);
                return Mapping::private_at(len, place).map(unshared);
            }
            file => file?,
        };
        let token = Mapping::shared(&file, 0, page_size(), None)?;
        let _memory = Mapping::shared(&file, page_size(), len, place)?;
        let stored = rights.is_all().then(|| self.descriptors.add(file).inspect_err(note));
        Ok(match stored {
            Some(Ok(file)) => (_memory.span(), Backing::Shared { file, token, _memory }),
            _ => unshared(_memory),
        })
    }

    /// # Safety
    /// `span` is in `residence`, and stays valid until the region is dropped.
    pub unsafe fn add(
        &self,
        (span, residence): (Span, Residence),
        (rights, backing): (Rights, Backing),
        transports: &[Arc<dyn Transport>],
    ) -> Result<Arc<Region>> {
        let token = os::random_id()?;
        // A mapping cannot hold its holder to fewer rights.
        let mappable =
            matches!(backing, Backing::Shared { .. } | Backing::Exported { .. }) && rights.is_all();
        let kind = residence.kind;
        let holders =
            transports.iter().filter(|it| span.len > 0 && it.attributes().memory.contains(&kind));
        // SAFETY: the region ends its holds before its owner gets the memory back.
        let hold = |transport: &Arc<dyn Transport>| unsafe {
            match kind {
                MemoryKind::Host => transport.hold(span),
                _ => transport.hold_on_device(uct::Buffer { span, kind }),
            }
        };
        let _holds = holders.filter_map(hold).collect();
        let mut table = self.table.write().unwrap_or_else(PoisonError::into_inner);
        let key = table.insert_with(|key| {
            let grant = Grant {
                pass: Pass { region: key.to_bits(), token },
                address: span.address as u64,
                len: span.len as u64,
                rights: rights.bits(),
                memory: residence.kind as u8,
                mappable: mappable.into(),
            };
            let (exposures, deadline, owner) = Default::default();
            Arc::new(Region { grant, residence, exposures, _holds, backing, deadline, owner })
        });
        table[key].publish(token);
        Ok(table[key].clone())
    }

    /// Makes the region's key stale. Those who hold it must let go by `deadline`.
    pub fn remove(&self, region: &Region, deadline: Instant) {
        let key = Key::from_bits(region.grant.pass.region);
        self.table.write().unwrap_or_else(PoisonError::into_inner).remove(key);
        region.publish(0);
        region.deadline.get_or_init(|| deadline);
    }

    /// The region, for a key that will be trusted with a mapping, where nobody checks its range again.
    pub fn find_exactly(&self, grant: Grant) -> Result<Arc<Region>> {
        self.find(grant.pass).ok().filter(|region| region.grant == grant).ok_or_else(stale)
    }

    pub fn find(&self, pass: Pass) -> Result<Arc<Region>> {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        table
            .get(Key::from_bits(pass.region))
            .filter(|region| region.grant.pass == pass)
            .cloned()
            .ok_or_else(stale)
    }
}
