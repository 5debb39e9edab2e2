//! Hearing from the kernel, through userfaultfd, that watched memory was unmapped, moved or discarded.
//!
//! Ranges are registered for write protection and never protected, so there are no page faults. A
//! thread that changes one stays in the kernel until its event is read. So the reader only copies
//! events into a ring, and nothing allocates or frees under that ring's lock.
//!
//! A range can be registered with only one descriptor, and a forked child's copy of that would keep
//! the events coming with nobody to read them. So a process has one watcher, which never ends.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;
use nix::ioctl_readwrite;
use ucs::os::{self, Event, Mapping, page_size};
use ucs::unmappings::ANYWHERE;
use ucs::{OsContext, Result, lock};
use zerocopy::IntoBytes;

// From linux/userfaultfd.h.
const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xaa;
const REMAP_REMOVE_AND_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
ioctl_readwrite!(handshake, 0xaa, 0x3f, [u64; 3]);
ioctl_readwrite!(register, 0xaa, 0x00, [u64; 4]);
ioctl_readwrite!(write_protect, 0xaa, 0x06, [u64; 3]);

/// How many changes are remembered.
const RING: usize = 256;

pub struct Watcher {
    descriptor: OwnedFd,
    /// A watched page that never changes.
    sentinel: Mapping,
    /// How many changes there have been, and the latest.
    changes: Mutex<(usize, [(usize, usize); RING])>,
    /// Set after each change and never taken, so it is watched for edges.
    pub changed: Event,
}

impl Watcher {
    /// The process's watcher.
    pub fn get() -> Result<Arc<Self>> {
        static CURRENT: Mutex<Option<(u32, Result<Arc<Watcher>>)>> = Mutex::new(None);
        let (forks, mut current) = (os::fork_generation(), lock(&CURRENT));
        current.take_if(|(made_at, _)| *made_at != forks);
        current.get_or_insert_with(|| (forks, Self::start())).1.clone()
    }

    fn start() -> Result<Arc<Self>> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the descriptor is new, and the argument has the layout of `uffdio_api`.
        let descriptor = unsafe {
            let number = Errno::result(libc::syscall(libc::SYS_userfaultfd, flags));
            let descriptor = OwnedFd::from_raw_fd(number.os("open a userfaultfd")? as i32);
            handshake(descriptor.as_raw_fd(), &mut [API, REMAP_REMOVE_AND_UNMAP, 0])
                .os("ask a userfaultfd for events")?;
            descriptor
        };
        let watcher = Arc::new(Self {
            descriptor,
            sentinel: Mapping::private(page_size())?,
            changes: Mutex::new((0, [(0, 0); RING])),
            changed: Event::new()?,
        });
        let start = watcher.sentinel.span().address as usize;
        watcher.register(&(start..start + page_size()))?;
        let reader = watcher.clone();
        os::thread::spawn("ucr-unmaps", move || reader.read_events())?;
        Ok(watcher)
    }

    fn read_events(&self) {
        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        loop {
            let source = PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN);
            let _ = poll(&mut [source], PollTimeout::NONE);
            let (count, ring) = &mut *lock(&self.changes);
            let mut event = [0u64; 4];
            while nix::unistd::read(&self.descriptor, event.as_mut_bytes()).is_ok() {
                let [kind, start, end, len] = event;
                let end = if kind as u8 == EVENT_REMAP { start + len } else { end };
                ring[*count % RING] = (start as usize, end as usize);
                *count += 1;
            }
            self.changed.set();
        }
    }

    /// Has changes to the mappings that hold `pages` reported from now on. Watching part of a mapping
    /// would split it, and the application's `mremap` of it would then fail.
    pub fn watch(&self, pages: &Range<usize>) -> Result<()> {
        self.register(&super::mappings::around(pages)?)
    }

    fn register(&self, pages: &Range<usize>) -> Result<()> {
        let mut request = [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        // SAFETY: the argument has the layout of `uffdio_register`.
        unsafe { register(self.descriptor.as_raw_fd(), &mut request) }.map(drop).os("watch memory")
    }

    /// Whether every change so far will be seen by the next [`Watcher::next_change`]. An address is
    /// free for another thread to map before its event is read, and until then this call fails.
    pub fn is_settled(&self) -> bool {
        let mut request = [self.sentinel.span().address as u64, self.sentinel.span().len as u64, 0];
        // SAFETY: the argument has the layout of `uffdio_writeprotect`, and protects nothing.
        unsafe { write_protect(self.descriptor.as_raw_fd(), &mut request) }.is_ok()
    }

    /// The change after the `seen` ones. It covers every address if some have been forgotten.
    pub fn next_change(&self, seen: &mut usize) -> Option<Range<usize>> {
        let (count, ring) = &*lock(&self.changes);
        if count - *seen > RING {
            *seen = *count;
            return Some(ANYWHERE);
        }
        let (start, end) = ring[*seen % RING];
        (*seen < *count).then(|| {
            *seen += 1;
            start..end
        })
    }
}
