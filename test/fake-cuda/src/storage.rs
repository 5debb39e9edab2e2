//! The bytes behind allocations, and the account of how many are in use.
//!
//! Each allocation is an anonymous file, mapped at an address the application never learns, with a
//! header after the data. Every other holder has a shared lock on it, so the process that made it
//! goes on paying for freed memory until the last of them lets go or dies. Each process has a
//! budget of its own, so tests that run side by side do not disturb each other.

use crate::device;
use crate::status::{Error, Outcome, require};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

const MAGIC: u8 = 0xcd;
const HEADER_SIZE: usize = 3;
const FREED_OFFSET: usize = 2;

pub struct Storage {
    file: File,
    pub view: usize,
    pub size: usize,
    pub physical: usize,
    pub inode: u64,
}

impl Storage {
    pub fn new(size: usize, physical: usize) -> Outcome<Arc<Self>> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"fake-cuda".as_ptr(), libc::MFD_CLOEXEC) };
        require(descriptor >= 0, Error::OutOfMemory)?;
        // SAFETY: the descriptor is new and ours.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all_at(&[MAGIC, physical as u8, 0], size as u64)?;
        Self::map(file)
    }

    /// Becomes another holder of the storage that `process` has open as `descriptor`.
    pub fn open(process: u32, descriptor: RawFd) -> Outcome<Arc<Self>> {
        Self::map(hold(process, descriptor)?)
    }

    fn map(file: File) -> Outcome<Arc<Self>> {
        let metadata = file.metadata()?;
        let size = (metadata.len() as usize).saturating_sub(HEADER_SIZE);
        let mut header = [0; HEADER_SIZE];
        file.read_exact_at(&mut header, size as u64)?;
        require(header[0] == MAGIC, Error::InvalidValue)?;
        let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: a new mapping at an address of the kernel's choosing.
        let view = unsafe { libc::mmap(0 as _, size, access, libc::MAP_SHARED, descriptor, 0) };
        require(view != libc::MAP_FAILED, Error::OutOfMemory)?;
        let (physical, inode) = (header[1].into(), metadata.ino());
        Ok(Arc::new(Self { file, view: view as usize, size, physical, inode }))
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// A descriptor that keeps the memory alive, in whichever process it ends up.
    pub fn export(&self) -> Outcome<File> {
        hold(std::process::id(), self.descriptor())
    }

    pub fn mark_freed(&self) {
        self.file.write_all_at(&[1], (self.size + FREED_OFFSET) as u64).unwrap();
    }

    pub fn is_freed(&self) -> bool {
        let mut flag = [0];
        self.file.read_exact_at(&mut flag, (self.size + FREED_OFFSET) as u64).unwrap();
        flag != [0]
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: queued work owns a reference, so nothing uses the view any more.
        unsafe { libc::munmap(self.view as _, self.size) };
    }
}

fn hold(process: u32, descriptor: RawFd) -> Outcome<File> {
    let path = format!("/proc/{process}/fd/{descriptor}");
    // A stale handle's descriptor number may have come to mean anything.
    let target = std::fs::read_link(&path)?;
    require(target.to_string_lossy().starts_with("/memfd:fake-cuda"), Error::InvalidValue)?;
    let file = File::options().read(true).write(true).open(path)?;
    file.lock_shared()?;
    Ok(file)
}

/// The device memory this process has allocated and somebody still holds.
#[derive(Default)]
pub struct Ledger(Vec<Arc<Storage>>);

impl Ledger {
    pub fn sweep(&mut self) {
        self.0.retain(|held| Arc::strong_count(held) > 1 || held.file.try_lock().is_err());
    }

    pub fn available(&mut self, physical: usize) -> usize {
        self.sweep();
        let on_device = self.0.iter().filter(|storage| storage.physical == physical);
        device::capacity() - on_device.map(|storage| storage.size).sum::<usize>()
    }

    pub fn allocate(&mut self, size: usize, physical: usize) -> Outcome<Arc<Storage>> {
        require(size <= self.available(physical), Error::OutOfMemory)?;
        let storage = Storage::new(size, physical)?;
        self.0.push(storage.clone());
        Ok(storage)
    }
}
