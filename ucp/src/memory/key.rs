//! A remote key: the right to reach one registration, and its mapping once that has been fetched.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use ucs::os::{Mapping, page_size};
use ucs::{MemoryKind, Result, Span, error, lock};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Mapped, Pass, Remote};
use crate::wire::VERSION;

const MAGIC: [u8; 3] = *b"UCK";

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

/// What the owner of a registration and the holders of its key all know.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Grant {
    pub pass: Pass,
    pub address: u64,
    pub len: u64,
    pub rights: u8,
    pub memory: u8,
    /// Whether it has a descriptor. Host memory's is a memfd, whose first page holds the token for as
    /// long as it is registered.
    pub mappable: u8,
}

impl Grant {
    /// The offset of `len` bytes at `address`, if they may be reached with `rights`.
    #[inline(always)]
    pub fn check(&self, address: u64, len: usize, rights: Rights) -> Result<usize> {
        let offset = address.wrapping_sub(self.address);
        let inside = offset <= self.len && len as u64 <= self.len - offset;
        if inside && Rights::from_bits_retain(self.rights).contains(rights) {
            return Ok(offset as usize);
        }
        Err(self.denied(address, len, inside, rights))
    }

    #[cold]
    fn denied(&self, address: u64, len: usize, inside: bool, rights: Rights) -> ucs::Error {
        let (start, size) = (self.address, self.len);
        match inside {
            false => error!(
                AccessDenied,
                "{len} bytes at {address:#x} are outside the {size} registered at {start:#x}"
            ),
            true => {
                let missing = if rights
                    .difference(Rights::from_bits_retain(self.rights))
                    .contains(Rights::WRITE)
                {
                    "write"
                } else {
                    "read"
                };
                error!(
                    AccessDenied,
                    "the memory at {start:#x} was registered without the right to {missing} it"
                )
            }
        }
    }

    pub fn kind(&self) -> MemoryKind {
        crate::wire::decode_memory(self.memory).unwrap_or_default()
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION], self.as_bytes()].concat()
    }
}

#[cold]
pub fn stale() -> ucs::Error {
    error!(AccessDenied, "the remote key is stale or forged: no such memory is registered")
}

/// Lets its holder reach one registration of a peer. Clones share one mapping.
#[derive(Clone)]
pub struct RemoteKey(Arc<Unpacked>);

struct Unpacked {
    grant: Grant,
    /// The token's page and the memory; `None` once it is known that there will be none.
    mapping: OnceLock<Option<[Mapping; 2]>>,
    /// What the owner of device memory passed, until it is taken.
    descriptor: Mutex<Option<OwnedFd>>,
    exposures: Mutex<Exposures>,
    /// Device memory, if the application has asked to have it mapped.
    on_device: OnceLock<Box<dyn uct::Allocation>>,
}

/// The answer on each link that was asked to expose the memory. It holds for that link alone.
type Exposures = Vec<(Weak<()>, Option<Arc<Exposed>>)>;

/// How a mover reaches the memory.
pub struct Exposed {
    pub has_atomics: bool,
    pub key: Vec<u8>,
}

impl RemoteKey {
    /// The length of every packed key.
    pub const LEN: usize = MAGIC.len() + 1 + size_of::<Grant>();
    /// How many bytes [`RemoteKey::length`] needs.
    pub const PREFIX: usize = 4;

    /// The length of the key that starts with these bytes.
    pub fn length(&[a, b, c, version]: &[u8; Self::PREFIX]) -> Result<usize> {
        match ([a, b, c], version) {
            (MAGIC, VERSION) => Ok(Self::LEN),
            (MAGIC, _) => Err(error!(
                InvalidAddress,
                "the remote key has version {version}, and this UCR reads {VERSION}"
            )),
            _ => Err(error!(InvalidAddress, "this is not a UCR remote key")),
        }
    }

