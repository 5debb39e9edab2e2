//! Memory shared through sealed memfds: no name, no file left behind, and no size that a peer can
//! change under a mapping.

use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MRemapFlags, MapFlags, MmapAdvise, ProtFlags};
use nix::sys::mman::{madvise, mmap, mmap_anonymous, mremap, munmap};

use crate::{OsContext, Result, Span, error};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// The size of a page in bytes.
pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A zeroed memfd of `len` bytes whose size is sealed. Its pages cost nothing until touched.
pub fn create_shared(name: &str, len: usize) -> Result<OwnedFd> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = memfd_create(name, flags).os("create shared memory")?;
    nix::unistd::ftruncate(&file, len as i64)
        .os(format_args!("make {len} bytes of shared memory"))?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).os("seal shared memory")?;
    Ok(file)
}

/// An address at which a mapping may replace whatever is there. Replacing, unlike unmapping first,
/// leaves no moment in which another thread could be given the pages.
#[derive(Debug)]
pub struct Place(NonZeroUsize);

impl Place {
    /// Refuses an address that is null or not at the start of a page.
    ///
    /// # Safety
    /// The pages that the mapping will cover are the caller's to give up, and nothing refers to them.
    pub unsafe fn new(address: usize) -> Result<Self> {
        let start = NonZeroUsize::new(address).filter(|_| address.is_multiple_of(page_size()));
        start.map(Self).ok_or_else(|| {
            error!(InvalidInput, "the fixed address {address:#x} is null or not page-aligned")
        })
    }
}

/// Readable and writable pages, unmapped on drop.
#[derive(Debug)]
pub struct Mapping(Span);

impl Mapping {
    /// Maps `len` bytes of a memfd from the page-aligned `offset`, at `place` if one is given.
    /// The memfd may come from a peer: it is refused if it is too short or could shrink.
    pub fn shared(
        file: impl AsFd,
        offset: usize,
        len: usize,
        place: Option<Place>,
    ) -> Result<Self> {
        Self::check(&file, offset, len)?;
        Self::map(file, offset, len, place)
    }

    /// As [`Mapping::shared`], but only the first `start` bytes are mapped until it [grows](Mapping::grow).
    pub fn shared_start(file: impl AsFd, offset: usize, len: usize, start: usize) -> Result<Self> {
        Self::check(&file, offset, len)?;
        Self::map(file, offset, start.min(len), None)
    }

    /// Makes it `len` bytes long, perhaps at another address. It needs no descriptor.
    ///
    /// # Safety
    /// `len` is at most what [`Mapping::shared_start`] was given. On success no earlier span is used again.
    pub unsafe fn grow(&mut self, len: usize) -> Result<()> {
        let old = NonNull::new(self.0.address.cast()).expect("a mapping is not at zero");
        // SAFETY: the pages belong to this mapping, and the caller vouches for the rest.
        let pages = unsafe { mremap(old, self.0.len, len, MRemapFlags::MREMAP_MAYMOVE, None) };
        std::mem::forget(std::mem::replace(self, Self::new(pages, len)?));
        Ok(())
    }

    fn check(file: impl AsFd, offset: usize, len: usize) -> Result<()> {
        let seals = fcntl(&file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_retain);
        let size = nix::sys::stat::fstat(&file).os("measure shared memory")?.st_size as usize;
        let sealed = seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK));
        if !sealed || size.checked_sub(offset).is_none_or(|room| room < len) {
            return Err(error!(Protocol, "shared memory is unsealed or shorter than {len} bytes"));
        }
        Ok(())
    }

    fn map(file: impl AsFd, offset: usize, len: usize, place: Option<Place>) -> Result<Self> {
        let (address, flags) = placed(place, MapFlags::MAP_SHARED);
        // SAFETY: the kernel picks free pages, or the place's owner has given them up.
        let pages =
            unsafe { mmap(address, at_least_one(len), READ_WRITE, flags, file, offset as i64) };
        Self::new(pages, len)
    }

    /// `len` zeroed bytes of private memory.
    pub fn private(len: usize) -> Result<Self> {
        Self::private_at(len, None)
    }

    /// As [`Mapping::private`], at `place` if one is given.
    pub fn private_at(len: usize, place: Option<Place>) -> Result<Self> {
        let (address, flags) = placed(place, MapFlags::MAP_PRIVATE);
        // SAFETY: the kernel picks free pages, or the place's owner has given them up.
        Self::new(unsafe { mmap_anonymous(address, at_least_one(len), READ_WRITE, flags) }, len)
    }

    fn new(pages: nix::Result<NonNull<libc::c_void>>, len: usize) -> Result<Self> {
        Ok(Self(Span::new(pages.os(format_args!("map {len} bytes"))?.as_ptr(), len)))
    }

    /// The mapped bytes.
    #[inline]
    pub fn span(&self) -> Span {
        self.0
    }

    /// Gives the pages of a shared mapping from `offset` on back to the system. They then read as
    /// zeros in every process.
    ///
    /// # Safety
    /// No reference to those bytes is live, and `offset` is page-aligned.
    pub unsafe fn discard_from(&self, offset: usize) {
        let pages = self.0.skip(offset);
        if let Some(address) = NonNull::new(pages.address.cast()) {
            // SAFETY: the pages belong to this mapping. If the kernel refuses, they merely stay.
            let _ = unsafe { madvise(address, pages.len, MmapAdvise::MADV_REMOVE) };
        }
    }
}

fn placed(place: Option<Place>, flags: MapFlags) -> (Option<NonZeroUsize>, MapFlags) {
    place.map_or((None, flags), |place| (Some(place.0), flags | MapFlags::MAP_FIXED))
}

fn at_least_one(len: usize) -> NonZeroUsize {
    NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some(address) = NonNull::new(self.0.address.cast()) {
            // SAFETY: the pages belong to this mapping, and spans of it are not used after it.
            let _ = unsafe { munmap(address, at_least_one(self.0.len).get()) };
        }
    }
}