    /// Reads a key that [`Registration::key`](crate::raw::Registration::key) packed. Padding is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let short = || error!(InvalidAddress, "the remote key is cut short");
        let (prefix, rest) = bytes.split_first_chunk().ok_or_else(short)?;
        Self::length(prefix)?;
        let (grant, _) = Grant::read_from_prefix(rest).map_err(|_| short())?;
        // An atomic is checked by its address, and would be misaligned in the mapping.
        let is_shifted = grant.mappable != 0 && !{ grant.address }.is_multiple_of(8);
        if is_shifted || crate::wire::decode_memory(grant.memory).is_err() {
            return Err(error!(InvalidAddress, "the remote key is garbled"));
        }
        let mapping = if grant.mappable == 0 { OnceLock::from(None) } else { OnceLock::new() };
        let (descriptor, exposures, on_device) = Default::default();
        Ok(Self(Arc::new(Unpacked { grant, mapping, descriptor, exposures, on_device })))
    }

    /// The key as bytes. Two keys to one registration have the same bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.grant.to_bytes()
    }

    /// The address of the memory in its owner's process.
    pub fn address(&self) -> u64 {
        self.0.grant.address
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.grant.len as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its kind.
    pub fn kind(&self) -> MemoryKind {
        self.0.grant.kind()
    }

    /// The memory in this process, if it has been mapped. It stays mapped while the key lives.
    #[inline(always)]
    pub fn mapping(&self) -> Option<Span> {
        Some(self.0.mapping.get()?.as_ref()?[1].span())
    }

    /// The descriptor of [exported](crate::Context::register_exported) device memory, if
    /// [`Endpoint::map`](crate::Endpoint::map) has fetched one. Only the first call gets it.
    pub fn take_descriptor(&self) -> Option<OwnedFd> {
        lock(&self.0.descriptor).take()
    }

    #[inline(always)]
    pub(crate) fn grant(&self) -> &Grant {
        &self.0.grant
    }

    /// Whether `other` is this key, or a clone of it.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether it is known if the memory is mapped.
    #[inline(always)]
    pub(crate) fn is_settled(&self) -> bool {
        self.0.mapping.get().is_some()
    }

    fn exposures(&self) -> MutexGuard<'_, Exposures> {
        lock(&self.0.exposures)
    }

    /// The answer on the link that has this `identity`, if it has been asked to expose the memory.
    pub(crate) fn exposure(&self, identity: &Arc<()>) -> Option<Option<Arc<Exposed>>> {
        let is_its = |link: &Weak<()>| link.as_ptr() == Arc::as_ptr(identity);
        self.exposures().iter().find(|(link, _)| is_its(link)).map(|(_, answer)| answer.clone())
    }

    /// Keeps that answer, unless there is one.
    pub(crate) fn settle_exposure(&self, identity: &Arc<()>, answer: Option<Exposed>) {
        if self.exposure(identity).is_none() {
            let mut exposures = self.exposures();
            exposures.retain(|(link, _)| link.strong_count() > 0);
            exposures.push((Arc::downgrade(identity), answer.map(Arc::new)));
        }
    }

    /// The mapping of device memory that `map` makes on the first call. It ends with the key.
    pub(crate) fn on_device(
        &self,
        map: impl FnOnce() -> Option<Box<dyn uct::Allocation>>,
    ) -> Option<Span> {
        let kept = self.0.on_device.get();
        kept.or_else(|| map().map(|made| self.0.on_device.get_or_init(|| made))).map(|it| it.span())
    }

    /// Maps the owner's memfd. If that fails, or there is none, operations are emulated.
    pub(crate) fn settle(&self, file: Option<impl AsFd>) {
        let map = |file: &dyn AsFd| {
            Ok([
                Mapping::shared(file, 0, page_size(), None)?,
                Mapping::shared(file, page_size(), self.len(), None)?,
            ])
        };
        let log = |error: &ucs::Error| {
            ucs::log!(Info, "one-sided operations on {self:?} are emulated: {error}")
        };
        self.0.mapping.get_or_init(|| {
            if self.kind() == MemoryKind::Host {
                return map(&file?).inspect_err(log).ok();
            }
            *lock(&self.0.descriptor) = file?.as_fd().try_clone_to_owned().ok();
            None
        });
    }

    /// `len` bytes at `address`, in the mapping that it has.
    #[inline(always)]
    pub(crate) fn mapped(&self, address: u64, len: usize, rights: Rights) -> Result<Mapped<'_>> {
        let Some(Some([page, memory])) = self.0.mapping.get() else { return Err(stale()) };
        // SAFETY: the page is mapped and aligned, and its owner writes the word atomically.
        let token = unsafe { AtomicU64::from_ptr(page.span().address.cast()) }.load(Acquire);
        if token != self.0.grant.pass.token {
            return Err(stale());
        }
        let offset = self.0.grant.check(address, len, rights)?;
        // SAFETY: the bytes are inside the mapping, which the key keeps.
        Ok(unsafe { Mapped::new(Span::new(memory.span().address.wrapping_add(offset), len)) })
    }

    /// Visits each contiguous run of the `len` mapped bytes at `remote`, with its offset in them.
    pub(crate) fn visit_mapped(
        &self,
        (remote, len, rights): (&Remote, usize, Rights),
        mut visit: impl FnMut(Mapped, usize) -> Result<()>,
    ) -> Result<()> {
        // The runs are listed a window at a time, as there may be one for each byte.
        const WINDOW: usize = 64 << 10;
        let locate = |address, len| Ok(self.mapped(address, len, rights)?.bytes().span());
        let (data, mut offset) = (remote.data(len, locate)?, 0);
        for run in (0..len).step_by(WINDOW).flat_map(|start| data.runs(start, WINDOW)) {
            // SAFETY: each run is inside an extent that was located in the mapping.
            visit(unsafe { Mapped::new(run) }, offset)?;
            offset += run.len;
        }
        Ok(())
    }
}

/// It leaves the token out.
impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of {} memory at {:#x}", self.len(), self.kind(), self.address())
    }
}
